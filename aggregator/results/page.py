"""A report as one page that needs nothing outside itself. Each template extends page.html."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

Rows = Sequence[Mapping[str, str]]
"""A table: each row's text, by the heading of its column."""

_NUMBER = re.compile(r"([-+−–<∞±\d.,%() e]|to)*")


def render(template: Path, **context: object) -> str:
    """Return the page. Whatever `context` holds is shown as text, unless the template marks it."""
    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
    )
    environment.filters |= {"thousands": "{:,}".format, "numeric_columns": _numeric_columns}
    return environment.get_template(template.name).render(context)


def _numeric_columns(rows: Rows) -> list[str]:
    return [name for name in rows[0] if all(_NUMBER.fullmatch(row[name]) for row in rows)]
