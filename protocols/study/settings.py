"""Everything that a user can set. Each option has one name, here, in study.toml and in the API."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from protocols.errors import InputError, raise_problems
from protocols.formats import FORMAT, Document
from protocols.frozen import Frozen
from protocols.limits import MAX_HOSPITALS, MAX_QUERIES
from protocols.outcomes import BUILT_IN_KINDS, OutcomeKind, plugin_kinds
from protocols.outcomes.classes import Classes, ClassOptions
from protocols.outcomes.options import NumberOptions, SurvivalOptions
from protocols.records.encode.column_types import ColumnSetting
from protocols.records.events.settings import ENTRY_TIME, EventSettings
from protocols.records.images.settings import ImageSettings
from protocols.records.outcome import Outcome
from protocols.records.read.headers import matching
from protocols.records.select.cohort import DEATHS, DIED_FIRST, CohortRules
from protocols.records.settings import Reading, Sources
from protocols.sections import (
    ColumnName,
    Flag,
    Folder,
    Globs,
    Section,
    Several,
    Text,
    flag_of,
    names_a_column,
    style_of,
)

DEFAULT_EPSILON = 3.0
OPTIONAL_SECTIONS = ("series", "cohort", "images")

MAX_THRESHOLDS = 100

Model = TypeVar("Model", bound=Frozen)
PathText = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]

# The setting hides a method that pydantic has deprecated.
warnings.filterwarnings("ignore", 'Field name "validate" in "MethodSettings"')


class Files(Sources):
    PATHS: ClassVar[tuple[str, ...]] = (
        *Sources.PATHS,
        "records",
        "pool",
        "test",
        "student",
        "dictionary",
    )

    records: Several[Path] = ()
    """The labelled records: one file a hospital, or one file for all."""
    pool: Path | None = None
    """The unlabeled records. Without them, a simulation sets some patients aside."""
    test: Path | None = None
    """Labelled records to score the student on."""
    student: Folder = None
    """Where the student lies that `validate` named, if it has moved since."""
    dictionary: Path | None = None
    """A public table of codes and their meanings, by which the report names codes."""


class Label(Section):
    label: ColumnName = None
    """The column to predict."""


class Data(NumberOptions, SurvivalOptions, ClassOptions, Label):
    """The columns, with the options of every outcome. A plug-in's are kept only where stated."""

    model_config = ConfigDict(extra="allow")

    site: ColumnName = None
    """The column that says which hospital holds a row."""
    patient: ColumnName = None
    """The column that says whose record a row is. Without one, the guarantee is for each row."""
    features: Globs = ()
    """Names or globs of the columns to learn from. By default, all."""
    ignore: Globs = ()
    """Names or globs of columns to leave out."""
    confirm: Annotated[Several[str], Flag("COL")] = ()
    """Columns that look like a leak or a patient id, but are neither."""
    category: Globs = ()
    """Names or globs of columns to read as categories."""
    number: Globs = ()
    """Names or globs of columns to read as numbers."""
    text: Globs = ()
    """Names or globs of columns of free text, to read as words."""
    text_encoder: Literal["minilm"] | None = None
    """A frozen network that reads those columns too. Each hospital needs its files."""
    missing: Annotated[Several[Text], Flag("[COL=]VALUE")] = ()
    """More spellings of a missing value: VALUE for all columns, or COLUMN=VALUE."""
    most_rows: int | None = Field(default=None, ge=1, le=100)
    """The most weight, in rows, that one patient has in a table of counts."""
    columns: dict[str, ColumnSetting] = Field(default_factory=dict)
    """A column's type, missing values, range or categories."""

    @model_validator(mode="before")
    @classmethod
    def _plugin_options_parsed(cls, given: Any) -> Any:
        if not (isinstance(given, Mapping) and (extra := given.keys() - cls.model_fields.keys())):
            return given
        # An empty section refuses whatever no plug-in declares, as any other section would.
        Section.model_validate({name: given[name] for name in extra - plugin_options().keys()})
        fields = dict(given)
        for kind in plugin_kinds().values():
            own = {name: given[name] for name in extra & kind.Options.model_fields.keys()}
            parsed = kind.Options.model_validate(own)
            fields |= {name: getattr(parsed, name) for name in own}
        return fields

    @model_validator(mode="after")
    def _one_kind_of_outcome(self) -> Self:
        kind, problems = self.kind, []
        owners = {name: each for each in self._kinds for name in each.Options.model_fields}
        for name, owner in owners.items():
            if name in kind.Options.model_fields or not self._gives(owner, name):
                continue
            if kind.switch:
                switch = _flag(kind, kind.switch)
                problems.append(f"With {switch} {kind.meaning}. Leave out {_flag(owner, name)}.")
            else:
                meaning = owner.Options.model_fields[owner.switch].description or ""
                problems.append(
                    f"{_flag(owner, name)} needs {_flag(owner, owner.switch)}. {meaning}"
                )
        for name, column in self.outcome_columns.items():
            if matching([column], [self.label or ""]):
                problems.append(f"{_flag(kind, name)} cannot be the label. Name another column.")
        raise_problems(problems)
        return self

    @property
    def kind(self) -> type[OutcomeKind]:
        """The kind of outcome whose switch is given. Giving two is an error."""
        asked = (each for each in self._kinds if each.switch and self._gives(each, each.switch))
        return next(asked, Classes)

    @property
    def takes_classes(self) -> bool:
        """Whether the outcome needs to know the values that the label takes."""
        return "classes" in self.kind.Options.model_fields

    @property
    def outcome_options(self) -> Section:
        """The `Options` of that kind."""
        options = self.kind.Options
        stated = {name: value for name, value in self if name in options.model_fields}
        return options.model_construct(**stated)

    @property
    def outcome_columns(self) -> dict[str, str]:
        """The columns beside the label that hold the outcome, by the option that names each."""
        fields = self.kind.Options.model_fields
        return {n: own for n, own in self.outcome_options if own and names_a_column(fields[n])}

    @property
    def _kinds(self) -> list[type[OutcomeKind]]:
        """Other kinds are imported, and packages searched, only if some option calls for them."""
        others = {*NumberOptions.model_fields, *SurvivalOptions.model_fields}
        if self.model_extra:
            return [*BUILT_IN_KINDS.values(), *plugin_kinds().values()]
        if any(getattr(self, name) for name in others - ClassOptions.model_fields.keys()):
            return list(BUILT_IN_KINDS.values())
        return [BUILT_IN_KINDS[Classes.name]]

    def _gives(self, kind: type[OutcomeKind], name: str) -> bool:
        default = kind.Options.model_fields[name].get_default(call_default_factory=True)
        return getattr(self, name, default) not in (default, "")

    def setting(self, name: str) -> ColumnSetting:
        """All that is said of one column."""
        own = next((self.columns[key] for key in self.columns if matching([name], [key])), None)
        own, missing = own or ColumnSetting(), []
        for entry in self.missing:
            pattern, _, value = entry.rpartition("=")
            if not pattern or matching([name], [pattern]):
                missing.append(value)
        typed = [kind for kind in ("category", "number") if matching([name], getattr(self, kind))]
        kind, missing = next(iter(typed), own.type), list(dict.fromkeys([*own.missing, *missing]))
        return own.model_copy(update={"type": kind, "missing": tuple(missing)})


