"""Whom a run's figures describe: the hospitals behind each, and their patients in cohort.csv."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from aggregator.describing import CohortShares
from aggregator.learning import Learning
from protocols.records.encode.table import Category
from protocols.study.formatting import counted
from protocols.study.study import Study
from student.counts import rows_in
from student.marginals import Marginal, category_name
from student.quality.estimate import RESAMPLES, Z95, Estimate, resampled_estimate
from student.tasks.tables import Statistic, pooled_table, quartiles

MAX_NAMED = 8
ROUGH = 0.1  # A count is given with its interval, if that reaches further than this share of it.

COHORT_COLUMNS = ["column", "statistic", "value", "estimate", "lower", "upper"]


@dataclass(frozen=True)
class StatedPopulation:
    """The patients to whom the student's predictions are calibrated.

    Attributes:
        absent: The places in the roster of the hospitals that it lacks.
        size: How many patients they released, less any held out. None if they released no count.
    """

    study: Study
    absent: tuple[int, ...]
    size: Estimate | None

    @classmethod
    def of(cls, learning: Learning) -> Self:
        """Return that of the outcome's counts. Failing those, it is that of the last round."""
        if learning.counted:
            return cls(learning.study, *learning.counted)
        tables, shares = learning.count_tables, learning.cohort_shares
        last = [total.request.absent for total in learning.rounds[-1:]] or [()]
        absent, size = tables[-1].absent if tables else last[0], None
        if shares and shares.absent == absent:
            size = shares.size
        elif tables:
            # These count each patient's rows, up to a bound. The pool tells how many that makes.
            visits, overall = np.bincount(learning.pool.patients), pooled_table(tables)
            weight = visits.clip(1, learning.study.data.most_rows or 1).mean()
            patients = rows_in(overall.counts[:, 0]) / weight
            size = Estimate.normal(patients, rows_in(overall.variance) / weight**2, (0, math.inf))
        return cls(learning.study, absent, size)

    @property
    def hospitals(self) -> int:
        return len(self.study.taking_part(self.absent))

    @property
    def patients(self) -> int:
        """The count, to the digits that its noise leaves, or the declared sizes if it leaves none."""
        if not (self.size and self.size.low):
            return sum(each.patients for each in self.study.taking_part(self.absent))
        return self._rounded(self.size.value)

    def __str__(self) -> str:
        """Such as "about 4,010 patients at 3 of the 4 hospitals (without Ash)"."""
        size, people = self.size, counted(self.patients, self.study.unit)
        if size is None:
            people = f"a declared {people}"
        elif not size.low:
            people = f"a declared {people} (too few to count through the noise)"
        elif size.high - size.value > ROUGH * size.value:
            low, high = self._rounded(size.low), self._rounded(size.high)
            people = f"about {people} (a noisy count, of {low:,} to {high:,})"
        else:
            people = f"about {people}"
        if self.absent:
            return f"{people} at {hospitals_text(self.study, self.absent)}"
        return f"{people} at {counted(self.hospitals, 'hospital')}"

    def _rounded(self, count: float) -> int:
        assert self.size
        deviation = max((self.size.high - self.size.value) / Z95, 1)
        return int(round(count, -math.floor(math.log10(deviation))))


def population_notes(learning: Learning, stated: StatedPopulation) -> list[str]:
    """Return a sentence on each figure that covers other hospitals than the `stated` ones."""
    study, shares = learning.study, learning.cohort_shares
    covered: dict[tuple[int, ...], list[str]] = {}
    if shares:
        covered[shares.absent] = ["Table 1's columns"]
    for quality in learning.validation:
        group = quality.group.partition(": ")[0]
        name = f"the validation's scores by “{group}”" if group else "the validation's scores"
        covered.setdefault(quality.absent, []).append(name)
    notes = [
        f"{_listed(list(dict.fromkeys(figures)))} cover {hospitals_text(study, absent)}."
        for absent, figures in covered.items()
        if absent != stated.absent
    ]
    rounds = [total.request.absent for total in learning.rounds]
    rounds = [absent for absent in rounds if not learning.includes_left_out(absent)]
    voted: dict[int, list[str]] = {}
    for place, hospital in enumerate(study.hospitals):
        times = sum(place not in absent for absent in rounds)
        if times != (0 if place in stated.absent else len(rounds)):
            voted.setdefault(times, []).append(hospital.name)
    if voted:
        own = "; ".join(f"{_listed(names)} voted in {times}" for times, names in voted.items())
        notes.append(
            f"the weights and the effects rest on {counted(len(rounds), 'round')} of votes, of "
            f"which {own}."
        )
    if notes and learning.count_tables:
        whom = hospitals_text(study, stated.absent)
        notes.insert(0, f"the calibration and Table 1's outcome cover {whom}.")
    return [note[0].upper() + note[1:] for note in notes]


