"""Every figure of docs/results.md and of the README, from `fedpate.compare` on open data."""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

import fedpate
from benchmarks import tasks
from benchmarks.manual import DOCS, add_write_option, publish
from simulations.comparison.arms import ARMS, CENTRAL, DP_FEDAVG, FEDPATE, HIGH, LOW, POOLED
from simulations.comparison.report.parts import budget, estimates, number
from simulations.comparison.report.robustness import over_time
from simulations.comparison.report.utility import opening
from simulations.comparison.results import Results, in_arm_order
from simulations.synthetic_icu import synthetic_icu

AUDITS = {"rarity", "size", "time", "hospital", "influence", "canary"}
ENSEMBLES = ["class-votes", "fedpate-dp-sgd", "textbook"]
OTHERS = [
    name for name, arm in ARMS.items() if (arm.default or arm.tunes) and name not in ENSEMBLES
]
LEVELS = {
    POOLED: "None",
    LOW: "Low",
    HIGH: "High",
    CENTRAL: "Central DP-SGD",
    FEDPATE: "Graded votes",
}
STRICT = {"epsilon": 1, "seeds": 3, "arms": [FEDPATE, DP_FEDAVG, CENTRAL], "grid_search": True}
RANKED = ("stroke", "icu", "adult")
REAL = (*RANKED, "stay", "diabetes")
HEADLINE = [POOLED, f"{CENTRAL}-tuned", f"{DP_FEDAVG}-tuned", FEDPATE, "class-votes"]

# Each comparison's name begins with its cohort's. It has these audits, and these options.
COMPARISONS = {
    "stroke": ({"time", "influence", "canary"}, {"arms": OTHERS, "time": "year", "groups": "SEX"}),
    "icu": ({"rarity", "size", "influence"}, {"arms": OTHERS}),
    "adult": (set(), {"arms": OTHERS}),
    "stay": (set(), {"arms": list(LEVELS), "seeds": 3}),
    "diabetes": ({"influence"}, {"arms": list(LEVELS), "groups": "race", "seeds": 3}),
    "synthetic": ({"time"}, {"arms": list(LEVELS), "time": "year", "seeds": 1}),
    **{f"{cohort}-strict": (set(), STRICT) for cohort in RANKED},
    **{f"{cohort}-ensembles": (set(), {"arms": ENSEMBLES}) for cohort in RANKED},
}
Runs = Callable[[str], Results]


def stroke_by_country() -> dict[str, Any]:
    records = pd.read_csv(tasks.data("stroke/patients.csv.gz"))
    ignore = ["hospital", "outcome_6m", "year"]
    return {"records": records, "label": "dead_14d", "site": "country", "ignore": ignore}


def long_stays() -> dict[str, Any]:
    days = pd.read_csv(tasks.data("icu/stays.csv.gz"), index_col="stay")["length_of_stay"]
    records = tasks.icu().drop(columns="died")
    records["long"] = (records["stay"].map(days) > 10).astype(int)
    return {"records": records, "label": "long", "patient": "stay"}


def synthetic_stays() -> dict[str, Any]:
    cohort = synthetic_icu()
    return {
        "records": cohort.stays,
        "events": cohort.events,
        "label": "died",
        "record": "stay",
        "patient": "patient",
        "site": "hospital",
        "ignore": ["long_stay", "vasopressor", "hours_*", "admitted", "record_system"],
    }


COHORTS: dict[str, Callable[[], dict[str, Any]]] = {
    "stroke": stroke_by_country,
    "icu": lambda: {"records": tasks.icu(), "label": "died", "patient": "stay"},
    "adult": lambda: {"records": tasks.adult(), "label": "over_50k"},
    "stay": long_stays,
    "diabetes": lambda: {
        "records": tasks.diabetes(),
        "label": "readmitted",
        "patient": "patient_nbr",
    },
    "synthetic": synthetic_stays,
}


