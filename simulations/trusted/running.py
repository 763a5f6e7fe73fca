"""A study under a trusted aggregator. Exact counts reach it, so no deployment can do this."""

from collections.abc import Callable

import numpy as np

from aggregator.pool import Pool
from aggregator.releases import step_name
from aggregator.results.privacy_record import PrivacyRecord, privacy_record, rounded_up
from aggregator.results.run import Run, assemble
from aggregator.rounds import run_rounds
from protocols.arrays import Ints
from protocols.errors import InputError, raise_problems
from protocols.observer import Observer
from protocols.privacy import accounting
from protocols.privacy.noise import Entropy
from protocols.privacy.trusted_noise import NoisyArgmax
from protocols.study.request import Request
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from simulations.federation import contexts
from simulations.preparing import Simulation
from simulations.trusted.account import trusted_cost
from simulations.trusted.mechanisms import UNANSWERED, noisy_labels, release_for_budget
from simulations.trusted.sanitising import Sanitiser
from teacher_node.handlers import handle
from teacher_node.kernel.work import bounded_work


def run_trusted(simulation: Simulation, observer: Observer) -> Run:
    """Run the study. With class votes the whole budget buys labels, so there is no calibration."""
    study = simulation.study
    labelling = study.method.votes != "graded"
    releases = (TrustedLabels if labelling else TrustedSums)(simulation, observer)
    learning = run_rounds(releases.study, Pool.open(study, simulation.data.pool), releases)
    return assemble(learning, releases.record(), observer)


class TrustedSums:
    """Releases for which the aggregator sees the exact sum, and adds the whole noise itself."""

    def __init__(self, simulation: Simulation, observer: Observer) -> None:
        self.study, self._observer = simulation.study, observer
        self._entropy, self._hospitals = simulation.entropy.child("trusted"), contexts(simulation)

    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal[Step]:
        step, payload = self.study.plan[place], ask()
        request = Request(self.study.fingerprint, place, payload.content)
        progress, exact = self._observer.progress(step_name(self.study, place)), 0
        for done, hospital in enumerate(self._hospitals, 1):
            exact = exact + bounded_work(handle, step, request, hospital)().total  # type: ignore[assignment]
            progress(done, len(self._hospitals))
        return self._released(place, request, payload, np.asarray(exact))

    def record(self) -> PrivacyRecord:
        trusted = {"trusted_aggregator": True, "colluding_sites": 0}
        return privacy_record(self.study, simulated=True).model_copy(update=trusted).with_caveats()

    def _released(
        self, place: int, request: Request, payload: Payload, exact: Ints
    ) -> NoisyTotal[Step]:
        step = self.study.plan[place]
        noisy = step.noised(exact, 1, self._entropy.stream("release", place))
        return NoisyTotal(
            step, request, *step.estimate(noisy, 1, 1), payload.pool_rows, step.share_asked
        )


class TrustedLabels(TrustedSums):
    """Releases of the noisy argmax of class votes, without the counts."""

    def __init__(self, simulation: Simulation, observer: Observer) -> None:
        super().__init__(simulation, observer)
        study = simulation.study
        raise_problems(_problems(study))
        self._release = release_for_budget(
            study.method.mechanism,  # type: ignore[arg-type]
            queries=sum(step.shape[0] for step in study.rounds),
            teachers=study.teachers,
            epsilon=study.privacy.epsilon,
            delta=study.delta,
        )
        plan = tuple(
            step.model_copy(update={"scale": self._release.scale}) for step in study.rounds
        )
        self.study = Study(**dict(study) | {"plan": plan})
        self._votes, self._labels = list[Ints](), list[Ints]()

    def record(self) -> PrivacyRecord:
        votes, labels = np.concatenate(self._votes), np.concatenate(self._labels)
        return _record(self.study, self._release, votes, labels, self._entropy)

    def _released(
        self, place: int, request: Request, payload: Payload, exact: Ints
    ) -> NoisyTotal[Step]:
        votes = exact[:, 0]
        votes[:, 0] += self.study.teachers - votes.sum(axis=1)  # No teacher abstains.
        one_round = self._release.model_copy(update={"queries": len(votes)})
        labels = noisy_labels(votes, one_round, self._entropy.child("round", place))
        if not (answered := labels != UNANSWERED).any():
            raise InputError("The teachers agreed on no query of a round. Try --mechanism gnmax.")
        self._votes.append(votes)
        self._labels.append(labels)
        marks = (labels[:, None, None] == np.arange(votes.shape[1])).astype(float)
        step = self.study.plan[place]
        return NoisyTotal(step, request, marks, 0, payload.pool_rows, answered=answered)


def _problems(study: Study) -> list[str]:
    method = study.method
    needs = {
        "plain teachers": method.teachers == "plain",
        "class votes or graded votes, not rank votes": method.votes == "class",
        "one class a record, not findings": not study.outcome.separate_outputs,
        "a δ above 0": study.delta > 0,
        "a study without --validation": not method.validation,
    }
    return [
        f"--mechanism {method.mechanism} needs {what}. Change that, or use laplace."
        for what, met in needs.items()
        if not met
    ]


def _record(
    study: Study, release: NoisyArgmax, votes: Ints, labels: Ints, entropy: Entropy
) -> PrivacyRecord:
    sanitiser, bounds = Sanitiser.for_release(release, study.delta), release.bounds()
    cost = trusted_cost(
        votes,
        release,
        answered=labels != UNANSWERED,
        sanitiser=sanitiser,
        delta=study.delta,
        entropy=entropy,
    )
    caveats = cost.notes
    if cost.sanitised_epsilon is not None:
        caveats = (
            f"On these votes, the sanitised data-dependent ε is {rounded_up(cost.sanitised_epsilon)}, "
            "at 95% confidence. That figure includes the cost of publishing it, and the ε above "
            "does not, so publish the labels with one of the two.",
        )
    doubled = release.model_copy(update={"scale": release.scale / 2})
    if check := release.consensus:
        halved = check.model_copy(update={"sigma": check.sigma / 2})
        doubled = doubled.model_copy(update={"consensus": halved})
    return PrivacyRecord(
        epsilon=cost.epsilon,
        delta=study.delta,
        unit=study.unit,
        simulated=True,
        seeded=study.running.seed is not None,
        hospitals=len(study.hospitals),
        colluding_sites=0,
        trusted_aggregator=True,
        epsilon_at_two_hospitals=accounting.epsilon(doubled.bounds(), study.delta),
        releases=[bound.model_dump() for bound in bounds],
    ).with_caveats(*caveats)
