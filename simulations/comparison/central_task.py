"""Central DP-SGD on a task's own loss, for an outcome without classes.

That loss needs a baseline, such as the hazard in each band of time, and its scores need
calibrating. The trusted party buys both with the same counts as fedpate, and trains with the rest.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from learners.devices import choose_device
from learners.engine.loader import Loader, upload
from learners.engine.private import train_private_stack
from learners.examples import no_progress
from learners.model import Model, head_logits, output_errors
from learners.networks.lookup import build
from learners.networks.network import Batch, Network
from learners.settings import PrivateTraining, private_training
from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.privacy import accounting
from protocols.privacy.releases import Release
from protocols.study.study import Study
from simulations.comparison.direct import calibrated_centrally
from simulations.comparison.trial import Trial
from student.calibration import Calibration
from student.tasks import task_of


def central_model(trial: Trial, study: Study) -> tuple[Model, Calibration, float]:
    """Return a model that is trained within `study`'s budget, its calibration, and their ε."""
    target, delta, spent = study.privacy.epsilon, study.delta, []

    def train(baseline: Floats, counts: tuple[Release, ...]) -> Model:
        training = private_training(
            trial.architecture, patients=study.patients, epsilon=target, delta=delta, beside=counts
        )
        spent.append(accounting.epsilon([*counts, training.release], delta))
        return _trained(trial, training, baseline)

    return *calibrated_centrally(trial, study, train), spent[0]


def _trained(trial: Trial, training: PrivateTraining, baseline: Floats) -> Model:
    """Return the engine's DP-SGD model, with the task's residuals in place of the cross-entropy's."""
    architecture, task = trial.architecture, task_of(trial.study.outcome)
    device = choose_device(trial.study.running.device)
    if not isinstance(network := build(architecture, device), Network):
        raise InputError(f"DP-SGD needs gradients, and {architecture.name!r} has none.")
    targets, rows = trial.train.targets, np.arange(len(trial.train.patients))
    unused = np.full((len(rows), architecture.outputs), 1 / architecture.outputs)
    loader = Loader(architecture, replace(trial.train.examples(), targets=unused), device)
    loader.targets = torch.as_tensor(rows[:, None], device=device)  # A batch names its rows.

    def residuals(logits: Tensor, batch: Batch) -> Tensor:
        own = targets[batch.targets.cpu().numpy().ravel()]
        scores = head_logits(logits[0].detach().cpu().numpy().astype(float), len(baseline))
        found = output_errors(task.residuals(scores, own, baseline), architecture.outputs)
        return -upload(found, device)[None] * batch.weights.unsqueeze(-1)

    network.residuals = residuals  # type: ignore[method-assign]
    entropies = [trial.entropy.child("baseline")]
    stack = train_private_stack(
        network, loader, [rows], training, entropies=entropies, progress=no_progress
    )
    return Model(architecture, network.export(stack[0]))
