"""Tables of outcome counts by band of the student's score."""

from dataclasses import dataclass

import numpy as np

from protocols.arrays import Floats


@dataclass(frozen=True)
class CountTable:
    """One group's noisy counts, in rows.

    Attributes:
        counts: (heads, bands, cells), sums of the outcome's `counts`.
        variance: (heads, cells), of the noise on each count.
        edges: (heads, bands − 1), the scores between the bands.
        degrees_of_freedom: Each head's effective number of weights that were fitted to these very rows.
        baseline: What the request was sent. Counts by band of a number's errors are in its units.
        absent: The places in the roster of the hospitals that it does not count.
    """

    counts: Floats
    variance: Floats
    edges: Floats
    degrees_of_freedom: Floats | float = 0.0
    baseline: Floats | None = None
    absent: tuple[int, ...] = ()


def rows_in(counts: Floats) -> float:
    """Return how many rows lie behind (heads, cells) sums of an outcome's `counts`."""
    return float(counts.sum(axis=1).mean())


def equal_edges(scores: Floats, bands: int, weights: Floats | None = None) -> Floats:
    """Return (heads, bands − 1) edges of bands with equal shares of the rows, or of `weights`."""
    weights = np.ones_like(scores) if weights is None else weights
    levels = np.arange(1, bands) / bands
    edges = np.quantile(scores, levels, axis=0, weights=weights, method="inverted_cdf")
    return np.asarray(edges.T, np.float32).reshape(scores.shape[1], bands - 1)


def matched_to_bands(scores: Floats, edges: Floats, sizes: Floats, deviation: float) -> Floats:
    """Return one head's `scores`, moved and stretched to fill the bands as the hospitals' rows do.

    `sizes` are the noisy rows in each band. A difference is believed as far as it stands clear of
    their noise's `deviation`.
    """
    if not edges.size:
        return scores
    sizes = sizes.clip(0) + 1e-9
    seen = (np.cumsum(sizes)[:-1] / sizes.sum()).clip(0.01, 0.99)
    own = (scores[:, None] <= edges).mean(axis=0)
    noise = len(sizes) * (deviation / sizes.sum()) ** 2 / 2
    trust = max(0, 1 - noise / (np.square(seen - own).mean() + 1e-12))
    there = np.quantile(scores, (own + trust * (seen - own)).clip(0, 1))
    if not (trust and there.std() > 0 and edges.std() > 0):
        return scores
    stretch = np.clip(edges.std() / there.std(), 0.5, 2)
    return np.asarray(edges.mean() + stretch * (scores - there.mean()))
