"""Keeping a table's events, images or arrays in one file, so that its records can be read again."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.errors import InputError
from protocols.records.archives import ARRAYS
from protocols.records.arrays.stored import Arrays
from protocols.records.hourly import Hourly
from protocols.records.images.pictures import ImageFiles, Pictures
from protocols.records.records import Records

POOL_ATTACHMENTS = "pool_attachments.npz"


def save_attachments(path: Path, records: Records) -> None:
    """Image files are kept as their paths. A plain table writes nothing."""
    if (hourly := records.hourly) is not None:
        # Names that only other records have must not come along.
        own = hourly.named(sorted(hourly.variables[at] for at in pd.unique(hourly.variable)))
        names = np.array(own.variables, str)
        np.savez(path, records=len(own), variables=names, keys=own.keys, means=own.means)
    elif held := records.pictures or records.arrays:
        prefix = ARRAYS if records.arrays else ""
        runs = {f"{prefix}{at:06}": run for at, run in enumerate(held.runs())}
        np.savez(path, allow_pickle=False, **runs)


def with_attachments(records: Records, path: Path) -> Records:
    """Return the records with what `save_attachments` wrote of them, if anything."""
    if not path.exists():
        return records
    with np.load(path) as stored:
        saved = dict(stored)
    runs = [saved[name] for name in sorted(saved)]
    if "keys" in saved:
        names = tuple(saved["variables"].tolist())
        hourly = Hourly(int(saved["records"]), names, saved["keys"], saved["means"])
        records = replace(records, hourly=hourly)
    elif min(saved).startswith(ARRAYS):
        records = replace(records, arrays=Arrays.joined(list(map(Arrays.of, runs))))
    else:
        stores = [
            ImageFiles(pd.Series(run), Path()) if run.dtype.kind == "U" else run for run in runs
        ]
        records = replace(records, pictures=Pictures.joined(list(map(Pictures.of, stores))))
    if any(len(each) != len(records) for each in records.attachments.values()):
        raise InputError(f"{path} does not match its table, which was edited. Restore the table.")
    return records