class MethodSettings(Section):
    teachers: Literal["plain", "dp-sgd"] = "plain"
    """Many small plain teachers, or a few large ones trained with DP-SGD."""
    teacher_model: Annotated[str, Flag("NAME")] = "logistic"
    """logistic, mlp, grud, cnn1d, cnn, densenet121 or a plug-in."""
    student_model: Annotated[str | None, Flag("NAME")] = None
    """The published model. By default the teachers', or logistic if theirs is from scikit-learn."""
    votes: Annotated[str, Flag("auto|graded|class|rank")] = "auto"
    """What teachers are asked: a step for the student, a record's class, or whether it is risky."""
    recipe: Literal["textbook"] | None = None
    """One teacher a hospital, class votes, one round and no calibration."""
    mechanism: Literal["laplace", "skellam", "lnmax", "gnmax", "confident"] = "laplace"
    """The noise on the votes."""
    queries: Literal["pool", "synthetic"] = "pool"
    """Whether queries are made from the pool, or from noisy moments so that no record is sent."""
    rounds: int | None = Field(default=None, ge=1, le=50)
    """Rounds of votes."""
    warm_rounds: int | None = Field(default=None, ge=0, le=50)
    """Graded rounds that make a student for the ensemble's teachers to start from. 0 is the plain
    recipe. By default 6, if built-in teachers cast rank votes."""
    queries_per_round: int | None = Field(default=None, ge=1, le=MAX_QUERIES)
    """Queries in each round."""
    patients_per_teacher: int | None = Field(default=None, ge=1)
    """The size of a teacher's shard."""
    validation: Annotated[float, Flag("SHARE")] = Field(default=0.0, ge=0, le=0.5)
    """The share of patients that no teacher sees, on whom the student is scored privately."""
    validate: Annotated[PathText | None, Flag("STUDENT|COL")] = None  # type: ignore[assignment]
    """Train nothing. Score this student's folder, or this column or formula of risks or points, on
    all the patients."""
    groups: Annotated[Several[str], Flag("COL", "group")] = ()
    """Columns for each of whose categories the results are also given."""
    by_hospital: bool = False
    """Also publish each hospital's own score in a validation, with its own noise."""
    thresholds: Annotated[
        Several[Annotated[float, Field(gt=0, lt=1)]], Flag("RISK", "threshold")
    ] = Field(default=(), max_length=MAX_THRESHOLDS)
    """A risk at which sensitivity, specificity, PPV and NPV are given."""
    exposure: ColumnName = None
    """The column whose effect is the study's main question. It gets the budget that it needs."""
    contrasts: Annotated[Several[str], Flag("COL=FROM,TO", "contrast")] = ()
    """The values between which a column's effect is given. By default, the cohort's quartiles, or
    from its commonest category."""

    @property
    def models(self) -> list[str]:
        """The teachers' model, and the student's if it is another."""
        return list(dict.fromkeys([self.teacher_model, self.student_model or self.teacher_model]))


