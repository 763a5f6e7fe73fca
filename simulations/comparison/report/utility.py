"""What privacy costs in accuracy, and how that depends on ε, rarity and size."""

import numpy as np
import pandas as pd

from simulations.comparison.arms import ALONE, ARMS, CENTRAL, FEDPATE, POOLED, TUNED
from simulations.comparison.report import charts
from simulations.comparison.report.charts import Chart
from simulations.comparison.report.section import (
    ReportSection,
    Table,
    budget,
    estimate,
    interval,
    listed,
    number,
    row_dicts,
    title,
)
from simulations.comparison.results import Results, in_column

METRICS = {
    "auroc": (
        "AUROC",
        "How well patients are ranked by risk: 0.5 is a coin toss and 1 is perfect.",
    ),
    "auprc": (
        "AUPRC",
        "The positive predictive value, averaged over thresholds. Higher is better.",
    ),
    "accuracy": ("Accuracy", "How often the likelier answer is right. A rare outcome flatters it."),
    "brier": ("Brier score", "The squared error of the predicted risks. Lower is better."),
    "calibration_error": (
        "Calibration error",
        "How far predicted risks are from observed rates, on average. Lower is better.",
    ),
}
NEAR_CHANCE = 0.55
LARGEST_DRAWN_EPSILON = 100


def verdicts(results: Results) -> list[str]:
    """The sentences that open the report: what privacy costs, and which arm wins."""
    auroc, setup = results.overall("utility", "auroc"), results.setup
    found, score = [], auroc["mean"]
    if FEDPATE in score and POOLED in score:
        found.append(
            f"At ε = {budget(setup.epsilon)}, fedpate reaches an AUROC of {score[FEDPATE]:.3f}, "
            f"against {score[POOLED]:.3f} with all records pooled and no privacy."
        )
        if score[FEDPATE] < NEAR_CHANCE:
            found[0] += " That is little better than a coin toss. Do not use this model."
        elif score[POOLED] > NEAR_CHANCE:
            kept = (score[FEDPATE] - 0.5) / (score[POOLED] - 0.5)
            found[0] += f" It keeps {kept:.0%} of that model's lead over a coin toss."
    if FEDPATE in score:
        found += rivals(results, "auroc", "AUROC")
    return found


def headline_chart(results: Results) -> Chart:
    auroc, setup = results.overall("utility", "auroc"), results.setup
    points = auroc.sort_values("mean", ascending=False)
    points["label"] = [
        title(arm) + ("" if ARMS[arm].budgeted or np.isinf(cost) else f" (ε {budget(cost)})")
        for arm, cost in zip(points["arm"], points["epsilon"], strict=True)
    ]
    chart = Chart(
        "headline",
        f"How well each approach ranks unseen patients, at ε = {budget(setup.epsilon)} unless "
        "marked. Further right is better, and 0.5 is a coin toss.",
    )
    return charts.intervals(
        chart,
        points,
        x="AUROC",
        mark=0.5 if (points[["mean", "low"]] < NEAR_CHANCE).any(axis=None) else None,
        values=True,
    )


def rivals(results: Results, metric: str, name: str) -> list[str]:
    """A sentence comparing fedpate with each other arm, paired on the same splits."""
    rows = (
        results.rows("utility", metric).query("group == ''").assign(epsilon=results.setup.epsilon)
    )
    lead = Results(rows, results.setup).less(FEDPATE, "utility", metric).set_index("arm")
    named = {
        CENTRAL: "Central DP-SGD, which needs one party to hold every record,",
        TUNED: "Central DP-SGD with settings tuned outside its ε",
        ALONE: "A hospital that trains alone, without privacy,",
    }
    found = []
    for row in row_dicts(lead.loc[[arm for arm in named if arm in lead.index]].reset_index()):
        side = "better" if row["mean"] > 0 else "worse"
        if row["low"] <= 0 <= row["high"]:
            verdict = "is not clearly better or worse than fedpate"
        elif row["count"] == 1:
            verdict = f"does {side} than fedpate on this one split"
        else:
            verdict = f"does {side} than fedpate"
        difference = estimate(row, "+.3f")
        found.append(f"{named[row['arm']]} {verdict}: the difference in {name} is {difference}.")
    others = [arm for arm in lead.index[lead["low"] > 0] if ARMS[arm].budgeted and arm not in named]
    if others:
        found.append(f"At the same ε, fedpate is also beaten by {listed(map(title, others))}.")
    return found


