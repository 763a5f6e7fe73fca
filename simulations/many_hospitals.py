"""A federation of many hospitals, whose sums are worked out in one pass over all their records.

A message, a ledger entry and a mask for every other hospital take far longer than a small
hospital's votes, and change no sum. The same handlers and the same clipping give each patient's
part, and each hospital draws the share of noise that its app would. So with a seed, every release
is the one that `federate` gives, to the bit.
"""

from collections.abc import Collection, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pandas as pd

from aggregator.journal import Journal
from aggregator.results.run import Run
from aggregator.rounds import run_study
from protocols.arrays import Ints
from protocols.errors import raise_problems
from protocols.observer import Observer
from protocols.outcomes import outcome_kind
from protocols.privacy.secure_sum import framed
from protocols.study.plan_validation import plan_problems
from protocols.study.request import Request
from protocols.study.steps import Step
from protocols.threads import threaded_map
from simulations.preparing import Simulation
from teacher_node.handlers import handle
from teacher_node.kernel.clipping import exact_sum
from teacher_node.kernel.cohort import Cohort, Hashes, keyed_hashes
from teacher_node.kernel.work import Context

#: Up to so many hospitals, each runs its own app. That costs about 0.1 s a hospital.
MOST_APPS = 50
SHARES_AT_ONCE = 64


def suits(simulation: Simulation) -> bool:
    """Return whether the hospitals are many, and every step is a sum of each row's own part."""
    study = simulation.study
    return len(study.hospitals) > MOST_APPS and all(step.numpy_only for step in study.plan)


def federate_many(simulation: Simulation, observer: Observer) -> Run:
    study, pool = simulation.study, simulation.data.pool
    raise_problems(plan_problems(study))
    hospitals = AllHospitals(simulation, observer)
    with closing(Journal(study)) as journal:
        return run_study(
            study, pool, journal=journal, exchange=hospitals, observer=observer, simulated=True
        )


class AllHospitals:
    """Replies that add up as the hospitals' masked ones do. Nobody is ever away."""

    def __init__(self, simulation: Simulation, observer: Observer) -> None:
        self._study, self._entropy, self._observer = simulation.study, simulation.entropy, observer
        self._places = {each.name: at for at, each in enumerate(self._study.hospitals)}
        self._everyone = _Everyone(simulation)

    def present(self) -> Collection[str]:
        return self._places.keys()

    def nonces(self, hospitals: Collection[str], /) -> bytes:
        return b""

    def ask(self, data: bytes, hospitals: Collection[str], what: str, /) -> list[bytes]:
        study, everyone, request = self._study, self._everyone, Request.from_bytes(data)
        step, names = study.plan[request.release], list(hospitals)
        progress = self._observer.progress(what)
        context = JoinedContext(
            study,
            study.hospitals[0],
            everyone,
            study.running.device,
            self._entropy,
            homes=everyone.places,
        )
        rows, places = everyone.asked(step), np.array([self._places[name] for name in names])
        if step.stands_alone:
            ends = np.searchsorted(everyone.places[rows], [places, places + 1])
            groups = [([name], rows[a:b]) for name, a, b in zip(names, *ends, strict=True)]
        else:
            groups = [(names, rows[np.isin(everyone.places[rows], places)])]
        replies, nothing = list[bytes](), framed(np.zeros(step.size, np.int64)).tobytes()
        with np.errstate(all="ignore"):
            parts = handle(step, request, context)()
            for summed, own in groups:
                exact = exact_sum(step, parts, own, everyone.patient)
                noisy = self._noised(step, request.release, exact, summed)
                replies += [framed(noisy).tobytes(), *[nothing] * (len(summed) - 1)]
                progress(len(replies), len(names))
        return replies

    def _noised(self, step: Step, release: int, exact: Ints, names: list[str]) -> Ints:
        """Return a sum with the share of noise of each of its hospitals.

        Without a seed, the noise is bound to the sum, so that one noise never covers two.
        """
        shares, zeros, entropy = self._study.shares_among(len(names)), 0 * exact, self._entropy
        if self._study.running.seed is None:
            entropy = entropy.child(exact.tobytes().hex())

        def added(first: int) -> Ints:
            total = np.zeros(step.size, np.int64)
            for at, name in enumerate(names[first : first + SHARES_AT_ONCE], first):
                stream = entropy.child("hospital", name).child("release", release).stream()
                total += step.noised(zeros if at else exact, shares, stream)
            return total

        return np.asarray(sum(threaded_map(added, range(0, len(names), SHARES_AT_ONCE))))


class _Everyone(Cohort):
    """All the hospitals' cohorts, one after another. `places` has each row's place on the roster.

    An id at two hospitals is two patients, and each is hashed under their own hospital's secret.
    """

    def __init__(self, simulation: Simulation) -> None:
        study, entropy, data = simulation.study, simulation.entropy, simulation.data
        records, sizes = data.together(), [len(each) for each in data.hospitals.values()]
        labelled, truth = outcome_kind(study.outcome).read(records, study.label)
        if not labelled.all():
            records = records.take(np.flatnonzero(labelled))
        super().__init__(records, study, entropy, truth=truth[labelled])
        self.places = np.repeat(np.arange(len(sizes)), sizes)[labelled]
        self.patient = pd.factorize(self.patient * len(sizes) + self.places)[0]
        self._secrets = [entropy.child("secret", name) for name in data.hospitals]

    def _keyed(self, names: Iterable[bytes], rows: Ints, purpose: str, words: int) -> Hashes:
        names, counts = iter(names), np.bincount(self.places[rows], minlength=len(self._secrets))
        return np.concatenate(
            [
                keyed_hashes(islice(names, count), secret.child(purpose, self._study.id), words)
                for secret, count in zip(self._secrets, counts.tolist(), strict=True)
            ]
        )


@dataclass(frozen=True)
class JoinedContext(Context):
    """That of one cohort of all hospitals' rows. `homes` has each row's place on the roster."""

    homes: Ints = field(kw_only=True)

    def place(self, rows: Ints) -> Ints:
        return self.homes[rows]
