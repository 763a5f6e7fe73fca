"""The default student beside models without privacy and central DP-SGD, on good and poor pools."""

import argparse
from collections.abc import Callable

import numpy as np
import pandas as pd

from benchmarks import tasks
from protocols.observer import Observer
from protocols.study.settings import Settings
from simulations.audits.utility import utility
from simulations.comparison.arms import ARMS
from simulations.comparison.trial import Trial
from simulations.federation import federate
from simulations.preparing import prepare

FIRST_SEED, SEEDS = 1_000, 5  # apart from every seed that the defaults were tuned on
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


def student_of(each: Trial, epsilon: float):
    return federate(
        each.simulation(each.settings.with_options(epsilon=epsilon)), Observer()
    ).student


def scored(each: Trial, student) -> dict[str, float]:
    risk = student.probabilities(student.scores(each.test.records))[:, 1:]
    return utility(each.test.outcome, risk)


def tables(names: list[str], seeds: range) -> None:
    for name in names:
        load, options = TASKS[name]
        table, rows = load(), []
        for each in (trial(table, options, seed, lambda pool: pool) for seed in seeds):

            def auroc(arm: str, epsilon: float, each: Trial = each) -> float:
                return utility(each.test.outcome, ARMS[arm].fit(each, epsilon).risk(each.test))[
                    "auroc"
                ]

            row = {
                "pooled, linear": auroc("pooled", np.inf),
                "pooled, boosted trees": auroc("pooled-trees", np.inf),
            }
            for epsilon in (3.54, 1.0):
                student = student_of(each, epsilon)
                found = scored(each, student)
                row |= {
                    f"fedpate at {epsilon}": found["auroc"],
                    f"  its calibration error at {epsilon}": found["calibration_error"],
                    f"central DP-SGD at {epsilon}": auroc("central-dp-sgd", epsilon),
                }
            rows.append(row)
        print(f"\n{name}\n{pd.DataFrame(rows).mean().round(4).to_string()}", flush=True)


def poor_pools(seeds: range, epsilons: list[float]) -> None:
    """The stroke task. Kept is against a pooled linear model, encoded from a good pool."""
    table, options = tasks.stroke(), TASKS["stroke"][1]
    good = [trial(table, options, seed, lambda pool: pool) for seed in seeds]
    best = [
        utility(t.test.outcome, ARMS["pooled"].fit(t, np.inf).risk(t.test))["auroc"] for t in good
    ]
    for name, narrow in POOR_POOLS.items():
        trials = [trial(table, options, seed, narrow) for seed in seeds]
        for epsilon in epsilons:
            found = pd.DataFrame([scored(each, student_of(each, epsilon)) for each in trials])
            kept = (found["auroc"] - 0.5) / (np.array(best) - 0.5)
            print(
                f"{name:40} ε {epsilon:<6g} kept {kept.mean():.3f}, at worst {kept.min():.3f}; "
                f"calibration error {found['calibration_error'].mean():.3f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--poor-pools", action="store_true")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[3.54], help="for poor pools")
    parser.add_argument("--seeds", type=int, default=SEEDS)
    given = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + given.seeds)
    poor_pools(seeds, given.epsilon) if given.poor_pools else tables(given.tasks, seeds)


if __name__ == "__main__":
    main()
