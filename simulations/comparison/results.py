"""The long table of results, and its summaries across seeds."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict
from scipy import special

from aggregator.results.charts import Style
from protocols.study.methods.graded import GradedVotes
from protocols.study.study import Study
from simulations.comparison.arms import ARMS, FEDPATE, GRADED_TITLE
from simulations.comparison.options import Options
from student.quality.quality import Measure
from student.tasks import Task

COLUMNS = ["arm", "epsilon", "seed", "audit", "metric", "group", "period", "value"]
KEYS = ["arm", "group", "period"]
ALPHA = 0.05
SHARES = (
    "auroc",
    "best_auroc",
    "worst_auroc",
    "prevalence",
    "domain_accuracy",
    "malignancy",
    "share",
)
LEAST_LEAD, LEAST_RELATIVE_LEAD = 0.02, 0.1  # over what a guess scores, for a model to be of use


class JobResult(BaseModel):
    """A job's rows of the results table, and a note for each arm that it had to leave out."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str
    rows: list[tuple[str, float, int, str, str, str, str, float]] = []
    notes: list[str] = []


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The facts that the report states beside the results. The study and sizes are split one's."""

    study: Study
    task: Task
    options: Options
    epsilons: tuple[float, ...]
    periods: tuple[str, ...]
    records: int
    patients: int
    tested: int
    prevalence: float
    notes: tuple[str, ...] = ()

    @property
    def epsilon(self) -> float:
        """The budget at which the audits run."""
        return self.epsilons[0]

    @property
    def headline(self) -> Measure:
        """The measure by which arms are ranked."""
        return self.task.measures[0]

    @property
    def graded(self) -> bool:
        """Whether the arm `fedpate` casts any graded votes."""
        return bool(self.study.steps(GradedVotes))

    def style(self, arm: str) -> Style:
        style = ARMS[arm].style
        return style._replace(name=GRADED_TITLE) if arm == FEDPATE and self.graded else style

    def titles(self, arms: Iterable[str]) -> list[str]:
        return [self.style(arm).name for arm in arms]

    @property
    def near_chance(self) -> float:
        """The headline score below which a model is little better than a guess."""
        return self.task.chance + max(LEAST_LEAD, LEAST_RELATIVE_LEAD * self.task.chance)


@dataclass(frozen=True)
class Results:
    """A comparison: `table` has the columns of results.csv."""

    table: pd.DataFrame
    setup: Setup

    def rows(self, audit: str, *metrics: str, every_epsilon: bool = False) -> pd.DataFrame:
        """Some metrics' rows, at the audits' ε unless `every_epsilon`."""
        rows = self.table[(self.table["audit"] == audit) & self.table["metric"].isin(metrics)]
        budgeted = rows["arm"].isin([name for name, arm in ARMS.items() if arm.budgeted])
        # A preset's ε follows the number of patients, which differs a little between splits.
        largest = rows.groupby("arm")["epsilon"].transform("max")
        rows = rows.assign(epsilon=rows["epsilon"].where(budgeted, largest))
        return rows if every_epsilon else rows[~budgeted | (rows["epsilon"] == self.setup.epsilon)]

    def summary(self, audit: str, metric: str, *, every_epsilon: bool = False) -> pd.DataFrame:
        """The `mean` across seeds, with its interval from `low` to `high`.

        The interval is across seeds too, unless the audit gave that of one test set.
        """
        found = across_seeds(self.rows(audit, metric, every_epsilon=every_epsilon))
        if (self.table["metric"][self.table["audit"] == audit] == f"{metric}_low").any():
            own = found[KEYS].merge(self.means(audit, f"{metric}_low", f"{metric}_high"))
            found[["low", "high"]] = own.drop(columns=KEYS).to_numpy()
        limits = dict.fromkeys(SHARES, (0.0, 1.0)) | {
            m.key: m.limits for m in self.setup.task.measures
        }
        found[["low", "high"]] = found[["low", "high"]].clip(*limits.get(metric, (None, None)))
        return found

    def overall(self, audit: str, metric: str) -> pd.DataFrame:
        """The summary for all groups and periods together, indexed by arm."""
        rows = self.summary(audit, metric)
        return rows[(rows["group"] == "") & (rows["period"] == "")].set_index("arm", drop=False)

    def less(self, arm: str, audit: str, metric: str) -> pd.DataFrame:
        """The summary of each other arm's value less `arm`'s, paired on the same splits."""
        rows, keys = self.rows(audit, metric), ["seed", "group", "period"]
        base = rows.loc[rows["arm"] == arm, [*keys, "value"]]
        paired = rows[rows["arm"] != arm].merge(base, on=keys, suffixes=("", "_base"))
        return across_seeds(paired.assign(value=paired["value"] - paired["value_base"]))

    def means(self, audit: str, *metrics: str) -> pd.DataFrame:
        """One column a metric, each the mean across seeds, beside `arm`, `group` and `period`."""
        means = self.rows(audit, *metrics).groupby([*KEYS, "metric"], sort=False)["value"].mean()
        return in_arm_order(means.unstack(sort=False).reindex(columns=list(metrics)).reset_index())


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
