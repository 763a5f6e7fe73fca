"""The report's section on influence: which training patients most affect predictions."""

import pandas as pd

from aggregator.results.charts import Axis
from simulations.comparison.arms import FEDPATE
from simulations.comparison.report.parts import (
    DRAWN_ARMS,
    MAX_DRAWN_GROUPS,
    Section,
    by_period,
    numbers,
)
from simulations.comparison.results import Results, in_column

# Each metric's heading in a table, and its format.
OF_PATIENTS = {
    "spread": ("Spread", ".4f"),
    "largest": ("Most helpful", ".4f"),
    "smallest": ("Most misleading", ".4f"),
    "same_most_helpful": ("Share with the same most helpful patient", ".0%"),
    "same_most_harmful": ("Share with the same most misleading", ".0%"),
}
OF_GROUPS = {
    "mean": ("On all test patients", "+.4f"),
    "spread": ("Spread", ".4f"),
    "most_helpful": ("Most helpful for", ".0%"),
    "most_harmful": ("Most misleading for", ".0%"),
    "mean_on_own": ("On its own group", "+.4f"),
    "reference_on_own": ("The largest group on this one", "+.4f"),
}


def influence(results: Results) -> Section:
    section = Section(
        "Whose records does the model lean on?",
        "Influence is how much worse a test patient's prediction would be, in log loss, without the "
        "records of one training patient or group. Above zero those records help the prediction, "
        "and below zero they mislead it. It says nothing about anyone's care. For logistic models "
        "it is estimated, and for groups the estimate is rough. For fedpate it is measured by "
        "running the study again without each of the three largest groups.",
    )
    columns = [results.setup.study.label, *results.setup.study.method.groups]
    _add_leaders(section, results, columns)
    _add_individuals(section, results)
    for index, column in enumerate(columns):
        _add_groups(section, results, column, index)
    return section


def _add_leaders(section: Section, results: Results, columns: list[str]) -> None:
    rows = results.means("group_influence", "most_helpful", "most_harmful").dropna()
    rows = rows[(rows["period"] == "") & rows["arm"].isin(DRAWN_ARMS)]
    rows = pd.concat([in_column(rows, each).assign(by=each) for each in columns], ignore_index=True)
    cells = {}
    for heading, end in (("Most helpful", "most_helpful"), ("Most misleading", "most_harmful")):
        leaders = rows.loc[rows.groupby(["by", "arm"], sort=False)[end].idxmax()]
        cells[heading] = [f"{row['label']} ({row[end]:.0%})" for row in leaders.to_dict("records")]
    caption = "The group whose records help, and mislead, the largest share of predictions"
    section.table(caption, leaders[["arm"]], {"By": list(leaders["by"]), **cells}, shown=True)


def _add_individuals(section: Section, results: Results) -> None:
    ends = in_column(results.means("influence", "smallest", "largest"), "rank")
    points = ends.assign(
        x=ends["label"].astype(int), mean=0, low=ends["smallest"], high=ends["largest"]
    )
    caption = (
        "From the most misleading to the most helpful training record, for the 100 test patients on "
        "whom influence varies most. A narrow band means that no one patient matters much."
    )
    x, y = Axis.linear("Test patient, by rank", points["x"]), "Influence of one patient"
    section.lines("individual-influence", caption, points, x, y, band=True, marker="")
    rows = results.means("influence", *OF_PATIENTS).query("group == ''")
    cells = {name: numbers(rows[metric], form) for metric, (name, form) in OF_PATIENTS.items()}
    section.table("Single patients, on those 100", rows, cells)
    yearly = results.summary("influence", "spread").query("group == '' and period != ''")
    if yearly["period"].nunique() > 1:
        caption = "How widely single patients' influence varies."
        section.lines("influence-by-period", caption, *by_period(yearly, results.setup), "Spread")


def _add_groups(section: Section, results: Results, column: str, index: int) -> None:
    points = in_column(results.summary("group_influence", "mean_on_own"), column)
    points = points[(points["period"] == "") & points["arm"].isin(DRAWN_ARMS)]
    if column == results.setup.study.label and (points["arm"] != FEDPATE).any():
        points = points[points["arm"] != FEDPATE]  # A rerun with one class is on another scale.
    rerun = list(points.loc[points["arm"] == FEDPATE, "label"])
    drawn = (rerun or list(points["label"].unique()))[:MAX_DRAWN_GROUPS]
    points = points.assign(label=f"{column} = " + points["label"])[points["label"].isin(drawn)]
    caption = f"By {column}: how much each group's training records help the predictions for it."
    section.intervals(f"group-influence-{index}", caption, points, "Influence on its own group", 0)
    rows = in_column(results.means("group_influence", *OF_GROUPS), column)
    cells = {name: numbers(rows[metric], form) for metric, (name, form) in OF_GROUPS.items()}
    section.table(f"Training groups, by {column}", rows, cells)
