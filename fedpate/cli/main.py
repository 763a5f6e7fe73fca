"""The `fedpate` command. Only the module of the command that is named is loaded."""

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
import typer.core

from fedpate.cli.options import SettingsCommand
from fedpate.cli.terminal import say
from protocols.errors import InputError

# Help is plain text. Otherwise typer escapes its brackets for rich, and prints the backslashes.
typer.core.HAS_RICH = False

#: Importing makes many objects that all stay. Python would scan them repeatedly, and once more at
#: exit unless they are frozen, which together makes `predict` about a quarter slower.
GC_ALLOCATIONS = 500_000
#: The module of each command, which has a function of that name.
COMMANDS = {
    **dict.fromkeys(("demo", "simulate"), "simulate"),
    **dict.fromkeys(("predict", "evaluate", "export"), "student"),
    "compare": "simulate",
    "plan": "plan",
    "account": "account",
    "synthesize": "simulate",
    "aggregate": "study",
    "doctor": "doctor",
}
#: Each group's help, and its commands, which are functions of the module of the group's name.
GROUPS = {
    "student": ("Work with students.", "fit"),
    "study": ("Draft and check a real study.", "init check"),
    "site": (
        "A hospital's side of a real study.",
        "init card check approve run ledger receive score withdraw recover",
    ),
}


def _group(text: str) -> typer.Typer:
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


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _add(parent: typer.Typer, module: str, commands: Sequence[str]) -> typer.Typer:
    for name in commands:
        parent.command(cls=SettingsCommand)(getattr(import_module(f"fedpate.cli.{module}"), name))
    return parent


def app(words: Sequence[str], **options: Any) -> None:
    """Run the command line `words`. `options` are those of click's `Command.main`."""
    root = _group("Train one private model across hospitals that cannot pool their records.")
    root.callback()(_options)
    known = [*COMMANDS, *GROUPS]
    for name in words[:1] if words and words[0] in known else known:
        if name in GROUPS:
            text, commands = GROUPS[name]
            root.add_typer(_add(_group(text), name, commands.split()), name=name)
        else:
            _add(root, COMMANDS[name], [name])
    root(words, prog_name="fedpate", **options)


def main() -> None:
    gc.set_threshold(GC_ALLOCATIONS)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show an ε.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(sys.argv[1:])
    except (InputError, OSError) as error:
        say(f"Error: {error}", error=True)
        sys.exit(1)
    except MemoryError:
        say("Error: This machine ran out of memory. Use fewer rows or columns.", error=True)
        sys.exit(1)
