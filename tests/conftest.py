import json
from pathlib import Path

import pytest

REFERENCE = Path(__file__).parent / "reference"


@pytest.fixture(scope="session")
def accounting_reference():
    """Figures from dp-accounting. The file states its source, and what each parameter means."""
    return json.loads((REFERENCE / "accounting.json").read_text())


@pytest.fixture(scope="session")
def pate_reference():
    """Figures from the PATE authors' code. The file states its source, and what each one means."""
    return json.loads((REFERENCE / "pate.json").read_text())


@pytest.fixture
def retune(monkeypatch):
    """Changes defaults of the `Tuning`, for the studies that a test plans and runs."""
    from student.tuning import Tuning

    def change(**fields):
        for name, value in fields.items():
            assert name in Tuning.__init__.__kwdefaults__
            monkeypatch.setitem(Tuning.__init__.__kwdefaults__, name, value)

    return change


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, in an empty folder. Returns (status, out, err)."""
    from fedpate.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr("sys.argv", ["fedpate", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return (stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def densenet_folder(tmp_path_factory):
    """Untrained weights, under torchvision's names."""
    import torch
    from safetensors.numpy import save

    nets = pytest.importorskip("monai.networks.nets")
    torch.manual_seed(0)
    state = nets.DenseNet121(spatial_dims=2, in_channels=3, out_channels=1).state_dict()
    folder = tmp_path_factory.mktemp("densenet")
    arrays = {name.replace(".layers.", "."): value.numpy() for name, value in state.items()}
    (folder / "model.safetensors").write_bytes(save(arrays))
    return folder
