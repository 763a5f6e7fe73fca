"""The `Step` interface, and the steps that every method uses.

A step derives its `release` from the fields that shape its reply, so the two cannot disagree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self, TypeVar

import numpy as np
from pydantic import Field, PositiveInt

from protocols.arrays import Floats, Ints
from protocols.frozen import Frozen
from protocols.limits import MAX_CLASSES, MAX_FEATURES
from protocols.privacy.copies import combine, combined_variance
from protocols.privacy.noise import noise_share
from protocols.privacy.releases import ClippedSum, Mechanism, Release
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Category
from protocols.records.outcome import Outcome
from protocols.study.request import Asked, Content, Request
from protocols.study.settings import Settings

CLIP = 2**19
"""The norm, as an integer, of the most that one patient adds to a clipped sum."""

USUAL_SQUARE = 0.4  # of a feature that is scaled to lie between −1 and 1

Scale = Annotated[float, Field(ge=1e-4, le=1e12)]


class Step(Frozen):
    """One planned release. It owns its release, its reply's shape, its checks and its words."""

    kind: str
    is_round: ClassVar[bool] = False
    """Whether it is one of the rounds in which teachers vote."""
    trains_teachers: ClassVar[bool] = False
    """Whether it trains teachers privately, so that votes that they cast later cost nothing more."""
    polls_teachers: ClassVar[bool] = False
    """Whether its votes come from those teachers alone, when the plan has such a training."""
    numpy_only: ClassVar[bool] = False
    """Whether a hospital works it out without torch, where the study has a table and linear models."""

    unit: ClassVar[int] = 1
    """The integer in a hospital's sum that stands for 1 in an `estimate`."""

    @property
    def release(self) -> Release:
        """What the accountant charges, and what the noise is drawn for."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a hospital's sum."""
        raise NotImplementedError

    @property
    def description(self) -> str:
        """What leaves the hospital, in words for the approval screen."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """How many integers a reply holds."""
        return math.prod(self.shape)

    @property
    def held_out(self) -> bool:
        """Whether it reads the held-out patients, instead of all the others."""
        return False

    @property
    def share_asked(self) -> float:
        """The share of those patients whom it reads."""
        return 1.0

    @property
    def stands_alone(self) -> bool:
        """Whether each hospital adds the whole noise and no mask, so that its part can be read."""
        return False

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence["Step"]
    ) -> list[str]:
        """Return the ways in which it does not fit a study, after the `earlier` steps."""
        return []

    def reach(self, move: Ints) -> float:
        """Return how far `move` shifts a hospital's sum, over the most that is charged for."""
        raise NotImplementedError

    def at_noise(self, level: float, share: float, *, pure: bool) -> Self:
        """Return it with the noise at which it costs `share` of a budget of 1 / `level`.

        Costs add as squares, or plainly under `pure` differential privacy.
        """
        raise NotImplementedError

    def noised(self, exact: Ints, shares: float, stream: np.random.Generator) -> Ints:
        """Return the `size` integers that a hospital sends: its sum, and its share of the noise."""
        raise NotImplementedError

    def estimate(self, total: Ints, hospitals: int, shares: int) -> tuple[Floats, float]:
        """Return the sum over `hospitals` in `shape`, and the variance of each entry's noise."""
        raise NotImplementedError


AnyStep = TypeVar("AnyStep", bound=Step, covariant=True)


def of_kind(plan: Sequence[Step], kind: type[AnyStep]) -> dict[int, AnyStep]:
    """Return a plan's steps of one kind, by their places."""
    return {place: step for place, step in enumerate(plan) if isinstance(step, kind)}


class ClippedStep(Step):
    """A sum to which a patient adds one vector, of L`norm` norm at most 1, in units of 1 / `CLIP`.

    The sum is sent as several `copies`, which makes better use of Laplace noise.
    """

    unit: ClassVar[int] = CLIP
    noise: Mechanism = "discrete_laplace"
    scale: Scale = 1
    copies: Literal[1, 4, 9, 16, 25, 36, 49, 64] = 1
    norm: Literal[1, 2] = 2

    @property
    def title(self) -> str:
        """The release's name in privacy.json."""
        return self.kind

    @property
    def release(self) -> ClippedSum:
        entries = math.prod(self.shape) if self.norm == 2 else 1
        return ClippedSum(
            what=self.title,
            noise=self.noise,
            scale=self.scale,
            l2_sensitivity=CLIP * math.isqrt(self.copies),
            l1_sensitivity=self.copies * math.ceil(CLIP * math.sqrt(entries)),
            copies=self.copies,
        )

    @property
    def size(self) -> int:
        return self.copies * math.prod(self.shape)

    @property
    def relative_scale(self) -> float:
        """The noise's scale, in multiples of the most that one patient can add."""
        return self.scale / self.release.l2_sensitivity

    def reach(self, move: Ints) -> float:
        return float(np.linalg.norm(move.ravel(), self.norm)) / CLIP

    def at_noise(self, level: float, share: float, *, pure: bool) -> Self:
        release = self.release
        reach = release.l1_sensitivity / share if pure else release.l2_sensitivity / share**0.5
        return self.model_copy(update={"scale": float(f"{level * reach:.5g}")})

    def noised(self, exact: Ints, shares: float, stream: np.random.Generator) -> Ints:
        copies = np.tile(exact.reshape(math.prod(self.shape)), self.copies)
        return np.asarray(np.add(copies, noise_share(self.release, self.size, shares, stream)))

    def estimate(self, total: Ints, hospitals: int, shares: int) -> tuple[Floats, float]:
        values, variance = combine(total.reshape(self.copies, -1), self.release, hospitals, shares)
        return values.reshape(self.shape) / CLIP, variance / CLIP**2

    def variance(self, hospitals: int, shares: int) -> float:
        """Return the variance that `estimate` will report."""
        return combined_variance(self.release, hospitals, shares) / CLIP**2

    def _described(self, what: str) -> str:
        return f"{what}; noise scale {self.relative_scale:,.1f} times one patient's largest part"


