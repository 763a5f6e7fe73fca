"""Graded votes for a network, which learns a correction to the linear student."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from aggregator.methods.stage import Released, Stage
from learners.encoder import Encoder
from learners.model import Model
from learners.specs import LINEAR, model_spec
from protocols.batches import Subset
from protocols.study.formatting import counted
from protocols.study.methods.networks import CHECKS, JUDGES, MAX_NETWORK_WEIGHTS, NetworkVotes
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import Payload
from student.training.ridge import nearest_linear

MAX_SHARE = 0.4
HALF_SHARE_SIGNAL = 100  # patients times μ, for each feature. With less, the linear part needs it.
FLAT_ROUNDS = 3  # for each linear round. A network on sequences or pixels gets one.
MIN_ROUNDS, MAX_ROUNDS = 2, 100
RADIUS = 0.1  # a step's length in the Fisher metric
FULL_SIGNAL = 10_000  # patients over the noise of all rounds together. With less, steps shorten.
MAX_POOL_ROWS = 6_000
HEAD_START = (
    " The network began as a copy, distilled on the pool, of the linear terms in the arrays' "
    "summaries, and took their place to the same extent."
)


class NetworkCorrection(Stage):
    """Each patient's teacher is a copy of the student: a linear model, and a network that adds to it."""

    teaches = True

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        method = facts.settings.method
        assert method.rounds
        rounds = method.rounds * (FLAT_ROUNDS if len(facts.teacher.input_shape) == 1 else 1)
        rounds = min(max(rounds, MIN_ROUNDS), MAX_ROUNDS)
        signal = facts.patients * facts.mu / facts.features
        share = MAX_SHARE * signal / (signal + HALF_SHARE_SIGNAL)
        step = NetworkVotes(weights=voted_weights(facts, method.teacher_model), noise=facts.noise)
        return [(facts.copied(step), share / (1 - share) / rounds)] * rounds

    def run(self, learning: Learning, released: Released) -> None:
        """Steps shorten over the second half of the rounds."""
        from student.graded.network_fit import NetworkFit  # which imports torch

        study, pool, linear = learning.study, learning.pool, learning.student
        assert learning.baseline is not None
        fit = NetworkFit(
            learning.task.kind,
            pool.encoder.architecture(study.method.teacher_model, study.outcome),
            linear.model,
            pool=pool.inputs,
            baseline=learning.baseline if learning.own_baseline is None else learning.own_baseline,
            encoding=study.encoding,
            device=study.running.device,
        )
        steps = study.steps(NetworkVotes)
        for total in released(steps, lambda step, place: Payload(fit.request().content())):
            signal = total.coverage * study.patients * math.sqrt(len(steps) / total.variance)
            to_come = sum(place > total.request.release for place in steps) / len(steps)
            radius = RADIUS * math.sqrt(min(1, signal / FULL_SIGNAL)) * min(1, 2 * to_come)
            fit.learn(total.request, total.values, total.variance, radius=radius)
            learning.add_round(total, _label(total.values[-CHECKS]))
        network = fit.student()
        model = (
            _linear_part(learning, network) if model_spec(study.student_model).linear else network
        )
        learning.taught = replace(
            linear.corrected(pool, model), shows_signal=network.share > 0 or linear.shows_signal
        )
        if not network.share:
            learning.warnings.append(
                f"The votes do not show that the {study.method.teacher_model} network adds anything "
                "to the linear student, so the student leaves its correction out."
            )

    def sentence(self, study: Study) -> str:
        rounds = counted(len(study.steps(NetworkVotes)), "more round")
        flat = model_spec(study.method.teacher_model).flat
        return (
            f"In {rounds} of graded votes, a network ({study.method.teacher_model}) learnt a "
            f"correction to it, which was kept as far as one {study.unit} in {JUDGES}, who did not "
            "teach the network, voted for it."
        ) + (HEAD_START if study.encoding.arrays and not flat else "")

    def explanation(self, study: Study) -> str:
        return (
            f"The last {len(study.steps(NetworkVotes))} rounds trained a network that corrects the "
            f"linear student. For each, the label says whether the one teacher in {JUDGES} who did "
            "not teach it would add it."
        )


def teacher_problems(facts: Facts) -> list[str]:
    """Return why the study's teachers cannot cast graded votes, if they cannot."""
    name = facts.settings.method.teacher_model
    if model_spec(name).linear or voted_weights(facts, name):
        return []
    return [
        f"Teachers of the model {name!r} cannot cast graded votes. Those need δ above 0, and a "
        f"torch model that trains at most {MAX_NETWORK_WEIGHTS:,} weights. Leave out --votes."
    ]


def voted_weights(facts: Facts, name: str) -> int:
    """Return how many weights a model trains, or 0 unless it is a network that votes can teach."""
    spec = model_spec(name)
    if spec.linear or spec.pretrained or not facts.delta:
        return 0
    weights = spec.trained_weights(Encoder(facts.encoding).architecture(name, facts.task.outcome))
    return weights if weights <= MAX_NETWORK_WEIGHTS else 0


def _linear_part(learning: Learning, network: Model) -> Model:
    """Return the linear student, with as much of the network's correction as it can take."""
    inputs, base = learning.pool.inputs, network.base or learning.model
    if not network.share:
        return base
    size = len(inputs(LINEAR))
    rows = np.arange(0, size, math.ceil(size / MAX_POOL_ROWS))
    own = Subset.of(inputs(network.architecture.name), rows)
    correction = network.share * network.logits(own, learning.study.running.device)
    return nearest_linear(base, inputs(LINEAR)[rows], correction)


def _label(margin: float) -> pd.DataFrame:
    columns = {
        "question": "network",
        "about": "",
        "pool_row": pd.array([None], "Int64"),
        "label": "higher" if margin > 0 else "lower",
        "margin": round(margin, 3),
    }
    return pd.DataFrame(columns)
