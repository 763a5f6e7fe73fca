"""Batches of public shape, in which each patient's own key gives their place.

Rounding depends on a batch's shape and on a row's place in it, and a network can magnify it without
limit. Here both follow from public facts and the patient's own data. So a patient's results have
the same bits whoever else is there. Imports no torch.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from protocols.arrays import Ints

SLOTS = (1, 2, 4, 8, 16)
MAX_ROWS_EACH = SLOTS[-1]


class Places:
    """Deals patients' rows into batches of `width` rows.

    A patient takes as many slots as they have rows, rounded up to a power of two, and shares batches
    with those who take as many. Patients with the same place wait for a later batch. So adding a
    patient adds at most one batch, and it is no larger than the others.

    Args:
        patient: Each row's patient.
        keys: A keyed hash of each row's patient.
        width: It must be public. If it is less than a patient's slots, they have a batch alone.
        packed: For some numbers of slots, a public width at which every place is known to round
            alike. Such patients fill those batches in order, so only the last has padding.

    Example:
        >>> places = Places(np.array([7, 8, 9, 9]), keys=np.array([1, 5, 0, 0]), width=4)
        >>> [batch.tolist() for batch in places.batches()]
        [[[-1], [0], [-1], [-1]], [[-1], [1], [-1], [-1]], [[2, 3], [-1, -1]]]
    """

    def __init__(
        self, patient: Ints, keys: Ints, width: int, packed: Mapping[int, int] = {}
    ) -> None:
        self._rows, self._width, self._packed = np.argsort(patient, kind="stable"), width, packed
        _, starts, counts = np.unique(patient[self._rows], return_index=True, return_counts=True)
        slots = 2 ** np.ceil(np.log2(counts.clip(max=MAX_ROWS_EACH))).astype(int)
        place = keys[self._rows[starts]] % (width // slots).clip(1)
        order = np.lexsort((place, slots))
        self._place, self._position = place[order].astype(int), np.argsort(order)
        self._starts, self._counts = starts[order], counts[order]
        self._padded: list[Ints] = []  # for each number of slots, its patients' rows
        for size in np.unique(slots):
            own, visits = order[slots[order] == size, None], np.arange(size)
            rows = self._rows.take(starts[own] + visits, mode="clip")
            self._padded.append(np.where(visits < counts[own], rows, -1))

    def __len__(self) -> int:
        """Return how many patients there are."""
        return len(self._position)

    def batches(self) -> Iterator[Ints]:
        """Yield every patient's rows, as (places, slots) indices with −1 for padding."""
        for table in self.tables(np.arange(len(self))):
            yield from table

    def tables(self, chosen: Ints, generator: np.random.Generator | None = None) -> Iterator[Ints]:
        """Yield the (batches, places, slots) rows of some patients, for each number of slots.

        Args:
            chosen: The patients to deal, numbered from 0 in the order of `patient`'s values.
            generator: Draws the rows of a patient who has over `MAX_ROWS_EACH`. Without it, they
                give their first.
        """
        positions, end = np.sort(self._position[chosen]), 0
        for padded in self._padded:
            first, end, slots = end, end + len(padded), padded.shape[1]
            own = positions[slice(*positions.searchsorted((first, end)))]
            if not len(own):
                continue
            rows = padded.take(own - first, 0)
            places = max(1, self._packed.get(slots, self._width) // slots)
            if generator is not None and slots == MAX_ROWS_EACH:
                for at in np.flatnonzero(self._counts[own] > slots):
                    visits = generator.choice(self._counts[own[at]], slots, replace=False)
                    rows[at] = self._rows[self._starts[own[at]] + visits]
            if slots in self._packed:
                turn, place = np.divmod(np.arange(len(own)), places)
            else:
                place = self._place[own]
                turn = np.arange(len(own)) - place.searchsorted(place)
            table = np.full((turn.max() + 1, places, slots), -1)
            table[turn, place] = rows
            yield table


def turns(groups: Ints) -> Ints:
    """Return how many earlier entries are in each one's group."""
    order, found = np.argsort(groups, kind="stable"), np.empty(len(groups), int)
    found[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return found
