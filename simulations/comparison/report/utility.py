"""What privacy costs in accuracy, and how that depends on ε, rarity and size."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from aggregator.results.charts import Axis, Series
from learners.specs import LINEAR
from simulations.comparison.arms import ARMS, FEDPATE, POOLED
from simulations.comparison.report.parts import (
    DRAWN_ARMS,
    ESTIMATE,
    Section,
    budget,
    estimates,
    listed,
    number,
    numbers,
)
from simulations.comparison.results import Results, in_arm_order, in_column
from student.quality.quality import Measure

LARGEST_DRAWN_EPSILON = 100
LEAST_DRAWN_LEAD = 0.5  # over a guess, as a share of the best arm's


class Sweep(NamedTuple):
    """An audit that trains on harder cohorts. Its `metric`, times `scale`, says how hard each is."""

    audit: str
    metric: str
    scale: float
    cohort: str
    axis: str
    label: str


SWEEPS = (
    Sweep(
        "rarity",
        "prevalence",
        100,
        "a rarer outcome",
        "Training records with the outcome (%)",
        "when {:.1f}% have the outcome",
    ),
    Sweep("size", "patients", 1, "a smaller cohort", "Training patients", "with {:,.0f} patients"),
)


def opening(results: Results) -> Section:
    """Return the sentences and the chart that open the report: what privacy costs, and who wins."""
    setup, measure = results.setup, results.setup.headline
    points = results.overall("utility", measure.key).sort_values("mean", ascending=False)
    section, score = Section(results.setup, ""), points["mean"]
    if FEDPATE in score and POOLED in score:
        lead = score - setup.task.chance
        how = "with graded votes " if setup.graded else ""
        cost = (
            f"At ε = {budget(setup.epsilon)}, fedpate's {measure.name} {how}is {score[FEDPATE]:.3f}, "
            f"against {score[POOLED]:.3f} with all records pooled and no privacy."
        )
        if score[FEDPATE] < setup.near_chance:
            cost += " That is little better than a guess. Do not use this model."
        elif score[POOLED] > setup.near_chance:
            kept = lead[FEDPATE] / lead[POOLED]
            cost += f" It keeps {kept:.0%} of that model's lead over a guess."
        section.paragraphs.append(cost)
    if FEDPATE in score:
        section.paragraphs += _rivals(results)
    if setup.study.encoding.tokens:
        section.paragraphs.append(
            "Codes and words reach every baseline as one score, which graded votes learnt at all the "
            "hospitals: almost without noise for those without privacy. That head start "
            "flatters the private ones, and a hospital alone."
        )
    points["label"] = [
        title + ("" if ARMS[arm].budgeted or np.isinf(spent) else f" (ε={budget(spent)})")
        for arm, title, spent in zip(
            points["arm"], setup.titles(points["arm"]), points["epsilon"], strict=True
        )
    ]
    # Most of a score's own interval is the luck of the test set, which all the arms share.
    paired = results.less(POOLED, "utility", measure.key).query("group == ''").set_index("arm")
    for end in ("low", "high"):
        points[end] = (score + paired[end] - paired["mean"]).clip(*measure.limits)
    far = points.index.isin(_far_below(results))  # Each gets an arrow at the chart's edge.
    points["low"], points["high"] = points["low"].mask(far, score), points["high"].mask(far)
    caption = (
        f"Each approach on unseen patients, at ε = {budget(setup.epsilon)} unless marked. Further "
        f"right is better, and a guess scores {setup.task.chance:g}. An interval that crosses the "
        "dashed line shows no clear difference from the pooled model, on the same patients."
    )
    axis = Axis.linear(measure.name, points[~far][ESTIMATE])
    section.intervals("headline", caption, points, axis, score.get(POOLED, np.nan))
    return section


def _far_below(results: Results) -> list[str]:
    """Return the arms that would squash the others together in a chart."""
    setup, score = results.setup, results.overall("utility", results.setup.headline.key)["mean"]
    lead = score - setup.task.chance
    poor = (lead < LEAST_DRAWN_LEAD * lead.max()) & (score.max() > setup.near_chance)
    return [arm for arm in score.index[poor] if arm not in DRAWN_ARMS]


def _rivals(results: Results) -> list[str]:
    """Return sentences that compare fedpate with the other arms, paired on the same splits."""
    measure, found, winners = results.setup.headline, [], []
    leads = results.less(FEDPATE, "utility", measure.key).query("group == ''")
    leads = leads.sort_values("epsilon", kind="stable")
    for row, difference in zip(leads.to_dict("records"), estimates(leads, "+.3f"), strict=True):
        arm, side = ARMS[row["arm"]], "better" if row["mean"] > 0 else "worse"
        if row["low"] <= 0 <= row["high"]:
            verdict = "is not clearly better or worse than fedpate"
        elif row["count"] == 1:
            verdict = f"does {side} than fedpate on this one split"
        else:
            verdict = f"does {side} than fedpate"
        if arm.rival:
            found.append(
                f"{arm.rival} {verdict}: the difference in {measure.name} is {difference}."
            )
        elif arm.budgeted and row["low"] > 0:
            winners.append(arm.title)
    if winners:
        found.append(f"At the same ε, fedpate is also beaten by {listed(winners)}.")
    return found


def utility(results: Results) -> Section:
    setup, (headline, *others) = results.setup, results.setup.task.measures
    section = Section(
        results.setup,
        "What does privacy cost?",
        "Every approach trains on the same patients and is scored on the same unseen ones. "
        "A smaller ε is a stronger guarantee. An interval in the table mostly reflects which patients "
        "were tested, so approaches can differ though their intervals overlap. The verdicts above "
        "compare them on the same patients.",
        "The linear baselines get all the features that graded votes learnt, such as splines and pairs, "
        "free of charge. "
        "The private ones pay for the same calibration as fedpate, out of their ε."
        if setup.study.student_model == LINEAR
        else "The baselines train this model alone, without the linear student's splines and pairs, "
        "which graded votes build on. So compare them with the default model too.",
    )
    scores = {
        measure: results.summary("utility", measure.key, every_epsilon=True).query("group == ''")
        for measure in (headline, *others)
    }
    rows = in_arm_order(scores[headline].sort_values("epsilon"))
    cells = {"ε": [budget(each) for each in rows["epsilon"]], headline.name: estimates(rows)}
    for measure in others:
        aligned = rows[["arm", "epsilon"]].merge(scores[measure], how="left")
        cells[measure.name] = numbers(aligned["mean"])
    section.table("All scores", rows, cells, shown=len(setup.epsilons) == 1)
    _add_breakdowns(section, results)
    if len(setup.epsilons) > 1:
        _add_budgets(section, results, scores)

    curve = results.means("calibration", "predicted", "observed")
    curve = curve[curve["arm"].isin(DRAWN_ARMS)].rename(
        columns={"predicted": "x", "observed": "mean"}
    )
    x = Axis.linear("Predicted risk", np.append(curve[["x", "mean"]], 0))
    caption = (
        "Calibration. Each dot is a tenth of the patients. Above the dashed line, the predicted "
        "risks are too low."
    )
    section.lines("calibration", caption, curve, x, "Observed rate", Series.diagonal(x))
    return section


def _add_budgets(section: Section, results: Results, scores: dict[Measure, pd.DataFrame]) -> None:
    """Chart the headline against ε, by who holds the records, and the other measures for a few arms."""
    setup, failed = results.setup, _far_below(results)
    if failed:
        names = listed(setup.titles(failed))
        section.paragraphs.append(f"Far below the rest, and so only in the table: {names}.")
    largest = max(LARGEST_DRAWN_EPSILON, *setup.epsilons)
    for measure, rows in scores.items():
        hidden = rows["arm"].isin(failed) | rows["epsilon"].between(largest, np.inf, "neither")
        points = rows.assign(x=rows["epsilon"], low=np.nan, high=np.nan)[~hidden]
        charts = {"": (measure.meaning, points["arm"].isin(DRAWN_ARMS))}
        if measure == setup.headline:
            pools = points["arm"].map(lambda arm: ARMS[arm].pools).astype(bool)
            both = points["arm"].isin([POOLED, FEDPATE])
            charts = {"": ("Records stay at each hospital.", both | ~pools)}
            if (pools & ~both).any():
                charts["-central"] = "fedpate, and those who hold every record.", both | pools
        for ending, (words, drawn) in charts.items():
            x = Axis.of_sizes("ε (smaller is more private)", points["x"][drawn], setup.epsilons)
            name, caption = f"{measure.key}-by-epsilon{ending}", f"{measure.name}. {words}"
            section.lines(name, caption, points[drawn], x, measure.name)


def _add_breakdowns(section: Section, results: Results) -> None:
    """Add tables of the headline measure by finding, and by the hospital that trained alone."""
    measure = results.setup.headline
    scores = results.summary("utility", measure.key).sort_values("mean", ascending=False)
    findings = in_arm_order(in_column(scores, "finding")).groupby("arm", sort=False)
    means = findings["mean"].mean().reset_index()
    cells = {f"Mean {measure.name}": numbers(means["mean"])}
    for name, rows in (("Best", findings.head(1)), ("Worst", findings.tail(1))):
        cells[name] = [f"{row['mean']:.3f} ({row['label']})" for row in rows.to_dict("records")]
    section.table("By finding or class", means, cells, shown=True)
    own = in_column(scores, "hospital").drop(columns="arm")
    caption = "Each hospital's own model, on the common test patients"
    section.table(caption, own, {measure.name: estimates(own)})


def tails(results: Results) -> Section:
    """Return what privacy costs with a rarer outcome, and with fewer patients."""
    measure, sentences = results.setup.headline, []
    leads = {sweep: results.less(POOLED, sweep.audit, measure.key) for sweep in SWEEPS}
    leads = {sweep: rows for sweep, rows in leads.items() if rows["group"].nunique() > 1}
    lost, cohorts = f"{measure.name} lost", " or ".join(sweep.cohort for sweep in leads)
    section = Section(
        results.setup,
        f"Does {cohorts} cost more?",
        f"Training is repeated on some of the patients, to make {cohorts}. The loss in "
        f"{measure.name} is against pooling the same patients without privacy.",
    )
    for sweep, lead in leads.items():
        places = results.rows(sweep.audit, sweep.metric).groupby("group")["value"].mean()
        loss = lead.assign(mean=-lead["mean"], low=-lead["high"], high=-lead["low"])
        loss = loss.assign(x=loss["group"].map(sweep.scale * places)).sort_values("x")
        loss["label"] = loss["x"].map(sweep.label.format)
        caption = f"{lost} with {sweep.cohort} (to the left). Lower is better."
        x = Axis.of_sizes(sweep.axis, loss["x"], loss["x"])
        section.lines(f"loss-by-{sweep.audit}", caption, loss, x, lost, Series.level(0))
        section.table(f"{lost} with {sweep.cohort}", loss, {lost: estimates(loss)})
        if len(own := loss[loss["arm"] == FEDPATE].to_dict("records")) > 1:
            sentences.append(f"{number(own[0]['mean'])} {own[0]['label']}")
            losses = listed([f"{number(own[-1]['mean'])} on the whole cohort", *sentences])
            section.conclusion = f"In {measure.name}, fedpate gives up {losses}."
    return section
