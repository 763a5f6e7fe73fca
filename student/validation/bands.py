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
        limits: What no score exceeds.
    """

    edges: Floats
    sizes: Floats
    whole: bool = False
    limits: tuple[float, float] = (-np.inf, np.inf)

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
        """(bands + 1,). The outer two go on as the last standard deviation before them did."""
        normal = special.ndtri(self.shares.cumsum()[:-1].clip(RARE, 1 - RARE))
        outer, outwards = self.edges[[0, -1]], np.array([-1, 1])
        inner = np.interp(normal[[0, -1]] - outwards, normal, self.edges)
        reach = TAIL * np.abs(outer - inner) / (outwards * normal[[0, -1]]).clip(1)
        low, high = outer + outwards * reach.clip(1 if self.whole else 1e-9)
        return np.asarray(np.r_[low, self.edges, high].clip(*self.limits))

    @property
    def points(self) -> Floats:
        """(bands, POINTS): scores that stand for equal parts of each band."""
        ends = self.ends
        points = ends[:-1, None] + np.outer(np.diff(ends), (np.arange(POINTS) + 0.5) / POINTS)
        return np.asarray(points.round() if self.whole else points)

    def surveyed(self, counts: Floats, noise: float) -> Self:
        """Return it with the sizes that noisy `counts` show.

        They are `shrunk` towards the shape of any earlier sizes.
        """
        if not self.sizes.any():
            sizes = believed(counts, noise)
            tails = np.minimum(np.convolve(sizes, [1, 0, 1], "same") / 20, noise / 2)
            return replace(self, sizes=np.where(sizes, sizes, tails))
        expected = self.shares * max(counts @ self._possible, noise)
        return replace(self, sizes=shrunk(counts, expected, noise, 0.1) * self._possible)

    def regridded(self) -> Self:
        """Return bands that are evenly spaced in normal scores, with their expected sizes.

        Within a band, normal scores are taken to rise evenly, so a wide one in a tail thins out.
        """
        ends, normal = self.ends, special.ndtri(np.r_[0, self.shares.cumsum()].clip(RARE, 1 - RARE))
        edges = np.interp(np.linspace(*NORMAL_RANGE, len(self.edges)), normal, ends)
        if self.whole:
            edges = np.r_[edges[0].round() - 1, np.floor(edges[1:-1]), edges[-1].round()] + 0.5
        edges = edges.astype(np.float32).astype(float)
        shares = np.diff(np.r_[0, special.ndtr(np.interp(edges, ends, normal)), 1]).clip(1e-5)
        finer = replace(self, edges=edges)
        return replace(finer, sizes=self.sizes.sum() * shares * finer._possible)

    def within(self, low: float, high: float, noise: float) -> Self:
        """Return it with these limits, if the rows beyond them could be noise alone."""
        inside = (np.r_[self.edges, np.inf] > low) & (np.r_[-np.inf, self.edges] < high)
        if self.sizes @ ~inside > min(CLEAR * noise, self.sizes @ inside):
            return self
        return replace(self, sizes=self.sizes * inside, limits=(low, high))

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

    @property
    def _possible(self) -> Bools:
        return np.asarray(np.r_[True, np.diff(self.edges) > 0, True])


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
