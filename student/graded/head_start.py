"""Starting a network on arrays from the linear student, by distillation on the pool.

A few rounds of votes cannot teach a network its filters from nothing. So it first learns, at no cost
in privacy, to stand in for the part of the linear student that reads the arrays' summaries. Reading
the samples themselves, it is often the better of the two before any vote.
"""

import numpy as np

from learners.architecture import Architecture, Weights
from learners.devices import choose_device
from learners.examples import Examples
from learners.model import Inputs, Model
from learners.settings import plain_training
from learners.specs import LINEAR
from learners.training import train
from protocols.arrays import Floats, Ints, Rows
from protocols.records.encode.study import Encoding

STEPS = 600
LARGEST_ERROR = 2.0  # of a logit, beyond which the loss is linear, as Huber's is
COMPARED_ROWS = 2_000


def summaries_part(linear: Model, encoding: Encoding, pool: Rows) -> Model:
    """Return the terms of a linear model that turn on the summaries, centred on the `pool`."""
    features = pool[np.arange(min(len(pool), COMPARED_ROWS))]
    mixed, summaries = features.copy(), set(encoding.summaries)
    for column, block in zip(encoding.columns, encoding.blocks, strict=True):
        if column.name in summaries:
            mixed[:, block] = np.roll(features[:, block], 1, axis=0)
    design = linear.expansion.design(features)
    rows = linear.rows * (design != linear.expansion.design(mixed)).any(axis=0)
    rows[:, 0] = -rows @ design.mean(axis=0)
    return Model.linear(linear.architecture, rows, linear.expansion)


def distilled(
    architecture: Architecture, part: Model, encoding: Encoding, pool: Inputs, device: str
) -> Weights:
    """Return weights under which the network's logits on the `pool` are about the `part`'s."""
    link = architecture.link
    wanted = link.head_logits(part.logits(pool(LINEAR)))

    def residuals(rows: Ints, logits: Floats) -> Floats:
        errors = wanted[rows] - link.head_logits(logits)
        return link.output_errors(errors.clip(-LARGEST_ERROR, LARGEST_ERROR))

    shifted = encoding.arrays.shifted if encoding.arrays and architecture.spec.waveforms else None
    examples = Examples(inputs=pool(architecture.name), residuals=residuals, augment=shifted)
    training = plain_training(architecture, rows=len(wanted)).model_copy(update={"steps": STEPS})
    return train(architecture, examples, training, device=choose_device(device))
