"""What one of the stroke trial's ten hospitals can do to a study, by damage or by lying."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from aggregator.journal import Journal
from aggregator.pool import Pool
from aggregator.releases import SIZE_SLACK, SecureSums, step_name
from aggregator.results.run import student_of
from aggregator.rounds import run_rounds
from benchmarks.deployed_study import LABEL
from benchmarks.tasks import stroke
from protocols.arrays import Floats
from protocols.observer import Observer
from protocols.records.records import Records
from protocols.study.request import Request
from protocols.study.settings import Settings
from protocols.study.steps import Step
from protocols.study.totals import NoisyTotal, Payload
from simulations.federation import approved_hospital, contexts
from simulations.preparing import Simulation, prepare
from student.evaluation import evaluate
from teacher_node.handlers import handle
from teacher_node.kernel.ledger import Ledger
from teacher_node.kernel.work import bounded_work

Lie = Callable[[NoisyTotal[Step]], Floats | float]


class Hospitals:
    """They answer in this process. `faulty` is away, or sends random bytes for one release."""

    def __init__(
        self, simulation: Simulation, faulty: str, *, away: bool = False, garbled: int | None = None
    ) -> None:
        names = [name for name in simulation.data.hospitals if not (away and name == faulty)]
        self._all = {name: approved_hospital(simulation, name, Ledger()) for name in names}
        self._faulty, self._garbled = faulty, garbled

    def present(self) -> Collection[str]:
        return self._all.keys()

    def nonces(self, hospitals: Collection[str]) -> bytes:
        return b""

    def ask(self, request: bytes, hospitals: Collection[str], what: str) -> list[bytes]:
        replies = {name: self._all[name].answer(request) for name in hospitals}
        if Request.from_bytes(request).release == self._garbled:
            replies[self._faulty] = np.random.default_rng(0).bytes(len(replies[self._faulty]))
        return list(replies.values())


@dataclass
class LiedTo:
    """Releases whose rounds of votes have a lie added. The liar is honest in every other release."""

    sums: SecureSums
    lie: Lie

    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal[Step] | None:
        total = self.sums.obtain(place, ask)
        if total and total.step.is_round:
            return replace(total, values=total.values + self.lie(total))
        return total


def result(simulation: Simulation, hospitals: Hospitals, lie: Lie = lambda total: 0) -> str:
    """Return the student's AUROC and mean risk on the test patients, and whether it is warned of."""
    study, test, journal = simulation.study, simulation.data.test, Journal(simulation.study)
    assert test
    pool = Pool.open(study, simulation.data.pool, journal)
    learning = run_rounds(study, pool, LiedTo(SecureSums(study, journal, hospitals), lie))
    student, warned = student_of(learning), any("Do not use" in each for each in learning.warnings)
    auroc, risk = evaluate(student, test)[0].auroc, student.predict_proba(test.table)[:, 1].mean()
    return f"AUROC {auroc:.4f}, mean risk {risk:.3f}{', warned' if warned else ''}"


def lies(simulation: Simulation, liar: str) -> dict[str, Lie]:
    """Return what the liar might add to a round's sum. Each passes the checks of a sum."""
    study, own = simulation.study, simulation.data.hospitals[liar].table
    flipped = {liar: Records.load(own.assign(**{LABEL: 1 - own[LABEL].astype(int)}))}
    data = replace(simulation.data, hospitals=simulation.data.hospitals | flipped)
    at = list(data.hospitals).index(liar)
    honest, reverse = contexts(simulation)[at], contexts(replace(simulation, data=data))[at]
    rounds = [place for place, step in enumerate(study.plan) if step.is_round]

    def flip(total: NoisyTotal[Step]) -> Floats:
        true, false = (
            bounded_work(handle, total.step, total.request, each)().total
            for each in (honest, reverse)
        )
        return np.asarray((false - true).reshape(total.values.shape) / total.step.unit)

    def repeated(count: int) -> Lie:
        return lambda total: count * flip(total)

    def largest(total: NoisyTotal[Step]) -> Floats:
        way = flip(total)
        return np.asarray(way * (SIZE_SLACK - 1) * study.patients / np.linalg.norm(way))

    def only_in(place: int) -> Lie:
        return lambda total: largest(total) if total.request.release == place else 0

    return {
        "Votes from flipped labels": flip,
        **{f"The same change, {count} times over": repeated(count) for count in (2, 3, 5)},
        "The largest sum, in every round": largest,
        **{
            f"The largest sum, in round {at + 1}": only_in(rounds[at])
            for at in (0, 4, len(rounds) - 1)
        },
    }


def main() -> None:
    logging.disable(logging.WARNING)
    settings = Settings().with_options(label=LABEL, site="site", seed=0)
    simulation = prepare(settings, Observer(), records=stroke())
    study = simulation.study
    faulty = min(study.hospitals, key=lambda each: abs(each.patients - study.patients / 10))
    name = faulty.name
    print(f"{name} has {faulty.patients:,} of {study.patients:,} patients.")
    print(f"No fault: {result(simulation, Hospitals(simulation, name))}")
    print(f"Without it: {result(simulation, Hospitals(simulation, name, away=True))}")
    for place in range(len(study.plan)):
        found = result(simulation, Hospitals(simulation, name, garbled=place))
        print(f"Random bytes in {step_name(study, place)}: {found}", flush=True)
    for what, lie in lies(simulation, name).items():
        print(f"{what}: {result(simulation, Hospitals(simulation, name), lie)}", flush=True)


if __name__ == "__main__":
    main()
