"""Fitting the additive model to the released votes, by indirect inference.

The student is shrunk, and its votes are clipped, so its weights are biased. Instead, this finds the
coefficients under which a population like the hospitals' would have cast the votes that were
released, clipping and all. Their covariance is a sandwich of four errors: the sampling of patients,
the privacy noise on the votes, that on the outcome's counts, and the population's own.

A good student is close to the truth, and the population only has to explain the difference. So a
poor pool widens the intervals, but hardly moves them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from protocols.arrays import Floats
from student.effects.terms import Terms
from student.effects.votes import NUDGE, Votes
from student.tasks.task import OutcomeModel

NEWTON_STEPS = 3
LONGEST_STEP = 0.7  # in root mean square change of the logits
SEARCH_VARIANCE = 0.5  # of the logits, about the student's, while the equations are not yet linear


@dataclass(frozen=True)
class Contrasts:
    """Each move's change in the logits, its variance, and the variance that the prior alone gives."""

    values: Floats
    variances: Floats
    prior_variances: Floats


class Fit:
    """The coefficients of the `terms` that explain the `votes`, under a `model` of the outcome."""

    def __init__(self, votes: Votes, terms: Terms, model: OutcomeModel) -> None:
        z, coefficients = terms.design, terms.first.copy()
        size, prior = len(coefficients), 1 / terms.deviations**2
        search = np.maximum(prior, np.r_[0, np.full(size - 1, size / SEARCH_VARIANCE)])
        for done in range(NEWTON_STEPS + 1):
            equations = Equations(votes, z, coefficients, model)
            gradient = equations.misses - search * (coefficients - terms.first)
            step = np.linalg.solve(equations.jacobian + np.diag(search), gradient)
            length = np.sqrt(np.square(z @ step).mean())
            if length < 5 * NUDGE or done == NEWTON_STEPS:
                break
            coefficients += step / max(1, length / LONGEST_STEP)
        self._inverse = np.linalg.inv(equations.jacobian + np.diag(prior))
        self._coefficients = coefficients + self._inverse @ (
            equations.misses - prior * coefficients
        )
        self.equations, self._terms = equations, terms

    def contrasts(self, redrawn: Sequence[OutcomeModel], tilts: Floats) -> Contrasts:
        """Return the moves' effects.

        Args:
            redrawn: The model, under other draws of the counts' noise.
            tilts: (rows, k), independent errors that the log weights of the population may have.
        """
        moves, deviations = self._terms.contrasts, self._terms.deviations
        loadings = moves @ self._inverse
        return Contrasts(
            moves @ self._coefficients,
            self.equations.variances(loadings, redrawn, tilts) + loadings**2 @ deviations**-2,
            moves**2 @ deviations**2,
        )


