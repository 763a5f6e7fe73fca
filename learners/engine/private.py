"""DP-SGD with the patient as the unit: Abadi et al. 2016, algorithm 1.

Two things keep one patient's effect on a step within the clip C, times the 1 + 2^−10 that the noise
allows for.

- `Places` deals the sample into batches of public shape. So a patient's float32 gradient has the same
  bits whoever else is there, however much the network magnifies rounding. An `exact` network has
  no rounding to magnify, so its patients are packed into one batch.
- Those gradients are clipped and summed in float64. Say that n patients are sampled, and that each
  one's gradient is held as d numbers. Their norm errs by under (d / 2 + 8) 2^−53 of itself. No term
  goes through more than 2^14 additions: 2,048 in a partial sum, `SUMS_IN_A_BLOCK` in a block, and
  2^13 between blocks. So the sum errs by under n C (d / 2 + 2^14) 2^−53 (Higham 2002, section 4.2).
  With and without the patient, that comes to under 2^−10 C for n ≤ 2^25 and n d ≤ 2^42.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from learners.devices import full_precision, upload
from learners.engine.loader import Loader
from learners.engine.optimizer import optimize
from learners.networks.clipping import clipped_sums, gathered
from learners.networks.modules import seeded
from learners.networks.network import Network
from learners.networks.places import Places
from learners.settings import PrivateTraining
from protocols.arrays import Ints
from protocols.privacy.noise import Entropy, gradient_grid, gradient_noise, poisson_sample
from protocols.privacy.releases import DpSgd

NOISE_DRAWN_AHEAD = 2**18
SUMS_IN_A_BLOCK = 2**12

Sample = Iterable[Ints]
"""One step's rows, as (batches, places, slots) tables with −1 for padding."""


def train_privately(
    network: Network, loader: Loader, shard: Ints, training: PrivateTraining, entropy: Entropy
) -> Tensor:
    """Return the weights of a model that learns from the rows in `shard`."""
    drawn = samples(network, loader.examples.patient, shard, training, entropy)
    with seeded(int(entropy.stream("dropout").integers(2**63)), network.device):
        return noisy_descent(network, loader, drawn, training, entropy)


def samples(
    network: Network, patient: Ints | None, shard: Ints, training: PrivateTraining, entropy: Entropy
) -> Iterator[Sample]:
    """Yield each step's Poisson sample of the patients in `shard`, given every row's `patient`."""
    owners = np.arange(len(shard)) if patient is None else patient[shard]
    width = 1 if network.exact else min(network.private_width, training.physical_batch)
    places, rows = Places(owners, _keys(owners, entropy), width), np.append(shard, -1)
    sampling, choices = entropy.stream("sampling"), entropy.stream("rows")

    def parts(table: Ints) -> Iterator[Ints]:
        """Where a batch takes less time than clipping it, several are clipped at once."""
        quick = network.exact or (network.architecture.spec.flat and table.shape[2] == 1)
        together = max(1, training.physical_batch // table[0].size) if quick else 1
        for first in range(0, len(table), together):
            part = rows[table[first : first + together]]
            yield part.swapaxes(0, 1) if network.exact else part

    while True:
        tables = places.tables(poisson_sample(training.release, len(places), sampling), choices)
        yield [part for table in tables for part in parts(table)]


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

    def partial_sum(table: Ints) -> Tensor:
        batches = loader.by_patient(table, augmenting)
        present = upload(np.flatnonzero(table[..., 0] >= 0), network.device, np.int64)
        parts = gathered([network.patient_gradients(stack, each) for each in batches], present)
        return torch.cat([each.flatten(1) for each in clipped_sums(parts, len(present), clip)], 1)

    total, sums = torch.zeros_like(stack, dtype=torch.float64), map(partial_sum, sample)
    for block in sums:
        for each in islice(sums, SUMS_IN_A_BLOCK - 1):
            block += each
        total += block
    return total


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
