"""Another student from a run's released labels. It is post-processing, so it costs no privacy."""

from pathlib import Path

from learners.devices import choose_device
from learners.training import check_model
from protocols.errors import InputError
from protocols.records.attachments import POOL_ATTACHMENTS, with_attachments
from protocols.records.records import Records
from student.calibration import calibrate_on
from student.student import Student
from student.training.fitting import fit_model


def refit(folder: Path, *, model: str, pool: Records | None, device: str, seed: int) -> Student:
    """A `model` that learns the run's risks on a pool, by default the run's own."""
    first = Student.load(folder)
    if not first.task.kind.has_classes:
        raise InputError(
            "Only a run with classes can be refitted. For a network on a time to an event or a "
            "number, run a new study with --student-model."
        )
    outcome, records = first.outcome, pool or _own_pool(folder)
    architecture = first.encoder.architecture(model, outcome)
    if not architecture.spec.built_in:  # The new student claims the run's guarantee.
        check_model(architecture, private=False, device=choose_device(device))
    probabilities = first.probabilities(first.scores(records))
    inputs = first.encoder.inputs(records, model)
    fitted = fit_model(
        architecture,
        inputs,
        probabilities,
        device=device,
        seed=seed,
        augment=first.encoder.augmentation(model),
    )
    calibration = calibrate_on(
        fitted.scores(inputs, device), probabilities[:, -len(outcome.heads) :]
    )
    threshold = first.description.calibration.threshold
    return (
        Student(first.description, fitted.weights, first.learnt)
        .with_description(
            architecture=architecture,
            calibration=calibration.model_copy(update={"threshold": threshold}),
        )
        .with_provenance(quality=(), quality_source="")
    )


def _own_pool(folder: Path) -> Records:
    return with_attachments(Records.load(folder / "labelled_pool.csv"), folder / POOL_ATTACHMENTS)
