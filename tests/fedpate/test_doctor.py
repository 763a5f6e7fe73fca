import os
import socket
import time

import pytest
import torch

from fedpate.doctor import device, machine
from learners.networks.built_in import mlp
from protocols.errors import InputError
from protocols.study.study import Coordinator

MLP, *_, RECURRENT = device.MODELS


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("learners.plugins._registered", {})
    monkeypatch.setattr(device, "MODELS", {MLP: 60, RECURRENT: 3})


def test_a_sound_machine_passes_and_nothing_is_left_behind(cli, tmp_path):
    status, out, _ = cli("doctor")
    assert (status, out.count("ok  "), list(tmp_path.iterdir())) == (0, 6, [])


def test_every_fault_is_named_in_one_run(cli, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "ftp://user:secret@127.0.0.1")
    monkeypatch.setattr(machine, "LEAST_FREE_BYTES", 2**70)
    monkeypatch.setattr(machine, "DAY", -time.time())
    monkeypatch.setattr("learners.devices.gpu_fault", lambda: "torch finds no CUDA GPU")
    status, out, err = cli("doctor", "--device=cuda")
    assert status and "4 of 4 checks failed" in err and "secret" not in out
    for cause in ("MiB free", "before fedpate was installed", "HTTPS_PROXY", "no CUDA GPU"):
        assert cause in out


def test_a_dead_proxy_is_told_from_a_coordinator_that_is_away(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        coordinator = Coordinator(address=f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match="Cannot reach the coordinator"):
            machine.check_coordinator(coordinator)
        monkeypatch.setenv("HTTPS_PROXY", coordinator.address)
        with pytest.raises(InputError, match="Cannot reach the proxy"):
            machine.check_coordinator(coordinator)


def test_a_device_that_mixes_patients_fails(monkeypatch):
    def mixing(tape, rows, architecture):
        return mlp(tape, rows + 1e-3 * rows.amax(1, keepdim=True), architecture)

    monkeypatch.setattr("learners.networks.built_in.mlp", mixing)
    with pytest.raises(InputError, match="change with the other patients"):
        device.check_network(MLP, "cpu")


@pytest.mark.parametrize("error", [0, 0.5])
def test_a_device_is_held_against_the_cpu(monkeypatch, error):
    other, tried = torch.device("cpu", 0), device._tried

    def inexact(architecture, where):
        results, seconds = tried(architecture, where)
        return {k: own * (1 + error * (where == other)) for k, own in results.items()}, seconds

    monkeypatch.setattr(device, "choose_device", lambda name: other)
    monkeypatch.setattr(device, "_tried", inexact)
    if error:
        with pytest.raises(InputError, match="votes differ from the CPU's by 50"):
            device.check_network(MLP, "cuda")
    else:
        assert "agree with the CPU's" in device.check_network(MLP, "cuda")
