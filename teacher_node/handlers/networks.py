"""Each patient's graded votes for a network: their gradient, or else their verdict on it."""

from dataclasses import replace

import numpy as np

from learners.devices import choose_device, upload
from learners.examples import Examples
from learners.networks.lookup import build
from learners.networks.network import Network
from learners.networks.whitening import Whitening
from learners.specs import LINEAR
from learners.teachers.networks import Queries, Voters, patient_votes
from protocols.arrays import Floats, Ints
from protocols.batches import Subset
from protocols.outcomes import outcome_kind
from protocols.study.methods.networks import JUDGES, NetworkRequest, NetworkVotes
from protocols.study.request import Refusal, RefusedError, Request
from teacher_node.handlers.checks import checked_encoder, checked_student
from teacher_node.kernel.parts import Vectors
from teacher_node.kernel.work import Context, Work


def network_votes(step: NetworkVotes, request: Request, context: Context) -> Work:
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
    queries = Queries(whitening, upload(asked.judging, network.device))
    baseline = asked.baseline.astype(float)
    part = asked.replaced and checked_student(asked.replaced, LINEAR, encoder, study.outcome)

    def residuals(rows: Ints, logits: Floats) -> Floats:
        own = kind.residuals(link.head_logits(logits), cohort.truth[rows], baseline)
        return link.output_errors(own)

    def work() -> Vectors:
        rows = cohort.asked(step)
        keys, lot = np.divmod(cohort.teacher(2**62), JUDGES)
        linear, replaced = np.zeros((2, len(cohort), link.outputs), np.float32)
        features = Subset(cohort.inputs(LINEAR, encoder), rows)
        linear[rows], replaced[rows] = base.logits(features), part.logits(features) if part else 0
        examples = Examples(inputs=cohort.inputs(name, encoder), offsets=linear)
        if kind.has_classes:
            targets = link.class_probabilities(cohort.truth.astype(np.float32))
            examples = replace(examples, targets=targets)
        else:
            examples = replace(examples, residuals=residuals)
        voters = Voters(
            rows=rows,
            patient=cohort.patient[rows],
            keys=keys[rows],
            judges=lot == 0,
            replaced=replaced,
            declared=context.hospital.patients,
            most_rows=study.data.most_rows or 1,
        )
        return Vectors(patient_votes(network, queries, examples, voters))

    return work
