"""Stacked MLP teachers against a torch loop: python -m benchmarks.stacked_teachers [--device cuda]

Both sides train the same teachers with the default settings and poll them on the same queries, and
their logits must agree. The loop is timed on a sample of the teachers.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from benchmarks.reference_models import reference_module
from benchmarks.timing import least_seconds, publish_speed_ups
from learners.architecture import Architecture
from learners.examples import Examples
from learners.networks.built_in import BuiltIn
from learners.settings import plain_training
from learners.teachers.polling import poll_teachers

TEACHERS, LOOPED, ROWS, QUERIES = 2000, 100, 10, 1000


def compare(features: int, device: torch.device) -> tuple[float, float]:
    """Seconds a teacher: stacked, and in a loop."""
    model = Architecture(name="mlp", input_shape=(features,), outputs=2)
    generator = np.random.default_rng(0)
    inputs = generator.standard_normal((TEACHERS * ROWS, features), np.float32)
    queries = generator.standard_normal((QUERIES, features), np.float32)
    labels, teacher = (inputs[:, 0] > 0).astype(int), np.arange(len(inputs)) // ROWS
    examples = Examples(inputs=inputs, targets=labels, teacher=teacher)
    training = plain_training(model, rows=ROWS)
    settings = training.optimizer
    network = BuiltIn(model, device, settings.seed, None)
    start = network.export(network.start)

    def stacked() -> np.ndarray:
        polls = poll_teachers(model, examples, training, queries, teachers=TEACHERS, device=device)
        return np.concatenate([poll.logits for poll in polls])

    def looped() -> np.ndarray:
        rows, classes, asked = (torch.from_numpy(a).to(device) for a in (inputs, labels, queries))
        module, logits = reference_module(model, start).to(device), []
        weights = list(module.parameters())
        first = [each.detach().clone() for each in weights]
        unaveraged = training.steps - round(settings.averaged * training.steps)
        for own, own_classes in zip(rows.split(ROWS)[:LOOPED], classes.split(ROWS), strict=False):
            optimizer = torch.optim.Adam(weights, settings.learning_rate, fused=True)
            mean = [torch.zeros_like(each) for each in first]
            with torch.no_grad():
                torch._foreach_copy_(weights, first)
            for step in range(1, training.steps + 1):
                optimizer.zero_grad()
                functional.cross_entropy(module(own), own_classes).backward()
                with torch.no_grad():
                    gradients, moved = [w.grad for w in weights], torch._foreach_sub(weights, first)
                    torch._foreach_add_(gradients, moved, alpha=settings.weight_decay)
                    optimizer.step()
                    if step > unaveraged:
                        torch._foreach_lerp_(mean, weights, 1 / (step - unaveraged))
            with torch.no_grad():
                torch._foreach_copy_(weights, mean)
                logits.append(module(asked))
        return torch.stack(logits).cpu().numpy()

    if np.abs(stacked()[:LOOPED] - looped()).mean() > 1e-3:
        raise SystemExit("The stack and the loop disagree.")
    seconds = least_seconds({"stack": lambda: stacked, "loop": lambda: looped}, device, repeats=3)
    return seconds["stack"] / TEACHERS, seconds["loop"] / LOOPED


def speed_ups(device: torch.device) -> Iterator[dict[str, str]]:
    for features in (40, 100):
        stack, loop = compare(features, device)
        yield {
            f"An MLP teacher of {ROWS} rows": f"{features} features",
            "fedpate": f"{1e3 * stack:.2f} ms",
            "A torch loop": f"{1e3 * loop:.2f} ms",
            "Speed-up": f"{loop / stack:.0f}×",
        }


if __name__ == "__main__":
    publish_speed_ups(__doc__, "stacked teachers", speed_ups)
