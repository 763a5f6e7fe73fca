"""A study's student, from the hospitals' noisy sums without the messages that would carry them.

A comparison runs over a hundred studies, and scores only their students. Masks cancel and ledgers
change no reply, so both are left out. Teachers vote through the hospitals' own code, and each sum
carries the noise of every hospital's share. The canary audit runs the whole protocol instead.
"""

from collections.abc import Callable

import numpy as np

from aggregator.learning import Learning
from aggregator.rounds import run_rounds
from protocols.arrays import Ints
from protocols.study.cohort_counts import CohortCounts
from protocols.study.request import Request
from protocols.study.settings import Settings
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from simulations.comparison.cohorts import Cohorts
from simulations.comparison.trial import Trial
from simulations.many_hospitals import JoinedContext
from teacher_node.handlers import handle
from teacher_node.kernel.work import Context, bounded_work


def direct_learning(trial: Trial, settings: Settings) -> Learning:
    """Return what a study learns, with the distribution that it has in `federate`."""
    study = trial.draft(settings)
    return trial.once(
        ("learning", settings.model_dump_json()),
        lambda: run_rounds(study, trial.pool(study), DirectSums(trial, study)),
    )


class DirectSums:
    """The releases that a student learns from. With `trusted`, one party adds just the full noise."""

    def __init__(self, trial: Trial, study: Study, *, trusted: bool = False) -> None:
        self._study, self._entropy = study, trial.entropy.child("direct", int(trusted))
        self._cohorts, self._homes = Cohorts.of(trial, study), trial.data.hospital
        self.trained: dict[str, bytes] = {}
        self._hospitals = 1 if trusted else len(study.hospitals)

    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal[Step] | None:
        step, hospitals = self._study.plan[place], self._hospitals
        if step.held_out or isinstance(step, CohortCounts):
            return None
        payload, shares = ask(), self._study.shares_among(hospitals)
        roster = self._study.hospitals
        absent = tuple(at for at, each in enumerate(roster) if each.name in payload.without)
        request = Request(self._study.fingerprint, place, payload.content, absent)
        declared = 1 - sum(roster[at].patients for at in absent) / self._study.patients
        request = Request.from_bytes(request.to_bytes())
        stream = self._entropy.stream("noise", place)
        if step.stands_alone:
            own = [
                step.estimate(step.noised(exact, 1, stream), 1, 1)
                for exact in self.exact_sums(step, request)
            ]
            values, variance = np.array([each for each, _ in own]), own[0][1]
        else:
            # The noise is infinitely divisible: n shares of 1 / h each are one share of n / h.
            noisy = step.noised(
                self.exact_sums(step, request).sum(axis=0), shares / hospitals, stream
            )
            values, variance = step.estimate(noisy, hospitals, shares)
        return NoisyTotal(
            step, request, values, variance, payload.pool_rows, step.share_asked * declared
        )

    def exact_sums(self, step: Step, request: Request) -> Ints:
        """Return the sum of each hospital that is asked, or else one over all the patients."""
        study, entropy = self._study, self._entropy.child("release", request.release)
        everyone, first, device = self._cohorts.everyone, study.hospitals[0], study.running.device
        if step.numpy_only and not (step.stands_alone or request.absent):
            joined = JoinedContext(study, first, everyone, device, entropy, homes=self._homes)
            return bounded_work(handle, step, request, joined)().total[None]
        totals = []
        for hospital in study.taking_part(request.absent):
            name = hospital.name
            cohort, trained = self._cohorts.hospitals[name], self.trained.get(name)
            own = Context(study, hospital, cohort, device, entropy.child(name), trained)
            result = bounded_work(handle, step, request, own)()
            totals.append(result.total)
            if result.teachers is not None:
                self.trained[name] = result.teachers
        return np.array(totals)
