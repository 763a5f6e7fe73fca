"""The report's section on membership inference and canaries."""

from simulations.audits.canaries import audit_faults
from simulations.comparison.report.parts import Section, budget, estimates, listed, numbers
from simulations.comparison.results import Results


def attacks(results: Results) -> Section:
    section = Section(
        results.setup,
        "Can an attacker tell whose records were used?",
        "The attack guesses, from a model's predictions, whether a patient's records were used to "
        "train it. This is called membership inference. An attack that fails does not prove "
        "privacy: the guarantee rests on ε.",
    )
    rows, name = results.summary("membership", "auroc"), "AUROC of the attack"
    caption = "How well the attack does. At 0.5 it is no better than chance."
    points = rows.assign(label=results.setup.titles(rows["arm"]))
    section.intervals("membership", caption, points, name, 0.5)
    exposed = [f"“{title}”" for title in points.loc[points["low"] > 0.5, "label"]]
    others = ", and against no other approach" if len(exposed) < len(points) else ""
    section.conclusion = (
        f"Guessing whose records were used works better than chance against {listed(exposed)}"
        f"{others}."
        if exposed
        else "Guessing whose records were used works no better than chance against any approach."
    )
    _add_canaries(section, results)
    found = numbers(results.summary("membership", "found_at_1_percent")["mean"], ".1%")
    cells = {name: estimates(rows), "Patients identified, at 1% false alarms": found}
    section.table("Guessing whose records were used", rows, cells)
    return section


def _add_canaries(section: Section, results: Results) -> None:
    noise = ("noise", "noise_error", "reach")
    runs = results.means(
        "canary", "epsilon_lower_bound", "confidence", "guesses", "correct", *noise
    )
    stated, verdicts = results.setup.epsilon, []
    for run in runs.to_dict("records"):
        bound, control = run["epsilon_lower_bound"], run["group"] != ""
        faulty = audit_faults(bound, stated, run["noise"], run["noise_error"], run["reach"])
        verdicts.append("caught" if faulty else "missed" if control else "no fault found")
        if control:
            continue
        found = (
            f"it shows a privacy loss of at least {bound:.2f}, at {run['confidence']:.0%} "
            f"confidence, where ε allows {budget(stated)}"
        )
        section.conclusion += (
            f" Warning: do not rely on the stated ε. A test with invented patients finds a fault: "
            f"{found}, and the noise is {run['noise']:.0%} of what was planned."
            if faulty
            else f" A test with invented patients finds no fault: {found}."
        )
    if verdicts:
        section.paragraphs.append(
            "A second attack plants invented patients, called canaries, on the toss of a coin, and "
            "looks for them in the noisy sums that the hospitals release. It can expose a fault, but "
            "cannot prove that there is none."
        )
    columns = {
        "Run of fedpate": [
            "Control, with weakened noise" if each else "As planned" for each in runs["group"]
        ],
        "Verdict": verdicts,
        "ε is at least": numbers(runs["epsilon_lower_bound"], ".2f"),
        "Stated ε": [budget(stated) for _ in verdicts],
        "Right guesses": [
            f"{run['correct']:.0f} of {run['guesses']:.0f}" for run in runs.to_dict("records")
        ],
        "Noise seen, of that planned": numbers(runs["noise"], ".1%"),
    }
    caption = "Canaries. The control is faulty on purpose, to show that the audit can tell."
    section.table(caption, runs[[]], columns, shown=True)
