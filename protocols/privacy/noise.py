"""The one source of noise and of Poisson samples."""

import hashlib
import hmac
import json
import math
import secrets
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from randomgen import ChaCha

from protocols.arrays import Floats, Ints
from protocols.privacy.releases import DpSgd, IntegerSum

#: A noisy gradient is rounded to a power of two, 2^10 to 2^11 times smaller than its noise.
GRID_BITS = 11
#: Noise beyond what is accounted. It covers the float32 error in one patient's clipped gradient.
CLIPPING_MARGIN = 2.0**-10
#: Below this rate, it is quicker to draw the size of a Poisson sample and then its members.
SPARSE_SAMPLE = 1 / 32
#: Above this mean, most of a Poisson count is skipped with one gamma draw.
LARGEST_POISSON_MEAN = 1e6
#: Up to this deviation, the count that is left is still far wider than that draw's last bit.
MAX_SKELLAM_SCALE = 1e10


@dataclass(frozen=True)
class Entropy:
    """A secret key from which independent, named ChaCha20 streams are derived.

    Example:
        >>> stream = Entropy.from_system().child("hospital", "A").stream("release", 3)
    """

    key: bytes = field(repr=False)

    @classmethod
    def from_system(cls) -> Self:
        """Keyed by the operating system. Every guarantee rests on this."""
        return cls(secrets.token_bytes(32))

    @classmethod
    def for_simulation(cls, seed: int | None) -> Self:
        """Repeatable if a seed is given, and then without any guarantee."""
        if seed is None:
            return cls.from_system()
        return cls(hashlib.sha256(f"fedpate simulation {seed}".encode()).digest())

    def child(self, *names: str | int) -> Self:
        return type(self)(hmac.digest(self.key, json.dumps(names).encode(), "sha256"))

    def stream(self, *names: str | int) -> np.random.Generator:
        key = int.from_bytes(self.child(*names).key, "little")
        return np.random.Generator(ChaCha(key=key, rounds=20))


def honest_hospitals(hospitals: int, colluding_sites: int) -> int:
    """How many shares must add up to the whole noise."""
    return max(1, hospitals - colluding_sites)


def noise_share(release: IntegerSum, size: int, shares: float, stream: np.random.Generator) -> Ints:
    """One hospital's noise for `size` integers. Any `shares` of these sum to the full noise."""
    if release.noise == "skellam":
        up, down = _poisson_remainders(release.scale**2 / (2 * shares), (2, size), stream)
    else:
        # The discrete Laplace law is infinitely divisible into Pólya differences.
        up, down = stream.negative_binomial(1 / shares, -math.expm1(-1 / release.scale), (2, size))
    return np.asarray(up - down, dtype=np.int64)


def _poisson_remainders(mean: float, shape: tuple[int, ...], stream: np.random.Generator) -> Ints:
    """Poisson counts, less one constant, which cancels in their differences.

    numpy's own are too wide from a mean of about 1e14. Past 2^53 they are all even, and would leave
    a sum's last bits bare. So a gamma draw gives the time of an arrival that comes all but surely
    before the end, and only those after it are counted.
    """
    if mean <= LARGEST_POISSON_MEAN:
        return stream.poisson(mean, shape)
    skipped = float(math.floor(mean - 12 * math.sqrt(mean)))
    return np.asarray(stream.poisson((mean - stream.standard_gamma(skipped, shape)).clip(0)))


def summed_variance(release: IntegerSum, hospitals: int, shares: int) -> float:
    """The variance of each released integer once every hospital has added its share."""
    if release.noise == "skellam":
        whole = release.scale**2
    else:
        whole = 2 * math.exp(-1 / release.scale) / math.expm1(-1 / release.scale) ** 2
    return whole * hospitals / shares


def poisson_sample(release: DpSgd, patients: int, stream: np.random.Generator) -> Ints:
    """The patients in one step: each is drawn independently, at the accounted rate."""
    if (rate := release.sampling_rate) < SPARSE_SAMPLE:
        size = stream.binomial(patients, rate)
        return np.sort(stream.choice(patients, size, replace=False, shuffle=False))
    # The first byte of a uniform number settles all but one patient in 256.
    whole, rest = divmod(256 * rate, 1)
    draws = stream.integers(256, size=patients, dtype=np.uint8)
    drawn, tied = draws < int(whole), np.flatnonzero(draws == int(whole))
    drawn[tied] = stream.random(len(tied)) < rest
    return np.flatnonzero(drawn)


def gradient_noise(release: DpSgd, shape: tuple[int, ...], stream: np.random.Generator) -> Floats:
    """Float64 noise for sums of clipped gradients. Round each noisy sum to `gradient_grid`."""
    return stream.normal(0, release.noise_multiplier * release.clip * (1 + CLIPPING_MARGIN), shape)


def gradient_grid(release: DpSgd) -> float:
    """The public spacing of the values that a noisy gradient can take.

    The last bits of a floating-point sum show what the noise was added to. The grid is about 2^40
    times coarser than those bits, so that every dataset can give every output. Rounding is
    post-processing, and costs no ε.
    """
    return math.ldexp(1, math.frexp(release.noise_multiplier * release.clip)[1] - GRID_BITS)


def objective_noise(epsilon: float, size: int, stream: np.random.Generator) -> Floats:
    """A vector b with density ∝ exp(-ε‖b‖), which hides a shift of norm 1 at a cost of ε."""
    direction = stream.standard_normal(size)
    return np.asarray(direction * stream.gamma(size, 1 / epsilon) / np.linalg.norm(direction))
