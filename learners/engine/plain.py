"""Training a stack of models without noise.

The steps and every tensor's shape come from the settings, and each model has its own divisor and
its own random stream. So not even rounding carries one shard's rows into another's model.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from learners.engine.loader import Loader
from learners.engine.optimizer import optimize
from learners.networks.modules import seeded
from learners.networks.network import Batch, Network
from learners.settings import PlainTraining
from protocols.arrays import Ints

STEPS_DRAWN_AHEAD = 64


def train_stack(
    network: Network,
    loader: Loader,
    shards: Sequence[Ints],
    training: PlainTraining,
    *,
    first: int,
) -> Tensor:
    """The weights of teachers `first`, `first` + 1, ..., one for each of `shards`."""
    seed = training.optimizer.seed
    streams = [np.random.default_rng([seed, first + model]) for model in range(len(shards))]
    stream = _batches(loader, shards, training.batch_size, streams)
    with seeded(int(streams[0].integers(2**63)), network.device):
        return optimize(
            network,
            lambda stack: network.gradient(stack, next(stream)),
            training.optimizer,
            models=len(shards),
            steps=training.steps,
        )


def _batches(
    loader: Loader, shards: Sequence[Ints], width: int, streams: Sequence[np.random.Generator]
) -> Iterator[Batch]:
    """A small shard is padded with its own rows. A large one is dealt out in shuffled passes."""
    sizes = np.array([len(shard) for shard in shards])
    real = np.arange(width) < sizes[:, None]
    whole = np.stack([np.resize(shard, width) for shard in shards])
    queues = {model: shard[:0] for model, shard in enumerate(shards) if len(shard) > width}
    if not queues and loader.examples.augment is None:
        batch = loader.batch(whole, real, streams, mean=True)
        while True:
            yield batch
    needed = STEPS_DRAWN_AHEAD * width
    while True:
        rows = np.repeat(whole[None], STEPS_DRAWN_AHEAD, 0)
        for model, queue in queues.items():
            passes = np.tile(shards[model], (max(0, -((len(queue) - needed) // sizes[model])), 1))
            queue = np.concatenate([queue, streams[model].permuted(passes, axis=1).ravel()])
            rows[:, model], queues[model] = queue[:needed].reshape(-1, width), queue[needed:]
        for step in rows:
            yield loader.batch(step, real, streams, mean=True)
