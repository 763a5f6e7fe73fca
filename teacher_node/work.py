"""From a step and its request to the work that reads the records.

`prepare` checks a request against public facts, and refuses it or returns the work. No record is
touched until that is called, and from then on no patient's values can make it fail.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch

import numpy as np

from learners.architecture import Architecture, Weights
from learners.encoder import Encoder
from learners.estimators import FITTED
from learners.linear.expansion import Expansion
from learners.model import BASE, SHARE, Model
from learners.specs import LINEAR, StackedSpec, check_weights
from protocols.arrays import Ints
from protocols.errors import InputError
from protocols.privacy.noise import Entropy
from protocols.records.outcome import Outcome
from protocols.study.methods.graded import MAX_ADDED_FEATURES
from protocols.study.request import Refusal, RefusedError, Request, section
from protocols.study.steps import Step
from protocols.study.study import Hospital, Study
from teacher_node.kernel.cohort import Cohort


@dataclass(frozen=True)
class Context:
    """One hospital at one release. `trained` holds the weights of its DP-SGD teachers, if any."""

    study: Study
    hospital: Hospital
    cohort: Cohort
    device: str
    entropy: Entropy
    trained: bytes | None = None


@dataclass(frozen=True)
class Result:
    """The exact `total`, in the step's shape, and any `teachers` to keep for later releases."""

    total: Ints
    teachers: bytes | None = None


Work = Callable[[], Result]


@singledispatch
def prepare(step: Step, request: Request, context: Context) -> Work:
    """Return the work for a step. Each kind registers its own, and any other is refused."""
    raise RefusedError(Refusal.NOT_PLANNED)


def checked_encoder(request: Request, context: Context) -> Encoder:
    """Return the study's encoder, with what the request says was learnt since it was drafted."""
    try:
        encoding = context.study.encoding.with_knots(request.section("knots"))
    except ValueError:
        raise RefusedError(Refusal.MALFORMED) from None
    encoder = Encoder(encoding, request.section("learnt"), context.device)
    if not encoder.accepts_learnt():
        raise RefusedError(Refusal.MALFORMED)
    return encoder


def checked_expansion(arrays: Weights, features: int, *, most_added: int) -> Expansion:
    if all(each.dtype == np.float32 and np.isfinite(each).all() for each in arrays.values()):
        expansion = Expansion.from_arrays(arrays)
        if expansion.fits(features) and expansion.size <= most_added:
            return expansion
    raise RefusedError(Refusal.MALFORMED)


def checked_model(weights: Weights, architecture: Architecture, *, most_added: int) -> Model:
    """Return a model from a request, if its weights are finite and fit the architecture."""
    spec, finite = architecture.spec, (np.isfinite(each).all() for each in weights.values())
    if not (
        weights and all(each.dtype.kind in "fiub" for each in weights.values()) and all(finite)
    ):
        raise RefusedError(Refusal.MALFORMED)
    if FITTED in weights:
        raise RefusedError(Refusal.MALFORMED)
    try:
        if isinstance(spec, StackedSpec):
            shapes = spec.shapes(architecture)
            if spec.linear:
                added = checked_expansion(
                    weights, architecture.features, most_added=most_added
                ).size
                shapes["output.weight"] = architecture.outputs, architecture.features + added
            check_weights(weights, shapes, spec.name)
        else:
            from learners.devices import choose_device
            from learners.networks.lookup import build

            build(architecture, choose_device("cpu"), start=weights)
    except InputError:
        raise RefusedError(Refusal.MALFORMED) from None
    return Model(architecture, weights)


def checked_student(weights: Weights, name: str, encoder: Encoder, outcome: Outcome) -> Model:
    """Return a student from a request: a model of that name, and any linear one that it corrects."""
    if base := section(weights, BASE):
        checked_model(base, encoder.architecture(LINEAR, outcome), most_added=MAX_ADDED_FEATURES)
        if np.shape(weights.get(SHARE, ())) != (1,):
            raise RefusedError(Refusal.MALFORMED)
    architecture = encoder.architecture(name, outcome)
    return checked_model(weights, architecture, most_added=MAX_ADDED_FEATURES)
