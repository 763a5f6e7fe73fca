"""SQLite files whose rows carry checksums, so that damage is an error and never another value."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from protocols.disk.storage import StorageError, storage_errors
from protocols.formats import FORMAT, format_of

Row = dict[str, Any]
Key = tuple[Any, ...]

BUSY_SECONDS = 60
#: Where an SQLite file's header holds its `user_version`, which is its format.
FORMAT_BYTES = slice(60, 64)


@dataclass(frozen=True)
class Table:
    """`columns` holds each column's SQL type. An earlier release's file may lack `optional` ones."""

    name: str
    key: tuple[str, ...]
    columns: Mapping[str, str]
    optional: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.columns, *self.optional]


class Database:
    """A file of `tables`, checked in full when it is opened, and each row again when it is read.

    Rows that an earlier release wrote get their checksums when it is first opened.

    Args:
        path: None keeps the database in memory.
        remedy: What to do about damage to this file, as a sentence.
        scratch: Work on a temporary copy, and leave the file as it is.
    """

    def __init__(
        self, path: Path | None, *tables: Table, remedy: str, scratch: bool = False
    ) -> None:
        self.path, self._remedy = path, remedy
        with self._errors():
            self._db = _connect(path, scratch=scratch)
            self._db.execute("PRAGMA synchronous = EXTRA")
        with self.transaction():
            if path and self._db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
                raise self.damaged()
            (stored,) = self._db.execute("PRAGMA user_version").fetchone()
            if stored != FORMAT:
                format_of({"format": stored or FORMAT}, path)
                self._db.execute(f"PRAGMA user_version = {FORMAT}")
            new = not self._db.execute("SELECT 1 FROM sqlite_master").fetchone()
            for table in tables:
                if new:
                    self._create(table)
                else:
                    self._upgrade(table)
                for _ in self.rows(table):
                    pass

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Hold the file's lock. The block's changes are on disk when it ends, or none of them is."""
        with self._errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def rows(self, table: Table, *key: object) -> Iterator[Row]:
        """Yield the rows whose key begins with `key`, oldest first."""
        matches = "".join(f" AND {name} = ?" for name in table.key[: len(key)])
        query = f"SELECT checksum, {', '.join(table.names)} FROM {table.name} WHERE true{matches}"
        with self._errors():
            for stored, *values in self._db.execute(f"{query} ORDER BY rowid", key):
                if stored != self._checksum(*values):
                    raise self.damaged()
                yield dict(zip(table.names, values, strict=True))

    def get(self, table: Table, *key: object) -> Row | None:
        found = list(self.rows(table, *key))
        return found[0] if found else None

    def put(self, table: Table, row: Row) -> None:
        """Add a row, or replace the one with its key. Columns that it leaves out are NULL."""
        values, names = [row.get(name) for name in table.names], ["checksum", *table.names]
        with self._errors():
            self._db.execute(
                f"INSERT INTO {table.name} ({', '.join(names)}) VALUES (?{', ?' * len(values)}) "
                f"ON CONFLICT ({', '.join(table.key)}) DO UPDATE SET "
                + ", ".join(f"{name} = excluded.{name}" for name in names),
                [self._checksum(*values), *values],
            )

    def checksums(self, table: Table) -> dict[Key, bytes]:
        """Return each row's checksum by its key, oldest first. Only an index is read."""
        query = f"SELECT rowid, checksum, {', '.join(table.key)} FROM {table.name}"
        with self._errors():
            found = sorted(self._db.execute(f"{query} INDEXED BY {table.name}_checksums"))
        return {tuple(key): checksum for _, checksum, *key in found}

    def _create(self, table: Table) -> None:
        columns = {**table.columns, **table.optional, "checksum": "BLOB"}
        declared = ", ".join(f"{name} {kind}" for name, kind in columns.items())
        key = ", ".join(table.key)
        self._db.execute(f"CREATE TABLE {table.name} ({declared}, PRIMARY KEY ({key}))")
        self._index(table)

    def _upgrade(self, table: Table) -> None:
        """Give an earlier release's table the optional columns and the checksums that it lacks."""
        held = {name for _, name, *_ in self._db.execute(f"PRAGMA table_info({table.name})")}
        for name, kind in {**table.optional, "checksum": "BLOB"}.items():
            if name not in held:
                self._db.execute(f"ALTER TABLE {table.name} ADD {name} {kind}")
        if "checksum" in held:
            return
        self._db.create_function("checksum", -1, self._checksum)
        self._db.execute(f"UPDATE {table.name} SET checksum = checksum({', '.join(table.names)})")
        self._index(table)

    def _index(self, table: Table) -> None:
        covered = ", ".join([*table.key, "checksum"])
        self._db.execute(f"CREATE INDEX {table.name}_checksums ON {table.name} ({covered})")

    def _checksum(self, *values: Any) -> bytes:
        """Hash the values that are not NULL, so that a column added later changes no checksum."""
        if self.path is None:
            return b""
        total = hashlib.sha256()
        for at, value in enumerate(values):
            if value is not None:
                kind, data = _encoded(value)
                total.update(f"{at} {kind} {len(data)} ".encode())
                total.update(data)
        return total.digest()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Our statements are sound, so an error that is not the disk's comes from the content."""
        try:
            with storage_errors(self.path):
                yield
        except sqlite3.ProgrammingError:
            raise
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise self.damaged() from error

    def damaged(self) -> StorageError:
        return StorageError(f"{self.path} is damaged. {self._remedy}")


def stored_format(path: Path) -> int:
    """Return a database's format without opening it, which would bring it up to date."""
    with path.open("rb") as file:
        return int.from_bytes(file.read(FORMAT_BYTES.stop)[FORMAT_BYTES])


def _encoded(value: bytes | str | float) -> tuple[str, bytes]:
    """Return a value's kind and its bytes. SQLite may give back a whole float as an integer."""
    if isinstance(value, bytes):
        return "blob", value
    if isinstance(value, str):
        return "text", value.encode()
    return "number", (value + 0.0).hex().encode()


def _connect(path: Path | None, *, scratch: bool) -> sqlite3.Connection:
    if path is None:
        return sqlite3.connect(":memory:", isolation_level=None)
    if not scratch:
        path.touch(0o600)
        return sqlite3.connect(path, BUSY_SECONDS, isolation_level=None)
    copy = sqlite3.connect("", isolation_level=None)  # SQLite's name for a temporary file
    uri = f"{path.resolve().as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, BUSY_SECONDS, uri=True)) as source:
        source.backup(copy)
    return copy
