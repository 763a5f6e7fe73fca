"""The report's section on influence: which training patients most affect predictions."""

from simulations.comparison.arms import CENTRAL, FEDPATE, POOLED
from simulations.comparison.report import charts
from simulations.comparison.report.charts import Chart
from simulations.comparison.report.section import ReportSection, Table, number, row_dicts, title
from simulations.comparison.results import Results, in_column

MAX_DRAWN = 8
BY_GROUP = ["mean", "spread", "most_helpful", "most_harmful", "mean_on_own", "reference_on_own"]


def influence(results: Results) -> ReportSection | None:
    section = ReportSection(
        "Whose records does the model lean on?",
        "Influence is how much worse a test patient's prediction would be, in log loss, without the "
        "records of one training patient or group. Above zero those records help the prediction, "
        "and below zero they mislead it. It says nothing about anyone's care. For logistic models "
        "it is estimated, and for groups the estimate is rough. For fedpate it is measured by "
        "running the study again without each of the three largest groups.",
    )
    _add_individuals(section, results)
    leaders: list[list[str]] = []
    for index, column in enumerate([results.setup.label, *results.setup.groups]):
        _add_groups(section, results, column, index, leaders)
    caption = "The group whose records help, and mislead, the largest share of predictions"
    section.tables.insert(
        0, Table(caption, ["By", "Approach", "Most helpful", "Most misleading"], leaders)
    )
    return section if section.charts else None


def _add_individuals(section: ReportSection, results: Results) -> None:
    extremes = in_column(results.means("influence", ["smallest", "largest"]), "rank")
    extremes = extremes[extremes["arm"].isin([POOLED, CENTRAL])]
    if extremes.empty:
        return
    chart = Chart(
        "individual-influence",
        "From the most misleading to the most helpful training record, for the 100 test patients on "
        "whom influence varies most. A narrow band means that no one patient matters much.",
    )
    points = extremes.assign(
        x=extremes["label"].astype(int), low=extremes["smallest"], high=extremes["largest"]
    )
    section.charts.append(
        charts.bands(chart, points, x="Test patient, by rank", y="Influence of one patient")
    )
    metrics = ["spread", "largest", "smallest", "same_most_helpful", "same_most_harmful"]
    rows = results.means("influence", metrics).query("group == ''")
    cells = [
        [
            title(row["arm"]),
            row["period"] or "all",
            *(number(row[metric], ".4f") for metric in metrics[:3]),
            *(number(row[metric], ".0%") for metric in metrics[3:]),
        ]
        for row in row_dicts(rows)
    ]
    header = ["Approach", "Period", "Spread", "Most helpful", "Most misleading"]
    header += ["Share with the same most helpful patient", "Share with the same most misleading"]
    section.tables.append(Table("Single patients, on those 100", header, cells, folded=True))
    yearly = results.summary("influence", "spread").query("group == '' and period != ''")
    if yearly["period"].nunique() > 1:
        chart = Chart("influence-by-period", "How widely single patients' influence varies.")
        order = results.setup.span(yearly["period"])
        points, time = yearly.assign(x=yearly["period"]), str(results.setup.time)
        section.charts.append(charts.lines(chart, points, x=time, y="Spread", order=order))


def _add_groups(
    section: ReportSection, results: Results, column: str, index: int, leaders: list[list[str]]
) -> None:
    rows = in_column(results.means("group_influence", BY_GROUP), column)
    points = in_column(results.summary("group_influence", "mean_on_own"), column)
    points = points[(points["period"] == "") & points["arm"].isin([POOLED, CENTRAL, FEDPATE])]
    if points.empty:
        return
    if column == results.setup.label:  # A rerun with one class is on another scale.
        points = points[points["arm"] != FEDPATE] if (points["arm"] != FEDPATE).any() else points
    rerun = list(points.loc[points["arm"] == FEDPATE, "label"])
    drawn = (rerun or list(dict.fromkeys(points["label"])))[:MAX_DRAWN]
    chart = Chart(
        f"group-influence-{index}",
        f"By {column}: how much each group's training records help the predictions for that group.",
    )
    points = points[points["label"].isin(drawn)]
    points = points.assign(label=f"{column} = " + points["label"])
    section.charts.append(charts.intervals(chart, points, x="Influence on its own group", mark=0))
    cells = [
        [
            title(row["arm"]),
            row["period"] or "all",
            row["label"],
            f"{number(row['mean'], '+.4f')} ± {number(row['spread'], '.4f')}",
            *(number(row[metric], ".0%") for metric in BY_GROUP[2:4]),
            *(number(row[metric], "+.4f") for metric in BY_GROUP[4:]),
        ]
        for row in row_dicts(rows)
    ]
    header = ["Approach", "Period", "Training group", "On all test patients", "Most helpful for"]
    header += ["Most misleading for", "On its own group", "The largest group on this one"]
    section.tables.append(Table(f"Groups, by {column}", header, cells, folded=True))
    overall = rows[(rows["period"] == "") & rows["arm"].isin([POOLED, CENTRAL, FEDPATE])]
    for arm, own in overall.dropna(subset="most_helpful").groupby("arm", sort=False):
        ends = [
            (row_dicts(own.nlargest(1, end))[0], end) for end in ("most_helpful", "most_harmful")
        ]
        leaders.append(
            [column, title(str(arm)), *(f"{r['label']} ({r[end]:.0%})" for r, end in ends)]
        )
