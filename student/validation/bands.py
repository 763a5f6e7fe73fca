"""Bands of a score, which each survey narrows to where the patients are."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from protocols.arrays import Bools, Floats

BANDS = 48
CLEAR = 5.5  # deviations of the noise, above which a count among many empty ones is believed
NORMAL_RANGE = (-2.5, 3.0)  # of the bands' edges. The top is finer, since events gather there.
TAIL = 2.4  # the width of an outer band, in a normal tail's mean excess
RARE = 1e-4  # the share of the rows beyond which a tail is not followed
TINY_RISK = 1e-6
ROUND_STEPS = np.array([0.1, 0.05, 0.01, 0.005, 0.001])[:, None]
POINTS = 8  # that stand for the scores in a band
USUAL_SEPARATION = 1.0  # between cases and controls, in standard deviations of the score
CORNER = 1.5  # the frequency above which the released curves fade
#: The first edges of a column in any unit: up to three for each power of ten, and a band around 0.
ANY_NUMBER = np.r_[
    -(10 ** np.r_[12, 8, 5, 3:-2:11j]), -1e-6, 1e-6, 10 ** np.r_[-4:4:25j, 5, 6, 7, 8, 10, 12]
]
#: Those of a student's score, which is on a logit's scale.
ANY_LOGIT = 2 * np.sinh(np.linspace(-3, 3, BANDS - 1))


@dataclass(frozen=True)
class Bands:
    """How the rows are thought to lie along one score.

    Attributes:
        edges: (bands − 1,), rising. A band includes its upper edge.
        sizes: (bands,), the rows in each. They are all 0 before any survey.
        whole: Whether every score is a whole number.
        risks: Whether every score is from 0 to 1. Rows then spread evenly over a band's log odds.
    """

    edges: Floats
    sizes: Floats
    whole: bool = False
    risks: bool = False

    @property
    def shares(self) -> Floats:
        return np.asarray(self.sizes / self.sizes.sum())

    @property
    def normal_scores(self) -> Floats:
        """(bands,), the standard normal quantile of each band's middle."""
        middles = self.shares.cumsum() - self.shares / 2
        return np.asarray(special.ndtri(middles.clip(RARE, 1 - RARE)))

    @property
    def ends(self) -> Floats:
        """(bands + 1,), the lowest score, the edges and the highest score."""
        return self._scores(self._outline(for_points=True)[1])

    @property
    def points(self) -> Floats:
        """(bands, POINTS): scores that stand for equal parts of each band."""
        ends = self._outline(for_points=True)[1]
        points = ends[:-1, None] + np.outer(np.diff(ends), (np.arange(POINTS) + 0.5) / POINTS)
        return np.asarray(points.round() if self.whole else self._scores(points))

    def surveyed(self, counts: Floats, noise: float) -> Self:
        """Return it with the sizes that noisy `counts` show.

        They are `shrunk` towards the shape of any earlier sizes.
        """
        if not self.sizes.any():
            sizes = believed(counts, noise)
            tails = np.minimum(np.convolve(sizes, [1, 0, 1], "same") / 20, noise / 2)
            return replace(self, sizes=np.where(sizes, sizes, tails))
        expected = self.shares * max(float(counts @ self._possible), noise)
        return replace(self, sizes=shrunk(counts, expected, noise, 0.1) * self._possible)

    def regridded(self) -> Self:
        """Return bands that are evenly spaced in normal scores, with their expected sizes.

        Within a band, normal scores are taken to rise evenly, so a wide one in a tail thins out.
        """
        normal, ends = self._outline(for_points=False)
        edges: Floats = np.interp(np.linspace(*NORMAL_RANGE, len(self.edges)), normal, ends)
        if self.whole:
            edges = np.r_[edges[0].round() - 1, np.floor(edges[1:-1]), edges[-1].round()] + 0.5
        if self.risks:
            edges = _log_odds(_below_round_risks(special.expit(edges)))
        shares = np.diff(np.r_[0, special.ndtr(np.interp(edges, ends, normal)), 1]).clip(1e-5)
        finer = replace(self, edges=self._scores(edges).astype(np.float32).astype(float))
        return replace(finer, sizes=self.sizes.sum() * shares * finer._possible)

    def as_risks(self, noise: float) -> Self:
        """Return it as bands of `risks`, if the rows below 0 and above 1 could be noise alone."""
        inside = (np.r_[self.edges, np.inf] > 0) & (np.r_[-np.inf, self.edges] < 1)
        outside = self.sizes[~inside]
        clear = CLEAR * noise * np.sqrt(np.count_nonzero(outside))
        if outside.sum() > min(clear, self.sizes @ inside):
            return self
        return replace(self, sizes=self.sizes * inside, risks=True)

    def cosines(self, count: int) -> Floats:
        """Return (bands, count): cosines of rising frequency, from the constant on.

        Their argument blends a band's rank among all rows, that among usual cases, and for the sake
        of the tails its normal score.
        """
        normal = self.normal_scores
        place = 0.4 * (special.ndtr(normal) + special.ndtr(normal - USUAL_SEPARATION))
        place += 0.2 * (normal / 6 + 0.5).clip(0, 1)
        return np.asarray(np.cos(np.pi * np.outer(place, np.arange(count))))

    def curves(self, count: int) -> Floats:
        """Return (bands, count): what a row in each band adds. Slow changes get most of its norm."""
        frequency = np.arange(count)
        weights = np.where(frequency, 2, 1) / (1 + (frequency / CORNER) ** 2)
        curves = self.cosines(count) * np.sqrt(weights)
        return np.asarray(curves / np.linalg.norm(curves, axis=1, keepdims=True))

    def _outline(self, *, for_points: bool) -> tuple[Floats, Floats]:
        """Return the (bands + 1,) normal scores of the bands' ends, and the ends on an even scale.

        The outermost bands that hold rows go on as the last standard deviation before them did.
        """
        normal = special.ndtri(np.r_[0, self.shares.cumsum()].clip(RARE, 1 - RARE))
        edges = _log_odds(self.edges) if self.risks else self.edges
        ends, outwards = np.r_[-np.inf, edges, np.inf], np.array([-1, 1])
        first, last = np.flatnonzero(self.sizes)[[0, -1]]
        outer = np.clip([first + 1, last], 1, len(edges))
        slopes = np.abs(ends[outer] - np.interp(normal[outer] - outwards, normal[1:-1], edges))
        depths = outwards * normal[outer]
        reach = slopes * (TAIL / depths.clip(1) if for_points else normal[-1] - depths)
        low, high = ends[outer] + outwards * reach.clip(1 if self.whole else 1e-9)
        return normal, ends.clip(max(low, ends[first]), min(high, ends[last + 1]))

    def _scores(self, even: Floats) -> Floats:
        return np.asarray(special.expit(even) if self.risks else even)

    @property
    def _possible(self) -> Bools:
        return np.asarray(np.r_[True, np.diff(self.edges) > 0, True])


