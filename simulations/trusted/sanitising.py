"""Publishing a data-dependent ε: Papernot et al. 2018, appendix B.4."""

import math
from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from protocols.arrays import Bools, Ints
from protocols.frozen import Frozen
from protocols.privacy.noise import Entropy
from protocols.privacy.trusted_noise import NoisyArgmax, sanitising_noise
from simulations.trusted import renyi
from simulations.trusted.sensitivity import smooth_sensitivity, summed_at_distances

EXPECTED_SAVING = 4
BETA_TIMES_ORDER = 0.25
NOISE_COST_SHARE = 0.3
MARGIN = 1.645  # Deviations added, so that 95% of draws are at or above the true cost.


class Sanitiser(Frozen):
    """Gaussian noise of `sigma` times the `beta`-smooth sensitivity, on the cost at one `order`.

    The noise is centred `margin` deviations above zero. Fix all four without seeing the votes.
    """

    order: float = Field(gt=1)
    beta: PositiveFloat
    sigma: PositiveFloat
    margin: float = Field(default=MARGIN, ge=0)

    @model_validator(mode="after")
    def _has_a_finite_cost(self) -> Self:
        if 2 * self.order * self.beta >= 1:
            raise ValueError(f"beta must be below 1 / (2 × order), which is {0.5 / self.order:g}")
        return self

    @classmethod
    def for_release(
        cls,
        release: NoisyArgmax,
        delta: float,
        *,
        order: float | None = None,
        beta: float | None = None,
        sigma: float | None = None,
    ) -> Self:
        """Fill what is not given from public facts, as if the votes cost a quarter of the worst."""
        if order is None:
            hoped = renyi.worst_rdp(release, 1.0) * renyi.ORDERS / EXPECTED_SAVING
            order = renyi.classic_epsilon(hoped, renyi.ORDERS, delta)[1]
        if sigma is None:
            sigma = math.sqrt(order * (order - 1) / (NOISE_COST_SHARE * -math.log(delta)))
        return cls(
            order=order, beta=BETA_TIMES_ORDER / order if beta is None else beta, sigma=sigma
        )

    @property
    def rdp(self) -> float:
        """What publishing costs. Theorem 23 falls below the exact value as 2βλ nears 1."""
        return max(self.theorem_23, self._divergence(self.beta), self._divergence(-self.beta))

    @property
    def theorem_23(self) -> float:
        spread = self.beta * self.order - math.log1p(-2 * self.order * self.beta) / 2
        return self.order * math.exp(2 * self.beta) / self.sigma**2 + spread / (self.order - 1)

    def _divergence(self, log_ratio: float) -> float:
        """Of N(shift, e^(2 log_ratio)) from N(0, 1): Gil, Alajaji and Linder 2013, table 2."""
        shift = min(1, math.exp(log_ratio)) / self.sigma + self.margin * abs(math.expm1(log_ratio))
        variance = 1 - (self.order - 1) * math.expm1(2 * log_ratio)
        spread = -log_ratio - math.log(variance) / (2 * (self.order - 1))
        return spread + self.order * shift**2 / (2 * variance)


class Sanitised(Frozen):
    """`epsilon` may be published. `mean` and `deviation`, of which it is one draw, may not."""

    epsilon: float
    mean: float
    deviation: float


def sanitise(
    votes: Ints,
    release: NoisyArgmax,
    *,
    answered: Bools,
    sanitiser: Sanitiser,
    delta: float,
    entropy: Entropy,
) -> Sanitised:
    """The data-dependent ε of one run, noised upward, with the cost of publishing it added."""
    orders = np.array([sanitiser.order])
    distances = summed_at_distances(votes, release, answered, sanitiser.order)
    deviation = sanitiser.sigma * smooth_sensitivity(distances, sanitiser.beta)
    cost = renyi.total_rdp(votes, release, answered, orders) + sanitiser.margin * deviation
    noisy = cost + sanitising_noise(deviation, entropy.stream("sanitising"))
    published = np.clip(noisy, 0, renyi.worst_rdp(release, orders))
    return Sanitised(
        epsilon=renyi.classic_epsilon(published + sanitiser.rdp, orders, delta)[0],
        mean=renyi.classic_epsilon(cost + sanitiser.rdp, orders, delta)[0],
        deviation=deviation,
    )
