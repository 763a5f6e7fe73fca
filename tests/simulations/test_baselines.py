"""The baselines against scikit-learn, Opacus and Flower, and whether they are fair rivals."""

from unittest import mock

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer
from scipy import special
from sklearn.linear_model import LogisticRegression

from learners.settings import OptimizerSettings, PrivateTraining
from protocols.observer import Observer
from protocols.privacy.noise import Entropy, poisson_sample
from protocols.privacy.releases import DpSgd
from protocols.study.settings import Settings
from protocols.transport import messages  # noqa: F401 (It switches Flower's telemetry off.)
from simulations.comparison import baselines, descent, sgd
from simulations.comparison.arms import ARMS, SGD_GRID
from simulations.comparison.features import Features
from simulations.comparison.fitted import Fitted
from simulations.comparison.search import DEFAULTS, Factors, Searched
from simulations.comparison.trial import Trial
from simulations.preparing import prepare
from tests.cohorts import patients, pool, simulation

# isort: split
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def curved(count, seed=0):
    """The young and the old are both at risk, which no straight line shows."""
    table = patients(count, seed=seed, first_id=10_000 * seed)
    risk = special.expit(1.2 * np.square((table.age - table.age.mean()) / table.age.std()) - 2.5)
    return table.assign(died=1 * (np.random.default_rng(seed).random(count) < risk))


@pytest.fixture(scope="module")
def trial():
    tables = {name: curved(600 * at, at) for at, name in enumerate("ABC", 1)}
    settings = Settings().with_options(label="died", patient="patient", rounds=4, seed=0)
    return Trial.of(
        prepare(settings, Observer(), records=tables, pool=pool(), test=curved(3000, 9))
    )


@pytest.mark.parametrize("arm", ["pooled", "pooled-trees", "fedavg", "alone", "central-dp-sgd"])
def test_each_baseline_can_bend_as_the_student_does_and_is_calibrated(trial, arm):
    own, student = (
        trial.test.score(ARMS[name].fit(trial, 3).outputs(trial.test)) for name in (arm, "fedpate")
    )
    assert own["auroc"] > student["auroc"] - 0.03 > 0.7
    assert own["calibration_error"] < 0.04


@pytest.mark.parametrize("classes", [2, 3])
def test_the_pooled_model_is_scikit_learns_logistic_regression(classes):
    table = patients()
    table["died"] = np.where(table.died, 1, (classes - 2) * 2 * (table.age > 72))
    features = Features.of(Trial.of(simulation({"A": table}, rounds=2)))
    (weights, penalties, _), design = features.pooled, features.train_in(features.smooth_basis())
    scaled = design[:, 1:] / np.sqrt(penalties[1:])
    exact = LogisticRegression(tol=1e-7, max_iter=10_000).fit(
        scaled, features.trial.train.records.table.died
    )
    risks = features.trial.task.kind.risks(design @ weights)
    assert np.abs(risks[:, -1] - exact.predict_proba(scaled)[:, -1]).max() < 0.01


def test_the_pooled_model_fits_little_of_noise_and_much_of_a_clear_rule():
    table, random = patients(), np.random.default_rng(0)
    noise, clear = (
        baselines.pooled(own).risk(own.train).std()
        for died in (random.random(len(table)) < 0.3, 2 * table.age > table.pressure)
        for own in [Trial.of(simulation({"A": table.assign(died=1 * died)}, rounds=2))]
    )
    assert noise < 0.04 and clear > 0.4


def opacus_client(x, y, training, decay, start, entropy):
    """A Flower client's usual loop. Only its samples and its standard normal draws are ours."""
    release, layer = training.release, torch.nn.Linear(x.shape[1], 1, bias=False)
    layer.weight.data = torch.tensor(start.T, dtype=torch.float32)
    model, sampling, noise = GradSampleModule(layer), *map(entropy.stream, ("sampling", "noise"))
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), training.optimizer.learning_rate),
        noise_multiplier=release.noise_multiplier,
        max_grad_norm=release.clip,
        expected_batch_size=training.expected_batch,
    )
    optimizer.attach_step_hook(lambda _: layer.weight.grad.add_(decay * layer.weight.data))

    def our_noise(std, reference, **_):
        return torch.tensor(noise.normal(0, std, reference.shape), dtype=torch.float32).neg()

    with mock.patch("opacus.optimizers.optimizer._generate_noise", our_noise):
        for _ in range(release.steps):
            batch = poisson_sample(release, len(x), sampling)
            optimizer.zero_grad()
            logits, truth = model(torch.tensor(x[batch])), torch.tensor(y[batch]).float()
            torch.nn.functional.binary_cross_entropy_with_logits(logits, truth).backward()
            optimizer.step()
    return ArrayRecord([layer.weight.data.numpy().T.copy()])