class SampledStep(ClippedStep):
    """It asks the share `sample` of the patients, by keyed hash, and is charged as if it asked all."""

    numpy_only: ClassVar[bool] = True
    sample: float = Field(default=1, gt=0, le=1)

    @property
    def share_asked(self) -> float:
        return self.sample

    def _described(self, what: str) -> str:
        if self.sample < 1:
            what += f", from {100 * self.sample:.3g}% of the patients"
        return super()._described(what)


class Counts(SampledStep):
    """For each head, the task's `cells` of outcome counts, by band of the student's score.

    A patient's weight is spread over all their rows. Only the studies of release 0.2 validate
    with it, by `group` and on held-out patients. They open and stay charged, but are not asked.
    """

    kind: Literal["counts"] = "counts"
    what: Literal["prevalence", "calibration", "validation", "validation by hospital"]
    heads: PositiveInt = Field(le=MAX_CLASSES)
    cells: PositiveInt = Field(default=2, le=200)
    bands: PositiveInt = Field(default=1, le=200)
    group: Category | None = None

    @property
    def title(self) -> str:
        return self.what

    @property
    def shape(self) -> tuple[int, ...]:
        groups = len(self.group.categories) + 1 if self.group else 1
        return self.heads, groups, self.bands, self.cells

    @property
    def held_out(self) -> bool:
        return self.what.startswith("validation")

    @property
    def stands_alone(self) -> bool:
        return self.what == "validation by hospital"

    @property
    def description(self) -> str:
        by = f" by {self.group.name!r}" if self.group else ""
        alone = ", which name the hospital and carry its whole noise" if self.stands_alone else ""
        return self._described(f"outcome counts{by} for {self.what}{alone}")

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        found = []
        if self.heads != len(outcome.heads):
            found.append("The plan's counts do not fit the outcome.")
        if self.stands_alone and not settings.method.by_hospital:
            found.append("The plan names each hospital's results, but `by_hospital` is not set.")
        return found


class Moments(ClippedStep):
    """Sums of products of a constant and the features, from one row of each patient."""

    kind: Literal["moments"] = "moments"
    features: PositiveInt = Field(le=MAX_FEATURES)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.features + 1, self.features + 1

    @property
    def description(self) -> str:
        return self._described(f"sums of products of {self.features:,} features")

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        fits = self.features == len(encoding.names) and encoding.kind == "table"
        return [] if fits else ["The plan's moments do not fit the encoding."]


@dataclass(frozen=True)
class CountsRequest(Asked):
    """What a table of counts is asked with.

    Attributes:
        weights: (heads, cells). A row adds its counts times these to its patient's vector.
        edges: (heads, bands − 1), the scores between the bands.
        student: The weights of the model that gives the scores, if there are several bands.
        baseline: (heads, cells), the released mean of the task's counts, if there are several.
    """

    weights: Floats
    edges: Floats
    student: Content
    baseline: Floats | None = None

    @classmethod
    def read(cls, request: Request, step: Counts) -> Self:
        """Return the request's content, or refuse it if it does not fit the step."""
        return cls(
            request.floats("weights", step.heads, step.cells),
            request.floats("edges", step.heads, step.bands - 1),
            request.section("student"),
            request.floats("baseline", step.heads, step.cells) if step.bands > 1 else None,
        )


def moment_rows(features: Floats, bounds: Floats) -> Floats:
    """Return a constant and the features, each centred in its `bounds`, with a norm of about 1."""
    centres, reach = moment_scales(bounds)
    rows = np.column_stack([np.ones(len(features)), (features - centres) / reach])
    return np.asarray(rows.clip(-1, 1) / math.sqrt(1 + USUAL_SQUARE * len(bounds)), float)


def moment_scales(bounds: Floats) -> tuple[Floats, Floats]:
    """Return each feature's centre, and its reach from there.

    Most flags are 0, so a feature that starts there is left uncentred, and stays short.
    """
    centres = np.where(bounds[:, 0] == 0, 0, bounds.mean(axis=1))
    return centres, (bounds[:, 1] - centres).clip(1e-9)
