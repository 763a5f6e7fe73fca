"""Records that are made up from a public encoding alone, on which a hospital rehearses its work."""

import math

import numpy as np
import pandas as pd

from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Category, Number
from protocols.records.records import Records

#: Records share this many images or arrays, so that any number of them fit in memory.
DISTINCT_IMAGES = 64
#: The most events, or distinct values of arrays, that all the records have together.
MAX_VALUES = 1 << 24


def made_up_records(encoding: Encoding, rows: int, generator: np.random.Generator) -> Records:
    """Return `rows` records with the encoding's columns, and any events, images or arrays."""
    columns = {each.name: _cells(each, rows, generator) for each in encoding.static.columns}
    coded = encoding.tokens.columns if encoding.tokens else []
    columns = {name: np.full(rows, "made up", object) for name in coded} | columns
    table, source = pd.DataFrame(columns, index=range(rows)), "The made-up records"
    if events := encoding.events:
        from protocols.records.hourly import Hourly, packed, slot

        names = [each.name for each in events.variables]
        sizes = rows, len(names), int(slot(events.window) - slot(-events.lookback))
        count = min(MAX_VALUES, rows * len(names) * events.window)
        record, variable, hour = (generator.integers(max(size, 1), size=count) for size in sizes)
        values = generator.random(count, "f4")
        return Records(
            table, source, Hourly.of(rows, names, packed(record, variable, hour), values)
        )
    if images := encoding.images:
        from protocols.records.images.pictures import Pictures

        shape = DISTINCT_IMAGES, images.height, images.width, images.colours
        stack = generator.integers(256, size=shape, dtype=np.uint8)
        return Records(table, source, pictures=Pictures.repeating(stack, rows))
    if arrays := encoding.arrays:
        from protocols.records.arrays.stored import Arrays

        count = min(DISTINCT_IMAGES, max(1, MAX_VALUES // math.prod(arrays.shape)))
        stack = arrays.unscaled(generator.standard_normal((count, *arrays.shape), np.float32))
        return Records(table, source, arrays=Arrays.repeating(stack, rows))
    return Records(table, source)


def _cells(column: Number | Category, rows: int, generator: np.random.Generator) -> np.ndarray:
    if isinstance(column, Category):
        return generator.choice(np.array(column.categories, object), rows)
    places = generator.uniform(0, len(column.knots) - 1, rows)
    return np.asarray(np.interp(places, np.arange(len(column.knots)), column.knots))
