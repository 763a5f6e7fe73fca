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
#: These go too, if the run has them.
TABLES = ("effects.csv", "cohort.csv", "exposure.csv", "arms.csv", "tokens.csv", "validation.csv")
#: A scikit-learn student's encoded pool rows and their labels. It is sent in place of `WEIGHTS`,
#: because a hospital loads no fitted model: it fits its own copy of the classifier.
UNFITTED = "student_rows.safetensors"


def result_files(run: Path) -> dict[str, str]:
    """Return the file in a run's folder that supplies each of `FILES` and of its `TABLES`."""
    unfitted = (run / UNFITTED).is_file()
    names = [*FILES, *(name for name in TABLES if (run / name).is_file())]
    return {name: UNFITTED if unfitted and name == WEIGHTS else name for name in names}


def pack_results(run: Path) -> bytes:
    """Return `result_files` from a run's folder, as one message."""
    files = result_files(run)
    if missing := [name for name in files.values() if not (run / name).is_file()]:
        raise InputError(f"{run} is not a run's folder: it has no {missing[0]}.")
    size = sum((run / name).stat().st_size for name in files.values())
    check_limit(size, MAX_MESSAGE_BYTES, "bytes in the results")
    return save({name: np.fromfile(run / own, np.uint8) for name, own in files.items()})


def unpack_results(message: bytes, folder: Path) -> None:
    """Write `FILES` and any `TABLES` under `folder`. The message has no say in their names."""
    try:
        arrays = load(message)
        names = [*FILES, *(name for name in TABLES if name in arrays)]
        contents = {folder / name: arrays[name].tobytes() for name in names}
    except (SafetensorError, KeyError):
        raise InputError("The results are incomplete or malformed.") from None
    for path, content in contents.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
