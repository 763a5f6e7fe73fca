"""Each patient's graded votes for a network: their whitened gradient, or their verdict on it.

A network's arithmetic is not exact. But batches have a public shape, and either every place in one
is known to round alike or a patient's own key gives their place. So their votes have the same bits
whoever else is there, and crafted weights have no rounding to magnify. What is summed after the
network is whole numbers. With the cross-entropy as the loss, nothing here waits for the device.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from learners.architecture import Architecture
from learners.devices import CPU, full_precision, upload
from learners.engine.loader import Loader
from learners.examples import Examples, made_up
from learners.networks.lookup import build
from learners.networks.network import WHOLE_VECTORS, Batch, Network
from learners.networks.places import MAX_ROWS_EACH, SLOTS, Places
from learners.networks.whitening import Gradient, Whitening, by_matrix, by_patient
from learners.plugins import failures_explained
from protocols.arrays import Bools, Floats, Ints
from protocols.errors import InputError
from protocols.study.methods.networks import CHECKS, MAX_RANK

TINY = 1e-30
PATIENTS_A_PLACE = 20  # With fewer, keyed places fill unevenly and most of a batch is padding.
GPU_ROWS = 640  # in a packed batch
PHYSICAL_BATCHES = 4  # in a packed batch, at the most
SPARE_ROWS = 1.05  # for a hospital that is a little larger than it declares
LENGTH_STEPS, VERDICT_STEPS, LARGEST_TERM = 2**10, 2**24, 2**10


class Queries(NamedTuple):
    """The `whitening` of each weight matrix, and what a judge's two votes are multiplied by."""

    whitening: Sequence[Whitening]
    judging: Tensor


@dataclass(frozen=True, kw_only=True)
class Voters:
    """The `rows` that vote, with each one's `patient` and a keyed hash of that patient.

    `judges` marks, among all the examples, those who judge the network and do not teach it.
    `replaced` has each example's logits, among its `offsets`, that the network stands in for.
    `declared` is about how many patients there are, and `most_rows` about how many rows one has.
    Both must be public.
    """

    rows: Ints
    patient: Ints
    keys: Ints
    judges: Bools
    replaced: Floats
    declared: int
    most_rows: int = 1


