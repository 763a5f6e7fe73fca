"""Batches of training rows, copied to the device asynchronously."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from learners.architecture import Architecture
from learners.devices import keep, upload
from learners.examples import Examples, check_inputs
from learners.networks.network import Batch
from protocols.arrays import Bools, Ints

MAX_RESIDENT_BYTES = 2**31


class Loader:
    """Makes batches. An array of modest size moves to the device once; the rest is streamed."""

    def __init__(self, architecture: Architecture, examples: Examples, device: torch.device):
        check_inputs(architecture, examples.inputs)
        self.examples, self.device = examples, device
        self.loss_gradient = self._given_loss_gradient if examples.residuals else None
        if examples.residuals:  # A row's target is then its own number.
            self.targets = np.arange(len(examples.inputs))[:, None]
        else:
            self.targets = np.asarray(examples.target_matrix(architecture), np.float32)
        self.offsets = examples.offsets
        self.weights = examples.weights
        inputs, self.resident = examples.inputs, None
        fits = isinstance(inputs, np.ndarray) and inputs.nbytes <= MAX_RESIDENT_BYTES
        if fits and examples.augment is None:
            self.resident = keep(np.asarray(inputs), device)

    def batch(
        self, rows: Ints, real: Bools, streams: Sequence[np.random.Generator], *, mean: bool
    ) -> Batch:
        """The (models, width) `rows`, of which those not `real` are padding.

        With `mean`, each model's weights add up to 1. `streams` drive each model's augmentation.
        """
        weights = self.weights[rows] * real
        if mean:
            weights /= np.maximum(weights.sum(1, keepdims=True), 1e-30)
        if self.resident is None:
            inputs = self._read(rows, real, streams)
        else:
            inputs = self.resident.index_select(0, upload(rows.ravel(), self.device, np.int64))
            inputs = inputs.view(*rows.shape, *inputs.shape[1:])
        targets = upload(self.targets.take(rows, 0), self.device, self.targets.dtype.type)
        offsets = None if self.offsets is None else upload(self.offsets.take(rows, 0), self.device)
        return Batch(inputs, targets, upload(weights, self.device), 1, offsets, self.loss_gradient)

    def by_patient(self, places: Ints, stream: np.random.Generator) -> Batch:
        """One model's batch, from (places, slots) rows with −1 for padding."""
        # A patient is padded with a row of their own, since zero times another's NaN is NaN.
        real, rows = places >= 0, np.maximum(places[:, :1], 0)
        if places.shape[1] > 1:
            rows = np.where(real, places, rows)
        batch = self.batch(rows.reshape(1, -1), real.reshape(1, -1), [stream], mean=False)
        return batch._replace(rows_each=places.shape[1])

    def _read(self, rows: Ints, real: Bools, streams: Sequence[np.random.Generator]) -> Tensor:
        """Return what resident inputs would give: the same padding, aligned alike in memory.

        The cohort's size decides which are used, so any difference would let one patient move all.
        Padding is augmented too, so that a row's rounding depends on its place alone.
        """
        inputs = torch.zeros(*rows.shape, *self.examples.inputs.shape[1:]).numpy()
        for model in np.flatnonzero(real.any(1)).tolist():
            read = np.unique(rows[model, real[model]])
            own = np.isin(rows[model], read)  # Places without a patient stay blank.
            inputs[model, own] = self.examples.inputs[read][read.searchsorted(rows[model, own])]
            if augment := self.examples.augment:
                inputs[model] = augment(inputs[model], streams[model])
        return upload(inputs, self.device)

    def _given_loss_gradient(self, logits: Tensor, rows: Tensor) -> Tensor:
        assert self.examples.residuals
        own = logits.flatten(0, 1).cpu().numpy().astype(float)
        found = self.examples.residuals(rows.cpu().numpy().ravel(), own)
        return upload(-found, self.device).view_as(logits)
