"""Writes docs/settings.md from the settings' declarations: `python -m benchmarks.settings_page`."""

from pathlib import Path

from fedpate.cli.options import Fields, flag
from protocols.study.settings import Settings
from simulations.comparison.options import Options

PAGE = Path(__file__).parents[1] / "docs/settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by `python -m benchmarks.settings_page`. Edit a setting where it is declared. -->

A setting has one name in `study.toml` and in Python. One without a flag is a table, and cannot be
given on the command line. The [reference](reference.md#settings) has an example of a study file.
"""
BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def settings_page() -> str:
    groups = {f"`[{name}]`": fields for name, fields in Settings.sections().items()}
    groups["`compare` only, and not in a study file"] = Options.model_fields
    return INTRODUCTION + "".join(f"\n## {name}\n\n{_table(each)}" for name, each in groups.items())


def _table(fields: Fields) -> str:
    rows = [["Setting", "Flag", "Meaning", "Range"]]
    for name, field in fields.items():
        option = None if name == "records" else flag(name, field)
        words = [*option.opts, *option.secondary_opts, option.metavar] if option else []
        bounds = [
            f"{text} {getattr(limit, key):,g}"
            for limit in field.metadata
            for key, text in BOUNDS.items()
            if hasattr(limit, key)
        ]
        meaning = option.help if option else field.description
        spelling = f"`{' '.join(filter(None, words))}`" if words else ""
        rows.append([f"`{name}`", spelling, " ".join(str(meaning).split()), ", ".join(bounds)])
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in rows]
    return "".join([lines[0], "|---|---|---|---|\n", *lines[1:]])


if __name__ == "__main__":
    PAGE.write_text(settings_page(), "utf-8")
