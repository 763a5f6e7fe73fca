"""Graded votes for a network: the linear student's rounds, and then rounds for a correction to it."""

import math
from collections.abc import Sequence

from aggregator.budget import Facts, Shared
from aggregator.methods.corrected_trainer import CorrectedTrainer
from aggregator.methods.ensemble import Ensemble
from aggregator.methods.graded import GradedVoting
from aggregator.methods.method import Start, Trainer
from learners.encoder import Encoder
from learners.specs import LINEAR, StackedSpec, model_spec
from protocols.errors import InputError
from protocols.study.methods.networks import JUDGES, MAX_NETWORK_WEIGHTS, NetworkVotes
from protocols.study.settings import MethodSettings
from protocols.study.steps import Step
from protocols.study.study import Study

MAX_SHARE = 0.4
HALF_SHARE_SIGNAL = 100  # patients times μ, for each feature. With less, the linear part needs it.
FLAT_ROUNDS = 3  # for each linear round. A network on sequences or pixels gets one.
MIN_ROUNDS, MAX_ROUNDS = 2, 100


class NetworkVoting(GradedVoting):
    """Each patient's teacher is a copy of the student: a linear model, and a network that adds to it.

    A resolved study has the network as its `teacher_model`. If it names no network that can learn
    from graded votes, it is left to the linear student's method or to the ensemble.
    """

    votes = ("graded",)
    steps = (*GradedVoting.steps, NetworkVotes)

    def handles(self, settings: MethodSettings) -> bool:
        models = filter(None, (settings.teacher_model, settings.student_model))
        linear = all(model_spec(name).linear for name in models)
        return not linear and super().handles(_linear(settings))

    def resolve(self, facts: Facts) -> MethodSettings:
        method = facts.settings.method
        teacher, student = method.teacher_model, method.student_model or LINEAR
        if model_spec(teacher).linear or _voted_weights(facts, teacher):
            network = student if _voted_weights(facts, student) else teacher
            resolved = super().resolve(_linear_facts(facts))
            return resolved.model_copy(update={"teacher_model": network})
        if method.votes == "auto":
            return Ensemble().resolve(facts)
        raise InputError(
            f"Teachers of the model {teacher!r} cannot cast graded votes. Those need δ above 0, and "
            f"a torch model that trains at most {MAX_NETWORK_WEIGHTS:,} weights. Leave out --votes."
        )

    def own_steps(self, facts: Facts) -> Shared:
        method, linear = facts.settings.method, super().own_steps(_linear_facts(facts))
        if not (weights := _voted_weights(facts, method.teacher_model)):
            return linear
        assert method.rounds
        rounds = method.rounds * (FLAT_ROUNDS if len(facts.teacher.input_shape) == 1 else 1)
        rounds = min(max(rounds, MIN_ROUNDS), MAX_ROUNDS)
        signal = facts.patients * facts.mu / _linear_facts(facts).teacher.features
        share = MAX_SHARE * signal / (signal + HALF_SHARE_SIGNAL)
        step = facts.copied(NetworkVotes(weights=weights, noise=facts.noise))
        return [(each, own * (1 - share)) for each, own in linear] + [
            (step, share / rounds)
        ] * rounds

    def trainer(self, start: Start) -> Trainer:
        if model_spec(start.study.method.teacher_model).linear:
            return super().trainer(start)
        from aggregator.methods.networks_trainer import NetworkTrainer  # which imports torch

        return CorrectedTrainer(start, NetworkTrainer)

    def warnings(self, facts: Facts, plan: Sequence[Step]) -> list[str]:
        return super().warnings(_linear_facts(facts), plan)

    def explanation(self, study: Study) -> str:
        rounds = sum(isinstance(step, NetworkVotes) for step in study.plan)
        return super().explanation(study) + bool(rounds) * (
            f" The last {rounds} rounds trained a network that corrects the linear student. For each, "
            f"the label says whether the one teacher in {JUDGES} who did not teach it would add it."
        )


def _voted_weights(facts: Facts, name: str) -> int:
    """Return how many weights a model trains, or 0 unless it is a network that votes can teach."""
    spec = model_spec(name)
    if spec.linear or spec.pretrained or not facts.delta:
        return 0
    architecture = Encoder(facts.encoding).architecture(name, facts.task.outcome)
    if isinstance(spec, StackedSpec):
        weights = sum(map(math.prod, spec.shapes(architecture).values()))
    else:
        from learners.devices import choose_device  # These import torch.
        from learners.networks.lookup import build
        from learners.networks.network import Network
        from learners.training import check_model

        check_model(architecture, private=False, device=choose_device("cpu"))
        model = build(architecture, choose_device("cpu"))
        weights = len(model.start) if isinstance(model, Network) else 0
    return weights if weights <= MAX_NETWORK_WEIGHTS else 0


def _linear(settings: MethodSettings) -> MethodSettings:
    return settings.model_copy(update={"teacher_model": LINEAR})


def _linear_facts(facts: Facts) -> Facts:
    return facts.with_method(_linear(facts.settings.method))
