"""Whether a model holds up in later periods, and at a hospital that it never saw."""

import pandas as pd

from simulations.comparison.arms import FEDPATE, POOLED
from simulations.comparison.report import charts
from simulations.comparison.report.charts import Chart
from simulations.comparison.report.section import (
    ReportSection,
    Table,
    listed,
    number,
    p_value,
    row_dicts,
    title,
)
from simulations.comparison.results import ALPHA, Results

DRIFT = (
    "Drift is a change in case mix or in how it is recorded: how often a classifier can tell new "
    "patients from the training ones, where 50% means no drift. To show whether it matters, the "
    "model without privacy is also tried on the 100 least familiar records."
)
ERRORS = "Errors on the least familiar"


def over_time(results: Results) -> ReportSection | None:
    auroc, time = results.summary("time", "auroc"), str(results.setup.time)
    if auroc.empty:
        return None
    section = ReportSection(
        "Does it hold up over time?",
        f"For each value of {time}, models train on everything earlier and are tested on it. The "
        f"drop is the AUROC on unseen earlier patients less the AUROC on the later ones. {DRIFT}",
    )
    order = results.setup.span(auroc["period"])
    tested = set(auroc["period"])
    if untested := [period for period in results.setup.periods[1:] if period not in tested]:
        section.details.append(f"Too few patients before or in {listed(untested)} to test there.")
    figures = (
        ("auroc", "AUROC", "The AUROC in each period, after training on the earlier ones."),
        ("gap", "Drop in AUROC", "Above zero, the model does worse on the later patients."),
        ("domain_accuracy", "Drift", "How different each period's patients look. 0.5 is no drift."),
    )
    for metric, name, caption in figures:
        rows = results.summary("time", metric)
        if len(rows := rows.assign(x=rows["period"])):
            chart = Chart(f"{metric}-by-period", caption)
            section.charts.append(
                charts.lines(
                    chart,
                    rows,
                    x=time,
                    y=name,
                    order=order,
                    mark={"gap": 0, "domain_accuracy": 0.5}.get(metric),
                    legend=metric != "domain_accuracy",
                )
            )
    _add_drift(section, results, "time", "period", order)
    return section


def at_a_new_hospital(results: Results) -> ReportSection | None:
    auroc = results.summary("hospital", "auroc")
    if auroc.empty:
        return None
    section = ReportSection(
        "Does it hold up at a hospital that took no part?",
        "Models train without one of the largest hospitals and are tested on its patients. The drop is "
        f"the AUROC on the other hospitals' unseen patients less the AUROC at that one. {DRIFT}",
    )
    chart = Chart("auroc-by-hospital", "The AUROC at each hospital that was left out.")
    points = auroc.assign(label=auroc["group"].str.removeprefix("hospital="))
    section.charts.append(charts.intervals(chart, points, x="AUROC"))
    _add_drift(section, results, "hospital", "group", list(dict.fromkeys(auroc["group"])))
    return section


def drift(results: Results, audit: str, key: str) -> pd.DataFrame:
    """Each period's or hospital's drift. It is `real` if the test holds after Bonferroni's
    correction. Twice the median of dependent p-values is a p-value: Rüger 1978."""
    found = results.means(audit, ["domain_accuracy", "malignancy"])
    tests = results.rows(audit, "domain_p_value").groupby(key)["value"]
    combined = (tests.quantile(0.5, interpolation="higher") * tests.size().clip(upper=2)).clip(
        upper=1
    )
    found = found.set_index(key).assign(p=combined).dropna(subset="p")
    return found.assign(
        real=(found["p"] < ALPHA / max(1, len(found))) & (found["domain_accuracy"] > 0.5)
    )


def _add_drift(
    section: ReportSection, results: Results, audit: str, key: str, order: list[str]
) -> None:
    shifts, gaps = drift(results, audit, key), results.summary(audit, "gap")
    shifts = shifts.loc[[name for name in order if name in shifts.index]].reset_index()
    shifts["name"] = shifts[key].str.removeprefix("hospital=") if key == "group" else shifts[key]
    by_arm = {
        str(arm): rows.set_index(key)["mean"] for arm, rows in gaps.groupby("arm", sort=False)
    }
    what = "period" if key == "period" else "hospital"
    cells = [
        [
            row["name"],
            f"{row['domain_accuracy']:.0%}" + (", significant" if row["real"] else ""),
            p_value(row["p"]),
            number(row["malignancy"], ".0%"),
            *(number(own.get(row[key], float("nan")), "+.3f") for own in by_arm.values()),
        ]
        for row in row_dicts(shifts)
    ]
    header = [what.capitalize(), "Drift", "p", ERRORS, *(f"Drop: {title(a)}" for a in by_arm)]
    section.tables.append(Table("Drift, and the drop in AUROC", header, cells))
    if len(real := shifts[shifts["real"]]):
        worst = row_dicts(real.nlargest(1, "domain_accuracy"))[0]
        section.conclusion = (
            f"New patients differ from the training ones in {len(real)} of {len(shifts)} {what}s "
            f"tested, most of all in {worst['name']}."
        )
    elif len(shifts):
        section.conclusion = f"No {what} tested differs detectably from the training patients."
    means = [
        f"{number(-by_arm[arm].mean(), '+.3f')} for {name}"
        for arm, name in ((FEDPATE, "fedpate"), (POOLED, "the model without privacy"))
        if arm in by_arm
    ]
    if means:
        section.conclusion += f" On a new {what}, the AUROC changes on average by {listed(means)}."
    linked = results.means(audit, ["pearson_r", "pearson_p"]).dropna()
    if len(linked):
        points = gaps.assign(x=gaps[key].map(shifts.set_index(key)["malignancy"]))
        chart = Chart(
            f"gap-by-errors-{audit}",
            f"One dot a {what}. If drift hurts a model, its dots rise to the right.",
        )
        section.charts.append(
            charts.scatter(chart, points, x=f"{ERRORS} records", y="Drop in AUROC")
        )
        cells = [
            [title(row["arm"]), number(row["pearson_r"], "+.2f"), p_value(row["pearson_p"])]
            for row in row_dicts(linked)
        ]
        caption = "Does the drop follow those errors? A p above 0.05 is no evidence that it does."
        section.tables.append(Table(caption, ["Approach", "Pearson's r", "p"], cells, folded=True))
