"""Train thousands of small teachers and put queries to them, a chunk at a time."""

import contextlib
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from learners.architecture import Architecture, Weights
from learners.devices import contained
from learners.engine.loader import Loader
from learners.engine.plain import train_stack
from learners.estimators import Estimator
from learners.examples import Examples, check_inputs
from learners.networks.lookup import build
from learners.networks.network import Network
from learners.prediction import stack_logits
from learners.settings import PlainTraining
from protocols.arrays import Floats, Ints, Rows

# About how many numbers a chunk's weights and batches hold. On a CPU they should stay in its cache.
CPU_CHUNK_VALUES = 2**19
GPU_CHUNK_VALUES = 2**26
MAX_LOGITS = 2**25


class Poll(NamedTuple):
    """The numbers of some teachers that vote, and their (teachers, queries, outputs) logits."""

    teachers: Ints
    logits: Floats


def poll_teachers(
    architecture: Architecture,
    examples: Examples,
    training: PlainTraining,
    queries: Rows,
    *,
    teachers: int,
    device: torch.device,
    start: Weights | None = None,
    chunk: int | None = None,
) -> Iterator[Poll]:
    """Train each teacher on its shard, from `start` if given, and yield its logits for `queries`.

    A teacher abstains, alone, if it is empty, fails, or gives a logit that is not finite.
    `chunk` is how many to stack. It must not depend on the rows, and its default does not.
    """
    check_inputs(architecture, queries)
    new_model = partial(build, architecture, device, seed=training.optimizer.seed, start=start)
    model = new_model()
    loader, shards = Loader(architecture, examples, device), examples.shards(teachers)
    shape = len(queries), architecture.outputs
    empty = np.array([not loader.weights[shard].any() for shard in shards])

    whole_queries = cache(lambda: queries[np.arange(len(queries))])

    def answer(first: int, own: list[Ints]) -> Floats:
        if isinstance(model, Estimator):
            rows, offsets = own[0], examples.offsets
            return model.teacher_logits(
                examples.inputs[rows],
                np.asarray(loader.targets[rows], np.float32),
                None if offsets is None else offsets[rows],
                whole_queries(),
                np.random.default_rng([training.optimizer.seed, first]),
            )[None]
        # A plug-in may keep anything in its attributes, so no two teachers share a module.
        network = model if architecture.spec.built_in else new_model()
        assert isinstance(network, Network)
        stack = train_stack(network, loader, own, training, first=first)
        return stack_logits(network, stack, queries)

    if isinstance(model, Network) and architecture.spec.stacked:
        size, guard = chunk or _chunk_size(model, training, len(queries)), contextlib.nullcontext
    else:
        size, guard = 1, contained  # type: ignore[assignment]
    for first in range(0, teachers, size):
        last = min(first + size, teachers)
        logits: Floats = np.full((last - first, *shape), np.nan, np.float32)
        if not empty[first:last].all():
            with guard():
                logits = answer(first, shards[first:last])
        votes = ~empty[first:last] & np.isfinite(logits).all((1, 2))
        yield Poll(first + np.flatnonzero(votes), logits[votes])


def _chunk_size(network: Network, training: PlainTraining, queries: int) -> int:
    model = network.architecture
    row = model.features + model.width if model.spec.flat else 8 * model.features
    room = GPU_CHUNK_VALUES if network.device.type == "cuda" else CPU_CHUNK_VALUES
    fitting = room // (len(network.start) + training.batch_size * row)
    return max(1, min(fitting, MAX_LOGITS // max(1, queries * model.outputs)))
