"""The constants of the default method, in one place."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """How graded votes are planned and fitted. No field bears on the privacy guarantee."""