def compare(name: str, folder: Path, jobs: int | None) -> Results:
    cohort, (audits, own) = COHORTS[name.partition("-")[0]](), COMPARISONS[name]
    options = {"epsilon": 3.54, "audit_seeds": 2, "skip": sorted(AUDITS - audits), "jobs": jobs}
    return fedpate.compare(out=folder / name, **cohort | options | own)


def every_arm(runs: Runs, cohort: str) -> Results:
    """Return a cohort's comparison with its ensembles, which ran on the same splits."""
    results, ensembles = runs(cohort), runs(f"{cohort}-ensembles").table
    return replace(results, table=pd.concat([results.table, ensembles.query("arm != @POOLED")]))


def headline(runs: Runs) -> pd.DataFrame:
    scores = {name: every_arm(runs, name).overall("utility", "auroc")["mean"] for name in RANKED}
    table = pd.DataFrame(scores).loc[HEADLINE].map(number).reset_index(names="AUROC")
    return table.assign(AUROC=runs("icu").setup.titles(table["AUROC"]))


def by_arm(comparisons: list[Results]) -> pd.DataFrame:
    """Return each arm's AUROC, with the interval of its paired difference from the pooled model."""
    columns = {}
    for cohort, results in zip(RANKED, comparisons, strict=True):
        scores = results.overall("utility", "auroc")["mean"]
        less = results.less(POOLED, "utility", "auroc").query("group == ''").set_index("arm")
        spread = ((less["high"] - less["low"]) / 2).map(" ± {:.3f}".format)
        columns[cohort] = scores.map(number) + spread.reindex(scores.index, fill_value="")
    table = pd.DataFrame(columns).drop([LOW, HIGH], errors="ignore")  # `levels` has these
    table = in_arm_order(table.rename_axis("arm").reset_index())
    return table.assign(arm=results.setup.titles(table["arm"])).rename(columns={"arm": "AUROC"})


def against_tuned(runs: Runs) -> pd.DataFrame:
    """Return the paired differences that say who wins."""
    pairs = [(f"{CENTRAL}-tuned", ""), (f"{CENTRAL}-tuned", "-strict"), (f"{DP_FEDAVG}-tuned", "")]
    rows = []
    for arm, ending in pairs:
        setup = runs("icu" + ending).setup
        (title,) = setup.titles([arm])
        row = {"AUROC less that of graded votes": title}
        row["ε"] = budget(setup.epsilon)
        for cohort in RANKED:
            less = runs(cohort + ending).less(FEDPATE, "utility", "auroc")
            (row[cohort],) = estimates(less[less["arm"] == arm], "+.3f")
        rows.append(row)
    return pd.DataFrame(rows)


def at_levels(title: str, rows: dict[str, pd.Series], form: str = ".3f") -> pd.DataFrame:
    """Return a table with a column for each of `LEVELS`, from values by arm."""
    table = pd.DataFrame(rows).T[list(LEVELS)].map(lambda value: number(value, form))
    return table.rename(columns=LEVELS).rename_axis(title).reset_index()


def means(results: Results, audit: str, metric: str, group: str = "") -> pd.Series:
    rows = results.summary(audit, metric)
    return rows[(rows["group"] == group) & (rows["period"] == "")].set_index("arm")["mean"]


def levels(runs: Runs) -> pd.DataFrame:
    cohorts = {name: runs(name) for name in REAL}
    table = at_levels("AUROC", {n: means(each, "utility", "auroc") for n, each in cohorts.items()})
    for arm in (LOW, HIGH):
        spent = [means(each, "privacy", "epsilon_spent")[arm] for each in cohorts.values()]
        table[LEVELS[arm]] += [f" ({budget(each)})" for each in spent]
    return table


def tails(icu: Results) -> pd.DataFrame:
    rows = {}
    for audit, shares in (("rarity", (1, 0.5, 0.2)), ("size", (0.3, 0.1))):
        for group in (f"share={share}" for share in shares):
            patients, rate = (
                means(icu, audit, m, group)[POOLED] for m in ("patients", "prevalence")
            )
            name = f"{round(patients, -2):,.0f} patients, of whom {rate:.0%} die"
            rows[name] = means(icu, audit, "auroc", group)
    return at_levels("icu, AUROC", rows)


