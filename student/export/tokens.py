"""The score of a record's codes as expressions, which hash each code as the study did."""

from collections.abc import Callable, Sequence

from learners.tokens import TokenModel
from protocols.records.encode.tokens import (
    LONGEST,
    MULTIPLIERS,
    PRIME,
    Categories,
    Codes,
    Level,
    TokenEncoding,
    first_hashes,
)
from student.export.cells import Cell
from student.export.expression import Expr, any_of, dot, lifted, node, where

Letters = Sequence[Expr]
"""The code point at each place in a name, or 0 beyond its end."""


def token_scores(
    model: TokenModel, tokens: TokenEncoding, cell: Callable[[str], Cell]
) -> list[Expr]:
    """Return each head's score, for tokens that are all of categories or of events."""
    terms, first = [list(map(lifted, model.dense[:, 0]))], 0
    for source in tokens.sources:
        if isinstance(source, Categories):
            earlier: list[Expr] = []
            for own in map(cell, source.columns):
                letters = list(map(own.letter, range(LONGEST)))
                name = _hash(letters)
                # A code that is in several columns counts once.
                repeats = (node("equal", name, each) for each in earlier)
                skipped = any_of([own.one_of(["", *source.skipped]), *repeats])
                weights = _weights(model, source.levels, first, letters)
                terms.append([where(skipped, 0, each) for each in weights])
                earlier.append(name)
        elif isinstance(source, Codes):
            spelt = (node("code_letter", value=at) for at in range(LONGEST))
            letters = [*map(lifted, map(ord, source.start)), *spelt][:LONGEST]
            columned = dict.fromkeys(first_hashes(source.skipped).tolist(), 1.0)
            skipped = _lookup(_hash(letters), columned)
            weights = _weights(model, source.levels, first, letters)
            if any(each.op != "constant" for each in weights):
                each_code = tuple(where(skipped, 0, each) for each in weights)
                terms.append([node("summed", value=(each_code, at)) for at in range(len(weights))])
        first += sum(level.buckets for level in source.levels)
    return [dot(own, [1] * len(own)) for own in zip(*terms, strict=True)]


def _weights(
    model: TokenModel, levels: Sequence[Level], first: int, letters: Letters
) -> list[Expr]:
    """Return each head's sum of one name's weights, at levels whose buckets start at `first`."""
    terms = []
    for level in levels:
        h = _hash(letters[: level.width])
        bucket = node("remainder", node("remainder", h * h, value=PRIME), value=level.buckets)
        others = [own != ord(each) for own, each in zip(letters, level.start, strict=False)]
        absent = any_of([letters[level.shortest - 1] == 0, *others])
        own = (model.buckets >= first) & (model.buckets < first + level.buckets)
        keys = (model.buckets[own] - first).tolist()
        found = (_lookup(bucket, dict(zip(keys, w[own], strict=True))) for w in model.weights)
        terms.append([e if e.op == "constant" else where(absent, 0, e) for e in found])
        first += level.buckets
    sums = ([each for each in own if each.op != "constant"] for own in zip(*terms, strict=True))
    return [dot(own, [1] * len(own)) for own in sums]


def _hash(letters: Letters) -> Expr:
    return node("remainder", dot(letters, MULTIPLIERS[: len(letters)]), value=PRIME)


def _lookup(key: Expr, values: dict[int, float]) -> Expr:
    used = {at: value for at, value in values.items() if value}
    return node("lookup", key, value=used) if used else lifted(0)
