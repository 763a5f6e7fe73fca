"""Graded votes, the default method: its defaults and its plan."""

import math
from collections.abc import Sequence
from typing import ClassVar

from aggregator.budget import Facts, Shared
from aggregator.methods.graded_trainer import GradedTrainer, most_coordinates
from aggregator.methods.image_trainer import IMAGE_ROUNDS, ImageTrainer, descends, too_few_images
from aggregator.methods.method import Method, Start, Trainer
from learners.specs import model_spec
from protocols.errors import raise_problems
from protocols.privacy.copies import combined_variance
from protocols.privacy.noise import honest_hospitals
from protocols.records.encode.table import Number
from protocols.study.methods.graded import GradedVotes, Histograms, Means
from protocols.study.settings import MethodSettings
from protocols.study.steps import ClippedStep, Step
from protocols.study.study import Study
from student.forecast import Forecast
from student.graded.survey import COARSE_BINS, FINE_BINS

ROUNDS, PURE_ROUNDS, PURE_QUERIES = 10, 4, 24
PLAIN_ROUNDS = 0.3  # the share of the rounds before splines and pairs are added
MEANS_SHARE = 0.025
SURVEY_SHARES, OPEN_SURVEY_SHARES = (0.006, 0.006), (0.025, 0.025)
MAX_SURVEYED, MAX_REFITTED, SPARE_REFITTED = 512, 128, 8
PATIENTS_FOR_A_FEATURE = 25  # at a signal-to-noise ratio μ of 1
MIN_ADDED, MAX_ADDED, USUAL_SIZE = 20, 300, 450
# Products in one round, over all hospitals, from which there are fewer rounds, and simpler queries.
LARGE_WORK, LARGE_ROUNDS, MAX_DENSE_WORK = 5e9, 8, 2e10
SAMPLED_ROUNDS, SAMPLE_GROWTH = 7, 3.0
LEAST_SAMPLED, PATIENTS_FOR_A_WEIGHT, NOISE_MARGIN = 40_000, 100, 3


class GradedVoting(Method):
    """Each patient is a teacher, and votes their clipped gradient along directions from the pool."""

    votes = ("graded",)
    steps: ClassVar[tuple[type[Step], ...]] = (Histograms, Means, GradedVotes)

    def suits(self, settings: MethodSettings) -> bool:
        return not _problems(settings) and settings.mechanism in ("laplace", "skellam")

    def resolve(self, facts: Facts) -> MethodSettings:
        method = facts.settings.method
        raise_problems(_problems(method))
        size = min(facts.teacher.features, most_coordinates(facts.heads)) + 1 + _added(facts)
        rounds = ROUNDS if facts.patients * size**2 < LARGE_WORK else LARGE_ROUNDS
        if _least_sample(facts, SAMPLED_ROUNDS) < 1:
            rounds = SAMPLED_ROUNDS
        if descends(facts.encoding, facts.task.outcome):
            size, rounds = facts.teacher.features + 1, IMAGE_ROUNDS
        return method.model_copy(
            update={
                "votes": "graded",
                "patients_per_teacher": 1,
                "rounds": method.rounds or (rounds if facts.delta else PURE_ROUNDS),
                "queries_per_round": min(
                    size, method.queries_per_round or (size if facts.delta else PURE_QUERIES)
                ),
            }
        )

    def own_steps(self, facts: Facts) -> Shared:
        method, features = facts.settings.method, facts.teacher.features
        assert method.rounds and method.queries_per_round
        before = [] if method.queries == "synthetic" else _repairs(facts)
        each = (1 - sum(share for _, share in before)) / method.rounds
        least = _least_sample(facts, method.rounds)
        steps = [(step.model_copy(update={"sample": least}), share) for step, share in before]
        for done in range(method.rounds):
            added = _added(facts) if done >= max(1, round(PLAIN_ROUNDS * method.rounds)) else 0
            size = features + 1 + added
            queries = min(size, method.queries_per_round)
            large = facts.patients * size**2 > MAX_DENSE_WORK
            diagonal = queries == size and (large or descends(facts.encoding, facts.task.outcome))
            step = GradedVotes(
                heads=facts.heads,
                queries=queries,
                added=added,
                diagonal=diagonal,
                sample=max(least, round(SAMPLE_GROWTH ** (done + 1 - method.rounds), 3)),
            )
            steps.append((step, each))
        noised = [(step.model_copy(update={"noise": facts.noise}), share) for step, share in steps]
        # Where noise hardly matters, it is not worth drawing and masking copies.
        return [(step if least < 1 else facts.copied(step), share) for step, share in noised]

    def plan(self, facts: Facts) -> list[Step]:
        steps = super().plan(facts)
        if (least := min(step.share_asked for step in steps)) < 1:  # The last is the calibration.
            steps[-1] = steps[-1].model_copy(update={"sample": round(SAMPLE_GROWTH * least, 3)})
        return steps

    def trainer(self, start: Start) -> Trainer:
        return (ImageTrainer if ImageTrainer.suits(start.study) else GradedTrainer)(start)

    def warnings(self, facts: Facts, plan: Sequence[Step]) -> list[str]:
        if not facts.task.has_classes:
            return []
        if facts.encoding.images:
            return too_few_images(facts)
        return list(filter(None, [forecast(facts, plan).warning()]))

    def explanation(self, study: Study) -> str:
        text = (
            "Each says whether the teachers, one for each patient, would move the student up or "
            "down along a query, and its margin says how far. It is not an outcome."
        )
        step, hospitals = study.rounds[-1], len(study.hospitals)
        if isinstance(step, GradedVotes) and step.noise == "discrete_laplace" and study.delta:
            variance = combined_variance(step.release, hospitals, study.honest_hospitals)
            ratio = variance * step.copies / (step.scale**2 * hospitals / study.honest_hospitals)
            text += (
                f" Gaussian noise (--mechanism skellam) has {1 - 1 / ratio:.0%} less variance than "
                "this Laplace noise at the same scale, and its looser accounting gives back "
                "part of that."
            )
        return text


