from itertools import product

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn

from learners.networks.lookup import build
from learners.networks.network import Batch
from learners.networks.whitening import Whitening
from learners.plugins import register_model
from learners.teachers.networks import batch_gradients, patient_gradients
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


def votes(network, whitening, examples, rows):
    """Every row pulls its first logit up."""
    rows = np.asarray(rows, int)
    batches = patient_gradients(
        network,
        whitening,
        examples.inputs,
        lambda logits, own: np.eye(3)[0] - special.expit(logits),
        rows=rows,
        patient=PATIENT[rows],
        keys=KEYS[rows],
        declared=40,
    )
    parts = Vectors((places[:, 0], blocks) for places, blocks in batches)
    return exact_sum(AnyShape(sizes=network.start.shape), parts, rows, PATIENT)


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
    found = votes(network, whitening, examples, range(26, len(PATIENT)))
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


@pytest.mark.parametrize("patients", [4, 2])
@pytest.mark.parametrize("name", ["mlp", "grud", "cnn1d", "cnn", "normalised"])
def test_a_batch_of_votes_stays_on_the_device(task, name, patients):
    model, _ = task(name)
    network, inputs = build(model, META), torch.zeros(1, 4, *model.input_shape, device=META)
    whitening = random_whitening(network)
    with OneDevice():
        blocks = batch_gradients(network, whitening, inputs, torch.sigmoid, patients=patients)
    assert {factor.device for block in blocks for factor in block} == {META}
    assert sum(np.prod([each.shape[1] for each in block]) for block in blocks) == len(network.start)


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
