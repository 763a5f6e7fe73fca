"""The report's section on influence: whose records most affect predictions."""

from typing import NamedTuple

from aggregator.results.charts import Axis, percent
from simulations.comparison.arms import FEDPATE, HIGH, POOLED
from simulations.comparison.report.parts import Section, by_arm, by_period, listed, numbers
from simulations.comparison.results import Results, in_column

# Each metric's heading in a table, and its format.
OF_PATIENTS = {
    "spread": ("Spread", ".4f"),
    "largest": ("Most helpful", "+.4f"),
    "smallest": ("Most misleading", "+.4f"),
    "same_most_helpful": ("Share with the same most helpful patient", ".0%"),
    "same_most_harmful": ("Share with the same most misleading", ".0%"),
}
OF_GROUPS = {
    "records": ("Share of the records", ".0%"),
    "share": ("Share of the influence", ".0%"),
    "reference_share": ("The largest group's share, on this one", ".0%"),
    "mean_on_own": ("Net influence on its own group", "+.4f"),
    "reference_on_own": ("The largest group's, on this one", "+.4f"),
}
CLEAR_SHIFT = 0.05  # in a share of the influence


class Majority(NamedTuple):
    """A column's largest group: its share of the records, and each arm's of the influence."""

    name: str
    records: float
    shares: dict[str, float]


def influence(results: Results) -> Section:
    section = Section(
        results.setup,
        "Whose records does the model lean on?",
        "Influence is how much worse a test patient's prediction would be, in log loss, without one "
        "training patient. Above zero that patient helps the prediction, and below zero misleads it. "
        "A group's share adds up both kinds. It says nothing about anyone's care.",
        "Every approach has the same first-order estimate, from the gradients as it clipped them. "
        "Trees and ensembles of teachers have no such gradients, and so no estimate.",
    )
    study = results.setup.study
    majorities = [
        majority
        for index, column in enumerate([study.label, *study.method.groups])
        if (majority := _add_groups(section, results, column, index))
    ]
    if majorities:
        section.conclusion = f"{_verdict(majorities)} {_add_individuals(section, results)}".strip()
    return section


def _verdict(majorities: list[Majority]) -> str:
    """Return whether fedpate leans on any majority, and the figures of the one that moves most."""
    widest = max(majorities, key=lambda each: max(each.shares.values()) - min(each.shares.values()))
    figures = (
        f"{widest.records:.0%} of the records have {widest.name}, and their share of the influence "
        f"is {by_arm(widest.shares, '.0%')}."
    )
    if not {FEDPATE, POOLED} <= widest.shares.keys():
        return figures
    verdict = "fedpate leans on no majority clearly more than the model without privacy does."
    if more := _leant_on(majorities, FEDPATE):
        verdict = f"Privacy makes fedpate lean more on the majority with {more}."
    if more := _leant_on(majorities, HIGH):
        verdict += f" DP-SGD's High preset leans more on the majority with {more}."
    return f"{verdict} {figures}"


def _leant_on(majorities: list[Majority], arm: str) -> str:
    """Return in words those whose share is clearly larger for this arm than without privacy."""
    gains = {each.name: each.shares.get(arm, 0) - each.shares[POOLED] for each in majorities}
    more = [f"{name} ({gain:+.0%})" for name, gain in gains.items() if gain >= CLEAR_SHIFT]
    return listed(more) if more else ""


def _add_individuals(section: Section, results: Results) -> str:
    rows = results.means("influence", *OF_PATIENTS)
    cells = {name: numbers(rows[metric], form) for metric, (name, form) in OF_PATIENTS.items()}
    section.table("Single patients, on the 100 test patients where it varies most", rows, cells)
    overall = rows[rows["period"] == ""]
    points = overall.assign(
        mean=overall["spread"], low=overall["smallest"], high=overall["largest"]
    )
    caption = (
        "From the most misleading training patient to the most helpful, on the 100 test patients "
        "where influence varies most. The dot is its standard deviation."
    )
    points = points.assign(label=results.setup.titles(points["arm"]))
    section.intervals("individual-influence", caption, points, "One patient's influence", 0, ".4f")
    most = overall.set_index("arm")[["largest", "smallest"]].abs().max(axis=1)
    moves = by_arm({str(arm): value for arm, value in most.items()}, ".2g")
    return f"One patient moves a prediction's log loss by up to {moves}."


def _add_groups(section: Section, results: Results, column: str, index: int) -> Majority | None:
    """Add the charts and the table of one column's groups, and return the largest."""
    rows = in_column(results.means("group_influence", *OF_GROUPS), column)
    overall = rows[rows["period"] == ""]
    if overall.empty:
        return None
    largest = overall.iloc[int(overall["records"].argmax())]
    name, share = f"{column} = {largest['label']}", "Share of the influence"
    shares = results.summary("group_influence", "share")
    shares = shares[shares["group"] == largest["group"]]
    points, yearly = shares[shares["period"] == ""], shares[shares["period"] != ""]
    caption = f"The majority, {name}. The dashed line is its share of the records."
    points = points.assign(label=results.setup.titles(points["arm"]))
    axis = Axis.linear(share, (0, 1), percent)
    section.intervals(f"group-influence-{index}", caption, points, axis, largest["records"], ".0%")
    if yearly["period"].nunique() > 1:
        caption, file = (
            f"The majority, {name}, in each period.",
            f"group-influence-{index}-by-period",
        )
        section.lines(file, caption, *by_period(yearly, results.setup), share)
    cells = {name: numbers(rows[metric], form) for metric, (name, form) in OF_GROUPS.items()}
    section.table(f"Training groups, by {column}", rows, cells)
    return Majority(name, largest["records"], dict(zip(points["arm"], points["mean"], strict=True)))
