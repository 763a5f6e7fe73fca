"""Each patient's graded votes for a network: their gradient, or else their verdict on it."""

from collections.abc import Iterator

import numpy as np

from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.batches import Subset
from protocols.outcomes import outcome_kind
from protocols.study.methods.networks import (
    CHECKS,
    JUDGES,
    NetworkRequest,
    NetworkVotes,
    judge_votes,
)
from protocols.study.request import Refusal, RefusedError, Request
from teacher_node.handlers.checks import checked_encoder, checked_student
from teacher_node.kernel.parts import Block, Vectors
from teacher_node.kernel.work import Context, Work


def network_votes(step: NetworkVotes, request: Request, context: Context) -> Work:
    from learners.devices import choose_device, upload  # These import torch.
    from learners.networks.lookup import build
    from learners.networks.network import Network
    from learners.networks.whitening import Whitening
    from learners.teachers.networks import patient_gradients

    study, cohort, encoder = context.study, context.cohort, checked_encoder(request, context)
    name, kind = study.method.teacher_model, outcome_kind(study.outcome)
    model = checked_student(request.section("student"), name, encoder, study.outcome)
    network = build(model.architecture, choose_device(context.device), start=model.weights)
    base, link, heads = model.base, model.architecture.link, len(study.outcome.heads)
    if not (base and isinstance(network, Network) and len(network.start) == step.weights):
        raise RefusedError(Refusal.MALFORMED)
    asked = NetworkRequest.read(request, matrices=network.matrices, heads=heads, cells=kind.cells)
    whitening = [
        Whitening(*(upload(side, network.device).clone() for side in own)) for own in asked.queries
    ]
    baseline = asked.baseline.astype(float)

    def batches() -> Iterator[tuple[Ints, list[Block]]]:
        rows = cohort.asked(step)
        keys, lot = np.divmod(cohort.teacher(2**62), JUDGES)
        linear = np.zeros((len(cohort), heads))
        linear[rows] = link.head_logits(base.logits(Subset(cohort.inputs(LINEAR, encoder), rows)))
        verdicts = np.zeros((len(cohort) + 1, CHECKS))  # The last is for padding.

        def errors(logits: Floats, own: Ints) -> Floats:
            correction = np.nan_to_num(link.head_logits(logits)).astype(float)
            truth, judges = cohort.truth[own], lot[own, None] == 0
            votes = judge_votes(kind, linear[own], correction, truth, baseline) * asked.judging
            verdicts[own] = np.nan_to_num(votes).clip(-1, 1).cumsum(axis=1)[:, -1] * judges
            residuals = kind.residuals(linear[own] + correction, truth, baseline)
            return link.output_errors(np.where(judges, 0, residuals))

        for places, blocks in patient_gradients(
            network,
            whitening,
            cohort.inputs(name, encoder),
            errors,
            rows=rows,
            patient=cohort.patient[rows],
            keys=keys[rows],
            declared=context.hospital.patients,
        ):
            yield places[:, 0], [*blocks, (verdicts[places].sum(axis=1),)]

    return lambda: Vectors(batches())
