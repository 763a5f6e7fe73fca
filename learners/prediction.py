"""Predictions, a bounded batch at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from learners.architecture import Architecture, Weights
from learners.devices import contained, upload
from learners.estimators import Estimator
from learners.examples import check_inputs
from learners.networks.lookup import build
from learners.networks.network import Network
from learners.networks.places import Places
from protocols.arrays import Floats, Ints, Rows

MAX_PLACES, ESTIMATOR_PLACES = 64, 512


def predict_logits(
    architecture: Architecture, weights: Weights, inputs: Rows, *, device: torch.device
) -> Floats:
    """One row of logits for each row of `inputs`."""
    check_inputs(architecture, inputs)
    model = build(architecture, device, start=weights)
    if not len(inputs):
        return np.zeros((0, architecture.outputs), np.float32)
    if isinstance(model, Estimator):
        return model.logits(weights, inputs[np.arange(len(inputs))])
    logits: Floats = stack_logits(model, model.start[None], inputs)[0]
    return logits


def separate_logits(
    architecture: Architecture, weights: Weights, inputs: Rows, keys: Ints, *, device: torch.device
) -> Floats:
    """Logits for private rows: no row can alter another's, or make the whole call fail.

    Each row's own key gives its place in a batch of public shape. A row that fails gets NaN.
    """
    model = build(architecture, device, start=weights)
    logits = np.full((len(inputs), architecture.outputs), np.nan, np.float32)
    if isinstance(model, Estimator):
        with contained():  # Its training rows are public, so a failed fit tells nothing.
            _estimate_apart(model.predictor(weights), weights["inputs"][0], inputs, keys, logits)
        return logits
    width = min(architecture.physical_batch, MAX_PLACES)
    for places in Places(np.arange(len(inputs)), keys, width).batches():
        filled, batch = places[:, 0] >= 0, np.zeros((width, *architecture.input_shape), np.float32)
        batch[filled] = inputs[rows := places[filled, 0]]
        found, _ = model.differentiated(upload(batch, device).clone()[None])
        logits[rows] = found[0].cpu().numpy()[filled]
    return logits


def _estimate_apart(
    predict: Callable[[Floats], Floats], padding: Floats, inputs: Rows, keys: Ints, logits: Floats
) -> None:
    """Fill in the `logits` of the rows that do not fail. A batch that does is tried in halves."""

    def score(rows: Ints, places: Ints) -> None:
        batch = np.repeat(padding[None].astype(np.float32), ESTIMATOR_PLACES, axis=0)
        batch[places] = inputs[rows]
        with contained():
            logits[rows] = predict(batch)[places]
            return
        if len(rows) > 1:
            score(rows[::2], places[::2])
            score(rows[1::2], places[1::2])

    for table in Places(np.arange(len(inputs)), keys, ESTIMATOR_PLACES).batches():
        score(table[table >= 0], np.flatnonzero(table >= 0))


def stack_logits(network: Network, stack: Tensor, inputs: Rows) -> Floats:
    """Every model's logits for the same rows: (models, rows, outputs)."""
    logits = stack.new_empty((len(stack), len(inputs), network.architecture.outputs))
    physical_batch = network.architecture.physical_batch
    room = physical_batch * (64 if network.device.type == "cuda" else 4)
    width = max(16, room // len(stack)) if network.architecture.spec.stacked else physical_batch
    for first in range(0, len(inputs), width):
        rows = upload(inputs[np.arange(first, min(first + width, len(inputs)))], network.device)
        logits[:, first : first + width] = network.logits(
            stack, rows.expand(len(stack), *rows.shape)
        )
    return logits.cpu().numpy()
