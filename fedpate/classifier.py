"""`simulate` as a scikit-learn estimator."""

import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import joblib
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, clone, is_classifier
from sklearn.utils import check_consistent_length
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from aggregator.planning.features import MIN_POOL_ROWS
from learners.architecture import Architecture
from learners.plugins import plugin_factory, register_model
from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.observer import Warner
from protocols.privacy.noise import Entropy
from protocols.records.records import Records, patient_numbers
from protocols.study.settings import DEFAULT_EPSILON, Settings
from simulations.preparing import prepare
from simulations.running import run_simulation
from simulations.splitting import MAX_POOL, SET_ASIDE

LABEL = "class of y"


class BudgetWarning(UserWarning):
    """Each fit of a `PATEClassifier` spends its own ε, and nothing adds them up."""


class PATEClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A differentially private classifier: the student of a study that is simulated in `fit`.

    Each fit spends its own ε. Fits on the same patients add up, as in cross-validation or a grid
    search, and no ε covers their scores or an earlier step of a pipeline that learns from X.

    Args:
        teacher: An unfitted scikit-learn classifier, or a model's name. By default, graded votes.
        student: The same, for the model that predicts. By default, as in `simulate`.
        epsilon: The most that one fit may cost each patient.
        delta: By default, the smaller of 1e-5 and one over the patients.
        hospitals: How many hospitals the patients are dealt to, without `site`. By default, ten.
        site: The column of X that says which hospital holds a row.
        patient: The column of X with patient ids. Without one, the guarantee is for each row.
        options: Any other settings in docs/settings.md, such as `{"votes": "class"}`. The columns
            of an array are named x0, x1 and so on.
        random_state: Makes a fit repeatable, and voids its guarantee.

    Attributes:
        classes_: The values of y, sorted. They are taken to be public.
        student_: The `Student`. Its classes are places in `classes_`.
        privacy_: The fit's `PrivacyRecord`.

    Example:
        >>> X, y = records.drop(columns="died"), records["died"]
        >>> model = PATEClassifier(epsilon=3, patient="patient").fit(X, y)
        >>> model.predict_proba(X[:5]).shape, model.privacy_.epsilon <= 3
        ((5, 2), True)
    """

    def __init__(
        self,
        teacher: Any = None,
        student: Any = None,
        *,
        epsilon: float = DEFAULT_EPSILON,
        delta: float | None = None,
        hospitals: int | None = None,
        site: str | None = None,
        patient: str | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.teacher = teacher
        self.student = student
        self.epsilon = epsilon
        self.delta = delta
        self.hospitals = hospitals
        self.site = site
        self.patient = patient
        self.options = options
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, *, pool: ArrayLike | None = None) -> Self:
        """Run a study on the labelled records, which may hold text and missing values.

        `pool` has unlabeled records with the columns of X. Without it, 15% of the patients are set
        aside as the pool. No pool is protected.
        """
        labels = validate_data(self, y=y)
        check_classification_targets(labels)
        records = self._table(X, reset=True)
        check_consistent_length(records, labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise InputError("y has only one class. A model needs two or more.")
        settings = self._settings(len(classes))
        labelled, observer = records.assign(**{LABEL: codes}), Warner()
        if pool is None:
            aside = self._set_aside(records, settings)
            labelled, unlabeled = labelled[~aside], _filled(records[aside], observer)
        elif isinstance(pool, pd.DataFrame) and hasattr(self, "feature_names_in_"):
            unlabeled = pool  # It need not have the ids or the site.
        else:
            unlabeled = self._table(pool, reset=False)
        simulation = prepare(settings, observer, records=labelled, pool=unlabeled)
        exposed = " The patients who were set aside as the pool are not protected." * (pool is None)
        warnings.warn(
            f"Each fit spends its own ε, here {settings.privacy.epsilon:g}. Fits on the same "
            f"patients add up, as in cross-validation or a search.{exposed}",
            BudgetWarning,
            stacklevel=2,
        )
        run = run_simulation(simulation, observer)
        self.classes_, self.student_, self.privacy_ = classes, run.student, run.privacy
        architecture = run.student.model.architecture
        self._factory = None if architecture.spec.built_in else plugin_factory(architecture.name)
        return self

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return calibrated (records, classes) probabilities, in the order of `classes_`."""
        check_is_fitted(self, "student_")
        if self._factory:  # It may have been fitted in another process.
            register_model(self.student_.model.architecture.name, self._factory)
        return np.asarray(self.student_.predict_proba(self._table(X, reset=False)))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the likeliest class. A rare one seldom is: put a threshold on `predict_proba`."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = self.random_state is None
        tags.classifier_tags.poor_score = True  # on a few hundred records, as its checks use
        return tags

    def _settings(self, classes: int) -> Settings:
        seed = self.random_state
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31)
        own = {
            "label": LABEL,
            "classes": [str(code) for code in range(classes)],
            "teacher_model": _model_name(self.teacher),
            "student_model": _model_name(self.student),
            "seed": seed,
            "epsilon": self.epsilon,
            "delta": self.delta,
            "hospitals": self.hospitals,
            "site": self.site,
            "patient": self.patient,
        }
        # Nothing says when an unnamed column was recorded, so a telling one is not taken for a leak.
        options = {} if hasattr(self, "feature_names_in_") else {"confirm": "x*"}
        options |= self.options or {}
        if taken := sorted(options.keys() & {*own, "positive", "findings", "duration", "bounds"}):
            raise InputError(f"`options` cannot hold {taken[0]!r}: y or a parameter decides it.")
        return Settings().with_options(**own, **options)

    def _table(self, X: ArrayLike, *, reset: bool) -> pd.DataFrame:
        """Return X with its columns named as they were in `fit`. A DataFrame keeps its types."""
        checks: dict[str, Any] = {"dtype": None, "ensure_all_finite": "allow-nan"}
        values = validate_data(
            self, X, reset=reset, skip_check_array=isinstance(X, pd.DataFrame), **checks
        )
        numbered = [f"x{at}" for at in range(self.n_features_in_)]
        names = list(getattr(self, "feature_names_in_", numbered))
        return pd.DataFrame(values).set_axis(names, axis=1).reset_index(drop=True)

    def _set_aside(self, records: pd.DataFrame, settings: Settings) -> Bools:
        """Return the rows of some patients, as `simulate` would, but none for a test set."""
        patients: Ints = np.arange(len(records))
        if self.patient:
            patients = patient_numbers([Records.load(records)], self.patient)
        count, entropy = patients.max() + 1, Entropy.for_simulation(settings.running.seed)
        place = entropy.stream("pool").permutation(count)[patients]
        return np.asarray(place < min(math.ceil(SET_ASIDE * count), MAX_POOL))


def _filled(pool: pd.DataFrame, observer: Warner) -> pd.DataFrame:
    """Return a pool that is large enough to encode, since an estimator must fit even toy data."""
    if len(pool) >= MIN_POOL_ROWS:
        return pool
    observer.notice(
        f"The pool has only {len(pool)} records, which are repeated. Expect a poor model."
    )
    return pool.iloc[np.arange(MIN_POOL_ROWS) % len(pool)]


def _model_name(model: Any) -> str | None:
    """Return a model's name. An estimator is registered under one that its parameters decide."""
    if isinstance(model, str | None):
        return model
    if not (isinstance(model, BaseEstimator) and is_classifier(model)):
        raise InputError(f"Give a scikit-learn classifier or a model's name, not {model!r}.")
    unfitted = clone(model)
    name = f"{type(model).__name__}-{joblib.hash(repr(unfitted.get_params()))[:8]}"
    register_model(name, partial(_new, unfitted))
    return name


def _new(estimator: Any, _: Architecture) -> Any:
    return clone(estimator)
