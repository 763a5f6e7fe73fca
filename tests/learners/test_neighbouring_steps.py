"""One patient moves a step of DP-SGD by their own clipped gradient, and nobody else's changes."""

import numpy as np
import pytest
import torch

from learners.architecture import Architecture
from learners.engine import private
from learners.engine.loader import Loader
from learners.examples import Examples
from learners.networks import built_in
from learners.networks.lookup import build
from learners.networks.network import Batch
from learners.networks.tape import Tape
from learners.prediction import predict_logits
from learners.settings import OptimizerSettings, PrivateTraining
from learners.training import train
from protocols.privacy.noise import CLIPPING_MARGIN, Entropy
from protocols.privacy.releases import DpSgd

CPU = torch.device("cpu")
ENTROPY = Entropy.for_simulation(0)
SERIES = {"input_shape": (8, 40), "variables": 4}
SHAPES = {"grud": SERIES, "cnn1d": SERIES, "cnn": {"input_shape": (1, 16, 16)}}
ONE_STEP = PrivateTraining(
    release=DpSgd(sampling_rate=1, noise_multiplier=1e-9, clip=1, steps=1),
    patients=1,
    optimizer=OptimizerSettings(algorithm="sgd", learning_rate=1, momentum=0),
)


def magnifying(model, inputs):
    """Return weights with enormous logits, and offsets that leave only their rounding errors."""
    network, generator = build(model, CPU), np.random.default_rng(0)
    weights = network.export(network.start)
    last = [name for name in weights if name.endswith("weight")][-1]
    weights[last] = 1e8 * generator.standard_normal(weights[last].shape, np.float32)
    return weights, -predict_logits(model, weights, inputs, device=CPU)


@pytest.fixture
def gradients(monkeypatch):
    """The noisy gradients that the optimiser would be given at the first weights."""
    seen = []

    def optimize(network, gradient_at, *_, **__):
        seen.append(gradient_at(network.start[None])[0].double().numpy())
        return network.start[None]

    monkeypatch.setattr(private, "optimize", optimize)
    return seen


@pytest.mark.parametrize("visits", [1, 3])
@pytest.mark.parametrize("name", ["logistic", "mlp", "grud", "cnn1d", "cnn", "normalised"])
def test_huge_inputs_leave_no_rounding_for_a_neighbour_to_change(task, gradients, name, visits):
    model = Architecture(name=name, outputs=3, **SHAPES.get(name, {"input_shape": (101,)}))
    generator, patient = np.random.default_rng(1), np.arange(9).repeat(1 + np.arange(9) % visits)
    inputs = 1e3 * generator.random((len(patient), *model.input_shape), np.float32)
    labels, (start, offsets) = generator.integers(3, size=len(patient)), magnifying(model, inputs)

    def step(kept):
        columns = {"inputs": inputs, "targets": labels, "patient": patient, "offsets": offsets}
        examples = Examples(**{name: each[kept] for name, each in columns.items()})
        train(model, examples, ONE_STEP, device=CPU, start=start, entropy=ENTROPY)
        return gradients.pop()

    steps = [step(patient >= first) for first in range(10)]
    moves = -np.diff(steps, axis=0)
    assert 0.999 < np.linalg.norm(moves, axis=1).max() <= 1 + CLIPPING_MARGIN
    for first, moved in enumerate(moves):
        assert np.linalg.norm(moved - step(patient == first)) <= CLIPPING_MARGIN


def split_sums_differ_by(name, visits=1, **settings):
    """How far the sum over 300 patients is from the sums over two parts, in which they all move."""
    model = Architecture(name=name, outputs=3, **SHAPES.get(name, {"input_shape": (101,)}))
    generator, patient = np.random.default_rng(2), np.arange(300).repeat(visits)
    inputs = 30 * generator.random((len(patient), *model.input_shape), np.float32)
    start, offsets = magnifying(model, inputs)
    labels = generator.integers(3, size=len(patient))
    examples = Examples(inputs=inputs, targets=labels, offsets=offsets)
    network, loader = build(model, CPU, start=start), Loader(model, examples, CPU)
    training = ONE_STEP.model_copy(update={"physical_batch": model.physical_batch, **settings})

    def total(kept):
        sample = next(private.samples(network, patient, np.flatnonzero(kept), training, ENTROPY))
        return private.clipped_total(network, network.start[None], loader, sample, 1, None)

    whole = total(patient >= 0)
    assert whole.norm() > 1
    return (whole - total(patient % 3 == 0) - total(patient % 3 > 0)).norm()