def patient_votes(
    network: Network, queries: Queries, examples: Examples, voters: Voters
) -> Iterator[tuple[Ints, list[Gradient]]]:
    """Yield one row of each patient in a batch, with −1 for padding, and their float64 votes.

    The last block holds the verdicts. A patient's first `MAX_ROWS_EACH` rows count.
    """
    model, rows = network.architecture, np.append(voters.rows, -1)
    narrow = max(MAX_ROWS_EACH, min(voters.declared // PATIENTS_A_PLACE, model.physical_batch))
    wide = _packed_width(network, voters.declared)
    trial = _Trial(tuple((each.left.shape[1], each.right.shape[1]) for each in queries.whitening))
    usual = (slots for slots in SLOTS if slots < 2 * voters.most_rows)
    packed = {slots: wide for slots in usual if network.rounds_alike(wide, slots, trial)}
    loader, unused = Loader(model, examples, network.device), np.random.default_rng(0)
    for places in Places(voters.patient, voters.keys, narrow, packed).batches():
        own = rows[places]
        judges = upload(voters.judges[own[:, :1]], network.device, np.bool_)
        # As in the batch, a patient is padded with a row of their own.
        padded, batch = np.where(own < 0, own[:, :1], own).ravel(), loader.by_patient(own, unused)
        replaced = upload(voters.replaced[padded], network.device)
        yield own[:, 0], _votes(network, queries, batch, judges, replaced)[1]


@full_precision()
def _votes(
    network: Network, queries: Queries, batch: Batch, judges: Tensor, replaced: Tensor | float = 0
) -> tuple[Tensor, list[Gradient]]:
    """Return a batch's logits and its patients' votes. `judges` is a (patients, 1) mask."""
    patients, size = len(judges), batch.inputs.shape[1]
    # The copy is aligned in memory alike every time, which some kernels' rounding turns on.
    logits, backward = network.differentiated(batch.inputs.clone())
    correction = (logits - replaced).nan_to_num()
    before, after = (-network.residuals(each, batch) for each in (0 * correction, correction))
    terms = torch.stack([before, before - after], 3) * correction[..., None] * queries.judging
    whole = (terms.double().nan_to_num().clamp(-LARGEST_TERM, LARGEST_TERM) * VERDICT_STEPS).round()
    by_row = (whole.sum(2) / VERDICT_STEPS).clamp(-1, 1)
    verdicts = by_row.view(patients, -1, CHECKS).sum(1) * judges
    errors = after.reshape(patients, -1).masked_fill(judges, 0).view(logits.shape)
    gradients = by_matrix(backward(errors), network.matrices, size)
    parts = (whiten(each) for whiten, each in zip(queries.whitening, gradients, strict=True))
    blocks = _shortened([_length_first(*by_patient(own, patients)) for own in parts])
    return logits, [*blocks, (verdicts,)]


def made_up_votes(
    network: Network, examples: Examples, rows: Ints, *, declared: int, most_rows: int = 1
) -> Iterator[tuple[Ints, list[Gradient]]]:
    """Return `patient_votes` on random queries, where each of the `rows` is a patient who teaches."""
    ranks = [(min(MAX_RANK, o - 1), min(MAX_RANK, i - 1)) for o, i in network.matrices]
    voters = Voters(
        rows=rows,
        patient=rows,
        keys=rows,
        judges=np.zeros(len(examples.inputs), bool),
        replaced=np.zeros((len(examples.inputs), network.architecture.outputs)),
        declared=declared,
        most_rows=most_rows,
    )
    return patient_votes(network, _random_queries(network, ranks), examples, voters)


def check_votes(
    architecture: Architecture, *, declared: int, most_rows: int, device: torch.device
) -> None:
    """Cast votes on made-up rows, in the batches of a hospital of that size, and explain a failure."""
    examples = made_up(architecture, 1)
    with failures_explained(architecture):
        network, rows = build(architecture, device), np.arange(len(examples.inputs))
        assert isinstance(network, Network)
        votes = made_up_votes(network, examples, rows, declared=declared, most_rows=most_rows)
        for own, blocks in votes:
            present = torch.from_numpy(own >= 0)
            if not all(first.cpu()[present].isfinite().all() for first, *_ in blocks):
                raise InputError(
                    f"The model {architecture.name!r} gives no finite gradient for one made-up row "
                    "at a time, so it would learn nothing. It must work under torch.func.grad."
                )


@dataclass(frozen=True)
class _Trial:
    """All of a batch's votes, under random queries with these `ranks`."""

    ranks: tuple[tuple[int, int], ...]

    def __call__(self, network: Network, batch: Batch) -> list[Tensor]:
        teachers = batch.weights.new_zeros(batch.inputs.shape[1] // batch.rows_each, 1).bool()
        logits, blocks = _votes(network, _random_queries(network, self.ranks), batch, teachers)
        return [logits, *(factor for block in blocks for factor in block)]


def _random_queries(network: Network, ranks: Sequence[tuple[int, int]]) -> Queries:
    generator = np.random.default_rng(0)

    def drawn(*shape: int) -> Tensor:
        return upload(generator.normal(0, shape[0] ** -0.5, shape), network.device).clone()

    whitening = [
        Whitening(drawn(outputs, left), drawn(inputs, right), drawn(inputs))
        for (outputs, inputs), (left, right) in zip(network.matrices, ranks, strict=True)
    ]
    return Queries(whitening, drawn(CHECKS))


def _packed_width(network: Network, declared: int) -> int:
    """Return the width of the fewest equal batches that hold the patients, at a row each."""
    model = network.architecture
    most = max(model.spec.voting_width, 0 if network.device == CPU else GPU_ROWS)
    most = min(most, PHYSICAL_BATCHES * model.physical_batch)
    room, step = SPARE_ROWS * declared, 2 * WHOLE_VECTORS  # Each distinct width costs a trial.
    return step * math.ceil(room / math.ceil(room / most) / step)


def _length_first(first: Tensor, second: Tensor | None = None) -> Gradient:
    """Return the gradient with nearly all of its length in its first factor."""
    if second is None:
        return (first,)
    step = second.abs().amax(1, keepdim=True).clamp_min(TINY) / LENGTH_STEPS
    length = step * (second / step).round().square().sum(1, keepdim=True).sqrt().round()
    return first * length, second / length.clamp_min(TINY)


def _shortened(gradients: list[Gradient]) -> list[Gradient]:
    """Scale each patient's entries down to 1, so that they keep their direction when rounded."""
    ends = [end(1, keepdim=True) for first, *_ in gradients for end in (first.amin, first.amax)]
    scale = 1 / torch.cat(ends, 1).abs().amax(1, keepdim=True).clamp_min(1)
    for first, *_ in gradients:
        first *= scale
    return gradients
