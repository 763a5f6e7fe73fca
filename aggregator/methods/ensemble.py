"""The ensemble, PATE as published: its defaults and its plan."""

import math
from collections.abc import Sequence

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from aggregator.methods.stage import Released, Stage
from learners.settings import private_training
from protocols.errors import InputError, raise_problems
from protocols.limits import MAX_MESSAGE_BYTES
from protocols.study.formatting import counted
from protocols.study.methods.ensemble import Training, Votes, ballot_shape
from protocols.study.settings import MethodSettings
from protocols.study.steps import Step, of_kind
from protocols.study.study import Study

MAX_QUERY_BYTES = 1 << 27
MAX_STATED_BYTES = MAX_MESSAGE_BYTES - MAX_QUERY_BYTES  # with room for the teachers' first weights
MAX_RANKED_CLASSES = 5
WARM_ROUNDS = 6
DP_SGD_VOTE_WEIGHT = 8
DP_SGD_VOTE_SCALE = 2.0


class Ensemble(Stage):
    """Teachers of any model, plain or DP-SGD, each learn a shard and vote on real pool records.

    If an earlier stage has taught a linear student, each learns only a correction to it.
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
        return [(votes, 1 / method.rounds)] * method.rounds

    def run(self, learning: Learning, released: Released) -> None:
        from aggregator.methods.ensemble_rounds import poll_ensemble  # which imports torch

        poll_ensemble(learning, released)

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
        learnt = "a correction to that model" if method.warm_rounds else "the outcome"
        return (
            f"At the hospitals, {teachers} each learnt {learnt} from their own {study.unit}s. They "
            f"cast {method.votes} votes on unlabeled records in {rounds}, and the published model "
            "was fitted to the noisy result."
        )

    def explanation(self, study: Study) -> str:
        if study.method.warm_rounds:
            return (
                f"The teachers had a warm start: {study.method.warm_rounds} rounds of graded votes "
                "made a linear student, and each teacher then learnt a correction to it. A rank label "
                "says whether their corrections are higher or lower than a reference."
            )
        if study.method.votes == "rank":
            return (
                "Each says whether the teachers put a query's risk higher or lower than a reference. "
                "It is not an outcome. The teachers had no warm start."
            )
        return "The teachers had no warm start."


def with_defaults(facts: Facts) -> MethodSettings:
    """Return the settings of an ensemble with its sizes filled in, or refuse what cannot work."""
    method = facts.settings.method
    raise_problems(_problems(facts))
    votes = method.votes
    if votes == "auto":
        ranked = _answers(facts) <= MAX_RANKED_CLASSES
        hard = method.recipe or method.mechanism not in ("laplace", "skellam")
        votes = "rank" if ranked and not hard else "class"
    each, rounds, queries = _sizes(facts, votes)
    if warm_rounds := _warm_rounds(facts, votes):  # Then every round has the same teachers.
        rounds, queries = 1, queries * (1 if method.rounds else rounds)
    queries = min(queries, MAX_QUERY_BYTES // (4 * facts.teacher.features), facts.pool_rows)
    if (method.queries_per_round or 0) > facts.pool_rows:
        raise InputError(
            f"A round cannot have more queries than the pool's {facts.pool_rows:,} records."
        )
    if (method.queries_per_round or 0) > (most := MAX_STATED_BYTES // (4 * facts.teacher.features)):
        raise InputError(f"A request holds at most {most:,} of these queries. Use more --rounds.")
    return method.model_copy(
        update={
            "votes": votes,
            "patients_per_teacher": method.patients_per_teacher or each,
            "rounds": method.rounds or rounds,
            "warm_rounds": warm_rounds,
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
        facts.teacher, patients=each, epsilon=facts.epsilon, delta=facts.delta, beside=others
    )
    first = next(at for at, step in enumerate(plan) if step.polls_teachers)
    return [*plan[:first], Training(training=training.release), *plan[first:]]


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


def _sizes(facts: Facts, votes: str) -> tuple[int | None, int, int]:
    """Return the default patients a teacher, rounds, and queries a round."""
    method, spec = facts.settings.method, facts.teacher.spec
    if method.recipe == "textbook":
        return None, 1, 100
    if method.teachers == "dp-sgd":
        return None, 1, 10_000
    each = max(6 * _answers(facts), 12 if spec.linear else 24)
    each = max(each, math.ceil(facts.patients / spec.max_teachers))
    rounds, noise_share = (spec.rank_rounds if votes == "rank" else 1), 1 / 8
    if facts.encoding.images and _answers(facts) > 2 and votes == "class":
        rounds, noise_share = (4 if spec.flat else 2), 1 / 11
    # As many queries as leave the noise at that share of the teachers.
    reach = noise_share * facts.patients / (method.patients_per_teacher or each)
    queries = (
        max(100, (facts.mu * reach) ** 2 / 2) if facts.delta else max(10, facts.epsilon * reach / 2)
    )
    return each, rounds, int(min(queries, 6_000 if spec.flat else 600)) // (method.rounds or rounds)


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
