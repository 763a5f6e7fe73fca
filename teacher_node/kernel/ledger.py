"""The hospital's ledger: what it has approved, what each patient has spent, and what it sent."""

import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from protocols.disk.storage import storage_errors
from protocols.errors import InputError
from protocols.formats import SchemaChange, migrate_database
from protocols.study.request import Refusal, RefusedError
from teacher_node.kernel.budget import Budget, Charge, Patients, admit, most_spent

log = logging.getLogger(__name__)

SCHEMA = """
CREATE TABLE studies (
    id TEXT PRIMARY KEY, fingerprint BLOB NOT NULL, data BLOB NOT NULL, label TEXT NOT NULL,
    epsilon REAL NOT NULL CHECK (epsilon >= 0), delta REAL NOT NULL CHECK (delta >= 0),
    patients BLOB, approved TEXT NOT NULL, refunded TEXT,
    renyi_order REAL CHECK (renyi_order > 1), divergence REAL CHECK (divergence >= 0)
);
CREATE TABLE releases (
    study TEXT NOT NULL REFERENCES studies, place INTEGER NOT NULL, request BLOB NOT NULL,
    asked TEXT NOT NULL, reply BLOB, teachers BLOB, PRIMARY KEY (study, place)
)
"""
#: Format 1's studies get no divergence, so their ε and δ go on counting in full.
FROM_FORMAT_1 = """
ALTER TABLE studies ADD renyi_order REAL CHECK (renyi_order > 1);
ALTER TABLE studies ADD divergence REAL CHECK (divergence >= 0)
"""
#: Gives one copy of the ledger whatever the other has. Nothing is ever unset, so both only grow.
CATCH_UP = """
INSERT INTO {target}.studies SELECT * FROM {source}.studies
    WHERE (id, typeof(refunded)) NOT IN (SELECT id, typeof(refunded) FROM {target}.studies)
    ORDER BY rowid
    ON CONFLICT (id) DO UPDATE SET refunded = excluded.refunded WHERE refunded IS NULL;
INSERT INTO {target}.releases SELECT * FROM {source}.releases
    WHERE (study, place, typeof(reply)) NOT IN
        (SELECT study, place, typeof(reply) FROM {target}.releases)
    ON CONFLICT (study, place) DO UPDATE SET reply = excluded.reply, teachers = excluded.teachers
    WHERE reply IS NULL AND request = excluded.request
"""


def _script(statements: str) -> SchemaChange:
    """Unlike `executescript`, this stays within the open transaction."""

    def run(database: sqlite3.Connection) -> None:
        for statement in statements.split(";"):
            database.execute(statement)

    return run


MIGRATIONS = {1: _script(FROM_FORMAT_1)}


@dataclass(frozen=True, kw_only=True)
class Approval(Charge):
    """A study pinned by its `fingerprint`, on the one dataset whose hash is `data`."""

    id: str
    fingerprint: bytes
    data: bytes
    label: str
    approved: str = ""
    refunded: str | None = None


@dataclass(frozen=True)
class Sent:
    """A release that was begun. `size` is the reply's, once there is one."""

    place: int
    request: bytes
    asked: str
    size: int | None


