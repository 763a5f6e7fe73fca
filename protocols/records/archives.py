"""Records from named arrays, in memory or in a .npz: images or other arrays, and their columns."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.errors import InputError
from protocols.records.arrays.stored import Arrays
from protocols.records.images.pictures import Pictures, Pixels

MAX_RESIDENT_BYTES = 1 << 28
FINDINGS_MARK = "|"
IMAGES, ARRAYS, LABELS, PATIENT, FINDINGS = "images", "arrays", "labels", "patient", "findings"


def read_archive(path: Path, part: str | None = None) -> tuple[pd.DataFrame, Pictures]:
    """A .npz's `images` or `arrays`, and as columns its other arrays with an entry for each.

    An archive laid out like MedMNIST has `train_images`, `val_images` and `test_images` instead.
    `part` picks one of those; without it they are read one after another. The val part
    serves as a pool, so on its own it comes without its labels.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            split = (name.rpartition("_") for name in names)
            prefixes = [first + mark for first, mark, last in split if last in (IMAGES, ARRAYS)]
            if "" in prefixes or not prefixes:
                prefixes = [""]
            elif part and f"{part}_" not in prefixes:
                raise InputError(f"{path} has no array named images or {part}_images.")
            elif part:
                prefixes = [f"{part}_"]
            parts = [
                {
                    name.removeprefix(prefix): _array(archive, f"{name}.npy")
                    for name in names
                    if name.startswith(prefix) or name == FINDINGS
                }
                for prefix in prefixes
            ]
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, ValueError, EOFError, KeyError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read ({error}). Write it with numpy.savez, from arrays of numbers "
            "or text, not of objects."
        ) from None
    tables, held = zip(*(from_arrays(each, str(path)) for each in parts), strict=True)
    table = pd.concat(tables, ignore_index=True)
    if prefixes == ["val_"]:
        table = table.drop(columns=LABELS, errors="ignore")
    return table, held[0].joined(held)


def from_arrays(
    arrays: dict[str, Pixels], source: str, columns: Collection[str] = (LABELS, PATIENT)
) -> tuple[pd.DataFrame, Pictures]:
    """As `read_archive`. A matrix of 0 and 1 becomes a column that lists each row's findings.

    An array without an entry for each record is passed over, unless it is one of the `columns`.
    """
    found = [name for name in (IMAGES, ARRAYS) if name in arrays]
    if not found:
        raise InputError(
            f"{source} holds {list(arrays)}, but no array named images. For waveforms, volumes or "
            "vectors, name it arrays."
        )
    if found[1:]:
        raise InputError(f"{source} holds both images and arrays. A study reads one of them.")
    main = found[0]
    held = (
        _pictures(arrays[main], source) if main == IMAGES else Arrays.checked(arrays[main], source)
    )
    table = pd.DataFrame(index=range(len(held)))
    for name, values in arrays.items():
        if name in (main, FINDINGS):
            continue
        if values.ndim in (1, 2) and len(values) == len(held):
            table[name] = _column(name, values, arrays.get(FINDINGS), source)
        elif name in columns:
            raise InputError(
                f"{source}: there are {len(held):,} {main}, but {name} has the shape "
                f"{values.shape}. It needs one entry a record."
            )
    return table, held


def _pictures(images: Pixels, source: str) -> Pictures:
    if images.ndim == 4 and images.shape[1] in (1, 3, 4) and images.shape[3] not in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    colours = images.shape[3] if images.ndim == 4 else 1
    if images.ndim not in (3, 4) or colours not in (1, 3, 4) or images.dtype.kind not in "buif":
        raise InputError(
            f"{source}: images must be numbers of shape (n, height, width), with an axis of 1 or 3 "
            f"colours if you like, not {images.dtype} of shape {images.shape}. For "
            "waveforms, volumes and vectors, use fedpate.array_records, or in a .npz the name arrays."
        )
    if not images.size:
        raise InputError(f"{source} has no images.")
    return Pictures.of(images)


def _array(archive: zipfile.ZipFile, member: str) -> Pixels:
    """A large array is unpacked into a nameless temporary file, and mapped from there."""
    with archive.open(member) as packed:
        if archive.getinfo(member).file_size <= MAX_RESIDENT_BYTES:
            return np.lib.format.read_array(packed)
        if np.lib.format.read_magic(packed) == (1, 0):
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(packed)
        else:
            shape, by_column, dtype = np.lib.format.read_array_header_2_0(packed)
        if dtype.hasobject or not math.prod(shape):
            raise ValueError(f"{member} holds objects")
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(packed, file, 1 << 22)
            file.flush()
            return np.memmap(file, dtype, "r", shape=shape, order="F" if by_column else "C")


def _column(name: str, values: Pixels, findings: Pixels | None, source: str) -> Pixels | list[str]:
    if values.ndim == 1 or values.shape[1] == 1:
        return values.ravel().astype(str) if values.dtype.kind == "S" else np.array(values.ravel())
    count = values.shape[1]
    names = np.arange(count).astype(str) if findings is None else findings.astype(str)
    if not np.isin(values, (0, 1)).all() or names.shape != (count,):
        raise InputError(
            f"{source}: {name} has {count} columns, so it must hold 0 or 1 for each finding, and "
            f"the array named findings, if there is one, must hold {count} names."
        )
    return [FINDINGS_MARK.join(names[row]) or "No finding" for row in values.astype(bool)]
