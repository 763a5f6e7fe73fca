"""What `--exposure` adds to a run: exposure.csv, arms.csv, and the survival curves by arm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from aggregator.learning import ExposureFindings, Learning
from aggregator.results import figures
from aggregator.results.charts import number_text
from aggregator.results.effects import WIDEST, asked_moves, between_hospitals, inestimable
from aggregator.results.page import Rows
from aggregator.results.populations import COHORT_COLUMNS, column_statistics, hospitals_text
from protocols.records.encode.table import Category
from student.effects.moves import Move
from student.effects.twins import twins
from student.quality.estimate import Estimate
from student.tasks.curves import AT_RISK, CURVES, INCIDENCE, SURVIVAL
from student.tasks.tables import Statistic

COLUMNS = ["measure", "estimate", "lower", "upper", "note"]
TOO_NOISY = (
    "Cannot be estimated: an arm has too few patients for this budget, or a release was lost."
)
UNCLEAR = "Cannot be estimated: too few patients at each hospital for this budget."


@dataclass(frozen=True)
class ExposureResults:
    """The effect of a move in `column` from the first of `names` to the second.

    Attributes:
        effects: The table of exposure.csv. Its first row is the adjusted effect.
        arms: The table of arms.csv: Table 1 in each arm, with any survival curve and numbers at risk.
        covers: Which hospitals each of the two describes, in words.
    """

    column: str
    names: tuple[str, str]
    effects: pd.DataFrame
    arms: pd.DataFrame
    covers: tuple[str, str]

    @classmethod
    def of(cls, learning: Learning) -> Self | None:
        if (found := learning.exposure) is None:
            return None
        column = learning.pool.encoder.encoding.columns[found.column]
        assert isinstance(column, Category)
        start, end = (column.categories[at] or "missing" for at in found.arms)
        asked = asked_moves(learning)
        move = next((each for each in asked[found.column] if each.values == found.arms), None)
        asked[found.column] = [move := move or Move(start, end, found.arms)]
        same = twins(learning.pool.encoder.encoding.columns, learning.pool.values, asked)
        others = same[sum(map(len, asked[: found.column]))]
        arms = [
            (name, about, own.name, own.value, *(float(f"{x:.7g}") for _, x in own.estimate))
            for arm, name in enumerate((move.start, move.end))
            for about, own in _described(learning, found, arm)
        ]
        return cls(
            column.name,
            (move.start, move.end),
            _effects(
                learning, found, inestimable(others, between_hospitals(learning, found.column))
            ),
            pd.DataFrame(arms, columns=["arm", *COHORT_COLUMNS]),
            (
                hospitals_text(learning.study, found.absent),
                hospitals_text(learning.study, found.counted_without),
            ),
        )

    @property
    def headline(self) -> str:
        """The adjusted effect, in one sentence."""
        first, move = (
            self.effects.iloc[0],
            f"{self.column} ({self.names[1]} against {self.names[0]})",
        )
        if math.isnan(first["estimate"]):
            return f"The effect of {move}: {first['note']}"
        value, low, high = map(number_text, first["estimate":"upper"])
        return f"The {first['measure']} of {move} is {value} ({low} to {high})."

    @property
    def effect_rows(self) -> Rows:
        """exposure.csv, for a person."""
        return [
            {
                "Measure": measure,
                "Estimate (95% interval)": _shown(
                    *numbers, share=measure.startswith("difference in risk")
                ),
                "Note": note,
            }
            for measure, *numbers, note in self.effects.itertuples(index=False)
        ]

    @property
    def arm_rows(self) -> Rows:
        """arms.csv as a paper's Table 1, with a column for each arm."""
        rows: dict[tuple[str, str], dict[str, str]] = {}
        for arm, column, statistic, value, *numbers in self.arms.itertuples(index=False):
            if statistic in (*CURVES, AT_RISK):
                continue
            name = value if statistic == "share" else statistic
            blank = {"Column": column, "Statistic": name} | dict.fromkeys(self._titles.values(), "")
            shown = _shown(*numbers, share=statistic in ("share", "missing"))
            rows.setdefault((column, name), blank)[self._titles[arm]] = shown
        return list(rows.values())

    @property
    def at_risk_rows(self) -> Rows:
        """The numbers at risk, with a row for each arm and a column for each time."""
        rows = self.arms[self.arms["statistic"] == AT_RISK].groupby("arm", sort=False)
        return [
            {"At risk": self._titles[str(arm)]}
            | {
                time: f"{count:,.0f}"
                for time, count in zip(own["value"], own["estimate"], strict=True)
            }
            for arm, own in rows
        ]

    def curves(self, duration: str) -> str:
        """Return each arm's cumulative incidence or else its survival as SVG, or nothing."""
        name = INCIDENCE if (self.arms["statistic"] == INCIDENCE).any() else SURVIVAL
        arms = self.arms[self.arms["statistic"] == name].groupby("arm", sort=False)
        curves = {self._titles[str(arm)]: own for arm, own in arms}
        return figures.survival_plot(curves, duration) if curves else ""

    def put_into(self, effects: pd.DataFrame | None) -> pd.DataFrame | None:
        """Return effects.csv with the adjusted effect in the exposure's first row, if there is one."""
        first = self.effects.iloc[0]
        if effects is None or math.isnan(first["estimate"]):
            return effects
        own = effects["column"] == self.column
        same = own & effects["from"].isin(self.names) & effects["to"].isin(self.names)
        row = pd.DataFrame(
            [(self.column, *self.names, *first["estimate":])], columns=effects.columns
        )
        at = int(own.argmax())
        return pd.concat([effects[:at], row, effects[at:][~same[at:]]], ignore_index=True)

    @property
    def _titles(self) -> dict[str, str]:
        return {name: f"{self.column} = {name}" for name in self.names}


