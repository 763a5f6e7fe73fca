"""Codes and words, as a sparse bag of hashed tokens for each record. A study lists none of them.

A source gives each record some names. Each of its levels cuts a token from every name, such as a
code's first three characters, and hashes that into one of the level's own buckets.
"""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator
from scipy import sparse

from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.frozen import Frozen
from protocols.records import cells
from protocols.records.records import Records

LONGEST = 64  # the characters of a token that its hash reads
PRIME = 2**26 - 5  # Its square is exact in a double, so that SQL can compute the hash.
MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"tokens").digest(4 * LONGEST), "<u4") % PRIME
CHECKS = 251  # values of a second hash, which tells apart the tokens of one bucket
MAX_BUCKETS = 2**20
ROWS_AT_ONCE, NAMES_AT_ONCE = 2**11, 2**15
LARGEST_WEIGHT, WEIGHT_STEPS = 4, 2**8

NEGATED = "no:"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_STOPS = pa.array([*".;:!?。", "but", "however"])
_NEGATIONS = pa.array(["no", "not", "without", "denies", "denied", "negative", "neither", "nor"])


def first_hashes(tokens: Sequence[str]) -> Ints:
    """Return each token's h: the sum of its code points times the `MULTIPLIERS`, modulo `PRIME`."""
    h = np.zeros(len(tokens), np.int64)
    for first in range(0, len(tokens), NAMES_AT_ONCE):
        own = np.array([each[:LONGEST] for each in tokens[first : first + NAMES_AT_ONCE]], str)
        points = own.view(np.uint32).reshape(len(own), -1).astype(np.int64)
        h[first : first + len(own)] = points @ MULTIPLIERS[: points.shape[1]] % PRIME
    return h


def hashed(tokens: Sequence[str], buckets: int) -> Ints:
    """Return each token's bucket times `CHECKS`, plus its check."""
    h = first_hashes(tokens)
    return np.asarray(h * h % PRIME % buckets * CHECKS + h % CHECKS)


class Named(NamedTuple):
    """Some records' `weights` for each of `names`, as a sparse (records, names) matrix."""

    weights: sparse.csr_array
    names: Sequence[str]

    @classmethod
    def of(cls, rows: Ints, places: Ints, names: Sequence[str], records: int) -> Self:
        """Return a weight of 1 for each name that a record has, from each time's row and name."""
        at, ones = (rows.astype(np.int32), places.astype(np.int32)), np.ones(len(rows), bool)
        return cls(sparse.csr_array((ones, at), (records, len(names))).astype(np.float32), names)


class Level(Frozen):
    """The first `width` characters of a name, or its last if that is negative.

    A name gives no token unless it begins with `start`, and has at least `shortest` characters.
    """

    width: int = Field(default=LONGEST, ge=-LONGEST, le=LONGEST)
    start: str = ""
    shortest: int = Field(default=1, ge=1, le=LONGEST)
    buckets: int = Field(default=1, ge=1, le=MAX_BUCKETS)

    def token(self, name: str) -> str:
        """Return a name's token, or "" if it has none."""
        if len(name) < self.shortest or not name.startswith(self.start):
            return ""
        return name[self.width :] if self.width < 0 else name[: self.width]

    def label(self, token: str) -> str:
        """Return a token for a person to read, with dots for what was cut off."""
        return token if self.width == LONGEST else f"…{token}" if self.width < 0 else f"{token}…"

    def bag(self, named: Named) -> sparse.csr_array:
        """Return the records' summed weights for each value of `hashed`."""
        tokens, given = list(map(self.token, named.names)), named.weights
        used = np.array(list(map(bool, tokens)), bool)
        places = hashed(tokens, self.buckets).astype(np.int32)
        entries = given.data * used[given.indices], places[given.indices], given.indptr.copy()
        bag = sparse.csr_array(entries, (given.shape[0], self.buckets * CHECKS))
        bag.eliminate_zeros()
        bag.sum_duplicates()
        return bag


