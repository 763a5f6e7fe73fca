"""A label that is one of two classes, one of several, or a list of findings."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pandas as pd
from scipy import special

from protocols.arrays import Bools, Floats
from protocols.errors import InputError
from protocols.limits import MAX_CLASSES
from protocols.outcomes.kind import OutcomeKind, Targets
from protocols.records import cells
from protocols.records.faults import Fault
from protocols.records.outcome import CLASSES, Outcome
from protocols.records.records import Records
from protocols.sections import Flag, Section, Several, Text

NO_FINDING = frozenset({"no finding", "no findings", "none", "normal"})
OTHER = "other"
EXP_STEPS = 2**30  # A softmax's terms are whole numbers up to this, so they add up in any order.
_UNKNOWN = re.compile(r"\.[a-z_]|-+|unk(nown)?|missing|not (known|recorded|available)|pending")
_CENSORED = re.compile(r"cnsr|censor|(^|[^a-z])cens($|[^a-z])", re.I)
NO_EVENT_WORDS = frozenset(
    {"0", "-1", "absent", "alive", "benign", "censored", "healthy", "neg", "negative", "normal"}
)
EVENT_WORDS = frozenset(
    {"dead", "death", "deceased", "died", "expired", "malignant", "pos", "positive", "present"}
)


class LabelValues(Section):
    positive: Annotated[Text | None, Flag("CLASS")] = None
    """The class of interest. Every other value then counts as one class."""
    classes: Annotated[Several[Text], Flag("VALUE", "class")] = ()
    """The values that the label takes. A simulation finds them; a real study assumes 0 and 1."""


class ClassOptions(LabelValues):
    findings: Annotated[str | None, Flag("MARK")] = None
    """The mark between findings, if a label can list several."""


class Classes(OutcomeKind):
    """Each head is a yes-or-no question, and a row's targets are its answers."""

    name = CLASSES
    Options = ClassOptions
    has_classes = True
    cells = 2

    @classmethod
    def of(cls, outcome: Outcome) -> "Classes":
        if outcome.separator:
            return Findings(outcome)
        return TwoClasses(outcome) if len(outcome.classes) == 2 else SeveralClasses(outcome)

    @classmethod
    def declare(cls, label: str, options: ClassOptions) -> Outcome:
        values, positive, separator = list(options.classes), options.positive, options.findings
        if separator:
            parts = (part.strip() for value in values for part in value.split(separator))
            values = [part for part in parts if class_key(part) not in NO_FINDING]
        names = class_names(values)
        spelt = {class_key(name): name for name in names}
        refuse_reversed_flag(label, names, positive)
        if len(names) < (1 if separator else 2):
            found = f"only one class, {names[0]!r}" if names else "no values"
            raise InputError(f"The label {label!r} has {found}. A model needs two or more.")
        if positive is not None:
            if class_key(positive) not in spelt:
                raise InputError(
                    f"--positive {positive!r} is not a class of {label!r}: {names[:12]}."
                )
            chosen = spelt[class_key(positive)]
            if separator:
                return Outcome(classes=(chosen,), separator=separator)
            if len(others := [name for name in names if name != chosen]) == 1:
                return Outcome(classes=(others[0], chosen), rest=False)
            lumped = f"not {chosen}" if class_key(chosen) == OTHER else OTHER
            return Outcome(classes=(lumped, chosen), rest=True)
        if len(names) > MAX_CLASSES:
            raise InputError(
                f"The label {label!r} has {len(names):,} different values; the limit is "
                f"{MAX_CLASSES} classes. If it is a number, give its public limits with --bounds "
                "LOW,HIGH. If it is a time to an event, name it with --duration, name the event "
                "with --label, and give a --horizon."
            )
        if len(names) == 2 and not separator and not _second_is_the_event(*map(class_key, names)):
            raise InputError(
                f"The label {label!r} is {names[0]!r} or {names[1]!r}. Say which is the event "
                f"whose risk you want: --positive {names[0]!r} or --positive {names[1]!r}."
            )
        return Outcome(classes=tuple(names), separator=separator)

    def options(self) -> dict[str, Any]:
        outcome, only = self.outcome, len(self.outcome.heads) == 1
        positive = outcome.heads[0] if only else None
        return {"classes": outcome.classes, "positive": positive, "findings": outcome.separator}

    def read(self, records: Records, label: str) -> tuple[Bools, Targets]:
        return self.read_column(records.column(label))

    def read_column(self, column: pd.Series) -> tuple[Bools, Bools]:
        """Return which cells hold a label, and a (rows, heads) matrix of the heads that each has."""
        labels, heads = cells.distinct(column), [class_key(name) for name in self.outcome.heads]
        named = [self._named(spelling) for spelling in labels.spellings]
        labelled = np.array([bool(own) for own in named])
        truth = np.array([[head in own for head in heads] for own in named])
        return labelled[labels.places], truth[labels.places]

    def faults(self, records: Records, label: str) -> list[Fault]:
        labels = cells.distinct(records.column(label))
        strays = np.array(list(map(self._is_stray, labels.spellings)))[labels.places]
        return stray_labels(records, label, self.outcome, strays)

    def events(self, targets: Targets) -> Bools:
        return targets

    def counts(self, targets: Targets) -> Floats:
        return np.stack([~targets, targets], axis=2).astype(float)

    def first_logits(self, baseline: Floats) -> Floats:
        return np.asarray(np.log(baseline[:, 1] / baseline[:, 0]))

    def risks(self, logits: Floats) -> Floats:
        """Return (rows, heads): each head's chance. SciPy's functions treat every entry alike."""
        return np.asarray(special.expit(logits))

    def probabilities(self, risks: Floats) -> Floats:
        """Return (rows, classes) in the order of the outcome's classes, from each head's risk."""
        return np.column_stack(self.class_columns(list(risks.T)))

    @abstractmethod
    def class_columns(self, risks: list[Floats]) -> list[Floats]:
        """Return `probabilities` column by column, in elementwise steps that can be exported."""

    def residuals(self, logits: Floats, targets: Targets, baseline: Floats) -> Floats:
        return np.asarray(targets - self.risks(logits))

    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        risks = self.risks(logits)
        return risks * (1 - risks)

    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        return generator.logistic(size=logits.shape) < logits

    @property
    def cell_targets(self) -> Targets:
        return np.array([[False], [True]])

    def risk_curves(self, baseline: Floats) -> dict[str, Callable[[Floats], Floats]]:
        return {"risk": special.expit}

    def _named(self, spelling: str) -> set[str]:
        """Return the keys that a cell names. There are none if it is blank or a stray."""
        return set() if self._is_stray(spelling) else {class_key(spelling)} - {""}

    def _is_stray(self, spelling: str) -> bool:
        return not (self.outcome.rest or class_key(spelling) in self._keys)

    @cached_property
    def _keys(self) -> set[str]:
        return {"", *map(class_key, self.outcome.classes)}


