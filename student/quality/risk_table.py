"""How predicted risks do in use: their calibration, and the decisions at a threshold.

The same formulas serve labelled records and noisy counts. Every figure is a function of weighted
sums of cases and controls, so its interval follows from the variance of such a sum.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from protocols.arrays import Bools, Floats, Ints
from student.quality.estimate import Z95, Estimate, variance_by_patient
from student.quality.metrics import BANDS, ranks, tenths, weighted_auroc

CASES_FOR_TENTHS = 500
LARGEST_LOGIT = 15.0
NEWTON_STEPS = 50


class Decision(NamedTuple):
    """What follows from flagging the records whose risk is at least `threshold`.

    A figure is None if too few records lie behind it. `net_benefit` is true positives a record,
    less false ones weighted by the threshold's odds: Vickers and Elkin 2006.
    """

    threshold: float
    flagged: Estimate | None
    sensitivity: Estimate | None
    specificity: Estimate | None
    ppv: Estimate | None
    npv: Estimate | None
    net_benefit: float


@dataclass(frozen=True, eq=False)
class RiskTable(ABC):
    """Entries, each with a predicted `risk` and a weight of `cases` and of `controls`."""

    risk: Floats
    cases: Floats
    controls: Floats

    @abstractmethod
    def variance(self, of_cases: Floats, of_controls: Floats) -> float:
        """Return the variance of `of_cases @ cases + of_controls @ controls`."""

    @abstractmethod
    def bins(self) -> Ints:
        """Return each entry's point on a calibration plot, in rising order of risk."""

    def known(self, values: Floats) -> Floats:
        """Return each entry's value, or the mean of those whose outcomes are counted together."""
        return values

    @property
    def prevalence(self) -> float:
        return float(np.clip(self.cases.sum() / (self.cases + self.controls).sum(), 0, 1))

    def auroc(self) -> Estimate:
        value, *derivatives = weighted_auroc(ranks(self.risk), self.cases, self.controls)
        return Estimate.normal(value, self.variance(*derivatives))

    def mean(self, of_cases: Floats, of_controls: Floats) -> Estimate:
        """Return the mean of a figure from 0 to 1, given its values for cases and for controls."""
        rows = (self.cases + self.controls).sum()
        value = float(of_cases @ self.cases + of_controls @ self.controls) / rows
        variance = self.variance((of_cases - value) / rows, (of_controls - value) / rows)
        return Estimate.normal(value, variance)

    def brier_score(self) -> Estimate:
        return self.mean((1 - self.risk) ** 2, self.risk**2)

    def quantile(self, level: float) -> float:
        """Return the risk that this share of the records stay below."""
        sizes = self.cases + self.controls
        return float(np.quantile(self.risk, level, weights=sizes, method="inverted_cdf"))

    def decision(self, threshold: float) -> Decision:
        """Return the sensitivity, specificity, predictive values and net benefit.

        Example:
            >>> risk, died = np.array([0.1, 0.2, 0.6, 0.9]), np.array([0, 1, 0, 1])
            >>> RecordRisks.of(risk, died > 0, np.arange(4)).decision(0.15).specificity.value
            0.5
        """
        up = (self.risk >= threshold).astype(float)
        down, everyone, nobody = 1 - up, np.ones_like(up), np.zeros_like(up)
        return Decision(
            threshold,
            flagged=self._share((up, up), (everyone, everyone)),
            sensitivity=self._share((up, nobody), (everyone, nobody)),
            specificity=self._share((nobody, down), (nobody, everyone)),
            ppv=self._share((up, nobody), (up, up)),
            npv=self._share((nobody, down), (down, down)),
            net_benefit=float(self.net_benefit(np.array([threshold]))[0]),
        )

    def net_benefit(self, thresholds: Floats) -> Floats:
        order = np.argsort(-self.risk)
        flagged = np.searchsorted(-self.risk[order], -thresholds, "right")
        true, false = (np.r_[0, own[order].cumsum()] for own in (self.cases, self.controls))
        gained = true[flagged] - false[flagged] * thresholds / (1 - thresholds)
        return np.asarray(gained / (true[-1] + false[-1]))

    def points(self) -> list[tuple[float, Estimate]]:
        """Return the mean risk and the observed rate of each bin that holds enough records."""
        bins, sizes, found = self.bins(), self.cases + self.controls, []
        for inside in ((bins == each).astype(float) for each in np.unique(bins)):
            if observed := self._share((inside, 0 * inside), (inside, inside)):
                found.append((float(np.average(self.risk, weights=inside * sizes)), observed))
        return found

    def slope(self) -> Estimate | None:
        """Return the slope of a logistic regression on the predicted log odds. It should be 1."""
        logits = self._logits
        terms = np.column_stack([np.ones_like(logits), logits - logits.mean()])
        return self._last_coefficient(terms, logits, start=1)

    def intercept(self) -> Estimate | None:
        """Return its intercept with the slope held at 1. Below 0, the risks are too high."""
        return self._last_coefficient(np.ones((len(self.risk), 1)), self._logits, start=0)

    @property
    def _logits(self) -> Floats:
        return np.asarray(special.logit(self.risk).clip(-LARGEST_LOGIT, LARGEST_LOGIT))

    def _last_coefficient(self, terms: Floats, offset: Floats, start: float) -> Estimate | None:
        """Solve the score equations, weighted by what is `known`, with a sandwich variance."""
        weights = np.column_stack([self.known(each) for each in terms.T])
        sizes = self.cases + self.controls
        solved = np.zeros(terms.shape[1])
        for _ in range(NEWTON_STEPS):
            risk = special.expit(offset + terms @ solved)
            hessian = weights.T @ (terms * (sizes * risk * (1 - risk))[:, None])
            if not np.linalg.det(hessian) >= 1e-6:
                return None
            step = np.linalg.solve(hessian, weights.T @ (self.cases - sizes * risk))
            if (length := np.sqrt(np.square(terms @ step).mean())) < 1e-8:
                break
            solved += step / max(1, length)
        else:
            return None
        influence, mean = weights @ np.linalg.inv(hessian)[-1], self.known(risk)
        variance = self.variance(influence * (1 - mean), -influence * mean)
        return Estimate.normal(start + solved[-1], variance, (-math.inf, math.inf))

    def _share(self, part: tuple[Floats, Floats], whole: tuple[Floats, Floats]) -> Estimate | None:
        """Return a ratio of two sums, each given by its weights for cases and for controls.

        The interval is Agresti and Coull's, widened for repeated patients and for noise.
        """
        some, total = (float(a @ self.cases + b @ self.controls) for a, b in (part, whole))
        if total <= math.sqrt(self.noise(*whole)) * Z95 or total < 1:
            return None
        value = min(max(some / total, 0), 1)
        middle = (value * total + 2) / (total + 4)
        spread = self.variance(part[0] - middle * whole[0], part[1] - middle * whole[1])
        half = Z95 * math.sqrt(max(spread / (total + 4), middle * (1 - middle)) / (total + 4))
        return Estimate(value=value, low=max(middle - half, 0), high=min(middle + half, 1))

    def noise(self, of_cases: Floats, of_controls: Floats) -> float:
        """Return the part of `variance` that is not from sampling."""
        return 0.0


