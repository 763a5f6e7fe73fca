"""Private validation of classes, each head of which is a yes-or-no question."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from protocols.arrays import Floats
from student.quality.estimate import Estimate
from student.quality.quality import Quality, enough
from student.quality.risk_table import BandRisks
from student.tasks.classes import LEAST_WEIGHT, ClassTask
from student.validation.table import NUDGE, ScoreTable
from student.validation.validator import Predictor, Validator


class ClassValidator(Validator):
    task: ClassTask
    aims = 1
    link = staticmethod(special.logit)

    def __init__(self, task: ClassTask) -> None:
        super().__init__(task)
        if len(task.outcome.heads) > 1:
            self.emphasis = np.array([LEAST_WEIGHT, 1])

    def largest(self, powers: Floats, totals: Floats) -> float:
        """A row is a case for only a few of the heads."""
        heads = self.scoring.heads
        present = self.task.most_present(totals[:heads] / totals[:heads].sum(axis=1, keepdims=True))
        extra = (powers[:, 1] - powers[:, 0]).reshape(-1, heads).sum(axis=0).clip(0)
        return float(powers[:, 0].sum() + np.sort(extra)[-present:].sum())

    def derivatives(self, at: int, table: ScoreTable, predictor: Callable[[], Predictor]) -> Floats:
        return table.derivatives(lambda counts: band_auroc(_status(counts)))

    def slopes(self, table: ScoreTable, values: Floats) -> Floats:
        controls, cases = values @ table.counts / table.counts.sum(axis=0)
        return np.array([cases - controls])

    def qualities(self, tables: Sequence[ScoreTable], predictor: Predictor) -> list[Quality]:
        found = []
        for at, (head, table) in enumerate(zip(self.task.outcome.heads, tables, strict=False)):
            if (risk := self.stated(table, predictor)) is None:
                risk = predictor.calibration.risks(predictor.scores(table))[:, at]
            rows = round(table.counts.sum())
            if judged := judged_risks(table, risk, _status):
                found.append(Quality.of_risks(head, rows, judged[0], **judged[1]))
            else:
                found.append(Quality(head=head, rows=rows))
        return found


def _status(counts: Floats) -> Floats:
    return np.concatenate([counts[..., 1], counts[..., 0]], axis=-1)


def band_auroc(status: Floats) -> Floats:
    """Return the (…, 1) AUROC of each band's cases and then controls. Rows in a band are tied."""
    cases, controls = (own / own.sum(axis=-1, keepdims=True) for own in np.split(status, 2, -1))
    return np.asarray((cases * (controls.cumsum(axis=-1) - controls / 2)).sum(-1, keepdims=True))


def judged_risks(
    table: ScoreTable, risk: Floats, status: Callable[[Floats], Floats]
) -> tuple[BandRisks, dict[str, Any]] | None:
    """Return the risks at the table's points and their AUROC, if there are enough rows to judge by.

    `status` gives each band's cases and then each band's controls, from the counts.
    """
    counts, covariance = status(table.counts), table.covariance(table.derivatives(status))
    totals = np.eye(2).repeat(len(table.counts), axis=1)
    if not enough(
        totals @ counts, (np.diag(totals @ covariance @ totals.T) - totals @ counts).clip(0)
    ):
        return None
    slopes = (band_auroc(counts + NUDGE * np.eye(len(counts))) - band_auroc(counts))[:, 0] / NUDGE
    auroc = Estimate.normal(band_auroc(counts)[0], float(slopes @ covariance @ slopes))
    return BandRisks.of(risk.reshape(table.points.shape), counts, covariance), {"auroc": auroc}
