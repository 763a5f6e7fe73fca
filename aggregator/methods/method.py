"""The `Method` interface: how a study teaches its student."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from aggregator.budget import Facts, Shared, closing_steps, noised, opening_steps
from aggregator.pool import Pool
from learners.model import Model
from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.study.settings import MethodSettings
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload

METHODS: list["Method"] = []


@dataclass(frozen=True)
class Start:
    """What a trainer begins from.

    Attributes:
        baseline: (heads, cells), the released mean of the task's counts, if the plan has them.
        rows: About how many rows the teachers have, with each patient's weight bounded.
    """

    study: Study
    pool: Pool
    generator: np.random.Generator
    baseline: Floats | None
    rows: float


class Trainer(ABC):
    """One student in the making. Any step may be lost, and then `update` is not called for it.

    `update` must rely only on what it is given, so that a journal of releases can be replayed.
    """

    fits_the_loss = False
    """Whether the student's scores are about right before they are calibrated."""

    @abstractmethod
    def request(self, step: Step, place: int) -> Payload:
        """Return what to send for one of the method's steps, which is at `place` in the plan."""

    @abstractmethod
    def update(self, total: NoisyTotal) -> None:
        """Learn from a step's release."""

    @abstractmethod
    def student(self) -> Model:
        """Return the model so far. If it is not of the student's kind, the student learns from it."""

    @abstractmethod
    def labels(self, total: NoisyTotal) -> pd.DataFrame:
        """Return a round's rows of labels.csv, from `question` on, indexed by query from 0."""

    def queries(self, rounds: Sequence[NoisyTotal]) -> pd.DataFrame | None:
        """Return the queries of those rows, unless they are pool records."""
        return None

    def typical_scores(self) -> Floats | None:
        """Return `student`'s scores on records like the hospitals', if the pool's will not do."""
        return None

    def degrees_of_freedom(self) -> Floats | float:
        """Return each head's effective number of fitted weights, by which counts flatter it."""
        return 0.0

    def learnt_something(self) -> bool | None:
        """Return whether the votes show that the features matter at all, if they can tell."""
        return None

    def warnings(self) -> list[str]:
        """Return what the releases show to have gone wrong."""
        return []


class Method(ABC):
    """A subclass that lists the `votes` that it handles can be chosen with `--votes`."""

    votes: ClassVar[tuple[str, ...]]
    steps: ClassVar[tuple[type[Step], ...]]
    """The kinds of step that its trainer asks for and learns from."""

    def __init_subclass__(cls) -> None:
        if "votes" in vars(cls):
            METHODS.append(cls())

    def suits(self, settings: MethodSettings) -> bool:
        """Return whether it is what `--votes auto` should mean. Later methods are asked first."""
        return False

    def handles(self, settings: MethodSettings) -> bool:
        """Return whether the settings ask for it, by name or by `auto`."""
        return settings.votes in self.votes or (settings.votes == "auto" and self.suits(settings))

    @abstractmethod
    def resolve(self, facts: Facts) -> MethodSettings:
        """Return the method's settings with its defaults filled in, or refuse what cannot work."""

    @abstractmethod
    def own_steps(self, facts: Facts) -> Shared:
        """Return its steps for resolved settings, with shares that add up to 1."""

    @abstractmethod
    def trainer(self, start: Start) -> Trainer: ...

    def plan(self, facts: Facts) -> list[Step]:
        """Return every step that reads the teachers' patients, with its noise."""
        opening, closing = opening_steps(facts), closing_steps(facts)
        left = 1 - sum(share for _, share in opening + closing)
        own = [(step, left * share) for step, share in self.own_steps(facts)]
        return noised(opening + own + closing, facts)

    def warnings(self, facts: Facts, plan: Sequence[Step]) -> list[str]:
        """Return reasons to expect a poor student, before anything is spent."""
        return []

    def explanation(self, study: Study) -> str:
        """Return what the released labels mean, for the report."""
        return ""


def method_for(settings: MethodSettings) -> Method:
    for method in reversed(METHODS):
        if method.handles(settings):
            return method
    known = ", ".join(dict.fromkeys(name for method in METHODS for name in method.votes))
    raise InputError(f"--votes must be auto or one of {known}, not {settings.votes!r}.")
