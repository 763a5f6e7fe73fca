"""What a comparison takes beyond a simulation's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator

from protocols.sections import ColumnName, Flag, Section, Several
from protocols.study.settings import validated

Audit = Literal["rarity", "size", "time", "hospital", "influence", "canary"]


class Options(Section):
    epsilon: Annotated[Several[Annotated[float, Field(ge=0.01, le=1000)]], Flag("E")] = ()
    """The budgets to compare. The audits run at the first. By default 3, then 1 and 8."""
    seeds: int = Field(default=5, ge=1, le=100)
    """How many random splits."""
    audit_seeds: int = Field(default=3, ge=1, le=100)
    """How many of the splits influence and the audits that retrain use."""
    time: ColumnName = None
    """Years or dates: train on earlier ones, and test on each later one."""
    arms: Annotated[Several[str], Flag("NAME", "arm")] = ()
    """Run only these arms, and pooled."""
    audit_arms: Annotated[Several[str], Flag("NAME", "audit_arm")] = ()
    """More arms for the audits that retrain."""
    skip: Several[Audit] = ()
    """Audits to leave out."""
    grid_search: bool = False
    """Add tuned baselines. No ε covers their search."""
    jobs: int | None = Field(default=None, ge=1)
    """Processes. By default, one a core."""

    @field_validator("skip", mode="wrap")
    @classmethod
    def _without_rerun(cls, given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Release 0.2 had an audit of that name, and scripts still skip it."""
        named = [given] if isinstance(given, str) else given
        return handler([each for each in named if each != "rerun"])

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Split `options` into a comparison's own and the rest, which are a simulation's."""
        own = {name: options[name] for name in cls.model_fields if options.get(name) is not None}
        rest = {name: value for name, value in options.items() if name not in cls.model_fields}
        return validated(cls, own), rest
