import subprocess
import sys

import pytest
import torch

from learners.architecture import Architecture
from learners.networks import specs
from learners.training import check_model


def test_a_model_is_specified_sized_and_given_defaults_without_torch():
    script = """
import sys
from learners.architecture import Architecture
from learners.settings import plain_training
model = Architecture(name="mlp", input_shape=(5,), outputs=2)
plain_training(model, rows=100)
print(model.spec.initial_weights(model, 0)["hidden.weight"].shape, "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "(64, 5) False\n", done.stderr


def test_large_images_go_through_in_smaller_batches():
    models = [Architecture(name="cnn", input_shape=(3, n, n), outputs=2) for n in (28, 256, 2048)]
    assert [model.physical_batch for model in models] == [320, 21, 16]


@pytest.mark.parametrize("private", [False, True])
def test_a_new_model_needs_only_a_spec(monkeypatch, private):
    class Narrow(specs.Mlp):
        name, width = "narrow", 3

    monkeypatch.setitem(specs.NETWORKS, "narrow", Narrow())
    model = Architecture(name="narrow", input_shape=(5,), outputs=2)
    check_model(model, private=private, device=torch.device("cpu"))
    assert model.spec.shapes(model)["output.weight"] == (2, 3)
