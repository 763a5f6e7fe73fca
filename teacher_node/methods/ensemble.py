"""How a hospital answers the ensemble's steps."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ValidationError

from learners.architecture import Architecture
from learners.model import BASE, head_scores
from learners.settings import OptimizerSettings
from learners.specs import LINEAR, StackedSpec
from protocols.arrays import Floats, Ints
from protocols.study.methods.ensemble import Training, Votes, VotesRequest
from protocols.study.request import Refusal, RefusedError, Request
from student.tasks import task_of
from teacher_node.work import (
    Context,
    Result,
    Work,
    checked_encoder,
    checked_model,
    checked_student,
    prepare,
)

if TYPE_CHECKING:
    from teacher_node.methods.ensemble_teachers import Teachers

MAX_LEARNING_RATE, MOMENTUM = 0.1, 0.9


@prepare.register
def votes(step: Votes, request: Request, context: Context) -> Work:
    study = context.study
    if study.method.teachers == "dp-sgd" and context.trained is None:
        raise RefusedError(Refusal.OUT_OF_ORDER)
    teachers = _teachers(request, context)
    model: Architecture = teachers.architecture
    asked = VotesRequest.read(request, step, inputs=model.input_shape, outputs=model.outputs)
    if asked.start:
        checked_model(asked.start, model, most_added=0)

    def work() -> Result:
        polls = (poll.logits for poll in teachers.polls(asked))
        if (prior := asked.prior) is not None:
            polls = (logits - prior for logits in polls)
        with np.errstate(all="ignore"):
            counts = count_votes(
                polls, step, multi_label=model.multi_label, reference=asked.reference
            )
        # The largest teachers' votes have the step's weight, and smaller ones' proportionally less.
        size = study.patients_each(context.hospital) / max(
            map(study.patients_each, study.hospitals)
        )
        return Result(max(1, round(step.weight * size)) * counts)

    return work


@prepare.register
def training(step: Training, request: Request, context: Context) -> Work:
    """The plan fixes the sampling, the clip and the noise. The request gives the optimiser.

    It may give a linear student to correct too, whose logits are exact. It never gives the teachers'
    own first weights, for crafted ones could magnify rounding that turns on other patients.
    """
    teachers = _teachers(request, context)
    try:
        optimizer = OptimizerSettings.model_validate_json(request.content["optimizer"].tobytes())
    except (KeyError, ValidationError):
        raise RefusedError(Refusal.MALFORMED) from None
    # Adam's steps are bounded by its rate. Weights that ran away could magnify rounding as well.
    runs_away = optimizer.learning_rate > MAX_LEARNING_RATE or optimizer.weight_decay > 1
    if runs_away or (optimizer.algorithm, optimizer.momentum) != ("adam", MOMENTUM):
        raise RefusedError(Refusal.MALFORMED)
    return lambda: Result(np.zeros(0, np.int64), teachers.train_privately(step, optimizer))


def _teachers(request: Request, context: Context) -> "Teachers":
    from teacher_node.methods.ensemble_teachers import Teachers  # which imports torch

    study, encoder = context.study, checked_encoder(request, context)
    if not task_of(study.outcome).has_classes:
        raise RefusedError(Refusal.NOT_PLANNED)
    architecture, base = encoder.architecture(study.method.teacher_model, study.outcome), None
    if weights := request.section(BASE):
        if not isinstance(architecture.spec, StackedSpec):
            raise RefusedError(Refusal.MALFORMED)
        base = checked_student(weights, LINEAR, encoder, study.outcome)
    return Teachers(context, encoder, architecture, base)


def count_votes(
    polls: Iterable[Floats], step: Votes, *, multi_label: bool, reference: Floats | None = None
) -> Ints:
    """Each poll is (teachers, queries, outputs). A teacher gives each question one answer.

    For a rank, a teacher compares its score with the `reference`, or else with its own median.
    """
    counts = np.zeros(step.shape, np.int64)
    for logits in polls:
        if step.question == "rank":
            moves = head_scores(logits, multi_label=multi_label)
            middle = np.median(moves, axis=1, keepdims=True) if reference is None else reference
            answers = moves > middle
        else:
            answers = logits > 0 if multi_label else logits.argmax(axis=2)[..., None]
        for answer in range(step.answers):
            counts[..., answer] += (answers == answer).sum(axis=0)
    return counts
