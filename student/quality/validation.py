"""A yes-or-no outcome's quality, from noisy counts over patients whom no teacher saw."""

import math

import numpy as np

from protocols.arrays import Floats, Ints
from protocols.records.check.mistakes import banded_auroc
from student.quality.quality import MIN_PER_CLASS, Estimate, Quality
from student.quality.risk_table import CALIBRATION_BINS, BandRisks

RESAMPLES = 1_000


def redrawn(counts: Floats, noise: Floats, generator: np.random.Generator) -> Floats:
    """Return many tables like `counts`, with both the rows in each cell and its `noise` redrawn."""
    expected = counts.clip(0)
    sampling = generator.poisson(expected, (RESAMPLES, *counts.shape)) - expected
    return np.asarray(renoised(counts, noise, generator) + sampling)


def renoised(counts: Floats, noise: Floats, generator: np.random.Generator) -> Floats:
    """Return many tables like `counts`, of the same rows under other draws of the `noise`."""
    return np.asarray(counts + generator.normal(0, np.sqrt(noise), (RESAMPLES, *counts.shape)))


def resampled_estimate(
    value: Floats | float, resampled: Floats, *, limits: tuple[float, float] = (0, 1)
) -> Estimate:
    """Return a figure within `limits`, with the interval of its `resampled` values."""
    middle, low, high = np.clip([value, *np.nanquantile(resampled, [0.025, 0.975])], *limits)
    return Estimate(value=middle, low=low, high=high)


def banded_quality(
    head: str,
    counts: Floats,
    noise: Floats,
    typical: tuple[Floats, Ints],
    generator: np.random.Generator,
) -> Quality:
    """Return the quality that (bands, 2) `counts` of rows without and with the outcome show.

    `noise` is each column's variance, and `typical` holds typical records' risks and bands.
    """
    rows = max(0, round(counts.sum()))
    if (counts.sum(axis=0) < MIN_PER_CLASS + 2 * math.sqrt(len(counts)) * np.sqrt(noise)).any():
        return Quality(head=head, rows=rows)
    risk, band = typical
    in_pool = np.bincount(band, minlength=len(counts)).clip(1)
    predicted = np.bincount(band, risk, len(counts)) / in_pool
    tables, sizes = (counts, redrawn(counts, noise, generator)), counts.sum(axis=1)
    bins = np.array_split(np.arange(len(counts)), min(CALIBRATION_BINS, len(counts)))
    binned = np.array([[sizes[b].sum(), sizes[b] @ predicted[b], counts[b, 1].sum()] for b in bins])
    return Quality(
        head=head,
        rows=rows,
        auroc=resampled_estimate(*(banded_auroc(c[..., 1], c[..., 0]) for c in tables)),
        predicted=float(np.clip(sizes @ predicted / rows, 0, 1)),
        observed=resampled_estimate(*(c[..., 1].sum(-1) / c.sum((-1, -2)) for c in tables)),
        calibration_error=float(np.abs(binned[:, 1] - binned[:, 2]).sum() / rows),
        curve=(binned[:, 1:] / binned[:, :1].clip(1)).clip(0, 1).tolist(),
        risks=BandRisks.of(risk, band, *((c[..., 1], c[..., 0]) for c in tables)),
    )
