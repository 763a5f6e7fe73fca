"""report.html, one page with no outside requests, and its figures."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from aggregator.methods.method import labels_text
from aggregator.results import figures, manuscript
from aggregator.results.charts import number_text
from aggregator.results.exposure import ExposureResults
from aggregator.results.page import Rows, render
from aggregator.results.privacy_record import PrivacyRecord, rounded_up
from aggregator.results.validation_table import (
    validated_headline,
    validation_source,
    validation_table,
)
from aggregator.validated import subject_text
from protocols.records.encode.table import Number
from protocols.study.study import Study
from student.quality.quality import Quality, quality_table
from student.quality.risk_table import RiskTable, decision_rows
from student.strongest import Strength
from student.student import Student
from student.tasks.curves import COMPETING, CURVES, INCIDENCE, SURVIVAL
from student.tasks.residuals import Trends

MAX_COLUMNS = 12
MAX_HEADS = 4
MAX_EFFECTS = 60
ROUND_THRESHOLDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
TESTED = "Scored without noise, so these figures are not private."


class Head(NamedTuple):
    """What is shown of one outcome: its figures' names, and its tables of thresholds."""

    name: str
    calibration: str
    decision_curve: str
    decisions: Rows
    every_threshold: Rows


class Scored(NamedTuple):
    key: str
    title: str
    source: str
    qualities: tuple[Quality, ...]

    @property
    def drawn(self) -> list[tuple[str, Quality]]:
        """The qualities that get figures, each with the end of its figures' names."""
        own = [each for each in self.qualities if each.curve and not each.group][:MAX_HEADS]
        if len(own) == 1:
            return [(self.key, own[0])]
        return [(f"{self.key}-{at}", each) for at, each in enumerate(own, 1)]


