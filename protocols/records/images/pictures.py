"""Images as they are stored: files named in a table, or an array in a .npz."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageOps

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.records.cells import identifiers

Pixels = NDArray[Any]
DICOM_MARK_AT, DICOM_MARK = 128, b"DICM"


class ImageFiles:
    """PNG, JPEG or DICOM files. A path counts from `folder`; a bare name may be anywhere below it."""

    def __init__(self, paths: pd.Series, folder: Path) -> None:
        # Every decoder is loaded now. At its first file, the delay would tell of that patient.
        from protocols.records.images.dicom import read_dicom

        Image.preinit()
        self._read_dicom = read_dicom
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
                return self._read_dicom(path)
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
    memories: tuple[dict[object, tuple[Bools, Floats]], ...]  # each store's, for `remembered`

    @classmethod
    def of(cls, store: ImageFiles | Pixels) -> Self:
        return cls((store,), np.zeros(len(store), np.int64), np.arange(len(store)), ({},))

    @classmethod
    def repeating(cls, stack: Pixels, count: int) -> Self:
        """Return `count` records that share a stack's memory, and nothing that is computed from it."""
        return cls.joined([cls.of(stack) for _ in range(1 + count // len(stack))])[np.arange(count)]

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

    def by_store(self) -> Iterator[tuple[ImageFiles | Pixels, Ints]]:
        """Yield each store that is in use, with the rows whose pictures are in it."""
        for number in np.unique(self.store):
            yield self.stores[number], np.flatnonzero(self.store == number)

    def remembered(self, key: object, width: int, compute: Callable[[Self], Floats]) -> Floats:
        """Return (records, `width`). Only those that no call with this `key` has seen are computed."""
        table, new = np.empty((len(self), width), np.float32), np.empty(len(self), bool)
        slots = []
        for store, rows in self.by_store():
            if key not in (memory := self.memories[self.store[rows[0]]]):
                memory[key] = np.zeros(len(store), bool), np.zeros((len(store), width), np.float32)
            (seen, kept), places = memory[key], self.place[rows]
            table[rows], new[rows] = kept[places], ~seen[places]
            slots.append((seen, kept, rows[new[rows]]))
        if new.any():
            table[new] = compute(self[np.flatnonzero(new)])
        for seen, kept, rows in slots:
            kept[self.place[rows]], seen[self.place[rows]] = table[rows], True
        return table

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
