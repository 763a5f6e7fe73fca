"""The student: the one model that a study publishes."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from pydantic_core import from_json
from safetensors import SafetensorError
from safetensors.numpy import load, save

from learners.architecture import Weights
from learners.encoder import Encoder
from learners.model import BASE, SHARE, Model
from learners.specs import LINEAR
from protocols.arrays import Floats
from protocols.disk.atomic import new_folder
from protocols.errors import InputError, raise_problems
from protocols.observer import Observer, Warner
from protocols.records.loading import Events, Role, load_records
from protocols.records.outcome import Outcome
from protocols.records.records import Records, Source
from protocols.records.settings import LocalColumn, Sources
from protocols.study.request import nested, section
from protocols.study.settings import validated
from student.description import Description as Description
from student.description import Provenance as Provenance
from student.description import model_card
from student.tasks import Task, task_of
from student.tasks.classes import ClassTask

DESCRIPTION, WEIGHTS, CARD = "student.json", "weights.safetensors", "MODEL_CARD.md"


@dataclass(frozen=True, repr=False)
class Student:
    """Predicts from raw records. scikit-learn's metrics and displays take it as a classifier.

    Example:
        >>> student = Student.load("run/student")
        >>> student.predict_proba(pd.read_csv("new_patients.csv")).shape
        (50, 2)
    """

    description: Description
    weights: Weights
    learnt: Weights
    # How this machine stores its records. Neither is saved.
    sources: Sources = field(default_factory=Sources)
    columns: Mapping[str, LocalColumn] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome:
        return self.description.outcome

    @cached_property
    def task(self) -> Task:
        return task_of(self.outcome)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.description.encoding, self.learnt)

    @cached_property
    def model(self) -> Model:
        return Model(self.description.architecture, self.weights)

    @property
    def classes_(self) -> NDArray[Any]:
        """The classes in sorted order, as whole numbers or booleans if they all are."""
        return np.sort(self.task.labels)

    def predict_proba(self, records: Source, *, events: Events | None = None) -> Floats:
        """The calibrated probabilities, of shape (records, classes), in the order of `classes_`.

        Args:
            records: A DataFrame or a file's path, with the columns that the study read.
            events: Their measurements over time, if the study had some.
        """
        scores = self._warned_scores(records, events)
        return self.probabilities(scores)[:, np.argsort(self.task.labels)]

    def predict(self, records: Source, *, events: Events | None = None) -> NDArray[Any]:
        """The class at the operating point; for findings, a 0 or 1 for each of `classes_`.

        For an outcome without classes, it is the first column of `predictions`.
        """
        scores = self._warned_scores(records, events)
        return self.task.predicted(scores, self.description.calibration)

    def predictions(self, records: Source, observer: Observer | None = None) -> pd.DataFrame:
        """The table that `fedpate predict` writes.

        Classes have `p_<class>` for each, and `prediction`. A time to an event has `risk_<H>` for
        each horizon. A number has `prediction`, and a 90% range from `lower` to `upper`.
        """
        scores = self.scores(records, observer or Warner())
        return self.task.predictions(scores, self.description.calibration)

    def predict_survival(
        self, records: Source, times: ArrayLike, *, events: Events | None = None
    ) -> Floats:
        """The chance of no event by each of `times`, of shape (records, times).

        Times are in the unit of the study's duration, from 0 to three times its longest horizon.
        """
        scores, times = self._warned_scores(records, events), np.asarray(times, float).ravel()
        return self.task.survival(scores, self.description.calibration, times)

    def read(
        self,
        records: Source,
        *,
        role: Role = "new",
        name: str = "The table",
        events: Events | None = None,
        observer: Observer | None = None,
    ) -> Records:
        """Records with their events or images and derived columns, as the study read its own."""
        return load_records(
            records,
            self.description.reading,
            role=role,
            name=name,
            sources=self.sources,
            columns=self.columns,
            observer=observer,
            events=events,
        )

    def scores(self, records: Source, observer: Observer | None = None) -> Floats:
        """The (records, heads) log odds before calibration. Data warnings go to `observer`."""
        records = records if isinstance(records, Records) else self.read(records, observer=observer)
        checked, inputs = self.encoder.checked(records, doubts=observer is not None)
        raise_problems(checked.faults)
        for doubt in checked.doubts:
            (observer or Observer()).notice(doubt)
        return self.model.scores_of(inputs)

    def probabilities(self, scores: Floats) -> Floats:
        """Calibrated (records, classes) probabilities, in the order of the outcome's classes."""
        if not isinstance(task := self.task, ClassTask):
            raise InputError(
                "This student's outcome has no classes. Use `predictions` or `predict`."
            )
        return task.probabilities(scores, self.description.calibration)

    def with_description(self, **changes: object) -> Self:
        return replace(self, description=self.description.model_copy(update=changes))

    def with_provenance(self, **changes: object) -> Self:
        provenance = self.description.provenance.model_copy(update=changes)
        return self.with_description(provenance=provenance)

    def save(self, folder: Path | str) -> None:
        """Write a new folder: JSON, safetensors and a model card."""
        architecture = self.description.architecture
        weights = self._weights_file(architecture.spec.stored(architecture, self.weights))
        files = dict.fromkeys(filter(None, [weights, self.unfitted_weights_file()]))
        description = self.with_description(weights_sha256=tuple(map(_digest, files))).description
        with new_folder(Path(folder)) as draft:
            (draft / DESCRIPTION).write_text(description.model_dump_json(indent=1), "utf-8")
            (draft / WEIGHTS).write_bytes(weights)
            (draft / CARD).write_text(model_card(description), "utf-8")

    def unfitted_weights_file(self) -> bytes | None:
        """Return a weights file with a scikit-learn student's training rows, while it has them."""
        unfitted = self.description.architecture.spec.holds_rows(self.weights)
        return self._weights_file(self.weights) if unfitted else None

    def _weights_file(self, weights: Weights) -> bytes:
        arrays = nested("model", weights) | nested("learnt", self.learnt)
        return save({k: np.array(v, order="C") for k, v in arrays.items()})

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        """From a student's folder, or from the run's folder that holds it.

        Raises:
            InputError: If a file is missing or damaged, or the weights are another student's.
        """
        folder = Path(folder)
        folder = folder / "student" if (folder / "student").is_dir() else folder
        try:
            fields = from_json((folder / DESCRIPTION).read_bytes())
            arrays = load(weights := (folder / WEIGHTS).read_bytes())
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"{folder} does not hold a whole student: {error}") from None
        description = validated(Description, fields, str(folder / DESCRIPTION))
        student = cls(description, section(arrays, "model"), section(arrays, "learnt"))
        try:
            student._check_weights()
            if description.weights_sha256 and _digest(weights) not in description.weights_sha256:
                raise InputError("It was changed, or is another student's.")
        except InputError as error:
            raise InputError(
                f"{folder / WEIGHTS} does not belong with {DESCRIPTION}. {error} Copy the "
                "student's whole folder again."
            ) from None
        return student.with_description(weights_sha256=())

    def _check_weights(self) -> None:
        """Raise unless the arrays are finite, and have the names and shapes that the model needs.

        It builds no plug-in or pretrained model, since the description may not be trusted yet.
        Those refuse the wrong names and shapes when they are first built.
        """
        stated, model = self.description.architecture, self.model
        if not all(np.isfinite(each).all() for each in self.weights.values()):
            raise InputError("Some weights are not finite numbers.")
        needed = self.encoder.architecture(stated.name, self.outcome)
        fits = (stated.input_shape, stated.outputs) == (needed.input_shape, needed.outputs)
        if not (fits and self.encoder.accepts_learnt()):
            raise InputError("The model does not fit the columns and the outcome.")
        if stated.spec.stacked:
            model.check()
        if base := section(self.weights, BASE):
            Model(self.encoder.architecture(LINEAR, self.outcome), base).check()
        if np.shape(self.weights.get(SHARE, ())) != ((1,) if base else (0,)):
            raise InputError("A network that corrects a linear model needs it, and its own share.")

    def fit(self, *_: object) -> Self:
        """scikit-learn looks for this method. A student is only ever taught by a study."""
        raise InputError("A student cannot be refitted on labelled records. Run a new study.")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, RegressorTags, Tags, TargetTags

        if not self.task.kind.has_classes:
            return Tags("regressor", TargetTags(required=True), regressor_tags=RegressorTags())
        tags = ClassifierTags(multi_label=self.outcome.separate_outputs)
        return Tags("classifier", TargetTags(required=True), classifier_tags=tags)

    def __repr__(self) -> str:
        return f"Student({self.description.architecture.name}, label={self.description.label!r})"

    def _warned_scores(self, records: Source, events: Events | None) -> Floats:
        observer = Warner()
        return self.scores(self.read(records, events=events, observer=observer), observer)


def _digest(file: bytes) -> str:
    return hashlib.sha256(file).hexdigest()
