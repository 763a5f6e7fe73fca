"""The aggregator's unlabeled records, in the forms that models read."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from aggregator.journal import Journal
from learners.architecture import Weights
from learners.encoder import Encoder
from protocols.arrays import Floats, Ints, Rows
from protocols.errors import InputError, raise_problems
from protocols.outcomes import outcome_kind
from protocols.records import cells
from protocols.records.outcome import Outcome
from protocols.records.records import Records
from protocols.study.cohort_counts import parsed
from protocols.study.request import Content, nested
from protocols.study.settings import Data
from protocols.study.study import Study
from student.marginals import Marginal


@dataclass
class Pool:
    """With `synthetic` features, those stand in for the records in everything that is sent.

    `rules` are the cohort's. The records need not satisfy them.
    """

    records: Records | None
    encoder: Encoder
    patient_column: str | None = None
    rules: tuple[str, ...] = ()
    synthetic: Floats | None = None
    _knots: Weights = field(default_factory=dict)
    _inputs: dict[str, Rows] = field(default_factory=dict)
    _marginals: dict[int, Marginal] = field(default_factory=dict)

    @classmethod
    def open(cls, study: Study, records: Records | None, journal: Journal | None = None) -> Self:
        """What is learnt on the pool goes through the `journal`, so a resumed study has the same."""
        seed, device = study.running.seed or 0, study.running.device

        def learn() -> Weights:
            return Encoder.learn(study.encoding, records, seed=seed, device=device).learnt

        learnt = journal.once("learnt", learn) if journal and study.encoding.images else learn()
        encoder = Encoder(study.encoding, learnt, device)
        return cls(
            records, encoder, patient_column(study.data, study.outcome), study.cohort.require
        )

    def __post_init__(self) -> None:
        if self.records:
            raise_problems(self.encoder.check(self.records, files=False).faults)

    @property
    def content(self) -> Content:
        """What every request adds, so that hospitals encode their records as the pool is."""
        return nested("learnt", self.encoder.learnt) | nested("knots", self._knots)

    @property
    def patients(self) -> Ints:
        """The patient of each row of `inputs`, numbered from 0. Without ids, each row is one."""
        if self.synthetic is not None or self.records is None:
            return np.arange(0 if self.synthetic is None else len(self.synthetic))
        return self.real_patients

    @property
    def real_patients(self) -> Ints:
        known = pool_patients(self.records, self.patient_column) if self.records else None
        return np.arange(len(self.records or ())) if known is None else known

    @cached_property
    def values(self) -> Floats:
        """(records, columns): the real records' numbers, and the places of their categories."""
        encoding = self.encoder.encoding
        if not (self.records and encoding.columns):
            return np.zeros((0, len(encoding.columns)))
        table = encoding.select(self.encoder.table(self.records), self.records.source)
        return np.array([parsed(each, table[each.name]) for each in encoding.columns]).T

    def marginal(self, place: int) -> Marginal:
        """Return the distribution of a column within the `rules`. Ask only after any `refit`."""
        if place not in self._marginals:
            column = self.encoder.encoding.columns[place]
            self._marginals[place] = Marginal.of(column, self.values[:, place]).within(self.rules)
        return self._marginals[place]

    def shared_marginal(self, place: int) -> Marginal:
        """As `marginal`, but from the encoding alone if nothing of the records may be sent."""
        if self.synthetic is None:
            return self.marginal(place)
        return Marginal.of(self.encoder.encoding.columns[place], np.zeros(0)).within(self.rules)

    def refit(self, knots: Weights) -> None:
        """Give some number columns other knots and levels: see `Encoding.with_knots`."""
        if knots:
            self.encoder = replace(self.encoder, encoding=self.encoder.encoding.with_knots(knots))
            self._knots, self._inputs = self._knots | knots, {}

    def learn(self, arrays: Weights) -> None:
        """Add to what the encoder has learnt, before any `refit`."""
        self.encoder = replace(self.encoder, learnt=self.encoder.learnt | arrays)
        self._inputs = {}

    def inputs(self, model: str) -> Rows:
        """Return what queries, curvature and bands are made from."""
        if self.synthetic is not None:
            return self.synthetic
        return self.real_inputs(model)

    def real_inputs(self, model: str) -> Rows:
        if self.records is None:
            raise InputError("This study needs its pool, or the moments that stand in for one.")
        if model not in self._inputs:
            self._inputs[model] = self.encoder.inputs(self.records, model)
        return self._inputs[model]


def patient_column(data: Data, outcome: Outcome) -> str | None:
    """Return the column that groups the pool's rows, unless each has to stand for a whole patient."""
    return None if outcome_kind(outcome).splits_patients else data.patient


def pool_patients(pool: Records, column: str | None) -> Ints | None:
    """Return each row's patient, numbered from 0, if the pool has ids. A blank one is no one's twin."""
    if not (column and pool.has(column)):
        return None
    ids = cells.identifiers(pool.column(column))
    if (blank := (ids == "").to_numpy()).all():
        return None
    return pd.factorize(np.where(blank, -1 - np.arange(len(ids)), pd.factorize(ids)[0]))[0]