def test_dp_fedavg_is_opacus_at_each_hospital_under_flowers_average(trial, monkeypatch):
    seen, at_hospitals = [], descent._at_hospitals
    monkeypatch.setattr(descent, "_at_hospitals", lambda *a: seen.extend(a) or at_hospitals(*a))
    fitted = descent.dp_fedavg(trial, 3, Factors(epochs=0.2, rounds=0.04, clip=0.5))
    _, learner, recipe, release, rounds = seen
    x, history = learner.features.train_in(learner.whitening.basis), []
    decay = torch.tensor(recipe.optimizer.weight_decay * learner.whitening.precisions)
    weights = np.eye(x.shape[1], 1) * trial.task.kind.first_logits(learner.baseline)
    for done in range(rounds):
        replies = []
        for at, hospital in enumerate(trial.study.hospitals):
            own = PrivateTraining(
                release=release.model_copy(update={"steps": release.steps // rounds}),
                patients=hospital.patients,
                optimizer=recipe.optimizer,
            )
            rows, entropy = trial.data.rows[hospital.name], trial.entropy.child("fedavg")
            arrays = opacus_client(
                x[rows], trial.train.truth[rows], own, decay, weights, entropy.child(done, at)
            )
            size = MetricRecord({"num-examples": hospital.patients})
            replies.append(RecordDict({"arrays": arrays, "metrics": size}))
        (weights,) = aggregate_arrayrecords(replies, "num-examples").to_numpy_ndarrays()
        history.append(weights)
    expected = x @ np.mean(history[1:], axis=0)
    np.testing.assert_allclose(fitted.scores(trial.train), expected, atol=2e-3)

    accountant = PRVAccountant()
    accountant.history = [(release.noise_multiplier, release.sampling_rate, release.steps)]
    assert 2.8 < accountant.get_epsilon(trial.study.delta) < fitted.epsilon <= 3


def test_a_patient_with_many_rows_moves_a_step_by_at_most_the_clip():
    trial = Trial.of(simulation({"A": patients(600, visits=4)}, rounds=2))
    features, patient = Features.of(trial), trial.train.patients
    learner = sgd.LinearLearner(features, trial.train.baseline, features.whitening(1, 1))
    release = DpSgd(sampling_rate=1, noise_multiplier=1e-9, clip=0.01, steps=1)
    step = OptimizerSettings(algorithm="sgd", learning_rate=1)
    training = PrivateTraining(release=release, patients=1, optimizer=step)
    last = np.bincount(patient).argmax()
    moved = [
        learner.local(rows, np.unique(patient[rows], return_inverse=True)[1], training)(
            None, Entropy.for_simulation(0)
        )["w"]
        for rows in (np.arange(len(patient)), np.flatnonzero(patient != last))
    ]
    assert np.linalg.norm(moved[0] - moved[1]) == pytest.approx(release.clip, rel=0.01)


def test_networks_are_averaged_too():
    trial = Trial.of(simulation(teacher_model="mlp"))
    fitted = descent.dp_fedavg(trial, 3, Factors(epochs=0.2, rounds=0.2, learning_rate=4))
    assert trial.train.headline(fitted.outputs(trial.train)) > 0.7 and 2.9 < fitted.epsilon <= 3


def test_the_search_takes_a_clear_gain_and_not_a_lucky_one(trial):
    def best(gain):
        def fit(_, epsilon, factors):
            random = np.random.default_rng(abs(hash(factors)))
            return Fitted.of(
                lambda part: (
                    part.truth * (1 + gain * (factors.batch == 3))
                    + random.normal(size=part.truth.shape)
                )
            )

        return Searched(fit, SGD_GRID).best(trial, 3)

    assert best(0) == DEFAULTS and best(1).batch == 3
