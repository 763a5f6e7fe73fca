"""Text for a paper: a methods paragraph, and the TRIPOD+AI checklist with what the run knows."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from aggregator.methods.ensemble import resamples_classes
from aggregator.methods.method import methods_text
from aggregator.results.privacy_record import rounded_up
from protocols.records.read.clock import SECONDS
from protocols.study.formatting import counted
from protocols.study.study import Study
from student.tasks.task import MAX_NAMED

if TYPE_CHECKING:
    from aggregator.results.report import Report

#: The items' numbers are those of Collins et al. 2024, BMJ 385:e078378. The words are ours.
ITEMS = {
    "1": "A title that names the population, the outcome and the kind of study",
    "2": "An abstract, by the checklist for abstracts",
    "3a": "The clinical setting, why a model is needed, and existing models",
    "3b": "Who the model is for, who will use it, and at which point in care",
    "3c": "Known inequalities in health between groups",
    "4": "The aim: development, evaluation or both",
    "5a": "Where the data came from, and whom they represent",
    "5b": "The dates of enrolment and of follow-up",
    "6a": "The setting, and the number and places of the centres",
    "6b": "Who was eligible",
    "6c": "Treatments, and how the analysis dealt with them",
    "7": "Preparation and checking of the data",
    "8a": "The outcome, its horizon, and how it was assessed",
    "8b": "Who judged the outcome, if it takes judgement",
    "8c": "Blinding in assessing the outcome",
    "9a": "How the candidate predictors were chosen",
    "9b": "Each predictor, and how and when it was measured",
    "9c": "Who judged the predictors, if they take judgement",
    "10": "The sample size, and why it suffices",
    "11": "Missing data",
    "12a": "How the data were split",
    "12b": "The form in which predictors entered the model",
    "12c": "The model, its training and tuning, and internal validation",
    "12d": "How differences between centres were examined",
    "12e": "The measures and plots of performance",
    "12f": "Methods of any updating after evaluation",
    "12g": "How the evaluated predictions were computed",
    "13": "Any correction for class imbalance",
    "14": "What was done about fairness",
    "15": "What the model outputs, and any thresholds",
    "16": "How the evaluation data differ from the training data",
    "17": "Ethical approval and consent",
    "18a": "Funding",
    "18b": "Conflicts of interest",
    "18c": "Where to find the protocol",
    "18d": "Registration",
    "18e": "Access to the data",
    "18f": "Access to the code",
    "19": "Involvement of patients and the public",
    "20a": "The flow of participants, with outcomes and follow-up",
    "20b": "The participants' characteristics",
    "20c": "Those of the evaluation data beside those of the training data",
    "21": "Participants and events in each analysis",
    "22": "The full model, for others to use",
    "23a": "Performance with intervals, overall and in groups",
    "23b": "Performance from centre to centre",
    "24": "Results of any updating",
    "25": "Interpretation, fairness included",
    "26": "Limitations",
    "27a": "What to do about poor or missing inputs in use",
    "27b": "What users must do and know",
    "27c": "Further research",
}
#: The items for which the run's own facts are the whole answer.
SETTLED = {"4", "11", "12a", "12b", "12d", "12e", "12g", "13", "15", "23a", "23b"}


class Item(NamedTuple):
    """`open` says that the authors must write it, or add to the `answer`."""

    number: str
    topic: str
    answer: str
    open: bool


def methods_paragraph(run: "Report") -> str:
    """Return a description of the study that an author can paste."""
    study, privacy = run.study, run.privacy
    verb = f"validated {run.subject} as a" if run.subject else "developed a"
    sentences = [
        f"We {verb} model of {_outcome(run)} with fedpate {version('fedpate')}. "
        f"{'The validation covers' if run.subject else 'It describes'} {run.population}",
        run.population_notes,
        _eligibility(study),
        _window(study),
        _follow_up(study),
        "" if run.subject else _model(run),
        f"This was a simulation of {counted(len(study.hospitals), 'hospital')} on one machine."
        if privacy.simulated
        else "No patient's record left its hospital.",
        _training(run),
        f"Together, all releases satisfy differential privacy with ε = "
        f"{rounded_up(privacy.epsilon)} and δ = {privacy.delta:.3g} for each {study.unit} at one "
        "hospital; the unlabeled records are not covered.",
    ]
    if privacy.seeded:
        sentences.append("The noise was drawn from a known seed, so this run carries no guarantee.")
    inputs = [_UNSCORED] if run.subject else [_ENCODING, _MISSING]
    sentences += [*privacy.caveats, *inputs, _evaluation(run), _measures(run)]
    if "effects" in run.figures:
        sentences.append(
            f"Each column's adjusted {run.student.task.effect_name} is that of an additive model, "
            "fitted to the same releases by indirect inference, with a 95% interval that covers "
            "sampling error and privacy noise."
        )
    if run.cohort is not None:
        sentences.append("The patients' characteristics were estimated from noisy counts.")
    return " ".join(filter(None, sentences))


def checklist(run: "Report") -> list[Item]:
    answers = _answers(run) | (_validation_answers(run) if run.subject else {})
    return [
        Item(number, topic, answer := answers.get(number, ""), not (answer and number in SETTLED))
        for number, topic in ITEMS.items()
    ]


_ENCODING = (
    "Numbers were rescaled by a piecewise linear map and categories became indicators, both from "
    "public information or noisy releases."
)
_UNSCORED = "Records without an outcome or a score were left out."
_MISSING = (
    "Records without an outcome were left out. A missing number was set to the column's centre, "
    "with an indicator where gaps were common in the unlabeled records, and a missing category "
    "was a category of its own if common."
)


def _answers(run: "Report") -> dict[str, str]:
    study, scored = run.study, (*run.validation, *run.test)
    columns = [each.name for each in study.encoding.static.columns]
    if study.encoding.tokens:
        columns.append(f"a score of {study.encoding.tokens.described}")
    if study.encoding.events:
        columns += [each.name for each in study.encoding.events.variables]
    if study.encoding.arrays:
        columns.append(f"an array of shape {study.encoding.arrays.shape}")
    if study.encoding.images:
        columns.append("the image")
    named = (
        columns if len(columns) <= MAX_NAMED else [*columns[:MAX_NAMED], "and others in study.toml"]
    )
    groups = list(dict.fromkeys(each.group.partition(": ")[0] for each in scored if each.group))
    student, origin = run.student, run.student.description.provenance
    blank = np.zeros((1, len(study.outcome.heads)))
    outputs = ", ".join(student.task.predictions(blank, student.description.calibration).columns)
    sizes = [
        f"{each[0].rows:,} {name} records"
        for name, each in (("held-out", run.validation), ("test", run.test))
        if each
    ]
    table = "See “The patients”. Its figures carry privacy noise." if run.cohort is not None else ""
    return {
        "1": f"A multivariable model that predicts {_outcome(run)}.",
        "4": "Development and evaluation." if scored else "Development only.",
        "5a": f"The records of {run.population} Unlabeled records set the encoding.",
        "6a": f"{counted(origin.hospitals, 'centre')}: see “The hospitals”."
        + (" They were simulated on one machine." if run.privacy.simulated else ""),
        "6b": _eligibility(study),
        "7": "Each hospital's data were checked locally against the study's columns, categories and "
        "ranges before approval, by rules that were the same for all patients.",
        "8a": f"The outcome is {_outcome(run)}. {_follow_up(study)}".strip(),
        "9a": f"All {counted(len(columns), 'predictor')} were fixed before any outcome was released.",
        "9b": f"{', '.join(named)}. {_window(study)}".strip(),
        "10": f"There were {origin.population}. Privacy noise adds to the sampling error; "
        "`fedpate plan` forecasts its cost.",
        "11": _MISSING,
        "12a": _evaluation(run),
        "12b": _ENCODING,
        "12c": f"{_model(run)} {_training(run)} State any settings that were tuned "
        "on real patients.",
        "12d": "One model was fitted for all hospitals. "
        + (
            "Each released its own noised counts over its held-out patients."
            if run.by_hospital
            else "Differences between them were not examined."
        ),
        "12e": _measures(run),
        "12f": "None in this run.",
        "12g": "By the saved student, with the calibration that was fixed before evaluation."
        if scored
        else "",
        "13": "Each teacher's rows were resampled by local case-control sampling, which evens the "
        "classes. The model was then calibrated on counts of the real outcomes."
        if resamples_classes(study)
        else "No class was resampled.",
        "14": f"Performance is reported by {', '.join(groups)}. No constraint was applied."
        if groups
        else "No constraint was applied, and no groups were compared.",
        "15": f"It outputs {outputs}. {run.operating_point}",
        "16": "The held-out patients are a random share of the same hospitals'."
        if run.validation
        else "",
        "18c": f"study.toml fixed every setting and release in advance (study {study.id}).",
        "18e": "labels.csv and privacy.json hold the released labels and their cost.",
        "18f": f"fedpate {version('fedpate')}, under the Apache 2.0 licence, with study.toml.",
        "20a": table,
        "20b": table,
        "21": f"There were {origin.population} for training"
        f"{''.join(f', and {each}' for each in sizes)}.",
        "22": "The folder student/ holds the model, and `fedpate export` writes it as SQL or ONNX.",
        "23a": run.headline or "",
        "23b": "See “By hospital”." if run.by_hospital else "Not examined.",
        "24": "None in this run.",
        "26": " ".join(
            ["Privacy noise costs small groups and rare outcomes the most.", *run.notices]
        ),
        "27a": "Missing values and unknown categories are accepted, and numbers beyond the range seen "
        "count as its nearest end. `fedpate predict` checks its input against the study's.",
    }


def _validation_answers(run: "Report") -> dict[str, str]:
    """Return those that differ when nothing was trained."""
    updating = "The model's level, slope and curvature were refitted to the same releases."
    return dict.fromkeys(("9a", "12b", "12c", "13"), "Not applicable: nothing was trained.") | {
        "1": f"An evaluation of {run.subject}, which predicts {_outcome(run)}.",
        "4": "Evaluation only.",
        "5a": f"The records of {run.population}",
        "10": f"There were {run.population} Privacy noise adds to the sampling error.",
        "11": _UNSCORED,
        "12d": "Each hospital released its own noised sums."
        if run.by_hospital
        else "Not examined.",
        "12f": updating,
        "12g": f"At each hospital, from {run.subject}.",
        "16": "",
        "18e": "validation.csv and privacy.json hold the results and their cost.",
        "21": f"There were {run.population}",
        "24": "The folder student/ holds the recalibrated model. It was not evaluated again.",
    }


def _outcome(run: "Report") -> str:
    return run.student.task.outcome_text(run.study.label)


def _model(run: "Report") -> str:
    model, effect = run.student.model, run.student.task.effect
    if not model.is_linear:
        added = ", added to a linear model" if model.base else ""
        return f"The model is of the kind “{model.architecture.name}”{added}."
    terms = {"linear splines": model.expansion.splines, "interactions": model.expansion.pairs}
    added = " and ".join(name for name, own in terms.items() if own)
    return f"It is a linear model of {effect}" + (f", with {added}." if added else ".")


def _training(run: "Report") -> str:
    mechanism = run.study.method.mechanism
    noise = "Skellam" if mechanism == "skellam" else "discrete Laplace"
    release = (
        f"The hospitals added {noise} noise, and secure summation hid all but the noisy totals."
    )
    if run.privacy.trusted_aggregator:
        release = f"A trusted aggregator added the noise ({mechanism})."
    return f"{methods_text(run.study)} {release}"


def _evaluation(run: "Report") -> str:
    held_out = (
        f"A keyed hash held out {run.study.method.validation:.0%} of {run.study.unit}s from "
        "training, and the model was validated on noisy counts over them, within the same ε."
    )
    if run.subject:
        held_out = "All the hospitals' patients were scored, and the model was then recalibrated."
    tested = "The model was evaluated without noise on separate test records."
    alone = "Each hospital also released its own counts, to which it added the whole noise."
    parts = (held_out, run.validation), (alone, run.by_hospital), (tested, run.test)
    found = [text for text, scores in parts if scores]
    return " ".join(found) or "All records were used for training. The model was not evaluated."


def _measures(run: "Report") -> str:
    if not (judged := [each for each in (*run.validation, *run.test) if each.judged]):
        return ""
    names = ["AUROC", *judged[0].measures] if judged[0].auroc else [*judged[0].measures]
    names.append("a calibration plot with its slope and intercept")
    if judged[0].risks:
        names.append(
            "sensitivity, specificity and predictive values at thresholds, and net benefit"
        )
    noise = " and, in validation, the privacy noise" if run.validation else ""
    return f"We report {', '.join(names)}. The 95% intervals cover sampling error{noise}."


def _eligibility(study: Study) -> str:
    rules, sentences = study.cohort, []
    if rules.from_events:
        entry = f"event of {_codes(rules.entry_codes)}" if rules.entry_codes else "event"
        sentences.append(
            f"Patients entered at their first {entry}, within a period of observation where the "
            "data state those."
        )
    first = [f"first stay by {rules.first_stay}"] if rules.first_stay else []
    if applied := [*rules.require, *first]:
        sentences.append(f"Every hospital applied these rules: {'; '.join(applied)}.")
    if rules.from_events or rules.outcome_time:
        limit = _moment(study, study.series.closes + rules.gap)
        sentences.append(f"Those whose outcome came earlier than {limit} were left out.")
    return " ".join(sentences)


def _window(study: Study) -> str:
    if not (events := study.encoding.events):
        return ""
    placed = study.cohort.from_events or study.series.opens
    opened = f" that began at {_moment(study, study.series.opens)}" if placed else ""
    earlier = (
        f", and from a look-back of {_span(events.lookback)} before it" if events.lookback else ""
    )
    return f"Events were taken from a window of {_span(events.window)}{opened}{earlier}."


def _follow_up(study: Study) -> str:
    if not (rules := study.cohort).from_events:
        return ""
    within = f"within {_span(rules.follow_up)} of" if rules.follow_up else "at any time after"
    lost = "were censored then" if study.reading.censored else "had no label"
    timed = rules.follow_up or study.reading.censored
    return (
        f"The outcome was the first event of {_codes(rules.outcome_codes)} {within} the window's end."
        + (f" Patients whose observation ended sooner {lost}." if timed else "")
        + (" Death was a competing event." if study.outcome.competing else "")
    )


def _codes(codes: Sequence[str]) -> str:
    return f"code {' or '.join(codes)}"


def _moment(study: Study, hour: float) -> str:
    origin = "entry" if study.cohort.from_events else "the stay's start"
    return f"{_span(abs(hour))} {'after' if hour > 0 else 'before'} {origin}" if hour else origin


def _span(hours: float) -> str:
    """Return hours as whole years, or as several whole days, where they are."""
    for unit, least in (("year", 1), ("day", 4)):
        count, rest = divmod(3600 * hours, SECONDS[f"{unit}s"])
        if count >= least and not rest:
            return counted(int(count), unit)
    return f"{hours:,g} hour{'' if hours == 1 else 's'}"
