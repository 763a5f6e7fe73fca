"""A count of events under Poisson regression: an outcome that fedpate's source knows nothing of."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy import special

from protocols.outcomes import OutcomeKind
from protocols.records import cells
from protocols.records.outcome import Outcome
from protocols.sections import ColumnName, Flag, Section
from student.quality.estimate import Estimate
from student.quality.quality import Measure, Quality
from student.quality.signals import VarianceSignal
from student.tasks import Task


class CountOptions(Section):
    most_events: Annotated[int | None, Flag("N")] = Field(default=None, ge=1)
    """The label is a count, and larger ones are cut to this."""
    observed_for: ColumnName = None
    """For a count: the column with the share of a year in which events were counted."""


class Count(OutcomeKind):
    """The score is the log of the yearly rate. A row's targets are its events and its time."""

    name = "count"
    Options = CountOptions
    switch = "most_events"
    meaning = "the label is a count"
    cells = 3

    def __init__(self, outcome):
        super().__init__(outcome)
        (self.most,) = outcome.parameters["most"]

    @classmethod
    def declare(cls, label, options):
        return Outcome(
            classes=(label,),
            task=cls.name,
            columns=(options.observed_for,) if options.observed_for else (),
            parameters={"most": (options.most_events,)},
        )

    def read(self, records, label):
        events, time = cells.numbers(records.column(label)), np.ones(len(records))
        for name in self.outcome.columns:
            time = cells.numbers(records.column(name))
        targets = np.nan_to_num(np.column_stack([events, time])).clip(0, [self.most, 1])
        return (events >= 0) & (time > 0), targets

    def events(self, targets):
        return targets[:, :1] > 0

    def counts(self, targets):
        """Up to a half for the events, up to a half for the time, and the rest."""
        halves = targets / [2 * self.most, 2]
        return np.column_stack([halves, 1 - halves[:, 0] - halves[:, 1]])[:, None]

    def first_logits(self, baseline):
        return np.log(self.most * baseline[:, 0] / baseline[:, 1])

    def residuals(self, logits, targets, baseline):
        return targets[:, :1] - targets[:, 1:] * self._rates(logits)

    def curvature(self, logits, baseline):
        return 2 * baseline[0, 1] * self._rates(logits)

    def sample(self, logits, baseline, generator):
        time = np.full_like(logits, 2 * baseline[0, 1])
        return np.hstack([generator.poisson(time * self._rates(logits)).clip(0, self.most), time])

    def _rates(self, logits):
        """SciPy's exponential treats every entry alike, to the last bit. NumPy's does not."""
        return special.exp2(logits.clip(-20, math.log(10 * self.most)) * math.log2(math.e))


class CountTask(Task):
    Kind = Count
    measures = (Measure("d2", "D²", "The share of the deviance that is explained.", chance=0),)
    signal = VarianceSignal()
    linear_name = "Poisson"
    effect = "the log rate"

    def outputs(self, scores, calibration):
        return {"rate": np.exp(scores[0])}

    def evaluate(self, targets, outputs, patients, calibration):
        (events, time), head = targets.T, self.outcome.heads[0]
        if events.sum() < 10:
            return [Quality(head=head, rows=len(events))]
        own, guess = (
            special.kl_div(events, time * rate)
            for rate in (outputs["rate"], events.sum() / time.sum())
        )
        left = own.sum() / guess.sum()
        d2 = Estimate.of(1 - left, (own - left * guess) / guess.sum(), patients, (-math.inf, 1))
        return [Quality(head=head, rows=len(events), measures={"D2": d2})]
