"""What sums of martingale residuals say: how to correct the risks, and whether hazards are proportional.

A life table by band of risk leaves the noise of many cells on a level of risk, and has to guess from
the pool where in a band its rows lie. Observed less expected events have neither fault.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import special

from protocols.arrays import Floats
from protocols.outcomes.life_table import TINY
from protocols.outcomes.survival import Survival, time_text
from protocols.study.methods.hazards import CURVE_POINTS, KNOTS, HazardRequest
from student.calibration import Calibration
from student.least_squares import least_squares
from student.quality.estimate import Z95
from student.tasks.life_table import LifeCounts

RISK_WEIGHT, TREND_WEIGHT = 0.85, 0.55  # Together they give an event a norm of about 1.
OUTER_KNOT = 0.07  # the share of the events beyond the first knot, and beyond the last
LARGEST_VALUE = 1.3  # of a column, in standard deviations
CURVE_REACH = 3.0  # how far the curves go beyond the typical scores
# How far a life table's calibration may be out: in its level, its log slope and its bend.
DEVIATIONS = np.array([0.2, 0.1, 0.08])
# Changes in a log hazard ratio: one too small to matter, and one that a test should not miss.
HARMLESS_CHANGE, LARGEST_MISSED = math.log(1.1), math.log(1.5)
WIDEST = math.log(100)  # of an interval that is worth showing
SCORE = "the student's score"


class Trends(NamedTuple):
    """Log hazard ratios after the time `split`, less those before it, for a standard deviation more.

    The first is for the student's own score, and the rest are for the `columns`. Each is the score
    statistic of Grambsch and Therneau 1994, over its information.
    """

    split: float
    columns: Sequence[str]
    changes: Floats
    errors: Floats

    @property
    def changing(self) -> list[str]:
        """What changes by enough to matter, and clearly so after Bonferroni's correction."""
        least = np.maximum(-special.ndtri(0.025 / len(self.errors)) * self.errors, HARMLESS_CHANGE)
        return list(compress([SCORE, *self.columns], np.abs(self.changes) > least))

    @property
    def verdict(self) -> str:
        when = f"before and after the time {time_text(self.split)}"
        if self.changing:
            *others, last = self.changing
            which = f"effect of {last} differs"
            if others:
                which = f"effects of {', '.join(others)} and {last} differ"
            return (
                f"The hazards do not look proportional: the {which} {when}. A hazard ratio is then "
                "an average over the follow-up, and risks are calibrated best at the last horizon."
            )
        if Z95 * np.median(self.errors) > LARGEST_MISSED:
            return "There are too few events, at this budget, to tell whether hazards are proportional."
        return f"The hazards look proportional: no effect below differs clearly {when}."

    @property
    def rows(self) -> list[dict[str, str]]:
        ends = self.changes[:, None] + self.errors[:, None] * [0, -Z95, Z95]
        return [
            {"Effect of": name, "Late over early": "{:.2f} ({:.2f} to {:.2f})".format(*np.exp(own))}
            for name, own in zip([SCORE, *self.columns], ends, strict=True)
            if own[2] - own[0] < WIDEST
        ]


