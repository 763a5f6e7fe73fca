"""Every figure of docs/results.md: `python -m benchmarks.results [--out DIR] [--jobs N]`."""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from sklearn.linear_model import LogisticRegression

from benchmarks.comparisons import COMMANDS, compare
from benchmarks.tasks import stroke
from protocols.observer import Observer
from protocols.study.settings import Settings
from simulations.audits.influence import logistic_influence, rerun_influence
from simulations.comparison.report.robustness import drift
from simulations.comparison.results import Results
from simulations.comparison.trial import Trial
from simulations.preparing import prepare
from student.tasks.classes import ClassTask

COLUMNS = ["pooled", "paper-low", "paper-high", "central-dp-sgd", "fedpate"]


def read(folder: Path, name: str) -> Results:
    """Return a comparison's results, at the ε of its audits."""
    table = pd.read_csv(folder / f"{name}-report/results.csv", dtype={"period": "str"})
    table = table.fillna({"group": "", "period": ""})
    return Results(table, SimpleNamespace(epsilon=3 if name == "stroke" else 3.54, task=ClassTask))


def show(title: str, table: pd.DataFrame | pd.Series, decimals: int = 3) -> None:
    print(f"\n{title}\n{table.round(decimals).to_string()}")


def by_arm(results: Results, audit: str, metric: str) -> pd.DataFrame:
    """Return a row of means for each group, over all periods together."""
    rows = results.summary(audit, metric).query("period == ''")
    return rows.pivot_table("mean", "group", "arm").filter(COLUMNS)


def influence_against_retraining(patients: int = 100) -> None:
    settings = Settings().with_options(label="dead_14d", site="site", seed=0)
    simulation = prepare(settings, Observer(), records=stroke())
    trial = Trial.of(simulation)
    x, y = trial.train.features.astype(float), trial.train.truth[:, 0]
    test, truth = trial.test.features.astype(float), trial.test.truth[:, 0]
    model = LogisticRegression(C=1 / 30, solver="newton-cholesky", tol=1e-12, warm_start=True).fit(
        x, y
    )
    found = logistic_influence(
        model.coef_[0],
        model.intercept_[0],
        train=x,
        train_outcome=y,
        test=test,
        test_outcome=truth,
        penalty=30,
    )
    risk, left_out = (
        model.predict_proba(test),
        np.random.default_rng(0).choice(len(y), patients, False),
    )
    reruns = (
        model.fit(np.delete(x, one, 0), np.delete(y, one)).predict_proba(test) for one in left_out
    )
    true = np.array([rerun_influence(truth, risk, without) for without in reruns])
    agreement = np.corrcoef(true.ravel(), found.individual()[:, left_out].T.ravel())[0, 1]
    print(
        f"\nInfluence against leaving out each of {patients} stroke patients: r = {agreement:.5f}"
    )


def utility(runs: dict[str, Results]) -> None:
    rows = {}
    for name in ("icu", "icu-stay", "diabetes", "stroke"):
        scores = runs[name].overall("utility", "auroc")
        lead = runs[name].less("fedpate", "utility", "auroc").set_index("arm")
        rows[name] = {
            **scores["mean"].filter(COLUMNS),
            **scores["epsilon"].filter(like="paper").add_prefix("ε of "),
            **lead.loc["central-dp-sgd", ["mean", "low", "high"]].add_prefix("central's lead: "),
        }
    show("Utility", pd.DataFrame(rows).loc[[*rows["stroke"]]])
    show("Every arm on stroke", runs["stroke"].overall("utility", "auroc")["mean"])


def tails(icu: Results) -> None:
    for audit, metric in (("rarity", "prevalence"), ("size", "patients")):
        cohort = by_arm(icu, audit, metric)["pooled"]
        show(f"ICU mortality by {audit}", by_arm(icu, audit, "auroc").assign(**{metric: cohort}))


def shift(runs: dict[str, Results]) -> None:
    for name in ("stroke", "synthetic"):
        gaps = runs[name].summary("time", "gap").groupby("arm")["mean"]
        found = runs[name].means("time", "pearson_r", "pearson_p").set_index("arm")
        found = found.assign(change=-gaps.mean(), years=gaps.size())
        show(f"Shift in {name}", found.drop(columns=["group", "period"]))
    for name in ("synthetic", "shuffled"):
        show(f"Drift in {name}", drift(runs[name], "time", "period")[["domain_accuracy", "real"]])


def groups(runs: dict[str, Results]) -> None:
    influence = {
        metric: by_arm(runs["diabetes"], "group_influence", metric).loc["race=AfricanAmerican"]
        for metric in ("mean_on_own", "reference_on_own")
    }
    show("Influence on African American patients", pd.DataFrame(influence).T, 4)
    influence_against_retraining()
    gaps = {
        group: by_arm(runs[name], "fairness", "specificity_gap").loc[group]
        for name, group in (("stroke", "SEX=F"), ("diabetes", "race=Hispanic"))
    }
    show("Specificity gaps", pd.DataFrame(gaps).T)


def attacks(runs: dict[str, Results]) -> None:
    best = {
        name: runs[name].means("membership", "auroc", "auroc_low")[["auroc", "auroc_low"]].max()
        for name in ("stroke", "icu", "diabetes")
    }
    show("The highest AUROC of a membership attack, and lower limit", pd.DataFrame(best).T)
    show("Canaries on stroke", by_arm(runs["stroke"], "canary", "epsilon_lower_bound"), 2)


def main(
    out: Annotated[Path | None, typer.Option(help="Keep the reports here, or resume.")] = None,
    jobs: Annotated[int | None, typer.Option(help="Processes. Default: one a core.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        for name in COMMANDS:
            compare(name, folder, jobs)
        runs = {name: read(folder, name) for name in COMMANDS}
    utility(runs)
    tails(runs["icu"])
    shift(runs)
    groups(runs)
    attacks(runs)


if __name__ == "__main__":
    typer.run(main)