@dataclass(frozen=True, kw_only=True)
class Report:
    """The parts of a `Run` that a person reads.

    `validation` is the private score on held-out patients, if the study has one, and `by_hospital`
    is the same at each hospital. `test` is the score on a simulation's test records, which is not
    private. `effects` and `cohort` are the tables of effects.csv and cohort.csv. `cutoffs` has
    the fitted risk at some values of a validated column of points.
    """

    study: Study
    student: Student
    labels: pd.DataFrame
    privacy: PrivacyRecord
    strongest: tuple[Strength, ...] = ()
    tokens: pd.DataFrame | None = None
    validation: tuple[Quality, ...] = ()
    by_hospital: tuple[Quality, ...] = ()
    test: tuple[Quality, ...] = ()
    effects: pd.DataFrame | None = None
    cohort: pd.DataFrame | None = None
    exposure: ExposureResults | None = None
    trends: Trends | None = None
    notices: tuple[str, ...] = ()
    cutoffs: Mapping[float, float] = field(default_factory=dict)

    @property
    def subject(self) -> str:
        """What `--validate` named, in words. It is empty if the study trained its student."""
        return subject_text(self.study)

    @property
    def validation_table(self) -> pd.DataFrame | None:
        """The table of validation.csv, if the run has a private validation."""
        if not self.validation:
            return None
        named = (
            own.model_copy(update={"group": f"hospital: {own.group}"}) for own in self.by_hospital
        )
        thresholds = self._thresholds([each for each in self.validation if not each.group])
        qualities = [*self.validation, *named]
        return validation_table(qualities, thresholds, self.student.task, self.cutoffs)

    @property
    def population(self) -> str:
        """The end of the sentence "The student describes …"."""
        origin, share = self.student.description.provenance, self.study.method.validation
        held_out = f", after {100 * share:.3g}% were held out for validation" if share else ""
        return f"{origin.population}{held_out}."

    @property
    def population_notes(self) -> str:
        """Which hospitals each figure covers, if they are not the same for all."""
        return " ".join(self.student.description.provenance.population_notes)

    @property
    def headline(self) -> str | None:
        """The student's quality in one sentence, if it was scored."""
        if self.subject:
            return validated_headline(self.validation, self.student.task, bool(self.cutoffs))
        where = "test records" if self.test else "held-out records (a private estimate)"
        if self.test and self.student.description.provenance.hospitals < len(self.study.hospitals):
            where += ", which are not limited to those hospitals"
        overall = [each for each in self.test or self.validation if each.judged and not each.group]
        if not overall:
            return None
        return f"On {overall[0].rows:,} {where}, {self.student.task.headline(overall)}"

    @property
    def operating_point(self) -> str:
        return self.student.task.operating_point(self.student.description.calibration)

    @property
    def methods(self) -> str:
        """A paragraph on the methods, for a paper."""
        return manuscript.methods_paragraph(self)

    @cached_property
    def figures(self) -> dict[str, str]:
        """Each figure's SVG, by the name of its file in the folder `figures`."""
        drawn = {}
        for ending, quality in (pair for section in self._scored for pair in section.drawn):
            drawn[f"calibration-{ending}"] = figures.calibration_plot(quality)
            if risks := quality.risks:
                curve = figures.decision_curve(risks, self.study.method.thresholds)
                drawn[f"decision-curve-{ending}"] = curve
        if judged := {each.head for each in self.by_hospital if each.judged}:
            # The headline is of the last head too.
            head = [each.head for each in self.by_hospital if each.head in judged][-1]
            alike = [each for each in self.by_hospital if each.head == head]
            drawn["hospitals"] = figures.hospitals_plot(alike, self.student.task)
        if self.effects is not None and self.effects["estimate"].notna().any():
            name = self.student.task.effect_name
            drawn["effects"] = figures.effects_plot(self._drawn_effects, name)
        duration = "".join(self.study.outcome.columns[:1])
        lines = {} if self.cohort is None else dict(iter(self.cohort.groupby("statistic")))
        if SURVIVAL in lines:
            drawn["kaplan-meier"] = figures.survival_plot({"": lines[SURVIVAL]}, duration)
        if INCIDENCE in lines:
            causes = zip(self.study.outcome.heads, (INCIDENCE, COMPETING), strict=True)
            both = {cause: lines[name] for cause, name in causes}
            drawn["cumulative-incidence"] = figures.survival_plot(both, duration)
        if self.exposure and (curves := self.exposure.curves(duration)):
            name = "cumulative-incidence" if self.study.outcome.competing else "kaplan-meier"
            drawn[f"{name}-by-arm"] = curves
        return drawn

    def html(self) -> str:
        study, hospitals = self.study, quality_table(self.by_hospital)
        scored = [
            (each, quality_table(each.qualities), [self._head(*pair) for pair in each.drawn])
            for each in self._scored
        ]
        return render(
            Path(__file__).with_suffix(".html"),
            title=f"A private {'validation for' if self.subject else 'model of'} {study.label}",
            figures=self.figures,
            epsilon=rounded_up(self.privacy.epsilon),
            run=self,
            study=study,
            task=self.student.task,
            scored=scored,
            by_hospital=[{"Hospital": row.pop("Group")} | row for row in hospitals],
            cohort=[] if self.cohort is None else cohort_rows(self.cohort),
            more_effects=self.effects is not None and len(self.effects) > MAX_EFFECTS,
            effect_notes=self._effect_notes,
            strongest=self.strongest[:MAX_COLUMNS],
            releases=self._releases,
            roster=self._roster,
            attended=self._attended,
            labels=self.labels["label"].value_counts().items(),
            explanation=labels_text(study),
            checklist=manuscript.checklist(self),
        )

    @property
    def _scored(self) -> list[Scored]:
        sections = (
            Scored(
                "validation",
                "Private validation",
                validation_source(self.study, bool(self.cutoffs)),
                self.validation,
            ),
            Scored("test", "On the test records", TESTED, self.test),
        )
        return [each for each in sections if each.qualities]

    def _thresholds(self, qualities: Sequence[Quality]) -> list[float]:
        """Return the study's, or else round ones that suit any of the qualities."""
        tables = (each.risks for each in qualities if each.risks)
        round_ones = {each for risks in tables for each in _telling(risks, ROUND_THRESHOLDS)}
        return sorted(set(self.study.method.thresholds) or round_ones)

    def _head(self, ending: str, quality: Quality) -> Head:
        calibration, risks = f"calibration-{ending}", quality.risks
        if not risks:
            return Head(quality.head, calibration, "", [], [])
        chosen = self._thresholds([quality])
        # Held-out patients cannot be scored again, so their table also has every whole per cent.
        every = _telling(risks, np.arange(1, 100) / 100) if ending.startswith("validation") else []
        tables = [decision_rows([risks.decision(t) for t in own]) for own in (chosen, every)]
        if self.cutoffs and not self.study.method.thresholds:
            rows = decision_rows([risks.decision(t) for t in self.cutoffs.values()])
            tables[0] = [
                {"Score": f"{s:g}"} | row for s, row in zip(self.cutoffs, rows, strict=True)
            ]
        return Head(quality.head, calibration, f"decision-curve-{ending}", *tables)

    @property
    def _drawn_effects(self) -> pd.DataFrame:
        """All of them, or else those of the strongest columns, with their numbers rounded."""
        assert self.effects is not None
        ranks = {each.column: at for at, each in enumerate(self.strongest)}
        order = self.effects["column"].map(ranks).sort_values(kind="stable").index
        drawn = self.effects.loc[order[:MAX_EFFECTS].sort_values()]
        numbers = [each.name for each in self.study.encoding.columns if isinstance(each, Number)]
        for end in ("from", "to"):
            values = pd.to_numeric(drawn[end].where(drawn["column"].isin(numbers)), errors="coerce")
            drawn[end] = drawn[end].where(values.isna(), values.map(number_text))
        return drawn

    @property
    def _effect_notes(self) -> list[str]:
        """Each note on the effects that are drawn, after the columns that have it."""
        if self.effects is None:
            return []
        noted = self._drawn_effects.query("note != ''").groupby("note", sort=False)["column"]
        return [f"{', '.join(columns.unique())}: {note}" for note, columns in noted]

    @property
    def _releases(self) -> Rows:
        """A trusted aggregator's noise is not the plan's, so only its own record can tell it."""
        if self.privacy.trusted_aggregator:
            described = [_parameters(each) for each in self.privacy.releases]
        else:
            described = [each.description for each in self.study.plan]
        parts = ((*text.rpartition("; ")[::2], n) for text, n in Counter(described).items())
        return [
            {
                "Release": _sentence(what or noise),
                "Noise scale": noise.removeprefix("noise scale ") if what else "",
                "Times": str(times),
            }
            for what, noise, times in parts
        ]

    @property
    def _roster(self) -> Rows:
        study = self.study
        return [
            {"Hospital": each.name, f"Declared {study.unit}s": f"{each.patients:,}"}
            | ({} if self.subject else {"Teachers": f"{study.teachers_at(each):,}"})
            for each in study.hospitals
        ]

    @property
    def _attended(self) -> Rows:
        rows = []
        participation = self.privacy.participation
        for (names, lost), same in groupby(participation, lambda each: (each.hospitals, each.lost)):
            first, *others = (each.release for each in same)
            who = "All" if len(names) == len(self.study.hospitals) else ", ".join(names)
            span = " to ".join([first, *others[-1:]])
            rows.append(
                {"Release": span, "Hospitals": "Lost half-way, and still charged" if lost else who}
            )
        return rows