class TwoClasses(Classes):
    """One head: the second class against the first."""

    def class_columns(self, risks: list[Floats]) -> list[Floats]:
        return [1 - risks[0], risks[0]]


class SeveralClasses(Classes):
    """A head for each class, under one softmax."""

    def first_logits(self, baseline: Floats) -> Floats:
        return np.asarray(np.log(baseline[:, 1]) - np.log(baseline[:, 1]).mean())

    def risks(self, logits: Floats) -> Floats:
        powers = special.exp2((logits - logits.max(axis=1, keepdims=True)) * math.log2(math.e))
        powers = np.rint(EXP_STEPS * powers)
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))

    def class_columns(self, risks: list[Floats]) -> list[Floats]:
        risks = [np.maximum(risk, 1e-12) for risk in risks]
        total = sum(risks)
        return [risk / total for risk in risks]

    def curvature(self, logits: Floats, baseline: Floats) -> Floats:
        """Classes move together, which steepens each: exactly by this much when all are alike."""
        classes: int = logits.shape[1]
        return super().curvature(logits, baseline) * (classes / (classes - 1))

    def sample(self, logits: Floats, baseline: Floats, generator: np.random.Generator) -> Targets:
        drawn = logits + generator.gumbel(size=logits.shape)
        return np.asarray(drawn == drawn.max(axis=1, keepdims=True))


class Findings(Classes):
    """A head for each finding, of which a cell lists any number. Other findings are ignored."""

    def class_columns(self, risks: list[Floats]) -> list[Floats]:
        return risks

    def _named(self, spelling: str) -> set[str]:
        return {class_key(part) for part in spelling.split(self.outcome.separator)} - {""}

    def _is_stray(self, spelling: str) -> bool:
        return False


def class_names(values: Sequence[str]) -> list[str]:
    """Return a label's classes, in order. Of several spellings for one, the first names it."""
    spelt = {class_key(value): value for value in reversed(values) if class_key(value)}
    return [spelt[key] for key in sorted(spelt, key=_natural)]


def refuse_reversed_flag(
    label: str, names: Sequence[str], positive: str | None, also: re.Pattern[str] | None = None
) -> None:
    """Ask which value is the event, if a flag's name says that 1 may mean its absence."""
    flag = names and {"0", "1"}.issuperset(map(class_key, names))
    if positive is None and flag and (_CENSORED.search(label) or (also and also.search(label))):
        raise InputError(
            f"The name {label!r} suggests a flag for being censored or free of the event. Say which "
            "value is the event: --positive 0 if 1 means censored, as CDISC's CNSR does, or else "
            "--positive 1."
        )


def stray_labels(records: Records, label: str, outcome: Outcome, strays: Bools) -> list[Fault]:
    """Return the fault of the rows whose label the study does not know, if there are any."""
    if not strays.any():
        return []
    column = records.column(label)
    text = (
        f"{records.source}: the label {column.name!r} holds "
        f"{cells.distinct(column[strays]).spellings[0]!r}, which is none of the study's classes "
        f"{list(outcome.classes)}."
    )
    return [Fault(text, strays)]


def stray_classes(values: Sequence[str]) -> list[str]:
    """Return a label's values that look like codes for "unknown", beside two or more real classes."""
    by_key = {class_key(value): value for value in values if class_key(value)}
    if len(by_key) > MAX_CLASSES:  # These are no classes at all.
        return []
    if {"0", "1"} <= by_key.keys() and "2" not in by_key:
        return [value for key, value in by_key.items() if key not in ("0", "1")]
    codes = {str(each) for each in (9, *cells.SENTINELS) if str(each - 1) not in by_key}
    strays = [v for key, v in by_key.items() if key in codes or _UNKNOWN.fullmatch(key)]
    return strays if len(by_key) - len(strays) >= 2 else []


def class_key(spelling: str) -> str:
    """Return what the spellings of one class share."""
    key = cells.key(spelling)
    return {"y": "1", "n": "0"}.get(key, key)


def _second_is_the_event(first: str, second: str) -> bool:
    """Return whether two classes' names leave no doubt that the second is the event."""
    if first in EVENT_WORDS or second in NO_EVENT_WORDS:
        return False
    return (
        first in NO_EVENT_WORDS
        or second in EVENT_WORDS
        or first in (f"no {second}", f"not {second}")
    )


def _natural(key: str) -> tuple[int, str]:
    return (int(key) if key.isdecimal() else -1, key)
