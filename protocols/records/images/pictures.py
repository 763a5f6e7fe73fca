"""Images as they are stored: files named in a table, or an array in a .npz."""

import contextlib
import hashlib
import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageOps

from protocols.arrays import Ints
from protocols.errors import InputError
from protocols.records.cells import identifiers

Pixels = NDArray[Any]
DICOM_MARK_AT, DICOM_MARK = 128, b"DICM"
MAX_RESIDENT_BYTES = 1 << 28
FINDINGS_MARK = "|"
LABELS = "labels"


class ImageFiles:
    """PNG, JPEG or DICOM files. A path counts from `folder`; a bare name may be anywhere below it."""

    def __init__(self, paths: pd.Series, folder: Path) -> None:
        self.paths = [folder / text.replace("\\", "/") for text in identifiers(paths)]
        # Unlike Path's, this test takes any text, however long.
        absent = (at for at, path in enumerate(self.paths) if not os.path.exists(path))  # noqa: PTH110
        if lost := [at for at in absent if self.paths[at].parent == folder]:
            below: dict[str, list[Path]] = {}
            for path in folder.rglob("*"):
                below.setdefault(path.name, []).append(path)
            for at in lost:
                if len(found := below.get(self.paths[at].name, [])) == 1:
                    self.paths[at] = found[0]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, place: int) -> Pixels:
        path = self.paths[place]
        try:
            with path.open("rb") as file:
                opening = file.read(DICOM_MARK_AT + len(DICOM_MARK))
            if opening[DICOM_MARK_AT:] == DICOM_MARK:
                from protocols.records.images.dicom import read_dicom  # pydicom is slow to import

                return read_dicom(path)
            with Image.open(path, formats=("PNG", "JPEG")) as image:
                ImageOps.exif_transpose(image, in_place=True)
                if image.mode.startswith("I"):
                    return np.asarray(image).astype(np.uint16)
                return np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
        except InputError:
            raise
        except (FileNotFoundError, IsADirectoryError):
            raise InputError(
                f"There is no image at {path}. Correct or fill in its path, or name the images' "
                "folder with --image-folder."
            ) from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(
                f"{path} cannot be read as PNG, JPEG or DICOM ({error}). Replace it, or remove its row."
            ) from None


@dataclass(frozen=True)
class Pictures:
    """One picture a record, as (height, width) or (height, width, colours). None is copied."""

    stores: tuple[ImageFiles | Pixels, ...]
    store: Ints
    place: Ints
    memories: tuple[dict[object, Pixels], ...]  # what was computed from each store's pictures

    @classmethod
    def of(cls, store: ImageFiles | Pixels) -> Self:
        return cls((store,), np.zeros(len(store), np.int64), np.arange(len(store)), ({},))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        firsts = np.cumsum([0, *(len(part.stores) for part in parts)])
        return cls(
            tuple(store for part in parts for store in part.stores),
            np.concatenate([p.store + first for p, first in zip(parts, firsts, strict=False)]),
            np.concatenate([part.place for part in parts]),
            tuple(memory for part in parts for memory in part.memories),
        )

    def __len__(self) -> int:
        return len(self.place)

    def __getitem__(self, rows: Ints) -> Self:
        return replace(self, store=self.store[rows], place=self.place[rows])

    def pixels(self, row: int) -> Pixels:
        return np.asarray(self.stores[self.store[row]][self.place[row]])

    def digest(self) -> bytes:
        """Of the pictures as stored. A file that cannot be opened counts as empty."""
        content = hashlib.sha256()
        for number, place in zip(self.store, self.place, strict=True):
            store = self.stores[number]
            with contextlib.suppress(OSError, ValueError):
                own = (
                    store.paths[place].read_bytes()
                    if isinstance(store, ImageFiles)
                    else store[place].tobytes()
                )
                content.update(hashlib.sha256(own).digest())
        return content.digest()

    def runs(self) -> Iterator[Pixels]:
        """The pictures in order, as arrays of pixels or of paths."""
        for rows in np.split(np.arange(len(self)), np.flatnonzero(np.diff(self.store)) + 1):
            store, places = self.stores[self.store[rows[0]]], self.place[rows]
            yield (
                np.array([str(store.paths[at]) for at in places])
                if isinstance(store, ImageFiles)
                else store[places]
            )


def read_archive(path: Path, part: str | None = None) -> tuple[pd.DataFrame, Pictures]:
    """A .npz's `images`, and as columns its other arrays with an entry for each image.

    An archive laid out like MedMNIST has `train_images`, `val_images` and `test_images` instead.
    `part` picks one of those; without it they are read one after another. The val part
    serves as a pool, so on its own it comes without its labels.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            prefixes = [name.removesuffix("images") for name in names if name.endswith("_images")]
            if "images" in names:
                prefixes = [""]
            elif not prefixes:
                raise InputError(f"{path} holds {names}, but no array named images.")
            elif part and f"{part}_" not in prefixes:
                raise InputError(f"{path} has no array named images or {part}_images.")
            elif part:
                prefixes = [f"{part}_"]
            read = [_part(archive, names, prefix, path) for prefix in prefixes]
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, ValueError, EOFError, KeyError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read ({error}). Write it with numpy.savez, from arrays of numbers "
            "or text, not of objects."
        ) from None
    tables, pictures = zip(*read, strict=True)
    table = pd.concat(tables, ignore_index=True)
    if prefixes == ["val_"]:
        table = table.drop(columns=LABELS, errors="ignore")
    return table, Pictures.joined(pictures)


def from_arrays(arrays: dict[str, Pixels], source: str) -> tuple[pd.DataFrame, Pictures]:
    """As `read_archive`. A matrix of 0 and 1 becomes a column that lists each row's findings."""
    images = arrays["images"]
    if images.ndim == 4 and images.shape[1] in (1, 3, 4) and images.shape[3] not in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    colours = images.shape[3] if images.ndim == 4 else 1
    if images.ndim not in (3, 4) or colours not in (1, 3, 4) or images.dtype.kind not in "buif":
        raise InputError(
            f"{source}: images must be numbers of shape (n, height, width), with an axis of 1 or 3 "
            f"colours if you like, not {images.dtype} of shape {images.shape}."
        )
    if not images.size:
        raise InputError(f"{source} has no images.")
    table = pd.DataFrame(index=range(len(images)))
    for name, values in arrays.items():
        if name in ("images", "findings") or values.ndim not in (1, 2):
            continue
        if len(values) == len(images):
            table[name] = _column(name, values, arrays.get("findings"), source)
        elif name == LABELS:
            raise InputError(f"{source} has {len(images):,} images but {len(values):,} labels.")
    return table, Pictures.of(images)


def _part(
    archive: zipfile.ZipFile, names: Sequence[str], prefix: str, path: Path
) -> tuple[pd.DataFrame, Pictures]:
    own = [name for name in names if name.startswith(prefix) or name == "findings"]
    return from_arrays(
        {n.removeprefix(prefix): _array(archive, f"{n}.npy") for n in own}, str(path)
    )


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
