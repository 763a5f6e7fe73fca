"""The ensemble, PATE as published: its defaults and its plan."""

import math
from collections.abc import Sequence

import numpy as np

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning, Taught
from aggregator.methods.stage import Released, Stage
from learners.encoder import Encoder
from learners.settings import private_training
from learners.specs import LINEAR
from protocols.errors import InputError, raise_problems
from protocols.limits import MAX_MESSAGE_BYTES
from protocols.records.encode.study import Encoding
from protocols.records.outcome import Outcome
from protocols.study.formatting import counted
from protocols.study.methods.ensemble import FINDING, Training, Votes, ballot_shape
from protocols.study.settings import MethodSettings
from protocols.study.steps import Step, of_kind
from protocols.study.study import Study
from student.tasks.classes import ClassTask
from student.training.label_spreading import clustered

MAX_QUERY_BYTES = 1 << 27
MAX_STATED_BYTES = MAX_MESSAGE_BYTES - MAX_QUERY_BYTES  # with room for the teachers' first weights
MAX_RANKED_CLASSES = 5
WARM_ROUNDS = 6
DP_SGD_VOTE_WEIGHT = 8
DP_SGD_VOTE_SCALE = 2.0
LINEAR_BATCH, LINEAR_RATE = 256, 0.25  # what a linear DP-SGD teacher can afford to sample
DP_SGD_QUERIES = 6_000  # over all the rounds
MAX_LABELS, WANTED_LABELS = 6_000, 1_000
MAX_BOOSTED_ESTIMATORS = 1_000  # on a table, where a fit takes well under a second
FIRST_ROUND = 0.5  # Its votes agree the most, so it gets this share of another round's budget.


class Ensemble(Stage):
    """Teachers of any model, plain or DP-SGD, each learn a shard and vote on real pool records.

    Once the base rates are released, each learns only a correction to the student so far.
    """

    teaches = True

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        method, outcome = facts.settings.method, facts.task.outcome
        assert method.rounds and method.queries_per_round
        heads, answers = ballot_shape(method.votes, outcome)
        votes = Votes(
            question="rank" if method.votes == "rank" else "class",
            queries=method.queries_per_round,
            heads=heads,
            answers=answers,
            noise="skellam" if method.mechanism == "skellam" else "discrete_laplace",
        )
        shares = np.ones(method.rounds)
        if not (method.warm_rounds or _names_classes(method, outcome, facts.encoding)):
            shares[0] = FIRST_ROUND
        return [(votes, float(share)) for share in shares / shares.sum()]

    def run(self, learning: Learning, released: Released) -> None:
        from aggregator.methods.ensemble_rounds import poll_ensemble  # which imports torch

        poll_ensemble(learning, released, names_classes=_labels_alone(learning.study))

    def warnings(self, facts: Facts, plan: Sequence[Step]) -> list[str]:
        method, teachers = facts.settings.method, len(facts.sizes)
        scale = next(iter(of_kind(plan, Votes).values())).scale
        if not (method.recipe and method.teachers == "plain" and scale > teachers / 4):
            return []
        return [
            f"The votes of {teachers} teachers will drown in noise of scale {scale:.3g}. Leave out "
            "--recipe to train many teachers a hospital."
        ]

    def sentence(self, study: Study) -> str:
        method, rounds = study.method, counted(len(study.steps(Votes)), "round")
        teachers = (
            f"{counted(study.teachers, 'teacher')} ({method.teacher_model}, {method.teachers})"
        )
        learnt = "the outcome"
        if method.warm_rounds:
            learnt = "a correction to that model"
        elif method.teachers == "plain" and not _labels_alone(study):
            learnt = "the errors of the model so far, afresh in each round,"
        how = ", by clipped gradients under Gaussian noise" if study.steps(Training) else ""
        return (
            f"At the hospitals, {teachers} each learnt {learnt} from their own {study.unit}s{how}. "
            f"They cast {method.votes} votes on unlabeled records in {rounds}, and the published "
            "model was fitted to the noisy result."
        )

    def explanation(self, study: Study) -> str:
        if study.method.warm_rounds:
            return (
                f"The teachers had a warm start: {study.method.warm_rounds} rounds of graded votes "
                "made a linear student, and each teacher then learnt a correction to it. A rank label "
                "says whether their corrections are higher or lower than a reference."
            )
        if study.method.votes == "rank":
            meaning = (
                "A rank label says whether the teachers put a query's risk higher or lower than the "
                "student of that round did. It is not an outcome."
            )
        elif _labels_alone(study):
            meaning = "A label is the class that most teachers found likeliest, after noise."
        else:
            meaning = (
                "A label is the record's likeliest class, given the votes of all the rounds, so a "
                "rare class has fewer labels than patients. In labels.csv, each count is of the "
                "teachers that would raise that class's risk in the student of that round, and "
                "`underrated` is the class with the highest count."
            )
        return f"{meaning} The teachers had no warm start."


