"""Fitting any model to soft labels on pool records. It costs no privacy."""

from learners.architecture import Architecture, Weights
from learners.devices import choose_device
from learners.examples import Augment, Examples
from learners.model import Model
from learners.settings import plain_training
from learners.training import train
from protocols.arrays import Floats, Rows


def fit_model(
    architecture: Architecture,
    inputs: Rows,
    targets: Floats,
    *,
    device: str,
    seed: int = 0,
    start: Weights | None = None,
    row_weights: Floats | None = None,
    augment: Augment | None = None,
) -> Model:
    """Train without noise on `targets`, the (rows, classes) probabilities to learn."""
    examples = Examples(inputs=inputs, targets=targets, row_weights=row_weights, augment=augment)
    training = plain_training(architecture, rows=len(inputs), seed=seed)
    where = choose_device(device)
    weights = train(architecture, examples, training, device=where, start=start)
    return Model(architecture, weights)
