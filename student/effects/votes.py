"""The rounds of a study, and how a made-up population would have voted in them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from learners.linear.expansion import Expansion
from protocols.arrays import Floats
from protocols.outcomes import OutcomeKind
from protocols.study.methods.graded import GradedRequest
from student.baselines import Baselines
from student.effects.population import Population
from student.tasks.task import OutcomeModel

RIDGE = 1e-4
NUDGE = 0.02  # in the logits, for derivatives


@dataclass(frozen=True)
class Round:
    """A round's request, its (queries,) noisy `sums` and their variance, and the rows that voted."""

    asked: GradedRequest
    sums: Floats
    variance: float
    rows: float


class Votes:
    """The rounds, as the population would have voted in them.

    Each of its rows is dealt to a hospital, whose means centre its `design`.

    Attributes:
        offsets: (rows,), what their hospitals add to the logits.
        case_mix: (rows,), what that centring takes from the `student`'s logits.
        others: (rows, heads − 1), the logits of any further heads, which share a vote's norm.
    """

    def __init__(
        self,
        kind: OutcomeKind,
        rounds: Sequence[Round],
        population: Population,
        baselines: Baselines,
    ) -> None:
        self.kind, self.population = kind, population
        last = Expansion.from_arrays(rounds[-1].asked.expansion)
        self.design = last.design(population.features).astype(np.float32)
        size = self.design.shape[1]
        plain = size - last.size
        self.rounds = [each for each in rounds if each.asked.student.shape[1] in (plain, size)]
        self.queries = [_padded(each.asked.queries.full, size) for each in self.rounds]
        self.grams = [m @ m.T for m in self.queries]
        students = np.array([_padded(each.asked.student.T, size) for each in self.rounds])
        self.baselines = baselines
        places = baselines.dealt(population.features, np.random.default_rng(0))
        self._means, self.offsets = baselines.means[places], baselines.offsets[places, 0]
        self.design[:, 1:plain] -= self._means
        self.logits = (self.design @ students).astype(float)
        self.student: Floats = self.logits[-2:, :, 0].mean(axis=0)
        self.case_mix: Floats = self._means @ students[-2:, 1:plain, 0].mean(axis=0)
        for logits, each in zip(self.logits, self.rounds, strict=True):
            logits += 0 if each.asked.offsets is None else each.asked.offsets[places]
        self.others: Floats = self.logits[-2:, :, 1:].mean(axis=0)
        self.squares = np.array([_squared_lengths(self.design, m) for m in self.queries], float)
        self.rows = np.array([each.rows for each in self.rounds])
        self.noise = np.array([each.variance for each in self.rounds])
        self._targets: Floats = np.zeros(0)  # The last ones, whose clipped residuals are kept.
        self._residuals: Floats = np.zeros(0)

    def within(self, terms: Floats) -> Floats:
        """Return (rows, k) functions of the columns, less what their hospitals' means predict."""
        if not self._means.any():
            return terms
        x = self.population.features - self.population.features.mean(axis=0)
        slopes = np.linalg.solve(x.T @ x + RIDGE * len(x) * np.eye(x.shape[1]), x.T @ terms)
        return np.asarray(terms - (self._means - self._means.mean(axis=0)) @ slopes)

    def moments(self, targets: Floats, chances: Floats) -> tuple[Floats, Floats]:
        """Return the (rounds, rows) mean and mean square of a row's residual, once it is clipped.

        A row has each of its (outcomes, …) `targets` with its (outcomes,) `chances`.
        """
        patients = self.population.patients
        repeated = patients.max() + 1 < len(patients)
        if repeated or not np.array_equal(targets, self._targets):
            flat, clipped = targets.reshape(chances.size, -1), []
            for each, logits, squares in zip(self.rounds, self.logits, self.squares, strict=True):
                own = np.repeat(logits, chances.shape[1], axis=0)
                heads = self.kind.residuals(own, flat, each.asked.baseline.astype(float))
                residuals = heads[:, 0].reshape(chances.shape)
                lengths = np.square(heads).sum(axis=1).reshape(chances.shape) * squares[:, None]
                if repeated:  # A patient's other rows add their usual lengths.
                    usual = (lengths * chances).sum(axis=1)
                    lengths += (np.bincount(patients, usual)[patients] - usual)[:, None]
                clipped.append(residuals / np.sqrt(lengths.clip(1)))
            self._targets, self._residuals = targets, np.array(clipped)
        own = self._residuals
        return np.einsum("tik,ik->ti", own, chances), np.einsum("tik,tik,ik->ti", own, own, chances)

    def expected(
        self, model: OutcomeModel, logits: Floats, centred: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return the `moments` at the true `logits`, and the means' derivatives by those."""
        nudged = self.moments(*model(logits + NUDGE, centred))[0]
        means, squares = self.moments(*model(logits, centred))
        return means, squares, (nudged - means) / NUDGE

    def gains(self, slopes: Floats) -> Floats:
        """Return each round's average of (rounds, rows) `slopes`, over the length of the votes."""
        return np.asarray((slopes * self.squares).sum(axis=1).clip(1e-9) / self.squares.sum(axis=1))

    def population_variance(self, means: Floats) -> Floats:
        """Return the variance of each round's expected sums, were the population a single row."""
        queries = np.array([each.shape[1] for each in self.queries])
        return np.asarray(self.rows**2 * (means**2 * self.squares).mean(axis=1) / queries)


def _squared_lengths(design: Floats, queries: Floats) -> Floats:
    """Return each row's in the space of the `queries`, skipping the features that none reads."""
    used = np.flatnonzero(queries.any(axis=1))
    products = design[:, : used.max(initial=0) + 1] @ queries[: used.max(initial=0) + 1]
    return np.asarray(np.einsum("ij,ij->i", products, products))


def _padded(matrix: Floats, size: int) -> Floats:
    return np.pad(matrix, ((0, size - len(matrix)), (0, 0)))
