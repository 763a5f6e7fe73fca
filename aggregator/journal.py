"""The aggregator's memory, from which an interrupted study resumes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from protocols.disk.atomic import replacing
from protocols.disk.database import Database, Table
from protocols.disk.storage import StorageError
from protocols.errors import InputError
from protocols.study.request import Content
from protocols.study.study import Study

ENTRIES = Table("entries", ("name",), {"name": "TEXT", "arrays": "BLOB"})
REMEDY = (
    "Put back the latest backup of it. Without one, remove it: the same command then starts again, "
    "and hospitals repeat their replies for as long as they are sent the same requests."
)


class Journal:
    """Named entries, each made once and on disk before it is used. A simulation's is in memory."""

    def __init__(self, study: Study, path: Path | None = None) -> None:
        if path and not path.exists():
            with replacing(path) as draft:  # so that an empty file is never a new journal
                Database(draft, ENTRIES, remedy=REMEDY).close()
        if path and not path.stat().st_size:
            raise StorageError(f"{path} is damaged. {REMEDY}")
        self._db = Database(path, ENTRIES, remedy=REMEDY)
        first = self.once("study", lambda: {"hash": np.frombuffer(study.fingerprint, np.uint8)})
        if first["hash"].tobytes() != study.fingerprint:
            raise InputError(
                f"{path} belongs to another study, or this one was edited after it began. Restore "
                "the study file, or draft a new study with `fedpate study init --from`."
            )

    def close(self) -> None:
        self._db.close()

    def has(self, name: str) -> bool:
        return self._db.get(ENTRIES, name) is not None

    def once(self, name: str, make: Callable[[], Content]) -> Content:
        """The stored entry, or else what `make` returns, once that is stored."""
        if (entry := self._db.get(ENTRIES, name)) is None:
            arrays = save({key: np.array(values, order="C") for key, values in make().items()})
            self._db.put(ENTRIES, entry := {"name": name, "arrays": arrays})
        try:
            return load(entry["arrays"])
        except SafetensorError:  # It was damaged before it had a checksum.
            raise self._db.damaged() from None
