"""A trial's records as the hospitals' code reads them, encoded and hashed once for them all."""

from functools import cached_property, lru_cache

import pandas as pd

from learners.encoder import Encoder
from learners.specs import LINEAR
from protocols.arrays import Ints, Rows
from protocols.batches import Subset
from protocols.privacy.noise import Entropy
from protocols.study.study import Study
from simulations.comparison.trial import Trial
from teacher_node.kernel.cohort import Cohort


class Cohorts:
    """`everyone` is one cohort of every hospital's patients."""

    def __init__(self, trial: Trial, study: Study) -> None:
        records, self._secret = trial.data.records, trial.entropy.child("secret")
        if column := study.data.patient:
            records = records.with_columns({column: pd.Series(trial.teachers_patients)})
        self.everyone = _Held(records, study, self._secret)
        self._rows, self._study = trial.data.rows, study

    @staticmethod
    def of(trial: Trial, study: Study) -> "Cohorts":
        """Return the trial's own, unless the study reads the records in another way."""
        alike = study.encoding == trial.study.encoding
        alike &= study.method.validation == trial.study.method.validation
        return _shared_cohorts(trial) if alike else Cohorts(trial, study)

    @cached_property
    def hospitals(self) -> dict[str, Cohort]:
        return {
            name: _Slice(self.everyone, rows, self._study, self._secret)
            for name, rows in self._rows.items()
        }


@lru_cache(maxsize=1)
def _shared_cohorts(trial: Trial) -> Cohorts:
    return Cohorts(trial, trial.study)


class _Held(Cohort):
    """A cohort that keeps its features, since many rounds and arms read them."""

    def features(self, encoder: Encoder) -> Rows:
        return self.inputs(LINEAR, encoder)


class _Slice(_Held):
    """Some `rows` of a cohort, with the inputs and hashes that it has for them."""

    def __init__(self, whole: Cohort, rows: Ints, study: Study, secret: Entropy) -> None:
        super().__init__(whole.records.take(rows), study, secret, truth=whole.truth[rows])
        self._whole, self._rows, self._hashes = whole, rows, whole._hashes[rows]

    def inputs(self, model: str = LINEAR, encoder: Encoder | None = None) -> Rows:
        return Subset.of(self._whole.inputs(model, encoder), self._rows)
