"""Making the arrays' encoding from the pool, and comparing other arrays with it."""

import math
from collections import Counter

import numpy as np

from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.limits import check_limit
from protocols.records.arrays.encoding import (
    LARGEST_VALUE,
    MAX_AXES,
    MAX_CELLS,
    MAX_VALUES,
    ArrayEncoding,
)
from protocols.records.arrays.stored import Arrays
from protocols.records.arrays.summaries import MAX_GROUPS
from protocols.records.faults import Fault

SAMPLED_VALUES = 1 << 23
MAX_MODALITIES = 4  # A longer first or last axis of a volume is one of space.
USUAL_CELLS = 128  # over all channels
LONGEST_VECTOR, LONGEST_SMOOTH_VECTOR = MAX_CELLS, 256  # Each of their entries is a cell.
SMOOTH = 0.3  # the correlation of neighbouring entries
UNIT_RATIO = 8  # A record is this many times too large or too small in other units.


def fit_arrays(pool: Arrays, source: str) -> ArrayEncoding:
    """Return the encoding of the pool's commonest shape."""
    shapes = Counter(filter(None, (pool.shapes[number] for number in pool.store)))
    if not (shapes and math.prod(shape := shapes.most_common(1)[0][0])):
        raise InputError(f"{source} holds no array of numbers.")
    check_limit(math.prod(shape), MAX_VALUES, "values in a record's array", "Resample them.")
    check_limit(len(shape), MAX_AXES, "axes in a record's array", "Reshape them.")
    rows = np.flatnonzero(np.array([each == shape for each in pool.shapes])[pool.store])
    rows = rows[:: math.ceil(len(rows) * math.prod(shape) / SAMPLED_VALUES)]
    axis = _channel_axis(shape)
    sample = np.array([pool.pixels(row) for row in rows.tolist()], np.float64)
    sample = sample[:, None] if axis is None else np.moveaxis(sample, 1 + axis, 1)
    centre, spread = zip(*map(_scale, sample.swapaxes(0, 1)), strict=True)
    if max(*map(abs, centre), *spread) > LARGEST_VALUE:
        raise InputError(
            f"{source}: the arrays' values are beyond ±{LARGEST_VALUE:,.0f}. Store them in larger "
            "units, with NaN for a gap."
        )
    encoding = ArrayEncoding(
        names=pool.names,
        shape=shape,
        channel_axis=axis,
        centre=centre,
        spread=spread,
        cells=_cells(sample, columns=len(pool.names)),
    )
    sizes = encoding.sizes(pool[rows])
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 1
    return encoding.model_copy(update={"usual_size": float(f"{usual:.3g}")})


def array_faults(encoding: ArrayEncoding, arrays: Arrays, source: str) -> list[Fault]:
    """Return arrays of another shape than the pool's, and those that seem to be in other units."""
    shapes, sizes, size = arrays.shapes, encoding.sizes(arrays), encoding.usual_size
    misfits = np.array([each not in ((), encoding.shape) for each in shapes])[arrays.store]
    # An array of gaps has no size, and says nothing of units.
    other = (sizes > 0) & ((sizes > size * UNIT_RATIO) | (sizes < size / UNIT_RATIO))
    usual = (sizes > 0) & ~other
    text = (
        f"{source}: most arrays' values are far larger or smaller than the pool's, whose standard "
        f"deviation is about {np.median(encoding.spread):.3g}. Convert them to the pool's units."
    )
    found = [Fault(text, other, usual, stops=bool(other.sum() > 4 * usual.sum() + 4))]
    first = int(misfits.argmax()) if len(arrays) else None
    shape = () if first is None else shapes[arrays.store[first]]
    held = f"has the shape {shape}" if math.prod(shape) else "is no array of numbers of one shape"
    text = (
        f"{source}: the study reads arrays of shape {encoding.shape}, but {misfits.sum():,} records "
        f"have others. Record {(first or 0) + 1:,} {held}. Resample, pad or transpose them."
    )
    return [Fault(text, misfits, stops=bool(misfits.any())), *found]


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the shorter of the outer axes, if it can be one of leads or modalities."""
    axis = 0 if shape[0] <= shape[-1] else len(shape) - 1
    return axis if len(shape) == 2 or (len(shape) > 2 and shape[axis] <= MAX_MODALITIES) else None


def _scale(values: Floats) -> tuple[float, float]:
    """Return a channel's mean and standard deviation, which a few wild values do not move."""
    if not len(values := values[np.isfinite(values)]):
        return 0.0, 1.0
    tamed = values.clip(*np.quantile(values, [0.001, 0.999]))
    centre, spread = tamed.mean(), tamed.std() or values.std()
    return float(np.float32(centre)), float(f"{spread:.4g}") if spread > 1e-20 else 1.0


def _cells(sample: Floats, columns: int) -> tuple[int, ...]:
    """Return a grid for (records, channels, *sides). Each of the `columns` may hold a vector.

    A vector's entries stay apart. A long one whose neighbours are alike is a waveform instead.
    """
    channels, *sides = sample.shape[1:]
    if channels in (1, columns) and len(sides) == 1 and channels * sides[0] <= LONGEST_VECTOR:
        entries = np.nan_to_num(sample, posinf=0, neginf=0)
        entries = (entries - entries.mean(axis=0)) / (entries.std(axis=0) + 1e-30)
        short = channels * sides[0] <= LONGEST_SMOOTH_VECTOR
        if short or np.mean(entries[..., 1:] * entries[..., :-1]) < SMOOTH:
            return (sides[0],)
    each = round((USUAL_CELLS / min(channels, MAX_GROUPS)) ** (1 / len(sides)))
    return tuple(min(side, each) for side in sides)