class Privacy(Section):
    epsilon: Annotated[float, Flag("E")] = Field(default=DEFAULT_EPSILON, ge=0.01, le=1000)
    """The most that the study may cost each patient."""
    delta: Annotated[float | None, Flag("D")] = Field(default=None, ge=0, le=0.01)
    """The δ of the guarantee. By default, the smaller of 1e-5 and one over the patients."""
    colluding_sites: int = Field(default=1, ge=0)
    """How many hospitals may side with the aggregator without weakening the guarantee."""
    min_hospitals: int | None = Field(default=None, ge=1)
    """The fewest hospitals in a release. By default, two thirds of the roster, and at least
    `colluding_sites` + 2 where it has that many."""
    pool_shareable: bool = False
    """A deployment must say that the pool's values may go to the hospitals, or send no record."""


class Running(Section):
    engine: Literal["local", "superlink"] = "local"
    """One process, or real processes and TLS."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where torch computes."""
    seed: int | None = Field(default=None, ge=0)
    """Makes a simulation repeatable, and voids its guarantee."""
    hospitals: int | None = Field(default=None, ge=1, le=MAX_HOSPITALS)
    """How many hospitals a simulation deals patients to, without `site`. By default, ten."""


class Settings(Frozen):
    """A study as its author states it. Anything left unset is resolved from public facts."""

    files: Files = Field(default_factory=Files)
    data: Data = Field(default_factory=Data)
    series: EventSettings = Field(default_factory=EventSettings)
    cohort: CohortRules = Field(default_factory=CohortRules)
    images: ImageSettings = Field(default_factory=ImageSettings)
    method: MethodSettings = Field(default_factory=MethodSettings)
    privacy: Privacy = Field(default_factory=Privacy)
    running: Running = Field(default_factory=Running)

    @model_validator(mode="after")
    def _formulas_name_nobody(self) -> Self:
        ids = self.data.patient, self.series.record, self.images.image_column
        raise_problems(self.cohort.problems(ids=ids, start=self.series.start))
        return self

    @staticmethod
    def sections() -> dict[str, dict[str, FieldInfo]]:
        """The declaration of each setting, by section and name."""
        found = _built_in_sections()
        return found | {"data": found["data"] | plugin_options()}

    def with_options(self, **options: Any) -> Self:
        """These settings with options replaced, each by its name or its flag's. None changes nothing.

        Example:
            >>> Settings().with_options(label="died", epsilon=1).privacy.epsilon
            1.0
        """
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        given = {name: value for name, value in options.items() if value is not None}
        sections = _built_in_sections()
        if given.keys() - set().union(*sections.values()):
            sections = self.sections()
            fields_by_flag = {
                style_of(field).name: name
                for own in sections.values()
                for name, field in own.items()
            }
            given = {fields_by_flag.get(name, name): value for name, value in given.items()}
        # A misspelt option would otherwise be reported as whatever its absence causes.
        if unknown := sorted(given.keys() - set().union(*sections.values())):
            raise InputError(f"There is no option named {', '.join(map(repr, unknown))}.")
        for name, declared in sections.items():
            section = fields[name]
            own = {key: given.pop(key) for key in declared if key in given}
            fields[name] = validated(type(section), dict(section) | own)
        return validated(type(self), fields)

    def with_death_competing(self) -> Self:
        """Return settings in which death competes with an outcome that is made from events.

        They are unchanged if they list the label's values, or say which are censored.
        """
        data, codes = self.data, self.cohort.outcome_codes
        stated = data.classes or data.censored or matching(DEATHS, codes)
        if stated or not (codes and data.kind.censored):
            return self
        return self.with_options(censored=("0",), positive="1")

    def document(self, *, stated_only: bool = False) -> Document:
        """The content of study.toml: every setting that has a value, or only those given one."""
        fields = self.model_dump(mode="json", exclude_none=True, exclude_unset=stated_only)
        for name in Settings.model_fields.keys() & fields.keys():
            section = getattr(self, name)
            fields[name] = {key: value for key, value in fields[name].items() if value != {}}
            if name in OPTIONAL_SECTIONS and not stated_only and section == type(section)():
                del fields[name]
        return fields | {"format": FORMAT}

    @property
    def label(self) -> str:
        if not (self.data.label and self.data.label.strip()):
            raise InputError("The label has no name. Name the column to predict with --label.")
        return self.data.label

    def declared_outcome(self) -> Outcome:
        """Return the outcome that these settings describe."""
        return self.data.kind.declare(self.label, self.data.outcome_options)

    @property
    def outcome_columns(self) -> list[str]:
        """The outcome's own columns, and those that give them away by definition."""
        own = [*filter(None, [self.data.label]), *self.data.outcome_columns.values()]
        named = [
            *(n for each in own for n in self.cohort.sources(each)),
            *self.cohort.outcome_columns,
        ]
        return [*own, *(n for n in named if not matching([n], self.data.confirm))]

    @property
    def reading(self) -> Reading:
        data, series, cohort = self.data, self.series, self.cohort
        outcomes = (*self.outcome_columns, *cohort.outcome_codes)
        read_raw = [*self.outcome_columns, *cohort.formula_columns]
        classes = {*data.classes, data.positive}
        missing = {
            name: tuple(
                v for v in data.setting(name).missing if name != data.label or v not in classes
            )
            for name in read_raw
        }
        if cohort.from_events and not data.patient:
            raise InputError("Name the events' column of patient ids with --patient.")
        for_events = {
            "start": ENTRY_TIME if cohort.from_events else series.start,
            "ignore_variables": (*series.ignore_variables, *data.ignore, *outcomes),
            "not_measured": (*series.not_measured, *(v for v in data.missing if "=" not in v)),
        }
        return Reading(
            label=data.label,
            patient=data.patient,
            ignore=data.ignore,
            censored=data.kind.censored,
            competing=bool(data.censored) and (not data.classes or str(DIED_FIRST) in data.classes),
            qualified=True,
            missing={name: values for name, values in missing.items() if values},
            series=series.model_copy(update=for_events),
            cohort=cohort,
            images=self.images,
        )


