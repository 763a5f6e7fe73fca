"""Making the images' encoding from the pool, and comparing other images with what it shows."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

import numpy as np

from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.records.faults import Fault
from protocols.records.images.backbones import PRETRAINED, SMALLEST_INPUT
from protocols.records.images.encoding import MAX_FEATURES, ImageEncoding
from protocols.records.images.pictures import ImageFiles, Pictures
from protocols.records.images.settings import LARGEST_SIDE, SMALLEST_SIDE, ImageSettings, Pins

PAPER_SIDE = 256  # Suriyakumar, Papernot, Goldenberg and Ghassemi 2021, appendix B.2
SMALLEST_FOR_PRETRAINED = 96
POOL_SAMPLE = 64
THUMBNAIL_SIDE, MIN_TO_JUDGE = 4, 8
LEAST_KEPT = 0.5  # of an image's area
MAX_NAMED = 5  # of the files that cannot be read


def fit_images(pool: Pictures, settings: ImageSettings, pins: Pins | None = None) -> ImageEncoding:
    """The pool's own size if that is uniform and at most 256×256, and else 256×256.

    Where a square would crop away most of the pool's usual image, its proportions are kept.
    """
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
        usual = np.median(list(sizes.elements()), axis=0)
        if not settings.image_size and _kept_share(usual, (height, width)) < LEAST_KEPT:
            height, width = _in_proportion(usual, height, least)
    whites = [2**bits - 1 for bits in (1, 8, 10, 12, 14, 16)]
    top = max(brightest, default=0)
    white = next((each for each in whites if top <= 1.001 * each), top) if brightest else None
    colours: Literal[1, 3] = 3 if 10 * coloured > sizes.total() else 1
    most = (
        min(MAX_FEATURES, PRETRAINED[settings.backbone].width)
        if settings.backbone != "pool"
        else MAX_FEATURES
    )
    encoding = ImageEncoding(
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


def _in_proportion(size: Floats, side: int, least: int) -> tuple[int, int]:
    """Return a size in the same proportions, with at most the area of a square of 256."""
    if size.min() < SMALLEST_SIDE or size.max() * least > size.min() * LARGEST_SIDE:
        raise InputError(
            f"The images are strips of {size[0]:.0f}×{size[1]:.0f}, which would lose most of their "
            "values. Give signals such as an ECG to fedpate.array_records, or name them arrays in a "
            ".npz. To crop them to squares all the same, use --image-size."
        )
    short = max(least, min(side, PAPER_SIDE * np.sqrt(size.min() / size.max())))
    height, width = np.rint(size * short / size.min()).clip(max=LARGEST_SIDE).astype(int).tolist()
    return height, width


def _kept_share(size: Sequence[int] | Floats, cropped: Sequence[int]) -> float:
    """Return the share of an image that is left when it is cropped to other proportions."""
    ratio = size[0] * cropped[1] / (size[1] * cropped[0])
    return float(min(ratio, 1 / ratio))


def cropped_images(encoding: ImageEncoding, pictures: Pictures, source: str) -> list[str]:
    """Return a doubt if some of a sample of the images lose most of their area."""
    sizes = []
    for row in _spread(len(pictures), POOL_SAMPLE) if len(pictures) else ():
        with suppress(InputError):
            sizes.append(pictures.pixels(row).shape[:2])
    if not (lost := [own for own in sizes if _kept_share(own, encoding.shape[1:]) < LEAST_KEPT]):
        return []
    return [
        f"{source}: {len(lost)} of {len(sizes)} sampled images, such as one of {lost[0][0]}×"
        f"{lost[0][1]}, lose most of their area when they are cropped to the study's "
        f"{encoding.height}×{encoding.width}. Pad them to those proportions, or give signals as arrays."
    ]


def image_faults(
    encoding: ImageEncoding, pictures: Pictures, *, files: bool = True, every: bool = False
) -> list[Fault]:
    """Return the files that cannot be read, and pixels unlike the pool's in range or in sign.

    Pixels are judged on a sample of each store, or on `every` image. Unless `files` is set, only
    that sample is opened: any other file that cannot be read is named when it is needed.
    """
    errors: dict[int, str] = {}
    measures = np.full((len(pictures), 3 + THUMBNAIL_SIDE**2), np.nan)

    def examine(row: int, judged: bool) -> None:
        try:
            pixels = pictures.pixels(row)
        except InputError as error:
            errors[row] = str(error)
            return
        if judged:
            thumbnail = _thumbnails(encoding.converted(pixels[None]))[0]
            measures[row] = pixels.min(), pixels.max(), encoding.white_of(pixels), *thumbnail

    judged, opened = np.full((2, len(pictures)), every)
    for store, own in pictures.by_store():
        judged[own[_spread(len(own), 2 * MIN_TO_JUDGE)]] = True
        opened[own] = files and isinstance(store, ImageFiles)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(examine, np.flatnonzero(judged | opened), judged[judged | opened]))
    unread, found = np.isin(np.arange(len(pictures)), list(errors)), []
    if files:
        found = [Fault(errors[row], unread) for row in sorted(errors)[:MAX_NAMED]]
        if (more := len(errors) - MAX_NAMED) > 0:
            found.append(Fault(f"{more:,} more images cannot be read.", unread))
    for _, own in pictures.by_store():
        rows = np.isin(np.arange(len(pictures)), own) & judged & ~unread
        found += _unlike_the_pool(encoding, measures, rows) if rows.any() else []
    return found


def _unlike_the_pool(encoding: ImageEncoding, measures: Floats, rows: Bools) -> list[Fault]:
    """Judge some rows, whose `measures` are the least and most pixel, white, and a thumbnail."""
    (low, high, white), thumbnails = measures.T[:3], measures[:, 3:]
    brightness, usual = thumbnails.mean(axis=1), encoding.brightness or 0
    mean, enough = brightness[rows].mean(), rows.sum() >= MIN_TO_JUDGE
    outside = rows & ~((-0.05 * white <= low) & (high <= 1.05 * white))
    dim = rows & (high <= white / 4)
    dark = dim & (brightness < usual / 3)
    too_dark = mean < usual / (3 if enough else 10) and dim[rows].all()
    text = (
        f"The images' pixels run from {low[rows].min():g} to {high[rows].max():g}, but the study "
        f"expects 0 to {white[rows].max():g}. Rescale them to that bit depth, or store them as "
        "8-bit integers."
    )
    found = [Fault(text, outside, stops=outside.any()), Fault(text, dark, rows & ~dark, too_dark)]
    if encoding.brightness is None:
        return found
    if encoding.pattern:
        alike = _correlations(thumbnails, np.array(encoding.pattern))
        inverted = bool(np.mean(alike[rows] < (-0.3 if enough else -0.8)) >= 0.7)
    else:  # Only a pool that is clearly dark or light tells anything.
        alike = (brightness - 0.5) / (usual - 0.5) if abs(usual - 0.5) > 0.2 else 0 * brightness
        inverted = enough and abs(usual - 0.5) > 0.2 and abs(mean + usual - 1) < 0.1
    text = "The images are light where the pool's are dark, as DICOM's MONOCHROME1 is. Invert them."
    stops = bool(inverted and not (outside.any() or too_dark))
    return [*found, Fault(text, rows & (alike < -0.3), rows & (alike > 0.3), stops)]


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
