"""A finished run, and its folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd

from aggregator.learning import Learning
from aggregator.results.effects import effects_table
from aggregator.results.exposure import ExposureResults
from aggregator.results.populations import StatedPopulation, cohort_table, population_notes
from aggregator.results.privacy_record import PrivacyRecord
from aggregator.results.report import Report
from aggregator.results.validation_table import validation_source
from aggregator.validated import subject_text
from protocols.disk.atomic import new_folder
from protocols.observer import Observer
from protocols.records.attachments import POOL_ATTACHMENTS, save_attachments
from protocols.records.records import Records
from protocols.records.writing import beside, write_csv
from protocols.study.results import UNFITTED
from protocols.study.study_file import study_text
from protocols.threads import one_blas_thread
from student.description import Description, Provenance
from student.strongest import strongest_columns
from student.student import Student


@dataclass(frozen=True, kw_only=True, repr=False)
class Run(Report):
    """What a study gives: the student, the released labels and the privacy record.

    Its other fields are those of `Report`.
    """

    labelled_pool: pd.DataFrame | None
    pool: Records | None = None
    queries: pd.DataFrame | None = None

    def with_caveats(self, *caveats: str) -> Self:
        """The run, with limits on its guarantee stated wherever that is."""
        privacy = self.privacy.with_caveats(*caveats)
        student = self.student.with_provenance(guarantee=privacy.guarantee)
        return replace(self, privacy=privacy, student=student)

    @property
    def report(self) -> Report:
        """The run, for a person to read."""
        return self

    def save(self, folder: Path | str) -> None:
        """Write the run's folder, whole or not at all. The folder must be new or empty."""
        with new_folder(Path(folder)) as draft:
            self.student.save(draft / "student")
            if unfitted := self.student.unfitted_weights_file():
                (draft / UNFITTED).write_bytes(unfitted)
            write_csv(draft / "labels.csv", [self.labels])
            for name in ("labelled_pool", "effects", "cohort", "tokens"):
                if (table := getattr(self, name)) is not None:
                    write_csv(draft / f"{name}.csv", [table])
            if self.exposure:
                write_csv(draft / "exposure.csv", [self.exposure.effects])
                write_csv(draft / "arms.csv", [self.exposure.arms])
            if self.pool:
                save_attachments(draft / POOL_ATTACHMENTS, self.pool)
            if self.queries is not None:
                self.queries.to_parquet(draft / "queries.parquet", use_dictionary=False)
            if (scores := self.validation_table) is not None:
                write_csv(draft / "validation.csv", [scores])
            if self.by_hospital:
                scores = pd.DataFrame([each.flat() for each in self.by_hospital])
                write_csv(draft / "by_hospital.csv", [scores.rename(columns={"group": "hospital"})])
            for name, text in {
                "privacy.json": self.privacy.model_dump_json(indent=1),
                "study.toml": study_text(self.study),
                "report.html": self.html(),
                **{f"figures/{name}.svg": svg for name, svg in self.figures.items()},
            }.items():
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_text(text, "utf-8")

    def __repr__(self) -> str:
        return f"Run({self.student!r}, epsilon={self.privacy.epsilon:.3g})"


def student_of(learning: Learning, guarantee: str = "") -> Student:
    """Return the student that the releases so far make."""
    study, model, encoder = learning.study, learning.model, learning.pool.encoder
    calibration, validation = learning.calibration, learning.validation
    stated = StatedPopulation.of(learning)
    provenance = Provenance(
        study=study.id,
        recalibrates=subject_text(study),
        hospitals=stated.hospitals,
        patients=stated.patients,
        population=str(stated),
        population_notes=population_notes(learning, stated),
        guarantee=guarantee,
        notes=learning.warnings,
        quality=validation,
        quality_source=validation_source(study, bool(learning.cutoffs)) if validation else "",
    )
    description = Description(
        label=study.label,
        outcome=study.outcome,
        calibration=calibration,
        architecture=model.architecture,
        provenance=provenance,
        reading=study.reading,
        encoding=encoder.encoding,
    )
    return Student(description, model.weights, encoder.learnt)


def assemble(learning: Learning, privacy: PrivacyRecord, observer: Observer) -> Run:
    """Return the run that the releases so far make."""
    study, pool, model = learning.study, learning.pool, learning.model
    student, labelled = student_of(learning, privacy.guarantee), None
    provenance = student.description.provenance
    for warning in learning.warnings:
        observer.notice(warning)
    if pool.records:
        scores = model.scores_of(pool.real_inputs, study.running.device)
        labelled = beside(
            pool.records.without(study.label, *study.outcome.columns).table,
            student.task.predictions(scores, learning.calibration),
        )
    with one_blas_thread():
        effects = effects_table(learning)
        strongest = [] if study.method.validate else strongest_columns(student, pool.inputs)
    exposure = ExposureResults.of(learning)
    return Run(
        study=study,
        student=student,
        labels=_label_table(learning),
        privacy=privacy,
        labelled_pool=labelled,
        pool=pool.records,
        queries=learning.queries(),
        effects=exposure.put_into(effects) if exposure else effects,
        exposure=exposure,
        trends=learning.trends,
        cohort=None if learning.counted else cohort_table(learning, StatedPopulation.of(learning)),
        strongest=tuple(strongest),
        tokens=learning.tokens,
        validation=provenance.quality,
        by_hospital=tuple(learning.by_hospital),
        notices=tuple(observer.notices),
        cutoffs=learning.cutoffs,
    )


def _label_table(learning: Learning) -> pd.DataFrame:
    """Return one row for each answered query, with its round and its number in the study."""
    tables, asked = [], 0
    for number, (total, labels) in enumerate(zip(learning.rounds, learning.labels, strict=True), 1):
        table = labels.copy()
        table.insert(0, "query", asked + table.index)
        table.insert(0, "round", number)
        tables.append(table)
        asked += len(table) if total.answered is None else len(total.answered)
    return pd.concat(
        tables or [pd.DataFrame(columns=["round", "query", "label"])], ignore_index=True
    )
