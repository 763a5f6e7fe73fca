from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from learners.architecture import Architecture
from learners.examples import made_up
from learners.networks.built_in import mlp
from learners.networks.lookup import build
from learners.networks.network import Batch
from learners.networks.whitening import Whitening
from learners.plugins import register_model
from learners.teachers.networks import Queries, Voters, made_up_votes, patient_votes
from protocols.study.steps import CLIP
from teacher_node.kernel.clipping import exact_sum
from teacher_node.kernel.parts import Vectors
from tests.learners.test_device_placement import META, OneDevice
from tests.teacher_node.test_clipping import AnyShape

CPU = torch.device("cpu")
MODELS = ["mlp", "grud", "cnn1d", "cnn", "dropout", "mixing", "recurrent"]
PATIENT = np.r_[np.arange(30), np.repeat([30, 31, 32], 3), np.full(18, 33)]
KEYS = np.random.default_rng(0).integers(2**40, size=34)[PATIENT]


def random_whitening(network, size=1.0):
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape):
        return (size * torch.randn(shape, generator=generator) / 3).to(network.device)

    return [Whitening(drawn(o, 2), drawn(i, 2), drawn(i)) for o, i in network.matrices]


def batches(network, whitening, examples, rows, *, judges=(), most_rows=4, on_host=False):
    """Every row pulls its first logit up."""
    rows, targets = np.asarray(rows, int), np.eye(3)[np.zeros(len(PATIENT), int)]
    voters = Voters(
        rows=rows,
        patient=PATIENT[rows],
        keys=KEYS[rows],
        judges=np.isin(PATIENT, judges),
        replaced=np.zeros((len(PATIENT), 3)),
        declared=40,
        most_rows=most_rows,
    )
    examples = replace(examples, targets=targets)
    if on_host:
        examples = replace(examples, residuals=lambda own, z: targets[own] - special.expit(z))
    queries = Queries(whitening, torch.tensor([0.5, 0.25], device=network.device))
    return patient_votes(network, queries, examples, voters)


def votes(network, whitening, examples, rows, **options):
    parts = Vectors(batches(network, whitening, examples, rows, **options))
    step = AnyShape(sizes=(len(network.start) + 2,))
    return exact_sum(step, parts, np.asarray(rows, int), PATIENT)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_judge_gives_a_verdict_and_no_gradient(task, on_host):
    model, examples = task("mlp", rows=len(PATIENT), offsets=np.full((len(PATIENT), 3), 0.3))
    network = build(model.model_copy(update={"multi_label": True}), CPU)
    rows = np.flatnonzero(PATIENT == 31)
    found = votes(network, random_whitening(network), examples, rows, judges=[31], on_host=on_host)
    own = network.logits(network.start[None], torch.tensor(examples.inputs[None, rows]))[0].numpy()
    before, after = (np.eye(3)[0] - special.expit(0.3 + each) for each in (0, own))
    assert not found[:-2].any()
    expected = (before * own).sum() / 2, ((before - after) * own).sum() / 4
    np.testing.assert_allclose(found[-2:] / CLIP, expected, atol=1e-5)


def test_patients_are_packed_only_where_every_place_rounds_alike(task, monkeypatch):
    def count():
        return len(list(batches(network, random_whitening(network), examples, range(30))))

    def by_place(tape, rows, architecture):
        return mlp(tape, rows * (1 + 1e-6 * torch.arange(rows.shape[1])[:, None]), architecture)

    model, examples = task("mlp", rows=len(PATIENT))
    network = build(model, CPU)
    assert count() == 1
    monkeypatch.setattr("learners.networks.built_in.mlp", by_place)
    network = build(model.model_copy(update={"hidden": 7}), CPU)
    assert count() == np.bincount(KEYS[:30] % 16).max()


