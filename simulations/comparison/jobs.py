"""A job trains some arms on one scenario. It is what a worker runs, and what a resume skips."""

import hashlib
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from learners.plugins import Factory
from protocols.records.encode.study import Encoding
from protocols.study.settings import Settings
from simulations.comparison.scenarios import Grouping, Scenario

CANARY, RERUN = "canary", "rerun"
CONTROL_NOISE = 0.01


class JobResult(BaseModel):
    """A job's rows of the results table, and a note for each arm that it had to leave out."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str
    rows: list[tuple[str, float, int, str, str, str, str, float]] = []
    notes: list[str] = []


@dataclass(frozen=True, kw_only=True)
class Job:
    """Some arms on one scenario, at the budget `epsilon`.

    `settings` hold the seed, and the ε at which the audits run.
    """

    settings: Settings
    scenario: Scenario
    arms: tuple[str, ...]
    epsilon: float
    groupings: tuple[Grouping, ...]
    plugins: dict[str, Factory]
    encoding: Encoding | None = None
    swept: tuple[str, ...] = ()
    ranked: bool = False

    @property
    def seed(self) -> int:
        return self.settings.running.seed or 0

    @property
    def name(self) -> str:
        scenario, audited = self.scenario, self.settings.privacy.epsilon
        facts = scenario.group, scenario.period, self.arms, self.epsilon, audited, self.swept
        digest = hashlib.sha256(repr((*facts, self.ranked)).encode()).hexdigest()
        return f"{scenario.audit}-{self.seed}-{digest[:16]}"
