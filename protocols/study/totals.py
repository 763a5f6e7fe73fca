"""What the aggregator sends for a step, and what it gets back."""

from dataclasses import dataclass, field
from typing import Generic

from protocols.arrays import Bools, Floats, Ints
from protocols.study.request import Content, Request
from protocols.study.steps import AnyStep


@dataclass(frozen=True)
class Payload:
    """`content` goes to the hospitals. Which pool records it came from stays with the aggregator.

    The hospitals that are named in `without` are not asked, if the others make the quorum.
    """

    content: Content = field(default_factory=dict)
    pool_rows: Ints | None = None
    without: frozenset[str] = frozenset()


@dataclass(frozen=True)
class NoisyTotal(Generic[AnyStep]):
    """A release, as the aggregator reads it.

    Attributes:
        request: What the hospitals were sent.
        values: The estimate of their sum, in the step's shape. If the step `stands_alone`,
            there is one for each hospital that took part.
        variance: The variance of the noise on each of `values`.
        coverage: The share of the study's declared patients that it stands for. Hospitals may have
            been away, and a step may ask only a sample.
        answered: Set if only labels were released: which queries got one. `values` marks them.
    """

    step: AnyStep
    request: Request
    values: Floats
    variance: float
    pool_rows: Ints | None = None
    coverage: float = 1.0
    answered: Bools | None = None
