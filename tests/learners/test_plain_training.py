from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load, save
from scipy import special

from benchmarks.reference_models import as_flat, reference_module
from learners.architecture import Architecture
from learners.examples import Examples
from learners.networks.lookup import build
from learners.plugins import model_names, register_model
from learners.prediction import predict_logits
from learners.settings import OptimizerSettings, PlainTraining, plain_training
from learners.training import train
from protocols.errors import InputError
from protocols.study.request import Request

CPU = torch.device("cpu")
QUICK = PlainTraining(steps=80, batch_size=16, optimizer=OptimizerSettings(learning_rate=0.02))


def predict_proba(architecture, *arguments, **options):
    logits = predict_logits(architecture, *arguments, **options)
    return special.expit(logits) if architecture.multi_label else special.softmax(logits, axis=1)


class Streamed:
    def __init__(self, values):
        self.values, self.shape, self.largest_read = values, values.shape, 0

    def __len__(self):
        return len(self.values)

    def __getitem__(self, rows):
        self.largest_read = max(self.largest_read, len(rows))
        return self.values[rows]


@pytest.mark.parametrize(
    "name", ["logistic", "mlp", "grud", "cnn1d", "cnn", "recurrent", "normalised", "forest"]
)
def test_every_model_learns_and_survives_safetensors(task, name):
    model, examples = task(name, rows=60)
    training = plain_training(model, rows=60) if name == "cnn" else QUICK
    weights = load(save(train(model, examples, training, device=CPU)))
    risks = predict_proba(model, weights, examples.inputs, device=CPU)
    assert (risks.argmax(1) == examples.targets).mean() > 0.9
    assert predict_proba(model, weights, examples.inputs[:0], device=CPU).shape == (0, 3)


def test_a_module_with_batch_norm_survives_a_request(task):
    """Its count of batches is an array without axes."""
    model, examples = task("normalised")
    network = build(model, CPU)
    weights = network.export(network.start)
    sent = Request.from_bytes(Request(b"study", 0, weights).to_bytes()).content
    np.testing.assert_array_equal(
        *(predict_logits(model, each, examples.inputs, device=CPU) for each in (sent, weights))
    )


@pytest.mark.parametrize("name", ["mlp", "forest"])
def test_findings_are_learnt_together(task, name):
    model, examples = task(name, rows=60)
    model = model.model_copy(update={"multi_label": True})
    findings = 1 - np.eye(3)[examples.targets]
    weights = train(model, replace(examples, targets=findings), QUICK, device=CPU)
    risks = predict_proba(model, weights, examples.inputs, device=CPU)
    assert np.abs(risks - findings).mean() < 0.1


def test_soft_targets_are_averaged_by_row_weight():
    model = Architecture(name="logistic", input_shape=(1,), outputs=2)
    inputs, shares = np.ones((2, 1), np.float32), np.array([[0.9, 0.1], [0.5, 0.5]])
    examples = Examples(inputs=inputs, targets=shares, row_weights=np.array([3.0, 1.0]))
    risks = predict_proba(model, train(model, examples, QUICK, device=CPU), inputs, device=CPU)
    assert risks[0, 1] == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("algorithm", ["sgd", "adam"])
def test_descent_equals_torchs_optimisers(task, algorithm):
    model, examples = task("logistic", rows=25)
    network = build(model, CPU)
    module = reference_module(model, network.export(network.start))
    kind, extra = {"sgd": (torch.optim.SGD, {"momentum": 0.9}), "adam": (torch.optim.Adam, {})}[
        algorithm
    ]
    theirs, path = kind(module.parameters(), 0.05, weight_decay=0.1, **extra), []
    for _ in range(10):
        theirs.zero_grad()
        logits = module(torch.tensor(examples.inputs))
        torch.nn.functional.cross_entropy(logits, torch.tensor(examples.targets)).backward()
        theirs.step()
        path.append(as_flat(list(module.parameters())).detach())
    optimizer = OptimizerSettings(
        algorithm=algorithm, learning_rate=0.05, weight_decay=0.1, averaged=0.4
    )
    ours = train(
        model, examples, PlainTraining(steps=10, batch_size=30, optimizer=optimizer), device=CPU
    )
    torch.testing.assert_close(network.flattened(ours), torch.stack(path[6:]).mean(0))


def test_streamed_rows_are_read_a_batch_at_a_time(task):
    model, examples = task("mlp", rows=60)
    streamed = Streamed(examples.inputs)
    weights = train(model, replace(examples, inputs=streamed), QUICK, device=CPU)
    np.testing.assert_equal(weights, train(model, examples, QUICK, device=CPU))
    assert streamed.largest_read == 16


def test_an_installed_entry_point_is_a_model(task, tmp_path, monkeypatch):
    (tmp_path / "ward_model.py").write_text(
        "import torch\ndef build(model): return torch.nn.Linear(model.features, model.outputs)"
    )
    (info := tmp_path / "ward_model-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: ward-model\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fedpate.models]\nward = ward_model:build\n")
    monkeypatch.syspath_prepend(tmp_path)
    model, examples = task("ward")
    assert "ward" in model_names()
    assert set(train(model, examples, plain_training(model, rows=24), device=CPU)) == {
        "weight",
        "bias",
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": np.full(24, 3)}, "from 0 to 2"),
        ({"targets": np.full((24, 3), 0.5)}, "add up to 1"),
        ({"targets": np.full((24, 3), np.nan)}, "between 0 and 1"),
        ({"targets": np.zeros(5, int)}, "24 rows of inputs but 5"),
        ({"row_weights": np.full(24, -1.0)}, "not negative"),
        ({"row_weights": np.zeros(24)}, "no rows"),
        ({"inputs": np.zeros((24, 5), np.float32)}, "reads rows of shape"),
        ({"inputs": np.full((24, 12), np.nan, np.float32)}, "not finite"),
    ],
)
def test_bad_examples_are_explained(task, change, message):
    model, examples = task("mlp")
    with pytest.raises(InputError, match=message):
        train(model, replace(examples, **change), QUICK, device=CPU)


def test_bad_models_are_explained(task):
    register_model("narrow", lambda model: torch.nn.Linear(model.features, 1))
    for name, message in (("os:system", "no model named"), ("narrow", "3 logits a row")):
        with pytest.raises(InputError, match=message):
            train(*task(name), QUICK, device=CPU)
    with pytest.raises(InputError, match="built-in"):
        register_model("mlp", print)
    with pytest.raises(ValueError, match="reads time series"):
        Architecture(name="grud", input_shape=(9,), outputs=2)
    model, examples = task("mlp")
    with pytest.raises(InputError, match="same architecture"):
        predict_logits(model, {}, examples.inputs, device=CPU)
