"""What each mechanism of the default method earns: `python -m benchmarks.ablation`.

A study is run as it is, and then without each mechanism in turn, on the same split and under the
same noise. There are no messages, and the noise is Gaussian, with the variance of the real noise.
"""

import argparse
import csv
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from aggregator.budget import Facts
from aggregator.methods.method import plan_of
from aggregator.rounds import run_rounds
from benchmarks import interactions, made_up, tasks
from benchmarks.accuracy import POOR_POOLS, TASKS, Narrow
from learners.linear.expansion import Expansion
from protocols.observer import Observer
from protocols.records.records import Records
from protocols.study.cohort_counts import CohortCounts
from protocols.study.methods.graded import GradedRequest, GradedVotes
from protocols.study.request import Request
from protocols.study.settings import Settings
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from simulations.comparison.direct import DirectSums
from simulations.comparison.trial import Trial
from simulations.preparing import prepare
from student.tuning import Tuning

FIRST_SEED = 5_000
NEVER = math.inf
# Triangular queries are unique up to their signs, so each can get the same noise in every variant.
PAIRED = Tuning(least_triangular=0)
ALL, KIND, COLUMN = PAIRED.prior_counts

PLAN = {
    "Histograms": {"survey_shares": (0, 0)},
    "Repair of the means": {"means_share": 0},
    "Copies": {"most_copies": 1},
}
FIT = {
    "Inflation": {"least_inflation": 1e-3, "size_inflation": 0, "shift_inflation": 0},
    "Forgetting": {"forgetting": (0, 0)},
    "Secant update": {"secant_deviations": NEVER},
    "Damping": {"damping": (0, 0)},
    "Aiming": {"even_share": 1},
    "Choice of clip": {"unclipped_shares": (0.5, 0.5, 0.5)},
    "Widening of the clip": {"harmless_noise": 0},
    "Removal of the clip's bias": {"bias_removed": 0},
    "Prior's scale for all": {"prior_counts": (NEVER, KIND, COLUMN)},
    "Prior's scale for a kind": {"prior_counts": (ALL, NEVER, COLUMN)},
    "Prior's scale for a column": {"prior_counts": (ALL, KIND, NEVER)},
}
EXPANSION = {
    "Splines": {"knots": (0, 0)},
    "Pairs": {"pairs_share": 0},
    "Prior's rises": {"rise_variance": 1e-9},
    "Dominant values": {"dominant_share": 1},
    "Knot clearance": {"clearance": (0, 0)},
}
DESCENT = {
    "Momentum": {"momentum": 0},
    "Step's limit by noise": {"logit_noise": NEVER},
    "Self-training": {"most_pool_weight": 0},
    "Distrust of a shifted pool": {"tolerated_shift": NEVER},
}
WITHOUT: dict[str, dict[str, Any]] = PLAN | FIT | EXPANSION | DESCENT


@dataclass(frozen=True)
class Table:
    """15% of the patients are the pool and 15% the test set, with any that `narrow` leaves out."""

    load: Callable[[], pd.DataFrame]
    options: dict[str, Any]
    narrow: Narrow = lambda pool: pool[:3_000]
    patients: int = 14_000

    def split(self, seed: int) -> dict[str, Any]:
        table = self.load().sample(frac=1, random_state=seed)
        patient = pd.factorize(table.get(self.options.get("patient"), table.index))[0]
        place = patient / patient.max()
        pool = self.narrow(table[place < 0.15])
        hidden = [self.options[name] for name in ("label", "duration") if name in self.options]
        return {
            "records": table[patient > max(0.3 * patient.max(), patient.max() - self.patients)],
            "pool": pool.drop(columns=hidden),
            "test": table[place < 0.3].drop(pool.index)[:10_000],
        }


@dataclass(frozen=True)
class Digits:
    """8,000 MNIST images at the hospitals, and a pool of 1,000 that holds only some `digits`."""

    digits: int
    options = {"label": "labels"}  # noqa: RUF012

    def split(self, seed: int) -> dict[str, Any]:
        images = Records.load(tasks.data("images/mnist.npz"), part="train")
        order = np.random.default_rng(seed).permutation(len(images))
        records, test, rest = np.split(order, [8_000, 11_000])
        pool = rest[images.column("labels").to_numpy(int)[rest] < self.digits][:1_000]
        return {
            "records": images.take(records),
            "pool": images.take(pool).without("labels"),
            "test": images.take(test),
        }


