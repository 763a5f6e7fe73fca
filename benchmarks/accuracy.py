"""The default student, through the whole protocol, beside models without privacy."""

import argparse
from collections.abc import Callable

import numpy as np
import pandas as pd

from benchmarks import tasks
from benchmarks.manual import add_write_option, publish
from protocols.observer import Observer
from protocols.study.settings import Settings
from simulations.audits.utility import utility
from simulations.comparison.arms import ARMS, POOLED
from simulations.comparison.trial import Trial
from simulations.federation import federate
from simulations.preparing import prepare

FIRST_SEED, SEEDS = 1_000, 3  # apart from every seed that the defaults were tuned on
EPSILONS = (3.54, 1)
TASKS = {
    "stroke": (tasks.stroke, {"label": "dead_14d", "site": "site"}),
    "icu": (tasks.icu, {"label": "died", "patient": "stay"}),
    "diabetes": (tasks.diabetes, {"label": "readmitted", "patient": "patient_nbr"}),
    "adult": (tasks.adult, {"label": "over_50k"}),
}
Narrow = Callable[[pd.DataFrame], pd.DataFrame]
POOR_POOLS: dict[str, Narrow] = {
    "a random 15%": lambda pool: pool,
    "50 records": lambda pool: pool[:50],
    "300 from one country": lambda pool: pool[pool.site == "ITAL"][:300],
    "300 women": lambda pool: pool[pool.SEX == "F"][:300],
    "300 over the age of 80": lambda pool: pool[pool.AGE > 80][:300],
    "300 who are alert": lambda pool: pool[pool.RCONSC == "F"][:300],
    "300 with one age": lambda pool: pool[:300].assign(AGE=70),
    "300 with no age": lambda pool: pool[:300].assign(AGE=np.nan),
    "300 with no consciousness column filled": lambda pool: pool[:300].assign(RCONSC=np.nan),
}


def trial(table: pd.DataFrame, options: dict[str, str], seed: int, narrow: Narrow) -> Trial:
    """About 15% of patients are the pool, 15% the test set, and the rest at ten hospitals."""
    ids = table[options["patient"]] if "patient" in options else table.index
    patient, everyone = pd.factorize(ids)
    part = np.digitize(np.random.default_rng(seed).random(len(everyone)), [0.15, 0.3])[patient]
    pool, test, records = (table[part == at] for at in range(3))
    settings = Settings().with_options(**options, seed=seed)
    pool = narrow(pool).drop(columns=options["label"])
    simulation = prepare(settings, Observer(), records=records, pool=pool, test=test)
    data = simulation.study.data
    return Trial.of(simulation, settings.with_options(classes=data.classes))


def student_scores(each: Trial, epsilon: float) -> dict[str, float]:
    simulation = each.simulation(each.settings.with_options(epsilon=epsilon))
    student = federate(simulation, Observer()).student
    risk = student.probabilities(student.scores(each.test.records))[:, 1:]
    return utility(each.test.outcome, risk)


def auroc_without_privacy(each: Trial, arm: str = POOLED) -> float:
    return each.test.headline(ARMS[arm].fit(each, np.inf).outputs(each.test))


def accuracy(names: list[str], seeds: range, epsilons: list[float]) -> pd.DataFrame:
    def scores(each: Trial) -> dict[str, float]:
        found = {epsilon: student_scores(each, epsilon) for epsilon in epsilons}
        return {
            "AUROC, pooled logistic regression": auroc_without_privacy(each),
            "AUROC, pooled boosted trees": auroc_without_privacy(each, "pooled-trees"),
        } | {
            f"{title}, fedpate at ε = {epsilon:g}": found[epsilon][key]
            for key, title in (("auroc", "AUROC"), ("calibration_error", "Calibration error"))
            for epsilon in epsilons
        }

    means = {}
    for name in names:
        load, options = TASKS[name]
        table = load()
        splits = [scores(trial(table, options, seed, lambda pool: pool)) for seed in seeds]
        means[name] = pd.DataFrame(splits).mean()
    return pd.DataFrame(means).map("{:.3f}".format).rename_axis("Measure").reset_index()


def poor_pools(seeds: range, epsilons: list[float]) -> pd.DataFrame:
    """Return the share that the stroke student keeps of the lead of `pooled`, with a good pool."""
    table, options, rows = tasks.stroke(), TASKS["stroke"][1], []
    good = (trial(table, options, seed, lambda pool: pool) for seed in seeds)
    best = np.array([auroc_without_privacy(each) for each in good])
    for name, narrow in POOR_POOLS.items():
        trials, row = [trial(table, options, seed, narrow) for seed in seeds], {"Pool": name}
        for epsilon in epsilons:
            found = np.array([student_scores(each, epsilon)["auroc"] for each in trials])
            kept = (found - 0.5) / (best - 0.5)
            row[f"ε = {epsilon:g}"] = f"{kept.mean():.3f} ({kept.min():.3f})"
        rows.append(row)
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--poor-pools", action="store_true")
    parser.add_argument("--epsilon", type=float, nargs="+", default=EPSILONS)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    add_write_option(parser)
    given = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + given.seeds)
    if given.poor_pools:
        name, table = "poor-pools", poor_pools(seeds, given.epsilon)
    else:
        name, table = "accuracy", accuracy(given.tasks, seeds, given.epsilon)
    publish(table, "benchmarks.md", name, write=given.write)


if __name__ == "__main__":
    main()
