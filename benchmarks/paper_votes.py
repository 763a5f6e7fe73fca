"""Price the vote counts of Papernot et al. 2018: the table in docs/mechanisms.md."""

import numpy as np
import pandas as pd

from benchmarks.manual import asked_to_write, publish
from benchmarks.tasks import data
from simulations.trusted.account import account_votes

#: The queries, threshold and first noise, and what the paper reports for them
PAPER = {
    "MNIST": (640, 200, 150, "286 answers, 1.97"),
    "Adult": (1500, 300, 200, "524 answers, 1.90"),
}


def row(name: str) -> dict[str, str]:
    queries, threshold, sigma1, reported = PAPER[name]
    votes = np.load(data("votes/pate2018.npz"))[name.lower()]
    settings = {"queries": queries, "threshold": threshold, "sigma1": sigma1}
    cost = account_votes(votes, mechanism="confident", scale=40, seed=0, **settings)
    return {
        "Votes": name,
        "`--queries`": f"{queries:,}",
        "`--threshold`, `--sigma1`": f"{threshold}, {sigma1}",
        "Expected answers": f"{cost.expected_answered:.1f}",
        "Data-dependent ε": f"{cost.data_dependent_epsilon:.3f}",
        "In the paper": reported,
        "Sanitised, mean ± deviation": f"{cost.sanitised_mean:.2f} ± {cost.sanitised_deviation:.2f}",
        "For any votes": f"{cost.epsilon:.2f}",
    }


if __name__ == "__main__":
    write = asked_to_write(__doc__)
    publish(pd.DataFrame(map(row, PAPER)), "mechanisms.md", "paper votes", write=write)
