"""The ensemble, PATE as published: the steps of its plan, and what a round's request holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt

from protocols.arrays import Floats, Ints
from protocols.limits import MAX_CLASSES, MAX_QUERIES
from protocols.privacy.noise import noise_share, summed_variance
from protocols.privacy.releases import DpSgd, Mechanism, NoisySum
from protocols.records.encode.study import Encoding
from protocols.records.outcome import Outcome
from protocols.study.request import Content, Request, nested
from protocols.study.settings import Settings
from protocols.study.steps import Scale, Step

TRAINING_ORDER = "DP-SGD teachers need one training before any vote; plain ones none."
RANKS, FINDING = ("lower", "higher"), ("absent", "present")


def ballot_shape(question: str, outcome: Outcome) -> tuple[int, int]:
    """Return how many questions a teacher is asked of each query, and how many answers each has."""
    if question == "rank" or outcome.separate_outputs:
        return len(outcome.heads), 2
    return 1, len(outcome.classes)


class Votes(Step):
    """One round. Each query is put for `heads` heads, and a teacher picks one answer or abstains."""

    kind: Literal["votes"] = "votes"
    is_round: ClassVar[bool] = True
    polls_teachers: ClassVar[bool] = True
    question: Literal["rank", "class"]
    queries: PositiveInt = Field(le=MAX_QUERIES)
    heads: PositiveInt = Field(le=MAX_CLASSES)
    answers: PositiveInt = Field(le=MAX_CLASSES)
    weight: PositiveInt = Field(default=1, le=100)
    noise: Mechanism = "discrete_laplace"
    scale: Scale = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.queries, self.heads, self.answers

    @property
    def release(self) -> NoisySum:
        """One patient changes one teacher, whose vote leaves one count and joins another."""
        return NoisySum(
            what="votes",
            noise=self.noise,
            scale=self.scale,
            sensitivity=self.weight,
            count=2 * self.queries * self.heads,
        )

    @property
    def description(self) -> str:
        return (
            f"the teachers' {self.question} votes on {self.queries:,} queries; "
            f"noise scale {self.scale:,.1f}"
        )

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        found = []
        if self.shape[1:] != ballot_shape(self.question, outcome):
            found.append("The plan's votes do not fit the outcome.")
        if any(step.trains_teachers for step in earlier) != (settings.method.teachers == "dp-sgd"):
            found.append(TRAINING_ORDER)
        return found

    def reach(self, move: Ints) -> float:
        sizes = np.abs(move) / self.weight
        return float(max(sizes.max(), sizes.sum() / self.release.count))

    def at_noise(self, level: float, share: float, *, pure: bool) -> Self:
        scale = level * self.weight * (self.release.count / share) ** (1 if pure else 0.5)
        return self.model_copy(update={"scale": float(f"{scale:.5g}")})

    def noised(self, exact: Ints, shares: float, stream: np.random.Generator) -> Ints:
        return exact.reshape(self.size) + noise_share(self.release, self.size, shares, stream)

    def estimate(self, total: Ints, hospitals: int, shares: int) -> tuple[Floats, float]:
        variance = summed_variance(self.release, hospitals, shares)
        return total.reshape(self.shape).astype(float), variance


class Training(Step):
    """DP-SGD teachers are trained and stored at the hospital. The reply is empty."""

    kind: Literal["training"] = "training"
    trains_teachers: ClassVar[bool] = True
    training: DpSgd

    @property
    def release(self) -> DpSgd:
        return self.training

    @property
    def shape(self) -> tuple[int, ...]:
        return (0,)

    @property
    def description(self) -> str:
        return "a DP-SGD training of the teachers, whose weights stay at the hospital"

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        late = any(step.trains_teachers or step.polls_teachers for step in earlier)
        return [TRAINING_ORDER] if late or settings.method.teachers != "dp-sgd" else []

    def noised(self, exact: Ints, shares: float, stream: np.random.Generator) -> Ints:
        return np.zeros(0, np.int64)

    def estimate(self, total: Ints, hospitals: int, shares: int) -> tuple[Floats, float]:
        return np.zeros(0), 0.0


@dataclass(frozen=True)
class VotesRequest:
    """What a round sends.

    Attributes:
        queries: Pool records, as the teachers' model reads them.
        start: The weights that plain teachers start from, if any.
        base: The weights of a linear student. Plain teachers then learn only a correction to it.
        reference: (queries, heads), what each teacher compares its log odds with. Without it, a
            correction is compared with its own mean, and anything else with even odds.
        spread: (queries, heads). Each teacher shifts its reference at random by up to this much,
            so that a small correction counts for less than a large one.
        basis: It has a row for the intercept. Plain linear teachers take it as a root of their
            weights' prior covariance. Any others read the features times it, padded with zeros.
    """

    queries: Floats
    start: Content = field(default_factory=dict)
    base: Content = field(default_factory=dict)
    reference: Floats | None = None
    spread: Floats | None = None
    basis: Floats | None = None

    def content(self) -> Content:
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        arrays |= nested("start", self.start) | nested("linear", self.base)
        return {k: v.astype(np.float32) if v.dtype.kind == "f" else v for k, v in arrays.items()}

    @classmethod
    def read(
        cls, request: Request, step: Votes, *, inputs: tuple[int, ...], heads: int, weights: int
    ) -> Self:
        """Return the request's content, or refuse it if it does not fit the step and the model.

        `weights` is how many a linear teacher has for each head.
        """
        return cls(
            request.floats("queries", step.queries, *inputs),
            request.section("start"),
            request.section("linear"),
            request.optional_floats("reference", step.queries, heads),
            request.optional_floats("spread", step.queries, heads),
            request.optional_floats("basis", weights, range(1, weights + 1)),
        )
