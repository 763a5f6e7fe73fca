"""How often the intervals of `--exposure` cover a known effect, and how wide they are.

python -m benchmarks.exposure --runs 200
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from scipy import special

from aggregator.learning import Learning
from aggregator.pool import Pool
from aggregator.results.exposure import ExposureResults
from aggregator.rounds import run_rounds
from benchmarks.effects import LEVELS, OUTCOMES, Federation, columns, parts
from benchmarks.manual import add_write_option, publish
from protocols.observer import Observer
from protocols.privacy.noise import Entropy
from protocols.records.records import Records
from protocols.study.settings import Settings
from simulations.preparing import draft_for_sizes

EFFECT = -0.5  # on the score
TRUTH = {"binary": EFFECT, "survival": EFFECT, "number": 2 * EFFECT}
TREATING = (-1.2, -0.4, 0.4, 1.2)  # what each hospital adds to the log odds of treatment


def treated(table: pd.DataFrame, level: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
    """Sicker patients are treated more often, so the crude effect is one of harm."""
    logits = 0.7 * parts(table).sum(axis=1).to_numpy() + level - 0.6
    return 1 * (rng.random(len(table)) < special.expit(logits))


def patients(
    outcome: str, count: int, rng: np.random.Generator, effects: float | tuple = EFFECT
) -> pd.DataFrame:
    """Return a table with a `hospital`. Those that treat more also have older patients, who do worse."""
    table = columns(count, rng, awkward=True)
    referral = (table.age - 60) / 24 + rng.normal(size=count)
    hospital = pd.qcut(referral, len(LEVELS), labels=False).to_numpy()
    exposed = treated(table, np.array(TREATING)[hospital], rng)
    scores = parts(table).sum(axis=1).to_numpy() + np.array(LEVELS)[hospital]
    scores += exposed * np.broadcast_to(effects, len(LEVELS))[hospital]
    drawn = OUTCOMES[outcome].draw(scores, rng)
    return table.assign(treated=exposed, hospital=hospital, **drawn)


def learnt(table: pd.DataFrame, outcome: str, *, poor: bool, seed: int, **options) -> Learning:
    """Run a study. A `poor` pool is small, young and surgical, and misses the strong correlations."""
    rng = np.random.default_rng([seed, 1])
    pool = columns(150 if poor else 1_000, rng, shifted=poor, awkward=True)
    unlabeled = Records(pool.assign(treated=treated(pool, 0, rng)), "pool")
    tables = [own.reset_index(drop=True) for _, own in table.groupby("hospital")]
    options = {"exposure": "treated"} | OUTCOMES[outcome].options | options
    settings = Settings().with_options(label="outcome", seed=seed, **options)
    entropy, sizes = Entropy.for_simulation(seed), dict(zip("ABCD", map(len, tables), strict=False))
    study = draft_for_sizes(settings, sizes, unlabeled, entropy, Observer())
    return run_rounds(study, Pool.open(study, unlabeled), Federation(study, tables, entropy))


def summary(found: pd.DataFrame) -> pd.Series:
    """Return the coverage and the errors. A run that gives no estimate counts as a miss."""
    return pd.Series(
        {
            "Runs": len(found),
            "Covered": f"{((found.low <= 0) & (found.high >= 0)).mean():.1%}",
            "Bias": f"{found.error.mean():+.3f}",
            "Root mean square error": f"{(found.error**2).mean() ** 0.5:.3f}",
            "Stated standard error": f"{(found.high - found.low).mean() / 3.92:.3f}",
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="for each line of the result")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--patients", type=int, default=5_000)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 3])
    parser.add_argument("--outcome", nargs="+", choices=TRUTH, default=list(TRUTH))
    add_write_option(parser)
    args, rows = parser.parse_args(), []
    lines = product(args.outcome, args.epsilon, range(args.runs))
    for seed, (outcome, epsilon, run) in enumerate(lines, args.first_seed):
        table = patients(outcome, args.patients, np.random.default_rng(seed))
        learning = learnt(table, outcome, poor=run % 2 == 1, seed=seed, epsilon=epsilon)
        ends = ExposureResults.of(learning).effects.loc[0, "estimate":"upper"].to_numpy(float)
        value, low, high = (ends if outcome == "number" else np.log(ends)) - TRUTH[outcome]
        rows.append((outcome, epsilon, value, low, high))
    found = pd.DataFrame(rows, columns=["Outcome", "ε", "error", "low", "high"])
    table = found.groupby(["Outcome", "ε"], sort=False).apply(summary).reset_index()
    publish(table, "benchmarks.md", "exposure", write=args.write)


if __name__ == "__main__":
    main()