class Source(Frozen):
    """Where some of a record's names come from. A record of the pool has `usual` of them."""

    columns: tuple[str, ...] = ()
    usual: float = Field(default=1, gt=0, le=10_000)
    levels: tuple[Level, ...] = Field(default=(Level(),), min_length=1, max_length=32)

    @abstractmethod
    def named(self, records: Records) -> Iterator[Named]:
        """Yield the records' names, for one run of them after another."""

    def bag(self, records: Records) -> sparse.csr_array:
        """Return the levels' bags, side by side."""
        runs = ([level.bag(run) for level in self.levels] for run in self.named(records))
        return sparse.vstack([sparse.hstack(run, "csr") for run in runs], "csr")


class Codes(Source):
    """The variables that a record has events of, once each, less those that are `skipped`.

    Where the pool's come from one code list, each name has the `start` that its column gives it.
    """

    type: Literal["codes"] = "codes"
    skipped: tuple[str, ...] = ()
    start: str = ""

    def named(self, records: Records) -> Iterator[Named]:
        if (hourly := records.hourly) is None:
            raise InputError(f"This study reads codes. Give those of {records.source} too.")
        starts, skipped = hourly.series_starts, set(self.skipped)
        names = ["" if name in skipped else name for name in hourly.variables]
        record, variable = hourly.record[starts], hourly.variable[starts]
        yield Named.of(record, variable, names, len(records))


class Categories(Source):
    """The values of columns that hold one kind of code, such as a first and a second diagnosis.

    Those that are `skipped` mean a gap, or else have flags, in which case the columns are `flagged`.
    """

    type: Literal["categories"] = "categories"
    columns: tuple[str, ...] = Field(min_length=1)
    skipped: tuple[str, ...] = ()
    flagged: bool = False

    def named(self, records: Records) -> Iterator[Named]:
        keyed = [cells.keyed(records.column(name), self.skipped) for name in self.columns]
        firsts = np.cumsum([0, *(len(each.spellings) for each in keyed)])
        places = np.concatenate([at + e.places for at, e in zip(firsts, keyed, strict=False)])
        merged, names = pd.factorize(np.array([key for e in keyed for key in e.spellings], object))
        rows = np.tile(np.arange(len(records)), len(keyed))
        yield Named.of(rows, merged[places], list(names), len(records))


class Words(Source):
    """The different words of a note, or its `pairs` of neighbours. In a longer note, each weighs less.

    In scripts that have no spaces, each character is a word. From an English word such as "no" to
    the end of its clause, words are marked as `NEGATED`.
    """

    type: Literal["words"] = "words"
    columns: tuple[str]
    pairs: bool = False

    def named(self, records: Records) -> Iterator[Named]:
        notes = notes_in(records, *self.columns)
        for first in range(0, max(len(notes), 1), ROWS_AT_ONCE):
            own = notes[first : first + ROWS_AT_ONCE]
            rows, names = self._words(own)
            coded = pc.dictionary_encode(names)
            found = Named.of(rows, coded.indices.to_numpy(), coded.dictionary.to_pylist(), len(own))
            sizes = np.diff(found.weights.indptr)
            weights = np.sqrt(self.usual / sizes.clip(1)).clip(max=LARGEST_WEIGHT)
            found.weights.data[:] = np.repeat(np.ceil(weights * WEIGHT_STEPS) / WEIGHT_STEPS, sizes)
            yield found

    def _words(self, notes: pa.Array) -> tuple[Ints, pa.Array]:
        """Return the words or pairs of the notes, each with the place of its note."""
        text = pc.utf8_lower(pc.utf8_normalize(notes, "NFKC"))
        text = pc.replace_substring_regex(text, r"[^\pL\pN\pM.;:!?。]+", " ")
        text = pc.replace_substring_regex(text, r"(\pN)\.(\pN)", r"\1,\2")
        text = pc.replace_substring_regex(text, rf"([.;:!?。{_UNSPACED}]\pM*)", r" \1 ")
        split = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))
        rows, words = pc.list_parent_indices(split).to_numpy(), pc.list_flatten(split)
        stops, negations = (np.asarray(pc.is_in(words, each)) for each in (_STOPS, _NEGATIONS))
        places, begins = np.arange(len(rows)), stops | (np.diff(rows, prepend=-1) > 0)
        clause = np.maximum.accumulate(places * begins)
        if self.pairs:
            kept = (clause[:-1] == clause[1:]) & ~stops[:-1]
            return rows[1:][kept], _joined(words[:-1], words[1:], " ").filter(kept)
        negated = np.maximum.accumulate(np.where(negations, places, -1)) >= clause
        words = pc.if_else(negated & ~negations, _joined(NEGATED, words, ""), words)
        kept = ~stops & np.asarray(pc.greater(pc.binary_length(words), 0))
        return rows[kept], words.filter(kept)


