"""How well a student does on one group of records."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, InstanceOf

from protocols.arrays import Floats, Ints
from protocols.frozen import Frozen
from protocols.outcomes.kind import ENOUGH_TO_JUDGE
from protocols.records.encode.table import Category
from student.quality.estimate import Estimate, Limits
from student.quality.risk_table import RiskTable

EVERYONE = "Everyone"
AT_THRESHOLD = ("sensitivity", "specificity", "ppv", "npv")


class Measure(NamedTuple):
    """A figure by which an outcome's students are judged.

    Attributes:
        key: Its column in `Quality.flat`, and its `metric` in a comparison's results.
        name: What a report calls it.
        meaning: A sentence for a caption.
        chance: What a guess scores, if that is the same for all data.
        limits: The values that it can take.
    """

    key: str
    name: str
    meaning: str = ""
    chance: float | None = None
    limits: Limits = (-math.inf, math.inf)


class Quality(Frozen):
    """How one head does on one group of records. Too small a group is not `judged`.

    `curve` pairs the mean prediction with the mean outcome, from low predictions to high.
    `measures` holds any that only some tasks have, by name. `risks` answers for any threshold,
    where the predictions are risks. `absent` has the places in the roster of the hospitals that a
    private validation lacks. Those two are never saved.
    """

    head: str
    group: str = ""
    rows: int
    auroc: Estimate | None = None
    predicted: float | None = None
    observed: Estimate | None = None
    calibration_error: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    curve: tuple[tuple[float, float], ...] = ()
    measures: dict[str, Estimate] = Field(default_factory=dict)
    risks: InstanceOf[RiskTable] | None = Field(default=None, exclude=True, repr=False)
    absent: tuple[int, ...] = Field(default=(), exclude=True, repr=False)

    @classmethod
    def of_risks(cls, head: str, rows: int, risks: RiskTable, **more: Any) -> Self:
        """Return it for a yes-or-no question, from labelled records or from noisy counts alike."""
        sizes, ones = risks.cases + risks.controls, np.ones_like(risks.risk)
        figures = calibration_figures(risks.bins(), sizes, sizes * risks.risk, risks.cases)
        figures |= {"auroc": risks.auroc(), "observed": risks.mean(ones, 0 * ones)}
        return cls(head=head, rows=rows, risks=risks, **figures | more)

    @property
    def judged(self) -> bool:
        return bool(self.auroc or self.measures)

    @property
    def estimates(self) -> dict[str, Estimate | None]:
        """The figures that have intervals, by their columns in `flat`."""
        own = {name.lower().replace(" ", "_"): each for name, each in self.measures.items()}
        return {"auroc": self.auroc, "observed": self.observed, **own}

    def flat(self, thresholds: Sequence[float] = ()) -> dict[str, Any]:
        """Return it as one row of a table, with the ends of each interval in their own columns.

        Each of `thresholds` adds columns such as `ppv_at_0.1`, if the predictions are risks.
        """
        row, named = self.model_dump(exclude={"curve", "measures"}), self.estimates
        for each in map(self.risks.decision, thresholds) if self.risks else ():
            named |= {f"{name}_at_{each.threshold:g}": getattr(each, name) for name in AT_THRESHOLD}
        for name, estimate in named.items():
            ends = dict(estimate or {})
            row |= {name: ends.get("value")} | {f"{name}_{e}": ends.get(e) for e in ("low", "high")}
        return row


def enough(counts: Floats, noise: Floats | float = 0.0) -> bool:
    """Return whether every count, under noise of this variance, is surely enough to judge by."""
    return bool(np.all(counts >= ENOUGH_TO_JUDGE + 2 * np.sqrt(noise)))


def calibration_figures(
    bins: Ints, rows: Floats, predicted: Floats, observed: Floats, limits: Limits = (0, 1)
) -> dict[str, Any]:
    """Return a `Quality`'s mean prediction, calibration error and curve.

    Each entry has its point in `bins`, its `rows`, and the sums of their predictions and outcomes.
    """
    sizes, *sums = (np.bincount(bins, each) for each in (rows, predicted, observed))
    return {
        "predicted": np.clip(sums[0].sum() / sizes.sum(), *limits),
        "calibration_error": np.abs(sums[0] - sums[1]).sum() / sizes.sum(),
        "curve": (np.array(sums) / sizes.clip(1)).T.clip(*limits).tolist(),
    }


def quality_table(qualities: Sequence[Quality]) -> list[dict[str, str]]:
    """Return rows of text for a person to read, without the columns that would be empty."""

    def shown(value: Estimate | float | None) -> str:
        return "" if value is None else f"{value:.3f}"

    several, rows = len({each.head for each in qualities}) > 1, []
    for each in qualities:
        figures = each.measures | {
            "AUROC": each.auroc,
            "Predicted": each.predicted,
            "Observed": each.observed and each.observed.value,
            "Calibration error": each.calibration_error,
            "Sensitivity": each.sensitivity,
            "Specificity": each.specificity,
        }
        rows.append(
            {"Group": each.group or EVERYONE, "Outcome": each.head if several else ""}
            | {"Records": f"{each.rows:,}"}
            | {name: shown(value) for name, value in figures.items()}
            | {"Note": "" if each.judged else "too few to judge"}
        )
    names = [name for row in sorted(rows, key=len, reverse=True) for name in row]
    used = [name for name in dict.fromkeys(names) if any(row.get(name) for row in rows)]
    return [{name: row.get(name, "") for name in used} for row in rows]


def group_names(group: Category) -> list[str]:
    return [f"{group.name}: {each or 'missing'}" for each in [*group.categories, "any other"]]