class Ledger:
    """Every change is on disk before its method returns. A simulation's is kept in memory.

    With a `mirror`, each change is written there too, in the same transaction. Either file that is
    put back from a backup is then brought up to date from the other.
    """

    def __init__(self, path: Path | None = None, *, mirror: Path | None = None) -> None:
        self._path, self._mirror = path, mirror
        self._db = _open(path)
        if mirror:
            _open(mirror).close()
            self._db.execute("ATTACH ? AS mirror", [str(mirror)])
            self._db.execute("PRAGMA mirror.synchronous = EXTRA")
            with self._transaction():
                pass

    def close(self) -> None:
        self._db.close()

    def approvals(self) -> list[Approval]:
        with storage_errors(self._path):
            rows = self._db.execute("SELECT * FROM studies ORDER BY rowid").fetchall()
        return [
            Approval(
                id=row["id"],
                fingerprint=row["fingerprint"],
                data=row["data"],
                label=row["label"],
                cost=Budget(row["epsilon"], row["delta"]),
                patients=None if row["patients"] is None else np.frombuffer(row["patients"], "<u8"),
                order=row["renyi_order"],
                divergence=row["divergence"],
                approved=row["approved"],
                refunded=row["refunded"],
            )
            for row in rows
        ]

    def charges(self) -> list[Approval]:
        """The studies that count against the lifetime budget."""
        return [each for each in self.approvals() if not each.refunded]

    def spent(self, patients: Patients = None, *, delta: float = 0) -> Budget:
        """The most that any of these patients has spent, where `delta` is their lifetime δ."""
        return most_spent(self.charges(), patients, delta)

    def check_new(self, study: str) -> None:
        if self._db.execute("SELECT 1 FROM studies WHERE id = ?", [study]).fetchone():
            raise InputError(f"Study {study} was approved before. It is approved once.")

    def approve(
        self,
        approval: Approval,
        lifetime: Budget,
        divergence_at: Callable[[float], float] | None = None,
    ) -> None:
        """Charge a study's whole cost, unless that takes any of its patients past `lifetime`.

        `divergence_at` gives the study's Rényi divergence at an order.
        """
        cost, patients = approval.cost, approval.patients
        with self._transaction():
            self.check_new(approval.id)
            charge = admit(self.charges(), approval, divergence_at, lifetime)
            blob = None if patients is None else patients.astype("<u8").tobytes()
            pins = approval.id, approval.fingerprint, approval.data, approval.label
            self._db.execute(
                "INSERT INTO studies VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, ?)",
                [*pins, cost.epsilon, cost.delta, blob, _now(), charge.order, charge.divergence],
            )

    def refund(self, study: str) -> None:
        """Withdraw a study that has begun no release. It can never be approved again."""
        with self._transaction():
            if self.releases(study):
                raise InputError(f"Study {study} has begun its releases, so its cost stands.")
            update = "UPDATE studies SET refunded = ? WHERE id = ? AND refunded IS NULL"
            if not self._db.execute(update, [_now(), study]).rowcount:
                raise InputError(f"The ledger has no open study {study}.")

    def begin(self, study: str, fingerprint: bytes, place: int, request: bytes) -> bytes | None:
        """Bind a release to this request's hash for good. Returns its reply, if one is stored."""
        with self._transaction():
            approved = "SELECT 1 FROM studies WHERE id = ? AND fingerprint = ? AND refunded IS NULL"
            if not self._db.execute(approved, [study, fingerprint]).fetchone():
                raise RefusedError(Refusal.UNKNOWN_STUDY)
            self._db.execute(
                "INSERT OR IGNORE INTO releases VALUES (?, ?, ?, ?, NULL, NULL)",
                [study, place, request, _now()],
            )
            if self._field("request", study, place) != request:
                raise RefusedError(Refusal.SPENT)
            return self._field("reply", study, place)

    def finish(self, study: str, place: int, reply: bytes, teachers: bytes | None = None) -> bytes:
        """Store a reply, with any teachers trained for it. Returns the first that was stored."""
        with self._transaction():
            self._db.execute(
                "UPDATE releases SET reply = ?, teachers = ? "
                "WHERE study = ? AND place = ? AND reply IS NULL",
                [reply, teachers, study, place],
            )
            stored = self._field("reply", study, place)
        assert stored is not None
        return stored

    def teachers(self, study: str, place: int) -> bytes | None:
        return self._field("teachers", study, place)

    def releases(self, study: str) -> list[Sent]:
        query = (
            "SELECT place, request, asked, length(reply) FROM releases WHERE study = ? ORDER BY 1"
        )
        return [Sent(*row) for row in self._db.execute(query, [study])]

    def _field(self, name: str, study: str, place: int) -> bytes | None:
        query = f"SELECT {name} FROM releases WHERE study = ? AND place = ?"
        value: bytes | None = (self._db.execute(query, [study, place]).fetchone() or [None])[0]
        return value

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with storage_errors(self._path), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if self._catch_up(source="mirror", target="main"):
                log.warning(
                    "The ledger had been rolled back, as when a backup is restored. It is brought "
                    "up to date from its mirror, so nothing that was spent is forgotten."
                )
            yield
            self._catch_up(source="main", target="mirror")

    def _catch_up(self, *, source: str, target: str) -> bool:
        """Returns whether `target` lacked anything."""
        before = self._db.total_changes
        if self._mirror:
            _script(CATCH_UP.format(source=source, target=target))(self._db)
        return self._db.total_changes > before


def copy_ledger(path: Path, copy: Path) -> None:
    """Copy a ledger consistently, even one that is in use or on a read-only disk."""
    with (
        storage_errors(path),
        closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", 60, uri=True)) as source,
        closing(sqlite3.connect(copy)) as target,
    ):
        source.backup(target)


def _open(path: Path | None) -> sqlite3.Connection:
    with storage_errors(path):
        if path:
            path.touch(0o600)
        database = sqlite3.connect(path or ":memory:", timeout=60, isolation_level=None)
        database.row_factory = sqlite3.Row
        database.execute("PRAGMA synchronous = EXTRA")
        migrate_database(database, path, create=_script(SCHEMA), migrations=MIGRATIONS)
    return database


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