def years(runs: Runs) -> pd.DataFrame:
    rows = {}
    for name in ("stroke", "synthetic"):
        rows[f"{name}: mean drop"] = runs(name).summary("time", "gap").groupby("arm")["mean"].mean()
        linked = runs(name).means("time", "pearson_r", "pearson_p").set_index("arm")
        rows |= {f"{name}: r": linked["pearson_r"], f"{name}: its p": linked["pearson_p"]}
    return at_levels("", rows)


def influence(runs: Runs) -> pd.DataFrame:
    rows = {}
    for name, words, metric, group in (
        ("stroke", "survivors", "share", "dead_14d=0"),
        ("icu", "survivors", "share", "died=0"),
        ("diabetes", "those not readmitted", "share", "readmitted=0"),
        ("diabetes", "Caucasian patients", "share", "race=Caucasian"),
        (
            "diabetes",
            "the same, on African American ones",
            "reference_share",
            "race=AfricanAmerican",
        ),
    ):
        rows[f"{name}: {words}"] = means(runs(name), "group_influence", metric, group)
    single = {}
    for name in ("stroke", "icu"):
        ends = [means(runs(name), "influence", end).abs() for end in ("largest", "smallest")]
        single[f"{name}: the most of one patient, in log loss"] = pd.concat(ends, axis=1).max(
            axis=1
        )
    return pd.concat([at_levels("Influence", rows, ".0%"), at_levels("Influence", single)])


def gaps_and_attacks(runs: Runs) -> pd.DataFrame:
    rows = {
        f"{name}: specificity, {words}": means(runs(name), "fairness", "specificity_gap", group)
        for name, words, group in (
            ("stroke", "women less men", "SEX=F"),
            ("diabetes", "Hispanic less Caucasian", "race=Hispanic"),
        )
    }
    attacks = pd.DataFrame({name: means(runs(name), "membership", "auroc") for name in REAL})
    return at_levels("", rows | {"Membership attack, highest AUROC": attacks.max(axis=1)})


def canaries(stroke: Results) -> pd.DataFrame:
    bounds = stroke.summary("canary", "epsilon_lower_bound")["mean"].map("{:.2f}".format)
    return pd.DataFrame(
        {"Run": ["As planned", "A hundredth of the noise"], "ε is at least": bounds}
    )


TABLES: dict[str, Callable[[Runs], pd.DataFrame]] = {
    "headline": headline,
    "arms": lambda runs: by_arm([every_arm(runs, cohort) for cohort in RANKED]),
    "strict": lambda runs: by_arm([runs(f"{cohort}-strict") for cohort in RANKED]),
    "tuned": against_tuned,
    "levels": levels,
    "tails": lambda runs: tails(runs("icu")),
    "years": years,
    "influence": influence,
    "gaps": gaps_and_attacks,
    "canaries": lambda runs: canaries(runs("stroke")),
}
FIGURES: dict[str, Callable[[Runs], str]] = {
    "stroke-headline": lambda runs: opening(every_arm(runs, "stroke")).figures["headline"],
    "synthetic-years": lambda runs: over_time(runs("synthetic")).figures["auroc-by-period"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*TABLES, *FIGURES])
    parser.add_argument("--out", type=Path, help="Keep the reports here, or resume.")
    parser.add_argument("--jobs", type=int, help="Processes. By default, one a core.")
    add_write_option(parser)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        runs = cache(partial(compare, folder=given.out or Path(scratch), jobs=given.jobs))
        for name in given.only or [*TABLES, *FIGURES]:
            if name in TABLES:
                page = "../README.md" if name == "headline" else "results.md"
                publish(TABLES[name](runs), page, name, write=given.write)
            elif given.write:
                (DOCS / f"figures/{name}.svg").write_text(FIGURES[name](runs), "utf-8")


if __name__ == "__main__":
    main()
