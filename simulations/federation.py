"""A whole federation on one machine: the real apps, masks, noise and ledgers on a local Grid."""

import multiprocessing
import sys
from contextlib import ExitStack, closing

from aggregator.app import aggregate
from aggregator.journal import Journal
from aggregator.results.run import Run
from learners.specs import model_spec
from protocols.observer import Observer
from protocols.privacy.secure_sum import public_key
from protocols.threads import blas_threads
from protocols.transport.local_grid import ForkedGrid, LocalGrid
from simulations.preparing import Simulation
from teacher_node.app import client_app
from teacher_node.handlers import handle
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.ledger import Ledger
from teacher_node.kernel.policy import Policy, approve
from teacher_node.kernel.responder import Responder
from teacher_node.kernel.work import Context

# isort: split
from flwr.clientapp import ClientApp

LEAST_ROWS_TO_FORK = 5_000
REPLY_ROWS = 3_000  # A reply's noise and masks take as long as the votes of so many rows.


def federate(simulation: Simulation, observer: Observer) -> Run:
    """Have every hospital approve the study, and run it over a Grid on this machine."""
    study, pool = simulation.study, simulation.data.pool
    with ExitStack() as stack:

        def app_of(name: str) -> ClientApp:
            ledger = stack.enter_context(closing(Ledger()))
            return client_app(approved_hospital(simulation, name, ledger).answer, _raise)

        if groups := _side_by_side(simulation):
            grid: LocalGrid = stack.enter_context(closing(ForkedGrid(groups, app_of)))
        else:
            apps, progress = {}, observer.progress("Approval")
            for done, name in enumerate(simulation.data.hospitals, 1):
                apps[name] = app_of(name)
                progress(done, len(study.hospitals))
            grid = LocalGrid(apps)
        journal = stack.enter_context(closing(Journal(study)))
        return aggregate(study, pool, grid, journal=journal, observer=observer, simulated=True)


def _side_by_side(simulation: Simulation) -> list[list[str]]:
    """Return a group of hospitals for each core, where a process for each saves time and is safe.

    Torch does not survive a fork, nor do some systems' libraries. Both then use threads instead.
    """
    study, sizes = simulation.study, {n: len(own) for n, own in simulation.data.hospitals.items()}
    if (
        sys.platform != "linux"
        or multiprocessing.current_process().daemon
        or study.encoding.images
        or study.data.text_encoder
        or study.running.device == "cuda"
        or not all(step.numpy_only for step in study.plan)
        or not all(model_spec(name).linear for name in study.method.models)
        or sum(sizes.values()) < max(LEAST_ROWS_TO_FORK, 1.7 * max(sizes.values()))
    ):
        return []
    groups: list[list[str]] = [[] for _ in range(min(blas_threads(), len(sizes)))]
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        min(groups, key=lambda own: sum(REPLY_ROWS + sizes[each] for each in own)).append(name)
    return groups if groups[1:] else []


def approved_hospital(simulation: Simulation, name: str, ledger: Ledger) -> Responder:
    """A hospital that has approved the study, with a lifetime budget of just that much."""
    study, key, entropy = simulation.study, simulation.key(name), simulation.entropy
    cohort = Cohort(simulation.data.hospitals[name], study, entropy.child("secret", name))
    policy = Policy(
        epsilon=study.privacy.epsilon, delta=study.delta, least_colluding_sites=0, simulated=True
    )
    approve(study, cohort, data=b"", own_key=public_key(key), policy=policy, ledger=ledger)
    device = study.running.device
    return Responder(
        study,
        cohort,
        handler=handle,
        key=key,
        ledger=ledger,
        entropy=entropy,
        device=device,
        hide_time=False,
    )


def contexts(simulation: Simulation) -> list[Context]:
    """Return every hospital, for code that may see its exact sums."""
    study, entropy = simulation.study, simulation.entropy
    return [
        Context(
            study,
            hospital,
            Cohort(records, study, entropy.child("secret", hospital.name)),
            study.running.device,
            entropy.child("exact", hospital.name),
        )
        for hospital, records in zip(
            study.hospitals, simulation.data.hospitals.values(), strict=True
        )
    ]


def _raise(error: Exception) -> None:
    """Whoever runs a simulation holds every record already, so a failure need not be hidden."""
    raise error
