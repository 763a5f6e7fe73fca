"""How often the intervals of effects.csv cover effects that are known, and how wide they are.

python -m benchmarks.effects --runs 200 --out intervals.csv
"""

import argparse
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aggregator.pool import Pool
from aggregator.results.effects import effects_table
from aggregator.rounds import run_rounds
from benchmarks.manual import add_write_option, publish
from protocols.observer import Observer
from protocols.privacy.noise import Entropy
from protocols.records.records import Records
from protocols.study.request import Request
from protocols.study.settings import Settings
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from simulations.preparing import draft_for_sizes
from teacher_node.handlers import handle
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.work import Context, bounded_work

WARDS = {"medical": 0, "surgical": -0.4, "cardiac": 0.6, "burns": 0.3}
# What each column adds to the score. A gap adds nothing.
TRUTH = {
    "age": lambda x: (x - 60) / 15,
    "pressure": lambda x: (130 - x) / 50,
    "lactate": lambda x: 0.3 * (x - 1.9),
    "creatinine": lambda x: 0.6 * np.log(x),
    "income": lambda x: 0.8 * (0.5 - x),
    "height": lambda x: 0 * x,
    "sex": lambda x: 0.4 * (x == "M"),
    "ward": lambda x: x.map(WARDS),
}
POOLS = {"good": 1_000, "tiny": 50, "shifted": 1_000}
LEVELS = (-0.6, -0.2, 0.2, 0.6)  # what each hospital adds to the score
YES_OR_NO = {"classes": (0, 1)}
STAY_SPREAD = 0.7  # of the log of a stay, about what the columns give


class Outcome(NamedTuple):
    """`draw` makes the label's columns from the scores. Their effects are `ratio`s, or else
    differences in what `mean` makes of the scores."""

    draw: Callable[[np.ndarray, np.random.Generator], dict[str, np.ndarray]]
    options: dict[str, Any]
    mean: Callable[[pd.Series], pd.Series] | None = None


def _event(intercept: float) -> Outcome:
    return Outcome(
        lambda s, rng: {"outcome": 1 * (rng.logistic(size=len(s)) < s + intercept)}, YES_OR_NO
    )