def utility(results: Results) -> ReportSection:
    section = ReportSection(
        "What does privacy cost?",
        "Every approach trains on the same patients and is scored on the same unseen ones. "
        "A smaller ε is a stronger guarantee. An interval here mostly reflects which patients were "
        "tested, so approaches can differ though their intervals overlap. The verdicts above compare "
        "them on the same patients.",
    )
    section.details.append(
        "Central DP-SGD, its presets and objective perturbation spend their whole ε on training, so "
        "their risks are not recalibrated. A small share of it would correct them, as it does for "
        "fedpate. Judge those approaches by AUROC and AUPRC."
    )
    columns, score = {}, results.overall("utility", "auroc")["mean"]
    lead = score - 0.5
    failed = list(score.index[lead < lead.max() / 2]) if score.max() > NEAR_CHANCE else []
    failed = [arm for arm in failed if arm not in (FEDPATE, CENTRAL)]
    if failed and len(results.setup.epsilons) > 1:
        section.details.append(
            f"Far below the rest, and so only in the table: {listed(map(title, failed))}."
        )
    for metric, (name, meaning) in METRICS.items():
        rows = results.summary("utility", metric, every_epsilon=True).query("group == ''")
        columns[metric] = rows.set_index(["arm", "epsilon"])
        if len(results.setup.epsilons) > 1:
            drawn = rows["epsilon"] <= max(LARGEST_DRAWN_EPSILON, *results.setup.epsilons)
            drawn &= ~rows["arm"].isin(failed)
            section.charts.append(
                charts.lines(
                    Chart(f"{metric}-by-epsilon", f"{name}. {meaning}"),
                    rows[drawn].assign(x=rows["epsilon"]),
                    x="ε (smaller is more private)",
                    y=name,
                    log=True,
                    levels=rows[np.isinf(rows["epsilon"])],
                )
            )
    curve = results.means("calibration", ["predicted", "observed"])
    if len(curve := curve[curve["arm"].isin([POOLED, FEDPATE, CENTRAL])]):
        chart = Chart(
            "calibration",
            "Calibration. Each dot is a tenth of the patients. Above the dotted line, the "
            "predicted risks are too low.",
        )
        points = curve.assign(x=curve["predicted"], mean=curve["observed"])
        section.charts.append(
            charts.scatter(chart, points, x="Predicted risk", y="Observed rate", diagonal=True)
        )
    section.tables.append(_scores(columns, results))
    section.tables += _by_finding(results) + _by_hospital(results)
    return section


def _scores(columns: dict[str, pd.DataFrame], results: Results) -> Table:
    auroc = columns["auroc"].reset_index()
    auroc = auroc.sort_values("epsilon").sort_values(
        "arm", key=lambda arms: arms.map(list(ARMS).index), kind="stable"
    )
    rows = [
        [
            title(row["arm"]),
            budget(row["epsilon"]),
            estimate(row),
            *(number(columns[m]["mean"][row["arm"], row["epsilon"]]) for m in list(METRICS)[1:]),
        ]
        for row in row_dicts(auroc)
    ]
    header = ["Approach", "ε", *(name for name, _ in METRICS.values())]
    return Table("All scores", header, rows, folded=len(results.setup.epsilons) > 1)


def _by_finding(results: Results) -> list[Table]:
    scores = in_column(results.summary("utility", "auroc"), "finding")
    mean, rows = results.overall("utility", "auroc")["mean"], []
    for arm, own in scores.groupby("arm", sort=False):
        ranked = row_dicts(own.sort_values("mean"))
        ends = [f"{row['mean']:.3f} ({row['label']})" for row in (ranked[-1], ranked[0])]
        rows.append([title(str(arm)), number(mean[str(arm)]), *ends])
    header = ["Approach", "Mean AUROC", "Best", "Worst"]
    return [Table("By finding or class", header, rows)] if rows else []


def _by_hospital(results: Results) -> list[Table]:
    own = in_column(results.summary("utility", "auroc"), "hospital")
    rows = [
        [row["label"], estimate(row)] for row in row_dicts(own.sort_values("mean", ascending=False))
    ]
    caption = "Each hospital's own model, on the common test patients"
    return [Table(caption, ["Hospital", "AUROC"], rows, folded=True)] if rows else []


def tails(results: Results) -> ReportSection | None:
    section = ReportSection(
        "Does a rarer outcome or a smaller cohort cost more?",
        "Training is repeated with fewer patients who have the outcome, and with fewer patients in "
        "all. What is lost is the AUROC given up against pooling the same patients without privacy.",
    )
    sweeps = (
        ("rarity", "prevalence", 100, "Training records with the outcome (%)", "a rarer outcome"),
        ("size", "patients", 1, "Training patients", "a smaller cohort"),
    )
    sentences, cells = [], []
    for audit, metric, unit, axis, harder in sweeps:
        lead = results.less(POOLED, audit, "auroc")
        if lead["group"].nunique() < 2:
            continue
        places = results.rows(audit, metric).groupby("group")["value"].mean() * unit
        loss = lead.assign(
            x=lead["group"].map(places), mean=-lead["mean"], low=-lead["high"], high=-lead["low"]
        ).sort_values("x")
        chart = Chart(
            f"loss-by-{audit}", f"The AUROC lost with {harder} (to the left). Lower is better."
        )
        section.charts.append(charts.lines(chart, loss, x=axis, y="AUROC lost", log=True, mark=0))
        shown = "when {:.1f}% have the outcome" if audit == "rarity" else "with {:,.0f} patients"
        cells += [
            [
                shown.format(row["x"]),
                title(row["arm"]),
                interval(row["mean"], row["low"], row["high"]),
            ]
            for row in row_dicts(loss)
        ]
        if len(own := row_dicts(loss[loss["arm"] == FEDPATE])) > 1:
            full = own[-1]["mean"]
            sentences.append(f"{number(own[0]['mean'])} {shown.format(own[0]['x'])}")
    if sentences:
        losses = listed([f"{number(full)} on the whole cohort", *sentences])
        section.conclusion = f"The AUROC that fedpate gives up is {losses}."
    section.tables.append(
        Table("The AUROC lost", ["Cohort", "Approach", "AUROC lost"], cells, True)
    )
    return section if section.charts else None
