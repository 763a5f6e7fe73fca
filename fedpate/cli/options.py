"""Command-line options, made from the fields of the settings' sections.

They are made when a command is used, so that `fedpate --help` imports no settings.
"""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from click import Context, Parameter
from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from protocols.study.settings import Settings
    from student.student import Student

Command = Callable[..., None]
Options = dict[str, Any]
Fields = dict[str, "FieldInfo"]

METAVARS = {str: "TEXT", int: "N", float: "X", Path: "FILE"}

RecordFiles = Annotated[
    list[Path] | None,
    Argument(
        metavar="RECORDS...",
        help="Labelled records: one file a hospital, or one file for all. Or a study.toml.",
    ),
]
Out = Annotated[Path, Option(metavar="DIR", help="A new folder for the results.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
StudyFile = Annotated[
    Path | None, Option(metavar="FILE", help="A study.toml to take settings from.")
]
StudentFolder = Annotated[Path, Argument(metavar="DIR/student", help="A student's folder.")]
SiteFolder = Annotated[
    Path | None, Option("--folder", metavar="DIR", help="Read through this hospital's site.toml.")
]
AsGiven = Annotated[
    bool, Option("--no-folder", help="The records are in the study's terms: map nothing.")
]
FilesFrom = Annotated[
    Path | None, Option(metavar="FILE", help="A study.toml whose [files] say how to read them.")
]


def study_fields() -> Fields:
    """Every setting of a study, but the records, which are a command's arguments."""
    from protocols.study.settings import Settings

    sections = Settings.sections()
    fields = {n: f for each in (sections["data"], *sections.values()) for n, f in each.items()}
    return {name: field for name, field in fields.items() if name != "records"}


def named(*names: str) -> Callable[[], Fields]:
    return lambda: {name: study_fields()[name] for name in names}


def section(name: str) -> Callable[[], Fields]:
    def fields() -> Fields:
        from protocols.study.settings import Settings

        return Settings.sections()[name]

    return fields


def source_fields() -> Fields:
    """How one machine's files are read."""
    from protocols.records.settings import Sources

    return Sources.model_fields


def new_record_fields() -> Fields:
    """How a student's new records are read, and how their events are spelt."""
    from protocols.records.events.settings import EventSpelling

    return source_fields() | EventSpelling.model_fields | named("missing")()


def takes(
    *groups: Callable[[], Fields], without: Collection[str] = (), **helps: str
) -> Callable[[Command], Command]:
    """Give a command these settings as flags, through its `**options`. One not given is None.

    `helps` rewords the help of a setting that has a meaning of its own in this command.
    """

    def flags() -> list[Parameter]:
        fields = {name: field for group in groups for name, field in group().items()}
        made = (flag(n, field, helps.get(n)) for n, field in fields.items() if n not in without)
        return [each for each in made if each]

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        vars(command).update(__signature__=signature.replace(parameters=own), flags=flags)
        return command

    return decorate


class SettingsCommand(TyperCommand):
    """Adds the flags that `takes` asked for, once the command's parameters are first needed."""

    def get_params(self, ctx: Context) -> list[Parameter]:
        self.params += vars(self.callback).pop("flags", list)()
        return super().get_params(ctx)


def flag(name: str, field: "FieldInfo", help_text: str | None = None) -> TyperOption | None:
    """The command-line form of a setting, or None for a table, which only a file can hold.

    Values are only converted here. The setting validates them, wherever they come from.
    """
    from protocols.sections import flag_of, style_of

    kind, choices, repeatable = _value_type(field.annotation)
    style = style_of(field)
    if kind is not bool and kind not in METAVARS and not style.as_text:
        return None
    spelling = flag_of(name, field)
    sentences = [help_text or " ".join((field.description or "").split())]
    if kind is not bool and isinstance(field.default, str | int | float) and not help_text:
        sentences.append(f"Default: {str(field.default).removesuffix('.0')}.")
    if repeatable:
        sentences.append("Repeatable.")
    if kind is bool and field.default is not False:
        spelling += f"/--no-{spelling.removeprefix('--')}"
    return TyperOption(
        param_decls=[name, spelling],
        type=str if style.as_text else kind,
        required=field.is_required(),
        is_flag=kind is bool,
        multiple=repeatable,
        callback=(lambda _ctx, _param, values: list(values or ()) or None) if repeatable else None,
        metavar=style.metavar or "|".join(choices) or METAVARS.get(kind),
        help=" ".join(sentences),
    )


def _value_type(annotation: Any) -> tuple[Any, tuple[str, ...], bool]:
    """The type of one value, the choices that it has, and whether the setting takes several."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return _value_type(next(each for each in arguments if each is not NoneType))
    if origin is Literal:
        return str, arguments, False
    if origin is tuple and arguments[-1] is ...:
        return *_value_type(arguments[0])[:2], True
    if origin is dict and arguments == (str, str):  # as NAME=VALUE
        return str, (), True
    return annotation, (), False


def student_of(
    folder: Path, site: Path | None, as_given: bool, study: Path | None, options: Options
) -> "Student":
    """A student, set to read new records as the command line says."""
    from fedpate.local_student import local_student
    from protocols.errors import InputError
    from student.student import Student

    if site and as_given:
        raise InputError("Give --folder or --no-folder, not both.")
    own = {name: options.get(name) for name in new_record_fields()}
    return local_student(Student.load(folder), site=False if as_given else site, study=study, **own)


def settings_of(records: list[Path] | None, study: Path | None, options: Options) -> "Settings":
    """The settings that a command line states. A lone .toml among the records is the study file."""
    from protocols.study.study_file import settings_from

    if records and not study and records[0].suffix.lower() == ".toml":
        study, *records = records
    return settings_from(study, records=records or None, **options)
