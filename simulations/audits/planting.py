"""The canary audit of a real run: the hospitals' own code, masks and noise.

The attacker is as strong as the guarantee allows. It knows every other record and every shard, so
it can compute each round's counts but for the canaries and the noise.
"""

import copy
import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from aggregator.journal import Journal
from aggregator.rounds import run_study
from protocols.arrays import Bools, Ints
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.privacy.noise import Entropy
from protocols.privacy.secure_sum import tally
from protocols.records.read.headers import find
from protocols.records.records import Records
from protocols.study.request import Request
from protocols.study.steps import Step
from protocols.study.study import Hospital, Study
from simulations.audits.canaries import CanaryBound, audit_faults, canary_bound
from simulations.federation import approved_hospital
from simulations.preparing import Simulation
from teacher_node.handlers import handle
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.ledger import Ledger
from teacher_node.kernel.work import Context, bounded_work

CANARIES, CANARY_SHARE = 300, 0.1  # in all, and of one hospital's patients
Round = tuple[Step, Request, Ints]


@dataclass(frozen=True)
class RunAudit:
    """`noise` is the deviation seen in the released votes, over the one that was accounted.

    `reach` is the furthest that a canary moved a round's sum, over the most that was charged for.
    """

    bound: CanaryBound
    noise: float
    noise_error: float
    reach: float

    def faults(self, epsilon: float) -> list[str]:
        """Return the ways in which the run fell short of its stated `epsilon`."""
        return audit_faults(self.bound.epsilon, epsilon, self.noise, self.noise_error, self.reach)


def audit_run(
    simulation: Simulation,
    *,
    canaries: int = CANARIES,
    noise: float = 1.0,
    confidence: float = 0.95,
) -> RunAudit:
    """Plant canaries, run the study, and look for them in its noisy votes.

    A `noise` below 1 weakens every hospital's noise by that factor and leaves the stated ε as it
    is. That is a control, which the audit should catch.
    """
    study = simulation.study
    if study.method.teachers != "plain" or study.method.mechanism not in ("laplace", "skellam"):
        raise InputError("The canary audit needs plain teachers, and laplace or skellam noise.")
    if not 0 < noise <= 1:
        raise InputError(f"The share of the noise must be above 0 and at most 1, not {noise}.")
    generator = simulation.entropy.stream("canaries")
    sites = _plant(simulation, canaries, generator)
    coins = [generator.random(len(site.canaries)) < 0.5 for site in sites]
    hospitals = {
        site.hospital.name: site.with_canaries(own) for site, own in zip(sites, coins, strict=True)
    }
    run = replace(simulation, data=replace(simulation.data, hospitals=hospitals))
    rounds = _released_votes(replace(run, study=_diluted(study, noise)))

    estimates = []
    for step, request, total in rounds:
        present = len(study.taking_part(request.absent))
        estimates.append(step.estimate(total, present, study.shares_among(present)))
    known, moves = zip(*(site.sums(rounds) for site in sites), strict=True)
    moved = [np.concatenate(own) for own in zip(*moves, strict=True)]
    reach = max(
        step.reach(each) for (step, *_), own in zip(rounds, moved, strict=True) for each in own
    )
    # Everything is in deviations of the noise that was accounted.
    units = [step.unit * math.sqrt(v) for (step, *_), (_, v) in zip(rounds, estimates, strict=True)]
    unexplained = np.concatenate(
        [
            (step.unit * values.ravel() - sum(own[at] for own in known)) / units[at]
            for at, ((step, *_), (values, _)) in enumerate(zip(rounds, estimates, strict=True))
        ]
    )
    effects = np.hstack([own / unit for own, unit in zip(moved, units, strict=True)])
    included = np.concatenate(coins)
    # The best linear guess at each coin, allowing for canaries that move the same counts.
    centred, gram = unexplained - effects.sum(axis=0) / 2, effects @ effects.T
    leftover = centred - np.linalg.lstsq(effects.T, centred)[0] @ effects
    ridge = (4 * leftover.var() + 1e-6) * np.eye(len(gram))
    scores = np.linalg.solve(gram + ridge, effects @ centred)

    squares = (unexplained - included @ effects) ** 2
    return RunAudit(
        bound=canary_bound(included, scores, delta=study.delta, confidence=confidence),
        noise=math.sqrt(squares.mean()),
        # The square of Laplace noise has a variance of 5, and that of Skellam noise less.
        noise_error=math.sqrt(5 / len(squares)) / 2,
        reach=reach,
    )


