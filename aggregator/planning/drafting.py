"""From settings, a roster and the pool to a resolved study. No private record is read."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from aggregator.budget import Facts, patient_weight
from aggregator.methods.method import plan_of, stages_of, with_defaults
from aggregator.planning.features import study_encoding
from aggregator.pool import patient_column, pool_patients
from aggregator.validated import subject_of
from learners.encoder import Encoder
from learners.plugins import model_names, plugin_factory
from learners.specs import LINEAR
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.encode.fitting import fit_category
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Category
from protocols.records.records import Records
from protocols.study.plan import Plan
from protocols.study.settings import Data, Settings, validated
from protocols.study.study import Coordinator, Hospital, Study
from student.effects.moves import declared_moves
from student.tasks import task_of

LARGEST_DELTA = 1e-5
RAREST_GROUP = 0.02
MANY_GROUPS = 12  # whole numbers, beyond which a column is more likely a measurement than a code


def draft_study(
    settings: Settings,
    hospitals: Sequence[Hospital],
    pool: Records | None,
    *,
    study_id: str,
    observer: Observer,
    coordinator: Coordinator | None = None,
    encoding: Encoding | None = None,
) -> Study:
    """Return the resolved study. Only fully declared synthetic queries need no pool.

    An `encoding` that was fitted to this pool under these settings is not fitted again.
    """
    method, outcome = settings.method, settings.declared_outcome()
    for model in {method.teacher_model, method.student_model or LINEAR} - set(model_names()):
        plugin_factory(model)
    if method.validate:
        outcome, encoding = subject_of(settings)
    data, encoding = (
        (settings.data, encoding) if encoding else study_encoding(settings, pool, observer)
    )
    declared_moves(method.contrasts, encoding.columns, settings.cohort.require)
    sizes = [hospital.patients for hospital in hospitals]
    settings = with_delta(settings.model_copy(update={"data": data}), sum(sizes))
    if (delta := settings.privacy.delta or 0) > 1 / sum(sizes):
        observer.notice(f"δ = {delta:g} is above one over the patients, which is a weak guarantee.")
    patients = pool_patients(pool, patient_column(data, outcome)) if pool else None
    validates = method.validation or method.validate
    groups = [_group(name, data, pool) for name in method.groups if validates]
    for group in groups:
        if sum(each.isdigit() for each in group.categories) > MANY_GROUPS:
            observer.notice(
                f"Each common value of {group.name!r} is a group of its own. For bands of a number, "
                f"group by a derived column, such as --derive 'high = {group.name} >= 65'."
            )
    facts, plan = make_plan(
        Facts(
            settings=settings,
            task=task_of(outcome),
            encoding=encoding,
            sizes=sizes,
            pool_rows=len(pool) if pool else 0,
            visits=None if patients is None else np.bincount(patients),
            groups=groups,
        )
    )
    derived = {
        "id": study_id,
        "coordinator": coordinator,
        "hospitals": hospitals,
        "outcome": outcome,
        "plan": plan,
        "encoding": encoding,
    }
    study = validated(Study, dict(facts.settings) | derived)
    Encoder(encoding).architecture(study.student_model, outcome)
    for stage in stages_of(study.method):
        for warning in stage.warnings(facts, plan):
            observer.notice(warning)
    return study


def with_delta(settings: Settings, patients: int) -> Settings:
    """Return the settings with the default δ for so many patients, unless they state one."""
    if settings.privacy.delta is not None:
        return settings
    return settings.with_options(delta=min(LARGEST_DELTA, 1 / patients))


def make_plan(facts: Facts) -> tuple[Facts, Plan]:
    """Return the facts with every default filled in, and every release with its noise."""
    settings = facts.settings
    if not facts.delta and (settings.method.teachers == "dp-sgd" or facts.noise == "skellam"):
        raise InputError("δ = 0 needs plain teachers and Laplace noise.")
    resolved = with_defaults(facts)
    student = resolved.student_model or settings.method.teacher_model
    resolved = resolved.model_copy(update={"student_model": student})
    suited = facts.task.kind.has_classes or student in (LINEAR, resolved.teacher_model)
    if not (suited or resolved.validate):
        raise InputError(
            "This outcome needs the linear student, or a network that learns from graded votes. "
            "Leave out --student-model."
        )
    settings = settings.model_copy(update={"method": resolved}).with_options(
        most_rows=settings.data.most_rows or patient_weight(facts)
    )
    facts = replace(facts, settings=settings)
    return facts, tuple(plan_of(facts))


def _group(name: str, data: Data, pool: Records | None) -> Category:
    setting = data.setting(name)
    if setting.categories:
        return Category(name=name, categories=setting.categories, missing=setting.missing)
    if pool and (group := fit_category(name, pool.column(name), setting, RAREST_GROUP)):
        return group.model_copy(update={"measured": None, "listed": None})
    raise InputError(
        f"Group {name!r} has no common categories in the pool. List them under [data.columns]."
    )
