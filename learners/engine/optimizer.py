"""The one optimiser loop. Every operation is elementwise, so stacked models stay apart."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from learners.networks.network import Network
from learners.settings import OptimizerSettings

ADAM_BETA2 = 0.999
ADAM_EPS = 1e-8


def optimize(
    network: Network,
    gradient_at: Callable[[Tensor], Tensor],
    optimizer: OptimizerSettings,
    *,
    models: int,
    steps: int,
) -> Tensor:
    """Run `steps` steps of SGD with momentum, or Adam, on `models` copies of the network.

    `gradient_at` maps the (models, weights) stack to a new gradient of that shape, once a step.
    Returns the stack averaged over the last steps.
    """
    start = network.start
    with torch.inference_mode(network.architecture.spec.stacked):
        stack = start.repeat(models, 1)
        velocity, squares, mean = (torch.zeros_like(stack) for _ in range(3))
        unaveraged = steps - max(1, round(optimizer.averaged * steps))
        for step in range(1, steps + 1):
            gradient = gradient_at(stack)
            if optimizer.weight_decay:
                gradient.add_(stack, alpha=optimizer.weight_decay).sub_(
                    start, alpha=optimizer.weight_decay
                )
            if optimizer.algorithm == "adam":  # Kingma and Ba 2015, the end of section 2.
                velocity.lerp_(gradient, 1 - optimizer.momentum)
                squares.lerp_(gradient.square_(), 1 - ADAM_BETA2)
                bias_correction = math.sqrt(1 - ADAM_BETA2**step)
                rate = optimizer.learning_rate * bias_correction / (1 - optimizer.momentum**step)
                spread = torch.sqrt(squares, out=gradient).add_(ADAM_EPS * bias_correction)
                stack.addcdiv_(velocity, spread, value=-rate)
            else:
                velocity = gradient.add_(velocity, alpha=optimizer.momentum)
                stack.sub_(velocity, alpha=optimizer.learning_rate)
            if step > unaveraged:
                mean.lerp_(stack, 1 / (step - unaveraged))
        return mean
