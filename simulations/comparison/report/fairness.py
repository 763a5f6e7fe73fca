"""The report's sections on fairness: gaps between groups of patients."""

import pandas as pd

from simulations.audits.fairness import MIN_PATIENTS, flagged_share
from simulations.comparison.arms import CENTRAL, FEDPATE, POOLED
from simulations.comparison.report import charts
from simulations.comparison.report.charts import Chart
from simulations.comparison.report.section import (
    ReportSection,
    Table,
    estimate,
    listed,
    number,
    row_dicts,
    title,
)
from simulations.comparison.results import Results, in_column

GAPS = {
    "auroc": ("AUROC", "Left of zero, the model ranks this group's patients less well."),
    "recall": ("Sensitivity", "Left of zero, more of this group's true cases are missed."),
    "specificity": ("Specificity", "Left of zero, this group gets more false alarms."),
    "parity": ("Flag rate", "Right of zero, this group is flagged more often, rightly or wrongly."),
}
DRAWN = (POOLED, FEDPATE, CENTRAL)
MAX_DRAWN = 8
MAX_NAMED = 4


def fairness(results: Results, column: str, index: int) -> ReportSection:
    references = in_column(results.rows("fairness", "reference"), column)["label"]
    reference = str(references.iloc[0]) if len(references) else ""
    flagged = (
        "twice as many records as have each finding or class, and the gaps are averaged"
        if results.setup.findings
        else f"the {flagged_share(results.setup.prevalence):.0%} of records at highest risk"
    )
    section = ReportSection(
        f"Does it work as well in each group, by {column}?",
        f"Each gap is a group's score less that of the largest group, {reference}. Every model "
        f"flags {flagged}. Sensitivity is the share of true cases that are flagged, and specificity "
        "the share of the others that are not. Intervals are those of one test set. A group needs "
        f"{MIN_PATIENTS} test patients with the outcome and {MIN_PATIENTS} without.",
    )
    gaps = {gap: _gaps(results, column, gap, reference) for gap in GAPS}
    sizes = in_column(results.rows("fairness", "records"), column).groupby("label")["value"].sum()
    judged = set(gaps["auroc"].query("period == ''")["label"])
    names = [name for name in sizes.sort_values(ascending=False).index if name != reference]
    scored, small = [n for n in names if n in judged], [n for n in names if n not in judged]
    for gap, (name, caption) in GAPS.items():
        rows = gaps[gap][gaps[gap]["arm"].isin(DRAWN) & gaps[gap]["label"].isin(scored[:MAX_DRAWN])]
        if len(overall := rows[rows["period"] == ""]):
            chart = Chart(f"{gap}-gap-group-{index}", f"{name} gap. {caption}")
            points = overall.sort_values("label", key=lambda labels: labels.map(scored.index))
            section.charts.append(charts.intervals(chart, points, x=f"{name} gap", mark=0))
    for gap, (name, _) in GAPS.items():
        rows = gaps[gap][(gaps[gap]["period"] != "") & gaps[gap]["label"].isin(scored[:1])]
        if rows["period"].nunique() > 1:
            chart = Chart(
                f"{gap}-gap-group-{index}-by-period",
                f"{name} gap of {scored[0]} against {reference}, in each period.",
            )
            order = results.setup.span(rows["period"])
            points, time = rows.assign(x=rows["period"]), str(results.setup.time)
            section.charts.append(
                charts.lines(chart, points, x=time, y=f"{name} gap", order=order, mark=0)
            )
    section.conclusion = _conclusion(results, column, reference, gaps, small)
    section.tables.append(_table(gaps, scored, small))
    return section


def _gaps(results: Results, column: str, gap: str, reference: str) -> pd.DataFrame:
    """One gap's summary by group, for the groups that were large enough on every seed."""
    names = {f"{gap}_gap": "mean", f"{gap}_gap_low": "low", f"{gap}_gap_high": "high"}
    rows = results.means("fairness", [*names, "too_small"]).rename(columns=names)
    return in_column(
        rows[(rows["too_small"] == 0) & (rows["group"] != f"{column}={reference}")], column
    )


def _conclusion(
    results: Results, column: str, reference: str, gaps: dict[str, pd.DataFrame], small: list[str]
) -> str:
    clear = []
    for gap in ("auroc", "recall", "specificity"):
        rows = gaps[gap][gaps[gap]["period"] == ""].set_index(["arm", "label"], drop=False)
        for row in row_dicts(rows[(rows["arm"] == FEDPATE) & (rows["low"] * rows["high"] > 0)]):
            pooled = rows["mean"].get((POOLED, row["label"]), float("nan"))
            clear.append(
                f"{'AUROC' if gap == 'auroc' else GAPS[gap][0].lower()} is {abs(row['mean']):.3f} "
                f"{'higher' if row['mean'] > 0 else 'lower'} for {row['label']} "
                f"(the gap without privacy is {number(pooled, '+.3f')})"
            )
    if clear:
        more = [f"{len(clear) - MAX_NAMED} more differ"] if len(clear) > MAX_NAMED else []
        named = listed(clear[:MAX_NAMED] + more)
        found = f"compared with {reference}, fedpate's {named}."
    elif (gaps["auroc"]["arm"] == FEDPATE).any():
        found = f"fedpate serves no group clearly better or worse than {reference}."
    else:
        found = "fedpate's gaps could not be measured."
    lead = in_column(results.less(POOLED, "fairness", "auroc"), column)
    lead = lead[(lead["arm"] == FEDPATE) & (lead["period"] == "") & ~lead["label"].isin(small)]
    if len(lead) > 1:
        most, least = (
            row_dicts(lead.nsmallest(1, "mean"))[0],
            row_dicts(lead.nlargest(1, "mean"))[0],
        )
        low, high = number(-least["mean"]), number(-most["mean"])
        spread = f"runs from {low} for {least['label']} to {high} for {most['label']}"
        found += (
            f" The AUROC lost to privacy {f'is {low} in each group' if low == high else spread}."
        )
    if small:
        named = listed(small) if len(small) <= MAX_NAMED else f"{len(small)} groups"
        found += f" Too small to judge: {named}."
    return f"By {column}, {found}"


def _table(gaps: dict[str, pd.DataFrame], scored: list[str], small: list[str]) -> Table:
    cells = {
        gap: {
            (row["label"], row["arm"]): estimate(row, "+.3f")
            for row in row_dicts(rows.query("period == ''"))
        }
        for gap, rows in gaps.items()
    }
    keys = sorted(cells["auroc"], key=lambda key: scored.index(key[0]))
    rows = [[label, title(arm), *(cells[gap][label, arm] for gap in GAPS)] for label, arm in keys]
    rows += [[label, "too small to judge", *["–"] * len(GAPS)] for label in small]
    header = ["Group", "Approach", *(f"{name} gap" for name, _ in GAPS.values())]
    return Table("Every gap, for every approach", header, rows, folded=True)
