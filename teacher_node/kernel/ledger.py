"""The hospital's ledger: what it has approved, what each patient has spent, and what it sent."""

import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from protocols.disk.database import Database, Key, Row, Table
from protocols.disk.storage import StorageError
from protocols.errors import InputError
from protocols.study.request import Refusal, RefusedError
from teacher_node.kernel.budget import Budget, Charge, Patients, admit, most_spent

log = logging.getLogger(__name__)

NONCE_BYTES = 16

# A value that is set never changes and no row is removed, so any two copies can be merged.
STUDIES = Table(
    "studies",
    key=("id",),
    columns={
        "id": "TEXT",
        "fingerprint": "BLOB NOT NULL",
        "data": "BLOB NOT NULL",
        "label": "TEXT NOT NULL",
        "epsilon": "REAL NOT NULL CHECK (epsilon >= 0)",
        "delta": "REAL NOT NULL CHECK (delta >= 0)",
        "patients": "BLOB",
        "approved": "TEXT NOT NULL",
        "refunded": "TEXT",
    },
    # Format 1's studies have no divergence, so their ε and δ count in full.
    optional={
        "renyi_order": "REAL CHECK (renyi_order > 1)",
        "divergence": "REAL CHECK (divergence >= 0)",
        "nonce": "BLOB",
        "withdrawn": "INTEGER",
    },
)
RELEASES = Table(
    "releases",
    key=("study", "place"),
    columns={
        "study": "TEXT NOT NULL",
        "place": "INTEGER NOT NULL",
        "request": "BLOB NOT NULL",
        "asked": "TEXT NOT NULL",
        "reply": "BLOB",
        "teachers": "BLOB",
    },
)


@dataclass(frozen=True, kw_only=True)
class Approval(Charge):
    """A study pinned by its `fingerprint`, on the one dataset whose hash is `data`.

    The ledger draws the `nonce`, which every request for a sum must quote. So if the approval is
    forgotten and made again, its requests differ, and so do its masks. Release 0.2 drew none.
    """

    id: str
    fingerprint: bytes
    data: bytes
    label: str
    approved: str = ""
    refunded: str | None = None
    nonce: bytes | None = None
    withdrawn: bool = False


@dataclass(frozen=True)
class Sent:
    """A release that was begun. `size` is the reply's, once there is one."""

    place: int
    request: bytes
    asked: str
    size: int | None