class Residuals:
    """Asks for the sums, and reads them.

    Args:
        scores: (rows, heads), of records like the hospitals'.
        features: (rows, features), of the same records.
        counts: The hospitals' life table.
    """

    def __init__(
        self, calibration: Calibration, scores: Floats, features: Floats, counts: LifeCounts
    ) -> None:
        self._kind: Survival = counts.kind
        self._calibration, self._scores, self._counts = calibration, scores, counts
        self._design = np.column_stack([np.ones(len(features)), features])
        self._logits = _logits(calibration, scores)
        cumulative = np.reshape(calibration.baseline, (scores.shape[1], -1))
        self._hazards = np.diff(cumulative, prepend=0)
        table = replace(self._kind.life_table(counts.totals), hazards=self._hazards)
        chances = table.chances(self._logits)[0][:, 0] + TINY
        # (rows, bands): how many of the hospitals' events each record stands for.
        self._events = chances * max(counts.totals[0, : self._kind.bands].sum(), 1) / chances.sum()

    def request(self, directions: Floats, most_rows: int) -> HazardRequest:
        """`directions` are (features, columns), and each gives a standard deviation of 1."""
        kind, events, scores = self._kind, self._events, self._scores
        grid = np.linspace(scores.min(0) - CURVE_REACH, scores.max(0) + CURVE_REACH, CURVE_POINTS)
        levels, weights = np.linspace(OUTER_KNOT, 1 - OUTER_KNOT, KNOTS), events.sum(axis=1)
        knots = np.quantile(self._logits[:, 0], levels, weights=weights, method="inverted_cdf")
        through = events.sum(axis=0).cumsum() / events.sum()
        split = int(np.abs(through[:-1] - 0.5).argmin())
        end = max(int(np.searchsorted(through, 0.99)), split + 1)
        signs = np.array([through[split] - through[end], through[split]])
        values = self._design[:, 1:] @ directions
        centres = np.average(values, axis=0, weights=weights)
        upwards = np.where(centres < values.mean(axis=0), -1, 1)
        return HazardRequest(
            scores=grid.T,
            logits=_logits(self._calibration, grid).T,
            hazards=self._hazards,
            knots=knots + 1e-3 * np.arange(KNOTS),
            ends=kind.edges[[split + 1, end + 1]],
            signs=signs / np.abs(signs).max(),
            queries=np.vstack([-centres, directions]) * upwards / LARGEST_VALUE,
            weights=np.array([RISK_WEIGHT, TREND_WEIGHT / math.sqrt(1 + len(centres))]) / most_rows,
        )

    def corrected(
        self, asked: HazardRequest, sums: Floats, variance: float, degrees_of_freedom: float
    ) -> Calibration:
        """Return the calibration under which the sums by risk are what they should be.

        That is not quite 0. By Stein's lemma, each of the `degrees_of_freedom` that were fitted to
        these very rows adds 1 to the sum of residual times score.
        """
        kind, logits, calibration = self._kind, self._logits, self._calibration
        scores, events = self._scores[:, 0], self._events
        centred = scores - np.average(scores, weights=events.sum(axis=1))
        optimism = degrees_of_freedom / (events.sum(axis=1) @ centred**2 + TINY)
        flattered = centred * min(optimism, calibration.slope[0]) - logits[:, 0]
        # An event moves the risk from what was left of it to 1.
        middles = (kind.edges[:-1] + kind.edges[1:]) / 2
        left = np.column_stack(
            [
                kind.risk_from(logits, self._hazards, np.full(len(logits), at))
                for at in [0, *middles]
            ]
        )
        moved = (events * (1 - left[:, 1:])) @ (middles < kind.horizons[-1])
        response = moved[:, None] * asked.risk_weights(logits, left[:, 0])

        def misfit(changes: Floats) -> Floats:
            expected = (_changed(calibration, changes).curve(0, scores) + flattered) @ response
            return np.append((sums[:KNOTS] - expected) / math.sqrt(variance), changes / DEVIATIONS)

        return _changed(calibration, least_squares(misfit, np.zeros(len(DEVIATIONS)), limit=1))

    def trends(
        self, asked: HazardRequest, sums: Floats, variance: float, sample: float, names: list[str]
    ) -> Trends:
        """`sums` and their `variance` are scaled up from the `sample` of the patients who were asked."""
        kind, values = self._kind, self._design @ asked.queries
        early, whole = (
            self._events[:, kind.edges[1:].astype(np.float32) <= end].sum(axis=1)
            for end in asked.ends
        )
        (before, after), along = asked.signs, np.column_stack([self._logits[:, 0], values])
        along = (along - whole @ along / whole.sum()) / along.std(axis=0).clip(TINY)
        weights = asked.trend_weights(kind, self._logits, values)
        squares = before**2 * early + after**2 * (whole - early)
        information = (squares @ (weights * along) / (after - before)).clip(TINY)
        errors = np.sqrt(squares @ weights**2 / sample + variance)
        split = float(kind.edges[np.abs(kind.edges - asked.ends[0]).argmin()])
        return Trends(split, names, sums[KNOTS:] / information, errors / information)


def _logits(calibration: Calibration, scores: Floats) -> Floats:
    return np.column_stack([calibration.curve(head, own) for head, own in enumerate(scores.T)])


def _changed(calibration: Calibration, changes: Floats) -> Calibration:
    """Return it with the event's level, log slope and bend changed."""
    level, slope, bend = np.outer(changes, np.eye(1, len(calibration.slope)))
    moved = {
        "intercept": calibration.intercept + level,
        "slope": calibration.slope * np.exp(slope),
        "bend": (calibration.bend + bend).clip(-0.9, 0.9),
    }
    return calibration.model_copy(update={name: tuple(own.tolist()) for name, own in moved.items()})
