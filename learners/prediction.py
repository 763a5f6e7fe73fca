"""Predictions, a bounded batch at a time."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from learners.architecture import Architecture, Weights
from learners.devices import upload
from learners.estimators import Estimator
from learners.examples import check_inputs
from learners.networks.lookup import build
from learners.networks.network import Network
from learners.networks.places import turns
from protocols.arrays import Floats, Ints, Rows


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

    A batch's size and a row's place in it affect rounding, so batches are full and each row's own
    key gives its place. A plug-in module may mix its rows, so it gets one at a time. A row that
    fails gets NaN.
    """
    model = build(architecture, device, start=weights)
    size = min(architecture.physical_batch, 64) if architecture.spec.built_in else 1
    logits, place = np.full((len(inputs), architecture.outputs), np.nan, np.float32), keys % size

    def score(rows: Ints) -> None:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            if isinstance(model, Estimator):
                logits[rows] = model.logits(weights, inputs[rows])
            else:
                batch = np.zeros((size, *architecture.input_shape), np.float32)
                batch[place[rows]] = inputs[rows]
                logits[rows] = stack_logits(model, model.start[None], batch)[0, place[rows]]
            return
        for half in np.array_split(rows, 2) if len(rows) > 1 else ():
            score(half)

    turn = pd.Series(turns(place)) * (not isinstance(model, Estimator))
    for rows in turn.groupby(turn).indices.values():
        score(np.asarray(rows))
    return logits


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
