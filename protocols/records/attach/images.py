"""Finding each record's image from the paths in a table."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.records import cells
from protocols.records.faults import Fault
from protocols.records.read.headers import matching
from protocols.records.records import Records
from protocols.records.settings import Reading

IMAGE_PATH = r"(?is).*\.(png|jpe?g|dcm|dicom)\s*"
OPENING_ROWS = 20


def with_images(records: Records, folder: Path, reading: Reading, faults: list[Fault]) -> Records:
    """Return the records with their images, if the study has those or the opening rows show some."""
    named = reading.images.image_column
    if named and (records.has(named) or not reading.kind):
        paths = records.column(named)
    else:
        table = records.table.drop(columns=matching(records.table.columns, reading.ignore))
        opening = (_are_paths(own) for _, own in table.head(OPENING_ROWS).items())
        if not (reading.kind or any(own.mean() > 0.5 for own in opening)):
            return records
        paths = _first_paths(table, records.source, faults)
    from protocols.records.images.pictures import ImageFiles, Pictures

    return replace(records, pictures=Pictures.of(ImageFiles(paths, folder.resolve())))


def _first_paths(table: pd.DataFrame, source: str, faults: list[Fault]) -> pd.Series:
    """Return each row's first path, so that no patient's cells decide which is another's image."""
    paths, counts, names = pd.Series("", table.index, dtype="str"), np.zeros(len(table), int), []
    for name, own in table.items():
        if (rows := _are_paths(own)).any():
            paths = paths.mask(rows & (counts == 0), cells.identifiers(own))
            counts += rows
            names.append(name)
    if names[1:]:
        text = (
            f"{source}: columns {names[0]!r} and {names[1]!r} both hold image paths. Name the one "
            "to use with --image-column."
        )
        faults.append(Fault(text, counts > 1))
    text = (
        f"This study reads images, but {source} has none. Give a .npz, or a table with a column of "
        "paths to PNG or JPEG files."
    )
    faults.append(Fault(text, counts == 0, stops=not names))
    return paths


def _are_paths(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column.dtype):
        return np.zeros(len(column), bool)
    return cells.matches(cells.as_text(column), IMAGE_PATH)