@pytest.mark.parametrize("name", ["mlp", "grud", "cnn1d", "cnn", "normalised", "recurrent"])
def test_the_sum_is_of_each_patients_own_whitened_and_clipped_gradient(task, name):
    model, examples = task(name, rows=len(PATIENT))
    network = build(model.model_copy(update={"multi_label": True}), CPU)
    whitening, expected, clipped = random_whitening(network, 2), 0, 0
    for patient in range(26, 34):
        inputs = torch.tensor(examples.inputs[patient == PATIENT][None, :16])
        count = inputs.shape[1]
        batch = Batch(inputs, torch.eye(3)[0].repeat(1, count, 1), torch.ones(1, count))
        parts = -network.gradient(network.start[None], batch)[0]
        vote = torch.cat(
            [
                (
                    (torch.eye(len(left)) - left @ left.T)
                    @ part.view(len(left), -1)
                    @ (torch.eye(len(right)) - right @ right.T)
                    * scale
                ).flatten()
                for part, (left, right, scale) in zip(
                    parts.split(network.sizes), whitening, strict=True
                )
            ]
        )
        clipped += vote.norm() > 1
        expected += vote * min(1, 1 / vote.norm())
    found = votes(network, whitening, examples, range(26, len(PATIENT)))[:-2]
    assert clipped
    # Each of the 8 patients' two factors is rounded, to steps of 1 / 1,024 and 1 / 512.
    np.testing.assert_allclose(found / CLIP, expected, atol=8 / 512)
    assert np.linalg.norm(found / CLIP - expected.numpy()) < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("name", "size"), [*product(MODELS[:-1], [1, 1e4, 1e30]), ("recurrent", 1)]
)
def test_crafted_weights_cannot_make_one_patient_move_another(task, name, size):
    """Every batch's make-up changes when a patient is removed."""
    model, examples = task(name, rows=len(PATIENT))
    network = build(model, CPU)
    network.start = network.start * size
    whitening, everyone = random_whitening(network, size**0.25), np.arange(len(PATIENT))
    whole = votes(network, whitening, examples, everyone)
    for patient in (0, 31):
        moved = whole - votes(network, whitening, examples, everyone[patient != PATIENT])
        alone = votes(network, whitening, examples, everyone[patient == PATIENT])
        assert (moved == alone).all()
        assert np.linalg.norm(moved) <= CLIP
        assert size > 1 or alone.any()


class Brittle(nn.Linear):
    """Fails on blank rows, such as padding, and on a row that starts with 9."""

    def forward(self, rows):
        bad = (rows[:, 0] == 9) | (rows == 0).all(1)
        return super().forward(rows) * torch.ones(1)[bad.long()][:, None]


class Choosy(nn.Linear):
    def forward(self, rows):
        return super().forward(rows) * torch.ones(1)[(rows[:, 0] == 9).long()][:, None]


@pytest.mark.parametrize("module", [Brittle, Choosy])
def test_a_row_on_which_a_module_fails_adds_nothing_and_spoils_no_other(task, module):
    register_model("failing", lambda _: nn.Linear(12, 3))
    model, examples = task("failing", rows=len(PATIENT))
    network = build(model, CPU)
    network.module.__class__, examples.inputs[0, 0] = module, 9
    whitening = random_whitening(network)
    whole, rest = (votes(network, whitening, examples, range(first, 30)) for first in (0, 1))
    assert rest.any() and (whole == rest).all()


@pytest.mark.parametrize("name", ["mlp", "grud", "cnn1d", "cnn", "normalised"])
def test_a_round_waits_for_the_device_once(task, name, monkeypatch):
    model, examples = task(name, rows=len(PATIENT))
    network, reads = build(model, META), []
    monkeypatch.setattr(network, "rounds_alike", lambda *_: True)
    monkeypatch.setattr(
        "teacher_node.kernel.clipping.on_host", lambda own: reads.append(own) or np.zeros(own.shape)
    )
    with OneDevice():
        votes(network, random_whitening(network), examples, range(27, 36), judges=[28])
    assert [each.device for each in reads] == [META]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
def test_cuda_votes_agree_with_the_cpu_and_keep_patients_apart(task, name):
    model, examples = task(name, rows=len(PATIENT))
    on_cpu, on_gpu = (build(model, torch.device(device)) for device in ("cpu", "cuda"))
    everyone, whitening = np.arange(len(PATIENT)), random_whitening(on_gpu)
    whole, rest, alone = (
        votes(on_gpu, whitening, examples, rows) for rows in (everyone, everyone[1:], [0])
    )
    assert (whole - rest == alone).all()
    expected = votes(on_cpu, random_whitening(on_cpu), examples, everyone)
    np.testing.assert_allclose(whole / CLIP, expected / CLIP, atol=1e-2)


@pytest.mark.parametrize("outputs", [2, 5])
def test_where_patients_are_packed_their_logits_do_not_turn_on_their_place(outputs):
    """Some libraries' products of this shape do, by a bit that the softmax mostly hides."""
    model = Architecture(name="grud", input_shape=(3, 6), variables=2, outputs=outputs)
    network, rows = build(model, CPU), torch.rand(1, 64, 3, 6, generator=torch.Generator())
    logits, moved = (network.differentiated(each)[0] for each in (rows, rows.roll(2, 1)))
    assert network.rounds_alike(64, 1) == torch.equal(logits.roll(2, 1), moved)


def test_grud_votes_for_1200_patients_take_few_tensor_operations():
    model = Architecture(name="grud", input_shape=(48, 60), variables=19, outputs=2)
    network, rows, operations = build(model, CPU), np.arange(1_200), []
    examples, step = made_up(model, 400), AnyShape(sizes=(len(network.start) + 2,))
    network.rounds_alike = lambda *_: True  # Its trial runs once a process.

    class Counted(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **(kwargs or {}))

    with Counted():
        parts = Vectors(made_up_votes(network, examples, rows, declared=len(rows)))
        assert exact_sum(step, parts, rows, rows).any()
    assert len(operations) < 4_800
