"""A resolved study: the public facts that every party works from."""

import math
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from protocols.errors import raise_problems
from protocols.formats import FORMAT, Document
from protocols.frozen import Frozen
from protocols.limits import MAX_HOSPITALS
from protocols.privacy.noise import honest_hospitals
from protocols.records.encode.study import ATTACHED, Encoding
from protocols.records.encode.table import Category
from protocols.records.outcome import Outcome
from protocols.records.settings import Reading
from protocols.study.fingerprint import fingerprint
from protocols.study.plan import Plan
from protocols.study.settings import Settings
from protocols.study.steps import AnyStep, Step, of_kind


class Hospital(Frozen):
    """A roster entry. `patients` is the size that the hospital chose to declare.

    `key` is its public X25519 key for the secure sum, and `node_key` its key for the SuperLink.
    """

    name: str
    patients: PositiveInt
    key: str = Field(pattern="^[0-9a-f]{64}$")
    node_key: str | None = None


class Coordinator(Frozen):
    """Where a deployment's hospitals connect, and the authority that vouches for that address."""

    name: str = ""
    address: str
    authority: str | None = None


def declared_size(patients: int) -> int:
    """A size rounded to two significant figures, and to no finer than ten.

    Below 8 it is 1 or 5, since calling many tiny hospitals 10 would overstate their total.
    """
    if patients < 8:
        return 1 if patients < 3 else 5
    return max(10, round(patients, min(-1, 2 - len(str(patients)))))


class Study(Settings):
    """Settings with nothing left open, the roster, the encoding and the plan."""

    format: int = Field(default=FORMAT, ge=FORMAT, le=FORMAT)
    id: str = Field(pattern="^[0-9a-f]{32}$")
    coordinator: Coordinator | None = None
    hospitals: tuple[Hospital, ...] = Field(min_length=1, max_length=MAX_HOSPITALS)
    outcome: Outcome
    plan: Plan = Field(min_length=1, max_length=200)
    encoding: Encoding

    @cached_property
    def fingerprint(self) -> bytes:
        """The hash that hospitals approve, and that every request names."""
        return fingerprint(self.document())

    def as_stored(self) -> Self:
        """Mark a study as read from a file, so that its document holds only what the file stated.

        A setting that a later release adds then stays out of its copies and of its fingerprint.
        """
        vars(self)["_stored"] = True
        return self

    def document(self, *, stated_only: bool = False) -> Document:
        return super().document(stated_only=stated_only or "_stored" in vars(self))

    @property
    def delta(self) -> float:
        assert self.privacy.delta is not None
        return self.privacy.delta

    @property
    def reading(self) -> Reading:
        events, arrays = self.encoding.events, self.encoding.arrays
        drafted = {
            "kind": self.encoding.kind,
            "outcome": self.outcome,
            "qualified": not events or events.qualified,
            "arrays": arrays.names if arrays else (),
        }
        return super().reading.model_copy(update=drafted)

    @property
    def student_model(self) -> str:
        return self.method.student_model or self.method.teacher_model

    @property
    def unit(self) -> str:
        return "patient" if self.data.patient else "row"

    @property
    def patients(self) -> int:
        return sum(hospital.patients for hospital in self.hospitals)

    @property
    def honest_hospitals(self) -> int:
        """How many hospitals' shares make up the whole noise, when all take part."""
        return self.shares_among(len(self.hospitals))

    def shares_among(self, hospitals: int) -> int:
        return honest_hospitals(hospitals, self.privacy.colluding_sites)

    @property
    def quorum(self) -> int:
        """The fewest hospitals that may take part in a release."""
        roster, privacy = len(self.hospitals), self.privacy
        usual = max(math.ceil(2 * roster / 3), min(roster, privacy.colluding_sites + 2))
        return privacy.min_hospitals or usual

    def taking_part(self, absent: Collection[int]) -> list[Hospital]:
        """Return the roster without the hospitals at these places."""
        return [each for at, each in enumerate(self.hospitals) if at not in absent]

    def steps(self, kind: type[AnyStep], what: str | None = None) -> dict[int, AnyStep]:
        """Return the plan's steps of one kind by their places, or only those that release `what`."""
        steps = of_kind(self.plan, kind).items()
        return {place: step for place, step in steps if what in (None, step.release.what)}

    @property
    def rounds(self) -> list[Step]:
        return [step for step in self.plan if step.is_round]

    @property
    def groups(self) -> list[Category]:
        """The groupings that private validation counts by."""
        return [group for step in self.plan if (group := getattr(step, "group", None))]

    @property
    def teachers(self) -> int:
        return sum(map(self.teachers_at, self.hospitals))

    def teachers_at(self, hospital: Hospital) -> int:
        """One, unless the study says how many patients each should have."""
        each = self.method.patients_per_teacher
        return max(1, round(hospital.patients / each)) if each else 1

    def patients_each(self, hospital: Hospital) -> int:
        """How many patients each of a hospital's teachers is declared to learn from."""
        taught = hospital.patients * (1 - self.method.validation)
        return math.ceil(taught / self.teachers_at(hospital))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        problems = [
            f"Two hospitals have the same {field}."
            for field in ("name", "key", "node_key")
            for value, times in Counter(getattr(each, field) for each in self.hospitals).items()
            if value is not None and times > 1
        ]
        if self.privacy.delta is None or self.data.label is None:
            problems.append("A resolved study must state its delta and its label.")
        if self.quorum > len(self.hospitals):
            problems.append(
                f"--min-hospitals is {self.quorum}, but the roster has only {len(self.hospitals)}."
            )
        events, series = self.encoding.events, self.series
        if events and (events.window, events.lookback) != (series.window, series.lookback):
            problems.append("The encoding was made for another window. Draft the study again.")
        if sum(bool(getattr(self.encoding, name)) for name in ATTACHED) > 1:
            problems.append("A study reads only one of events, images and arrays.")
        for at, step in enumerate(self.plan):
            problems += step.problems(self, self.outcome, self.encoding, self.plan[:at])
        raise_problems(list(dict.fromkeys(problems)))
        return self
