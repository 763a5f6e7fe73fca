"""The prior on a head's weights, whose scales are fitted to the evidence (MacKay 1992).

The weights are B θ, for independent components θ ~ N(0, Λ). A component's variance is its first
guess times a scale for all components, one for its kind, and one for its kind in its column. So
features of a kind that does not help are shrunk together, and one strong column can stand out.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from protocols.arrays import Floats, Ints
from protocols.records.encode.table import TableEncoding
from student.graded.repair import Design
from student.tuning import Tuning


@dataclass
class Prior:
    """The first component is the intercept, whose variance is never refitted.

    Attributes:
        basis: B, (weights, components).
        first: Each component's first variance.
        groups: (levels, components), numbering the components that share a scale.
        scales: (levels, components).
        counts: Each level's a, in the log density −a (log f + 1 / f) / 2 of its scales f.
    """

    basis: sparse.csc_array
    first: Floats
    groups: Ints
    scales: Floats
    counts: tuple[float, ...]

    @classmethod
    def of(cls, design: Design, encoding: TableEncoding, tuning: Tuning) -> Self:
        """Return the prior under which the plain features move the logits by about 1 in all."""
        kinds, columns, members = zip(*_components(design, encoding), strict=True)
        component = np.repeat(np.arange(len(kinds)), list(map(len, members)))
        basis = sparse.csc_array((np.ones(len(component)), (np.concatenate(members), component)))
        plain = design.pool[:, 1 : design.pool.shape[1] - design.expansion.size]
        variance = 1 / max(float(np.square(plain).mean(axis=0).sum()), 1)
        added = {
            "knot": tuning.knot_variance,
            "rise": tuning.rise_variance,
            "pair": tuning.pair_variance,
        }
        first = np.array([1, *(variance * added.get(kind, 1) for kind in kinds[1:])])
        kind = pd.factorize(pd.Series(kinds))[0]
        groups = np.stack(
            [kind > 0, kind, np.unique([kind, columns], axis=1, return_inverse=True)[1]]
        )
        return cls(basis, first, groups, np.ones(groups.shape), tuning.prior_counts)

    @property
    def variances(self) -> Floats:
        return np.asarray(self.first * self.scales.prod(axis=0))

    def fit(self, means: Floats, variances: Floats) -> None:
        """Move each scale f one step towards the mode of its posterior, given that of θ.

        The fixed point is f = (Σ f θ² / λ + a) / (Σ γ + a), with sums over the group. γ is the
        share of a component's prior variance λ that the votes have removed.
        """
        gamma = (1 - variances / self.variances).clip(0)
        for f, group, a in zip(self.scales, self.groups, self.counts, strict=True):
            squares = np.bincount(group, f * means**2 / self.variances)
            measured = np.bincount(group, gamma)
            f[1:] = (1 + (squares - measured) / (measured + a))[group[1:]]


def _components(design: Design, encoding: TableEncoding) -> list[tuple[str, int, Ints]]:
    """Return each component's kind, its column, and the coordinates that it moves alike."""
    first = design.pool.shape[1] - design.expansion.size
    known = [(kind, at) for at, column in enumerate(encoding.columns) for kind in column.kinds]
    features = [len(known)] * (first - 1) if design.features is None else design.features
    named = [known[at] if at < len(known) else ("axis", i) for i, at in enumerate(features)]
    parts = [("intercept", -1, np.zeros(1, int))]
    parts += [(kind, column, np.array([at])) for at, (kind, column) in enumerate(named, 1)]
    for feature, knots in design.expansion.splines.items():
        own = first + np.arange(len(knots))
        parts += [("knot", feature, own[at : at + 1]) for at in range(len(own))]
        parts += [("rise", feature, own[at:]) for at in range(1, len(own))]
        first += len(own)
    return parts + [("pair", at, np.array([first + at])) for at in range(design.expansion.pairs)]