@dataclass(frozen=True)
class _Site:
    """A hospital's `real` rows and its candidate `canaries`, no two of them at one teacher."""

    study: Study
    hospital: Hospital
    cohort: Cohort
    real: Ints
    canaries: Ints

    def with_canaries(self, coins: Bools) -> Records:
        return self.cohort.records.take(np.r_[self.real, self.canaries[coins]])

    def sums(self, rounds: Sequence[Round]) -> tuple[list[Ints], list[Ints]]:
        """Return, for each round, the real rows' exact sum and what each canary would add to it.

        Both are 0 in a round that went on without this hospital.
        """
        cohort, everyone = copy.copy(self.cohort), np.arange(len(self.cohort.truth))
        context = Context(self.study, self.hospital, cohort, "cpu", Entropy.from_system())
        works = [bounded_work(handle, step, request, context) for step, request, _ in rounds]
        asked = [self.hospital in self.study.taking_part(each.absent) for _, each, _ in rounds]

        def only(rows: Ints) -> list[Ints]:
            cohort.held_out = self.cohort.held_out | ~np.isin(everyone, rows)
            return [here * work().total.ravel() for work, here in zip(works, asked, strict=True)]

        teacher, moves = self.cohort.teacher(self.study.teachers_at(self.hospital)), []
        nobody = only(self.real[:0]) if len(self.canaries) else []
        for canary in self.canaries:
            shard = self.real[teacher[self.real] == teacher[canary]]
            pairs = zip(
                only(np.append(shard, canary)), only(shard) if len(shard) else nobody, strict=True
            )
            moves.append([added - without for added, without in pairs])
        known = only(self.real)
        return known, [
            np.array([move[at] for move in moves]).reshape(len(moves), len(known[at]))
            for at in range(len(rounds))
        ]


def _plant(simulation: Simulation, wanted: int, generator: np.random.Generator) -> list[_Site]:
    """Canaries are pool records with a label that the student will not expect. Small hospitals
    take them first, because their votes are the quickest to recompute. But none takes so many
    that it would fail the screening, unless all must."""
    study, pool, sites = simulation.study, simulation.data.pool, []
    unused, share = generator.permutation(len(pool)), max(CANARY_SHARE, wanted / study.patients)
    for hospital in sorted(study.hospitals, key=lambda hospital: hospital.patients):
        own, teachers = simulation.data.hospitals[hospital.name], study.teachers_at(hospital)
        rows, unused = np.split(
            unused, [min(teachers, wanted, math.ceil(share * hospital.patients))]
        )
        invented = pool.take(rows)
        fields = {study.label: generator.choice(study.outcome.heads, len(rows)).astype(object)}
        if study.data.patient:
            fields[study.data.patient] = np.array([f"fedpate canary {row}" for row in rows], object)
        table = invented.table.assign(
            **{find(invented.table, n) or n: v for n, v in fields.items()}
        )
        records = (
            Records.joined([own, replace(invented, table=table)], own.source) if len(rows) else own
        )
        cohort = Cohort(records, study, simulation.entropy.child("secret", hospital.name))
        real = len(cohort.truth) - len(rows)
        canaries = real + np.unique(cohort.teacher(teachers)[real:], return_index=True)[1]
        sites.append(_Site(study, hospital, cohort, np.arange(real), canaries))
        wanted -= len(canaries)
    return sites


def _diluted(study: Study, noise: float) -> Study:
    """As if invented hospitals were to add most of the shares of the noise."""

    class Diluted(Study):
        def shares_among(self, hospitals: int) -> int:
            return round(study.shares_among(hospitals) / noise**2)

    return Diluted(**{name: getattr(study, name) for name in Study.model_fields})


def _released_votes(simulation: Simulation) -> list[Round]:
    study, rounds = simulation.study, list[Round]()
    with ExitStack() as stack:
        hospitals = {
            name: approved_hospital(simulation, name, stack.enter_context(closing(Ledger())))
            for name in simulation.data.hospitals
        }

        class Recorder:
            def present(self) -> list[str]:
                return list(simulation.data.hospitals)

            def nonces(self, names: Collection[str]) -> bytes:
                return b""

            def ask(self, data: bytes, names: Collection[str], what: str) -> list[bytes]:
                replies = [hospitals[name].answer(data) for name in names]
                request = Request.from_bytes(data)
                if (step := study.plan[request.release]).is_round:
                    rounds.append((step, request, tally(replies, step.size)))
                return replies

        run_study(
            study,
            simulation.data.pool,
            journal=stack.enter_context(closing(Journal(study))),
            exchange=Recorder(),
            observer=Observer(),
            simulated=True,
        )
    return rounds