def forecast(facts: Facts, plan: Sequence[Step], **assumed: float) -> Forecast:
    """Return the forecast for a plan of graded votes, from the noise in its rounds."""
    hospitals = len(facts.sizes)
    shares = honest_hospitals(hospitals, facts.settings.privacy.colluding_sites)
    rounds = [step for step in plan if isinstance(step, GradedVotes)]
    return Forecast(
        patients=facts.patients,
        columns=len(facts.encoding.columns),
        heads=facts.heads,
        epsilon=facts.epsilon,
        delta=facts.delta,
        precision=sum(1 / step.variance(hospitals, shares) for step in rounds),
        **assumed,
    )


def _problems(method: MethodSettings) -> list[str]:
    needs = {
        "plain logistic teachers": method.teachers == "plain"
        and model_spec(method.teacher_model).linear,
        "one patient a teacher": method.patients_per_teacher in (None, 1),
        "no --recipe": not method.recipe,
        "a mechanism other than confident": method.mechanism != "confident",
    }
    return [f"Graded votes need {what}." for what, met in needs.items() if not met]


def _added(facts: Facts) -> int:
    """Return how many splines' and pairs' features the budget and the patients can support."""
    features = facts.teacher.features
    if facts.encoding.images:
        return 0
    if facts.settings.method.queries == "synthetic" or not (facts.delta and facts.encoding.columns):
        return 0
    supported = (
        facts.patients * min(facts.mu, 1.5) / math.sqrt(facts.heads) / PATIENTS_FOR_A_FEATURE
    )
    room = min(most_coordinates(facts.heads) - features, max(USUAL_SIZE - features, 60))
    added = int(
        min(supported, MAX_ADDED, room, facts.pool_rows / 2, 40 * len(facts.encoding.columns))
    )
    return added if added >= MIN_ADDED else 0


def _least_sample(facts: Facts, rounds: int) -> float:
    """Return the share of the patients that the first steps ask.

    A very large study makes its rough steps on a sample, which grows until the last round asks
    everyone. The first is large enough for its own sampling error to outweigh the noise.
    """
    if facts.encoding.images or not facts.delta or rounds < SAMPLED_ROUNDS:
        return 1
    weights = facts.heads * (facts.teacher.features + 1 + _added(facts))
    needed = weights * max(PATIENTS_FOR_A_WEIGHT, NOISE_MARGIN * rounds / facts.mu**2)
    share = max(needed, LEAST_SAMPLED) / facts.patients
    return math.ceil(1000 * share) / 1000 if share < 0.99 / SAMPLE_GROWTH else 1


def _repairs(facts: Facts) -> list[tuple[ClippedStep, float]]:
    """Return the steps that show where the pool is unlike the hospitals' records."""
    means = (Means(features=facts.teacher.features), MEANS_SHARE)
    numbers = [column for column in facts.encoding.columns if isinstance(column, Number)]
    unknown = sum(column.open and column.bend for column in numbers)
    if not numbers or not (facts.delta or unknown):
        return [means]
    first, second = OPEN_SURVEY_SHARES if unknown else SURVEY_SHARES
    refitted = min(len(numbers), unknown + SPARE_REFITTED, MAX_REFITTED)
    return [
        (Histograms(columns=min(len(numbers), MAX_SURVEYED), bins=COARSE_BINS, fine=False), first),
        (Histograms(columns=refitted, bins=FINE_BINS, fine=True), second),
        means,
    ]
