"""What can go wrong on a GPU, played by modules that fail in the same way on a CPU."""

import numpy as np
import pytest
import torch
from torch import nn

from learners import devices
from learners.architecture import Architecture
from learners.devices import CPU, GPU, choose_device, full_precision, keep
from learners.images.features import each_alone
from learners.networks.lookup import build, device_for
from learners.networks.tracing import gpu_hazard
from learners.plugins import register_model
from learners.prediction import separate_logits
from learners.teachers.networks import check_votes
from learners.training import check_model
from protocols.errors import InputError
from tests.learners.conftest import Recurrent

MODEL = Architecture(name="own", input_shape=(5, 4), outputs=2)
META = torch.device("meta")


class Own(nn.Linear):
    """A linear model of whatever `change` makes of the rows."""

    def __init__(self, change):
        super().__init__(20, 2)
        self.change = change

    def forward(self, rows):
        return super().forward(self.change(self, rows).flatten(1))


@pytest.fixture
def own(task):
    return lambda change: register_model("own", lambda _: Own(change))


def test_auto_passes_over_a_card_that_torch_cannot_run(monkeypatch):
    def no_kernel(*_):
        raise torch.AcceleratorError("CUDA error: no kernel image is available\nMore advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "upload", no_kernel)
    monkeypatch.setattr(devices, "gpu_fault", devices.gpu_fault.__wrapped__)
    assert choose_device("auto") == CPU
    with pytest.raises(InputError, match=r"no kernel image is available\). Use cpu"):
        choose_device("cuda")


def test_a_recurrent_layer_is_kept_from_cudnn(own):
    def like_cudnn(module, rows):
        if torch.backends.cudnn.enabled and not module.training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return rows

    own(like_cudnn)
    check_model(MODEL, private=True, device=CPU)
    check_votes(MODEL, declared=100, most_rows=1, device=CPU)
    assert torch.backends.cudnn.enabled


def test_a_gpu_gets_deterministic_kernels_and_no_tf32(monkeypatch):
    def settings():
        precision = torch.backends.cudnn.conv.fp32_precision
        return precision, torch.are_deterministic_algorithms_enabled()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    before, seen = settings(), []
    each_alone(lambda rows: seen.append(settings()) or rows, np.ones((1, 2), np.float32), 2, CPU)
    assert seen == [("ieee", True)]
    with pytest.raises(ZeroDivisionError), full_precision():
        _ = 1 / 0
    assert settings() == before


def test_a_gradient_that_is_not_finite_is_refused_before_a_study(own):
    own(lambda module, rows: rows + (0 * module.bias[0]).sqrt())
    with pytest.raises(InputError, match="gradient is not finite"):
        check_model(MODEL, private=True, device=CPU)
    with pytest.raises(InputError, match="no finite gradient"):
        check_votes(MODEL, declared=100, most_rows=1, device=CPU)


def test_running_out_of_memory_is_not_taken_for_abstention(own):
    def greedy(module, rows):
        if len(rows) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return rows

    own(greedy)
    network = build(MODEL, CPU)
    weights, rows = network.export(network.start), np.ones((3, 5, 4), np.float32)
    with pytest.raises(torch.OutOfMemoryError):
        separate_logits(MODEL, weights, rows, np.arange(3), device=CPU)


def by_place(module, rows):
    codes = rows.new_zeros(rows.shape, dtype=torch.long)
    codes[:, 0].copy_(rows[:, 0])
    return module.bias[codes]


@pytest.mark.parametrize(
    "change",
    [
        lambda module, rows: module.bias[(rows > 9).long() * 2],
        lambda module, rows: torch.bernoulli(rows) if module.training else rows,
        lambda module, rows: rows if rows.max() < 9 else -rows,
        by_place,
    ],
    ids=["an index", "a draw in training", "a branch", "an index written through a view"],
)
def test_a_plug_in_that_a_record_could_crash_keeps_to_the_cpu(own, change, monkeypatch):
    own(change)
    monkeypatch.setattr(devices, "gpu_fault", lambda: None)
    assert device_for([MODEL], "auto") == CPU
    with pytest.raises(InputError, match="Use --device cpu"):
        device_for([MODEL], "cuda")


def test_ordinary_layers_may_use_a_gpu(own, monkeypatch):
    layers = nn.Conv1d(5, 4, 1), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.Dropout()
    attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    for module in (nn.Sequential(*layers), Recurrent(MODEL), attention):
        assert gpu_hazard(module, MODEL.input_shape) is None
    own(lambda module, rows: rows + module.bias[torch.arange(4, device=rows.device) % 2])
    monkeypatch.setattr(devices, "gpu_fault", lambda: None)
    assert device_for([MODEL], "auto") == GPU


def test_inputs_go_to_a_device_once_and_leave_with_their_array():
    values = np.ones((3, 2), np.float32)
    assert keep(values, META) is keep(values, META)
    del values
    assert not devices._kept
