"""Writes docs/settings.md from the settings' declarations: `python -m benchmarks.settings_page`."""

from pathlib import Path

from pydantic.fields import FieldInfo

from fedpate.cli.options import flag
from protocols.study.settings import Settings
from simulations.comparison.options import Options

PAGE = Path(__file__).parents[1] / "docs/settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by `python -m benchmarks.settings_page`. -->

The flag `--teacher-model` is `teacher_model` in Python and in a [study file](reference.md#a-study-file),
unless another name follows it. A flag with `...` may be repeated, and a range ends its line.
A setting without a flag cannot be given on the command line, nor `compare`'s in a study file.
"""
BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def settings_page() -> str:
    groups = {f"`[{name}]`": fields for name, fields in Settings.sections().items()}
    groups["`compare` only"] = Options.model_fields
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n" + "".join(_entry(*each) for each in fields.items())
        for title, fields in groups.items()
    )


def _entry(name: str, field: FieldInfo) -> str:
    spelling, meaning = f"`{name}`", field.description
    if name != "records" and (option := flag(name, field)):
        words = filter(None, [*option.opts, *option.secondary_opts, option.metavar])
        own = f" ({spelling})" if option.opts != [f"--{name}".replace("_", "-")] else ""
        spelling = f"`{' '.join(words)}{'...' * option.multiple}`{own}"
        meaning = str(option.help).removesuffix("Repeatable.")
    return " ".join(f"- {spelling}: {meaning} {_range(field)}".split()) + "\n"


def _range(field: FieldInfo) -> str:
    bounds = {
        key: f"{getattr(limit, key):,.10g}"
        for limit in field.metadata
        for key in BOUNDS
        if hasattr(limit, key)
    }
    if bounds.keys() == {"ge", "le"}:
        return f"({bounds['ge']}–{bounds['le']})"
    return f"({', '.join(f'{BOUNDS[k]} {value}' for k, value in bounds.items())})" if bounds else ""


if __name__ == "__main__":
    PAGE.write_text(settings_page(), "utf-8")
