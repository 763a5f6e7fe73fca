"""From settings to a method: its defaults, its list of stages, and their plan."""

from aggregator.budget import Facts, Shared, noised
from aggregator.methods import ensemble, graded, networks
from aggregator.methods.counting import Calibrating, CohortTable, Prevalence
from aggregator.methods.exposure import Exposure
from aggregator.methods.hazards import HazardChecks
from aggregator.methods.stage import Stage
from aggregator.methods.students import Distillation
from aggregator.methods.synthetic import SyntheticPool
from aggregator.methods.tokens import Tokens
from aggregator.methods.validation import Validation
from learners.specs import LINEAR, model_spec
from protocols.errors import InputError, raise_problems
from protocols.study.settings import MethodSettings
from protocols.study.steps import Step
from protocols.study.study import Study

VOTES = ("graded", "class", "rank")


def stages_of(method: MethodSettings) -> list[Stage]:
    """Return the stages of resolved settings, in order. Those without a step in a plan do nothing."""
    if method.validate:
        return [Validation()]
    teaching: list[Stage] = []
    if method.votes == "graded":
        assert method.rounds
        teaching.append(graded.Graded(method.rounds, method.queries_per_round))
        teaching.append(Exposure())
        if not model_spec(method.teacher_model).linear:
            teaching.append(networks.NetworkCorrection())
    else:
        if method.warm_rounds:
            teaching.append(graded.Graded(method.warm_rounds))
        teaching.append(ensemble.Ensemble())
    closing = [
        Distillation(),
        CohortTable(),
        Calibrating(),
        ensemble.ClassLabels(),
        HazardChecks(),
        Validation(),
    ]
    return [SyntheticPool(), Prevalence(), Tokens(), *teaching, *closing]


def with_defaults(facts: Facts) -> MethodSettings:
    """Return the method's settings with every default filled in, or refuse what cannot work.

    A study of graded votes has any network that they teach as its `teacher_model`.
    """
    method = facts.settings.method
    if method.validate:
        return method
    if method.votes not in ("auto", *VOTES):
        raise InputError(
            f"--votes must be auto or one of {', '.join(VOTES)}, not {method.votes!r}."
        )
    if not _casts_graded_votes(facts):
        if method.exposure:
            raise InputError("--exposure needs graded votes, the default method.")
        return ensemble.with_defaults(facts)
    raise_problems(_graded_problems(facts))
    student = method.student_model or LINEAR
    teacher = student if networks.voted_weights(facts, student) else method.teacher_model
    return graded.with_defaults(facts).model_copy(update={"teacher_model": teacher})


def plan_of(facts: Facts) -> list[Step]:
    """Return every step of resolved settings, with its noise.

    Held-out patients are in no other release, so their steps have a budget of their own.
    """
    planned: list[tuple[Step, float, bool]] = []
    for stage in stages_of(facts.settings.method):
        own = stage.steps(facts, [step for step, _, _ in planned])
        planned += [(step, share, stage.teaches) for step, share in own]
    left = 1 - sum(share for step, share, teaches in planned if not (teaches or step.held_out))
    scale = left / (sum(share for _, share, teaches in planned if teaches) or 1)
    taught: Shared = []
    held_out: Shared = []
    for step, share, teaches in planned:
        (held_out if step.held_out else taught).append((step, share * scale if teaches else share))
    add_noise = ensemble.with_training if facts.settings.method.teachers == "dp-sgd" else noised
    return [*add_noise(taught, facts), *noised(held_out, facts)]


def methods_text(study: Study) -> str:
    """Return what each stage did, in order, for the methods paragraph."""
    return " ".join(filter(None, (stage.sentence(study) for stage in stages_of(study.method))))


def labels_text(study: Study) -> str:
    """Return what the released labels mean."""
    return " ".join(filter(None, (stage.explanation(study) for stage in stages_of(study.method))))


def _casts_graded_votes(facts: Facts) -> bool:
    method = facts.settings.method
    if method.warm_rounds or method.votes != "auto":
        return method.votes == "graded" and not method.warm_rounds
    return method.mechanism in ("laplace", "skellam") and not _graded_problems(facts)


def _graded_problems(facts: Facts) -> list[str]:
    method = facts.settings.method
    needs = {
        "plain teachers": method.teachers == "plain",
        "one patient a teacher": method.patients_per_teacher in (None, 1),
        "no --recipe": not method.recipe,
        "a mechanism other than confident": method.mechanism != "confident",
    }
    found = [f"Graded votes need {what}." for what, met in needs.items() if not met]
    return found or networks.teacher_problems(facts)
