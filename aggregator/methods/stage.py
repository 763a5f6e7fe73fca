"""The `Stage` interface: one part of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Protocol

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from protocols.study.steps import AnyStep, Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload


class Released(Protocol):
    def __call__(
        self, steps: dict[int, AnyStep], request: Callable[[AnyStep, int], Payload]
    ) -> Iterator[NoisyTotal[AnyStep]]:
        """Ask the hospitals for `steps` one by one, and yield each release that is not lost.

        `request` makes what is sent, from a step and its place in the plan. It is not called for a
        request that the journal holds, so a stage must learn from the totals alone.
        """


class Stage(ABC):
    """It owns its steps, their requests, what it does with their totals, and its words."""

    teaches: ClassVar[bool] = False
    """Stages that teach divide what the others leave of the budget, in the ratio of their shares."""

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        """Return its steps, each with its share of the budget."""
        return []

    @abstractmethod
    def run(self, learning: Learning, released: Released) -> None:
        """Ask for its steps, and add what they show to `learning`. Any of them may be lost."""

    def warnings(self, facts: Facts, plan: Sequence[Step]) -> list[str]:
        """Return reasons to expect a poor student, before anything is spent."""
        return []

    def sentence(self, study: Study) -> str:
        """Return what it did, for the methods paragraph."""
        return ""

    def explanation(self, study: Study) -> str:
        """Return what its released labels mean, for the report."""
        return ""
