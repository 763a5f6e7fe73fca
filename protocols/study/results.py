"""The files of a finished run that go back to the hospitals. None of them names a pool record."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from protocols.errors import InputError
from protocols.limits import MAX_MESSAGE_BYTES, check_limit

REPORT, PRIVACY = "report.html", "privacy.json"
WEIGHTS = "student/weights.safetensors"
FILES = ("student/student.json", WEIGHTS, REPORT, PRIVACY)
#: A scikit-learn student's encoded pool rows and their labels. It is sent in place of `WEIGHTS`,
#: because a hospital loads no fitted model: it fits its own copy of the classifier.
UNFITTED = "student_rows.safetensors"


def result_files(run: Path) -> dict[str, str]:
    """Return the file in a run's folder that supplies each of `FILES`."""
    unfitted = (run / UNFITTED).is_file()
    return {name: UNFITTED if unfitted and name == WEIGHTS else name for name in FILES}


def pack_results(run: Path) -> bytes:
    """Return `FILES` from a run's folder, as one message."""
    files = result_files(run)
    if missing := [name for name in files.values() if not (run / name).is_file()]:
        raise InputError(f"{run} is not a run's folder: it has no {missing[0]}.")
    size = sum((run / name).stat().st_size for name in files.values())
    check_limit(size, MAX_MESSAGE_BYTES, "bytes in the results")
    return save({name: np.fromfile(run / own, np.uint8) for name, own in files.items()})


def unpack_results(message: bytes, folder: Path) -> None:
    """Write `FILES` under `folder`. The message has no say in their names."""
    try:
        arrays = load(message)
        contents = {folder / name: arrays[name].tobytes() for name in FILES}
    except (SafetensorError, KeyError):
        raise InputError("The results are incomplete or malformed.") from None
    for path, content in contents.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
