"""Finding columns that state one fact twice. No release can tell their effects apart."""

from collections.abc import Sequence

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.records.encode.table import Category, Number
from student.effects.moves import Move

SAME = 0.97  # the share of a term's variance that other columns explain
MAX_TERMS, ROWS_FOR_A_TERM = 4, 20  # More terms than this could explain one by chance.
MAX_ROWS = 3_000


def twins(
    columns: Sequence[Number | Category], pool: Floats, asked: Sequence[Sequence[Move]]
) -> list[list[str]]:
    """Return, for each move in turn, the other columns that all but determine what it changes.

    `pool` is (rows, columns), `parsed`. Most moves have none.
    """
    pool = pool[:: 1 + len(pool) // MAX_ROWS]
    blocks = [_terms(*each) for each in zip(columns, pool.T, strict=True)]
    sizes = [each.shape[1] for each in blocks]
    owners, starts = np.repeat(np.arange(len(columns)), sizes), np.cumsum([0, *sizes])
    terms = np.hstack(blocks)
    terms -= terms.mean(axis=0)
    terms /= np.linalg.norm(terms, axis=0).clip(1e-9)
    gram, most = terms.T @ terms, int(np.clip(len(pool) // ROWS_FOR_A_TERM, 1, MAX_TERMS))
    found = []
    for at, (column, moves) in enumerate(zip(columns, asked, strict=True)):
        for move in moves:
            own = move.values if isinstance(column, Category) else range(sizes[at])
            others = (_explaining(gram, starts[at] + int(k), owners != at, most) for k in own)
            found.append(
                [columns[k].name for k in np.unique(owners[next(filter(None, others), [])])]
            )
    return found


def _terms(column: Number | Category, values: Floats) -> Floats:
    """Return a flag for each category, or a number's values and their ranks."""
    if isinstance(column, Category):
        return np.asarray(values[:, None] == np.arange(column.flags + 1), float)
    known = np.sort(values[~np.isnan(values)])
    if not len(known) or known[0] == known[-1]:
        return np.zeros((len(values), 1))
    ranks = sum(np.searchsorted(known, values, side) for side in ("left", "right"))
    centred = np.column_stack([np.nan_to_num(values) - known.mean(), ranks - len(known)])
    return np.where(np.isnan(values)[:, None], 0, centred)


def _explaining(gram: Floats, target: int, usable: Bools, most: int) -> list[int]:
    """Return the few terms that explain the `target`, by forward selection, or none if none do."""
    left, covariances = gram.diagonal().copy(), gram[target].copy()
    chosen, basis = list[int](), np.zeros((0, len(gram)))
    if not left[target] > SAME:  # It does not vary.
        return []
    while len(chosen) < most:
        gains = np.where(usable & (left > 1e-6), covariances**2 / left.clip(1e-6), 0)
        if not gains[best := int(gains.argmax())]:
            break
        direction = (gram[best] - basis[:, best] @ basis) / np.sqrt(left[best])
        chosen, basis = [*chosen, best], np.vstack([basis, direction])
        left -= direction**2
        covariances -= direction * direction[target]
        if left[target] < 1 - SAME:
            return chosen
    return []
