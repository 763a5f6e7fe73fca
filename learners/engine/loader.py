"""Batches of training rows, copied to the device asynchronously."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from learners.architecture import Architecture
from learners.devices import upload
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
            self.targets = torch.arange(len(examples.inputs), device=device)[:, None]
        else:
            self.targets = upload(examples.target_matrix(architecture), device)
        self.offsets = None if examples.offsets is None else upload(examples.offsets, device)
        self.weights = examples.weights
        inputs, self.resident = examples.inputs, None
        fits = isinstance(inputs, np.ndarray) and inputs.nbytes <= MAX_RESIDENT_BYTES
        if fits and examples.augment is None:
            self.resident = upload(np.asarray(inputs), device)

    def batch(
        self, rows: Ints, real: Bools, streams: Sequence[np.random.Generator], *, mean: bool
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
        offsets = None if self.offsets is None else self.offsets[index].view(*rows.shape, -1)
        return Batch(inputs, targets, upload(weights, self.device), 1, offsets, self.loss_gradient)

    def by_patient(self, table: Ints, stream: np.random.Generator) -> list[Batch]:
        """One model's batches, from (batches, places, slots) rows with −1 for padding."""
        # A patient is padded with a row of their own, since zero times another's NaN is NaN.
        real = table >= 0
        rows = np.where(real, table, np.maximum(table[..., :1], 0)).reshape(len(table), -1)
        whole = self.batch(rows, real.reshape(rows.shape), [stream] * len(table), mean=False)
        whole = whole._replace(rows_each=table.shape[2])
        if len(table) == 1:
            return [whole]
        return [
            Batch._make(part[at : at + 1] if isinstance(part, Tensor) else part for part in whole)
            for at in range(len(table))
        ]

    def _read(self, rows: Ints, real: Bools, streams: Sequence[np.random.Generator]) -> Tensor:
        """Padding is augmented too, so that a row's rounding depends on its place alone."""
        inputs = np.zeros((*rows.shape, *self.examples.inputs.shape[1:]), np.float32)
        for model in np.flatnonzero(real.any(1)).tolist():
            inputs[model, real[model]] = self.examples.inputs[rows[model, real[model]]]
            if augment := self.examples.augment:
                inputs[model] = augment(inputs[model], streams[model])
        return upload(inputs, self.device)

    def _given_loss_gradient(self, logits: Tensor, rows: Tensor) -> Tensor:
        assert self.examples.residuals
        own = logits.flatten(0, 1).cpu().numpy().astype(float)
        found = self.examples.residuals(rows.cpu().numpy().ravel(), own)
        return upload(-found, self.device).view_as(logits)
