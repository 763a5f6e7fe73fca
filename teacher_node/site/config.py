"""site.toml: what a hospital decides for itself."""

from pathlib import Path
from typing import Annotated, Self

import tomlkit
from pydantic import Field, PositiveInt

from protocols.errors import InputError
from protocols.records.settings import LocalColumn, Sources
from protocols.sections import ColumnName, Flag, Folder, Section, Several
from protocols.study.settings import validated
from protocols.toml import read_toml

CONFIG = "site.toml"
USUAL_FOLDER, FOLDER_VARIABLE = "site", "FEDPATE_SITE"
EXAMPLES = """
# How this hospital's files differ from a study's. An approval keeps its own copy of these.
#
# [files]
# encoding = "cp1252"
# delimiter = ";"
# join = ["../exports/patients.csv"]
#
# [columns.glucose]
# source = "GLUC_MMOL"
# multiply = 18.0
#
# [columns.sex]
# codes = { 1 = "male", 2 = "female" }
# missing = ["9"]
"""


class SiteConfig(Section):
    name: str
    """The name on this hospital's card. After changing it, run `fedpate site card`."""
    patients: PositiveInt
    """The approximate size on the card. It is public, so round it."""
    rows: PositiveInt | None = None
    """About how many rows the file has, if far more than `patients`. It times the replies."""
    epsilon: Annotated[float, Flag("E")] = Field(gt=0)
    """Each patient's lifetime budget, across all studies."""
    delta: Annotated[float, Flag("D")] = Field(default=1e-4, ge=0, le=0.01)
    """The δ of that budget."""
    colluding_sites: int = Field(default=1, ge=0)
    """Refuse a study that allows for fewer hospitals siding with the coordinator."""
    one_row_a_patient: bool = False
    """This hospital's statement that a study with no patient column gets one row a patient."""
    patient: ColumnName = None
    """The column of this hospital's files that names the patient. Default: as in earlier studies."""
    confirm: Several[str] = ()
    """Columns that look like a leak or a patient id, but are neither."""
    mirror: Folder = None
    """The folder for the ledger's second copy. Never restore that copy from a backup."""
    files: Sources = Field(default_factory=Sources)
    columns: dict[str, LocalColumn] = Field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / CONFIG).exists():
            raise InputError(
                f"{folder} is not a hospital's folder: it has no {CONFIG}. Name one with --folder, "
                "or make one with `fedpate site init`."
            )
        return validated(cls, read_toml(folder / CONFIG), str(folder / CONFIG))

    @property
    def has_mappings(self) -> bool:
        """Whether records could be misread without these settings."""
        files = self.files
        return bool(self.columns or files.local or files.tables or files.decimal)

    def first_text(self) -> str:
        """The file as `site init` writes it."""
        document = tomlkit.document()
        for name, value in self.model_dump(mode="json", exclude={"files", "columns"}).items():
            document.add(tomlkit.comment(SiteConfig.model_fields[name].description or ""))
            if value is None:
                document.add(tomlkit.comment(f'{name} = "..."'))
            else:
                document.add(name, value)
        return document.as_string() + EXAMPLES
