import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from learners.engine.loader import Loader
from learners.engine.plain import train_stack
from learners.engine.private import train_privately
from learners.networks.lookup import build
from learners.prediction import predict_logits
from learners.settings import OptimizerSettings, PlainTraining, PrivateTraining
from learners.teachers.polling import poll_teachers
from learners.training import train
from protocols.privacy.noise import Entropy
from protocols.privacy.releases import DpSgd

STACKED = ["logistic", "mlp", "grud", "cnn1d", "cnn"]
ADAM = OptimizerSettings(learning_rate=0.01, weight_decay=0.1, averaged=0.5)
PLAIN = PlainTraining(
    steps=2, batch_size=8, optimizer=OptimizerSettings(algorithm="sgd", learning_rate=0.1)
)
RELEASE = DpSgd(sampling_rate=0.9, noise_multiplier=1, clip=1, steps=2)
PRIVATE = PrivateTraining(release=RELEASE, patients=6, optimizer=ADAM)
COLUMNS = {"patient": np.arange(24) // 2, "teacher": np.arange(24) // 12}
META = torch.device("meta")


class OneDevice(TorchDispatchMode):
    """Refuses to mix devices, as CUDA does. Meta tensors hold no values, so a sync fails too."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim]
        assert len({tensor.device for tensor in tensors}) < 2, f"{operation} mixes devices"
        return operation(*args, **(kwargs or {}))


def test_the_check_catches_a_stray_tensor_and_a_sync():
    with OneDevice(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(3, device=META).index_select(0, torch.arange(2))
    with pytest.raises(RuntimeError):
        bool(torch.ones(3, device=META).sum())


@pytest.mark.parametrize("augment", [None, lambda inputs, generator: inputs])
@pytest.mark.parametrize("name", [*STACKED, "normalised"])
def test_training_stays_on_the_device_and_never_waits_for_it(task, name, augment):
    model, examples = task(name, augment=augment, **COLUMNS)
    network, loader = build(model, META), Loader(model, examples, META)
    shards = examples.shards(2)[: 1 + model.spec.stacked]
    with OneDevice():
        plain = train_stack(network, loader, shards, PLAIN, first=0)
        private = train_privately(network, loader, shards[0], PRIVATE, Entropy.for_simulation(0))
        logits = network.logits(plain, torch.zeros(len(shards), 2, *model.input_shape, device=META))
    assert plain.device == private.device == logits.device == META


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", [*STACKED, "normalised", "recurrent"])
def test_cuda_agrees_with_the_cpu(task, name):
    model, examples = task(name, **COLUMNS)

    def results(device):
        weights = train(model, examples, PRIVATE, device=device, entropy=Entropy.for_simulation(0))
        polls = poll_teachers(model, examples, PLAIN, examples.inputs, teachers=2, device=device)
        student = predict_logits(model, weights, examples.inputs, device=device)
        return np.concatenate([student[None], *(poll.logits for poll in polls)])

    np.testing.assert_allclose(
        results(torch.device("cuda")), results(torch.device("cpu")), atol=5e-3
    )
