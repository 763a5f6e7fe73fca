"""Hospitals that differ, on the stroke trial: false alarms, a flipped hospital, and very many."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from aggregator.results.run import student_of
from aggregator.rounds import run_rounds
from benchmarks.manual import asked_to_write, publish
from benchmarks.tasks import data, stroke
from protocols.observer import Observer
from protocols.study.settings import Settings
from simulations.comparison.direct import DirectSums
from simulations.comparison.trial import Trial
from simulations.preparing import prepare

LABEL, RUNS = "dead_14d", 20


def study(table: pd.DataFrame, seed: int, spoil=lambda private: private) -> tuple[float, list[str]]:
    """Return the test AUROC at ε = 3, and the hospitals that failed the screening."""
    draw = np.random.default_rng(seed).random(len(table))
    pool, test = table[draw < 0.1], table[(draw >= 0.1) & (draw < 0.25)]
    settings = Settings().with_options(label=LABEL, site="site", epsilon=3, seed=seed)
    private, pool = spoil(table[draw >= 0.25]), pool.drop(columns=[LABEL, "site"])
    trial = Trial.of(prepare(settings, Observer(), records=private, pool=pool))
    learning = run_rounds(trial.study, trial.pool(trial.study), DirectSums(trial, trial.study))
    risks = student_of(learning).predictions(test, Observer())["p_1"]
    failed = [each.split("'")[1] for each in learning.warnings if "failed the screening" in each]
    return roc_auc_score(test[LABEL], risks), failed


def named(runs: Iterable[list[str]]) -> str:
    return ", ".join(chain(*runs)) or "Nobody"


def cases() -> Iterator[tuple[str, str, str]]:
    ten, where = stroke(), pd.read_csv(data("stroke/patients.csv.gz"))
    aurocs, failed = zip(
        *(study(ten.assign(site=where.country), seed) for seed in range(RUNS)), strict=True
    )
    yield (
        f"The {where.country.nunique()} countries, {RUNS} runs",
        f"{np.mean(aurocs):.3f}",
        named(failed),
    )
    sizes = ten.site.value_counts()
    for name in sizes.index[[0, 3, 9]]:

        def flipped(own: pd.DataFrame, name: str = name) -> pd.DataFrame:
            return own.assign(**{LABEL: own[LABEL].mask(own.site == name, 1 - own[LABEL])})

        auroc, failed = study(ten, 0, flipped)
        without = study(ten, 0, lambda own, name=name: own[own.site != name])[0]
        case = f"{name}'s {sizes[name]:,} labels are flipped"
        yield case, f"{auroc:.3f}, and {without:.3f} without it", named([failed])
    many = ten.assign(site="h" + where.hospital.astype(str))
    for table in (ten, many):
        aurocs, failed = zip(*(study(table, seed) for seed in range(3)), strict=True)
        yield f"{table.site.nunique()} hospitals, 3 runs", f"{np.mean(aurocs):.3f}", named(failed)


if __name__ == "__main__":
    write = asked_to_write(__doc__)
    table = pd.DataFrame(cases(), columns=["Case", "AUROC", "Named"])
    publish(table, "method.md", "screening", write=write)