stroke, icu, adult, diabetes = (
    Table(cache(TASKS[name][0]), TASKS[name][1]) for name in ("stroke", "icu", "adult", "diabetes")
)
nhanes = cache(lambda: pd.read_csv(tasks.data("nhanes/people.csv.gz")))
survival = Table(nhanes, {"label": "died", "duration": "years", "horizons": 10})
narrower_icu = replace(icu, load=lambda: icu.load().filter(regex="(?<!_min)(?<!_max)$"))
CASES: dict[str, Table | Digits] = {
    "stroke": stroke,
    "icu": narrower_icu,
    "icu, 1,500 patients": replace(narrower_icu, patients=1_500),
    "diabetes": diabetes,
    "adult": adult,
    "survival": survival,
    "pressure": Table(
        lambda: nhanes().drop(columns=["died", "years", "pulse_pressure"]),
        {"label": "systolic_bp", "bounds": (70, 280)},
    ),
    "an interaction": Table(
        lambda: interactions.patients("pair", 10_000, np.random.default_rng(0))[0], {"label": "y"}
    ),
    "stroke, pool of 50": replace(stroke, narrow=POOR_POOLS["50 records"]),
    "stroke, alert pool": replace(stroke, narrow=POOR_POOLS["300 who are alert"]),
    "stroke, no age": replace(stroke, narrow=POOR_POOLS["300 with no age"]),
    "stroke, no consciousness": replace(
        stroke, narrow=POOR_POOLS["300 with no consciousness column filled"]
    ),
    "icu, pool of 100": replace(narrower_icu, narrow=lambda pool: pool[:100]),
    "adult, pool of women": replace(adult, narrow=lambda pool: pool[pool.sex == "Female"][:300]),
    "survival, young pool": replace(survival, narrow=lambda pool: pool[pool.age < 50][:300]),
}
ON_REQUEST: dict[str, Table | Digits] = {
    "gaps": Table(
        cache(lambda: next(made_up.chunks(100_000, 25)).to_pandas()),
        {"label": "died", "site": "site", "patient": "patient"},
        patients=70_000,
    ),
    "digits": Digits(10),
    "digits, pool of three": Digits(3),
}


class PairedSums(DirectSums):
    """Releases whose noise depends only on the seed, the kind of step and its number."""

    def __init__(self, trial: Trial, study: Study) -> None:
        super().__init__(trial, study)
        self._trial, self._design = trial, np.zeros((0, 0))

    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal | None:
        study = self._study
        if isinstance(step := study.plan[place], CohortCounts):
            return None
        request = Request(study.id, place, ask().content)
        number = sum(each.kind == step.kind for each in study.plan[:place])
        noise = self._trial.entropy.stream(step.kind, number).standard_normal(step.shape)
        if step.stands_alone:
            exact, variance = self.exact_sums(step, request) / step.unit, step.variance(1, 1)
            noise = self._trial.entropy.stream(step.kind, number).standard_normal(exact.shape)
            return NoisyTotal(step, request, exact + noise * variance**0.5, variance)
        if isinstance(step, GradedVotes) and not {"offsets", "means"} & request.content.keys():
            exact, signs = self._votes(step, request)
        else:
            exact, signs = self.exact_sums(step, request).sum(axis=0) / step.unit, 1
        variance = step.variance(len(study.hospitals), study.honest_hospitals)
        return NoisyTotal(step, request, exact + signs * noise * variance**0.5, variance, None, 1)

    def _votes(self, step: GradedVotes, request: Request) -> tuple[np.ndarray, np.ndarray]:
        """Return a round's clipped sum, in float32 for speed, and the sign of each query."""
        train, kind = self._trial.train, self._trial.task.kind
        size = self._trial.architecture.features
        asked = GradedRequest.read(request, step, features=size, cells=kind.cells, hospitals=0)
        if self._design.shape[1] != asked.student.shape[1]:
            encoding = self._study.encoding.with_knots(request.section("knots"))
            features = self._cohorts.everyone.features(replace(train.encoder, encoding=encoding))
            self._design = Expansion.from_arrays(asked.expansion).design(features).astype("f4")
        logits = (self._design @ asked.student.T).astype(float)
        residuals = kind.residuals(logits, train.targets, asked.baseline.astype(float)).astype("f4")
        rows, queries = self._design, asked.queries.full
        if train.patients.max() + 1 < len(rows):  # The cases with several rows have one head.
            rows = sparse.csr_array((residuals[:, 0], (train.patients, range(len(rows))))) @ rows
            residuals = np.ones((len(rows), 1), "f4")
        matrix = asked.queries.matrix
        products = rows * matrix[1] + matrix[0] if step.diagonal else rows @ queries
        squares = np.einsum("ij,ij->i", products, products) * np.square(residuals).sum(axis=1)
        total = (residuals.T / np.sqrt(squares.clip(1))) @ products
        signs = np.where(np.diag(queries[queries.any(axis=1)]) < 0, -1, 1)
        total = np.pad(total, ((0, 0), (0, step.queries - total.shape[1])))
        return total, np.pad(signs, (0, step.queries - len(signs)), constant_values=1)


