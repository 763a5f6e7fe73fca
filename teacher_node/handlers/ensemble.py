"""Each teacher's ballot in the ensemble, and the training of DP-SGD teachers."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import ValidationError

from learners.model import BASE
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.outcomes import outcome_kind
from protocols.study.methods.ensemble import Training, Votes, VotesRequest
from protocols.study.request import Refusal, RefusedError, Request
from teacher_node.handlers.checks import checked_encoder, checked_model, checked_student, require
from teacher_node.kernel.parts import Ballots, PrivateTeachers
from teacher_node.kernel.work import Context, Work

if TYPE_CHECKING:
    from teacher_node.handlers.ensemble_teachers import Teachers

MAX_LEARNING_RATE, MOMENTUM = 0.1, 0.9


def votes(step: Votes, request: Request, context: Context) -> Work:
    study = context.study
    if study.method.teachers == "dp-sgd" and context.trained is None:
        raise RefusedError(Refusal.OUT_OF_ORDER)
    teachers = _teachers(request, context)
    model = teachers.architecture
    asked = VotesRequest.read(request, step, inputs=model.input_shape, outputs=model.outputs)
    if asked.start:
        checked_model(asked.start, model, most_added=0)

    # The largest teachers' votes have the step's weight, and smaller ones' proportionally less.
    size = study.patients_each(context.hospital) / max(map(study.patients_each, study.hospitals))

    def answers(logits: Floats) -> Ints:
        """For a rank, a teacher compares its score with the reference, or else with its own median."""
        logits = logits if asked.prior is None else logits - asked.prior
        if step.question == "class":
            return model.link.answers(logits).astype(np.int16)
        scores = model.link.head_scores(logits)
        middle = (
            np.median(scores, axis=1, keepdims=True) if asked.reference is None else asked.reference
        )
        return np.asarray(scores > middle, np.int8)

    def work() -> Ballots:
        polls = ((poll.teachers, answers(poll.logits)) for poll in teachers.polls(asked))
        return Ballots(polls, round(step.weight * size))

    return work


def training(step: Training, request: Request, context: Context) -> Work:
    """The plan fixes the sampling, the clip and the noise. The request gives the optimiser.

    It may give a linear student to correct too, whose logits are exact. It never gives the teachers'
    own first weights, for crafted ones could magnify rounding that turns on other patients.
    """
    from learners.settings import OptimizerSettings

    teachers = _teachers(request, context)
    try:
        optimizer = OptimizerSettings.model_validate_json(request.content["optimizer"].tobytes())
    except (KeyError, ValidationError):
        raise RefusedError(Refusal.MALFORMED) from None
    # Adam's steps are bounded by its rate. Weights that ran away could magnify rounding as well.
    runs_away = optimizer.learning_rate > MAX_LEARNING_RATE or optimizer.weight_decay > 1
    require(not runs_away and (optimizer.algorithm, optimizer.momentum) == ("adam", MOMENTUM))
    return lambda: PrivateTeachers(teachers.train_privately(step, optimizer))


def _teachers(request: Request, context: Context) -> "Teachers":
    from teacher_node.handlers.ensemble_teachers import Teachers  # which imports torch

    study, encoder = context.study, checked_encoder(request, context)
    if not outcome_kind(study.outcome).has_classes:
        raise RefusedError(Refusal.NOT_PLANNED)
    architecture, base = encoder.architecture(study.method.teacher_model, study.outcome), None
    if weights := request.section(BASE):
        require(architecture.spec.stacked)
        base = checked_student(weights, LINEAR, encoder, study.outcome)
    return Teachers(context, encoder, architecture, base)
