"""The one accountant: it prices releases, and solves for the noise that a budget allows."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count

from protocols.errors import InputError
from protocols.privacy import renyi
from protocols.privacy.gaussian_dp import gaussian_delta, gaussian_epsilon, gaussian_mu
from protocols.privacy.releases import ClippedSum, DpSgd, NoisySum, Release, revalidated
from protocols.search import first_true

LEVEL_TOLERANCE = 6e-4
INTERPOLATIONS = 4


class AccountingError(ArithmeticError):
    """A privacy quantity is not a number, or is negative. It must never pass for a small ε."""


def epsilon(releases: Sequence[Release], delta: float) -> float:
    """The ε at `delta` of all `releases`, composed adaptively. δ = 0 gives plain composition.

    Example:
        >>> round(epsilon([NoisySum(what="votes", scale=20, sensitivity=1, count=200)], 1e-5), 2)
        2.92
    """
    if not 0 <= delta < 1:
        raise AccountingError(f"δ must be at least 0 and below 1, not {delta}")
    releases = revalidated(releases)
    pure = _checked(sum(_pure_epsilon(release) for release in releases))
    if delta == 0 or not releases:
        return pure
    clipped = [release for release in releases if isinstance(release, ClippedSum)]
    if any(release.noise == "skellam" for release in clipped):
        divergences = renyi.divergences(releases, renyi.ORDERS)
        return _checked(renyi.epsilon_from(divergences, renyi.ORDERS, delta))
    mu = _checked(math.hypot(*map(gaussian_mu, clipped)))
    if len(clipped) == len(releases):
        return min(pure, _checked(gaussian_epsilon(mu, delta)))
    from protocols.privacy.loss_distributions import composed_epsilon  # slow, and seldom needed

    repeats: Counter[NoisySum | DpSgd] = Counter()
    if clipped:  # Together they cost no more than one Gaussian mechanism.
        repeats[DpSgd(what="", sampling_rate=1, noise_multiplier=1 / mu, clip=1, steps=1)] += 1
    for release in releases:
        if not isinstance(release, ClippedSum):
            unit, times = _unit(release)
            repeats[unit] += times
    return float(min(pure, _checked(composed_epsilon(tuple(repeats.items()), delta))))


def at_hospitals(releases: Sequence[Release], hospitals: int) -> list[Release]:
    """The releases as they bear on a patient whom that many hospitals hold.

    A sum moves that many times as far. A training is noised apart at each, so it is repeated.
    """
    scaled = {"sensitivity", "l1_sensitivity", "l2_sensitivity", "steps"}
    return [
        release.model_copy(update={k: hospitals * v for k, v in release if k in scaled})
        for release in releases
        if hospitals
    ]


def least_noise(
    releases_at: Callable[[float], Sequence[Release]],
    *,
    target: float,
    delta: float,
    guess: float = 1.0,
) -> float:
    """The least noise level, to about 0.1%, at which `releases_at(level)` costs at most `target`."""
    if not 0 < target < math.inf:
        raise AccountingError(f"ε must be positive and finite, not {target}")

    @lru_cache
    def excess(log_level: float) -> float:
        cost = epsilon(releases_at(math.exp(log_level)), delta)
        return math.log(min(max(cost, 1e-12), 1e12) / target)

    low = high = math.log(guess)
    for doubling in range(9):
        if excess(high) > 0:
            low, high = high, high + 0.05 * 2**doubling
        elif excess(low) <= 0:
            low, high = low - 0.05 * 2**doubling, low
        else:
            break
    else:
        raise InputError(f"No amount of this noise gives ε = {target:g} at δ = {delta:g}.")
    # Pricing is slow and the excess nearly linear, so aim just past its zero. `high` stays in budget.
    for done in count():
        beyond = (high - low) * excess(high) / (excess(high) - excess(low))
        if (beyond <= LEVEL_TOLERANCE and excess(high) > -0.01) or high - low <= LEVEL_TOLERANCE:
            break
        tried = high - beyond + LEVEL_TOLERANCE / 2
        if done >= INTERPOLATIONS or not low < tried < high:
            tried = (low + high) / 2
        low, high = (tried, high) if excess(tried) > 0 else (low, tried)
    return math.exp(high)


@lru_cache
def dp_sgd_for_budget(
    *,
    target: float,
    delta: float,
    sampling_rate: float,
    steps: int,
    clip: float,
    beside: tuple[Release, ...] = (),
) -> DpSgd:
    """The training with the least noise that, with the releases `beside` it, costs at most `target`."""

    def training(multiplier: float) -> DpSgd:
        return DpSgd(
            sampling_rate=sampling_rate, noise_multiplier=multiplier, clip=clip, steps=steps
        )

    if (spent := epsilon(beside, delta)) >= target:
        raise InputError(f"The other releases leave nothing of ε = {target:g} for DP-SGD.")
    # Central limit approximation: Bu, Dong, Long and Su 2020, section 3.
    left = gaussian_budget(target, delta) ** 2
    if beside:
        left -= gaussian_budget(spent, delta) ** 2
    spread = max(left, 1e-12) / (sampling_rate**2 * steps)
    guess = 1 / math.sqrt(math.log1p(spread))
    return training(
        least_noise(lambda m: [*beside, training(m)], target=target, delta=delta, guess=guess)
    )


@lru_cache
def gaussian_budget(target: float, delta: float) -> float:
    """The μ of the Gaussian mechanism that costs (`target`, `delta`). For planning only."""
    target, delta = _checked(target), _checked(delta)
    return first_true(lambda mu: gaussian_delta(mu, target) >= delta, 1e-9, 1e4)


def _checked(value: float) -> float:
    if math.isnan(value) or value < 0:
        raise AccountingError(f"the accountant computed {value}")
    return value


def _pure_epsilon(release: Release) -> float:
    if isinstance(release, DpSgd) or release.noise == "skellam":
        return math.inf
    if isinstance(release, ClippedSum):
        return _checked(release.l1_sensitivity / release.scale)
    return _checked(release.count * release.sensitivity / release.scale)


def _unit(release: NoisySum | DpSgd) -> tuple[NoisySum | DpSgd, int]:
    """One shift or one step of a release, and how often it is repeated."""
    repeated = "count" if isinstance(release, NoisySum) else "steps"
    fields = release.model_dump()
    if "clip" in fields:  # It scales the noise and the sensitivity alike, so one price serves all.
        fields["clip"] = 1
    return type(release).model_validate(fields | {"what": "", repeated: 1}), fields[repeated]
