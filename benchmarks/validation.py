"""Private validation against the noise-free figures of the same patients, and of their population.

Each run has new patients and new noise. The hospitals' own code sums the patients, and each sum
carries the noise of ten hospitals' shares. Only the messages and the masks are left out.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd
from scipy import special

from aggregator.learning import Learning, Taught
from aggregator.methods.stage import Released, Stage
from aggregator.methods.validation import Validation
from aggregator.pool import Pool
from aggregator.rounds import run_rounds
from benchmarks import tasks
from benchmarks.manual import add_write_option, publish_rows
from protocols.observer import Observer
from protocols.privacy.noise import Entropy
from protocols.records.records import Records
from protocols.study.request import Request
from protocols.study.settings import Settings
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload
from simulations.preparing import prepare
from simulations.running import run_simulation
from student.evaluation import evaluate
from student.quality.quality import Quality
from student.student import Student
from student.tasks import task_of
from teacher_node.handlers import handle
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.work import Context, bounded_work

FIRST_SEED = 1_000  # apart from the seeds that the method's constants were chosen on
DIGITS = {"AUROC": 4, "C": 4, "Slope": 3, "Sensitivity": 3}
TIMED = {"duration": "years", "horizons": 5}
COMPETING = TIMED | {"positive": "1", "censored": "0"}


@dataclass(frozen=True)
class Case:
    """`patients` are validated, of whom the share `rate` has the event."""

    name: str
    patients: int
    rate: float
    epsilon: float
    options: dict[str, object] = field(default_factory=dict)

    def table(self, count: int, seed: int) -> pd.DataFrame:
        """A skewed and a normal column act on the outcome, and `risk` is a miscalibrated model."""
        rng = np.random.default_rng(seed)
        age, marker = rng.normal(65, 12, count).round(), rng.lognormal(0, 0.6, count).round(2)
        score = (age - 65) / 14 + 1.4 * np.log(marker) + np.log(self.rate) - 0.55
        table = pd.DataFrame({"age": age, "marker": marker, "sex": rng.choice(["F", "M"], count)})
        table["risk"] = special.expit(0.8 * score + rng.normal(0, 0.3, count))
        table["points"] = (2 * score + 10).round().clip(0, 12)
        if "duration" not in self.options:
            return table.assign(died=1 * (rng.random(count) < special.expit(score + 0.1)))
        ends = [rng.uniform(1, 10, count), 5.2 * rng.exponential(np.exp(-score))]
        if "censored" in self.options:
            ends.append(rng.exponential(20 * np.exp((65 - age) / 15)))
        table = table.assign(died=np.argmin(ends, axis=0), years=np.min(ends, axis=0))
        if "entry" in self.options:
            table["since"] = rng.uniform(-2, 2, count).clip(0)
            table = table[table["since"] < table["years"]].reset_index(drop=True)
        return table


@dataclass(frozen=True)
class Resampled(Case):
    """Its patients are drawn with replacement from a real `cohort`."""

    cohort: Callable[[], pd.DataFrame] = pd.DataFrame

    def table(self, count: int, seed: int) -> pd.DataFrame:
        return self.cohort().sample(count, replace=True, random_state=seed, ignore_index=True)


@cache
def stroke() -> pd.DataFrame:
    """`risk` is a rough model of age and consciousness, with many ties."""
    table = tasks.stroke()
    score = 0.05 * table["AGE"] + 1.5 * (table["RCONSC"] != "F") - 6
    return pd.DataFrame({"died": table["dead_14d"], "risk": special.expit(score)})


@cache
def nhanes() -> pd.DataFrame:
    return pd.read_csv(tasks.data("nhanes/people.csv.gz")).query("years > 0")


ALL = {"patients": 15_000, "rate": 1 / 15, "epsilon": 1}
HELD_OUT = {"patients": 2_000, "rate": 0.1, "epsilon": 3}
RISK, FIFTH = {"validate": "risk"}, {"validation": 0.2}
#: Each with its number of runs
CASES = [
    (Case("A column of risks", **ALL, options=RISK), 400),
    (Case("A column of points", **ALL, options={"validate": "points"}), 100),
    (Case("Risks, with `--group`", **ALL, options=RISK | {"groups": "sex"}), 100),
    (Case("A time to an event", **ALL, options=RISK | TIMED), 150),
    (Case("Competing events", 15_000, 1 / 11.3, 1, RISK | COMPETING), 60),
    (Case("Delayed entry", 15_000, 1 / 14, 1, RISK | TIMED | {"entry": "since"}), 40),
    (Resampled("Stroke trial, a formula", 11_000, 0, 1, RISK, stroke), 600),
    (Case("Held out", **HELD_OUT, options=FIFTH), 400),
    (Case("Held out, a time to an event", **HELD_OUT, options=FIFTH | TIMED), 150),
    (Case("Held out, competing events", 2_000, 0.14, 3, FIFTH | COMPETING), 40),
    (Resampled("Held out, NHANES I", 2_300, 0, 3, FIFTH | TIMED | {"horizons": 10}, nhanes), 40),
]


class Sums:
    """The releases of a study over one table of patients, all of whom are validated."""

    def __init__(self, study: Study, table: pd.DataFrame, seed: int) -> None:
        self._study, self._entropy = study, Entropy.for_simulation(seed)
        cohort = Cohort(Records.load(table), study, self._entropy)
        cohort.held_out = np.full(len(cohort), not study.method.validate)
        self._context = Context(study, study.hospitals[0], cohort, "cpu", self._entropy)

    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal[Step]:
        study, step = self._study, self._study.plan[place]
        request = Request(study.fingerprint, place, ask().content)
        hospitals, shares = len(study.hospitals), study.honest_hospitals
        exact = bounded_work(handle, step, request, self._context)().total
        noisy = step.noised(exact, shares / hospitals, self._entropy.stream("noise", place))
        return NoisyTotal(step, request, *step.estimate(noisy, hospitals, shares))


@dataclass
class Trained(Stage):
    """It stands in for the stages that taught a student."""

    student: Student

    def run(self, learning: Learning, released: Released) -> None:
        learning.taught = Taught(self.student.model, np.zeros((0, 0)), np.zeros(0, int))
        learning.calibration = self.student.description.calibration


def figures(quality: Quality) -> dict[str, tuple[float, float, float]]:
    found = {"AUROC": quality.auroc, "C": quality.estimates.get("c_index")}
    if risks := quality.risks:
        found |= {"Slope": risks.slope(), "Sensitivity": risks.decision(0.1).sensitivity}
    return {name: (each.value, each.low, each.high) for name, each in found.items() if each}


def measured(case: Case, runs: int, first_seed: int = FIRST_SEED) -> pd.DataFrame:
    """Return each figure's error against the same patients', and whether its interval covers.

    The population's figure is the mean of all the runs' noise-free ones.
    """
    named, share = case.options.get("validate"), case.options.get("validation", 1)
    settings = Settings().with_options(
        label="died", epsilon=case.epsilon, seed=first_seed, **case.options
    )
    records = case.table(round(case.patients / share), first_seed)
    pool = None
    if not named:
        records = records.drop(columns=["risk", "points"], errors="ignore")
        pool = case.table(1_000, 0)[records.columns.difference(["died", "years"])]
    simulation = prepare(settings, Observer(), records=records, pool=pool)
    study, task = simulation.study, task_of(simulation.study.outcome)
    student, stages = None, [Validation()]
    if not named:
        student = run_simulation(simulation, Observer()).student
        study = study.model_copy(update={"encoding": student.description.encoding})
        stages.insert(0, Trained(student))

    def exact(table: pd.DataFrame) -> dict[str, tuple[float, float, float]]:
        if student:
            return figures(evaluate(student, Records.load(table))[-1])
        risk = table[named].to_numpy() / (13 if named == "points" else 1)
        outputs = {"p_0": 1 - risk, "p_1": risk} if task.kind.has_classes else {"risk": risk}
        targets = task.kind.read(Records.load(table), study.label)[1]
        found = figures(task.evaluate(targets, outputs, np.arange(len(table)), None)[-1])
        return {"AUROC": found["AUROC"]} if named == "points" else found

    rows = []
    for seed in range(first_seed + 1, first_seed + 1 + runs):
        table = case.table(case.patients, seed)
        learning = run_rounds(
            study, Pool.open(study, None), Sums(study, table, seed), stages=stages
        )
        private, events = figures(learning.validation[0]), (table["died"] == 1).sum()
        rows += [(name, events, own[0], *private[name]) for name, own in exact(table).items()]
    found = pd.DataFrame(rows, columns=["figure", "events", "exact", "estimate", "low", "high"])
    population = found.groupby("figure")["exact"].transform("mean")
    return found.assign(
        error=found["estimate"] - found["exact"],
        same=found["exact"].between(found["low"], found["high"]),
        population=population.between(found["low"], found["high"]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Run the cases whose name holds this text.")
    add_write_option(parser)
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore", UserWarning)
    for case, runs in CASES:
        if args.only not in case.name:
            continue
        found = measured(case, runs)
        errors = np.sqrt(np.square(found["error"]).groupby(found["figure"]).mean())
        headline = found[found["figure"].isin(["AUROC", "C"])]
        row = {"Case": case.name, "ε": f"{case.epsilon:g}", "Runs": str(runs)}
        row |= {"Patients": f"{case.patients:,}", "Events": f"{found['events'].mean():,.0f}"}
        for name, digits in DIGITS.items():
            row[name] = f"{errors[name]:.{digits}f}" if name in errors else ""
        row["Covers"] = f"{headline['same'].mean():.0%}, {headline['population'].mean():.0%}"
        rows.append(row)
        print(*row.values(), sep="  ", flush=True)
    publish_rows(rows, "validation.md", "accuracy", write=args.write)


if __name__ == "__main__":
    main()