def _time(typical: float) -> Outcome:
    def draw(score: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        event = typical * rng.exponential(np.exp(-score)) ** 0.8
        lost = rng.uniform(0, 12, len(score))
        return {"outcome": 1 * (event < lost), "years": np.minimum(event, lost)}

    return Outcome(draw, YES_OR_NO | {"duration": "years", "horizons": 5})


OUTCOMES = {
    "binary": _event(-2),
    "survival": _time(14),
    "number": Outcome(
        lambda s, rng: {"outcome": 2 * s + rng.gamma(3, 1.5, len(s))},
        {"bounds": (-10, 30)},
        lambda s: 2 * s,
    ),
    "rare": _event(-4.5),
    "censored": _time(120),
    "skewed": Outcome(
        lambda s, rng: {"outcome": rng.lognormal(1.5 + s / 2, STAY_SPREAD)},
        {"bounds": (0, 365)},
        lambda s: np.exp(1.5 + s / 2 + STAY_SPREAD**2 / 2),
    ),
    "fanning": Outcome(  # Its errors are skewed and grow as those do, but its mean is additive.
        lambda s, rng: {
            "outcome": 20
            + 3 * s
            + np.exp(1.5 + s / 2)
            * (rng.lognormal(0, STAY_SPREAD, len(s)) - np.exp(STAY_SPREAD**2 / 2))
        },
        {"bounds": (0, 365)},
        lambda s: 3 * s,
    ),
}


def columns(
    count: int, rng: np.random.Generator, *, shifted: bool = False, awkward: bool = False
) -> pd.DataFrame:
    """Correlated columns. A `shifted` hospital is younger and surgical, with other correlations.

    `awkward` ones are more strongly correlated, have gaps, and have a rare ward for the young.
    """
    z, link = rng.normal(size=(5, count)), (0.85 if awkward else 0.5) - 0.5 * shifted
    z[0], rest = 0.7 * z[0] - 0.8 if shifted else z[0], np.sqrt(1 - link**2)
    wards = (0.2, 0.7, 0.1, 0) if shifted else (0.5, 0.3, 0.2, 0)
    table = pd.DataFrame(
        {
            "age": (60 + 12 * z[0]).round(),
            "pressure": (130 + 20 * (link * z[0] + rest * z[1])).round(),
            "lactate": np.exp(0.5 + 0.5 * z[2] + 0.3 * shifted).round(2),
            "creatinine": np.exp(0.5 * (link * z[2] + rest * z[3])).round(2),
            "income": rng.random(count).round(3),
            "height": (170 + 9 * z[4]).round(1),
            "sex": np.where(z[4] + rng.normal(size=count) > 0, "M", "F"),
            "ward": rng.choice(list(WARDS), count, p=wards),
        }
    )
    if awkward:
        table.loc[rng.random(count) < 0.1 * (z[0] < 0), "ward"] = "burns"
        table.loc[rng.random(count) < 0.2 + 0.3 * (z[0] < 0), "lactate"] = np.nan
        table.loc[rng.random(count) < 0.15, "income"] = np.nan
    return table


def parts(table: pd.DataFrame) -> pd.DataFrame:
    """Return what each cell adds to its row's score."""
    return pd.DataFrame({name: effect(table[name]) for name, effect in TRUTH.items()}).fillna(0)


class Federation:
    """The hospitals' noisy sums, by their own code but with no messages."""

    def __init__(self, study: Study, tables: list[pd.DataFrame], entropy: Entropy) -> None:
        self._study, self._entropy = study, entropy
        self._hospitals = [
            Context(study, own, Cohort(Records(table, own.name), study, entropy), "cpu", entropy)
            for own, table in zip(study.hospitals, tables, strict=True)
        ]

    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal:
        study, payload, count = self._study, ask(), len(self._hospitals)
        step, request = study.plan[place], Request(study.fingerprint, place, payload.content)
        exact = [bounded_work(handle, step, request, each)().total for each in self._hospitals]
        stream, shares = self._entropy.stream("noise", place), study.shares_among(count)
        if step.stands_alone:
            own = [step.estimate(step.noised(each, 1, stream), 1, 1) for each in exact]
            values, variance = np.array([each for each, _ in own]), own[0][1]
        else:
            noisy = step.noised(sum(exact), shares / count, stream)
            values, variance = step.estimate(noisy, count, shares)
        return NoisyTotal(step, request, values, variance, None, step.share_asked)


def study_effects(
    outcome: str, pool: str, epsilon: float, seed: int, patients: int, *, awkward: bool = False
) -> pd.DataFrame:
    """Return effects.csv for a default study of new patients and a new pool.

    The hospitals with more men and older patients also have worse outcomes, whoever the patient is.
    """
    rng, (draw, options, _) = np.random.default_rng(seed), OUTCOMES[outcome]
    table = columns(patients, rng, awkward=awkward)
    referral = 1.5 * (table.sex == "M") + (table.age - 60) / 24 + rng.normal(size=patients)
    hospital = pd.qcut(referral, len(LEVELS), labels=False).to_numpy()
    scores = parts(table).sum(axis=1).to_numpy() + np.array(LEVELS)[hospital]
    table = table.assign(**draw(scores, rng))
    tables = [own.reset_index(drop=True) for _, own in table.groupby(hospital)]
    unlabeled = Records(
        columns(POOLS[pool], rng, shifted=pool == "shifted", awkward=awkward), "pool"
    )
    settings = Settings().with_options(label="outcome", epsilon=epsilon, seed=seed, **options)
    entropy, sizes = Entropy.for_simulation(seed), dict(zip("ABCD", map(len, tables), strict=True))
    study = draft_for_sizes(settings, sizes, unlabeled, entropy, Observer())
    learning = run_rounds(study, Pool.open(study, unlabeled), Federation(study, tables, entropy))
    return effects_table(learning).assign(alarm=bool(learning.left_out))


def judged(effects: pd.DataFrame, outcome: str, *, awkward: bool = False) -> pd.DataFrame:
    """Return log ratios or differences, each with its `truth` and whether that is `covered`.

    A true difference is the mean change that the move would make to the hospitals' patients.
    """
    found, mean, truths = effects.copy(), OUTCOMES[outcome].mean, []
    if mean:
        everyone = _everyone(awkward=awkward)
    else:
        found[["estimate", "lower", "upper"]] = np.log(found[["estimate", "lower", "upper"]])
    for name, *ends in found[["column", "from", "to"]].to_numpy():
        ends = ["burns" if end.startswith("unlisted") else end for end in ends]  # the one rare ward
        start, end = TRUTH[name](pd.Series(ends, dtype=str if name in ("sex", "ward") else float))
        if mean:
            start, end = (mean(everyone[name] + each).mean() for each in (start, end))
        truths.append(end - start)
    found["truth"] = truths
    covered = (found.lower <= found.truth) & (found.truth <= found.upper)
    return found.assign(covered=covered.astype(float).where(found.estimate.notna()))


@cache
def _everyone(*, awkward: bool) -> pd.DataFrame:
    """Return very many patients' scores, less the part of each column in turn."""
    own = parts(columns(50_000, np.random.default_rng(0), awkward=awkward))
    return own.rsub(own.sum(axis=1), axis=0)


def summary(found: pd.DataFrame) -> pd.Series:
    """Return the coverage of all moves and of the least covered, and the slope on the truths."""
    known, moves = found.dropna(subset="estimate"), ["column", "to"]
    ends = known.assign(
        to=known.to.replace("unlisted.*", "burns", regex=True).where(known.column == "ward", "")
    )
    return pd.Series(
        {
            "Runs": found.seed.nunique(),
            "Covered": f"{known.covered.mean():.1%}",
            "Least covered effect": f"{ends.groupby(moves).covered.mean().min():.1%}",
            "Not estimated": f"{1 - len(known) / len(found):.1%}",
            "Slope": f"{known.estimate @ known.truth / (known.truth @ known.truth):.2f}",
            "Runs with a false alarm": found.groupby("seed").alarm.any().sum(),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="for each line of the result")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--patients", type=int, default=5_000)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 3])
    parser.add_argument("--outcome", nargs="+", choices=OUTCOMES, default=list(OUTCOMES)[:3])
    parser.add_argument("--pool", nargs="+", choices=("good", "poor"), default=("good", "poor"))
    parser.add_argument("--awkward", action="store_true", help="strong correlations, and gaps")
    parser.add_argument(
        "--out", type=Path, help="a CSV file of every interval, from which the same command resumes"
    )
    add_write_option(parser)
    args = parser.parse_args()
    earlier = args.out and args.out.exists()
    everything = [pd.read_csv(args.out, dtype={"from": str, "to": str})] if earlier else []
    done = set(everything[0].seed) if earlier else set()
    lines = product(range(args.runs), args.outcome, args.pool, args.epsilon)
    for seed, (run, outcome, pool, epsilon) in enumerate(lines, args.first_seed):
        if seed in done:
            continue
        kind = pool if pool == "good" else ("tiny", "shifted")[run % 2]
        effects = study_effects(outcome, kind, epsilon, seed, args.patients, awkward=args.awkward)
        found = judged(effects, outcome, awkward=args.awkward)
        found = found.assign(outcome=outcome, pool=pool, kind=kind, epsilon=epsilon, seed=seed)
        if args.out:
            found.to_csv(args.out, index=False, header=not everything, mode="a")
        everything.append(found)
    groups = pd.concat(everything).groupby(["outcome", "pool", "epsilon"], sort=False)
    table = groups.apply(summary).rename_axis(["Outcome", "Pool", "ε"]).reset_index()
    table["ε"] = table["ε"].map("{:g}".format)
    name = "effects" if "binary" in args.outcome else "hard effects"
    publish(table, "benchmarks.md", name, write=args.write)


if __name__ == "__main__":
    main()
