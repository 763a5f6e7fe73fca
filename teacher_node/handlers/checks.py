"""Reading the encodings and models that requests carry. What does not fit the study is refused."""

import numpy as np

from learners.architecture import Architecture, Weights
from learners.encoder import Encoder
from learners.model import BASE, SHARE, Model
from learners.specs import LINEAR
from protocols.errors import InputError
from protocols.records.outcome import Outcome
from protocols.study.methods.graded import MAX_ADDED_FEATURES
from protocols.study.request import Refusal, RefusedError, Request, section
from teacher_node.kernel.work import Context


def require(condition: object) -> None:
    """Refuse the request unless a condition on public facts holds."""
    if not condition:
        raise RefusedError(Refusal.MALFORMED)


def checked_encoder(request: Request, context: Context) -> Encoder:
    """Return the study's encoder, with what the request says was learnt since it was drafted."""
    try:
        encoding = context.study.encoding.with_knots(request.section("knots"))
    except ValueError:
        raise RefusedError(Refusal.MALFORMED) from None
    encoder = Encoder(encoding, request.section("learnt"), context.device)
    require(encoder.accepts_learnt())
    return encoder


def checked_model(weights: Weights, architecture: Architecture, *, most_added: int) -> Model:
    """Return a model from a request, if its weights are finite and fit the architecture."""
    model = Model(architecture, weights)
    try:
        model.check()
    except InputError:
        raise RefusedError(Refusal.MALFORMED) from None
    require(not model.is_linear or model.expansion.size <= most_added)
    return model


def checked_student(weights: Weights, name: str, encoder: Encoder, outcome: Outcome) -> Model:
    """Return a student from a request: a model of that name, and any linear one that it corrects."""
    if base := section(weights, BASE):
        checked_model(base, encoder.architecture(LINEAR, outcome), most_added=MAX_ADDED_FEATURES)
        require(np.shape(weights.get(SHARE, ())) == (1,))
    architecture = encoder.architecture(name, outcome)
    return checked_model(weights, architecture, most_added=MAX_ADDED_FEATURES)
