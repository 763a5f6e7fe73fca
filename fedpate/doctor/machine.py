"""Checks of the disk, the clock and the way to the coordinator."""

import shutil
import tempfile
import time
from pathlib import Path

import httpx

from protocols.disk.atomic import write_private
from protocols.disk.storage import check_local_disk, sole_process, storage_errors
from protocols.errors import InputError
from protocols.study.study import Coordinator
from protocols.transport.connections import knock, proxy_for
from protocols.transport.node import clock_fault, describe

LEAST_FREE_BYTES = 2**30
DAY = 24 * 3600


def check_disk(folder: Path) -> str:
    """Lock and write as a ledger does, in `folder` or the nearest one above it that exists."""
    folder = next(each for each in (folder.resolve(), *folder.resolve().parents) if each.is_dir())
    check_local_disk(folder)
    with (
        storage_errors(folder),
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        sole_process(Path(scratch), otherwise=f"A file in {folder} cannot be locked."),
    ):
        started = time.monotonic()
        write_private(Path(scratch) / "reply", bytes(2**20))
        seconds = time.monotonic() - started
    if (free := shutil.disk_usage(folder).free) < LEAST_FREE_BYTES:
        raise InputError(f"{folder} has only {free / 2**20:,.0f} MiB free. Free at least 1 GiB.")
    return f"{folder} is local, has {free / 2**30:,.0f} GiB free, and syncs in {seconds:.3f} s."


def check_clock() -> str:
    """Without a coordinator to ask, only a date before this program was installed shows."""
    now = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(time.time()))
    if time.time() < Path(__file__).stat().st_mtime - DAY:
        raise InputError(f"It reads {now}, which is before fedpate was installed. Correct it.")
    return f"It reads {now}."


def check_proxy(coordinator: Coordinator | None) -> str:
    """Read the environment's settings. Nothing is contacted."""
    proxy = proxy_for(coordinator.address if coordinator else "coordinator.invalid:443")
    found = f"Connections go through {proxy.url}." if proxy else "None applies."
    return found if coordinator else f"{found} Name a study to try its coordinator and the clock."


def check_coordinator(coordinator: Coordinator) -> str:
    try:
        response = knock(coordinator.address, coordinator.authority)
    except httpx.HTTPError as error:
        raise InputError(describe(error, coordinator.address)) from None
    if fault := clock_fault(response):
        raise InputError(fault)
    return f"{coordinator.address} answers under the study's certificate, and the clocks agree."
