"""`opacus_apps` on Flower as it comes: `flower-superlink`, `flower-supernode` and `flwr run`.

It is spared TLS and signatures. Its features and its noise are worked out before the clock starts.
"""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from opacus.accountants.utils import get_noise_multiplier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from protocols.transport.superlink import LOOPBACK, free_port

# isort: split
from benchmarks import opacus_apps
from benchmarks.deployed_study import DELTA, EPSILON, LABEL

BUNDLE = """
[project]
name = "stock"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedpate"
components = { serverapp = "apps:server", clientapp = "apps:client" }
"""
MOST_SECONDS = 1800


def encoder_of(pool: pd.DataFrame) -> Pipeline:
    """Return standardised numbers and centred flags, as the pool has them."""
    flags = OneHotEncoder(drop="if_binary", handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=flags,
    )
    return make_pipeline(columns, StandardScaler(with_std=False)).fit(pool)


@cache
def noise_for(batches: int) -> float:
    """Return the noise multiplier at which all rounds cost the study's ε, with `batches` an epoch."""
    return get_noise_multiplier(
        target_epsilon=EPSILON,
        target_delta=DELTA,
        sample_rate=1 / batches,
        epochs=opacus_apps.ROUNDS * opacus_apps.EPOCHS,
        accountant="prv",
    )


def prepared(own: pd.DataFrame, encoder: Pipeline) -> dict[str, np.ndarray]:
    return {
        "features": encoder.transform(own).astype(np.float32),
        "labels": own[LABEL].to_numpy(np.float32),
        "noise": np.array(noise_for(math.ceil(len(own) / opacus_apps.BATCH))),
    }


def run(
    tables: Mapping[str, pd.DataFrame], pool: pd.DataFrame, test: pd.DataFrame
) -> tuple[float, float]:
    """Return the seconds from starting every process to the last round's end, and the test AUROC."""
    encoder = encoder_of(pool)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for at, own in enumerate(tables.values()):
            np.savez(folder / f"hospital{at}.npz", **prepared(own, encoder))
        seconds = _federate(folder, len(tables))
        scores = encoder.transform(test) @ np.load(folder / "weights.npy")
    return seconds, float(roc_auc_score(test[LABEL], scores))


def auroc_in_one_process(
    tables: Mapping[str, pd.DataFrame], pool: pd.DataFrame, test: pd.DataFrame
) -> float:
    """Return the test AUROC of the same training and averaging, without Flower."""
    encoder = encoder_of(pool)
    hospitals, features = (
        [prepared(own, encoder) for own in tables.values()],
        encoder.transform(test),
    )
    sizes = [len(own) for own in tables.values()]
    weights = opacus_apps.first_weights(features.shape[1])
    for _ in range(opacus_apps.ROUNDS):
        replies = [opacus_apps.trained(weights, own) for own in hospitals]
        weights = {
            name: sum(size * own[name] for size, own in zip(sizes, replies, strict=True))
            / sum(sizes)
            for name in weights
        }
    return float(roc_auc_score(test[LABEL], features @ weights["weight"][0].numpy()))


def _federate(home: Path, hospitals: int) -> float:
    address, said = f"{LOOPBACK}:{(port := free_port())}", home / "output"
    (home / "app").mkdir()
    (home / "app/pyproject.toml").write_text(BUNDLE)
    (home / "app/apps.py").write_text(Path(opacus_apps.__file__).read_text("utf-8"), "utf-8")
    (home / "config.toml").write_text(f'[superlink.own]\naddress = "{address}"\ninsecure = true\n')
    env = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "FLWR_HOME": str(home),
        "STOCK_FOLDER": str(home),
        "no_proxy": "*",
    }

    @contextmanager
    def running(*words: str, flwr_home: Path = home) -> Iterator[None]:
        own = env | {"FLWR_HOME": str(flwr_home)}
        with (
            said.open("ab") as output,
            subprocess.Popen(
                words, env=own, cwd=home, stdout=output, stderr=output, start_new_session=True
            ) as process,
        ):
            try:
                yield
            finally:
                os.killpg(process.pid, signal.SIGKILL)

    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            if "Traceback" in said.read_text() or time.perf_counter() > started + MOST_SECONDS:
                raise SystemExit(f"Stock Flower failed:\n{said.read_text()[-4000:]}")
            time.sleep(0.1)

    with ExitStack() as stack:
        started = time.perf_counter()
        stack.enter_context(running("flower-superlink", "--insecure", f"--port={port}"))
        wait_until(lambda: "Uvicorn running" in said.read_text())
        for at in range(hospitals):
            node = "flower-supernode", "--insecure", f"--superlink={address}"
            own = f"--port={free_port()}", f"--node-config=records='{home}/hospital{at}.npz'"
            stack.enter_context(running(*node, *own, flwr_home=home / f"node{at}"))
        subprocess.run(
            ["flwr", "run", "app", "own"], env=env, cwd=home, check=True, stdout=subprocess.DEVNULL
        )
        wait_until((home / "weights.npy").exists)
        return time.perf_counter() - started
