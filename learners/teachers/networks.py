"""Each patient's whitened gradient of a network.

A network's arithmetic is not exact. But batches have a public shape, and a patient's own key gives
their place in one, so their gradient has the same bits whoever else is there. Crafted weights then
have no rounding to magnify.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from learners.devices import full_precision, upload
from learners.networks.network import Network
from learners.networks.places import MAX_ROWS_EACH, Places
from learners.networks.whitening import Gradient, Whitening, by_matrix, by_patient
from protocols.arrays import Floats, Ints, Rows

TINY = 1e-30
PATIENTS_A_PLACE = 20  # With fewer, the places fill unevenly and most of a batch is padding.

Errors = Callable[[Floats, Ints], Floats]
"""Returns the gradient at the (rows, outputs) logits of some rows, each from that row alone."""


def patient_gradients(
    network: Network,
    whitening: Sequence[Whitening],
    inputs: Rows,
    errors_of: Errors,
    *,
    rows: Ints,
    patient: Ints,
    keys: Ints,
    declared: int,
) -> Iterator[tuple[Ints, list[Gradient]]]:
    """Yield each batch's (patients, rows each) rows, with −1 for padding, and their gradients.

    Args:
        rows: The rows to vote on. A patient's first `MAX_ROWS_EACH` count.
        patient: The patient of each of `rows`.
        keys: A keyed hash of each one's patient.
        declared: About how many patients there are. It must be public.
    """
    width = min(declared // PATIENTS_A_PLACE, network.architecture.physical_batch)
    for places in Places(patient, keys, max(width, MAX_ROWS_EACH)).batches():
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
        gradients = batch_gradients(network, whitening, aligned, errors, patients=len(places))
        yield np.where(places < 0, -1, rows[places]), gradients


@full_precision()
def batch_gradients(
    network: Network,
    whitening: Sequence[Whitening],
    inputs: Tensor,
    errors: Callable[[Tensor], Tensor],
    *,
    patients: int,
) -> list[Gradient]:
    """Return the float64 gradients for one batch, whose `patients` each have as many rows."""
    logits, backward = network.differentiated(inputs)
    gradients = by_matrix(backward(errors(logits)), network.matrices, inputs.shape[1])
    parts = (whiten(each) for whiten, each in zip(whitening, gradients, strict=True))
    return _shortened([_length_first(*by_patient(part, patients)) for part in parts])


def _length_first(first: Tensor, second: Tensor | None = None) -> Gradient:
    """Return the gradient with all of its length in its first factor."""
    if second is None:
        return (first,)
    length = second.norm(dim=1, keepdim=True).clamp_min(TINY)
    return first * length, second / length


def _shortened(gradients: list[Gradient]) -> list[Gradient]:
    """Scale each patient's gradient down to length 1, so that it keeps its direction when rounded."""
    lengths = torch.cat([first.norm(dim=1, keepdim=True) for first, *_ in gradients], 1)
    scale = 1 / lengths.norm(dim=1, keepdim=True).clamp_min(1)
    for first, *_ in gradients:
        first *= scale
    return gradients