def plugin_options() -> dict[str, FieldInfo]:
    """Return the options that outcomes from outside fedpate add to `[data]`."""
    found: dict[str, FieldInfo] = {}
    for kind in plugin_kinds().values():
        found |= added_options(kind)
    return found


def added_options(kind: type[OutcomeKind]) -> dict[str, FieldInfo]:
    """Return a plug-in's options, less those that it shares with a built-in outcome.

    Raises:
        InputError: If they could not be told from other settings, or not be left out.
    """
    shared = {name for each in BUILT_IN_KINDS.values() for name in each.Options.model_fields}
    own = {name: field for name, field in kind.Options.model_fields.items() if name not in shared}
    taken = set(dir(Data)).union(*_built_in_sections().values())
    problems = [f"has an option named {name!r}, which is taken" for name in own if name in taken]
    problems += [f"has no default for {name!r}" for name in own if own[name].is_required()]
    if kind.switch not in own:
        problems.append("needs a `switch` that names an option of its own")
    if kind.name in BUILT_IN_KINDS:
        problems.append("has the name of a built-in one")
    for other in plugin_kinds().values():
        if other.name != kind.name and other.switch in own:
            problems.append(f"has an option named {other.switch!r}, which asks for {other.name!r}")
    raise_problems([f"The outcome {kind.name!r} {problem}." for problem in problems])
    return own


def _built_in_sections() -> dict[str, dict[str, FieldInfo]]:
    return {
        name: cast(type[Section], field.annotation).model_fields
        for name, field in Settings.model_fields.items()
    }


def _flag(kind: type[OutcomeKind], name: str) -> str:
    return flag_of(name, kind.Options.model_fields[name])


def validated(model: type[Model], fields: Mapping[str, Any], source: str = "") -> Model:
    """The model, or one error that lists every bad setting."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problems = []
        for each in error.errors():
            name, cause = ".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")
            if each["type"] == "extra_forbidden":
                cause = "there is no such setting"
            elif isinstance(each["input"], str | int | float):
                cause = f"{cause[0].lower()}{cause[1:]}, not {each['input']!r}"
            problems.append(": ".join(filter(None, (source, name, cause))).rstrip(".") + ".")
        raise_problems(problems)
        raise
