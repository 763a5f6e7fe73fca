"""A linear model of a record's tokens, and of a frozen network's vectors for its notes.

Every value lies on a grid on which sums are exact, so no row's result depends on another row.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from learners.architecture import Weights
from learners.linear.fixed_point import LARGEST, snap_features, snapped_weights
from protocols.arrays import Floats, Ints
from protocols.batches import batches
from protocols.records.encode.tokens import CHECKS, TokenEncoding, notes_in
from protocols.records.images.backbones import TEXT_ENCODERS
from protocols.records.records import Records

BUCKETS, WEIGHTS, DENSE = NAMES = "token buckets", "token weights", "note weights"
PRODUCT_STEPS = 2**12
ROWS_AT_ONCE, MADE_UP_ROWS = 2**14, 64
LONG_RECORD = 2**14  # tokens at each level


def vector_width(tokens: TokenEncoding) -> int:
    """Return how many numbers the frozen network gives for all of a record's notes."""
    return len(tokens.texts) * TEXT_ENCODERS[tokens.encoder][0].width if tokens.encoder else 0


@dataclass(frozen=True)
class TokenInputs:
    """Some records' `bag`, as `TokenEncoding.bag` gives it, and the `vectors` of their notes."""

    bag: sparse.csr_array
    vectors: Floats

    @classmethod
    def of(cls, records: Records, tokens: TokenEncoding, device: str) -> "TokenInputs":
        """They are worked out once, and kept for as long as the records are."""
        if tokens not in records.memo:
            vectors = np.zeros((len(records), 0), np.float32)
            if tokens.encoder:
                from learners.text_encoder import text_encoder  # which imports torch

                encoder = text_encoder(tokens.encoder, tokens.pins, device)
                own = [encoder(notes_in(records, name).to_pylist()) for name in tokens.texts]
                vectors = snap_features(np.hstack(own) * np.float32(encoder.width**0.5))
            records.memo[tokens] = cls(tokens.bag(records), vectors)
        found: TokenInputs = records.memo[tokens]
        return found

    def among(self, buckets: Ints, rows: Ints, checks: int = 1) -> sparse.csr_array:
        """Return some rows' weights in some rising buckets, or in each one's `checks`."""
        own, place = self._placed(buckets, rows)
        kept = np.flatnonzero(place >= 0)
        columns = place[kept] * checks + own.indices[kept] % checks
        entries = (
            own.data[kept].clip(max=LARGEST).astype(float),
            columns,
            kept.searchsorted(own.indptr),
        )
        return sparse.csr_array(entries, (len(rows), len(buckets) * checks))

    def _placed(self, buckets: Ints, rows: Ints) -> tuple[sparse.csr_array, Ints]:
        """Return the rows of the bag, and each entry's place among the buckets, or −1."""
        places, own = np.full(self.bag.shape[1] // CHECKS, -1, np.int32), self.bag[rows]
        places[buckets] = np.arange(len(buckets))
        return own, places[own.indices // CHECKS]


class MadeUpTokens(TokenInputs):
    """Inputs that take as long as real ones could: every token is in a bucket that is asked about.

    The first row is a long record, however few tokens the study calls `usual`.
    """

    @classmethod
    def like(cls, tokens: TokenEncoding, rows: int, generator: np.random.Generator) -> Self:
        size = math.ceil(sum(source.usual for source, _ in tokens.levels))
        ends = LONG_RECORD * len(tokens.levels) + size * np.arange(1 + MADE_UP_ROWS)
        places = generator.integers(tokens.buckets * CHECKS, size=ends[-1], dtype=np.int32)
        entries = np.ones(len(places), np.float32), places, np.r_[0, ends]
        vector = snap_features(generator.standard_normal(vector_width(tokens), np.float32))
        bag = sparse.csr_array(entries, (len(ends), tokens.buckets * CHECKS))
        return cls(bag, np.broadcast_to(vector, (rows, len(vector))))

    def _placed(self, buckets: Ints, rows: Ints) -> tuple[sparse.csr_array, Ints]:
        own, places = super()._placed(buckets, np.where(rows, 1 + rows % MADE_UP_ROWS, 0))
        return own, own.indices % len(buckets) if len(buckets) else places


@dataclass(frozen=True)
class TokenModel:
    """(heads, buckets) `weights` for some rising `buckets`, and `dense` ones for 1 and the vectors."""

    buckets: Ints
    weights: Floats
    dense: Floats

    @classmethod
    def read(cls, learnt: Weights, tokens: TokenEncoding) -> Self:
        """Return the model among learnt arrays, or one of zeros. Raises ValueError on a misfit."""
        heads, width = len(tokens.scores), 1 + vector_width(tokens)
        if learnt.keys().isdisjoint(NAMES):
            return cls(np.zeros(0, int), np.zeros((heads, 0)), np.zeros((heads, width)))
        buckets, weights, dense = (learnt.get(name, np.zeros(())) for name in NAMES)
        shapes = buckets.shape, weights.shape, dense.shape
        size = buckets.size
        if shapes != ((size,), (heads, size), (heads, width)) or not tokens.is_rising(buckets):
            raise ValueError("These weights do not fit the study's tokens.")
        return cls(buckets.astype(int), snapped_weights(weights), snapped_weights(dense))

    @property
    def arrays(self) -> Weights:
        own = self.buckets, self.weights, self.dense
        return {name: each.astype(np.float32) for name, each in zip(NAMES, own, strict=True)}

    def scores(self, inputs: TokenInputs) -> Floats:
        """Return (records, heads)."""
        scores = np.empty((len(inputs.vectors), len(self.weights)))
        for rows in batches(len(scores), ROWS_AT_ONCE):
            dense = self.dense[:, 0] + inputs.vectors[rows] @ self.dense[:, 1:].T
            scores[rows] = dense + inputs.among(self.buckets, rows) @ self.weights.T
        return scores


def query_products(
    dense: Floats, bag: sparse.csr_array, queries: Floats
) -> tuple[sparse.csr_array, Floats]:
    """Return `dense` beside the bag times `queries`, with no row longer than 1, and their lengths.

    A row is shortened here, whatever its outcome, because the kernel's clip would shorten only the
    rows with large residuals. That would make every rare token seem protective.
    """
    products = sparse.hstack([sparse.csr_array(dense), bag], "csr")
    products.data *= np.r_[np.ones(dense.shape[1]), queries][products.indices]
    products.data[:] = np.rint(products.data.clip(-LARGEST, LARGEST) * PRODUCT_STEPS)
    row = np.repeat(np.arange(len(dense)), np.diff(products.indptr))
    lengths = np.sqrt(np.bincount(row, np.square(products.data), len(dense))) / PRODUCT_STEPS
    products.data /= PRODUCT_STEPS * lengths.clip(1)[row]
    return products, lengths


def limited(residuals: Floats, limit: float) -> Floats:
    """Return (rows, heads) residuals over `limit`, with no row longer than 1."""
    norms = np.sqrt(sum(np.square(each) for each in residuals.T))
    return np.asarray(residuals / np.maximum(norms, limit)[:, None])
