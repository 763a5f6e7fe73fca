"""Rényi differential privacy of releases, and its conversion to (ε, δ)."""

from collections.abc import Sequence

import numpy as np

from protocols.arrays import Floats
from protocols.privacy.releases import ClippedSum, DpSgd, Release, revalidated

ORDERS = 1 + np.logspace(-2, 3.7, 400)


def divergences(releases: Sequence[Release], orders: Floats) -> Floats:
    """Return a bound on the Rényi divergence of all `releases` at each of `orders`, all above 1."""
    orders, releases = np.asarray(orders, float), revalidated(releases)
    return sum((_divergences(release, orders) for release in releases), np.zeros(len(orders)))


def epsilon_from(divergences: Floats, orders: Floats, delta: float) -> float:
    """Return the least ε at `delta` over the orders: Canonne, Kamath and Steinke 2020, prop. 12."""
    return float(np.maximum(np.min(divergences + conversion_cost(orders, delta)), 0))


def conversion_cost(orders: Floats, delta: float) -> Floats:
    """Return what must be added to a divergence at each of `orders` to make it an ε at `delta`."""
    return np.asarray(np.log1p(-1 / orders) - np.log(delta * orders) / (orders - 1))


def _divergences(release: Release, orders: Floats) -> Floats:
    if isinstance(release, DpSgd):
        return _sampled_gaussian(release, orders)
    if isinstance(release, ClippedSum):
        l1, squared = release.l1_sensitivity, release.l2_sensitivity**2
    else:
        l1, squared = release.count * release.sensitivity, release.count * release.sensitivity**2
    variance = release.scale**2
    if release.noise == "discrete_laplace":  # Bun and Steinke 2016, proposition 1.4
        return np.asarray(np.minimum(orders * squared / (2 * variance), l1 / release.scale))
    whole = np.ceil(orders)  # Agarwal, Kairouz and Liu 2021, corollary 3.6, for whole orders
    excess = np.minimum(((2 * whole - 1) * squared + 6 * l1) / (4 * variance), 1.5 * l1)
    return np.asarray((whole * squared / 2 + excess) / variance)


def _sampled_gaussian(release: DpSgd, orders: Floats) -> Floats:
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
    from dp_accounting.rdp import RdpAccountant

    step = PoissonSampledDpEvent(release.sampling_rate, GaussianDpEvent(release.noise_multiplier))
    return np.asarray(RdpAccountant(orders).compose(step, release.steps).rdp)
