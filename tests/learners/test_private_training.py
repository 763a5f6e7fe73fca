from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special

from learners.architecture import Architecture
from learners.engine.private import samples
from learners.examples import Examples
from learners.networks.lookup import build
from learners.plugins import register_model
from learners.prediction import predict_logits
from learners.settings import OptimizerSettings, PrivateTraining, preset_training, private_training
from learners.training import check_model, train, train_private_teachers
from protocols.errors import InputError
from protocols.privacy.accounting import epsilon
from protocols.privacy.noise import Entropy
from protocols.privacy.releases import DpSgd

CPU = torch.device("cpu")
SEEDED = {"device": CPU, "entropy": Entropy.for_simulation(0)}


def sgd(rate=0.5, noise=1.0, steps=3, patients=10, **settings):
    return PrivateTraining(
        release=DpSgd(sampling_rate=rate, noise_multiplier=noise, clip=0.1, steps=steps),
        patients=patients,
        optimizer=OptimizerSettings(algorithm="sgd", learning_rate=1, momentum=0),
        **settings,
    )


def flat(weights):
    return np.concatenate([each.ravel() for each in weights.values()])


def test_empty_steps_add_the_accounted_noise_over_the_declared_batch():
    model = Architecture(name="logistic", input_shape=(2000,), outputs=2)
    nothing = Examples(inputs=np.zeros((0, 2000), np.float32), targets=np.zeros(0, int))
    training = sgd(noise=3, steps=100, patients=40)
    teachers = train_private_teachers(model, nothing, training, teachers=2, **SEEDED)
    first, second = map(flat, teachers)
    assert first.std() == pytest.approx(3 * 0.1 * 100**0.5 / 20, rel=0.04)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


@pytest.mark.parametrize("rows", [0, 1])
def test_the_weights_lie_on_one_grid_with_a_patient_and_without(rows):
    """One step from zero at a rate of 1 shows the noisy gradient exactly."""
    model = Architecture(name="logistic", input_shape=(4000,), outputs=2)
    inputs = np.random.default_rng(0).normal(size=(rows, 4000)).astype(np.float32)
    examples = Examples(inputs=inputs, targets=np.zeros(rows, int))
    (weights,) = train_private_teachers(
        model, examples, sgd(rate=1, steps=1, patients=1), teachers=1, **SEEDED
    )
    steps = flat(weights) * 2**14  # the noise, 0.1, is 1,638 steps of 2^-14
    np.testing.assert_array_equal(steps, steps.round())
    assert steps.std() == pytest.approx(1640, rel=0.03)
    assert (steps % 2).mean() == pytest.approx(0.5, abs=0.03)


def test_private_training_turns_tf32_off_and_puts_it_back(task):
    convolutions, seen = torch.backends.cudnn.conv, set()

    def watching(images, generator):
        seen.add(convolutions.fp32_precision)
        return images

    train(*task("cnn", augment=watching), sgd(), **SEEDED)
    assert seen == {"ieee"}
    assert convolutions.fp32_precision == "tf32", "which is torch's default"


def test_patients_are_sampled_whole_and_independently_at_the_accounted_rate(task):
    patient = np.repeat(np.arange(100), np.arange(100) % 5 + 1)
    network, shard = build(task("mlp")[0], CPU), np.arange(len(patient))
    drawn = samples(network, patient, shard, sgd(rate=0.64), SEEDED["entropy"])
    sizes = []
    for _ in range(400):
        rows = np.concatenate([table[table >= 0] for table in next(drawn)])
        assert sorted(rows) == list(np.flatnonzero(np.isin(patient, patient[rows])))
        sizes.append(len(set(patient[rows])))
    assert np.mean(sizes) == pytest.approx(64, abs=1)
    assert np.var(sizes) == pytest.approx(100 * 0.64 * 0.36, rel=0.2)