def cohort_rows(cohort: pd.DataFrame) -> Rows:
    """Return cohort.csv as a paper's Table 1, without the curves."""
    rows, last = [], None
    without = cohort["without"] if "without" in cohort else [None] * len(cohort)
    figures = cohort.loc[:, :"upper"].itertuples(index=False)
    for (column, statistic, value, *numbers), absent in zip(figures, without, strict=True):
        if statistic in CURVES:
            continue
        if statistic in ("share", "missing"):
            shown = [f"{each:.1%}" for each in numbers]
        elif statistic in ("patients", "rows"):
            shown = [f"{each:,.0f}" for each in numbers]
        else:
            shown = [number_text(each) for each in numbers]
        rows.append(
            {
                "Column": "" if column == last or pd.isna(column) else str(column),
                "Statistic": value if statistic == "share" else statistic,
                "Estimate": "" if math.isnan(numbers[0]) else shown[0],
                "95% interval": "" if math.isnan(sum(numbers[1:])) else " to ".join(shown[1:]),
            }
        )
        if absent is not None:
            rows[-1]["Hospitals"] = f"Without {absent}" if absent else "All"
        last = column
    return rows


def _telling(risks: RiskTable, thresholds: Sequence[float] | np.ndarray) -> list[float]:
    """Return the thresholds that flag neither almost everyone nor almost nobody."""
    low, high = risks.quantile(0.05), risks.quantile(0.995)
    return [float(each) for each in thresholds if low < each < high] or [round(float(high), 3)]


def _parameters(release: dict[str, object]) -> str:
    numbers = ((k.replace("_", " "), v) for k, v in release.items() if isinstance(v, int | float))
    listed = ", ".join(f"{name} {value:.5g}" for name, value in numbers)
    return f"{release['what']}; {str(release['noise']).replace('_', ' ')} with {listed}"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
