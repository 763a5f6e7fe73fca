"""Each teacher's ballot in the ensemble, and the training of DP-SGD teachers."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ValidationError

from learners.linear.fixed_point import LARGEST
from learners.model import BASE
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.outcomes import outcome_kind
from protocols.records.arrays.encoding import LARGEST_VALUE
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
    weights = 1 + model.features + (teachers.base.expansion.size if teachers.base else 0)
    asked = VotesRequest.read(
        request, step, inputs=model.input_shape, heads=model.link.heads, weights=weights
    )
    # Queries shape a scikit-learn teacher's rows, so they are bounded as records are.
    largest = LARGEST_VALUE if study.encoding.arrays else LARGEST
    asked = replace(asked, queries=asked.queries.clip(-largest, largest))
    if asked.basis is not None and context.trained is not None:
        require(model.spec.linear and asked.basis.shape == (1 + model.features, model.features))
    elif asked.basis is not None and not model.spec.linear:
        rows, axes = asked.basis.shape
        require(len(model.input_shape) == 1 and axes < rows == 1 + model.features)
    if asked.start:
        checked_model(asked.start, model, most_added=0)

    # The largest teachers' votes have the step's weight, and smaller ones' proportionally less.
    size = study.patients_each(context.hospital) / max(map(study.patients_each, study.hospitals))

    # Its draws are public. They differ between rounds and hospitals, so that their errors cancel.
    seed = request.release * len(study.hospitals) + study.hospitals.index(context.hospital)
    even = model.link.head_scores(np.zeros((1, model.outputs)))

    def answers(teacher: int, logits: Floats) -> Ints:
        """Return the head that a teacher would raise most, or for each head whether it would."""
        scores = model.link.head_scores(np.ascontiguousarray(logits)) - even
        if asked.reference is not None:
            scores -= asked.reference
        elif asked.base:
            scores -= scores.mean(axis=0)
        if asked.spread is not None:
            shifts = np.random.default_rng([seed, teacher]).uniform(-1, 1, scores.shape)
            scores = scores / asked.spread + shifts
        if step.answers > 2:
            return np.asarray(scores.argmax(axis=1, keepdims=True), np.int16)
        return np.asarray(scores > 0, np.int8)

    def work() -> Ballots:
        polls = (
            (numbers, np.stack(list(map(answers, numbers, logits))))
            for numbers, logits in teachers.polls(asked, seed)
            if len(numbers)
        )
        return Ballots(polls, round(step.weight * size))

    return work


def training(step: Training, request: Request, context: Context) -> Work:
    """The plan fixes the sampling, the clip and the noise. The request gives the optimiser.

    It may give a linear student to correct too, and a basis for linear teachers. Products with both
    are exact. It never gives the teachers' own first weights, for crafted ones could magnify
    rounding that turns on other patients.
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
    model = teachers.architecture
    basis = request.optional_floats("basis", 1 + model.features, model.features)
    require(basis is None or model.spec.linear)
    return lambda: PrivateTeachers(teachers.train_privately(step, optimizer, basis))


def _teachers(request: Request, context: Context) -> "Teachers":
    from teacher_node.handlers.ensemble_teachers import Teachers  # which imports torch

    study, encoder = context.study, checked_encoder(request, context)
    if not outcome_kind(study.outcome).has_classes:
        raise RefusedError(Refusal.NOT_PLANNED)
    architecture, base = encoder.architecture(study.method.teacher_model, study.outcome), None
    if weights := request.section(BASE):
        base = checked_student(weights, LINEAR, encoder, study.outcome)
    return Teachers(context, encoder, architecture, base)
