"""How a hospital answers a network's round of graded votes. Each patient is a teacher."""

import numpy as np

from learners.model import head_logits, output_errors
from learners.specs import LINEAR
from learners.teachers.graded import clipped_table
from protocols.arrays import Floats, Ints
from protocols.batches import Subset
from protocols.study.methods.networks import CHECKS, JUDGES, NetworkRequest, NetworkVotes
from protocols.study.request import Refusal, RefusedError, Request
from student.graded.judging import judge_votes
from student.tasks import task_of
from teacher_node.work import Context, Result, Work, checked_encoder, checked_student, prepare


@prepare.register
def network_round(step: NetworkVotes, request: Request, context: Context) -> Work:
    from learners.devices import choose_device  # These import torch.
    from learners.engine.loader import upload
    from learners.networks.lookup import build
    from learners.networks.network import Network
    from learners.networks.whitening import Whitening
    from learners.teachers.networks import network_votes

    study, cohort, encoder = context.study, context.cohort, checked_encoder(request, context)
    name, task, heads = study.method.teacher_model, task_of(study.outcome), len(study.outcome.heads)
    model = checked_student(request.section("student"), name, encoder, study.outcome)
    network = build(model.architecture, choose_device(context.device), start=model.weights)
    base = model.base
    if not (base and isinstance(network, Network) and len(network.start) == step.weights):
        raise RefusedError(Refusal.MALFORMED)
    asked = NetworkRequest.read(request, matrices=network.matrices, heads=heads, cells=task.cells)
    whitening = [
        Whitening(*(upload(side, network.device).clone() for side in own)) for own in asked.queries
    ]
    baseline = asked.baseline.astype(float)

    @np.errstate(all="ignore")
    def work() -> Result:
        rows = np.flatnonzero(~cohort.held_out)
        keys, lot = np.divmod(cohort.teacher(2**62), JUDGES)
        linear, corrections = np.zeros((2, len(lot), heads))
        linear[rows] = head_logits(base.logits(Subset(cohort.inputs(LINEAR, encoder), rows)), heads)

        def errors(logits: Floats, own: Ints) -> Floats:
            corrections[own] = np.nan_to_num(head_logits(logits, heads))
            residuals = task.residuals(linear[own] + corrections[own], cohort.truth[own], baseline)
            return output_errors(residuals * (lot[own, None] > 0), model.architecture.outputs)

        taught = network_votes(
            network,
            whitening,
            cohort.inputs(name, encoder),
            errors,
            rows=rows,
            patient=cohort.patient[rows],
            keys=keys[rows],
            declared=context.hospital.patients,
        )
        own = rows[lot[rows] == 0]
        votes = judge_votes(task, linear[own], corrections[own], cohort.truth[own], baseline)
        judged = clipped_table(
            cohort.patient[own, None, None], np.arange(CHECKS), votes * asked.judging, CHECKS
        )
        return Result(np.concatenate([taught, judged]))

    return work
