"""`plan` against runs."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from aggregator.planning.forecast import plan_forecast
from aggregator.results.run import Run
from benchmarks import tasks
from benchmarks.manual import asked_to_write, publish
from protocols.observer import Observer
from protocols.study.settings import Settings
from simulations.preparing import Simulation, prepare
from simulations.running import run_simulation
from teacher_node.kernel.cohort import Cohort

STROKE = {"label": "dead_14d", "site": "site"}
FIRST_SEED = 1_000  # apart from every seed that the defaults were tuned on


def simulated(records, *, pool=None, test=None, **options) -> tuple[Simulation, Run]:
    settings = Settings().with_options(**options)
    simulation = prepare(settings, Observer(), records=records, pool=pool, test=test)
    return simulation, run_simulation(simulation, Observer())


def cohorts(simulation: Simulation) -> list[Cohort]:
    return [
        Cohort(records, simulation.study, simulation.entropy.child("secret", name))
        for name, records in simulation.data.hospitals.items()
    ]


def aurocs(simulation: Simulation, run: Run) -> tuple[float, float]:
    """The student's, and that of the better of two non-private models on the same features."""
    own, test = cohorts(simulation), Cohort(simulation.data.test, run.study, simulation.entropy)
    features, truth = (
        np.concatenate([c.inputs() for c in own]),
        np.concatenate([c.truth for c in own]),
    )
    models = (LogisticRegression(C=c, max_iter=300).fit(features, truth[:, 0]) for c in (0.01, 0.1))
    pooled = max(roc_auc_score(test.truth, m.decision_function(test.inputs())) for m in models)
    return run.test[0].auroc.value, pooled


def kept(pairs: list[tuple[float, float]]) -> float:
    student, pooled = np.mean(pairs, axis=0)
    return (student - 0.5) / (pooled - 0.5)


def forecasts(seeds: int = 2) -> Iterator[dict[str, str]]:
    for name, records, options in (
        ("Stroke", tasks.stroke(), STROKE),
        ("ICU", tasks.icu(), {"label": "died", "patient": "stay"}),
        ("Heart", tasks.heart(), {"label": "disease"}),
    ):
        table = pd.concat(records.values()) if isinstance(records, dict) else records
        for epsilon in (1, 3.54):
            runs = (
                simulated(records, **options, epsilon=epsilon, seed=FIRST_SEED + s)
                for s in range(seeds)
            )
            pairs = [aurocs(simulation, last := run) for simulation, run in runs]
            expected = plan_forecast(
                Settings().with_options(epsilon=epsilon),
                [hospital.patients for hospital in last.study.hospitals],
                columns=len(last.study.encoding.columns),
                prevalence=table[options["label"]].mean(),
                auroc=None,
                target=0.95,
            )
            yield {
                "Kept": name,
                "ε": str(epsilon),
                "Expected": f"{expected.kept:.0%}",
                "Range": f"{expected.kept_low:.0%} to {expected.kept_high:.0%}",
                "Measured": f"{kept(pairs):.0%}",
            }


if __name__ == "__main__":
    write = asked_to_write(__doc__)
    publish(pd.DataFrame(forecasts()), "benchmarks.md", "forecasts", write=write)
