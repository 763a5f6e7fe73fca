"""`fedpate doctor`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from fedpate.cli.service import Device, checked_device
from fedpate.cli.site import HOME, Folder
from fedpate.cli.terminal import say
from protocols.errors import InputError


def doctor(
    study: Annotated[
        Path | None,
        Argument(metavar="[study.toml]", help="Also try this study's coordinator, and its clock."),
    ] = None,
    *,
    device: Device = "auto",
    folder: Folder = HOME,
) -> None:
    """Check this machine's disk, clock, proxy and device. No record is read, and nothing is charged."""
    from fedpate.doctor.device import MODELS, check_device, check_network
    from fedpate.doctor.machine import check_clock, check_coordinator, check_disk, check_proxy
    from protocols.study.study_file import read_summary

    device, coordinator = checked_device(device), read_summary(study).coordinator if study else None
    passed = [
        _passes("Disk", partial(check_disk, folder)),
        _passes("Clock", check_clock),
        _passes("Proxy", partial(check_proxy, coordinator)),
    ]
    if coordinator and passed[-1]:
        passed.append(_passes("Coordinator", partial(check_coordinator, coordinator)))
    passed.append(_passes("Device", partial(check_device, device)))
    if passed[-1]:
        passed += [_passes(each.name, partial(check_network, each, device)) for each in MODELS]
    if not all(passed):
        raise InputError(f"{passed.count(False)} of {len(passed)} checks failed.")


def _passes(what: str, check: Callable[[], str]) -> bool:
    try:
        say(f"ok      {what}: {check()}")
    except InputError as error:
        say(f"FAILED  {what}: {error}")
        return False
    return True
