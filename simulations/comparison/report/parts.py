"""A section of the report, with its charts and tables, and how numbers are written in it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from aggregator.results import charts
from aggregator.results.charts import Axis, Row, Series
from aggregator.results.page import Rows
from simulations.comparison.arms import CENTRAL, DP_FEDAVG, FEDPATE, HIGH, LOW, POOLED
from simulations.comparison.results import Setup, in_arm_order

DRAWN_ARMS = (
    POOLED,
    FEDPATE,
    DP_FEDAVG,
    CENTRAL,
)  # where a chart of every arm would be too crowded
NAMED = {
    FEDPATE: "for fedpate",
    POOLED: "without privacy",
    LOW: "at DP-SGD's Low preset",
    HIGH: "at DP-SGD's High preset",
}
MAX_DRAWN_GROUPS = 8
MAX_LINES_WITH_BARS = 3
ESTIMATE = ["mean", "low", "high"]

Cells = Mapping[str, Iterable[str]]


class Section:
    """One audit. Its `conclusion` also goes at the top of the page.

    Charts and tables show `points`: rows of a summary, with an `arm`, a `mean`, a `low`, a `high`
    and perhaps a `label`. One that has no rows is left out. `figures` and `captions` are by the
    name of a chart's file.
    """

    def __init__(self, setup: Setup, title: str, *paragraphs: str) -> None:
        self._setup = setup
        self.title, self.paragraphs, self.conclusion = title, list(paragraphs), ""
        self.figures: dict[str, str] = {}
        self.captions: dict[str, str] = {}
        self.tables: list[tuple[str, Rows, bool]] = []

    def table(
        self, caption: str, points: pd.DataFrame, cells: Cells, *, shown: bool = False
    ) -> None:
        """Add `cells` by heading, after what tells the points apart. Unless `shown`, it is folded."""
        periods = points.get("period", ())
        keys = {
            "Period": [each or "all" for each in periods] if any(periods) else (),
            "Group": points.get("label", ()),
            "Approach": self._setup.titles(points.get("arm", ())),
        }
        columns = {name: own for name, own in keys.items() if any(own)} | dict(cells)
        if len(points):
            rows = [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
            self.tables.append((caption, rows, shown))

    def lines(
        self,
        name: str,
        caption: str,
        points: pd.DataFrame,
        x: Axis,
        y: str,
        rule: Series | None = None,
        /,
        **look: Any,
    ) -> None:
        """Add a line for each arm through its `x`, or a level if that is infinite.

        `look` changes the arms' styles. Many lines leave their intervals to the tables.
        """
        if points.empty:
            return
        if points["arm"].nunique() > MAX_LINES_WITH_BARS:
            points = points.assign(low=math.nan, high=math.nan)
        series = [rule] if rule else []
        for arm, own in in_arm_order(points.sort_values("x")).groupby("arm", sort=False):
            style = self._setup.style(str(arm))._replace(**look)
            if np.isinf(own["x"]).all():
                style = style._replace(marker="", line="dashed")
                series.append(Series.level(own["mean"].mean(), style))
            else:
                series.append(Series(style, *own.reindex(columns=["x", *ESTIMATE]).to_numpy().T))
        axis = Axis.linear(
            y, np.hstack([ends for each in series for ends in (each.y, each.low, each.high)])
        )
        self.figures[name], self.captions[name] = charts.line_chart(series, x, axis), caption

    def intervals(
        self,
        name: str,
        caption: str,
        points: pd.DataFrame,
        x: str | Axis,
        rule: float = math.nan,
        form: str = ".3f",
    ) -> None:
        """Add a forest plot by `label`. Arms that share a label get a legend, and others a value."""
        if points.empty:
            return
        shared, rows = points["label"].duplicated().any(), []
        for label, own in points.groupby("label", sort=False):
            for arm, mean, low, high in own[["arm", *ESTIMATE]].to_numpy():
                style = self._setup.style(arm)
                style = style._replace(line="none", name=style.name if shared else "")
                words = "" if shared else number(mean, form)
                rows.append(Row(str(label), mean, low, high, words, style))
        axis = x if isinstance(x, Axis) else Axis.linear(x, np.append(points[ESTIMATE], rule))
        self.figures[name], self.captions[name] = charts.forest_plot(rows, axis, rule), caption


def by_period(points: pd.DataFrame, setup: Setup) -> tuple[pd.DataFrame, Axis]:
    """Return the points with their period as `x`, and an axis from the first of those to the last."""
    places = [setup.periods.index(period) for period in points["period"]]
    first, last = min(places, default=0), max(places, default=0)
    axis = Axis.of_names(str(setup.options.time), setup.periods[first : last + 1])
    return points.assign(x=np.subtract(places, first)), axis


def number(value: float, form: str = ".3f") -> str:
    if math.isnan(value):
        return "–"
    text = format(value, form)
    return text.replace("-", "−") if text.strip("+-0.%") else text.lstrip("+-")


def numbers(values: Iterable[float], form: str = ".3f") -> list[str]:
    return [number(value, form) for value in values]


def estimates(points: pd.DataFrame, form: str = ".3f") -> list[str]:
    """Return each row's mean, with its interval if it has one."""
    return [
        mean if low == "–" else f"{mean} ({low} to {high})"
        for mean, low, high in (numbers(row, form) for row in points[ESTIMATE].to_numpy())
    ]


def budget(epsilon: float) -> str:
    return "∞" if math.isinf(epsilon) else charts.number_text(epsilon)


def by_arm(values: Mapping[str, float], form: str) -> str:
    """Return the values of the `NAMED` arms in words, or nothing if it has none of them."""
    named = [
        f"{number(values[arm], form)} {words}" for arm, words in NAMED.items() if arm in values
    ]
    return listed(named) if named else ""


def listed(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last
