"""Another student from a run's released labels. It is post-processing, so it costs no privacy."""

from pathlib import Path

from learners.devices import choose_device
from learners.training import check_model
from protocols.errors import InputError
from protocols.outcomes.classes import Classes
from protocols.records import cells
from protocols.records.attachments import POOL_ATTACHMENTS, with_attachments
from protocols.records.read.files import read_table
from protocols.records.records import Records
from student.calibration import calibrate_on
from student.student import Student
from student.training.fitting import fit_model

LABEL_WEIGHT = 0.25  # one noisy label is less sure than a student that has seen them all


def refit(folder: Path, *, model: str, pool: Records | None, device: str, seed: int) -> Student:
    """A `model` that learns the run's risks on a pool, by default the run's own.

    On that pool, a record that the teachers gave a class label has its target moved towards it.
    """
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
    targets = probabilities.copy()
    if pool is None and not outcome.separate_outputs:
        labels = read_table(folder / "labels.csv").query("question == 'class'")
        if len(labels):
            heads = Classes.of(outcome).read_column(labels["label"].str.removeprefix("'"))[1]
            truth = architecture.link.class_probabilities(heads.astype(float))
            rows = cells.numbers(labels["pool_row"]).astype(int)
            targets[rows] += LABEL_WEIGHT * (truth - targets[rows])
    inputs = first.encoder.inputs(records, model)
    fitted = fit_model(
        architecture,
        inputs,
        targets,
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
