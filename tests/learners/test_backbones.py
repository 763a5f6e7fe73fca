import hashlib

import numpy as np
import pytest
import torch

import fedpate
from learners.architecture import Architecture
from learners.examples import Examples
from learners.images.backbones import frozen_backbone
from learners.networks.lookup import build
from learners.settings import OptimizerSettings, PrivateTraining, plain_training, private_training
from learners.training import train
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.privacy.releases import DpSgd
from protocols.study.settings import Settings
from simulations.preparing import prepare
from teacher_node.model_checks import check_models

CPU = torch.device("cpu")
DENSENET = Architecture(name="densenet121", input_shape=(1, 32, 32), outputs=2, multi_label=True)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def weights(densenet_folder, monkeypatch):
    monkeypatch.setenv("FEDPATE_DENSENET121", str(densenet_folder))
    return (densenet_folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("option", ["backbone", "teacher_model"])
def test_a_hospital_uses_only_the_pinned_weights_and_downloads_none(
    option, weights, monkeypatch, tmp_path
):
    images = np.random.default_rng(0).integers(256, size=(200, 32, 32), dtype=np.uint8)
    settings = Settings().with_options(seed=0, image_size=32, **{option: "densenet121"})
    records = fedpate.image_records(images, labels=np.arange(200) % 2)
    study = prepare(settings, Observer(), records=[records] * 2, pool=images[:20]).study
    assert study.encoding.images.pins == {"densenet121": hashlib.sha256(weights).hexdigest()}

    monkeypatch.setenv("FEDPATE_DENSENET121", str(tmp_path))
    with pytest.raises(InputError, match="has no model"):
        check_models(study, "cpu")
    (tmp_path / "model.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    with pytest.raises(InputError, match="is not the densenet121 that the study was made with"):
        check_models(study, "cpu")

    def empty_cache(*_, local_files_only, **__):
        assert local_files_only
        raise FileNotFoundError

    monkeypatch.delenv("FEDPATE_DENSENET121")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", empty_cache)
    with pytest.raises(InputError, match="Run `hf download timm/densenet121"):
        check_models(study, "cpu")


def test_another_network_s_weights_are_refused(densenet_folder, monkeypatch):
    monkeypatch.setenv("FEDPATE_RESNET18", str(densenet_folder))
    with pytest.raises(InputError, match="do not fit that network"):
        frozen_backbone("resnet18", None, CPU)


def test_fine_tuning_on_few_patients_takes_few_steps():
    few, many = (private_training(DENSENET, patients=n, epsilon=1, delta=1e-5) for n in (9, 3000))
    assert (few.release.steps, few.expected_batch) == (5, 9)
    assert (many.release.steps, many.expected_batch) == (200, 75)
    assert plain_training(DENSENET, rows=160).steps == 50


def test_private_fine_tuning_leaves_batch_norm_alone(weights):
    images = np.random.default_rng(0).random((2, 1, 32, 32), np.float32)
    release = DpSgd(sampling_rate=1, noise_multiplier=1e-9, clip=1, steps=1)
    optimizer = OptimizerSettings(algorithm="sgd", learning_rate=1)
    training = PrivateTraining(release=release, patients=2, optimizer=optimizer)
    after = train(DENSENET, Examples(inputs=images, targets=np.eye(2)), training, device=CPU)
    before = build(DENSENET, CPU).module.state_dict()
    moved = {name: np.linalg.norm(after[name] - value.numpy()) for name, value in before.items()}
    assert all((distance == 0) == ("norm" in name) for name, distance in moved.items())
    assert 0.01 < np.linalg.norm(list(moved.values())) <= 1.001
