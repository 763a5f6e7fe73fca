"""Timing comparisons: `python -m benchmarks.comparisons [NAME]... [--out DIR]`."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from benchmarks.commands import FEDPATE, cost
from benchmarks.tasks import data

PAPER = "--epsilon 3.54 --seeds 3 --arm fedpate --arm central-dp-sgd --arm paper-high "
ICU = "--events {icu/events.parquet} --window 48 --patient stay --arm paper-low "
SYNTHETIC = (
    "--events synthetic/synthetic_events.parquet --record stay --patient patient --site hospital "
    "--label died --ignore long_stay --ignore vasopressor --ignore 'hours_*' --ignore admitted "
    "--ignore record_system --time year --epsilon 3.54 --seeds 1 "
    "--skip rarity --skip size --skip hospital --skip influence --skip canary "
)
COMMANDS = {
    "stroke": "{stroke/patients.csv.gz} --label dead_14d --site country --ignore hospital "
    "--ignore outcome_6m --time year --group SEX",
    "diabetes": "{diabetes/encounters.csv.gz} --label readmitted --positive '<30' --patient patient_nbr "
    "--ignore encounter_id --category '*_id' --group race --audit-seeds 1 --skip canary "
    "--skip rarity --skip size " + PAPER,
    "icu": "{icu/stays.csv.gz} --label died --ignore length_of_stay "
    "--audit-arm paper-high --skip rerun --skip canary " + ICU + PAPER,
    "icu-stay": "{icu/stays.csv.gz} --derive 'long=length_of_stay > 10' --label long --ignore died "
    "--ignore length_of_stay --skip rarity --skip size --skip rerun "
    "--skip canary " + ICU + PAPER,
    "synthetic": "synthetic/synthetic_stays.csv --arm fedpate " + SYNTHETIC,
    "shuffled": "synthetic/shuffled_stays.csv --arm pooled " + SYNTHETIC,
}


def arguments(name: str) -> list[object]:
    return [data(word[1:-1]) if word[0] == "{" else word for word in shlex.split(COMMANDS[name])]


def compare(name: str, folder: Path, jobs: int | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if name in ("synthetic", "shuffled") and not (folder / "synthetic").exists():
        cost(FEDPATE, "synthesize", "--out", "synthetic", cwd=folder)
        stays = pd.read_csv(folder / "synthetic/synthetic_stays.csv")
        stays["year"] = np.random.default_rng(0).permutation(stays["year"])
        stays.to_csv(folder / "synthetic/shuffled_stays.csv", index=False)
    words = [*arguments(name), "--out", f"{name}-report", *(["--jobs", jobs] if jobs else [])]
    print(f"{name}: {cost(FEDPATE, 'compare', *words, cwd=folder)}", flush=True)


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"{', '.join(COMMANDS)}, demo.")] = None,
    out: Annotated[Path | None, typer.Option(help="Keep the reports here.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in names or ["demo", "stroke"]:
            if name == "demo":
                print(f"demo: {cost(FEDPATE, 'demo', cwd=folder)}")
            else:
                compare(name, folder)


if __name__ == "__main__":
    typer.run(main)