def scored(trial: Trial, study: Study, tuning: Tuning) -> tuple[float, float]:
    """Return the student's headline measure on the test set, and its log loss."""
    learning = run_rounds(study, trial.pool(study), PairedSums(trial, study), tuning=tuning)
    test, encoder = trial.test, learning.pool.encoder
    if encoder.encoding != test.encoder.encoding:
        test = replace(test, encoder=encoder, _inputs={})
    outputs = test.task.predictions(learning.model.scores_of(test.inputs), learning.calibration)
    first, targets = outputs.iloc[:, 0].to_numpy(), test.targets
    if study.data.bounds:
        return test.headline(outputs), math.log(np.mean((targets[:, 0] - first) ** 2)) / 2
    if study.data.duration:  # of the risk at the horizon, for those whose fate by then is known
        event, alive = targets[:, 0] > 0, targets[:, 1] >= study.data.horizons[0]
        chances = np.where(alive, 1 - first, first)[event | alive]
    else:
        outputs = outputs.filter(regex="^p_")
        chances = outputs.to_numpy()[np.arange(len(first)), test.outcome.ravel().astype(int)]
    return test.headline(outputs), -np.log(chances.clip(1e-6)).mean()


def changes(trial: Trial, epsilon: float, names: list[str]) -> Iterator[tuple[str, float, float]]:
    """Yield each mechanism that the study uses, with the change in both scores without it."""
    study = trial.draft(trial.settings.with_options(epsilon=epsilon))
    used = DESCENT if study.encoding.images else PLAN | FIT
    if any(step.added for step in study.steps(GradedVotes).values()):
        used = used | EXPANSION
    facts = Facts(
        settings=study,
        task=trial.task,
        encoding=study.encoding,
        sizes=[each.patients for each in study.hospitals],
        pool_rows=len(trial.data.pool),
    )
    whole = np.array(scored(trial, study, PAIRED))
    for name in filter(used.__contains__, names):
        tuning = replace(PAIRED, **WITHOUT[name])
        plan = tuple(plan_of(replace(facts, tuning=tuning))) if name in PLAN else study.plan
        yield name, *(scored(trial, study.model_copy(update={"plan": plan}), tuning) - whole)


def trial_of(case: Table | Digits, seed: int) -> Trial:
    settings = Settings().with_options(**case.options, seed=seed)
    simulation = prepare(settings, Observer(), **case.split(seed))
    trial = Trial.of(simulation, settings.with_options(classes=simulation.study.data.classes))
    return replace(trial, encoding=simulation.study.encoding)


def summary(results: pd.DataFrame) -> str:
    """Return a Markdown table of mean changes and their standard errors, in thousandths."""

    def mean(values: pd.Series) -> str:
        return f"{1000 * values.mean():+.1f} ± {1000 * values.sem():.1f}" if len(values) > 1 else ""

    epsilons = sorted(set(results.epsilon))
    lines = [["Without", "Runs", "Headline", *(f"Loss, ε = {e:g}" for e in epsilons), "Most loss"]]
    lines.append(["---"] * len(lines[0]))
    for name in filter(set(results.without).__contains__, WITHOUT):
        own = results[results.without == name]
        by_case = own.groupby(["case", "epsilon"]).loss.mean()
        most = "{:+.0f}: {}, ε = {:g}".format(1000 * by_case.max(), *by_case.idxmax())
        losses = [mean(own.loss[own.epsilon == epsilon]) for epsilon in epsilons]
        lines.append([name, str(len(own)), mean(own.headline), *losses, most])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = CASES | ON_REQUEST
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=cases, metavar="CASE")
    parser.add_argument("--without", nargs="+", default=list(WITHOUT), choices=WITHOUT, metavar="M")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[0.1, 1, 100])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--results", type=Path, required=True, help="A CSV file, to add runs to.")
    given, columns = parser.parse_args(), ["case", "seed", "epsilon", "without", "headline", "loss"]
    warnings.simplefilter("ignore")
    with given.results.open("a+", buffering=1, newline="") as file:
        file.seek(0)
        done = {tuple(row[:4]) for row in csv.reader(file)}
        for seed, case in ((seed, case) for seed in given.seeds for case in given.cases):
            trial = trial_of(cases[case], FIRST_SEED + 100 * seed + list(cases).index(case))
            for epsilon in map(float, given.epsilon):
                key = case, str(seed), str(epsilon)
                if names := [name for name in given.without if (*key, name) not in done]:
                    csv.writer(file).writerows(key + row for row in changes(trial, epsilon, names))
    print(summary(pd.read_csv(given.results, names=columns)))


if __name__ == "__main__":
    main()