def hospitals_text(study: Study, absent: Collection[int]) -> str:
    """Return "all 4 hospitals", or "3 of the 4 hospitals (without Ash)"."""
    roster = len(study.hospitals)
    if not absent:
        return f"all {counted(roster, 'hospital')}"
    missing = _listed([study.hospitals[place].name for place in absent])
    return f"{roster - len(absent)} of the {roster} hospitals (without {missing})"


def _listed(names: list[str]) -> str:
    if len(names) > MAX_NAMED + 1:
        names = [*names[:MAX_NAMED], f"{len(names) - MAX_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def cohort_table(learning: Learning, stated: StatedPopulation) -> pd.DataFrame | None:
    """Return a paper's Table 1, of the patients whom the teachers learnt from, if they were counted.

    If any row lacks some hospitals, a last column names them, and each set has its own size.
    """
    study, counted, generator = learning.study, learning.cohort_shares, np.random.default_rng(0)
    found: list[tuple[str, Statistic, tuple[int, ...]]] = []

    def add_size(size: Estimate, absent: tuple[int, ...]) -> None:
        found.append(("", Statistic(f"{study.unit}s", "", size.rounded()), absent))

    if stated.size:
        add_size(stated.size, stated.absent)
    if tables := learning.count_tables:
        described = learning.task.describe(tables, generator)
        found += [(study.label, each, stated.absent) for each in described]
    if counted:
        if counted.absent != stated.absent:
            add_size(counted.size, counted.absent)
        for at, marginal in enumerate(map(learning.pool.marginal, counted.columns)):
            own = column_statistics(marginal, counted, at, generator)
            found += [(marginal.column.name, each, counted.absent) for each in own]
    rows = [
        (name, own.name, own.value, *(float(f"{x:.7g}") for _, x in own.estimate))
        for name, own, _ in found
    ]
    table = pd.DataFrame(rows, columns=COHORT_COLUMNS)
    if any(absent for *_, absent in found):
        names = ([study.hospitals[place].name for place in absent] for *_, absent in found)
        table["without"] = ["; ".join(each) for each in names]
    return table if rows else None


def column_statistics(
    marginal: Marginal, counted: CohortShares, at: int, generator: np.random.Generator
) -> Iterator[Statistic]:
    """Yield the lines of the column that was counted in place `at`."""
    column, cuts, shares = marginal.column, counted.cuts[at], counted.shares[at]
    again = counted.redrawn(at, RESAMPLES, generator)
    last = resampled_estimate(shares[-1], again[:, -1])
    if not counted.possible[at, -1]:
        high = Estimate.normal(max(counted.last[at], 0), counted.variance).high
        last = Estimate(value=0, low=0, high=high)
    if not isinstance(column, Category):
        # Between two cuts, the hospitals' values are taken to lie as the pool's do.
        slack = 0.1 + (len(cuts) / max(marginal.rows, 1)) ** 0.5
        yield from quartiles(shares[:-1], again[:, :-1], cuts[:-1], marginal.values[:-1], slack)
        yield Statistic("missing", "", last)
        return
    for cell in np.flatnonzero(counted.possible[at, :-1]):
        place = int(cuts[cell])
        name = "" if column.categories[place : place + 1] == ("",) else category_name(column, place)
        share = resampled_estimate(shares[cell], again[:, cell])
        yield Statistic("share" if name else "missing", name, share)
    if counted.possible[at, -1]:
        yield Statistic("share", "any other", last)
