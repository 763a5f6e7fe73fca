"""The `fedpate` command."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer
import typer.core

from fedpate.cli import site, student, study
from fedpate.cli.account import account
from fedpate.cli.aggregate import aggregate
from fedpate.cli.compare import compare
from fedpate.cli.demo import demo
from fedpate.cli.evaluate import evaluate
from fedpate.cli.export import export
from fedpate.cli.options import Command, SettingsCommand
from fedpate.cli.plan import plan
from fedpate.cli.predict import predict
from fedpate.cli.simulate import simulate
from fedpate.cli.synthesize import synthesize
from fedpate.cli.terminal import say
from protocols.allocator import tune_memory
from protocols.errors import InputError

# Help is plain text. Otherwise typer escapes its brackets for rich, and prints the backslashes.
typer.core.HAS_RICH = False


def group(text: str) -> typer.Typer:
    return typer.Typer(
        help=text,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fedpate {version('fedpate')}")
        raise typer.Exit


app = group("Train one private model across hospitals that cannot pool their records.")


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _add(parent: typer.Typer, *commands: Command) -> typer.Typer:
    for command in commands:
        parent.command(cls=SettingsCommand)(command)
    return parent


_add(app, demo, simulate, predict, evaluate, export, compare, plan, account, synthesize, aggregate)
app.add_typer(_add(group("Work with students."), student.fit), name="student")
app.add_typer(_add(group("Draft and check a real study."), study.init, study.check), name="study")
hospital = _add(group("A hospital's side of a real study."), site.init, site.card, site.check)
_add(hospital, site.approve, site.run, site.ledger, site.receive, site.score)
app.add_typer(_add(hospital, site.withdraw, site.recover), name="site")


def main() -> None:
    tune_memory()
    atexit.register(gc.freeze)  # which spares a last scan of every object
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show an ε.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="fedpate")
    except (InputError, OSError) as error:
        say(f"Error: {error}", error=True)
        sys.exit(1)
    except MemoryError:
        say("Error: This machine ran out of memory. Use fewer rows or columns.", error=True)
        sys.exit(1)
