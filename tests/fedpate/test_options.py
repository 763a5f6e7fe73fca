"""The command line, the study file and the reference all follow from a setting's declaration."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import pytest
import typer

from benchmarks.settings_page import PAGE, settings_page
from fedpate.cli.options import SettingsCommand, takes
from protocols.sections import Flag, Section, Several
from protocols.study.settings import Settings


class Declared(Section):
    fewest_sites: int = 2
    """How few."""
    horizons: Annotated[Several[float], Flag("H", "horizon")] = ()
    shape: Literal["round", "flat"] | None = None
    mirror: bool | None = None
    shared: bool = False
    place: Path | None = None
    table: dict[str, Several[str]] | None = None


def test_a_declared_setting_becomes_a_flag(capsys):
    app, calls = typer.Typer(add_completion=False, rich_markup_mode=None), []

    @app.command(cls=SettingsCommand)
    @takes(lambda: Declared.model_fields)
    def command(**options):
        calls.append({name: value for name, value in options.items() if value is not None})

    words = "--fewest-sites 3 --horizon 1 --horizon 2.5 --shape flat --no-mirror --shared --place a"
    for each in ([], words.split(), ["--help"]):
        app(each, standalone_mode=False)
    given = {"fewest_sites": 3, "horizons": [1, 2.5], "shape": "flat", "place": Path("a")}
    assert calls == [{}, given | {"mirror": False, "shared": True}]
    shown = " ".join(capsys.readouterr().out.split())
    assert (
        "--fewest-sites N How few. Default: 2. --horizon H Repeatable. --shape round|flat" in shown
    )
    assert "--table" not in shown


def test_every_setting_has_one_name_and_is_explained():
    fields = [each for section in Settings.sections().values() for each in section.items()]
    assert max(Counter(name for name, _ in fields).values()) == 1
    assert [name for name, field in fields if not field.description] == []


def test_the_reference_lists_todays_settings():
    assert PAGE.read_text("utf-8") == settings_page(), "Run: python -m benchmarks.settings_page"


@pytest.mark.parametrize("command", ["site check", "simulate", "compare", "study init"])
def test_help_has_no_escaped_brackets(cli, command):
    status, out, _ = cli(*command.split(), "--help")
    assert (status, "--encoding NAME" in out, "\\[" in out) == (0, True, False)


def test_a_keyword_may_be_spelt_as_its_flag_is():
    as_flags = Settings().with_options(contrast="age=60,70", group="sex", duration="t", horizon=5)
    assert as_flags == Settings().with_options(
        contrasts=["age=60,70"], groups=["sex"], duration="t", horizons=[5]
    )
