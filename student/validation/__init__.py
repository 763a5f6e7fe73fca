"""Private validation: from the releases to measures, and to a recalibration."""

from student.tasks import Task
from student.tasks.classes import ClassTask
from student.tasks.number import NumberTask
from student.tasks.survival import SurvivalTask
from student.validation.classes import ClassValidator
from student.validation.number import NumberValidator
from student.validation.survival import SurvivalValidator
from student.validation.validator import Validator


def validator_of(task: Task) -> Validator | None:
    """Return None for a plug-in outcome."""
    if isinstance(task, ClassTask):
        return ClassValidator(task)
    if isinstance(task, SurvivalTask):
        return SurvivalValidator(task)
    return NumberValidator(task) if isinstance(task, NumberTask) else None