@pytest.mark.parametrize(("visits", "declared"), [(1, 1), (1, 256), (2, 1), (9, 1)])
@pytest.mark.parametrize("name", ["mlp", "grud", "cnn1d", "cnn"])
def test_patients_who_move_between_batches_keep_their_gradients(name, visits, declared):
    assert split_sums_differ_by(name, visits, patients=declared) < 1e-10


def test_batches_are_not_packed_on_a_machine_that_rounds_by_place(monkeypatch):
    def affine(tape, name, inputs, usual=Tape.affine):
        outputs = usual(tape, name, inputs)
        outputs[:, -1, -1] = outputs[:, -1, -1].nextafter(torch.tensor(torch.inf))
        return outputs

    monkeypatch.setattr(Tape, "affine", affine)
    monkeypatch.setattr(built_in, "_rounds_alike", built_in._rounds_alike.__wrapped__)
    assert split_sums_differ_by("mlp") < 1e-10
    monkeypatch.setattr(built_in, "_rounds_alike", lambda *_: True)
    assert split_sums_differ_by("mlp") > 1e-3


@pytest.mark.parametrize(
    ("name", "augmented", "packed"),
    [("cnn", False, True), ("cnn", True, False), ("normalised", False, False)],
)
def test_only_rows_whose_every_operation_was_tried_are_packed(
    task, monkeypatch, name, augmented, packed
):
    monkeypatch.setattr(built_in, "_rounds_alike", lambda *_: True)
    network, shard = build(task(name)[0], CPU), np.arange(100)
    drawn = private.samples(network, None, shard, ONE_STEP, ENTROPY, augmented=augmented)
    assert (np.concatenate(next(drawn))[:100] >= 0).all() == packed


@pytest.mark.parametrize("rows_each", [1, 4])
@pytest.mark.parametrize(("outputs", "separate"), [(2, False), (11, False), (3, True)])
def test_a_linear_models_gradient_has_the_same_bits_in_any_batch(outputs, separate, rows_each):
    model = Architecture(name="logistic", input_shape=(301,), outputs=outputs, multi_label=separate)
    network, generator = build(model, CPU), torch.Generator().manual_seed(0)
    stack = torch.randn(1, network.trained_weights, generator=generator) / 100
    inputs = 10 * torch.randn(1, 37 * rows_each, 301, generator=generator)

    def gradients(rows):
        targets = torch.eye(outputs)[0].expand(1, rows.shape[1], -1)
        batch = Batch(rows, targets, torch.ones(rows.shape[:2]), rows_each)
        ((part, *_),) = network.patient_gradients(stack, batch)
        return part.errors if rows_each == 1 else part

    assert network.exact
    alone = torch.cat([gradients(own) for own in inputs.split(rows_each, 1)], 1)
    assert torch.equal(gradients(inputs), alone)


def test_a_sum_over_many_patients_loses_none_of_one_more(monkeypatch):
    """In float32, these sums would err by more than the margin."""
    monkeypatch.setattr(private, "SUMS_IN_A_BLOCK", 3)
    model, count = Architecture(name="logistic", input_shape=(3,), outputs=2), 100_001
    examples = Examples(inputs=np.tile(np.float32([3, 5, 7]), (count, 1)), targets=np.zeros(count))
    network, loader = build(model, CPU), Loader(model, examples, CPU)
    training = ONE_STEP.model_copy(update={"physical_batch": 2048})

    def total(patients):
        drawn = private.samples(network, None, np.arange(patients), training, ENTROPY)
        return private.clipped_total(network, network.start[None], loader, next(drawn), 1, None)

    assert float(total(1).norm()) == pytest.approx(1, abs=1e-14)
    assert (total(count) - count * total(1)).norm() < count * 2**14 * 2.0**-53


@pytest.mark.parametrize("own_rows", [2, 7, 40])
def test_a_patient_with_a_new_number_of_rows_adds_one_batch_like_the_others(task, own_rows):
    patient = np.r_[np.arange(100), np.full(own_rows, 100)]
    network = build(task("grud")[0], CPU)

    def batch_sizes(rows):
        sample = next(private.samples(network, patient, np.arange(rows), ONE_STEP, ENTROPY))
        return [batch.size for batch in sample]

    assert batch_sizes(len(patient)) == [*batch_sizes(100), 32]
    assert set(batch_sizes(100)) == {32}


def test_places_are_secret_and_owe_nothing_to_how_patients_are_numbered():
    keys = private._keys(np.arange(8000), ENTROPY) % 32
    others = private._keys(np.arange(8000), Entropy.for_simulation(1)) % 32
    assert np.mean(keys == others) == pytest.approx(1 / 32, abs=0.01)
    assert np.bincount(np.diff(keys) % 32).max() < 1.3 * 8000 / 32
