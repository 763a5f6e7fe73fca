"""Writing so that a full disk, Ctrl-C or a power cut leaves the whole result or nothing."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from protocols.disk.storage import storage_errors
from protocols.errors import InputError


def check_free(folder: Path) -> None:
    """Refuse a folder that holds anything, before the work that would fill it."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        held = "holds a run" if (folder / "privacy.json").exists() else "exists and is not empty"
        raise InputError(f"{folder} already {held}. Choose another --out; nothing was changed.")
    if folder.resolve() == Path.cwd():
        raise InputError("--out must name a new folder, not the current one.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path, for a file or a folder, that becomes `path` if the block succeeds."""
    path = path.resolve()
    made = [folder for folder in path.parents if not folder.exists()]
    with storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            yield draft
            for each in (*draft.rglob("*"), draft):
                _sync(each)
            if draft.is_dir() and path.is_dir():  # Windows replaces no folder, even an empty one.
                path.rmdir()
            draft.replace(path)
        for each in (path, *made):  # A name lasts only once its folder is on disk.
            _sync(each.parent)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    check_free(folder)
    with replacing(folder) as draft:
        draft.mkdir()
        yield draft


def write_private(path: Path, content: bytes) -> None:
    """Replace `path` with a file that only its owner may read."""
    with storage_errors(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(content)


def _sync(path: Path) -> None:
    """Windows flushes only a file that is open for writing, and cannot open a folder."""
    windows = sys.platform == "win32"
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
