"""How files become records: what one machine says of its files, and what the study says."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, field_serializer

from protocols.frozen import Frozen
from protocols.records.events.settings import EventSettings, EventSpelling
from protocols.records.images.settings import ImageSettings
from protocols.records.outcome import Outcome
from protocols.records.read.file_format import FileFormat
from protocols.records.select.cohort import CohortRules
from protocols.sections import Flag, Folder, Several, Text


class LocalColumn(Frozen):
    """How one of the study's columns appears in a hospital's own file.

    The study's value is the hospital's times `multiply`, plus `add`.
    """

    source: str | None = None
    codes: dict[str, Text] = Field(default_factory=dict)
    missing: Several[Text] = ()
    multiply: float = 1.0
    add: float = 0.0


class Sources(FileFormat):
    """One machine's files. None of this is shared."""

    PATHS: ClassVar[tuple[str, ...]] = ("join", "code_lists", "events", "image_folder")

    join: Several[Path] = ()
    """Tables with at most one row a patient or stay, whose columns the records gain."""
    code_lists: Annotated[Several[Path], Flag("FILE", "code_list")] = ()
    """Tables with a row for each code that a patient or stay has, such as diagnoses."""
    events: Several[Path] = ()
    """Tables of measurements over time, or folders of them."""
    splits: Annotated[Several[Text], Flag("NAME", "split")] = ()
    """The splits of a MEDS dataset to learn from. By default, all but `held_out`."""
    image_folder: Folder = None
    """Where the paths of images start from. By default, the folder of the table that lists them."""
    local: EventSpelling | None = None
    """How this machine's events are spelt, where that differs from the study."""

    def with_paths(self, change: Callable[[Path], Path]) -> Self:
        """A copy with `change` applied to every path."""
        stated = {name: own for name in self.PATHS if (own := getattr(self, name))}
        return self.model_copy(
            update={
                name: tuple(map(change, own)) if isinstance(own, tuple) else change(own)
                for name, own in stated.items()
            }
        )

    @field_serializer("local")
    def _only_what_was_said(self, local: EventSpelling | None) -> dict[str, object] | None:
        """A default that was written out would override the study when it is read back."""
        return local.model_dump(mode="json", exclude_unset=True) if local else None


class Reading(Frozen):
    """The part of a study that says how files become records. A student carries it along.

    `kind` (table, events, images or arrays) and `outcome` are open until the study is drafted. `missing`
    holds the codes for a missing value in the label and in the columns that formulas read. A
    `censored` outcome has a duration, so patients who are lost to follow-up keep their label.
    Where death is `competing`, it has a label of its own in records that are made from events.
    Events are `qualified` by their results and units, unless the study's encoding is not.
    `arrays` names the columns of lists that make up each record's array.
    """

    label: str | None = None
    patient: str | None = None
    ignore: tuple[str, ...] = ()
    missing: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    censored: bool = False
    competing: bool = False
    qualified: bool = False
    kind: str | None = None
    outcome: Outcome | None = None
    series: EventSettings = Field(default_factory=EventSettings)
    cohort: CohortRules = Field(default_factory=CohortRules)
    images: ImageSettings = Field(default_factory=ImageSettings)
    arrays: tuple[str, ...] = ()
