"""What the examples in docstrings take as given: some records, and a run in the current folder."""

import os
import warnings

import pytest

# Two test processes share the machine, and so do the commands that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# It is a program that tests start, and not a module to look for examples in.
collect_ignore = ["tests/deployment/instrumented.py"]


@pytest.fixture(scope="session", autouse=True)
def _state_folder(tmp_path_factory):
    """Hospitals that tests make keep their mirrors here, and not in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def example_folder(tmp_path_factory):
    import fedpate
    from tests.cohorts import patients

    folder = tmp_path_factory.mktemp("examples")
    patients(50, seed=1).drop(columns="died").to_csv(folder / "new_patients.csv", index=False)
    with warnings.catch_warnings(action="ignore"):
        fedpate.simulate(patients(), label="died", patient="patient", seed=0, out=folder / "run")
    return folder


@pytest.fixture(autouse=True)
def _examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        import pandas as pd

        from tests.cohorts import patients

        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("example_folder"))
        doctest_namespace.update(records=patients(), new_records=pd.read_csv("new_patients.csv"))
