"""The analyst's half of each outcome. The hospital's is in `protocols.outcomes`."""

from importlib.metadata import entry_points

from protocols.catalogue import Catalogue
from protocols.errors import InputError
from protocols.outcomes import BUILT_IN_KINDS, outcome_kind, register_kind
from protocols.records.outcome import Outcome
from protocols.study.settings import added_options
from student.tasks.task import Task as Task

BUILT_IN_TASKS = Catalogue[type[Task]](
    {
        "TwoClasses": "student.tasks.classes:ClassTask",
        "SeveralClasses": "student.tasks.classes:SeveralClassTask",
        "Findings": "student.tasks.classes:FindingsTask",
        "Survival": "student.tasks.survival:SurvivalTask",
        "Number": "student.tasks.number:NumberTask",
    }
)
"""By the name of each one's `Kind` class."""
ENTRY_POINT_GROUP = "fedpate.tasks"

_registered: dict[str, type[Task]] = {}


def register_outcome(task: type[Task]) -> None:
    """Add a kind of outcome in this process. Its options become settings, keywords and flags.

    A package does so with two entry points under the outcome's name: its `OutcomeKind` in
    `fedpate.outcomes`, which is all that a hospital needs to answer, and its `Task` in
    `fedpate.tasks`. docs/outcomes.md has an example.

    Args:
        task: A subclass of `Task`, whose `Kind` is the half that hospitals run.
    """
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise InputError(f"Register a subclass of `student.tasks.Task`, not {task!r}.")
    if missing := [name for name in ("Kind", "measures", "signal") if not hasattr(task, name)]:
        raise InputError(f"{task.__name__} needs {' and '.join(missing)}.")
    added_options(task.Kind)
    register_kind(task.Kind)
    _registered[task.Kind.name] = task


def registered_outcomes() -> list[type[Task]]:
    """Return what `register_outcome` was given, so that another process can be given the same."""
    return list(_registered.values())


def task_of(outcome: Outcome) -> Task:
    kind = outcome_kind(outcome)
    if outcome.task in _registered:
        return _registered[outcome.task](kind)
    if outcome.task in BUILT_IN_KINDS:
        return BUILT_IN_TASKS[type(kind).__name__](kind)
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=outcome.task):
        installed: type[Task] = entry.load()
        return installed(kind)
    raise InputError(f"The outcome {outcome.task!r} has no `{ENTRY_POINT_GROUP}` entry point.")