class ClassLabels(Stage):
    """After class votes on corrections, a label is the calibrated student's likeliest class."""

    def run(self, learning: Learning, released: Released) -> None:
        if not (tables := [each for each in learning.labels if "underrated" in each]):
            return
        task, outcome = learning.task, learning.study.outcome
        assert isinstance(task, ClassTask)
        scores = Taught.scored_on(learning.pool, learning.model).scores
        probabilities = task.probabilities(scores, learning.calibration)
        if outcome.separate_outputs:
            labels = np.array(FINDING)[(probabilities > 1 / 2).astype(int)]
        else:
            labels = np.array(outcome.classes)[probabilities.argmax(axis=1, keepdims=True)]
        for table in tables:
            table["label"] = labels[table["pool_row"].to_numpy(int)[:: labels.shape[1]]].ravel()


def with_defaults(facts: Facts) -> MethodSettings:
    """Return the settings of an ensemble with its sizes filled in, or refuse what cannot work."""
    method = facts.settings.method
    raise_problems(_problems(facts))
    votes = method.votes
    if votes == "auto":
        ranked = _answers(facts) <= MAX_RANKED_CLASSES
        hard = method.recipe or method.mechanism not in ("laplace", "skellam")
        votes = "rank" if ranked and not hard else "class"
    method = method.model_copy(update={"votes": votes, "warm_rounds": _warm_rounds(facts, votes)})
    each, rounds, queries = _sizes(facts, method)
    queries = min(queries, MAX_QUERY_BYTES // (4 * facts.teacher.features), facts.pool_rows)
    if (method.queries_per_round or 0) > facts.pool_rows:
        raise InputError(
            f"A round cannot have more queries than the pool's {facts.pool_rows:,} records."
        )
    if (method.queries_per_round or 0) > (most := MAX_STATED_BYTES // (4 * facts.teacher.features)):
        raise InputError(f"A request holds at most {most:,} of these queries. Use more --rounds.")
    return method.model_copy(
        update={
            "student_model": method.student_model or (LINEAR if _estimator(facts) else None),
            "patients_per_teacher": method.patients_per_teacher or each,
            "rounds": method.rounds or rounds,
            "queries_per_round": method.queries_per_round or max(1, queries),
        }
    )


def with_training(steps: Shared, facts: Facts) -> list[Step]:
    """Return the steps with their noise, and with a DP-SGD training before the teachers' votes.

    The training takes the budget that the other steps leave. The votes are post-processing of it,
    so their noise is light.
    """
    light = {"weight": DP_SGD_VOTE_WEIGHT, "scale": DP_SGD_VOTE_SCALE}
    plan = [
        step.model_copy(update=light)
        if step.polls_teachers
        else step.at_noise(1 / facts.mu, share, pure=False)
        for step, share in steps
    ]
    each = facts.settings.method.patients_per_teacher or round(sum(facts.sizes) / len(facts.sizes))
    others = tuple(step.release for step in plan if not step.polls_teachers)
    training = private_training(
        facts.teacher,
        patients=each,
        epsilon=facts.epsilon,
        delta=facts.delta,
        beside=others,
        least_rate=min(LINEAR_BATCH / each, LINEAR_RATE) if facts.teacher.spec.linear else 0,
    )
    first = next(at for at, step in enumerate(plan) if step.polls_teachers)
    return [*plan[:first], Training(training=training.release), *plan[first:]]


def resamples_classes(study: Study) -> bool:
    """Return whether the teachers learn a correction from resampled rows, as classifiers do."""
    if not study.steps(Votes) or _labels_alone(study):
        return False
    teacher = Encoder(study.encoding).architecture(study.method.teacher_model, study.outcome)
    return not teacher.spec.trained_weights(teacher)


def _answers(facts: Facts) -> int:
    """Return how many answers a class vote chooses among."""
    return ballot_shape("class", facts.task.outcome)[1]


def _warm_rounds(facts: Facts, votes: str) -> int:
    """Return how many graded rounds come first, or refuse a warm start that cannot work."""
    method, spec = facts.settings.method, facts.teacher.spec
    possible = (
        votes == "rank"
        and spec.stacked
        and method.mechanism in ("laplace", "skellam")
        and facts.delta > 0
    )
    if method.warm_rounds and not possible:
        raise InputError(
            "A warm start needs rank votes, δ above 0, the laplace or skellam mechanism, and "
            "logistic, mlp, grud, cnn1d or cnn teachers. Leave out --warm-rounds."
        )
    if method.warm_rounds is not None:
        return method.warm_rounds
    return WARM_ROUNDS if possible else 0


def _estimator(facts: Facts) -> bool:
    """Return whether the teachers are scikit-learn classifiers."""
    return not facts.teacher.spec.trained_weights(facts.teacher)


def _names_classes(method: MethodSettings, outcome: Outcome, encoding: Encoding) -> bool:
    """Return whether the teachers name the likeliest class, and correct no student."""
    trusted = method.mechanism not in ("laplace", "skellam")
    spread = method.votes == "class" and clustered(outcome, encoding)
    return bool(method.recipe) or trusted or spread


def _labels_alone(study: Study) -> bool:
    return _names_classes(study.method, study.outcome, study.encoding)


def _sizes(facts: Facts, method: MethodSettings) -> tuple[int | None, int, int]:
    """Return the default patients a teacher, rounds, and queries a round."""
    spec, answers, warm = facts.teacher.spec, _answers(facts), method.warm_rounds
    names_classes = _names_classes(method, facts.task.outcome, facts.encoding)
    if method.recipe == "textbook":
        return None, 1, 100
    if method.teachers == "dp-sgd":
        rounds = 1 if warm else int(np.clip(DP_SGD_QUERIES // facts.pool_rows, 3, 8))
        return None, rounds, DP_SGD_QUERIES // (method.rounds or rounds)
    boosted = not (warm or names_classes) and facts.delta > 0
    fewest, affordable = (12 if spec.linear else 24), spec.max_teachers
    if boosted and _estimator(facts) and facts.teacher.input_shape == (facts.features,):
        fewest, affordable = 12, MAX_BOOSTED_ESTIMATORS
    least = max(6 * answers, fewest, math.ceil(facts.patients / affordable))
    if boosted:
        return _boosting_sizes(facts, least)
    # Each query's label must stand clear of its noise, which is held to this share of the teachers.
    each, rounds, noise_share = least, 1, 1 / 8
    if names_classes and clustered(facts.task.outcome, facts.encoding):
        rounds, noise_share = (4 if spec.flat else 2), 1 / 11
    elif names_classes:  # Larger teachers are right more often, and answer less.
        rounds, noise_share = (3 if spec.linear else 1), max(1 / (2 * answers), 1 / 11)
        allowed = facts.patients * facts.mu * noise_share / math.sqrt(2 * WANTED_LABELS)
        each = max(least, round(np.clip(allowed, 30, 100)))
    reach = noise_share * facts.patients / (method.patients_per_teacher or each)
    queries = (
        max(100, (facts.mu * reach) ** 2 / 2) if facts.delta else max(10, facts.epsilon * reach / 2)
    )
    most = MAX_LABELS if spec.flat or _estimator(facts) else MAX_LABELS // 10
    return each, rounds, int(min(queries, most)) // (method.rounds or rounds)


def _boosting_sizes(facts: Facts, least: int) -> tuple[int, int, int]:
    """Votes are pooled over the queries, so more of those add no noise. Smaller teachers remove some.

    Larger ones are less biased, so a teacher has up to 24 patients if the noise on each weight allows.
    """
    spec, features = facts.teacher.spec, facts.features
    queries = max(600, 3 * features) if spec.flat or _estimator(facts) else 600
    each = int(np.clip(round(facts.patients * facts.mu**2 / (6 * features)), least, max(least, 24)))
    if spec.linear:
        return each, 4, max(queries, 1_500)
    if _estimator(facts):
        return each, 4, queries
    return each, 3 if spec.flat else 2 if spec.stacked else 1, queries


def _problems(facts: Facts) -> list[str]:
    method, found = facts.settings.method, []
    if not facts.task.kind.has_classes:
        found.append(
            "The ensemble's teachers vote on classes, and this outcome has none. Use graded votes: "
            "leave out --votes, --teachers, --teacher-model, --patients-per-teacher and --recipe."
        )
    if method.recipe and (
        method.votes == "rank" or (method.rounds or 1) > 1 or method.patients_per_teacher
    ):
        found.append(
            "The textbook recipe is one teacher a hospital, class votes and one round. Leave out "
            "--recipe, or the options that say otherwise."
        )
    if method.queries == "synthetic":
        found.append("Synthetic queries need graded votes, with plain logistic teachers.")
    return found
