"""A study from its first release to its last."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from aggregator.journal import Journal
from aggregator.learning import Learning
from aggregator.methods.method import stages_of
from aggregator.methods.stage import Stage
from aggregator.pool import Pool
from aggregator.releases import Hospitals, Releases, SecureSums
from aggregator.results.privacy_record import absences, privacy_record
from aggregator.results.run import Run, assemble
from protocols.observer import Observer
from protocols.privacy.noise import Entropy
from protocols.records.records import Records
from protocols.study.steps import AnyStep
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from student.calibration import Calibration
from student.tasks import task_of
from student.tuning import Tuning


def run_rounds(
    study: Study,
    pool: Pool,
    releases: Releases,
    *,
    stages: Sequence[Stage] | None = None,
    tuning: Tuning | None = None,
) -> Learning:
    """Run the study's stages, or the given ones. Every release goes through this one loop."""

    def released(
        steps: dict[int, AnyStep], request: Callable[[AnyStep, int], Payload]
    ) -> Iterator[NoisyTotal[AnyStep]]:
        def ask(place: int) -> Payload:
            payload = request(steps[place], place)
            return replace(
                payload,
                content=payload.content | pool.content,
                without=frozenset(learning.left_out),
            )

        for place in steps:
            # 1. The aggregator makes queries from the unlabeled pool.
            queries = partial(ask, place)
            # 2. At each hospital, teachers that learnt at home vote on them.
            # 3. Only the noisy sum of the votes is released.
            total = releases.obtain(place, queries)
            # 4. The student learns from that. A release that was lost stays spent.
            if total:
                yield cast(NoisyTotal[AnyStep], total)

    learning = Learning(
        study,
        task_of(study.outcome),
        pool,
        tuning or Tuning(),
        Entropy.for_simulation(study.running.seed).stream("aggregator"),
        rows=study.patients * (1 - study.method.validation),
        calibration=Calibration.none(len(study.outcome.heads)),
    )
    for stage in stages or stages_of(study.method):
        stage.run(learning, released)
    return learning


def run_study(
    study: Study,
    records: Records | None,
    *,
    journal: Journal,
    exchange: Hospitals | None,
    observer: Observer,
    simulated: bool,
) -> Run:
    """Run a study on the pool's `records`. Without an `exchange`, only the journal is replayed."""
    # What a validation scores was made elsewhere, so a pool gave it only the groups' categories.
    pool = Pool.open(study, None if study.method.validate else records, journal)
    releases = SecureSums(study, journal, exchange)
    learning = run_rounds(study, pool, releases)
    learning.warnings += releases.warnings
    record = privacy_record(study, simulated=simulated, participation=releases.participation())
    for notice in absences(study, record.participation):
        observer.notice(notice)
    return assemble(learning, record, observer)