class Equations:
    """One estimating equation a term, at some `coefficients`: the votes less their expectation.

    Rounds count by their precision, and features by generalised least squares.
    """

    def __init__(self, votes: Votes, z: Floats, coefficients: Floats, model: OutcomeModel) -> None:
        self._votes, self._logits = votes, z @ coefficients + votes.offsets
        self._centred = centred = self._logits - coefficients[0] - votes.offsets.mean()
        x, rows, effective_size = votes.design, votes.rows, votes.population.effective_size
        self.means, squares, slopes = votes.expected(model, self._logits, centred)
        # A round whose student was far off relies on the population more, so it counts for less.
        variance = votes.population_variance(self.means) / effective_size
        self.gains = gains = votes.gains(slopes)
        self._weights = gains / gains[-1] * rows / rows.max() / (votes.noise + variance)
        precision = sum(
            np.float32(weight * gain / gains[-1] * own / rows.max()) * gram
            for weight, gain, own, gram in zip(self._weights, gains, rows, votes.grams, strict=True)
        )
        # For the Jacobian and the sampling error, the rounds are taken as one average round.
        shares = self._weights * gains * votes.squares.mean(axis=1)
        self._blend = shares / shares.sum() * gains[-1] / gains
        self._spread = (self._blend @ np.sqrt((squares - self.means**2).clip(0))) ** 2
        baseline = votes.rounds[-1].asked.baseline.astype(float)
        logits = np.column_stack([self._logits, votes.others])
        self._curvature = votes.kind.curvature(logits, baseline)[:, 0].mean()
        self._each = rows.max() / len(x)
        response = self._each * (x.T @ (z * (self._blend @ slopes)[:, None]).astype(np.float32))
        scaled = x * np.sqrt(self._each * self._spread, dtype=np.float32)[:, None]
        system = np.eye(x.shape[1]) + (scaled.T @ scaled).astype(float) @ precision
        self._mixing = np.linalg.solve(system, response)
        self._instruments = precision @ self._mixing
        released = sum(
            weight * (m @ each.sums[: m.shape[1]])
            for weight, m, each in zip(self._weights, votes.queries, votes.rounds, strict=True)
        )
        self.misses: Floats = released @ self._mixing - self._pooled(self.means)
        # A baseline hazard is inferred from how widely the logits are spread.
        wider = votes.moments(*model(self._logits, centred * (1 + NUDGE)))[0]
        self._by_spread = self._pooled(wider - self.means) / NUDGE
        spreading = centred @ z / max(centred @ centred, 1e-9)
        through_spread = np.outer(self._by_spread, spreading)
        self.jacobian: Floats = self._instruments.T @ response + through_spread

    def variances(self, loadings: Floats, redrawn: Sequence[OutcomeModel], tilts: Floats) -> Floats:
        """Return the variance of each of (moves, terms) `loadings` @ `misses`."""
        votes, effective_size = self._votes, self._votes.population.effective_size
        influence = np.square(votes.design @ (self._instruments @ loadings.T).astype(np.float32))
        # Nothing tells how alike a patient's outcomes are, so they are taken to be the same.
        visits = np.bincount(votes.population.patients)[votes.population.patients]
        sampling = self._each * (self._spread * visits) @ influence
        mixed = (self._mixing @ loadings.T).astype(np.float32)
        answers = [m.T @ mixed for m in votes.queries]
        privacy = self._weights**2 * votes.noise @ [np.square(each).sum(axis=0) for each in answers]
        misfit = (self._blend @ self.means) ** 2 + self._blend**2 @ self.means**2
        population = votes.rows.max() * self._each * misfit @ influence
        population += (loadings @ self._by_spread) ** 2 / 2
        others = (votes.moments(*each(self._logits, self._centred))[0] for each in redrawn)
        counts = [(loadings @ self._pooled(each - self.means)) ** 2 for each in others]
        # How far each tilt moves each round's expected sums, and through them the equations.
        moved = sum(
            own[:, None] * (votes.design @ (m @ each))
            for own, m, each in zip(self._totals(self.means), votes.queries, answers, strict=True)
        )
        correlations = np.square(tilts.T @ moved).sum(axis=0)
        # What the hospitals' baselines leave of their confounding acts like a gradient.
        left = (
            votes.baselines.confounding * (votes.rows.max() * self.gains[-1] / self._curvature) ** 2
        )
        hospitals = left @ (self._instruments @ loadings.T)[1 : 1 + len(left)] ** 2
        total = (
            sampling
            + privacy
            + population / effective_size
            + correlations
            + hospitals
            + sum(counts) / max(len(counts), 1)
        )
        return np.asarray(total)

    def _totals(self, means: Floats) -> Floats:
        scales = self._weights * self._votes.rows / means.shape[1]
        return np.asarray(scales[:, None] * means, np.float32)

    def _pooled(self, means: Floats) -> Floats:
        """Return each equation's expected value, from (rounds, rows) `means` of clipped residuals."""
        gradients = self._totals(means) @ self._votes.design
        pairs = zip(gradients, self._votes.queries, strict=True)
        return np.asarray(sum(m @ (own @ m) for own, m in pairs) @ self._mixing)
