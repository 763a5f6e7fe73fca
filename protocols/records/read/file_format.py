"""How one machine's files were saved."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from protocols.records.read.clock import TimeUnit
from protocols.records.read.headers import matching
from protocols.sections import Flag, Section, Several


class TableFormat(Section):
    """What is particular to one file, or to the files of one folder."""

    columns: dict[str, str] = Field(default_factory=dict)
    """For a name that the study or the other tables use, this table's own name for that column."""
    on: Several[str] = ()
    """The columns that tie its rows to records. By default, the id columns that both have."""
    event_time: str | None = None
    event_variable: str | None = None
    event_value: str | None = None
    time_unit: TimeUnit | None = None


class FileFormat(Section):
    """How tables were saved."""

    encoding: Annotated[str, Flag("NAME")] = "utf-8"
    """The text encoding of CSV files, and of SAS, Stata and SPSS files that misstate theirs."""
    delimiter: Annotated[str | None, Flag("MARK")] = None
    """What separates cells. By default a comma, a semicolon, a tab or |."""
    decimal: Annotated[Literal[".", ","] | None, Flag("MARK")] = None
    """The decimal mark: a point or a comma. By default, a comma in files split by semicolons."""
    second_header: bool = False
    """Skip a row of labels or units under the header, in each file that has one."""
    value_labels: bool = True
    """Read the coded categories of SAS, Stata and SPSS files as their labels."""
    tables: dict[str, TableFormat] = Field(default_factory=dict)
    """Column names and keys of single tables, by the name or glob of a file or its folder."""

    def of(self, path: Path) -> TableFormat:
        """What `tables` says of a file, by its own name or else by its folder's."""
        for name in (table_name(path), path.name, path.parent.name):
            for pattern, own in self.tables.items():
                if matching([name], [pattern]):
                    return own
        return _USUAL


def table_name(path: Path) -> str:
    """A file's name without its suffixes: "lab" for lab.csv.gz."""
    name = path.name.removesuffix(".gz").removesuffix(".bz2").removesuffix(".zst")
    return name.rpartition(".")[0] or name


_USUAL = TableFormat()
