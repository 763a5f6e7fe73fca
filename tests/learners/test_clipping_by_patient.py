import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.reference_models import MODULES, as_flat, reference_module
from learners.architecture import Architecture
from learners.linear.fixed_point import snap_features
from learners.networks.clipping import clipped_sums
from learners.networks.lookup import build
from learners.networks.modules import seeded
from learners.networks.network import Batch
from learners.plugins import register_model

CPU = torch.device("cpu")
PLUGINS = ["normalised", "recurrent", "mixing"]


def setting(task, name, rows_each=1, multi_label=False):
    model, examples = task(name, rows=12)
    model = model.model_copy(update={"multi_label": multi_label})
    network, generator = build(model, CPU), torch.Generator().manual_seed(0)
    stack = network.start + 0.1 * torch.randn(1, len(network.start), generator=generator)
    targets = torch.randn(1, 12, 3, generator=generator).softmax(2)
    weights = 2 * torch.rand(1, 12, generator=generator)
    inputs = torch.tensor(snap_features(examples.inputs))[None]
    return network, stack, Batch(inputs, targets, weights, rows_each)


def loss(network, logits, targets, weights):
    if network.architecture.multi_label:
        each = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return each.sum(1) @ weights
    return functional.cross_entropy(logits, targets, reduction="none") @ weights


def one_patient_at_a_time(network, stack, batch):
    model, weights, gradients = network.architecture, network.export(stack[0]), []
    for rows in torch.arange(12).split(batch.rows_each):
        if model.name in MODULES:
            module = reference_module(model, weights)
        else:
            module = build(model, CPU, start=weights).module.eval()
        inputs, targets, row_weights = (each[0, rows] for each in batch[:3])
        loss(network, module(inputs), targets, row_weights).backward()
        gradients.append(as_flat([p.grad for p in module.parameters() if p.requires_grad]))
    return torch.stack(gradients)


def clipped_sum(network, stack, batch, clip):
    patients = batch.weights.shape[1] // batch.rows_each
    groups = network.patient_gradients(stack, batch)
    return sum(clipped_sums(groups, np.ones(patients, bool), clip))[0].float()


def clipped(gradients, clip):
    return (clip / gradients.norm(dim=1)).clamp(max=1) @ gradients


@pytest.mark.parametrize(("rows_each", "multi_label"), [(1, False), (3, True), (12, False)])
@pytest.mark.parametrize("name", [*MODULES, *PLUGINS])
def test_clipped_sum_equals_a_loop_over_patients(task, name, rows_each, multi_label):
    network, stack, batch = setting(task, name, rows_each, multi_label)
    gradients = one_patient_at_a_time(network, stack, batch)
    clip = 0.99 * float(gradients.norm(dim=1).median())
    ours = clipped_sum(network, stack, batch, clip)
    torch.testing.assert_close(ours, clipped(gradients, clip), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("name", MODULES)
def test_fast_path_equals_opacus(task, name):
    from opacus import GradSampleModule

    network, stack, batch = setting(task, name)
    module = reference_module(network.architecture, network.export(stack[0]))
    logits = GradSampleModule(module, loss_reduction="sum")(batch.inputs[0].requires_grad_())
    loss(network, logits, batch.targets[0], batch.weights[0]).backward()
    rows = torch.stack(
        [as_flat([p.grad_sample[i] for p in module.parameters()]) for i in range(12)]
    )
    for ours, expected in (
        (clipped_sum(network, stack, batch, 0.5), clipped(rows, 0.5)),
        (network.gradient(stack, batch)[0], rows.sum(0)),
    ):
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize(
    ("name", "shape"), [("cnn1d", (1, 5)), ("cnn1d", (9, 40)), ("cnn", (3, 22, 19))]
)
def test_stacked_convolutions_equal_torchs_by_either_kernel(monkeypatch, name, shape, direct):
    """A GPU takes the matrix product. The image has pixels that the second layer never reads."""
    monkeypatch.setattr("learners.networks.tape.HAS_ONEDNN", direct)
    network = build(Architecture(name=name, input_shape=shape, outputs=3), CPU)
    generator = torch.Generator().manual_seed(0)
    stack = network.start + 0.05 * torch.randn(2, len(network.start), generator=generator)
    inputs = torch.rand(2, 12, *shape, generator=generator)
    batch = Batch(inputs, torch.eye(3).repeat(2, 4, 1), torch.ones(2, 12), 4)
    for at, ours in enumerate(network.gradient(stack, batch)):
        own = Batch(*(each[at, None] for each in batch[:3]), 4)
        gradients = one_patient_at_a_time(network, stack[at, None], own)
        torch.testing.assert_close(ours, gradients.sum(0), atol=2e-5, rtol=1e-3)
        ours = clipped_sum(network, stack[at, None], own, 0.5)
        torch.testing.assert_close(ours, clipped(gradients, 0.5), atol=2e-5, rtol=1e-3)


def test_patients_share_a_batch_only_where_vmap_keeps_them_apart(task):
    widths = {name: setting(task, name)[0].private_width for name in [*PLUGINS, "dropout"]}
    assert widths == {"normalised": 64, "dropout": 64, "recurrent": 1, "mixing": 64}


def test_a_module_drops_out_alike_in_both_passes_and_afresh_for_each_patient(task):
    register_model(
        "halved", lambda model: torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(12, 3))
    )
    network, stack, batch = setting(task, "halved")
    with seeded(0, CPU):
        ((gradients,),) = network.patient_gradients(stack, batch)
    weight, bias = gradients[0, :, :36].view(12, 3, 12), gradients[0, :, 36:]
    kept = weight.any(1)
    assert len(kept.unique(dim=0)) == 12
    logits = network.logits(stack, 2 * kept * batch.inputs)
    torch.testing.assert_close(bias, network.residuals(logits, batch)[0])


@pytest.mark.parametrize("fault", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("rows_each", [1, 2])
@pytest.mark.parametrize("name", [*MODULES, *PLUGINS])
def test_a_wild_row_moves_the_sum_by_the_clip_at_most(task, name, rows_each, fault):
    network, stack, batch = setting(task, name, rows_each)
    others = Batch(*(each[:, rows_each:] for each in batch[:3]), rows_each)
    batch.inputs[0, 0] = fault
    shift = clipped_sum(network, stack, batch, 0.5) - clipped_sum(network, stack, others, 0.5)
    assert shift.norm() <= (1e-5 if np.isnan(fault) else 0.5001)


def test_rows_that_nearly_cancel_are_still_clipped(task):
    network = build(task("logistic", outputs=2)[0], CPU)
    generator, targets = torch.Generator().manual_seed(0), torch.eye(2)[None]
    for _ in range(20):
        rows = 1e5 + 10 * torch.randn(1, 2, 12, generator=generator)
        batch = Batch(rows, targets, torch.ones(1, 2), 2)
        assert clipped_sum(network, network.start[None], batch, 1.0).norm() <= 1.001
