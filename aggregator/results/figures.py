"""The figures of a run's report, each as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from aggregator.results import charts
from aggregator.results.charts import DOTS, Axis, Row, Series, Style, number_text, shortened
from student.quality.quality import Quality
from student.quality.risk_table import RiskTable
from student.tasks import Task
from student.tasks.curves import SURVIVAL

SQUARE, FOREST_WIDTH = 330, 720  # pixels
WIDEST_RATIO = 20.0
LOWEST_SHOWN = 1.0  # below a guess's score, since noise can take R² far down
CURVE_POINTS = 100
CURVE_COLOURS = charts.ACCENT, "#b26a00"


def calibration_plot(quality: Quality) -> str:
    """Return observed against predicted: risks if the quality has them, and else the label itself."""
    if risks := quality.risks:
        bands = [(risk, seen.value, seen.low, seen.high) for risk, seen in risks.points()]
        points = np.reshape(bands, (-1, 4)).T
        x = Axis.linear("Predicted risk", np.append(points, 0), charts.percent)
        y = replace(x, title="Observed rate")
        fitted = {"Slope": risks.slope(), "Intercept": risks.intercept()}
        notes = [f"{name} {each:z.2f}" for name, each in fitted.items() if each]
    else:
        predicted, observed = points = np.array(quality.curve).T
        x = Axis.linear("Predicted mean", points)
        y, notes = replace(x, title="Observed mean"), []
        if np.ptp(predicted) > 1e-9 * np.abs(predicted).max():
            slope, intercept = np.polyfit(predicted, observed, 1)
            notes = [f"Slope {slope:.2f}", f"Intercept {number_text(intercept)}"]
    series = [Series.diagonal(x), Series(DOTS, *points)]
    return charts.line_chart(series, x, y, notes=notes, height=SQUARE)


def decision_curve(risks: RiskTable, chosen: Sequence[float]) -> str:
    """Return net benefit against the threshold, up to where the student flags almost nobody."""
    highest = max(risks.quantile(0.99), 1.5 * risks.prevalence, *chosen)
    x = Axis.linear("Threshold", [0, min(highest, 1)], charts.percent)
    thresholds, rate = np.linspace(0, min(x.high, 0.99), CURVE_POINTS + 1), risks.prevalence
    own, everyone = risks.net_benefit(thresholds), rate - (1 - rate) * thresholds / (1 - thresholds)
    y = Axis.linear("Net benefit", [-0.1 * rate, rate, own.max()])
    series = [Series.level(0, Style("Flag nobody", charts.QUIET, marker=""))]
    for style, values in (
        (Style("Flag everyone", "#b26a00", marker="", line="dashed"), everyone),
        (Style("The model", marker=""), own),
    ):
        shown = np.flatnonzero(values >= y.low).max() + 2
        series.append(Series(style, thresholds[:shown], values[:shown]))
    return charts.line_chart(series, x, y, height=SQUARE)


def effects_plot(effects: pd.DataFrame, name: str) -> str:
    """Return the forest plot of effects.csv. A `name` that ends in "ratio" has a logarithmic axis."""
    rows, ratio = [], name.endswith("ratio")
    for column, start, end, *numbers in effects.loc[:, "column":"upper"].itertuples(index=False):
        value, low, high = (f"{each:.2f}" if ratio else number_text(each) for each in numbers)
        words = "not estimable" if math.isnan(numbers[0]) else f"{value} ({low} to {high})"
        label = f"{shortened(str(column), 36)}: {end or 'missing'} vs {start or 'missing'}"
        rows.append(Row(label, numbers[0], numbers[1], numbers[2], words))
    title, no_effect = f"{name.capitalize()} (95% interval)", float(ratio)
    ends = np.r_[effects["lower"].dropna(), effects["upper"].dropna(), no_effect]
    if ratio:
        axis = Axis.of_ratios(
            title, max(ends.min(), 1 / WIDEST_RATIO), min(ends.max(), WIDEST_RATIO)
        )
    else:
        axis = Axis.linear(title, ends)
    return charts.forest_plot(rows, axis, no_effect, FOREST_WIDTH)


def hospitals_plot(qualities: Sequence[Quality], task: Task) -> str:
    """Return a forest plot of the outcome's first measure, from one head's quality at each hospital."""
    rows, measure = [], task.measures[0]
    keys = [measure.key + end for end in ("", "_low", "_high")]
    numbers = pd.DataFrame([each.flat() for each in qualities], columns=keys).to_numpy(float)
    for quality, (value, low, high) in zip(qualities, numbers, strict=True):
        words = (
            "too few to judge" if math.isnan(value) else f"{value:.3f} ({low:.3f} to {high:.3f})"
        )
        rows.append(Row(quality.group, value, low, high, words))
    title = f"{measure.name} for “{shortened(qualities[0].head)}” (95% interval)"
    ends = np.append(numbers, task.chance).clip(task.chance - LOWEST_SHOWN)
    return charts.forest_plot(rows, Axis.linear(title, ends), task.chance, FOREST_WIDTH)


def survival_plot(curves: Mapping[str, pd.DataFrame], duration: str) -> str:
    """Return up to two curves, each from its named rows of cohort.csv. They are known only at those."""
    points, series = pd.concat(curves.values()), []
    falling = bool((points["statistic"] == SURVIVAL).all())
    for (name, own), colour in zip(curves.items(), CURVE_COLOURS, strict=False):
        ends = (np.r_[float(falling), own[each]] for each in ("estimate", "lower", "upper"))
        style = Style(shortened(name), colour, band=True)
        series.append(Series(style, np.r_[0, own["value"].astype(float)], *ends))
    lowest, highest = min(points["lower"].min(), 0.99), max(points["upper"].max(), 0.01)
    if falling:
        y = Axis.linear("Free of any event", [0 if lowest < 0.6 else lowest, 1], charts.percent)
    else:
        y = Axis.linear("Cumulative incidence", [0, highest], charts.percent)
    x = Axis.linear(shortened(duration), np.r_[0, points["value"].astype(float)])
    return charts.line_chart(series, x, y)
