"""DP-SGD steps against Opacus's fastest mode: python -m benchmarks.dp_sgd [--device cuda]

Both sides get the same first weights, Poisson batches, ChaCha20 noise and optimiser. A mode counts
only if it ends at our weights. Samples are drawn and placed beforehand; gathering
rows and drawing noise are timed.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping, wrap_model
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn

from benchmarks.reference_models import as_flat, as_parameters, reference_module
from benchmarks.timing import least_seconds, publish_speed_ups
from learners.architecture import Architecture
from learners.engine.loader import Loader
from learners.engine.private import noisy_descent, samples
from learners.examples import Examples
from learners.linear.fixed_point import snap_features
from learners.networks.lookup import build
from learners.settings import OptimizerSettings, PrivateTraining
from protocols.privacy.noise import Entropy, gradient_noise
from protocols.privacy.releases import DpSgd

PATIENTS, BATCH = 4096, 256
SERIES = {"input_shape": (48, 3 * 37 + 8), "variables": 37, "outputs": 2}
# Each model, with the steps to time and the speed-up that it should reach.
CASES = [
    (Architecture(name="logistic", input_shape=(100,), outputs=2), 200),
    (Architecture(name="mlp", input_shape=(100,), outputs=2), 100),
    (Architecture(name="grud", **SERIES), 2),
    (Architecture(name="cnn1d", **SERIES), 6),
    (Architecture(name="cnn", input_shape=(1, 28, 28), outputs=10), 6),
]
MODES = ("hooks", "functorch", "ew", "ghost")
ENTROPY = Entropy.for_simulation(0)


class Case:
    def __init__(self, model: Architecture, steps: int, device: torch.device) -> None:
        generator = np.random.default_rng(0)
        inputs = snap_features(generator.random((PATIENTS, *model.input_shape), np.float32))
        labels = generator.integers(model.outputs, size=PATIENTS)
        self.release = DpSgd(
            sampling_rate=BATCH / PATIENTS, noise_multiplier=1, clip=1, steps=steps
        )
        self.training = PrivateTraining(
            release=self.release,
            patients=PATIENTS,
            optimizer=OptimizerSettings(algorithm="sgd", learning_rate=0.02),
            physical_batch=model.physical_batch,
        )
        self.network = build(model, device)
        self.loader = Loader(model, Examples(inputs=inputs, targets=labels), device)
        self.labels = torch.from_numpy(labels).to(device)
        drawn = samples(self.network, None, np.arange(PATIENTS), self.training, ENTROPY)
        self.samples = list(islice(drawn, steps))
        self.batches = [np.concatenate([t[t >= 0] for t in sample]) for sample in self.samples]

    def ours(self) -> Tensor:
        return noisy_descent(self.network, self.loader, iter(self.samples), self.training, ENTROPY)

    def opacus(self, mode: str) -> Callable[[], Tensor]:
        """Set Opacus up, and return its training loop."""
        network, settings, clip = self.network, self.training.optimizer, self.release.clip
        module = reference_module(network.architecture, network.export(network.start))
        module.to(network.device)
        plain = torch.optim.SGD(module.parameters(), settings.learning_rate, settings.momentum)
        settings = {"noise_multiplier": 1, "max_grad_norm": clip, "expected_batch_size": BATCH}
        criterion = nn.CrossEntropyLoss()
        if mode == "ghost":
            wrapped = GradSampleModuleFastGradientClipping(module, max_grad_norm=clip)
            optimizer = DPOptimizerFastGradientClipping(plain, **settings)
            criterion = DPLossFastGradientClipping(wrapped, optimizer, criterion)
        else:
            wrapped, optimizer = wrap_model(module, mode), DPOptimizer(plain, **settings)
        stream, parameters = ENTROPY.stream("noise"), list(module.parameters())

        def add_noise() -> None:
            noise = torch.from_numpy(gradient_noise(self.release, network.start.shape, stream))
            parts = as_parameters(module, noise.to(network.device, torch.float32))
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.grad = parameter.summed_grad + part

        optimizer.add_noise = add_noise

        def loop() -> Tensor:
            for rows in self.batches:
                index = torch.from_numpy(rows).to(network.device)
                optimizer.zero_grad(set_to_none=True)
                logits = wrapped(self.loader.resident.index_select(0, index))
                criterion(logits, self.labels.index_select(0, index)).backward()
                optimizer.step()
            return as_flat(parameters).detach()

        return loop

    def agreeing_modes(self) -> list[str]:
        ours, modes = self.ours(), []
        for mode in MODES:
            # Not every mode supports every layer.
            with contextlib.suppress(RuntimeError, NotImplementedError, ValueError):
                gap = (self.opacus(mode)() - ours).norm()
                if gap < 2e-3 * (ours - self.network.start).norm():
                    modes.append(mode)
        return modes


def speed_ups(device: torch.device) -> Iterator[dict[str, str]]:
    warnings.simplefilter("ignore")
    for model, steps in CASES:
        case = Case(model, steps, device)
        setups = {mode: partial(case.opacus, mode) for mode in case.agreeing_modes()}
        seconds = least_seconds(setups | {"ours": lambda case=case: case.ours}, device, repeats=5)
        ours, mode = seconds.pop("ours"), min(setups, key=seconds.get)
        yield {
            f"A DP-SGD step of {BATCH} patients": f"`{model.name}`",
            "fedpate": f"{1e3 * ours / steps:.2f} ms",
            "Opacus": f"{1e3 * seconds[mode] / steps:.2f} ms, {mode}",
            "Speed-up": f"{seconds[mode] / ours:.1f}×",
        }


if __name__ == "__main__":
    publish_speed_ups(__doc__, "dp-sgd", speed_ups)
