"""Students on ICU time series and images, with default settings: `python -m benchmarks.paper_tasks`.

Each figure is on records that no teacher, and no student, has seen.
"""

import gzip
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import fedpate
from benchmarks.manual import publish_rows
from benchmarks.tasks import DATA
from fedpate.api import image_records
from protocols.observer import Observer
from protocols.records.records import Records
from protocols.study.settings import Settings
from simulations.comparison.descent import central
from simulations.comparison.trial import Trial
from simulations.preparing import prepare

IMAGE_POOL = 7_000
Task = Callable[[Path, dict[str, Any]], float]


def icu(folder: Path, options: dict[str, Any]) -> float:
    run = fedpate.simulate(
        folder / "stays.csv.gz",
        events=folder / "events.parquet",
        label="died",
        patient="stay",
        ignore="length_of_stay",
        window=48,
        **options,
    )
    assert run.test[0].auroc
    return run.test[0].auroc.value


def pneumonia(path: Path, options: dict[str, Any]) -> float:
    run = fedpate.simulate(path, pool=path, test=path, **options)
    assert run.test[0].auroc
    return run.test[0].auroc.value


def ten_classes(path: Path, options: dict[str, Any]) -> float:
    private, pool, scored = _split(path, options["seed"])
    student = fedpate.simulate(private, pool=pool, **options).student
    return float(np.mean(student.predict(scored) == scored.column("labels")))


def ten_classes_centrally(path: Path, options: dict[str, Any]) -> float:
    private, pool, scored = _split(path, options["seed"])
    settings = Settings().with_options(**options)
    simulation = prepare(settings, Observer(), records=private, pool=pool, test=scored)
    trial = Trial.of(simulation)
    risks = central(trial, options["epsilon"]).risk(trial.test)
    return float(np.mean(risks.argmax(axis=1) == trial.test.outcome))


def _split(path: Path, seed: int) -> tuple[Records, Records, Records]:
    """Of the 10,000 test images, 7,000 are the pool and the rest are scored."""
    private, test = _idx_files(path) if path.is_dir() else _parts(path)
    order = np.random.default_rng(seed).permutation(len(test))
    return private, test.take(order[:IMAGE_POOL]).without("labels"), test.take(order[IMAGE_POOL:])


def _parts(path: Path) -> tuple[Records, Records]:
    return Records.load(path, part="train"), Records.load(path, part="test")


def _idx_files(folder: Path) -> tuple[Records, Records]:
    def part(name: str) -> Records:
        images, labels = (
            np.frombuffer(gzip.decompress((folder / file).read_bytes()), np.uint8, offset=header)
            for file, header in (
                (f"{name}-images-idx3-ubyte.gz", 16),
                (f"{name}-labels-idx1-ubyte.gz", 8),
            )
        )
        return image_records(images.reshape(-1, 28, 28), labels=labels)

    return part("train"), part("t10k")


MNIST, FASHION = DATA / "images/mnist.npz", Path("/usr/share/datasets/fashion-mnist")
AUROC, ACCURACY = "AUROC {:.3f}", "{:.1%} correct"
TASKS: dict[str, tuple[str, Task, float, Path]] = {
    "icu": (AUROC, icu, 3.54, DATA / "icu"),
    "mnist": (ACCURACY, ten_classes, 2.01, MNIST),
    "mnist-central": (ACCURACY, ten_classes_centrally, 2.01, MNIST),
    "fashion": (ACCURACY, ten_classes, 2.01, FASHION),
    "pneumonia": (AUROC, pneumonia, 3.54, DATA / "images/pneumoniamnist.npz"),
}


def main(
    tasks: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(TASKS)}; each may be NAME=PATH.")
    ] = None,
    seeds: int = 3,
    option: Annotated[
        list[str] | None, typer.Option(help="Any setting, such as teacher_model=grud.")
    ] = None,
    write: Annotated[bool, typer.Option(help="Put the figures into docs/.")] = False,
) -> None:
    warnings.simplefilter("ignore", UserWarning)
    options = dict(each.split("=", 1) for each in option or [])
    for name, _, given in (each.partition("=") for each in tasks or TASKS):
        measure, task, epsilon, path = TASKS[name]
        if not (path := Path(given or path)).exists():
            print(f"{name}: skipped, because {path} is absent.")
            continue
        scores = [task(path, {"epsilon": epsilon, "seed": seed} | options) for seed in range(seeds)]
        row = {
            "Task": f"`{' --option '.join([name, *(option or [])])}`",
            "ε": str(options.get("epsilon", epsilon)),
            "Runs": str(seeds),
            "The student": measure.format(np.mean(scores)),
        }
        publish_rows([row], "paper-tasks.md", "paper tasks", write=write)


if __name__ == "__main__":
    typer.run(main)
