from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from learners.examples import Examples
from learners.plugins import register_model
from learners.prediction import predict_logits
from learners.settings import OptimizerSettings, PlainTraining
from learners.teachers.polling import poll_teachers
from learners.training import train

CPU = torch.device("cpu")
STACKED = ["logistic", "mlp", "grud", "cnn1d", "cnn"]
TRAINING = PlainTraining(steps=4, batch_size=6, optimizer=OptimizerSettings(learning_rate=0.01))
# Teacher 0 just overflows a batch, teacher 2 is empty, and teacher 3 needs several batches.
TEACHER = np.repeat(np.arange(5), [7, 5, 0, 15, 6])


def poll(model, examples, queries, training=TRAINING, **options):
    logits, abstains = np.zeros((5, len(queries), model.outputs), np.float32), np.ones(5, bool)
    for each in poll_teachers(
        model, examples, training, queries, teachers=5, device=CPU, **options
    ):
        assert abstains[each.teachers].all(), "each teacher answers once"
        logits[each.teachers], abstains[each.teachers] = each.logits, False
    return logits, abstains


def kept(examples, rows):
    columns = {name: getattr(examples, name)[rows] for name in ("inputs", "targets", "teacher")}
    return replace(examples, **columns)


def jitter(inputs, generator):
    return inputs + generator.normal(0, 0.1, inputs.shape).astype(np.float32)


@pytest.mark.parametrize("augment", [None, jitter])
@pytest.mark.parametrize("removed", [1, 7])
@pytest.mark.parametrize("name", [*STACKED, "dropout", "mixing", "forest"])
def test_removing_a_patient_changes_one_teacher_and_not_a_bit_of_another(
    task, name, removed, augment
):
    model, examples = task(name, rows=33, teacher=TEACHER, augment=augment)
    before, _ = poll(model, examples, examples.inputs)
    after, _ = poll(model, kept(examples, slice(removed, None)), examples.inputs)
    assert (before != after).any((1, 2)).tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("name", [*STACKED, "normalised"])
def test_a_failed_or_empty_teacher_abstains_alone(task, name):
    model, examples = task(name, rows=33, teacher=TEACHER)
    queries = examples.inputs.copy()
    before, abstained = poll(model, examples, queries)
    examples.inputs[0] = np.nan
    after, abstains = poll(model, examples, queries)
    assert np.flatnonzero(abstained).tolist() == [2]
    assert np.flatnonzero(abstains).tolist() == [0, 2]
    np.testing.assert_array_equal(before[1:], after[1:])


def test_an_estimator_that_raises_abstains_alone(task):
    model, examples = task("neighbours", rows=33, teacher=TEACHER)
    queries = examples.inputs.copy()
    register_model("neighbours", lambda _: MultinomialNB())
    examples.inputs[0] = -1
    assert np.flatnonzero(poll(model, examples, queries)[1]).tolist() == [0, 2]


def test_an_estimator_that_scales_the_queries_in_place_moves_no_other_teacher(task):
    model, examples = task("neighbours", rows=33, teacher=TEACHER)
    register_model("neighbours", lambda _: make_pipeline(StandardScaler(copy=False), GaussianNB()))
    before, _ = poll(model, examples, examples.inputs.copy())
    after, _ = poll(model, kept(examples, slice(1, None)), examples.inputs.copy())
    assert (before != after).any((1, 2)).tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("name", STACKED)
def test_a_stacked_teacher_is_the_model_of_its_shard(task, name):
    model, examples = task(name, rows=33, teacher=TEACHER)
    training = TRAINING.model_copy(
        update={"optimizer": OptimizerSettings(algorithm="sgd", learning_rate=0.1)}
    )
    alone = train(model, kept(examples, TEACHER == 1), training, device=CPU)
    whole, _ = poll(model, examples, examples.inputs, training)
    chunked, _ = poll(model, examples, examples.inputs, training, chunk=2)
    expected = predict_logits(model, alone, examples.inputs, device=CPU)
    np.testing.assert_allclose(whole[1], expected, atol=1e-5)
    np.testing.assert_allclose(whole, chunked, atol=1e-5)


def test_teachers_begin_from_the_student(task):
    model, examples = task("mlp", rows=33, teacher=TEACHER)
    student = train(model, examples, TRAINING, device=CPU)
    idle = TRAINING.model_copy(update={"optimizer": OptimizerSettings(learning_rate=1e-9)})
    logits, _ = poll(model, examples, examples.inputs, idle, start=student)
    expected = predict_logits(model, student, examples.inputs, device=CPU)
    np.testing.assert_allclose(logits[3], expected, atol=1e-5)


def test_a_hospital_without_rows_abstains(task):
    model, examples = task("mlp")
    nothing = Examples(inputs=examples.inputs[:0], targets=examples.targets[:0])
    assert poll(model, nothing, examples.inputs)[1].all()
