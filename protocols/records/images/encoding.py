"""Bringing every image to the study's size, colours and range. Each is converted on its own."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from PIL import Image, ImageOps
from pydantic import Field, PositiveFloat

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.frozen import Frozen
from protocols.records.images.settings import LARGEST_SIDE, SMALLEST_SIDE, Backbone, Pins

if TYPE_CHECKING:
    from protocols.records.images.pictures import Pictures, Pixels

MAX_FEATURES = 800
LARGEST_WHITE = 1e30  # Within this factor of 1, dividing by white is finite in float32.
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

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.colours, self.height, self.width

    def rows(self, pictures: Pictures, *, lenient: bool = False) -> Images:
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

        for store, own in pictures.by_store():
            if not isinstance(store, np.ndarray):
                with ThreadPoolExecutor(os.cpu_count()) as threads:
                    list(threads.map(read, own))
            else:
                images[own] = self.encoding.converted(store[pictures.place[own]])
        return images
