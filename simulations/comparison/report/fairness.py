"""The report's sections on fairness: each group's score, and the gaps between groups."""

import pandas as pd

from aggregator.results.charts import Series
from simulations.audits.fairness import MIN_PATIENTS, flagged_share
from simulations.comparison.arms import FEDPATE, POOLED
from simulations.comparison.report.parts import (
    DRAWN_ARMS,
    MAX_DRAWN_GROUPS,
    Section,
    by_period,
    estimates,
    listed,
    number,
)
from simulations.comparison.results import KEYS, Results, in_column

GAPS = {
    "auroc": ("AUROC", "Left of zero, the model ranks this group's patients less well."),
    "recall": ("sensitivity", "Left of zero, more of this group's true cases are missed."),
    "specificity": ("specificity", "Left of zero, this group gets more false alarms."),
    "parity": ("flag rate", "Right of zero, this group is flagged more often, rightly or wrongly."),
}
MAX_NAMED = 4


def fairness(results: Results, column: str, index: int) -> Section:
    """Return the section on one column. Only an outcome with classes has gaps."""
    measure, title = results.setup.headline, f"Does it work as well in each group, by {column}?"
    section = Section(results.setup, title, "Each group's test patients are scored on their own.")
    scores = _judged(results, results.summary("fairness", measure.key), column).query(
        "period == ''"
    )
    caption = f"{measure.name} in each group. Further right is better."
    section.intervals(f"{measure.key}-by-group-{index}", caption, _drawn(scores), measure.name)
    named = scores.assign(label=f"{column}: " + scores["label"])
    section.table("Each group's score", named, {measure.name: estimates(scores)})

    found, own = "fedpate's groups could not be compared.", scores[scores["arm"] == FEDPATE]
    if results.setup.task.kind.has_classes and scores["label"].nunique() > 1:
        gaps = _add_gaps(section, results, column, index)
        found = gaps if len(own) > 1 else found
    elif len(own) > 1:
        found = f"fedpate's {measure.name} {_spread(own)}."
    leads = _judged(results, results.less(POOLED, "fairness", measure.key), column)
    if len(leads := leads[(leads["arm"] == FEDPATE) & (leads["period"] == "")]) > 1:
        losses = leads.assign(mean=-leads["mean"])
        found += f" What privacy costs in {measure.name} {_spread(losses)}."
    sizes = _sizes(results, column).drop(scores["label"])
    if small := list(sizes.index):
        names = listed(small) if len(small) <= MAX_NAMED else f"{len(small)} groups"
        found += f" Too small to judge: {names}."
        section.table("Too small to judge", sizes.reset_index(), {})
    section.conclusion = f"By {column}, {found}"
    return section


def _add_gaps(section: Section, results: Results, column: str, index: int) -> str:
    """Add the gaps between the largest group and the others, and return what fedpate's show."""
    reference = in_column(results.rows("fairness", "reference"), column)["label"].iloc[0]
    flagged = f"the {flagged_share(results.setup.prevalence):.0%} of records at highest risk"
    if results.setup.study.outcome.heads[1:]:
        flagged = "twice as many records as have each finding or class, and the gaps are averaged"
    section.paragraphs[0] += (
        f" Each gap is a group's score less that of the largest group, {reference}. Every model "
        f"flags {flagged}. Sensitivity is the share of true cases that are flagged, and specificity "
        "the share of the others that are not. A gap's interval is that of one test set. A group "
        f"needs {MIN_PATIENTS} test patients with the outcome and {MIN_PATIENTS} without."
    )
    cells, clear, yearly = {}, [], []
    for gap, (name, meaning) in GAPS.items():
        title, file = f"{name[0].upper()}{name[1:]} gap", f"{gap}-gap-group-{index}"
        rows = _judged(results, results.summary("fairness", f"{gap}_gap"), column)
        rows = rows[rows["label"] != reference]
        overall = rows.query("period == ''")
        section.intervals(file, f"{title}. {meaning}", _drawn(overall), title, 0)
        cells[title], largest = estimates(overall, "+.3f"), overall["label"].iloc[0]
        yearly.append((file, title, rows[(rows["period"] != "") & (rows["label"] == largest)]))
        if gap != "parity":  # Groups whose risks differ should be flagged at different rates.
            clear += _clear_gaps(name, overall)
    section.table("Every gap", overall, cells)
    for file, title, rows in yearly:
        if rows["period"].nunique() > 1:
            caption = f"{title} of {largest} against {reference}, in each period."
            points, x = by_period(rows, results.setup)
            section.lines(f"{file}-by-period", caption, points, x, title, Series.level(0))
    if not clear:
        return f"fedpate serves no group clearly better or worse than {reference}."
    more = [f"{len(clear) - MAX_NAMED} more differ"] if len(clear) > MAX_NAMED else []
    return f"compared with {reference}, fedpate's {listed(clear[:MAX_NAMED] + more)}."


def _clear_gaps(name: str, gaps: pd.DataFrame) -> list[str]:
    """Return fedpate's gaps whose intervals exclude 0, in words."""
    pooled = gaps[gaps["arm"] == POOLED].set_index("label")["mean"]
    clear = gaps[(gaps["arm"] == FEDPATE) & (gaps["low"] * gaps["high"] > 0)]
    return [
        f"{name} is {abs(row['mean']):.3f} {'higher' if row['mean'] > 0 else 'lower'} for "
        f"{row['label']} (the gap without privacy is {number(row['pooled'], '+.3f')})"
        for row in clear.assign(pooled=clear["label"].map(pooled)).to_dict("records")
    ]


def _sizes(results: Results, column: str) -> "pd.Series[float]":
    return in_column(results.rows("fairness", "records"), column).groupby("label")["value"].sum()


def _judged(results: Results, rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the rows of the column's groups that were large enough on every seed, largest first."""
    large = results.means("fairness", "too_small").query("too_small == 0")
    rows, sizes = in_column(rows.merge(large, on=KEYS), column), _sizes(results, column)
    return rows.sort_values("label", key=lambda labels: -labels.map(sizes), kind="stable")


def _drawn(rows: pd.DataFrame) -> pd.DataFrame:
    largest = rows["label"].unique()[:MAX_DRAWN_GROUPS]
    return rows[rows["arm"].isin(DRAWN_ARMS) & rows["label"].isin(largest)]


def _spread(rows: pd.DataFrame) -> str:
    least, *_, most = rows.sort_values("mean").to_dict("records")
    low, high = number(least["mean"]), number(most["mean"])
    if low == high:
        return f"is {low} in each group"
    return f"runs from {low} for {least['label']} to {high} for {most['label']}"