class Ledger:
    """Every change is on disk before its method returns. A simulation's is kept in memory.

    Args:
        mirrors: Other copies, which get each change first. Whichever file is put back from a
            backup is brought up to date from the others.
        scratch: Work on temporary copies, and leave the files as they are.
    """

    def __init__(
        self, path: Path | None = None, *, mirrors: Sequence[Path] = (), scratch: bool = False
    ) -> None:
        def opened(file: Path | None, remedy: str) -> Database:
            return Database(file, STUDIES, RELEASES, remedy=remedy, scratch=scratch)

        self._mirrors = [opened(each, without_mirror(path, each)) for each in mirrors]
        latest = f"its mirror, {mirrors[-1]}," if mirrors else "the latest backup of it"
        self._db = opened(path, f"Copy {latest} in its place.")
        if mirrors:
            with self._transaction():
                pass

    def close(self) -> None:
        for each in (self._db, *self._mirrors):
            each.close()

    def approvals(self) -> list[Approval]:
        return [
            Approval(
                id=row["id"],
                fingerprint=row["fingerprint"],
                data=row["data"],
                label=row["label"],
                cost=Budget(float(row["epsilon"]), float(row["delta"])),
                patients=None if row["patients"] is None else np.frombuffer(row["patients"], "<u8"),
                order=row["renyi_order"],
                divergence=row["divergence"],
                approved=row["approved"],
                refunded=row["refunded"],
                nonce=row["nonce"],
                withdrawn=bool(row["withdrawn"]),
            )
            for row in self._db.rows(STUDIES)
        ]

    def charges(self) -> list[Approval]:
        """The studies that count against the lifetime budget."""
        return [each for each in self.approvals() if not each.refunded]

    def spent(self, patients: Patients = None, *, delta: float = 0) -> Budget:
        """The most that any of these patients has spent, where `delta` is their lifetime δ."""
        return most_spent(self.charges(), patients, delta)

    def check_new(self, study: str) -> None:
        if self._db.get(STUDIES, study):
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
        patients = approval.patients
        with self._transaction():
            self.check_new(approval.id)
            charge = admit(self.charges(), approval, divergence_at, lifetime)
            row = {
                "id": approval.id,
                "fingerprint": approval.fingerprint,
                "data": approval.data,
                "label": approval.label,
                "epsilon": approval.cost.epsilon,
                "delta": approval.cost.delta,
                "patients": None if patients is None else patients.astype("<u8").tobytes(),
                "approved": _now(),
                "renyi_order": charge.order,
                "divergence": charge.divergence,
                "nonce": secrets.token_bytes(NONCE_BYTES),
            }
            self._put(STUDIES, row)

    def refund(self, study: str) -> None:
        """Withdraw a study that has begun no release. It can never be approved again."""
        with self._transaction():
            if self.releases(study):
                raise InputError(f"Study {study} has begun its releases, so its cost stands.")
            if (row := self._open(study)) is None:
                raise InputError(f"The ledger has no open study {study}.")
            self._put(STUDIES, row | {"refunded": _now()})

    def withdraw(self, study: str) -> None:
        """Answer no more of a study, and never refund it."""
        with self._transaction():
            if row := self._open(study):
                self._put(STUDIES, row | {"withdrawn": 1})

    def begin(self, study: str, fingerprint: bytes, place: int, request: bytes) -> bytes | None:
        """Bind a release to this request's hash for good. Returns its reply, if one is stored."""
        with self._transaction():
            if not (approved := self._open(study)) or approved["fingerprint"] != fingerprint:
                raise RefusedError(Refusal.UNKNOWN_STUDY)
            if (row := self._db.get(RELEASES, study, place)) is None:
                row = {"study": study, "place": place, "request": request, "asked": _now()}
                self._put(RELEASES, row)
            if row["request"] != request:
                raise RefusedError(Refusal.SPENT)
            return row.get("reply")

    def finish(self, study: str, place: int, reply: bytes, teachers: bytes | None = None) -> bytes:
        """Store a reply, with any teachers trained for it. Returns the first that was stored."""
        with self._transaction():
            row = self._db.get(RELEASES, study, place)
            assert row is not None
            if row["reply"] is None:
                self._put(RELEASES, row := row | {"reply": reply, "teachers": teachers})
            return bytes(row["reply"])

    def teachers(self, study: str, place: int) -> bytes | None:
        return (self._db.get(RELEASES, study, place) or {}).get("teachers")

    def request(self, study: str, place: int) -> bytes:
        """Return the hash of the request that a release is bound to. It is empty until there is one."""
        return bytes((self._db.get(RELEASES, study, place) or {}).get("request", b""))

    def releases(self, study: str) -> list[Sent]:
        found = []
        for row in self._db.rows(RELEASES, study):
            size = None if row["reply"] is None else len(row["reply"])
            found.append(Sent(row["place"], row["request"], row["asked"], size))
        return sorted(found, key=lambda sent: sent.place)

    def _open(self, study: str) -> Row | None:
        row = self._db.get(STUDIES, study)
        return row if row and not (row["refunded"] or row["withdrawn"]) else None

    def _put(self, table: Table, row: Row) -> None:
        for each in (self._db, *self._mirrors):
            each.put(table, row)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Lock every copy, and bring all up to date. The mirrors commit first."""
        with ExitStack() as stack:
            for each in (self._db, *self._mirrors):
                stack.enter_context(each.transaction())
            if self._mirrors and self._db in self._merge(STUDIES) | self._merge(RELEASES):
                log.warning(
                    "The ledger had been rolled back, as when a backup is restored. It is brought "
                    "up to date from its mirror, so nothing that was spent is forgotten."
                )
            yield

    def _merge(self, table: Table) -> set[Database]:
        """Give each copy whatever another has. Returns those that lacked anything."""
        held = {each: each.checksums(table) for each in (self._db, *self._mirrors)}
        behind = set()
        for key in dict.fromkeys(key for checksums in held.values() for key in checksums):
            if len({checksums.get(key) for checksums in held.values()}) > 1:
                rows = {each: each.get(table, *key) or {} for each in held}
                merged = self._merged(key, list(rows.values()))
                for each in (each for each in held if rows[each] != merged):
                    each.put(table, merged)
                    behind.add(each)
        return behind

    def _merged(self, key: Key, rows: list[Row]) -> Row:
        merged: Row = {}
        for name, value in (item for row in rows for item in row.items()):
            if merged.get(name) is None:
                merged[name] = value
            elif value not in (None, merged[name]):
                raise StorageError(
                    f"{self._db.path} and its mirror disagree about study {key[0]}. One is damaged, "
                    "or two copies of the hospital's folder have both taken part. Put the sound "
                    f"file in the other's place. The mirror is {self._mirrors[-1].path}."
                )
        return merged


def without_mirror(ledger: Path | None, mirror: Path) -> str:
    """Return what to do when a ledger's mirror is lost."""
    return (
        f"If {ledger} is certainly the latest, and not from a backup, copy it to {mirror}. If that "
        "is in doubt, run `fedpate site recover` once no file is there."
    )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
