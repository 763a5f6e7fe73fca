"""Train one differentially private model across hospitals that cannot pool their records.

Example:
    >>> import fedpate
    >>> run = fedpate.simulate(records, label="died", patient="patient", epsilon=3)
    >>> run.student.predict_proba(new_records).shape
    (50, 2)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedpate.shadowing import check_packages

if TYPE_CHECKING:
    from aggregator.results.privacy_record import PrivacyRecord as PrivacyRecord
    from aggregator.results.run import Run as Run
    from fedpate.api import array_records as array_records
    from fedpate.api import compare as compare
    from fedpate.api import evaluate as evaluate
    from fedpate.api import export as export
    from fedpate.api import fit_student as fit_student
    from fedpate.api import image_records as image_records
    from fedpate.api import load_student as load_student
    from fedpate.api import onnx_inputs as onnx_inputs
    from fedpate.api import recalibrate as recalibrate
    from fedpate.api import simulate as simulate
    from fedpate.classifier import PATEClassifier as PATEClassifier
    from learners.plugins import register_model as register_model
    from protocols.errors import InputError as InputError
    from simulations.trusted.account import account_votes as account_votes
    from student.student import Student as Student
    from student.tasks import register_outcome as register_outcome

check_packages()

# Each name is imported when first used, so that the command line starts at once.
_HOMES = {
    "InputError": "protocols.errors",
    "PATEClassifier": "fedpate.classifier",
    "PrivacyRecord": "aggregator.results.privacy_record",
    "Run": "aggregator.results.run",
    "Student": "student.student",
    "account_votes": "simulations.trusted.account",
    "compare": "fedpate.api",
    "evaluate": "fedpate.api",
    "export": "fedpate.api",
    "fit_student": "fedpate.api",
    "array_records": "fedpate.api",
    "image_records": "fedpate.api",
    "load_student": "fedpate.api",
    "onnx_inputs": "fedpate.api",
    "recalibrate": "fedpate.api",
    "register_model": "learners.plugins",
    "register_outcome": "student.tasks",
    "simulate": "fedpate.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedpate' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