class TokenEncoding(Frozen):
    """The study learns weights for some buckets. Their sums are the number columns in `scores`.

    Attributes:
        encoder: A frozen network that reads the notes too, and `pins` the SHA-256 of its files.
        dictionary: The SHA-256 of the public list from which the report may name codes.
    """

    sources: tuple[Annotated[Codes | Categories | Words, Field(discriminator="type")], ...] = Field(
        min_length=1, max_length=256
    )
    scores: tuple[str, ...] = Field(min_length=1)
    encoder: Literal["minilm"] | None = None
    pins: tuple[str, ...] = ()
    dictionary: str | None = None

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.buckets > MAX_BUCKETS or (self.encoder and not (self.pins[1:] and self.texts)):
            raise ValueError("tokens have too many buckets, or an encoder without pins or notes")
        return self

    @property
    def levels(self) -> list[tuple[Source, Level]]:
        return [(source, level) for source in self.sources for level in source.levels]

    @property
    def firsts(self) -> Ints:
        """The first bucket of each of the `levels`, and then the number of buckets."""
        return np.cumsum([0, *(level.buckets for _, level in self.levels)])

    @property
    def buckets(self) -> int:
        return int(self.firsts[-1])

    @property
    def columns(self) -> list[str]:
        """The table's columns that the sources read."""
        return list(dict.fromkeys(name for source in self.sources for name in source.columns))

    @property
    def described(self) -> str:
        """What the sources read, for a person."""
        events = ["every code among the events" for each in self.sources if isinstance(each, Codes)]
        return ", ".join([*map(repr, self.columns), *events])

    @property
    def texts(self) -> list[str]:
        """Those of them that hold notes."""
        return list(dict.fromkeys(e.columns[0] for e in self.sources if isinstance(e, Words)))

    def bag(self, records: Records) -> sparse.csr_array:
        """Return float32 (records, buckets × `CHECKS`). Each row follows from its record alone."""
        return sparse.hstack([source.bag(records) for source in self.sources], "csr")

    def contents(self, records: Records) -> Iterator[bytes]:
        """Yield all that any model can read of each record's codes and words."""
        bag = self.bag(records)
        notes = [notes_in(records, name).to_pylist() for name in self.texts if self.encoder]
        for row, (start, end) in enumerate(pairwise(bag.indptr)):
            entries = np.array([bag.indices[start:end], bag.data[start:end]], "<f8")
            yield entries.tobytes() + "\0".join(own[row] for own in notes).encode()

    def is_rising(self, buckets: Floats) -> bool:
        """Return whether these are some of its buckets, in order."""
        inside = (buckets >= 0) & (buckets < self.buckets) & (buckets == np.round(buckets))
        return bool(inside.all() and (np.diff(buckets) > 0).all())


def notes_in(records: Records, column: str) -> pa.Array:
    """Return a column as text, whatever its type, with "" for a gap."""
    own = cells.distinct(records.column(column))
    notes = ["" if each.casefold() in cells.MISSING else each for each in own.spellings]
    return pa.array(notes, pa.large_string()).take(own.places)


def _joined(first: pa.Array | str, second: pa.Array, between: str) -> pa.Array:
    start = pa.scalar(first, second.type) if isinstance(first, str) else first
    return pc.binary_join_element_wise(start, second, pa.scalar(between, second.type))