def _log_odds(risks: Floats) -> Floats:
    return np.asarray(special.logit(risks.clip(TINY_RISK, 1 - TINY_RISK)))


def _below_round_risks(edges: Floats) -> Floats:
    """Return each edge just below the roundest risk that is nearer to it than to its neighbours.

    Round thresholds then cut no band, which matters most where many rows have that very risk.
    """
    limits = np.r_[edges[0], (edges[1:] + edges[:-1]) / 2, edges[-1]]
    candidates = np.ceil(limits[:-1] / ROUND_STEPS) * ROUND_STEPS
    near = candidates < limits[1:]
    roundest = candidates[near.argmax(axis=0), np.arange(len(edges))]
    return np.sort(np.where(near.any(axis=0), roundest * (1 - TINY_RISK), edges))


def shrunk(counts: Floats, expected: Floats, noise: Floats | float, least: float) -> Floats:
    """Return noisy counts, moved towards those `expected` as far as the two agree on the whole.

    They are taken to differ by at least the share `least`.
    """
    misses = counts - expected
    relative = max((misses**2 - noise**2).sum() / (expected**2).sum(), least**2)
    prior = np.maximum(relative * expected**2, misses**2 - (3 * noise) ** 2)
    sizes = expected + prior / (prior + noise**2) * misses
    return np.asarray(sizes.clip(np.minimum(expected, noise) / 20))


def believed(counts: Floats, noise: Floats | float) -> Floats:
    """Return positive counts from the first to the last that stand clear of their noise, and else 0.

    Fainter ones count too, if they adjoin a clear one or are clear together. Failing any, the
    clearest does.
    """
    sizes = counts / noise
    threes = np.convolve(sizes, np.ones(3))[1:-1] / np.sqrt(3)
    clear = (sizes > CLEAR) | ((threes > CLEAR) & (sizes > 1))
    first, last = np.flatnonzero(clear)[[0, -1]] if clear.any() else [(threes + sizes).argmax()] * 2
    run = np.cumsum(sizes <= 1)  # A faint count shares its number with the gap before it.
    at = np.arange(len(counts))
    adjoining = (sizes > 1) & ((run == run[first]) | (run == run[last]))
    return np.asarray(counts.clip(noise / 10) * (adjoining | ((first <= at) & (at <= last))))
