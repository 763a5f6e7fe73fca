"""DP-SGD with the patient as the unit: Abadi et al. 2016, algorithm 1.

Two things keep one patient's effect on a step within the clip C, times the 1 + 2^−10 that the noise
allows for.

- A patient's float32 gradient has the same bits whoever else is there, however much the network
  magnifies rounding. Batches have a public shape. They are packed if the network `rounds_alike` in
  every place on this machine, and otherwise a patient's key gives their place. An `exact` network
  has no rounding to magnify, so it needs no padding either.
- Those gradients are clipped and summed in float64. Say that n patients are sampled, and that each
  one's gradient is held as d numbers. Their norm errs by under (d / 2 + 8) 2^−53 of itself. No term
  goes through more than 2^14 additions: 2,048 in a partial sum, `SUMS_IN_A_BLOCK` in a block, and
  2^13 between blocks. So the sum errs by under n C (d / 2 + 2^14) 2^−53 (Higham 2002, section 4.2).
  With and without the patient, that comes to under 2^−10 C for n ≤ 2^25 and n d ≤ 2^42.
"""

import math
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import islice

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from learners.devices import full_precision, upload
from learners.engine.loader import Loader
from learners.engine.optimizer import optimize
from learners.networks.clipping import clipped_sums
from learners.networks.modules import seeded
from learners.networks.network import WHOLE_VECTORS, Network
from learners.networks.places import SLOTS, Places
from learners.settings import PrivateTraining
from protocols.arrays import Ints
from protocols.privacy.noise import Entropy, gradient_grid, gradient_noise, poisson_sample
from protocols.privacy.releases import DpSgd

NOISE_DRAWN_AHEAD = 2**18
SUMS_IN_A_BLOCK = 2**12

Sample = Iterable[Ints]
"""One step's rows, as (places, slots) batches with −1 for padding."""


def train_privately(
    network: Network, loader: Loader, shard: Ints, training: PrivateTraining, entropy: Entropy
) -> Tensor:
    """Return the weights of a model that learns from the rows in `shard`."""
    patient, augmented = loader.examples.patient, loader.examples.augment is not None
    drawn = samples(network, patient, shard, training, entropy, augmented=augmented)
    with seeded(int(entropy.stream("dropout").integers(2**63)), network.device):
        return noisy_descent(network, loader, drawn, training, entropy)


def samples(
    network: Network,
    patient: Ints | None,
    shard: Ints,
    training: PrivateTraining,
    entropy: Entropy,
    *,
    augmented: bool = False,
) -> Iterator[Sample]:
    """Yield each step's Poisson sample of the patients in `shard`, given every row's `patient`.

    Rows that will be `augmented` keep their places, since that arithmetic is not the network's.
    """
    owners = np.arange(len(shard)) if patient is None else patient[shard]
    exact = network.exact and not augmented
    width = min(network.private_width, training.physical_batch)
    # Every number of slots is tried, so that the time shows nothing of which ones occur.
    widths = {1: _full_width(training)} | dict.fromkeys(() if patient is None else SLOTS[1:], width)
    if exact:
        packed = dict.fromkeys(SLOTS, training.physical_batch)
    else:
        tried = {} if augmented else widths
        packed = {slots: rows for slots, rows in tried.items() if network.rounds_alike(rows, slots)}
    places, rows = Places(owners, _keys(owners, entropy), width, packed), np.append(shard, -1)
    sampling, choices = entropy.stream("sampling"), entropy.stream("rows")
    while True:
        tables = places.tables(poisson_sample(training.release, len(places), sampling), choices)
        batches = [batch for table in tables for batch in rows[table]]
        yield [batch[batch[:, 0] >= 0] for batch in batches] if exact else batches


def _full_width(training: PrivateTraining) -> int:
    """Return the width of the fewest equal batches that hold nearly any sample, at a row each."""
    room = training.expected_batch + 2 * math.sqrt(training.expected_batch)
    even = room / math.ceil(room / training.physical_batch)
    return min(training.physical_batch, WHOLE_VECTORS * math.ceil(even / WHOLE_VECTORS))


@full_precision()
def noisy_descent(
    network: Network,
    loader: Loader,
    drawn: Iterator[Sample],
    training: PrivateTraining,
    entropy: Entropy,
) -> Tensor:
    """Descend along noisy sums of clipped gradients. A step without patients is noise alone.

    Each sum is noised in float64, and the optimiser sees it only as rounded to a public grid.
    """
    release, grid = training.release, gradient_grid(training.release)
    noises = _noises(release, len(network.start), entropy.stream("noise"), network.device)
    augmenting = entropy.stream("augmentation")

    def gradient_at(stack: Tensor) -> Tensor:
        total = clipped_total(network, stack, loader, next(drawn), release.clip, augmenting)
        total += next(noises)
        return total.div_(grid).round_().float().mul_(grid / training.expected_batch)

    return optimize(network, gradient_at, training.optimizer, models=1, steps=release.steps)[0]


def clipped_total(
    network: Network,
    stack: Tensor,
    loader: Loader,
    sample: Sample,
    clip: float,
    augmenting: np.random.Generator,
) -> Tensor:
    """Return the (1, weights) float64 sum of the sampled patients' clipped gradients at `stack`."""

    def partial_sums() -> Iterator[Tensor]:
        for places in sample:
            groups = network.patient_gradients(stack, loader.by_patient(places, augmenting))
            yield from clipped_sums(groups, places[:, 0] >= 0, clip)

    blocks, sums = [], partial_sums()
    for block in sums:
        for each in islice(sums, SUMS_IN_A_BLOCK - 1):
            block += each
        blocks.append(block)
    return reduce(torch.add, blocks) if blocks else torch.zeros_like(stack, dtype=torch.float64)


def _keys(patient: Ints, entropy: Entropy) -> Ints:
    """Return a keyed hash of each number: AES of one block, as a pseudorandom function.

    So places are independent draws, even if adding a patient renumbers the others.
    """
    blocks = np.column_stack([patient, patient]).astype("<i8").tobytes()
    cipher = Cipher(algorithms.AES(entropy.child("places").key), modes.ECB())
    return np.frombuffer(cipher.encryptor().update(blocks), "<i8")[::2]


def _noises(
    release: DpSgd, size: int, stream: np.random.Generator, device: torch.device
) -> Iterator[Tensor]:
    """Yield each step's noise, which is drawn on the host many steps at a time."""
    ahead = max(1, NOISE_DRAWN_AHEAD // size)
    for first in range(0, release.steps, ahead):
        shape = min(ahead, release.steps - first), size
        yield from upload(gradient_noise(release, shape, stream), device, np.float64)
