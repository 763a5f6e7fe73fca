"""Ten-year risks of a circulatory death, by age, beside the Aalen-Johansen estimates."""

import argparse

import numpy as np
import pandas as pd
from sksurv.nonparametric import cumulative_incidence_competing_risks

import fedpate
from benchmarks.manual import add_write_option, publish
from benchmarks.tasks import data

YEARS, LEAST_PEOPLE, TOLERANCE = 10, 500, 0.02
STUDY = {"label": "cause", "positive": "circulatory", "censored": "alive", "duration": "years"}


def aalen_johansen(people: pd.DataFrame) -> float:
    status = people.cause.map({"alive": 0, "circulatory": 1, "other": 2}).to_numpy()
    times, risks = cumulative_incidence_competing_risks(status, people.years)
    return float(risks[1, times <= YEARS][-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    add_write_option(parser)
    args = parser.parse_args()
    people = pd.read_csv(data("light_chain/people.csv.gz"))
    decades = {
        age: own for age, own in people.groupby(people.age // 10 * 10) if len(own) >= LEAST_PEOPLE
    }
    found = []
    for seed in range(args.runs):
        student = fedpate.simulate(people, **STUDY, horizons=YEARS, epsilon=3, seed=seed).student
        risks = student.predictions(people)[f"risk_{YEARS}"]
        found.append([risks[own.index].mean() for own in decades.values()])
    rows = [
        {
            "Age": f"{age} to {age + 9}",
            "People": f"{len(own):,}",
            "Aalen-Johansen": f"{(exact := aalen_johansen(own)):.3f}",
            "Student, mean (SD)": f"{means.mean():.3f} ({means.std():.3f})",
            f"Runs within {TOLERANCE}": f"{(np.abs(means - exact) <= TOLERANCE).sum()} of {args.runs}",
        }
        for (age, own), means in zip(decades.items(), np.transpose(found), strict=True)
    ]
    publish(pd.DataFrame(rows), "outcomes.md", "incidence", write=args.write)


if __name__ == "__main__":
    main()
