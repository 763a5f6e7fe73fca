"""Learning from codes and words: the steps of the plan, and what each request holds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveInt

from protocols.arrays import Floats, Ints
from protocols.limits import MAX_CLASSES
from protocols.records.encode.study import Encoding
from protocols.records.encode.tokens import CHECKS, MAX_BUCKETS, TokenEncoding
from protocols.records.outcome import Outcome
from protocols.study.methods.graded import MAX_VOTE_SIZE
from protocols.study.request import Content, Refusal, RefusedError, Request
from protocols.study.settings import Settings
from protocols.study.steps import SampledStep, Step

MAX_AXES = 256


class TokenCounts(SampledStep):
    """How many records there are, and how many have a token in each of some `buckets`.

    If `checked`, each bucket is split by a second hash, which shows whose tokens fill it.
    """

    kind: Literal["token counts"] = "token counts"
    buckets: PositiveInt = Field(le=MAX_BUCKETS)
    checked: bool = False

    @property
    def title(self) -> str:
        return "token checks" if self.checked else self.kind

    @property
    def checks(self) -> int:
        return CHECKS if self.checked else 1

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, 1 + self.buckets * self.checks

    @property
    def description(self) -> str:
        return self._described(f"counts of codes or words in {self.shape[1] - 1:,} hashed buckets")

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        fits = encoding.tokens and self.buckets * self.checks <= MAX_BUCKETS
        return [] if fits else ["The plan's counts of tokens do not fit the encoding."]


class TokenVotes(SampledStep):
    """Each patient votes their gradient along some `axes` of dense features, and some `buckets`."""

    kind: Literal["token votes"] = "token votes"
    heads: PositiveInt = Field(le=MAX_CLASSES)
    axes: PositiveInt = Field(le=MAX_AXES)
    buckets: PositiveInt

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads, self.axes + self.buckets

    @property
    def description(self) -> str:
        return self._described(
            f"each patient's graded votes on {self.buckets:,} hashed buckets of codes or words"
        )

    def problems(
        self, settings: Settings, outcome: Outcome, encoding: Encoding, earlier: Sequence[Step]
    ) -> list[str]:
        fits = encoding.tokens and self.heads == len(outcome.heads) == len(encoding.tokens.scores)
        fits = fits and self.heads * self.shape[1] <= MAX_VOTE_SIZE
        return [] if fits else ["The plan's votes on tokens do not fit the study, or are too many."]


class TokenRequest(NamedTuple):
    """What any step on tokens sends. A row's products are shortened to 1, and then scaled.

    Attributes:
        buckets: Those that are asked about, in rising order.
        queries: What each one's weight in a row is multiplied by.
        axes: (dense features, axes), the queries on a constant, the table and the notes' vectors.
        scale: (1,), what every row's part is multiplied by.
    """

    buckets: Ints
    queries: Floats
    axes: Floats
    scale: Floats

    def content(self) -> Content:
        return {name: values.astype(np.float32) for name, values in self._asdict().items()}

    @classmethod
    def read(
        cls, request: Request, tokens: TokenEncoding, *, buckets: int, dense: int, axes: int
    ) -> Self:
        """Return the request's content, or refuse it if it has more `buckets` or `axes`."""
        asked = request.floats("buckets", range(buckets + 1))
        if not tokens.is_rising(asked):
            raise RefusedError(Refusal.MALFORMED)
        return cls(
            asked.astype(int),
            request.floats("queries", len(asked)),
            request.floats("axes", dense, range(1, axes + 1)),
            request.floats("scale", 1),
        )


class TokenStudent(NamedTuple):
    """The student that a round of votes on tokens sends.

    Attributes:
        student: (heads, dense features + buckets), its weights.
        baseline: (heads, cells), the released mean of the task's counts.
        limit: (1,), the length to which a row's residuals are clipped.
    """

    student: Floats
    baseline: Floats
    limit: Floats

    def content(self) -> Content:
        return {name: values.astype(np.float32) for name, values in self._asdict().items()}

    @classmethod
    def read(cls, request: Request, *, heads: int, weights: int, cells: int) -> Self:
        return cls(
            request.floats("student", heads, weights),
            request.floats("baseline", heads, cells).astype(float),
            request.floats("limit", 1),
        )
