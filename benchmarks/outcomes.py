"""A time to an event and two numbers on open data, beside a linear model without privacy."""

import warnings

import pandas as pd

import fedpate
from benchmarks.manual import asked_to_write, publish
from benchmarks.tasks import data

OTHER_AUDITS = ["size", "time", "hospital"]
MEASURES = {"c_index": "Harrell's C", "r2": "R²"}
ARMS = {"fedpate": "Student", "central-dp-sgd": "Central DP-SGD", "pooled": "Without privacy"}


def main() -> None:
    write, rows = asked_to_write(__doc__), []
    people, stays = pd.read_csv(data("nhanes/people.csv.gz")), pd.read_csv(data("icu/stays.csv.gz"))
    pressures = people.drop(columns=["died", "years", "pulse_pressure"])
    studies = {
        "Time to death": (people, {"label": "died", "duration": "years", "horizons": 10}),
        "Systolic pressure": (pressures, {"label": "systolic_bp", "bounds": (70, 280)}),
        "Length of ICU stay": (
            stays.drop(columns="died").query("length_of_stay >= 0"),
            {"label": "length_of_stay", "bounds": (0, 300), "patient": "stay", "window": 48}
            | {"events": data("icu/events.parquet"), "epsilon": 3.54},
        ),
    }
    warnings.simplefilter("ignore")
    for name, (table, options) in studies.items():
        settings = {"epsilon": 1, "seeds": 3, "skip": OTHER_AUDITS, "jobs": 1} | options
        results = fedpate.compare(table, arms=list(ARMS), **settings)
        overall = results.table.query("audit == 'utility' and group == '' and period == ''")
        means = overall.pivot_table("value", "metric", "arm")
        for metric in filter(means.index.__contains__, MEASURES):
            figures = {column: f"{means.at[metric, arm]:.3f}" for arm, column in ARMS.items()}
            rows.append(
                {"Outcome": f"{name}, {MEASURES[metric]}", "ε": settings["epsilon"]} | figures
            )
    publish(pd.DataFrame(rows, dtype=str), "outcomes.md", "outcomes", write=write)


if __name__ == "__main__":
    main()
