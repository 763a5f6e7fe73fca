"""Whether a model holds up in later periods, and at a hospital that it never saw."""

import math

import pandas as pd

from aggregator.results.charts import Axis, Series
from simulations.comparison.report.parts import (
    Section,
    by_arm,
    by_period,
    estimates,
    listed,
    number,
    numbers,
)
from simulations.comparison.results import ALPHA, Results, in_column

DRIFT = (
    "Drift is a change in case mix or in how it is recorded: how often a classifier can tell new "
    "patients from the training ones, where 50% means no drift."
)
ERRORS = "Errors on the least familiar"


def over_time(results: Results) -> Section:
    setup, measure = results.setup, results.setup.headline
    section = Section(
        results.setup,
        "Does it hold up over time?",
        f"For each value of {setup.options.time}, models train on everything earlier and are tested "
        f"on it. The drop is {measure.name} on unseen earlier patients less that on the later "
        f"ones. {DRIFT}",
    )
    tested = set(results.rows("time", measure.key)["period"])
    if untested := [period for period in setup.periods[1:] if period not in tested]:
        section.paragraphs.append(
            f"Too few patients before or in {listed(untested)} to test there."
        )
    drop = f"Drop in {measure.name}"
    for metric, name, caption, rule in (
        (measure.key, measure.name, "Each period, after training on the earlier ones.", math.nan),
        ("gap", drop, "Above zero, the model does worse on later patients.", 0),
        ("domain_accuracy", "Drift", "How different each period's patients look.", 0.5),
    ):
        points, x = by_period(results.summary("time", metric), setup)
        unnamed = {"name": ""} if metric == "domain_accuracy" else {}  # It is no arm's own.
        section.lines(
            f"{metric}-by-period", caption, points, x, name, Series.level(rule), **unnamed
        )
    _add_drift(section, results, "time", "period")
    return section


def at_a_new_hospital(results: Results) -> Section:
    measure = results.setup.headline
    section = Section(
        results.setup,
        "Does it hold up at a hospital that took no part?",
        "Models train without one of the largest hospitals and are tested on its patients. The drop "
        f"is {measure.name} on the others' unseen patients less that at this one. {DRIFT}",
    )
    points = in_column(results.summary("hospital", measure.key), "hospital")
    caption = f"{measure.name} at each hospital that was left out."
    section.intervals(f"{measure.key}-by-hospital", caption, points, measure.name)
    _add_drift(section, results, "hospital", "group")
    return section


def drift(results: Results, audit: str, key: str) -> pd.DataFrame:
    """Return each period's or hospital's drift. It is `real` if it holds after Bonferroni's correction.

    Twice the median of dependent p-values is a p-value: Rüger 1978.
    """
    tests = results.rows(audit, "domain_p_value").groupby(key)["value"]
    combined = tests.quantile(0.5, interpolation="higher") * tests.size().clip(upper=2)
    found = results.means(audit, "domain_accuracy", "malignancy").set_index(key)
    found = found.assign(p=combined.clip(upper=1)).dropna(subset="p")
    significant = found["p"] < ALPHA / max(1, len(found))
    return found.assign(real=significant & (found["domain_accuracy"] > 0.5))


def _add_drift(section: Section, results: Results, audit: str, key: str) -> None:
    if not section.figures:
        return
    measure, what = results.setup.headline, "period" if key == "period" else "hospital"
    shifts, gaps = drift(results, audit, key), results.summary(audit, "gap")
    names = [name.removeprefix("hospital=") for name in shifts.index]
    drops = {str(arm): rows.set_index(key)["mean"] for arm, rows in gaps.groupby("arm", sort=False)}
    columns = {
        what.capitalize(): names,
        "Drift": numbers(shifts["domain_accuracy"], ".0%"),
        "p": _p_values(shifts["p"]),
        "Significant": ["yes" if real else "no" for real in shifts["real"]],
    }
    if shifts["malignancy"].notna().any():
        columns[ERRORS] = numbers(shifts["malignancy"], ".0%")
        section.paragraphs.append(
            "To show whether drift matters, the model without privacy is also tried on the 100 least "
            "familiar records."
        )
    for arm, own in drops.items():
        columns[f"Drop: {results.setup.style(arm).name}"] = numbers(
            own.reindex(shifts.index), "+.3f"
        )
    section.table(f"Drift, and the drop in {measure.name}", shifts[[]], columns, shown=True)
    scores = results.summary(audit, measure.key)
    scores["label"] = scores["group"].str.removeprefix("hospital=")
    section.table("The scores", scores, {measure.name: estimates(scores)})

    if real := shifts["real"].sum():
        worst = names[(shifts["domain_accuracy"] * shifts["real"]).argmax()]
        section.conclusion = (
            f"New patients differ from the training ones in {real} of {len(shifts)} {what}s tested, "
            f"most of all in {worst}."
        )
    elif len(shifts):
        section.conclusion = f"No {what} tested differs detectably from the training patients."
    # A model that starts lower has less to drop, so the verdict gives the scores themselves.
    if means := by_arm({arm: scores["mean"][scores["arm"] == arm].mean() for arm in drops}, ".3f"):
        section.conclusion += f" On a new {what}, {measure.name} is on average {means}."

    if len(linked := results.means(audit, "pearson_r", "pearson_p").dropna()):
        points = gaps[["arm", "mean"]].assign(x=gaps[key].map(shifts["malignancy"]))
        caption = f"One dot a {what}. If drift hurts a model, its dots rise to the right."
        x, y = Axis.linear(f"{ERRORS} records", points["x"]), f"Drop in {measure.name}"
        section.lines(f"gap-by-errors-{audit}", caption, points, x, y, line="none")
        caption = "Does the drop follow those errors? A p above 0.05 is no evidence that it does."
        r, p = numbers(linked["pearson_r"], "+.2f"), _p_values(linked["pearson_p"])
        section.table(caption, linked, {"Pearson's r": r, "p": p})


def _p_values(values: "pd.Series[float]") -> list[str]:
    return ["<0.001" if value < 0.001 else number(value) for value in values]
