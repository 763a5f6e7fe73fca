"""Fitting any model to soft labels on pool records, such as a finished run's. It costs no privacy."""

from pathlib import Path

from learners.architecture import Architecture, Weights
from learners.devices import choose_device
from learners.examples import Augment, Examples
from learners.model import Model
from learners.settings import plain_training
from learners.training import check_model, train
from protocols.arrays import Floats, Rows
from protocols.errors import InputError
from protocols.records.attachments import POOL_ATTACHMENTS, with_attachments
from protocols.records.records import Records
from student.calibration import calibrate_on
from student.student import Student


def fit_model(
    architecture: Architecture,
    inputs: Rows,
    targets: Floats,
    *,
    device: str,
    seed: int = 0,
    start: Weights | None = None,
    row_weights: Floats | None = None,
    augment: Augment | None = None,
) -> Model:
    """Train without noise on `targets`, the (rows, classes) probabilities to learn."""
    examples = Examples(inputs=inputs, targets=targets, row_weights=row_weights, augment=augment)
    training = plain_training(architecture, rows=len(inputs), seed=seed)
    where = choose_device(device)
    weights = train(architecture, examples, training, device=where, start=start)
    return Model(architecture, weights)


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
