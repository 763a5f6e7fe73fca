"""Releases: one frozen description drives both the noise and the accounting."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from protocols.frozen import Frozen

Mechanism = Literal["discrete_laplace", "skellam"]


class NoisySum(Frozen):
    """Integers summed over hospitals. One patient shifts `count` of them by `sensitivity` at most.

    `scale` is b in P[x] ∝ exp(-|x|/b) for discrete Laplace noise, and the standard deviation for
    Skellam noise.
    """

    what: str
    noise: Mechanism = "discrete_laplace"
    scale: PositiveFloat
    sensitivity: PositiveInt
    count: PositiveInt


class ClippedSum(Frozen):
    """Integers summed over hospitals, to which one patient adds one vector of bounded norm.

    The vector consists of `copies` equal parts, and every integer gets noise of its own. The two
    sensitivities bound its norms over all the copies, after rounding. `scale` is as in `NoisySum`.
    """

    what: str
    noise: Mechanism = "discrete_laplace"
    scale: float = Field(gt=0, le=1e12)
    l2_sensitivity: PositiveInt
    l1_sensitivity: PositiveInt
    copies: int = Field(default=1, ge=1, le=256)


class DpSgd(Frozen):
    """One training: `steps` noisy sums of clipped gradients, each on a Poisson sample of patients.

    The noise has standard deviation `noise_multiplier * clip`. Both are bounded, so that neither
    the noise nor a gradient's squared norm can underflow in float32.
    """

    what: str = "training"
    noise: Literal["sampled_gaussian"] = "sampled_gaussian"
    sampling_rate: float = Field(gt=0, le=1)
    noise_multiplier: float = Field(ge=1e-9, le=1e6)
    clip: float = Field(ge=1e-3, le=1e3)
    steps: PositiveInt = Field(le=10**8)


IntegerSum = NoisySum | ClippedSum
Release = NoisySum | ClippedSum | DpSgd


def revalidated(releases: Iterable[Release]) -> list[Release]:
    """Return them checked anew, since `model_copy` lets a NaN or a negative value in."""
    return [type(release).model_validate(dict(release)) for release in releases]
