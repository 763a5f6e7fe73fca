"""Faults of the disk, named with their remedies, and one process at a time on a folder."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from protocols.errors import InputError

AGAIN = "then run the same command again."
FULL = "The disk that holds {} is full. Free some space, " + AGAIN
FAILED = "The disk that holds {} is full or failing. Free some space or repair it, " + AGAIN
READ_ONLY = "{} cannot be written: it is read-only, or another user's. Make it writable, " + AGAIN

SYSTEM_FAULTS = {
    errno.ENOSPC: FULL,
    errno.EDQUOT: FULL,
    errno.EFBIG: FULL,
    errno.EIO: FAILED,
    errno.EROFS: READ_ONLY,
    errno.EACCES: READ_ONLY,
}
DATABASE_FAULTS = {
    sqlite3.SQLITE_FULL: FULL,
    sqlite3.SQLITE_IOERR: FAILED,
    sqlite3.SQLITE_READONLY: READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: "{} cannot be opened. Check its permissions and the free space, "
    + AGAIN,
    sqlite3.SQLITE_BUSY: "{} is locked by another process. Stop that, " + AGAIN,
}
#: Their locks can be lost and their writes cached, so two processes could answer one release.
NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "afpfs", "webdav", "davfs", "ceph"),
    *("glusterfs", "lustre", "gpfs", "beegfs", "sshfs", "s3fs", "gcsfuse", "rclone", "blobfuse2"),
}


class StorageError(InputError):
    """A file cannot be kept. The message holds a path, and nothing from a record."""


@contextmanager
def storage_errors(path: Path | None) -> Iterator[None]:
    """Raise `StorageError` for a fault of the disk while `path` is written."""
    try:
        yield
    except OSError as error:
        if error.errno not in SYSTEM_FAULTS:
            raise
        raise StorageError(SYSTEM_FAULTS[error.errno].format(path)) from error
    except sqlite3.DatabaseError as error:
        if (code := getattr(error, "sqlite_errorcode", 0) & 0xFF) not in DATABASE_FAULTS:
            raise
        raise StorageError(DATABASE_FAULTS[code].format(path)) from error


def check_local_disk(path: Path) -> None:
    """Refuse a path on a network file system."""
    import psutil

    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    real = path.resolve()
    kind = next((kinds[each] for each in (real, *real.parents) if each in kinds), "")
    if kind.removeprefix("fuse.") in NETWORK_FILE_SYSTEMS:
        raise StorageError(
            f"{path} is on a network file system ({kind}), where a ledger's locks and writes "
            "cannot be relied on. Keep it on a local disk."
        )


@contextmanager
def sole_process(folder: Path, *, otherwise: str) -> Iterator[None]:
    """The operating system frees the lock however its holder dies."""
    from filelock import FileLock, Timeout

    try:
        with storage_errors(folder):
            held = FileLock(folder / "lock", mode=0o600).acquire(timeout=0)
    except Timeout:
        raise InputError(otherwise) from None
    with held:
        yield
