"""What `--validate` names, and the settings and the encoding that follow from it."""

import hashlib
import re
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Number
from protocols.records.outcome import Outcome
from protocols.records.read.headers import matching
from protocols.records.select.formulas import Formula
from protocols.sections import flag_of
from protocols.study.request import nested
from protocols.study.settings import MethodSettings, Settings
from student.student import DESCRIPTION, Student

STUDENT, FORMULA = "an earlier student", "validated_score"
#: The settings of the method that mean something without training.
APPLY = "validate", "groups", "by_hospital", "thresholds", "mechanism"
_FORMULA_MARKS = re.compile(r"[-+*/<>=`(]")


def resolved_subject(settings: Settings, observer: Observer) -> Settings:
    """Return settings whose `validate` is a column's name, or says that `files.student` is meant.

    A formula becomes a derived column. A student supplies whatever the settings leave open of its
    outcome and of how its records are read.
    """
    if not (named := settings.method.validate):
        return settings
    folder = settings.files.student if named == STUDENT else _student_folder(named)
    files = settings.files.model_copy(update={"student": folder})
    method = _without_training(settings.method, observer)
    settings = settings.model_copy(update={"files": files, "method": method})
    if folder or named == STUDENT:
        return _with_student(settings, earlier_student(settings)).with_options(validate=STUDENT)
    if _is_formula(named):
        derive = settings.cohort.derive | {FORMULA: named}
        settings, named = settings.with_options(derive=derive), FORMULA
    own = [settings.data.label or "", *settings.data.outcome_columns.values()]
    if found := matching([named, *settings.cohort.sources(named)], own):
        raise InputError(f"--validate reads {found[0]!r}, which is part of the outcome.")
    return settings.with_options(validate=named)


def earlier_student(settings: Settings) -> Student:
    if not settings.files.student:
        raise InputError("Name the student's folder with --validate.")
    return Student.load(settings.files.student)


def student_digest(student: Student) -> str:
    """Return the SHA-256 of all that shapes a student's predictions."""
    arrays = nested("model", student.weights) | nested("learnt", student.learnt)
    stated = student.description.model_dump_json(include={"calibration", "encoding"})
    return hashlib.sha256(save(arrays) + stated.encode()).hexdigest()


def subject_of(settings: Settings) -> tuple[Outcome, Encoding]:
    """Return the outcome and the encoding of a study that validates."""
    named, outcome = settings.method.validate or "", settings.declared_outcome()
    if named == STUDENT:
        found = earlier_student(settings).description
        if _form(found.outcome) != _form(outcome):
            raise InputError(
                "The student predicts another outcome, or by other horizons. Leave out the "
                "outcome's options, and the student's own are used."
            )
        return found.outcome.model_copy(update={"columns": outcome.columns}), found.encoding
    if outcome.heads[1:] and not outcome.competing:
        raise InputError("A column scores one class or finding. Pick it with --positive.")
    if outcome.parameters.get("horizons", ())[1:]:
        raise InputError("A column gives the risk by one time. Give only that --horizon.")
    if (own := settings.data.setting(named)).stated_type == "category":
        raise InputError(
            "Categories have no order to validate. Give them points in a formula, as in --validate "
            f"\"2 if {named} == 'high' else 1 if {named} == 'medium' else 0\"."
        )
    column = Number(name=named, knots=(0, 1), levels=(0, 1), open=True, missing=own.missing)
    return outcome, Encoding(columns=(column,))


def subject_text(settings: Settings) -> str:
    """Return what is validated, in words, or nothing."""
    if (named := settings.method.validate) in (None, STUDENT):
        return named or ""
    formula = settings.cohort.derive.get(FORMULA) if named == FORMULA else None
    return f"the formula “{formula}”" if formula else f"the column “{named}”"


def _form(outcome: Outcome) -> object:
    """Return what must not change between a student's outcome and that on which it is scored."""
    event = outcome.heads[0] if outcome.binary or outcome.columns else None
    limits = [outcome.parameters.get(name) for name in ("horizons", "bounds")]
    return outcome.task, len(outcome.heads), len(outcome.columns), event, limits


def _student_folder(named: str) -> Path | None:
    """Text that has the form of a path, and is no formula's either, must be a student's folder."""
    folder = Path(named)
    if len(named) < 250 and any((folder / own / DESCRIPTION).is_file() for own in ("", "student")):
        return folder.resolve()
    if re.match(r"\.*[/\\]|~", named) or (len(named) < 250 and "/" in named and folder.exists()):
        raise InputError(f"--validate {named!r} holds no student: it has no {DESCRIPTION}.")
    return None


def _is_formula(named: str) -> bool:
    """Names such as `CHA2DS2-VASc` and `risk (%)` are columns."""
    if not _FORMULA_MARKS.search(re.sub(r"(?<=\w)-(?=\w)", "", named)):
        return False
    try:
        return bool(Formula(named))
    except InputError:
        if re.search(r"[+*<>=]", named):
            raise
        return False


def _without_training(method: MethodSettings, observer: Observer) -> MethodSettings:
    if method.mechanism not in ("laplace", "skellam"):
        raise InputError("--validate needs the hospitals to add the noise. Leave out --mechanism.")
    kept = MethodSettings(**{name: getattr(method, name) for name in APPLY})
    fields = MethodSettings.model_fields
    flags = [
        flag_of(name, fields[name])
        for name, value in method
        if value != getattr(kept, name) and name not in ("validation", "student_model")
    ]
    if flags:
        observer.notice(f"--validate trains nothing, so it ignores {', '.join(flags)}.")
    return kept


def _with_student(settings: Settings, student: Student) -> Settings:
    found, fields = student.description, Settings.sections()
    reading = found.reading
    own: dict[str, Any] = dict(reading.cohort) | dict(reading.images)
    if found.encoding.events or reading.cohort.from_events:
        own |= dict(reading.series) | {"patient": reading.patient}
    own |= {"label": found.label, "missing": tuple(_missing_codes(reading.missing))}
    own |= student.task.kind.options()
    stated = {name: value for section in fields for name, value in getattr(settings, section)}
    defaults = {name: value for section in fields for name, value in getattr(Settings(), section)}
    left_open = {name: own[name] for name in own if stated.get(name) == defaults.get(name)}
    derive = reading.cohort.derive | settings.cohort.derive
    return settings.with_options(
        **left_open | {"derive": derive, "student_model": found.architecture.name}
    )


def _missing_codes(missing: dict[str, tuple[str, ...]]) -> list[str]:
    return [f"{name}={code}" for name, codes in missing.items() for code in codes]
