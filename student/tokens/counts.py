"""Which buckets of tokens the hospitals have enough of, from noisy counts and the pool."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from learners.tokens import TokenInputs, query_products
from protocols.arrays import Floats, Ints
from protocols.study.methods.tokens import TokenCounts, TokenRequest

LEAST_HOLDERS = 3  # of the pool's patients, before anything that is sent follows from a token
COMMON = 0.015  # Tokens that are commoner than this get less of the counts' precision.
CONSTANT_QUERY, USUAL_LENGTH = 0.15, 1.15
CLEAR_DEVIATIONS = 3
POOL_ERROR = 0.5  # by which a token's frequency in the pool may differ, beyond sampling


@dataclass(frozen=True)
class TokenPool:
    """Some `rows` of the pool's `inputs`, and the patient of each, numbered from 0."""

    inputs: TokenInputs
    rows: Ints
    patients: Ints

    def bag(self, buckets: Ints, checks: int = 1) -> sparse.csr_array:
        return self.inputs.among(buckets, self.rows, checks)

    def by_patient(self, parts: sparse.csr_array, weights: Floats) -> sparse.csr_array:
        """Return each patient's weighted sum of their rows' parts."""
        return sparse.csr_array((weights, (self.patients, np.arange(len(self.rows))))) @ parts

    def holders(self, bag: sparse.csr_array) -> Ints:
        """Return how many patients have each column of a bag."""
        own = self.by_patient(bag, np.ones(len(self.rows)))
        return np.bincount(own.indices, minlength=bag.shape[1])

    def norms(self, left: Floats, right: sparse.csr_array, order: int) -> Floats:
        """Return the norm of each patient's sum of their rows' outer products."""
        powers = sum(abs(self.by_patient(right, own)).power(order).sum(axis=1) for own in left.T)
        return np.asarray(powers ** (1 / order))


class Frequencies(NamedTuple):
    """Some rising `buckets`, and the `means` of their weights in the hospitals' rows."""

    buckets: Ints
    means: Floats


def counts_request(pool: TokenPool, step: TokenCounts, buckets: Ints) -> TokenRequest:
    """Ask for the counts of some buckets."""
    bag, ones = pool.bag(buckets), np.ones((len(pool.rows), 1))
    means = np.where(pool.holders(bag) >= LEAST_HOLDERS, bag.mean(axis=0), 0)
    queries = (1 + means / COMMON) ** -0.5
    queries *= USUAL_LENGTH / max(bag.power(2).mean(axis=0) @ queries**2, 1) ** 0.5
    products, _ = query_products(CONSTANT_QUERY * ones, bag, queries)
    scale = 1 / max(float(np.median(pool.norms(ones, products, step.norm))), 1)
    return TokenRequest(buckets, queries, np.array([[CONSTANT_QUERY]]), np.array([scale]))


def counted_means(
    step: TokenCounts, asked: TokenRequest, sums: Floats, variance: float
) -> tuple[Floats, Floats]:
    """Return (buckets, checks) means from a release, and each bucket's variance of their noise."""
    rows = max(sums[0, 0], CLEAR_DEVIATIONS * variance**0.5) / asked.axes.item()
    counts = sums[0, 1:].reshape(-1, step.checks)[: len(asked.buckets)]
    scales = rows * asked.queries.astype(float)
    return counts / scales[:, None], variance / scales**2


def frequent(pool: TokenPool, counted: Floats, variances: Floats, most: int) -> Frequencies:
    """Return at most so many buckets, which the pool has or whose counts stand clear of the noise."""
    bag = pool.bag(np.arange(len(counted)))
    seen, shared = bag.mean(axis=0), pool.holders(bag) >= LEAST_HOLDERS
    larger = np.maximum(seen, counted).clip(1e-9)
    errors = larger / len(pool.rows) + (POOL_ERROR * larger) ** 2
    means = np.average([counted, seen], 0, [1 / variances, 1 / errors])
    means[~(shared | (counted > CLEAR_DEVIATIONS * np.sqrt(variances)))] = 0
    kept = np.sort(np.argsort(-means, kind="stable")[: min(most, (means > 1e-9).sum())])
    return Frequencies(kept, means[kept])
