"""The building blocks of study.toml's sections."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, ConfigDict
from pydantic.fields import FieldInfo

from protocols.frozen import Frozen


@dataclass(frozen=True)
class Flag:
    """How a setting appears on the command line, where its name and type do not say it all.

    `metavar` stands for the value in the help, and `name` replaces the setting's own name.
    With `as_text`, the value reaches the setting as it was typed.
    """

    metavar: str | None = None
    name: str | None = None
    as_text: bool = False


Item = TypeVar("Item")
Several = Annotated[
    tuple[Item, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple | set) else (v,))
]
Text = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v)]
ColumnName = Annotated[str | None, Flag("COL")]
Globs = Annotated[Several[str], Flag("GLOB")]
Folder = Annotated[Path | None, Flag("DIR")]


class Section(Frozen):
    """A group of settings. Each field is the one declaration of an option.

    It is a key in study.toml, a keyword in Python and, unless it holds a table, a flag on the
    command line. Its docstring is the flag's help, its comment in study.toml and its line in
    docs/settings.md. A field's name must be unique across a study's sections.
    """

    model_config = ConfigDict(use_attribute_docstrings=True)


def style_of(field: FieldInfo) -> Flag:
    return next((each for each in field.metadata if isinstance(each, Flag)), Flag())


def flag_of(name: str, field: FieldInfo) -> str:
    """Return a setting as it is spelt on the command line."""
    return f"--{style_of(field).name or name}".replace("_", "-")


def names_a_column(field: FieldInfo) -> bool:
    return style_of(field).metavar == "COL" and field.annotation == str | None
