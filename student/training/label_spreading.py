"""Class votes on a pool that falls into clusters, as images of several classes do.

Teachers are asked about the centres of the pool's spectral clusters. A kernel regression carries
their votes to every record, and random walks among similar records then correct single mistakes.
"""

import numpy as np
from scipy import linalg, special

from learners.neighbours import NeighbourGraph, nearest_among, unit_rows
from protocols.arrays import Floats, Ints
from protocols.records.encode.study import Encoding
from protocols.records.outcome import Outcome

SPECTRAL_AXES, SPECTRAL_STEPS = 64, 20
VOTES_PENALTY, PENALTY_PER_NOISE = 0.1, 25.0
SHARPNESS = 10.0
KMEANS_STEPS = 4
ONWARD, WALK_STEPS = 0.75, 30


def clustered(outcome: Outcome, encoding: Encoding) -> bool:
    """Return whether labels can be spread: images of several classes fall into clusters."""
    return bool(encoding.images) and len(outcome.heads) > 1 and not outcome.separate_outputs


class Clusters:
    """The structure of the pool's (rows, features).

    Attributes:
        places: (rows, axes), in which rows are close if short walks on the graph join them. They
            are random mixtures of the graph's leading eigenvectors (Lin and Cohen 2010).
    """

    def __init__(self, features: Floats, generator: np.random.Generator) -> None:
        self._graph = NeighbourGraph(features)
        start = generator.standard_normal((len(features), SPECTRAL_AXES), np.float32)
        self.places = self._graph.smoothed(start, 1, SPECTRAL_STEPS)
        self.places -= self.places.mean(axis=0)
        # The kernel is the mean of two cosines, of which the second stresses the leading features.
        leading = unit_rows(features * features.var(axis=0))
        self._kernel_root = np.hstack([unit_rows(features), leading]) / np.float32(np.sqrt(2))

    def spread(self, asked: Ints, fractions: Floats, noise: float) -> Floats:
        """Return (rows, classes) probabilities for the whole pool.

        Args:
            asked: The rows that teachers voted on.
            fractions: (asked, classes), the share of the teachers that chose each class.
            noise: The variance of each of those.
        """
        own = self._kernel_root[asked].astype(float)
        centred, penalty = (
            fractions - 1 / fractions.shape[1],
            VOTES_PENALTY + PENALTY_PER_NOISE * noise,
        )
        weights = linalg.solve(
            own.T @ own + penalty * np.eye(own.shape[1]), own.T @ centred, assume_a="pos"
        )
        guesses = special.softmax(SHARPNESS * (self._kernel_root @ weights), axis=1)
        return self._graph.smoothed(guesses, ONWARD, WALK_STEPS)


def typical(features: Floats, count: int, generator: np.random.Generator) -> Ints:
    """`count` different rows, each the nearest to the centre of a cosine k-means cluster.

    Teachers agree more on a typical record, and its label speaks for its neighbours.
    """
    if count >= len(features):
        return np.arange(len(features))
    units = unit_rows(features)
    order = generator.permutation(len(units))
    centres = units[order[:count]]
    for _ in range(KMEANS_STEPS):
        cluster = nearest_among(units, centres)
        centres = 1e-3 * centres
        np.add.at(centres, cluster, units)
        centres = unit_rows(centres)
    chosen = np.unique(nearest_among(centres, units))
    return np.concatenate([chosen, order[~np.isin(order, chosen)][: count - len(chosen)]])


def least_certain(probabilities: Floats, count: int) -> Ints:
    """The rows whose two likeliest classes are closest."""
    best = np.sort(probabilities, axis=1)[:, -2:]
    return np.argsort(best[:, 1] - best[:, 0], kind="stable")[:count]
