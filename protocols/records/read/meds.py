"""The Medical Event Data Standard: which events follow it, and who is in which of its splits."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa

from protocols.errors import InputError
from protocols.records import cells

SUBJECT, BIRTH = "subject_id", "meds_birth"
HELD_OUT = "held_out"
USUAL_SPLITS = ("train", "tuning", HELD_OUT)


def root_of(path: Path) -> Path | None:
    """Return the dataset's folder, if `path` is one, or is its `data` or a part of that."""
    whole = path.resolve()
    folders = [whole, *(each.parent for each in (whole, *whole.parents) if each.name == "data")]
    return next((f for f in folders if (f / "data").is_dir() and (f / "metadata").is_dir()), None)


def has_its_columns(names: Collection[str], *, in_a_dataset: bool = False) -> bool:
    """Whether a table is MEDS's. Outside a dataset's folder, it needs the optional value too."""
    return {SUBJECT, "time", "code"} <= set(names) and (in_a_dataset or "numeric_value" in names)


def is_meds(given: Path, shards: Sequence[Path]) -> bool:
    """Whether a file or folder, whose tables are the `shards`, holds MEDS events."""
    from pyarrow import parquet

    if (root := root_of(given)) == given.resolve():
        return True
    with suppress(OSError, IndexError, pa.ArrowInvalid):  # Reading it will say what is wrong.
        return has_its_columns(parquet.read_schema(shards[0]).names, in_a_dataset=bool(root))
    return False


def split_files(given: Path) -> list[Path]:
    """Return the table of splits of the dataset that `given` is in, if there is one."""
    root = root_of(given)
    return sorted(root.glob("metadata/subject_splits.parquet")) if root else []


def left_out(given: Path, wanted: Collection[str]) -> set[str]:
    """Return the subjects whose split is not `wanted`. By default, only the held-out one is not.

    Without a table of splits, a shard's folder names its split. Held-out shards that are `given`
    by name are wanted.
    """
    from pyarrow import parquet

    if not wanted and HELD_OUT in (given.name, given.parent.name):
        return set()
    root = root_of(given)
    shards = (root / "data" if root else given).rglob("*.parquet")
    try:
        parts = [parquet.read_table(each).to_pandas() for each in split_files(given)] or [
            parquet.read_table(each, columns=[SUBJECT])
            .to_pandas()
            .drop_duplicates()
            .assign(split=each.parent.name)
            for each in shards
            if each.parent.name in (*USUAL_SPLITS, *wanted)
        ]
        splits = pd.concat(parts)[[SUBJECT, "split"]] if parts else None
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"The splits of {given} cannot be read: {error}") from None
    known = set() if splits is None else set(splits["split"].dropna())
    if absent := set(wanted) - known:
        raise InputError(f"{given} has no split {min(absent)!r}. Its splits are {sorted(known)}.")
    if splits is None:
        return set()
    unwanted = ~splits["split"].isin(wanted) if wanted else splits["split"] == HELD_OUT
    return set(cells.identifiers(splits[SUBJECT][unwanted]))
