"""The report's parts for an outcome without classes, in the measures of its task."""

import numpy as np

from simulations.comparison.arms import FEDPATE, POOLED
from simulations.comparison.report import charts
from simulations.comparison.report.charts import Chart
from simulations.comparison.report.section import (
    ReportSection,
    Table,
    budget,
    estimate,
    number,
    row_dicts,
    title,
    titled,
)
from simulations.comparison.report.utility import rivals
from simulations.comparison.results import Results

BREAKDOWNS = {
    "fairness": ("Does it work as well in each group?", "The score within each group."),
    "size": (
        "Does a smaller cohort cost more?",
        "Training is repeated on a share of the patients.",
    ),
    "time": ("Does it hold over time?", "Each period is scored after training on earlier ones."),
    "hospital": ("Does it hold at a new hospital?", "Each is left out of training, then scored."),
}
LEAST_LEAD = 0.02


def verdicts(results: Results) -> list[str]:
    setup, (metric, name) = results.setup, next(iter(results.setup.measures.items()))
    score, found = results.overall("utility", metric)["mean"], []
    if FEDPATE in score and POOLED in score:
        found.append(
            f"At ε = {budget(setup.epsilon)}, fedpate's {name} is {score[FEDPATE]:.3f}, against "
            f"{score[POOLED]:.3f} with all records pooled and no privacy."
        )
        lead = score - setup.chance
        if lead[FEDPATE] < LEAST_LEAD:
            found[0] += " That is little better than a guess. Do not use this model."
        elif lead[POOLED] > LEAST_LEAD:
            found[0] += (
                f" It keeps {lead[FEDPATE] / lead[POOLED]:.0%} of that model's lead over a guess."
            )
    if FEDPATE in score:
        found += rivals(results, metric, name)
    return found


def headline_chart(results: Results) -> Chart:
    metric, name = next(iter(results.setup.measures.items()))
    points = titled(results.overall("utility", metric).sort_values("mean", ascending=False))
    caption = (
        f"{name} on unseen patients, at ε = {budget(results.setup.epsilon)}. Higher is better."
    )
    return charts.intervals(Chart("headline", caption), points, x=name, values=True)


def sections(results: Results) -> list[ReportSection]:
    found = [_utility(results), *(_breakdown(results, audit) for audit in BREAKDOWNS)]
    attack = ReportSection(
        "Can an attacker tell whose records were used?",
        "The attack guesses the patients whom a model fits best. An attack that fails does not "
        "prove privacy. An AUROC of 0.5 is a coin toss.",
    )
    rows = [
        [title(r["arm"]), estimate(r)] for r in row_dicts(results.summary("membership", "auroc"))
    ]
    attack.tables.append(
        Table("Guessing whose records were used", ["Approach", "AUROC of the attack"], rows)
    )
    return [section for section in (*found, attack) if section.tables[0].rows]


def _utility(results: Results) -> ReportSection:
    section = ReportSection(
        "What does privacy cost?",
        "Every approach trains on the same patients and is scored on the same unseen ones. The "
        "models without privacy are linear in the encoding's features. For hospitals alone, each "
        "one's model is scored on all the test patients, and the mean is weighted by their sizes. "
        "Central DP-SGD spends as much of its ε as fedpate on the outcome's counts and calibration.",
    )
    (metric, name), *others = results.setup.measures.items()
    first = results.summary("utility", metric, every_epsilon=True).sort_values(
        "epsilon", kind="stable"
    )
    means = [
        results.summary("utility", other, every_epsilon=True).set_index(["arm", "epsilon"])["mean"]
        for other, _ in others
    ]
    rows = [
        [title(row["arm"]), budget(row["epsilon"]), estimate(row)]
        + [number(each[row["arm"], row["epsilon"]]) for each in means]
        for row in row_dicts(first)
    ]
    header = ["Approach", "ε", *results.setup.measures.values()]
    section.tables.append(Table("All scores", header, rows))
    if len(results.setup.epsilons) > 1 and not (free := np.isinf(first["epsilon"])).all():
        section.charts.append(
            charts.lines(
                Chart(f"{metric}-by-epsilon", f"{name} at each budget. Higher is better."),
                first[~free].assign(x=first["epsilon"]),
                x="ε (smaller is more private)",
                y=name,
                log=True,
                levels=first[free],
            )
        )
    return section


def _breakdown(results: Results, audit: str) -> ReportSection:
    section, (metric, name) = (
        ReportSection(*BREAKDOWNS[audit]),
        next(iter(results.setup.measures.items())),
    )
    scores = results.summary(audit, metric)
    scores["label"] = (scores["group"] + scores["period"]).str.replace("=", ": ", n=1)
    if audit == "size":
        shares = scores["group"].str.removeprefix("share=").astype(float)
        scores["label"] = shares.map("{:.0%} of the patients".format)
    rows = [
        [row["label"], title(row["arm"]), estimate(row)]
        for row in row_dicts(scores.sort_values("label", kind="stable"))
    ]
    section.tables.append(Table("The scores", ["Patients", "Approach", name], rows, folded=True))
    if len(own := row_dicts(scores[scores["arm"] == FEDPATE].sort_values("mean"))) > 1:
        low, high = (f"{row['mean']:.3f} ({row['label']})" for row in (own[0], own[-1]))
        section.conclusion = f"fedpate's {name} runs from {low} to {high}."
    if rows:
        chart = Chart(f"{metric}-by-{audit}", f"{name}. Higher is better.")
        section.charts.append(charts.intervals(chart, scores, x=name))
    return section
