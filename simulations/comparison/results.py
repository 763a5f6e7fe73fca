"""The long table of results, and its summaries across seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field
from scipy import special

from protocols.frozen import Frozen
from simulations.comparison.arms import ARMS

COLUMNS = ["arm", "epsilon", "seed", "audit", "metric", "group", "period", "value"]
ALPHA = 0.05
SHARES = (
    "auroc",
    "best_auroc",
    "worst_auroc",
    "auprc",
    "brier",
    "calibration_error",
    "prevalence",
    "accuracy",
    "domain_accuracy",
    "malignancy",
)


class Measure(NamedTuple):
    """One value of one trained model. A `group` reads `column=value`."""

    audit: str
    metric: str
    value: float
    group: str = ""


class Setup(Frozen):
    """The facts that the report states beside the results. Audits run at `epsilons[0]`.

    An outcome without classes has `measures`: the name of each metric, with the headline first.
    `chance` is what a guess scores on that one.
    """

    label: str
    outcome: str
    findings: tuple[str, ...] = ()
    records: int
    patients: int
    tested: int
    hospitals: int
    prevalence: float
    unit: str
    model: str
    epsilons: tuple[float, ...]
    delta: float
    seeds: int
    audit_seeds: int
    groups: tuple[str, ...] = ()
    time: str | None = None
    periods: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    measures: dict[str, str] = Field(default_factory=dict)
    chance: float = 0.5

    @property
    def epsilon(self) -> float:
        return self.epsilons[0]

    def span(self, periods: Iterable[str]) -> list[str]:
        """Every period from the first of these to the last."""
        places = [self.periods.index(period) for period in periods]
        return list(self.periods[min(places) : max(places) + 1])


@dataclass(frozen=True)
class Results:
    """A comparison: `table` has the columns of results.csv."""

    table: pd.DataFrame
    setup: Setup

    def rows(self, audit: str, metric: str, *, every_epsilon: bool = False) -> pd.DataFrame:
        """One metric's rows, at the audits' ε unless `every_epsilon`."""
        rows = self.table[(self.table["audit"] == audit) & (self.table["metric"] == metric)]
        budgeted = rows["arm"].isin([name for name, arm in ARMS.items() if arm.budgeted])
        # A preset's ε follows the number of patients, which differs a little between splits.
        largest = rows.groupby("arm")["epsilon"].transform("max")
        rows = rows.assign(epsilon=rows["epsilon"].where(budgeted, largest))
        return rows if every_epsilon else rows[~budgeted | (rows["epsilon"] == self.setup.epsilon)]

    def summary(self, audit: str, metric: str, *, every_epsilon: bool = False) -> pd.DataFrame:
        """The `mean` across seeds, with its interval from `low` to `high`."""
        found = across_seeds(self.rows(audit, metric, every_epsilon=every_epsilon))
        if metric in SHARES:
            found[["low", "high"]] = found[["low", "high"]].clip(0, 1)
        return found

    def overall(self, audit: str, metric: str) -> pd.DataFrame:
        """The summary for all groups and periods together, indexed by arm."""
        rows = self.summary(audit, metric)
        return rows[(rows["group"] == "") & (rows["period"] == "")].set_index("arm", drop=False)

    def less(
        self, arm: str, audit: str, metric: str, *, every_epsilon: bool = False
    ) -> pd.DataFrame:
        """The summary of each other arm's value less `arm`'s, paired on the same splits."""
        rows = self.rows(audit, metric, every_epsilon=every_epsilon)
        keys = ["seed", "group", "period", *(["epsilon"] if ARMS[arm].budgeted else [])]
        base = rows.loc[rows["arm"] == arm, [*keys, "value"]]
        paired = rows[rows["arm"] != arm].merge(base, on=keys, suffixes=("", "_base"))
        return across_seeds(paired.assign(value=paired["value"] - paired["value_base"]))

    def means(self, audit: str, metrics: Sequence[str]) -> pd.DataFrame:
        """One column a metric, each the mean across seeds, beside `arm`, `group` and `period`."""
        keys = ["arm", "group", "period"]
        columns = {name: self.summary(audit, name).set_index(keys)["mean"] for name in metrics}
        return in_arm_order(pd.DataFrame(columns).reset_index())


def across_seeds(rows: pd.DataFrame) -> pd.DataFrame:
    """Student's t interval over the seeds. One seed gives no interval."""
    groups = rows.dropna(subset="value").groupby(["arm", "epsilon", "group", "period"], sort=False)
    found = groups["value"].agg(["mean", "sem", "count"]).reset_index()
    half = found["sem"] * special.stdtrit(np.asarray(found["count"]) - 1, 1 - ALPHA / 2)
    return in_arm_order(found.assign(low=found["mean"] - half, high=found["mean"] + half))


def in_arm_order(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("arm", key=lambda arms: arms.map(list(ARMS).index), kind="stable")


def in_column(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """The rows about one column's groups, with each group's own name as `label`."""
    inside = rows[rows["group"].str.startswith(f"{column}=")]
    return inside.assign(label=inside["group"].str.slice(len(column) + 1))
