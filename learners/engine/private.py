"""DP-SGD on a stack of models, with the patient as the unit: Abadi et al. 2016, algorithm 1."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from learners.devices import full_precision, upload
from learners.engine.loader import Loader
from learners.engine.optimizer import optimize
from learners.examples import Progress
from learners.networks.modules import seeded
from learners.networks.network import Batch, Network
from learners.settings import PrivateTraining
from protocols.arrays import Bools, Ints
from protocols.privacy.noise import Entropy, gradient_grid, gradient_noise, poisson_sample
from protocols.privacy.releases import DpSgd

NOISE_DRAWN_AHEAD = 2**18


class Sampler:
    """Draws one model's patients, and lays out their rows."""

    def __init__(
        self, shard: Ints, patient: Ints | None, training: PrivateTraining, entropy: Entropy
    ) -> None:
        owners = shard if patient is None else patient[shard]
        order = np.argsort(owners, kind="stable")
        self.rows = shard[order]
        _, self.starts, self.counts = np.unique(
            owners[order], return_index=True, return_counts=True
        )
        # Patients are batched by their number of rows, padded to a power of two.
        self.slots = np.minimum(2 ** np.ceil(np.log2(self.counts)).astype(int), training.most_rows)
        self.slot_sizes = np.unique(self.slots).tolist()
        self.release = training.release
        self.sampling, self.choices = entropy.stream("sampling"), entropy.stream("rows")

    def draw(self) -> dict[int, tuple[Ints, Bools]]:
        """For each number of slots, the (patients, slots) rows, and which of them are real."""
        sampled = poisson_sample(self.release, len(self.starts), self.sampling)
        if len(self.starts) == len(self.rows) > 0:  # Each patient has one row.
            return {1: (self.rows[sampled, None], np.ones((len(sampled), 1), bool))}
        groups = {}
        for slots in self.slot_sizes:
            group = sampled[self.slots[sampled] == slots]
            counts, offsets = self.counts[group, None], np.tile(np.arange(slots), (len(group), 1))
            real = offsets < counts
            for crowded in np.flatnonzero(counts > slots):
                offsets[crowded] = self.choices.choice(counts[crowded, 0], slots, replace=False)
            groups[slots] = self.rows[self.starts[group, None] + offsets * real], real
        return groups


def train_private_stack(
    network: Network,
    loader: Loader,
    shards: Sequence[Ints],
    training: PrivateTraining,
    *,
    entropies: Sequence[Entropy],
    progress: Progress,
) -> Tensor:
    """The weights of one model for each of `shards`, each with randomness of its own."""
    samplers = [
        Sampler(shard, loader.examples.patient, training, entropy)
        for shard, entropy in zip(shards, entropies, strict=True)
    ]
    steps = (physical_batches(loader, samplers, training) for _ in range(training.release.steps))
    with seeded(int(entropies[0].stream("dropout").integers(2**63)), network.device):
        return noisy_descent(network, iter(steps), training, entropies=entropies, progress=progress)


@full_precision()
def noisy_descent(
    network: Network,
    steps: Iterator[Iterable[Batch]],
    training: PrivateTraining,
    *,
    entropies: Sequence[Entropy],
    progress: Progress,
) -> Tensor:
    """Descend along noisy sums of clipped gradients. A step without a batch is noise alone.

    Each sum is noised in float64, and the optimiser sees it only as rounded to a public grid.
    """
    release, grid = training.release, gradient_grid(training.release)
    noises = _noises(release, len(network.start), entropies, network.device)

    def gradient_at(stack: Tensor) -> Tensor:
        total = next(noises)
        for batch in next(steps):
            total += network.gradient(stack, batch, release.clip)
        return total.div_(grid).round_().float().mul_(grid / training.expected_batch)

    return optimize(
        network,
        gradient_at,
        training.optimizer,
        models=len(entropies),
        steps=release.steps,
        progress=progress,
    )


def physical_batches(
    loader: Loader, samplers: Sequence[Sampler], training: PrivateTraining
) -> Iterator[Batch]:
    """One step's sample, in parts that fit memory and never split a patient.

    A stack's parts have a public width, so that one model's sample cannot alter another's rounding.
    """
    draws = [sampler.draw() for sampler in samplers]
    streams = [sampler.choices for sampler in samplers]
    most = training.physical_batch
    if len(samplers) > 1:
        most = min(most, math.ceil(training.expected_batch + 3 * training.expected_batch**0.5))
    for slots in sorted({slots for draw in draws for slots in draw}):
        width = max(1, most // slots)
        longest = max(len(draw[slots][0]) for draw in draws if slots in draw)
        for first in range(0, longest, width):
            shape = len(draws), width if len(draws) > 1 else min(width, longest - first), slots
            rows, real = np.zeros(shape, np.int64), np.zeros(shape, bool)
            for model, draw in enumerate(draws):
                if slots in draw:
                    own_rows, own_real = (each[first : first + width] for each in draw[slots])
                    rows[model, : len(own_rows)], real[model, : len(own_real)] = own_rows, own_real
            flat = len(draws), -1
            yield loader.batch(rows.reshape(flat), real.reshape(flat), streams, rows_each=slots)


def _noises(
    release: DpSgd, size: int, entropies: Sequence[Entropy], device: torch.device
) -> Iterator[Tensor]:
    """Each step's (models, size) noise, drawn on the host many steps at a time."""
    streams = [entropy.stream("noise") for entropy in entropies]
    ahead = max(1, NOISE_DRAWN_AHEAD // size)
    for first in range(0, release.steps, ahead):
        shape = min(ahead, release.steps - first), size
        drawn = [gradient_noise(release, shape, stream) for stream in streams]
        yield from upload(np.stack(drawn, 1), device, np.float64)
