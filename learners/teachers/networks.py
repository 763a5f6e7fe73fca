"""The sum of patients' clipped gradients of a network, as integers.

A network's arithmetic is not exact, so two things keep one patient's effect within `CLIP`.

- A patient's gradient has the same bits whoever else is there. Batches have a public shape, and the
  patient's own key gives their place in one. So crafted weights have no rounding to magnify.
- Gradients are clipped to `VOTE_LENGTH` and summed in float64. For n patients that errs by at most
  n (n / 16 + 2,048) 2^−53 in norm, which is under 0.003 at the limit of 20 million rows. Rounding
  the total moves it by under 0.001. Both apply with and without the patient, and 0.01 covers them.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from learners.devices import full_precision
from learners.engine.loader import upload
from learners.networks.clipping import clipped_sums
from learners.networks.network import Network
from learners.networks.whitening import Whitening, by_matrix, by_patient
from learners.prediction import turns
from protocols.arrays import Floats, Ints, Rows
from protocols.study.steps import CLIP

VOTE_LENGTH = 0.99
MIN_PLACES = 16
PATIENTS_A_PLACE = 20  # With fewer, the places fill unevenly and most of a batch is padding.
MAX_ROWS_EACH = 16

Errors = Callable[[Floats, Ints], Floats]
"""Returns the gradient at the (rows, outputs) logits of some rows, each from that row alone."""


@full_precision()
def network_votes(
    network: Network,
    whitening: Sequence[Whitening],
    inputs: Rows,
    errors_of: Errors,
    *,
    rows: Ints,
    patient: Ints,
    keys: Ints,
    declared: int,
) -> Ints:
    """Return the sum of each patient's whitened and clipped gradient, in units of 1 / `CLIP`.

    Args:
        rows: The rows to vote on. A patient's first `MAX_ROWS_EACH` count.
        patient: The patient of each of `rows`.
        keys: A keyed hash of each one's patient.
        declared: About how many patients there are. It must be public.
    """
    width = min(declared // PATIENTS_A_PLACE, network.architecture.physical_batch)
    total = network.start.new_zeros(len(network.start), dtype=torch.float64)
    for places in _batches(patient, keys, width):
        filled = np.flatnonzero(places >= 0)
        own = rows[places.flat[filled]]
        batch = np.zeros((1, places.size, *network.architecture.input_shape), np.float32)
        batch[0, filled] = inputs[own]

        def errors(logits: Tensor, filled: Ints = filled, own: Ints = own) -> Tensor:
            found = np.zeros(logits.shape, np.float32)
            found[0, filled] = errors_of(logits.cpu().numpy()[0, filled], own)
            return upload(found, network.device).clone()

        # The copy is aligned in memory alike every time, which some kernels' rounding turns on.
        aligned = upload(batch, network.device).clone()
        total += batch_votes(network, whitening, aligned, errors, patients=len(places))
    return np.asarray(np.rint(total.cpu().numpy() * CLIP), np.int64)


def batch_votes(
    network: Network,
    whitening: Sequence[Whitening],
    inputs: Tensor,
    errors: Callable[[Tensor], Tensor],
    *,
    patients: int,
) -> Tensor:
    """Return the float64 sum for one batch, whose `patients` each have as many rows."""
    logits, backward = network.differentiated(inputs)
    gradients = by_matrix(backward(errors(logits)), network.matrices, inputs.shape[1])
    parts = [
        by_patient(whiten(each), patients)
        for whiten, each in zip(whitening, gradients, strict=True)
    ]
    return torch.cat([each.flatten() for each in clipped_sums(parts, patients, VOTE_LENGTH)])


def _batches(patient: Ints, keys: Ints, width: int) -> Iterator[Ints]:
    """Yield (places, rows each) indices of `patient`, with −1 for padding.

    Patients are grouped by their own number of rows, rounded up to a power of two.
    """
    visit, counts = turns(patient), np.bincount(patient)[patient]
    sizes = 2 ** np.ceil(np.log2(counts.clip(max=MAX_ROWS_EACH))).astype(int)
    for size in np.unique(sizes).tolist():
        own, places = (
            np.flatnonzero((sizes == size) & (visit < size)),
            max(MIN_PLACES, width // size),
        )
        _, first, owner = np.unique(patient[own], return_index=True, return_inverse=True)
        place = keys[own[first]] % places
        turn = turns(place)
        table = np.full((turn.max() + 1, places, size), -1)
        table[turn[owner], place[owner], visit[own]] = own
        yield from table