def _effects(learning: Learning, found: ExposureFindings, refusal: str) -> pd.DataFrame:
    """`refusal` says why no adjusted figure can be given, if so."""
    task, name, rows = learning.task, learning.task.effect_name, []

    def add(measure: str, effect: Estimate | None, why: str) -> None:
        """A change in the logit is left blank if its interval says next to nothing."""
        if effect and effect.high - effect.low < 2 * WIDEST:
            ends = np.array([[effect.value, effect.low, effect.high]])
            rows.append((measure, *task.effect_sizes(ends, learning.calibration)[0], ""))
        else:
            rows.append((measure, np.nan, np.nan, np.nan, why))

    add(f"adjusted {name}", None if refusal else found.adjusted, refusal or TOO_NOISY)
    known = not rows[0][-1]
    add(f"crude {name}", found.crude, TOO_NOISY)
    if known:
        for risk, own in found.differences.items():
            rows.append((f"difference in {risk}", own.value, own.low, own.high, ""))
    if known and len(learning.study.hospitals) > 1:
        clear = found.between and (found.between.low > 0 or found.between.high < WIDEST)
        add("spread between hospitals", found.between if clear else None, UNCLEAR)
    table = pd.DataFrame(rows, columns=COLUMNS)
    numbers = ["estimate", "lower", "upper"]
    table[numbers] = table[numbers].map(lambda x: float(f"{x:.5g}"))
    return table


def _described(
    learning: Learning, found: ExposureFindings, arm: int
) -> Iterator[tuple[str, Statistic]]:
    """Yield one arm's lines of Table 1, each with the column that it is about."""
    study, generator = learning.study, np.random.default_rng(arm)
    if found.shares:
        yield "", Statistic(f"{study.unit}s", "", found.shares[arm].size.rounded())
    for table in found.outcomes[arm : arm + 1]:
        for each in learning.task.describe([table], generator):
            yield study.label, each
        for each in learning.task.numbers_at_risk(table):
            yield study.label, each._replace(estimate=each.estimate.rounded())
    for counted in found.shares[arm : arm + 1]:
        for at in np.flatnonzero(counted.columns != found.column).tolist():
            marginal = learning.pool.marginal(counted.columns[at])
            for each in column_statistics(marginal, counted, at, generator):
                yield marginal.column.name, each


def _shown(value: float, low: float, high: float, *, share: bool) -> str:
    text = "{:.1%}".format if share else number_text
    return "" if math.isnan(value) else f"{text(value)} ({text(low)} to {text(high)})"
