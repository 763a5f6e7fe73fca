"""Bringing every image to the study's size, colours and range. Each is converted on its own."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from PIL import Image, ImageOps
from pydantic import Field, PositiveFloat

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.frozen import Frozen
from protocols.records.images.backbones import PRETRAINED, SMALLEST_INPUT, Backbone, Pins
from protocols.records.images.pictures import ImageFiles, Pictures, Pixels
from protocols.records.images.settings import LARGEST_SIDE, SMALLEST_SIDE, ImageSettings

PAPER_SIDE = 256  # Suriyakumar, Papernot, Goldenberg and Ghassemi 2021, appendix B.2
MAX_FEATURES = 800
SMALLEST_FOR_PRETRAINED = 96
POOL_SAMPLE = 64
LARGEST_WHITE = 1e30  # Within this factor of 1, dividing by white is finite in float32.
THUMBNAIL_SIDE, MIN_TO_JUDGE = 4, 8
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class ImageEncoding(Frozen):
    """An image is scaled until it covers `height` × `width`, and cropped about its centre.

    8-bit pixels run to 255, and all others to `white`. A linear model reads `features` numbers
    made from what `backbone` sees in an image. The pool's own backbone has `layers` of filters.
    `pins` holds the SHA-256 of the weights of each pretrained network that the study uses.

    `brightness` is the pool's mean pixel, and `pattern` its mean thumbnail if its images share
    one. They are for recognising images of another bit depth, and inverted ones.
    """

    colours: Literal[1, 3]
    height: int = Field(ge=SMALLEST_SIDE, le=LARGEST_SIDE)
    width: int = Field(ge=SMALLEST_SIDE, le=LARGEST_SIDE)
    white: PositiveFloat | None = None
    backbone: Backbone = "pool"
    layers: Literal[1, 2] = 1
    pins: Pins = Field(default_factory=dict)
    features: int = Field(default=400, ge=1, le=MAX_FEATURES)
    augment: bool | None = None
    brightness: float | None = None
    pattern: tuple[float, ...] | None = Field(default=None, min_length=16, max_length=16)

    @classmethod
    def learn(cls, pool: Pictures, settings: ImageSettings, pins: Pins | None = None) -> Self:
        """The pool's own size if that is uniform and at most 256×256, and else 256×256."""
        sizes, coloured, brightest = Counter[tuple[int, ...]](), 0, []
        for row in _spread(len(pool), POOL_SAMPLE):
            pixels = np.atleast_3d(pool.pixels(row))
            sizes[pixels.shape[:2]] += 1
            coloured += bool((pixels[..., :3] != pixels[..., :1]).any())
            if pixels.dtype not in (np.uint8, np.bool_):
                brightest.append(float(np.nan_to_num(pixels, posinf=0).max()))
        if pins and (settings.image_size or PAPER_SIDE) < SMALLEST_INPUT:
            raise InputError(f"{min(pins)} needs an --image-size of at least {SMALLEST_INPUT}.")
        (height, width), times = sizes.most_common(1)[0]
        least = SMALLEST_FOR_PRETRAINED if pins else SMALLEST_SIDE
        usable = least <= min(height, width) and max(height, width) <= PAPER_SIDE
        if settings.image_size or not usable or 2 * times <= sizes.total():
            height = width = settings.image_size or min(PAPER_SIDE, max(least, *map(min, sizes)))
        whites = [2**bits - 1 for bits in (1, 8, 10, 12, 14, 16)]
        top = max(brightest, default=0)
        white = next((each for each in whites if top <= 1.001 * each), top) if brightest else None
        colours: Literal[1, 3] = 3 if 10 * coloured > sizes.total() else 1
        most = (
            min(MAX_FEATURES, PRETRAINED[settings.backbone].width)
            if settings.backbone != "pool"
            else MAX_FEATURES
        )
        encoding = cls(
            colours=colours,
            height=height,
            width=width,
            white=white,
            backbone=settings.backbone,
            layers=2,
            pins=pins or {},
            features=max(1, min(most, len(pool) // 2)),
            augment=settings.augment,
        )
        thumbnails = _thumbnails(encoding.rows(pool)[_spread(len(pool), POOL_SAMPLE)])
        mean = thumbnails.mean(axis=0).round(3)
        shared = np.mean(_correlations(thumbnails, mean) > 0.3) >= 0.8
        return encoding.model_copy(
            update={
                "brightness": round(float(mean.mean()), 3),
                "pattern": tuple(mean.tolist()) if shared else None,
            }
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.colours, self.height, self.width

    def rows(self, pictures: Pictures, *, lenient: bool = False) -> "Images":
        """`lenient` blanks an image that cannot be read, where an error would tell of a patient."""
        return Images(self, pictures, lenient)

    def converted(self, pixels: Pixels) -> Floats:
        """A stack of pictures of one size, as (n, colours, height, width) in [0, 1]."""
        planes = np.moveaxis(pixels.reshape(*pixels.shape[:3], -1)[..., :3], 3, 1)
        white = self.white_of(pixels)
        if planes.dtype != np.uint8:
            planes = np.nan_to_num(planes.clip(0, None).astype(np.float32)).clip(0, white)
        if planes.shape[2:] != self.shape[1:]:
            planes = np.array([[self._resized(plane) for plane in each] for each in planes])
        scaled = planes / np.float32(white)
        if scaled.shape[1] > self.colours:
            scaled = (scaled * LUMA[:, None, None]).sum(1, keepdims=True).clip(0, 1)
        return np.broadcast_to(scaled, (len(pixels), *self.shape))

    def white_of(self, pixels: Pixels) -> float:
        usual = {"uint8": 255, "bool": 1}.get(pixels.dtype.name)
        white = usual or self.white or {"u": 65_535, "i": 255}.get(pixels.dtype.kind, 1)
        return min(max(white, 1 / LARGEST_WHITE), LARGEST_WHITE)

    def _resized(self, plane: Pixels) -> Pixels:
        size = self.width, self.height
        return np.asarray(ImageOps.fit(Image.fromarray(plane), size, Image.Resampling.BILINEAR))


@dataclass(frozen=True)
class Images:
    """`Rows` of images, read as they are asked for."""

    encoding: ImageEncoding
    pictures: Pictures
    lenient: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.encoding.shape

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, rows: Ints, /) -> Floats:
        pictures = self.pictures[rows]
        images = np.zeros((len(pictures), *self.encoding.shape), np.float32)

        def read(row: int) -> None:
            try:
                images[row] = self.encoding.converted(pictures.pixels(row)[None])[0]
            except InputError:
                if not self.lenient:
                    raise

        for number in np.unique(pictures.store):
            store, own = pictures.stores[number], np.flatnonzero(pictures.store == number)
            if isinstance(store, ImageFiles):
                with ThreadPoolExecutor(os.cpu_count()) as threads:
                    list(threads.map(read, own))
            else:
                images[own] = self.encoding.converted(store[pictures.place[own]])
        return images

    def faults(self, most: int, *, files: bool = True) -> list[str]:
        """Files that cannot be read, and pixels in another range than the pool's, or inverted."""
        pictures, found = self.pictures, list[str]()

        def fault(row: int) -> str | None:
            try:
                pictures.pixels(row)
            except InputError as error:
                return str(error)
            return None

        for number in np.unique(pictures.store):
            store, own = pictures.stores[number], np.flatnonzero(pictures.store == number)
            if isinstance(store, ImageFiles):
                with ThreadPoolExecutor(os.cpu_count()) as threads:
                    found += filter(None, threads.map(fault, own if files else []))
            sample = own[_spread(len(own), 2 * MIN_TO_JUDGE)]
            with suppress(InputError):  # A file that cannot be read is named when it is needed.
                found += self._unlike_the_pool([pictures.pixels(row) for row in sample])
        return found[:most] + [f"{len(found) - most:,} more images cannot be read."] * (
            len(found) > most
        )

    def _unlike_the_pool(self, sample: list[Pixels]) -> list[str]:
        encoding, usual = self.encoding, self.encoding.brightness or 0
        thumbnails = _thumbnails(np.concatenate([encoding.converted(p[None]) for p in sample]))
        brightness, enough = float(thumbnails.mean()), len(sample) >= MIN_TO_JUDGE
        brightest = max(sample, key=lambda pixels: pixels.max() / encoding.white_of(pixels))
        white = encoding.white_of(brightest)
        low, high = min(pixels.min() for pixels in sample), brightest.max()
        dark = brightness < usual / (3 if enough else 10) and high <= white / 4
        if dark or not -0.05 * white <= low <= high <= 1.05 * white:
            return [
                f"The images' pixels run from {low:g} to {high:g}, but the study expects 0 to "
                f"{white:g}. Rescale them to that bit depth, or store them as 8-bit integers."
            ]
        if encoding.pattern:
            alike = _correlations(thumbnails, np.array(encoding.pattern))
            inverted = bool(np.mean(alike < (-0.3 if enough else -0.8)) >= 0.7)
        else:
            inverted = enough and abs(usual - 0.5) > 0.2 and abs(brightness + usual - 1) < 0.1
        if inverted and encoding.brightness is not None:
            return [
                "The images are light where the pool's are dark, as DICOM's MONOCHROME1 is. Invert "
                "them."
            ]
        return []

    def remembered(self, compute: Callable[["Images"], Floats]) -> Floats:
        """A row for each image. Only images that no earlier call has seen go to `compute`."""
        pictures, encoding = self.pictures, self.encoding
        form = encoding.shape, encoding.white, encoding.backbone, *encoding.pins.values()
        slots = [
            (pictures.memories[s], (form, p))
            for s, p in zip(pictures.store, pictures.place.tolist(), strict=True)
        ]
        if new := [row for row, (memory, key) in enumerate(slots) if key not in memory]:
            for row, values in zip(
                new, compute(replace(self, pictures=pictures[np.array(new)])), strict=True
            ):
                memory, key = slots[row]
                memory[key] = values
        return np.array([memory[key] for memory, key in slots])


def _spread(count: int, most: int) -> Ints:
    """Up to `most` places, evenly spaced over `count`."""
    return np.unique(np.linspace(0, count - 1, most).astype(int))


def _thumbnails(images: Floats) -> Floats:
    """(n, colours, height, width) to (n, 16): the mean grey of each block of a 4×4 grid."""
    side = THUMBNAIL_SIDE
    high, wide = images.shape[2] // side, images.shape[3] // side
    grey = images[:, :, : side * high, : side * wide].mean(axis=1, dtype=np.float64)
    return np.asarray(
        grey.reshape(-1, side, high, side, wide).mean(axis=(2, 4)).reshape(-1, side**2)
    )


def _correlations(thumbnails: Floats, pattern: Floats) -> Floats:
    own, usual = thumbnails - thumbnails.mean(axis=1, keepdims=True), pattern - pattern.mean()
    return np.asarray(own @ usual / (np.linalg.norm(own, axis=1) * np.linalg.norm(usual) + 1e-9))