@dataclass(frozen=True, eq=False)
class RecordRisks(RiskTable):
    """An entry for each labelled record. `patients` numbers each one's patient."""

    patients: Ints

    @classmethod
    def of(cls, risk: Floats, case: Bools, patients: Ints, weights: Floats | float = 1.0) -> Self:
        """`weights` may make up for records that were censored."""
        return cls(risk, weights * case, weights * ~case, patients)

    def variance(self, of_cases: Floats, of_controls: Floats) -> float:
        terms = of_cases * self.cases + of_controls * self.controls
        return variance_by_patient(terms, self.patients)

    def bins(self) -> Ints:
        return tenths(self.risk)


@dataclass(frozen=True, eq=False)
class BandRisks(RiskTable):
    """Noisy counts by band of the score, each spread over as many entries.

    Within a band, cases are taken to lie as the predicted risks say.

    Attributes:
        parts: (2, bands, entries), the share that each has of its band's cases and of its controls.
        covariance: Of the bands' cases and then their controls, from sampling and from noise.
    """

    parts: Floats
    covariance: Floats

    @classmethod
    def of(cls, risk: Floats, counts: Floats, covariance: Floats) -> Self:
        """Return it from (bands, entries) risks, and the bands' cases and then their controls."""
        risk = risk.clip(1e-9, 1 - 1e-9)
        parts = np.array([own / own.sum(axis=1, keepdims=True) for own in (risk, 1 - risk)])
        cases, controls = (counts.reshape(2, -1, 1) * parts).reshape(2, -1)
        return cls(risk.ravel(), cases, controls, parts, covariance)

    def variance(self, of_cases: Floats, of_controls: Floats) -> float:
        weights = np.reshape([of_cases, of_controls], self.parts.shape)
        by_band = (weights * self.parts).sum(axis=2).ravel()
        return max(float(by_band @ self.covariance @ by_band), 0)

    def noise(self, of_cases: Floats, of_controls: Floats) -> float:
        sampling = of_cases**2 @ self.cases + of_controls**2 @ self.controls
        return max(self.variance(of_cases, of_controls) - float(sampling), 0)

    def bins(self) -> Ints:
        """Whole bands make up tenths of the rows, or fifths if there are few cases."""
        sizes, bins = self.known(self.cases + self.controls), BANDS
        if self.cases.sum() < CASES_FOR_TENTHS:
            bins //= 2
        place = self.known(sizes.cumsum() - sizes / 2) / sizes.sum()
        return ranks(np.minimum(bins * place, bins - 1).astype(int))

    def known(self, values: Floats) -> Floats:
        bands, entries = self.parts.shape[1:]
        return np.asarray(values.reshape(bands, entries).mean(axis=1).repeat(entries))


def decision_rows(decisions: list[Decision]) -> list[dict[str, str]]:
    """Return rows of text for a person to read."""

    def shown(share: Estimate | None) -> str:
        return f"{share:.1%}".replace("%", "") if share else "too few"

    return [
        {
            "Threshold": f"{100 * each.threshold:.3g}%",
            "Flagged, %": f"{100 * each.flagged.value:.1f}" if each.flagged else "too few",
            "Sensitivity, %": shown(each.sensitivity),
            "Specificity, %": shown(each.specificity),
            "PPV, %": shown(each.ppv),
            "NPV, %": shown(each.npv),
            "Net benefit": f"{each.net_benefit:z.3f}",
        }
        for each in decisions
    ]
