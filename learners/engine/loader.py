"""Batches of training rows, copied to the device asynchronously."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from learners.architecture import Architecture
from learners.devices import upload as upload
from learners.examples import Examples
from learners.networks.network import Batch
from protocols.arrays import Bools, Ints

MAX_RESIDENT_BYTES = 2**31


class Loader:
    """Makes batches. An array of modest size moves to the device once; the rest is streamed."""

    def __init__(self, architecture: Architecture, examples: Examples, device: torch.device):
        self.examples, self.device = examples, device
        self.targets = upload(examples.target_matrix(architecture), device)
        self.offsets = None if examples.offsets is None else upload(examples.offsets, device)
        self.weights = examples.weights
        inputs, self.resident = examples.inputs, None
        fits = isinstance(inputs, np.ndarray) and inputs.nbytes <= MAX_RESIDENT_BYTES
        if fits and examples.augment is None:
            self.resident = upload(np.asarray(inputs), device)

    def batch(
        self,
        rows: Ints,
        real: Bools,
        streams: Sequence[np.random.Generator],
        *,
        rows_each: int = 1,
        mean: bool = False,
    ) -> Batch:
        """The (models, width) `rows`, of which those not `real` are padding.

        With `mean`, each model's weights add up to 1. `streams` drive each model's augmentation.
        """
        weights = self.weights[rows] * real
        if mean:
            weights /= np.maximum(weights.sum(1, keepdims=True), 1e-30)
        index = upload(rows.ravel(), self.device, np.int64)
        if self.resident is None:
            inputs = self._read(rows, real, streams)
        else:
            inputs = self.resident.index_select(0, index).view(
                *rows.shape, *self.resident.shape[1:]
            )
        targets = self.targets.index_select(0, index).view(*rows.shape, -1)
        offsets = None if self.offsets is None else self.offsets[index].view_as(targets)
        return Batch(inputs, targets, upload(weights, self.device), rows_each, offsets)

    def _read(self, rows: Ints, real: Bools, streams: Sequence[np.random.Generator]) -> Tensor:
        inputs = np.zeros((*rows.shape, *self.examples.inputs.shape[1:]), np.float32)
        for model in np.flatnonzero(real.any(1)).tolist():
            own = self.examples.inputs[rows[model, real[model]]]
            augment = self.examples.augment
            inputs[model, real[model]] = augment(own, streams[model]) if augment else own
        return upload(inputs, self.device)
