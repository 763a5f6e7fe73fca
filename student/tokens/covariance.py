"""The covariance of thousands of sparse features, from their frequencies and a small pool."""

import numpy as np
from scipy import sparse

from protocols.arrays import Floats, Ints
from student.graded.sparse_posterior import REACH

#: The pool's correlations of a token, or a dense feature, count for half if so many patients have it.
HALF_TRUSTED, DENSE_HALF_TRUSTED = 150, 30
PRIOR_ROWS = 3  # the weight of its level's usual value, in the estimate of one token's
LEAST_VARIANCE = 0.05  # of a token's mean square


class Covariance:
    """C = SᵀS + Tᵀ diag(rest) T, where S is the centred pool with each column shrunk by its trust.

    What the pool cannot show of a rare token is taken to grow with the size of a record's bag. The
    rest is independent, but T adds a code's own to each of its prefixes.

    Args:
        dense: (rows, axes), the pool's centred dense features. They come first.
        bag: (rows, tokens), the pool's.
        means: Each token's mean at the hospitals.
        holders: How many of the pool's patients have each token.
        levels: Each token's, numbered from 0.
        parts: (tokens, tokens), with a 1 where the first is known to give the second.

    Attributes:
        means, squares, variances: Of every feature, at the hospitals.
        reach: The most that its weight may move in a round, and its largest prior deviation.
    """

    def __init__(
        self,
        dense: Floats,
        bag: sparse.csr_array,
        *,
        means: Floats,
        holders: Ints,
        levels: Ints,
        parts: sparse.csr_array,
    ) -> None:
        rows, none = len(dense), np.zeros(dense.shape[1])
        sums, sums_of_squares = bag.sum(axis=0), bag.power(2).sum(axis=0)
        usual = ((np.bincount(levels, sums_of_squares) + 1) / (np.bincount(levels, sums) + 1))[
            levels
        ]
        squares = means * (sums_of_squares + PRIOR_ROWS * usual) / (sums + PRIOR_ROWS)
        variances = np.maximum(squares - means**2, LEAST_VARIANCE * squares)
        seen = (sums_of_squares / rows - (sums / rows) ** 2).clip(1e-12)
        trust = np.sqrt(np.minimum(1, variances / seen) * holders / (holders + HALF_TRUSTED))
        dense_trust, spreads = rows / (rows + DENSE_HALF_TRUSTED), dense.var(axis=0)
        sizes, shown = bag.sum(axis=1) + 1e-9, trust * sums / rows
        # Two more dense columns centre the bag, and add what follows from each record's size.
        relative = (sizes - sizes.mean()) / max(sizes.mean(), means.sum())
        self._low = np.column_stack([np.ones(rows), relative]) / rows**0.5
        self._loadings = np.array([np.r_[none, -shown], np.r_[none, means - shown]])
        self._dense = dense * (dense_trust / rows) ** 0.5
        self._bag = sparse.csr_array(bag * (trust / rows**0.5))
        self._transposed = self._bag.T.tocsr()
        rest = (variances - trust**2 * seen).clip(0)
        # A prefix's codes cannot bring it more than it has.
        parts = sparse.csr_array(parts * np.sqrt(rest / np.maximum(rest @ parts, rest + 1e-12)))
        self._rest = np.r_[spreads * (1 - dense_trust), rest - rest @ parts.power(2)]
        self._parts = sparse.csr_array(sparse.block_diag([np.zeros((len(none),) * 2), parts]))
        self._wholes = self._parts.T.tocsr()
        self.means, self.squares = np.r_[none, means], np.r_[spreads, squares]
        self.variances = np.r_[spreads, variances]
        self.reach = REACH / np.r_[np.sqrt(spreads), np.ones(len(means))]

    def __matmul__(self, weights: Floats) -> Floats:
        axes = self._dense.shape[1]
        scores = self._dense @ weights[:axes] + self._bag @ weights[axes:]
        scores += self._low @ (self._loadings @ weights)
        product = np.concatenate([scores @ self._dense, self._transposed @ scores])
        own = self._rest * (weights + self._parts @ weights)
        return np.asarray(product + scores @ self._low @ self._loadings + own + self._wholes @ own)
