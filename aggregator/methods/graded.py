"""The stage of graded votes, which teaches a linear student: its defaults and its plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from aggregator.methods import graded_rounds
from aggregator.methods.hazards import drift_step
from aggregator.methods.hospitals import hospital_steps
from aggregator.methods.products import column_products, products_step
from aggregator.methods.stage import Released, Stage
from learners.specs import model_spec
from protocols.privacy.copies import combined_variance
from protocols.privacy.noise import honest_hospitals
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Number
from protocols.records.outcome import Outcome
from protocols.study.formatting import counted
from protocols.study.methods.graded import MAX_VOTE_SIZE, GradedVotes, Histograms, Means
from protocols.study.methods.hospitals import HospitalResiduals
from protocols.study.settings import MethodSettings
from protocols.study.steps import ClippedStep, Step, of_kind
from protocols.study.study import Study
from student.forecast import Forecast
from student.graded.fit import most_coordinates
from student.graded.survey import COARSE_BINS, FINE_BINS


@dataclass(frozen=True)
class Graded(Stage):
    """Each patient is a teacher, and votes their clipped gradient along directions from the pool."""

    rounds: int
    queries: int | None = None
    teaches = True

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        tuning = facts.tuning
        before = [] if facts.settings.method.queries == "synthetic" else _repairs(facts)
        least, most_queries = _least_sample(facts, self.rounds), self.queries or _size(facts)
        steps = [(step.model_copy(update={"sample": least}), share) for step, share in before]
        warm = facts.settings.method.warm_rounds
        baselines, screening = ([], []) if warm else hospital_steps(facts, least)
        linear = model_spec(facts.settings.method.teacher_model).linear
        products = products_step(facts, least) if linear and not warm else []
        drift = drift_step(facts, least)
        others = [*before, *baselines, *drift, *screening, *products]
        each = (1 - sum(share for _, share in others)) / self.rounds
        for done in range(self.rounds):
            added = _added(facts) if done >= max(1, round(tuning.plain_rounds * self.rounds)) else 0
            size = facts.features + 1 + added
            queries = min(size, most_queries)
            large = facts.patients * size**2 > tuning.most_dense_work
            diagonal = queries == size and (large or _asks_each_feature(facts))
            step = GradedVotes(
                heads=facts.heads,
                queries=queries,
                added=added,
                diagonal=diagonal,
                sample=max(least, round(tuning.sample_growth ** (done + 1 - self.rounds), 3)),
            )
            steps.append((step, each))
        noised = [(step.model_copy(update={"noise": facts.noise}), share) for step, share in steps]
        # Where noise hardly matters, it is not worth drawing and masking copies.
        own: Shared = [(step if least < 1 else facts.copied(step), share) for step, share in noised]
        first = len(before)
        screened = first + max(1, round(tuning.screened_after * min(self.rounds, tuning.rounds)))
        return [
            *own[:first],
            *baselines,
            *drift,
            *own[first:screened],
            *screening,
            *own[screened:],
            *products,
        ]

    def run(self, learning: Learning, released: Released) -> None:
        study, fit = learning.study, graded_rounds.fit_by_filter
        diagonal = all(step.diagonal for step in study.steps(GradedVotes).values())
        if diagonal and _descends(study.encoding, study.outcome):
            fit = graded_rounds.fit_by_descent
        repaired = graded_rounds.repair_pool(learning, released)
        taught = fit(learning, released, repaired)
        if learning.rounds:
            learning.taught = taught
            learning.queries = partial(graded_rounds.query_table, learning, taught.model)
            mean = repaired.features.mean(axis=0) + repaired.shift.mean
            learning.products = column_products(learning, released, repaired.features, mean)

    def warnings(self, facts: Facts, plan: Sequence[Step]) -> list[str]:
        if facts.settings.method.warm_rounds or not facts.task.kind.has_classes:
            return []
        if facts.encoding.images:
            return _too_few_images(facts)
        return list(filter(None, [forecast(facts, plan).warning()]))

    def sentence(self, study: Study) -> str:
        text = (
            f"In {counted(self.rounds, 'round')} of graded votes, each {study.unit}'s gradient of "
            "the loss was projected on a set of queries and clipped to a fixed norm, and a linear "
            "model was fitted to the noisy sums."
        )
        if study.steps(HospitalResiduals):
            text += (
                " Each hospital had its own baseline, shrunk towards the others', so the model's "
                "weights are within hospitals. Hospitals were screened for labels that cannot be right."
            )
        return text

    def explanation(self, study: Study) -> str:
        text = (
            "A graded label says whether the teachers, one for each patient, would move the student "
            "up or down along a query, and its margin says how far. It is not an outcome."
        )
        *_, step = study.steps(GradedVotes).values()
        if step.noise == "discrete_laplace" and study.delta:
            hospitals = len(study.hospitals)
            variance = combined_variance(step.release, hospitals, study.honest_hospitals)
            ratio = variance * step.copies / (step.scale**2 * hospitals / study.honest_hospitals)
            text += (
                f" Gaussian noise (--mechanism skellam) has {1 - 1 / ratio:.0%} less variance than "
                "this Laplace noise at the same scale, and its looser accounting gives back "
                "part of that."
            )
        return text


def with_defaults(facts: Facts) -> MethodSettings:
    """Return the settings of a study of graded votes, with its rounds and queries filled in."""
    method, size, tuning = facts.settings.method, _size(facts), facts.tuning
    queries = size
    if not facts.delta:
        rounds, queries = tuning.pure_rounds, tuning.pure_queries
    elif _descends(facts.encoding, facts.task.outcome):
        rounds = tuning.image_rounds
    elif _least_sample(facts, tuning.sampled_rounds) < 1:
        rounds = tuning.sampled_rounds
    elif _asks_each_feature(facts):
        rounds = tuning.wide_rounds
    else:
        large = facts.patients * size**2 >= tuning.large_work
        rounds = tuning.large_rounds if large else tuning.rounds
    return method.model_copy(
        update={
            "votes": "graded",
            "patients_per_teacher": 1,
            "rounds": method.rounds or rounds,
            "queries_per_round": min(size, method.queries_per_round or queries),
        }
    )


def forecast(facts: Facts, plan: Sequence[Step], **assumed: float) -> Forecast:
    """Return the forecast for a plan of graded votes, from the noise in its rounds."""
    hospitals = len(facts.sizes)
    shares = honest_hospitals(hospitals, facts.settings.privacy.colluding_sites)
    rounds = of_kind(plan, GradedVotes).values()
    return Forecast(
        signal=facts.task.signal,
        patients=facts.patients,
        columns=len(facts.encoding.columns),
        heads=facts.heads,
        epsilon=facts.epsilon,
        delta=facts.delta,
        precision=sum(1 / step.variance(hospitals, shares) for step in rounds),
        **assumed,
    )


def _descends(encoding: Encoding, outcome: Outcome) -> bool:
    """Return whether these are images of several classes."""
    return bool(encoding.images) and len(outcome.heads) > 1 and not outcome.separate_outputs


def _asks_each_feature(facts: Facts) -> bool:
    """Return whether the student has too many weights for the filter, and so diagonal queries."""
    if facts.encoding.images:
        return _descends(facts.encoding, facts.task.outcome)
    fits = facts.delta > 0 and facts.heads * (facts.features + 1) <= MAX_VOTE_SIZE
    return fits and facts.features > facts.tuning.most_coordinates


def _too_few_images(facts: Facts) -> list[str]:
    """Return a warning if the noise will drown even classes that are easy to tell apart."""
    needed = float(f"{facts.tuning.least_images * math.sqrt(facts.heads) / facts.mu:.2g}")
    if facts.patients >= needed:
        return []
    return [
        f"The data is too small for this budget. At ε = {facts.epsilon:g}, even images that are easy "
        f"to tell apart need about {needed:,.0f} patients, and there are about {facts.patients:,}. "
        "Do not use the student before scoring it on labelled records."
    ]


def _size(facts: Facts) -> int:
    """Return how many weights are fitted for each head, and so the most queries that are of use."""
    if _asks_each_feature(facts):
        return facts.features + 1
    return min(facts.features, most_coordinates(facts.heads, facts.tuning)) + 1 + _added(facts)


def _added(facts: Facts) -> int:
    """Return how many splines' and pairs' features the budget and the patients can support."""
    tuning, encoding = facts.tuning, facts.encoding
    if encoding.images or facts.settings.method.queries == "synthetic" or not facts.delta:
        return 0
    (least, most), (always, usual) = tuning.added, tuning.usual_size
    signal = facts.patients * min(facts.mu, tuning.useful_mu) / math.sqrt(facts.heads)
    added = min(
        most,
        int(signal / tuning.patients_for_a_feature),
        facts.pool_rows // 2,
        tuning.added_for_a_column * len(encoding.columns),
        most_coordinates(facts.heads, tuning) - facts.features,
        max(usual - facts.features, always),
    )
    return added if added >= least else 0


def _least_sample(facts: Facts, rounds: int) -> float:
    """Return the share of the patients that the first steps ask.

    A very large study makes its rough steps on a sample, which grows until the last round asks
    everyone. The first is large enough for its own sampling error to outweigh the noise.
    """
    tuning = facts.tuning
    if facts.encoding.images or not facts.delta or rounds < tuning.sampled_rounds:
        return 1
    weights = facts.heads * (facts.features + 1 + _added(facts))
    needed = weights * max(tuning.patients_for_a_weight, tuning.noise_margin * rounds / facts.mu**2)
    share = max(needed, tuning.least_sampled) / facts.patients
    return math.ceil(1000 * share) / 1000 if share < 0.99 / tuning.sample_growth else 1


def _repairs(facts: Facts) -> list[tuple[ClippedStep, float]]:
    """Return the steps that show where the pool is unlike the hospitals' records."""
    tuning, steps = facts.tuning, list[tuple[ClippedStep, float]]()
    numbers = [column for column in facts.encoding.columns if isinstance(column, Number)]
    unknown = sum(column.open and column.bend for column in numbers)
    if numbers and (facts.delta or unknown):
        share = max(tuning.survey_shares) if unknown else min(tuning.survey_shares)
        spare, most = tuning.refitted
        coarse = min(len(numbers), tuning.most_surveyed)
        fine = min(len(numbers), unknown + spare, most)
        steps.append((Histograms(columns=coarse, bins=COARSE_BINS, fine=False), share))
        steps.append((Histograms(columns=fine, bins=FINE_BINS, fine=True), share))
    steps.append((Means(features=facts.features), tuning.means_share))
    return [(step, share) for step, share in steps if share]
