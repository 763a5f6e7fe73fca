"""The ensemble with default settings and no graded round: the tables in docs/ensemble.md."""

import argparse
import warnings
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import fedpate
from benchmarks.accuracy import FIRST_SEED, TASKS, trial
from benchmarks.manual import add_write_option, publish
from protocols.observer import Observer
from simulations.comparison.arms import ARMS
from simulations.comparison.trial import Trial
from simulations.running import run_simulation

CLASSIFIERS = {
    "forest": lambda _: RandomForestClassifier(n_estimators=5),
    "boosted-trees": lambda _: HistGradientBoostingClassifier(max_iter=5),
    "neighbours": lambda _: KNeighborsClassifier(),
}
BUILT_IN = {
    "`--votes class`": {"votes": "class"},
    "`--teachers dp-sgd --warm-rounds 0`": {"teachers": "dp-sgd", "warm_rounds": 0},
}
COHORTS = ("stroke", "adult", "icu")


@cache
def split(task: str, seed: int) -> Trial:
    load, options = TASKS[task]
    return trial(load(), options, FIRST_SEED + seed, lambda pool: pool)


@cache
def without_privacy(task: str, seed: int) -> tuple[float, ...]:
    each = split(task, seed)
    risks = (ARMS[arm].fit(each, np.inf).risk(each.test) for arm in ("pooled", "pooled-trees"))
    return tuple(roc_auc_score(each.test.outcome, risk) for risk in risks)


def scored(task: str, seeds: int, **options: Any) -> pd.Series:
    """Return the student's mean AUROC and accuracy, and the share that it keeps above chance."""
    found = []
    for each in (split(task, seed) for seed in range(seeds)):
        simulation = each.simulation(each.settings.with_options(**options))
        student, truth = run_simulation(simulation, Observer()).student, each.test.outcome.ravel()
        risk = student.probabilities(student.scores(each.test.records))[:, 1]
        found.append(
            {"auroc": roc_auc_score(truth, risk), "correct": np.mean((risk > 0.5) == truth)}
        )
    mean = pd.DataFrame(found).mean()
    best = np.mean([without_privacy(task, seed) for seed in range(seeds)], axis=0).max()
    mean["kept"] = (mean.auroc - 0.5) / (best - 0.5)
    print(task, options, mean.round(4).to_dict(), flush=True)
    return mean


def kept(teachers: dict[str, Any], tasks: tuple[str, ...], seeds: int) -> pd.DataFrame:
    def cell(task: str, options: dict[str, Any]) -> str:
        return "{kept:.3f} ({auroc:.3f})".format(**scored(task, seeds, epsilon=3.54, **options))

    return pd.DataFrame(
        {"Teachers": name, "Splits": seeds} | {task: cell(task, options) for task in tasks}
        for name, options in teachers.items()
    )


def built_in(seeds: int) -> pd.DataFrame:
    return kept(BUILT_IN, COHORTS, seeds)


def classifiers(seeds: int) -> pd.DataFrame:
    for name, factory in CLASSIFIERS.items():
        fedpate.register_model(name, factory)
    teachers = {name: {"teacher_model": name, "votes": "class"} for name in CLASSIFIERS}
    return kept(teachers, COHORTS[:2], seeds)


def trusted(seeds: int) -> pd.DataFrame:
    rows = []
    for name in ("lnmax", "gnmax", "confident"):
        found = scored("adult", seeds, epsilon=1.9, mechanism=name)
        rows.append([f"`{name}`", seeds, f"{found.auroc:.3f}", f"{found.correct:.1%}"])
    return pd.DataFrame(rows, columns=["Mechanism", "Splits", "AUROC", "Correct"])


def main() -> None:
    tables = {each.__name__: each for each in (built_in, trusted, classifiers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    parser.add_argument("--seeds", type=int, default=5)
    add_write_option(parser)
    given = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in given.tables:
        page = "mechanisms.md" if name == "trusted" else "ensemble.md"
        publish(tables[name](given.seeds), page, name, write=given.write)


if __name__ == "__main__":
    main()