@pytest.mark.parametrize("own_rows", [1, 3, 40])
@pytest.mark.parametrize("name", ["mlp", "grud", "normalised"])
def test_one_patient_moves_a_step_by_exactly_the_clip(task, name, own_rows):
    patient = np.r_[np.arange(12) // 2, np.full(own_rows, 99)]
    model, examples = task(name, rows=len(patient), patient=patient)
    examples.targets[12:] = 0
    without = Examples(
        inputs=examples.inputs[:12], targets=examples.targets[:12], patient=patient[:12]
    )
    training = sgd(rate=1, noise=1e-3, steps=1, physical_batch=4)
    first, second = (flat(train(model, each, training, **SEEDED)) for each in (examples, without))
    assert np.linalg.norm(first - second) == pytest.approx(0.1 / 10, rel=1e-3)


@pytest.mark.parametrize("name", ["logistic", "cnn", "normalised"])
def test_a_bounded_physical_batch_gives_the_same_update(task, name):
    model, examples = task(name, patient=np.random.default_rng(0).integers(12, size=24))
    trainings = (sgd(noise=1e-3, physical_batch=n) for n in (2, 99))
    small, large = (train(model, examples, each, **SEEDED) for each in trainings)
    np.testing.assert_allclose(flat(small), flat(large), atol=1e-6)


@pytest.mark.parametrize("name", ["logistic", "mlp", "grud", "cnn1d", "cnn", "dropout"])
def test_a_private_teacher_is_untouched_by_the_others(task, name):
    model, examples = task(name, teacher=np.arange(24) // 8)
    fewer = Examples(
        inputs=examples.inputs[5:], targets=examples.targets[5:], teacher=examples.teacher[5:]
    )
    before, after = (
        train_private_teachers(model, each, sgd(), teachers=3, **SEEDED)
        for each in (examples, fewer)
    )
    same = [np.array_equal(flat(a), flat(b)) for a, b in zip(before, after, strict=True)]
    assert same == [False, True, True]


@pytest.mark.parametrize("name", ["normalised", "mixing"])
def test_no_buffer_changes(task, name):
    model, examples = task(name)
    trained = train(model, examples, sgd(), **SEEDED)
    buffers = dict(build(model, CPU).module.named_buffers())
    assert buffers
    for buffer, value in buffers.items():
        np.testing.assert_array_equal(trained[buffer], value)


def test_noise_is_fresh_unless_entropy_is_given(task):
    first, second = (flat(train(*task("logistic"), sgd(), device=CPU)) for _ in range(2))
    assert not np.allclose(first, second)


@pytest.mark.parametrize("name", ["logistic", "mlp"])
def test_defaults_spend_the_budget_and_learn_despite_a_nan(task, name):
    model, examples = task(name, rows=1000)
    training = private_training(model, patients=1000, epsilon=3, delta=1e-5)
    assert 2.97 < epsilon([training.release], 1e-5) <= 3
    spoilt = examples.inputs.copy()
    spoilt[0, 0] = np.nan
    weights = train(model, replace(examples, inputs=spoilt), training, **SEEDED)
    predicted = predict_logits(model, weights, examples.inputs, device=CPU).argmax(1)
    assert (predicted == examples.targets).mean() > 0.95


def test_presets_are_the_papers(task):
    model = task("mlp")[0]
    none, low, high = (preset_training(p, model, patients=6400) for p in ("none", "low", "high"))
    assert (none.steps, none.batch_size) == (2000, 64)
    assert low.release == DpSgd(sampling_rate=0.01, noise_multiplier=0.1, clip=5, steps=2000)
    assert high.release == DpSgd(sampling_rate=0.01, noise_multiplier=1, clip=1, steps=2000)


def test_estimators_and_split_patients_are_refused(task):
    with pytest.raises(InputError, match="needs gradients"):
        train(*task("forest"), sgd(), **SEEDED)
    split = task("mlp", patient=np.arange(24) // 2, teacher=np.arange(24) % 2)
    with pytest.raises(InputError, match="two teachers"):
        train_private_teachers(*split, sgd(), teachers=2, **SEEDED)


class Fussy(torch.nn.Linear):
    def forward(self, rows):
        if (rows > 5).any():
            raise ValueError("out of range")
        return super().forward(rows)


@pytest.mark.parametrize("inside", [False, True])
def test_a_patient_on_whom_a_module_raises_adds_zero(task, inside):
    layers = [lambda: torch.nn.Linear(12, 12), lambda: Fussy(12, 3)][not inside :]
    register_model("fussy", lambda model: torch.nn.Sequential(*(layer() for layer in layers)))
    model, examples = task("fussy")
    examples.inputs[23] = 1000
    without = Examples(inputs=examples.inputs[:23], targets=examples.targets[:23])
    training = sgd(rate=1, noise=1e-3)
    first, second = (flat(train(model, e, training, **SEEDED)) for e in (examples, without))
    np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize("private", [False, True])
def test_a_broken_model_is_found_on_made_up_rows(task, private):
    register_model("broken", lambda model: torch.nn.Linear(5, 3))
    check_model(task("recurrent")[0], private=private, device=CPU)
    with pytest.raises(InputError, match="failed on made-up rows"):
        check_model(task("broken")[0], private=private, device=CPU)


def test_a_model_learns_only_what_its_offsets_miss(task):
    model, examples = task("logistic", rows=60)
    known = replace(examples, offsets=30 * np.eye(3, dtype=np.float32)[examples.targets])
    training = PrivateTraining(
        release=DpSgd(sampling_rate=1, noise_multiplier=1e-3, clip=1, steps=3),
        patients=60,
        optimizer=OptimizerSettings(algorithm="sgd", learning_rate=1),
    )
    plain, offset = (
        train(model, each, training, device=torch.device("cpu"), entropy=Entropy.for_simulation(0))
        for each in (examples, known)
    )
    assert np.abs(offset["output.weight"]).max() < 0.01 * np.abs(plain["output.weight"]).max()


@pytest.mark.parametrize("name", ["mlp", "normalised", "recurrent"])
def test_given_residuals_replace_the_cross_entropys(task, name):
    model, examples = task(name, patient=np.arange(24) // 3)

    def residuals(rows, logits):
        return np.eye(3)[examples.targets[rows]] - special.softmax(logits, axis=1)

    own = replace(examples, targets=None, residuals=residuals)
    given, usual = (flat(train(model, each, sgd(noise=1e-3), **SEEDED)) for each in (own, examples))
    np.testing.assert_allclose(given, usual, atol=1e-6)


def test_a_patient_with_many_rows_gives_sixteen_drawn_afresh(task):
    network, patient = build(task("mlp")[0], CPU), np.zeros(40, int)
    drawn = samples(network, patient, np.arange(40), sgd(rate=1), SEEDED["entropy"])
    given = [set(table[table >= 0]) for _ in range(30) for table in next(drawn)]
    assert {len(rows) for rows in given} == {16}
    assert set.union(*given) == set(range(40))
