"""The files that a study is approved on, and how they are read."""

import hashlib
from pathlib import Path

import numpy as np

from protocols.errors import InputError
from protocols.frozen import Frozen
from protocols.observer import Observer
from protocols.records.cells import identifiers
from protocols.records.loading import Table, View, view_tables
from protocols.records.read.files import stored_files
from protocols.records.records import Records
from protocols.records.settings import LocalColumn, Sources
from protocols.study.study import Study


class Dataset(Frozen):
    """`left_out` numbers the rows of patients whose lifetime budget does not cover the study."""

    records: Path
    sources: Sources
    columns: dict[str, LocalColumn]
    left_out: tuple[int, ...] = ()

    def view(self, study: Study, observer: Observer) -> tuple[View, int]:
        """Return the study's view of the rows that name their patient, and how many do not."""
        table, column = Table(self.records, "hospital"), study.data.patient
        (view,) = view_tables(
            [table], study.reading, self.sources, observer=observer, columns=self.columns
        )
        if not (column and view.whole.has(column)):
            return view, 0
        named = np.flatnonzero(identifiers(view.whole.column(column)) != "")
        unnamed = len(view.whole) - len(named)
        return view.take(named) if unnamed else view, unnamed

    def load(self, study: Study, observer: Observer) -> Records:
        """Return the study's cohort."""
        return self.cohort(self.view(study, observer)[0])

    def cohort(self, view: View) -> Records:
        if self.left_out:
            view = view.take(np.delete(np.arange(len(view.whole)), self.left_out))
        return view.cohort

    def missing(self) -> list[Path]:
        """The files and folders that are no longer where they were."""
        return [
            path
            for path in (*self._tables, self.sources.image_folder)
            if path and not path.exists()
        ]

    def files_hash(self) -> bytes:
        """Of the tables' bytes and the way they are read. Where they lie makes no difference."""
        reading = self.model_dump_json(
            exclude={"records": True, "sources": set(Sources.PATHS)}, exclude_defaults=True
        )
        total = hashlib.sha256(reading.encode())
        for path in (file for each in self._tables for file in stored_files(each)):
            try:
                with path.open("rb") as file:
                    total.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        return total.digest()

    def pin(self, records: Records) -> bytes:
        """What the ledger keeps. It begins with `files_hash`, which can be checked unparsed."""
        return self.files_hash() + records.attachments_digest()

    @property
    def _tables(self) -> tuple[Path, ...]:
        return self.records, *self.sources.events, *self.sources.join, *self.sources.code_lists
