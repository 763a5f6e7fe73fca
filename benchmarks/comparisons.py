"""The comparisons of docs/results.md: `python -m benchmarks.comparisons [NAME]... [--out DIR]`."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from sklearn.linear_model import LogisticRegression

from benchmarks.commands import FEDPATE, cost
from benchmarks.tasks import data, stroke
from protocols.observer import Observer
from protocols.study.settings import Settings
from simulations.audits.influence import logistic_influence, rerun_influence
from simulations.comparison.trial import Trial
from simulations.preparing import prepare

PAPER = "--epsilon 3.54 --seeds 3 --arm fedpate --arm central-dp-sgd --arm paper-high "
ICU = "--events {icu/events.parquet} --window 48 --patient stay --arm paper-low "
SYNTHETIC = (
    "--events synthetic/synthetic_events.parquet --record stay --patient patient --site hospital "
    "--label died --ignore long_stay --ignore vasopressor --ignore 'hours_*' --ignore admitted "
    "--ignore record_system --time year --epsilon 3.54 --seeds 1 "
    "--skip rarity --skip size --skip hospital --skip rerun --skip canary "
)
COMMANDS = {
    "stroke": "{stroke/patients.csv.gz} --label dead_14d --site country --ignore hospital "
    "--ignore outcome_6m --time year --group SEX",
    "diabetes": "{diabetes/encounters.csv.gz} --label readmitted --positive '<30' --patient patient_nbr "
    "--ignore encounter_id --category '*_id' --group race --audit-seeds 1 --skip canary "
    "--skip rarity --skip size " + PAPER,
    "icu": "{icu/stays.csv.gz} --label died --ignore length_of_stay --group sex --arm alone "
    "--audit-arm paper-high --skip rerun --skip canary " + ICU + PAPER,
    "icu-stay": "{icu/stays.csv.gz} --derive 'long=length_of_stay > 10' --label long --ignore died "
    "--ignore length_of_stay --skip rarity --skip size --skip rerun "
    "--skip canary " + ICU + PAPER,
    "synthetic": "synthetic/synthetic_stays.csv --group ethnicity --arm fedpate --arm central-dp-sgd "
    + SYNTHETIC,
    "shuffled": "synthetic/shuffled_stays.csv --arm pooled " + SYNTHETIC,
}


def compare(name: str, folder: Path) -> None:
    if name in ("synthetic", "shuffled") and not (folder / "synthetic").exists():
        cost(FEDPATE, "synthesize", "--out", "synthetic", cwd=folder)
        stays = pd.read_csv(folder / "synthetic/synthetic_stays.csv")
        stays["year"] = np.random.default_rng(0).permutation(stays["year"])
        stays.to_csv(folder / "synthetic/shuffled_stays.csv", index=False)
    words = [data(word[1:-1]) if word[0] == "{" else word for word in shlex.split(COMMANDS[name])]
    print(f"\n{name}: {cost(FEDPATE, 'compare', *words, '--out', f'{name}-report', cwd=folder)}")
    table = pd.read_csv(folder / f"{name}-report/results.csv").query("group.isna()")
    scores = table.query("audit == 'utility' and metric == 'auroc'")
    preset = scores["arm"].str.startswith("paper")  # whose ε varies a little with the split
    epsilon = scores["epsilon"].mask(preset, scores.groupby("arm")["epsilon"].transform("max"))
    by_arm = scores.groupby(["arm", epsilon.round(2)], sort=False)["value"]
    print(by_arm.agg(["mean", "std"]).round(3))
    drift = table[table["metric"].str.startswith("domain")]
    if len(drift):
        print(drift.pivot_table("value", "period", "metric").round(3))


def influence_against_retraining(patients: int = 100) -> None:
    settings = Settings().with_options(label="dead_14d", site="site", seed=0)
    simulation = prepare(settings, Observer(), records=stroke())
    trial = Trial.of(simulation)
    x, y = trial.train.features.astype(float), trial.train.truth[:, 0]
    test, truth = trial.test.features.astype(float), trial.test.truth[:, 0]
    model = LogisticRegression(C=1 / 30, solver="newton-cholesky", tol=1e-12, warm_start=True).fit(
        x, y
    )
    found = logistic_influence(
        model.coef_[0],
        model.intercept_[0],
        train=x,
        train_outcome=y,
        test=test,
        test_outcome=truth,
        penalty=30,
    )
    risk, left_out = (
        model.predict_proba(test),
        np.random.default_rng(0).choice(len(y), patients, False),
    )
    reruns = (
        model.fit(np.delete(x, one, 0), np.delete(y, one)).predict_proba(test) for one in left_out
    )
    true = np.array([rerun_influence(truth, risk, without) for without in reruns])
    agreement = np.corrcoef(true.ravel(), found.individual()[:, left_out].T.ravel())[0, 1]
    print(
        f"\nInfluence against leaving out each of {patients} stroke patients: r = {agreement:.5f}"
    )


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"{', '.join(COMMANDS)}, influence, demo.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Keep the reports here.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in names or ["demo", "stroke"]:
            if name == "demo":
                print(f"demo: {cost(FEDPATE, 'demo', cwd=folder)}")
            elif name == "influence":
                influence_against_retraining()
            else:
                compare(name, folder)


if __name__ == "__main__":
    typer.run(main)
