"""The report's section on membership inference and canaries."""

from simulations.audits.canaries import audit_faults
from simulations.comparison.report import charts
from simulations.comparison.report.charts import Chart
from simulations.comparison.report.section import (
    ReportSection,
    Table,
    budget,
    interval,
    listed,
    number,
    row_dicts,
    title,
    titled,
)
from simulations.comparison.results import Results


def attacks(results: Results) -> ReportSection | None:
    metrics = ["auroc", "auroc_low", "auroc_high", "found_at_1_percent"]
    rows = results.means("membership", metrics).rename(
        columns={"auroc": "mean", "auroc_low": "low", "auroc_high": "high"}
    )
    if rows.empty:
        return None
    section = ReportSection(
        "Can an attacker tell whose records were used?",
        "The attack guesses, from a model's predictions, whether a patient's records were used to "
        "train it. This is called membership inference. An attack that fails does not prove "
        "privacy: the guarantee rests on ε.",
    )
    chart = Chart("membership", "How well the attack does. At 0.5 it is no better than chance.")
    section.charts.append(
        charts.intervals(chart, titled(rows), x="AUROC of the attack", mark=0.5, values=True)
    )
    cells = [
        [
            title(row["arm"]),
            interval(row["mean"], row["low"], row["high"]),
            number(row["found_at_1_percent"], ".1%"),
        ]
        for row in row_dicts(rows)
    ]
    header = ["Approach", "AUROC of the attack", "Patients identified, at 1% false alarms"]
    section.tables.append(Table("Guessing whose records were used", header, cells, folded=True))
    exposed = [f"“{title(arm)}”" for arm in rows.loc[rows["low"] > 0.5, "arm"]]
    section.conclusion = (
        f"Guessing whose records were used works better than chance against {listed(exposed)}."
        if exposed
        else "Guessing whose records were used works no better than chance against any approach."
    )
    _add_canaries(section, results)
    return section


def _add_canaries(section: ReportSection, results: Results) -> None:
    metrics = [
        "epsilon_lower_bound",
        "confidence",
        "guesses",
        "correct",
        "noise",
        "noise_error",
        "reach",
    ]
    stated, cells = results.setup.epsilon, []
    for row in row_dicts(results.means("canary", metrics)):
        bound, control = row["epsilon_lower_bound"], row["group"] != ""
        faulty = audit_faults(bound, stated, row["noise"], row["noise_error"], row["reach"])
        cells.append(
            [
                "Control, with weakened noise" if control else "As planned",
                "caught" if faulty else "missed" if control else "no fault found",
                f"{bound:.2f}",
                budget(stated),
                f"{row['correct']:.0f} of {row['guesses']:.0f}",
                f"{row['noise']:.1%}",
            ]
        )
        if control:
            continue
        found = (
            f"it shows a privacy loss of at least {bound:.2f}, at {row['confidence']:.0%} "
            f"confidence, where ε allows {budget(stated)}"
        )
        section.conclusion += (
            f" Warning: do not rely on the stated ε. A test with invented patients finds a fault: "
            f"{found}, and the noise is {row['noise']:.0%} of what was planned."
            if faulty
            else f" A test with invented patients finds no fault: {found}."
        )
    if cells:
        section.details.append(
            "A second attack plants invented patients, called canaries, on the toss of a coin, and "
            "looks for them in the noisy sums that the hospitals release. It can expose a fault, but "
            "cannot prove that there is none."
        )
        header = ["Run of fedpate", "Verdict", "ε is at least", "Stated ε", "Right guesses"]
        caption = "Canaries. The control is faulty on purpose, to show that the audit can tell."
        section.tables.insert(0, Table(caption, [*header, "Noise seen, of that planned"], cells))
