"""Files survive a power cut, and a fault of the disk is named with its remedy."""

import os
import sqlite3
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from protocols.disk import atomic
from protocols.disk.atomic import new_folder, replacing, write_private
from protocols.disk.storage import check_local_disk, storage_errors
from protocols.errors import InputError


def test_content_is_synced_before_the_rename_and_its_folders_after(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "new/key"
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    with new_folder(path) as draft:
        (draft / "file").write_bytes(b"content")
    expected = [(path / "file", False), (path, False), (path.parent, True), (tmp_path, True)]
    assert synced == [(each.stat().st_ino, renamed) for each, renamed in expected]


def test_a_folder_is_saved_within_the_rules_of_windows(tmp_path, monkeypatch):
    """It opens no folder, flushes no read-only handle, and renames nothing onto a folder."""
    opened, replace, flushed = os.open, Path.replace, []

    def open_file(path, flags, *rest, **options):
        if sys._getframe(1).f_globals is vars(atomic):
            assert flags == os.O_RDWR and Path(path).is_file()
            flushed.append(Path(path).name)
        return opened(path, flags, *rest, **options)

    def rename(source, target):
        assert not target.is_dir()
        return replace(source, target)

    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "open", open_file)
    monkeypatch.setattr(Path, "replace", rename)
    (tmp_path / "run").mkdir()
    with new_folder(tmp_path / "run") as draft:
        (draft / "file").write_text("content")
    assert (flushed, (tmp_path / "run/file").read_text()) == (["file"], "content")


def test_a_private_file_is_the_owners_alone(tmp_path):
    write_private(tmp_path / "keys/key", b"secret")
    assert [each.stat().st_mode & 0o077 for each in tmp_path.rglob("*")] == [0, 0]


def test_a_full_disk_is_named_and_the_old_file_stays(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(InputError, match=r"file is full\. Free some space"), replacing(path):
        Path("/dev/full").write_text("new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("pragma", "message"), [("max_page_count = 1", "is full"), ("query_only = 1", "read-only")]
)
def test_a_database_that_cannot_be_written_is_named(tmp_path, pragma, message):
    database = sqlite3.connect(tmp_path / "db")
    database.execute(f"PRAGMA {pragma}")
    with pytest.raises(InputError, match=message), storage_errors(tmp_path / "db"):
        database.execute("CREATE TABLE entries (name)")


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "fuse.sshfs"])
def test_a_network_file_system_is_refused_even_through_a_link(tmp_path, monkeypatch, kind):
    mounts = {"/": "ext4", tmp_path / "share": kind, tmp_path / "share/disk": "xfs"}
    listed = [SimpleNamespace(mountpoint=str(at), fstype=each) for at, each in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: listed)
    (tmp_path / "link").symlink_to(tmp_path / "share/site")
    check_local_disk(tmp_path / "shared/ledger.db")
    check_local_disk(tmp_path / "share/disk/ledger.db")
    with pytest.raises(InputError, match=f"network file system \\({kind}"):
        check_local_disk(tmp_path / "link/ledger.db")
