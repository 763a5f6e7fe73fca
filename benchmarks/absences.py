"""Real deployments in which the largest hospital is away, against the population that they state.

It has two thirds of the patients, who are older and at more risk. Each study is one run.
"""

import argparse
import json
import signal
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.loopback import COORDINATOR, Loopback
from protocols.transport.exchange import FRESH_SECONDS
from student.student import Student

EPSILON, PATIENCE, HORIZON = 3, 15, 30
REPLY_SECONDS = 5
LARGEST, SIZES = "Ash", {"Ash": 8_000, "Birch": 1_400, "Cedar": 1_300, "Damson": 1_300}
OUTCOMES = {
    "risk": {"label": "died"},
    "survival": {"label": "died", "duration": "days", "horizons": HORIZON},
    "number": {"label": "stay", "bounds": (0, 20)},
}
#: What the coordinator has logged when the largest hospital's process starts, and when it is killed.
CASES = {
    "never comes": (None, None),
    "leaves half-way": ("", "Votes 5 of"),
    "joins half-way": ("Votes 5 of", None),
    "leaves before the calibration": ("", "Cohort"),
}


def differing(outcome: str, seed: int) -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    """Return each hospital's patients, and a pool like those of the small ones."""
    rng = np.random.default_rng(seed)

    def patients(count: int, *, largest: bool) -> pd.DataFrame:
        age, lactate = rng.normal(58 + 14 * largest, 10, count), rng.lognormal(0.5, 0.5, count)
        male = rng.random(count) < 0.45 + 0.2 * largest
        table = pd.DataFrame(
            {"age": age.round(), "lactate": lactate.round(2), "sex": np.where(male, "M", "F")}
        )
        score = (age - 65) / 20 + np.log(lactate) + 0.3 * male + 0.7 * largest - 2
        if outcome == "number":
            return table.assign(stay=(10 + score + rng.normal(size=count)).round(2))
        if outcome == "risk":
            return table.assign(died=1 * (rng.logistic(size=count) < score))
        days = np.ceil(rng.exponential(HORIZON * np.exp(-score)))
        return table.assign(died=1 * (days <= 4 * HORIZON), days=days.clip(max=4 * HORIZON))

    tables = {name: patients(count, largest=name == LARGEST) for name, count in SIZES.items()}
    return tables, patients(500, largest=False)[["age", "lactate", "sex"]]


def mean_error(student: Student, table: pd.DataFrame) -> float:
    """Return the mean prediction less the mean outcome. For a number, it is a share of that."""
    predicted = student.predictions(table).filter(regex="^(risk_|p_1|prediction$)").iloc[:, 0]
    if "stay" in table:
        return predicted.mean() / table.stay.mean() - 1
    return predicted.mean() - (table.died * (table.get("days", 0) <= HORIZON)).mean()


def missed(cohort: pd.DataFrame, tables: Mapping[str, pd.DataFrame]) -> list[str]:
    """Return the rows of Table 1 whose intervals miss the value at the hospitals that they state."""
    quartiles, found = {"lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75}, []
    for row in cohort.fillna("").itertuples():
        absent = getattr(row, "without", "").split("; ")
        table = pd.concat(each for name, each in tables.items() if name not in absent)
        if row.statistic == "rows":
            truth = len(table)
        elif row.statistic in quartiles:
            truth = table[row.column].quantile(quartiles[row.statistic])
        elif row.statistic == "missing":
            truth = table[row.column].isna().mean()
        elif row.column == "died" and "days" in table:
            truth = (table.died * (table.days <= float(row.value.split()[-1]))).mean()
            truth = 1 - truth if row.statistic == "survival" else truth
        else:
            truth = (table[row.column].astype(str) == row.value).mean()
        if not row.lower <= truth <= row.upper:
            found.append(f"{row.column} {row.statistic}: {truth:g}, {row.lower} to {row.upper}")
    return found


def deployed(case: str) -> str:
    """Return a line of results."""
    (tables, pool), (starts, stops) = differing("risk", 0), CASES[case]
    policy = "--epsilon", str(EPSILON), "--one-row-a-patient"
    with (
        tempfile.TemporaryDirectory() as folder,
        Loopback(Path(folder), tables, pool, *policy) as parties,
    ):

        def after(text: str) -> None:
            parties.wait_until(lambda: text in parties.log(COORDINATOR), 600)

        options = "--label=died", "--class=0", "--class=1", "--validation=0"
        parties.draft(*options, "--pool-shareable", f"--epsilon={EPSILON}")
        parties.approve()
        first = [name for name in parties.names if name != LARGEST or starts == ""]
        for name in first:
            parties.start(name)
        parties.wait_until(lambda: all("Serving" in parties.log(name) for name in first))
        parties.start(COORDINATOR, "--patience", PATIENCE)
        if moment := starts or stops:
            # Releases are quick, so a small hospital holds one up while the largest comes or goes.
            after(moment)
            parties.processes[first[-1]].send_signal(signal.SIGSTOP)
            if starts:
                parties.start(LARGEST)
                after(f"Connected: {LARGEST}")
            else:
                time.sleep(REPLY_SECONDS)
                parties.kill(LARGEST)
                time.sleep(FRESH_SECONDS)
            parties.processes[first[-1]].send_signal(signal.SIGCONT)
        parties.finish(seconds=1200)
        privacy = json.loads((parties.out / "privacy.json").read_text())
        student = Student.load(parties.out)
        cohort = pd.read_csv(parties.out / "cohort.csv", dtype={"value": str})
    stated = student.description.provenance.population
    own = pd.concat(each for name, each in tables.items() if name not in stated)
    sizes = [None if each["lost"] else len(each["hospitals"]) for each in privacy["participation"]]
    return (
        f"{stated}; mean risk off by {mean_error(student, own):+.4f} from {own.died.mean():.3f}; "
        f"of Table 1's {len(cohort)} rows, missed {missed(cohort, tables)}; by release {sizes}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES)
    for case in parser.parse_args().case or CASES:
        print(f"{LARGEST} {case}: {deployed(case)}", flush=True)


if __name__ == "__main__":
    main()
