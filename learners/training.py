"""Train one model, or a few private teachers."""

import dataclasses

import numpy as np
import torch

from learners.architecture import Architecture, Weights
from learners.devices import upload
from learners.engine.loader import Loader
from learners.engine.plain import train_stack
from learners.engine.private import train_privately
from learners.estimators import Estimator, training_set
from learners.examples import Examples, made_up
from learners.networks.lookup import build
from learners.networks.modules import Wrapped
from learners.plugins import check_new, failures_explained
from learners.prediction import predict_logits
from learners.settings import OptimizerSettings, PlainTraining, PrivateTraining
from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.privacy.noise import Entropy
from protocols.privacy.releases import DpSgd

TRIAL_ROWS = 10  # for each class
MAX_DRIFT = 0.01  # between two fits to the same rows, as a share of what other labels change


def train(
    architecture: Architecture,
    examples: Examples,
    training: PlainTraining | PrivateTraining,
    *,
    device: torch.device,
    start: Weights | None = None,
    entropy: Entropy | None = None,
) -> Weights:
    """One model on all the rows. Private training draws on `entropy`, by default the system's.

    Example:
        >>> from learners.settings import plain_training
        >>> model = Architecture(name="mlp", input_shape=(2,), outputs=2)
        >>> examples = Examples(inputs=np.eye(2, dtype=np.float32), targets=np.arange(2))
        >>> training = plain_training(model, rows=2)
        >>> weights = train(model, examples, training, device=torch.device("cpu"))
    """
    examples = dataclasses.replace(examples, teacher=None)
    if isinstance(training, PrivateTraining):
        return train_private_teachers(
            architecture,
            examples,
            training,
            teachers=1,
            entropy=entropy or Entropy.from_system(),
            device=device,
            start=start,
        )[0]
    if not examples.weights.any():
        raise InputError("There are no rows to train on.")
    rows, seed = np.arange(len(examples.inputs)), training.optimizer.seed
    model = build(architecture, device, seed=seed, start=start)
    if isinstance(model, Estimator):
        return training_set(examples, examples.target_matrix(architecture), rows, seed)
    loader = Loader(architecture, examples, device)
    weights = model.export(train_stack(model, loader, [rows], training, first=0)[0])
    if not all(np.isfinite(each).all() for each in weights.values()):
        raise InputError(
            "Training gave weights that are not finite. Check the inputs for missing or enormous "
            "values, or lower the learning rate."
        )
    return weights


def train_private_teachers(
    architecture: Architecture,
    examples: Examples,
    training: PrivateTraining,
    *,
    teachers: int,
    entropy: Entropy,
    device: torch.device,
    start: Weights | None = None,
) -> list[Weights]:
    """One DP-SGD model for each shard. Together they cost `training.release` once.

    An empty teacher trains on noise. Never pass the same `entropy` to two trainings.
    """
    loader, weights = Loader(architecture, examples, device), []
    for teacher, shard in enumerate(examples.shards(teachers)):
        network = build(architecture, device, seed=training.optimizer.seed, start=start)
        if isinstance(network, Estimator):
            raise InputError(
                f"{architecture.name!r} is a scikit-learn estimator, and DP-SGD needs gradients. "
                "Use plain teachers, or a torch model."
            )
        own = entropy.child("teacher", teacher)
        weights.append(network.export(train_privately(network, loader, shard, training, own)))
    return weights


def check_model(architecture: Architecture, *, private: bool, device: torch.device) -> None:
    """Train and poll the model on made-up rows, and explain any failure.

    Call it before a study is approved: afterwards a teacher that fails must abstain in silence. A
    plug-in must also be new, learn from its own rows, and keep nothing from one teacher to the next.
    """
    name, optimizer = architecture.name, OptimizerSettings(algorithm="sgd", learning_rate=1e-2)
    release = DpSgd(sampling_rate=1, noise_multiplier=1e-3, clip=1, steps=1)
    usual, relabelled = (made_up(architecture, TRIAL_ROWS, shift=shift) for shift in (0, 1))
    training = (
        PrivateTraining(release=release, patients=len(usual.inputs), optimizer=optimizer)
        if private
        else PlainTraining(steps=1, batch_size=len(usual.inputs), optimizer=optimizer)
    )

    def answers(examples: Examples) -> Floats:
        entropy = Entropy.for_simulation(0)
        weights = train(architecture, examples, training, device=device, entropy=entropy)
        return predict_logits(architecture, weights, examples.inputs, device=device)

    with failures_explained(architecture):
        if isinstance(model := build(architecture, device), Wrapped):
            model.check_gradients(upload(usual.inputs[np.arange(2)], device))
        if architecture.spec.built_in:
            answers(usual)
            return
        check_new(architecture)
        first, again, other, last = map(answers, (usual, usual, relabelled, usual))
        check_new(architecture)
    if not (learnt := np.abs(other - first).max()) > 0:
        raise InputError(
            f"The model {name!r} gives the same answers whatever made-up labels it is fitted to. "
            "A teacher must learn from its own patients, and know nothing beforehand."
        )
    if np.abs([again - first, last - first]).max() > MAX_DRIFT * learnt:
        raise InputError(
            f"The model {name!r} answered differently when it was fitted to the same made-up rows "
            "again, so something passes from one teacher to the next. Build all its parts anew in "
            "the factory, and draw random numbers only from torch or a `random_state` parameter."
        )
