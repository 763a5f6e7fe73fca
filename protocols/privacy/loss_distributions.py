"""Privacy-loss distributions, composed by dp-accounting, which is slow to import."""

import math
from collections import Counter
from functools import lru_cache, reduce

import numpy as np
from dp_accounting.pld import pld_pmf
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy import special

from protocols.errors import InputError
from protocols.privacy.releases import DpSgd, NoisySum

GRID_STEP = 1e-3
MAX_GRID_POINTS = 200_000
SKELLAM_DEVIATIONS = 10
MAX_SKELLAM_VALUES = 300_000

Unit = NoisySum | DpSgd


@lru_cache(maxsize=1024)
def composed_epsilon(counted: tuple[tuple[Unit, int], ...], delta: float) -> float:
    """The ε at `delta` of these single shifts or steps, each repeated as often as it is counted."""
    repeats = Counter(dict(counted))
    step = _grid_step(repeats)
    parts = (_repeated_loss(unit, times, step) for unit, times in repeats.items())
    try:
        total = reduce(lambda first, second: first.compose(second), parts)
    except OverflowError:
        raise InputError(
            "These releases have so little noise that they cannot be priced."
        ) from None
    return float(total.get_epsilon_for_delta(delta))


def _grid_step(repeats: Counter[Unit]) -> float:
    """A step that resolves a single loss, yet bounds time and memory when ε is enormous.

    Connect-the-dots is an upper bound at any step: Doroshenko et al. 2022.
    """
    smallest, variance = math.inf, 0.0
    for unit, times in repeats.items():
        if isinstance(unit, NoisySum):
            loss = unit.sensitivity / unit.scale
            smallest = min(smallest, loss)
            variance += times * loss**2
        else:
            loss = 1 / unit.noise_multiplier
            smallest = min(smallest, unit.sampling_rate * loss)
            variance += loss**2 + loss**4 + times * unit.sampling_rate * loss**4 / 4
    return max(
        min(GRID_STEP, smallest / 25, math.sqrt(variance) / 2000),
        20 * math.sqrt(variance) / MAX_GRID_POINTS,
    )


@lru_cache(maxsize=32)
def _repeated_loss(unit: Unit, times: int, step: float) -> pld.PrivacyLossDistribution:
    return _loss(unit, step).self_compose(times)


def _loss(unit: Unit, step: float) -> pld.PrivacyLossDistribution:
    if isinstance(unit, DpSgd):
        return pld.from_gaussian_mechanism(
            unit.noise_multiplier,
            sampling_prob=unit.sampling_rate,
            value_discretization_interval=step,
            use_connect_dots=True,
        )
    if unit.noise == "skellam":
        return _skellam_loss(unit, step)
    return pld.from_discrete_laplace_mechanism(
        1 / unit.scale, unit.sensitivity, value_discretization_interval=step, use_connect_dots=True
    )


def _skellam_loss(unit: NoisySum, step: float) -> pld.PrivacyLossDistribution:
    """From the exact mass function, by connecting the dots of its hockey-stick curve.

    The law is symmetric, so adding and removing a patient cost the same. It is log-concave, so the
    loss falls as the output rises and no smaller shift costs more. Far tails count as infinite loss.
    """
    variance, shift = unit.scale**2, unit.sensitivity
    reach = math.ceil(SKELLAM_DEVIATIONS * unit.scale) + 30
    if reach > MAX_SKELLAM_VALUES:
        raise InputError("This much Skellam noise cannot be priced. Raise ε or use Laplace noise.")
    outputs = np.arange(-reach, reach + 1)
    here, shifted = (special.ive(np.abs(outputs - centre), variance) for centre in (0, shift))
    usable = (here > 1e-40) & (shifted > 1e-290)
    left_out = float(here[~usable].sum()) + 1e-25
    here, shifted = here[usable][::-1], shifted[usable][::-1]
    if not np.isfinite(here).all() or not len(here):
        raise InputError("This little Skellam noise cannot be priced. Use Laplace noise.")
    losses = np.log(here) - np.log(shifted)
    lowest, highest = math.floor(losses[0] / step), math.ceil(losses[-1] / step)
    grid = np.arange(lowest, highest + 1) * step
    above = np.searchsorted(losses, grid, side="right")
    mass, other = (np.append(np.cumsum(p[::-1])[::-1], 0)[above] for p in (here, shifted))
    deltas = np.minimum.accumulate((mass - np.exp(grid) * other).clip(0) + left_out).clip(0, 1)
    return pld.PrivacyLossDistribution(
        pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(step, lowest, highest, deltas)
    )
