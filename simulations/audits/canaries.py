"""A lower bound on ε from one run: Steinke, Nasr and Jagielski 2023.

Canaries are invented patients, each put into the data on the toss of a coin. If an attacker can
tell which went in, ε cannot be small. A bound above the stated ε shows that the run is faulty;
a bound below it proves nothing.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from protocols.errors import InputError
from protocols.search import first_true
from simulations.audits.predictions import checked_confidence

GUESS_FRACTIONS = (1.0, 0.5, 0.2, 0.05)
CLEAR_SHORTFALL = 4  # standard errors


@dataclass(frozen=True)
class CanaryBound:
    """The true ε is at least `epsilon`, with this `confidence`."""

    epsilon: float
    confidence: float
    canaries: int
    guesses: int
    correct: int


def canary_bound(
    included: ArrayLike, score: ArrayLike, *, delta: float, confidence: float = 0.95
) -> CanaryBound:
    """Guess "in" for the highest scores and "out" for the lowest, and bound ε by the hits.

    `included` must come from fair, independent coins, and `score` from the run's outputs alone.
    Four numbers of guesses are tried, and they share the chance of error.

    Example:
        >>> coins = np.random.default_rng(0).random(1000) < 0.5
        >>> canary_bound(coins, coins, delta=1e-5).epsilon > 3
        True
    """
    inside, scores = np.asarray(included, dtype=bool), np.asarray(score, dtype=float)
    if inside.ndim != 1 or inside.shape != scores.shape or not np.isfinite(scores).all():
        raise InputError("Give each canary one coin and one finite score.")
    if not 0 <= delta < 1:
        raise InputError(f"δ must be at least 0 and below 1, not {delta}.")
    error = (1 - checked_confidence(confidence)) / len(GUESS_FRACTIONS)
    ranked, bounds = inside[np.argsort(scores, kind="stable")], []
    for fraction in GUESS_FRACTIONS:
        side = int(fraction * len(ranked) / 2)
        correct = int((~ranked[:side]).sum() + ranked[len(ranked) - side :].sum())
        epsilon = epsilon_from_guesses(len(ranked), 2 * side, correct, delta=delta, error=error)
        bounds.append(CanaryBound(epsilon, confidence, len(ranked), 2 * side, correct))
    return max(bounds, key=lambda bound: bound.epsilon)


def audit_faults(
    bound: float, epsilon: float, noise: float, noise_error: float, reach: float
) -> list[str]:
    """Return what is wrong, given the figures of a `RunAudit` and the stated `epsilon`."""
    found = {
        "canaries were told apart too well": bound > epsilon,
        "too little noise": noise < 1 - CLEAR_SHORTFALL * noise_error,
        "a patient moved a sum further than was charged": reach > 1,
    }
    return [fault for fault, seen in found.items() if seen]


def epsilon_from_guesses(
    canaries: int, guesses: int, correct: int, *, delta: float, error: float
) -> float:
    """The largest ε that `correct` of `guesses` rejects, at significance `error`: corollary 5.4.

    `canaries` counts all the coins that were tossed, guessed or not.
    """

    def excess(epsilon: float) -> float:
        tails = special.bdtrc(np.arange(correct - 1, -2, -1), guesses, special.expit(epsilon))
        slope = np.max((tails[1:] - tails[0]) / np.arange(1, correct + 1), initial=0)
        return float(tails[0] + 2 * canaries * delta * slope - error)

    return first_true(lambda epsilon: excess(epsilon) >= 0, 0, 50)
