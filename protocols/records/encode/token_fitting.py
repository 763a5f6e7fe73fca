"""Which of the pool's columns and events are read as tokens, and at which levels."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import median_low
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from protocols.limits import MIN_TO_COMPARE
from protocols.records import cells
from protocols.records.encode.table import Category, Number
from protocols.records.encode.tokens import (
    CHECKS,
    LONGEST,
    MAX_BUCKETS,
    Categories,
    Codes,
    Level,
    Source,
    TokenEncoding,
    Words,
    hashed,
)
from protocols.records.records import Records

AnySource = TypeVar("AnySource", bound=Source)

SCORE_RANGE = 8.0  # standard deviations
MAX_POOL_ROWS, CHECKED_ROWS = 5_000, 500
FEWER = 0.2  # of the pool's names a record, below which a table is doubted
#: A column is read as codes if the pool has this many values, and this share in rare ones.
MANY_VALUES, RARE_SHARE = 80, 0.1
#: Its common values keep their flags if they fill this share. A large pool shows how those are related.
FLAGGED_SHARE = 0.6
#: A level has this many buckets for each token in the pool, within its least and most.
BUCKETS_FOR_A_TOKEN, NAME_BUCKETS, PART_BUCKETS = 16, (2**14, 2**16), (2**12, 2**14)
#: A word's stem and endings, by which an unseen drug or disease resembles a known one.
WORD_PARTS = (Level(width=5, shortest=6), Level(width=-3, shortest=7), Level(width=-2, shortest=7))
CATEGORY_WIDTH = 3  # characters, as in ICD-9, ICD-10 and ATC
LEAST_FAMILIES, MOST_SYSTEMS, RAREST_SYSTEM = 8, 8, 0.01
_FAMILY = re.compile(r"\w*\d[^\W_]*(?=[._-])")
_SERIAL = re.compile(r"\d{6,}([=@].*)?")  # such as OMOP's concept ids


def word_sources(pool: Records, columns: Iterable[str]) -> list[Words]:
    """Return the words, with their stems and endings, and the pairs of each column of notes."""
    found = []
    for name in columns:
        found.append(_sized(Words(columns=(name,), levels=(Level(), *WORD_PARTS)), pool))
        found.append(_sized(Words(columns=(name,), pairs=True), pool))
    return found


def code_source(pool: Records, skipped: Collection[str]) -> Codes:
    """Return the source of every variable of the events but those with columns of their own."""
    starts = {"".join(name.partition(" ")[:2]) for name in pool_names(Codes(), pool)[0]}
    start = next((each for each in starts if len(starts) == 1 and each.endswith(" ")), "")
    return _sized(_with_prefixes(Codes(skipped=tuple(skipped), start=start), pool), pool)


def category_sources(pool: Records, columns: Iterable[Number | Category]) -> list[Categories]:
    """Return a source for each column with many rare values, and its namesakes such as dx2."""
    families: dict[tuple[str, tuple[str, ...]], list[Category]] = defaultdict(list)
    for each in columns:
        if isinstance(each, Category):
            families[re.sub(r"\d+$", "", each.name), each.missing].append(each)

    def thinly_spread(column: Category) -> bool:
        values = len(cells.keyed(pool.column(column.name)).spellings)
        return 1 - (column.listed or 0) >= RARE_SHARE and values >= MANY_VALUES

    sources = []
    for (_, missing), family in families.items():
        if any(map(thinly_spread, family)):
            flagged = bool(np.mean([each.listed or 0 for each in family]) >= FLAGGED_SHARE)
            listed = sorted({code for each in family for code in each.categories if flagged})
            names = tuple(each.name for each in family)
            source = Categories(columns=names, skipped=(*missing, *listed), flagged=flagged)
            sources.append(_sized(_with_prefixes(source, pool), pool))
    return sources


def score_columns(sources: Sequence[Source], heads: Sequence[str]) -> list[Number]:
    """Return the column that holds the tokens' score for each head."""
    kinds = {"words" if isinstance(source, Words) else "codes" for source in sources}
    name, ends = f"score of {' and '.join(sorted(kinds))}", (-SCORE_RANGE, SCORE_RANGE)
    names = [f"{name} for {head}" for head in heads] if heads[1:] else [name]
    return [Number(name=each, knots=ends, levels=ends) for each in names]


def within_limit(sources: Sequence[AnySource]) -> list[AnySource]:
    """Return the sources, with fewer buckets if together they would have too many."""
    total = sum(level.buckets for source in sources for level in source.levels)
    share = min(1, MAX_BUCKETS / 2 / total)
    return [_with_buckets(e, [int(share * level.buckets) for level in e.levels]) for e in sources]


def token_doubts(tokens: TokenEncoding, records: Records) -> list[str]:
    """Return a doubt for each source of which the records have far fewer names than the pool."""
    doubts = []
    for source in tokens.sources if len(records) >= MIN_TO_COMPARE else ():
        if source.usual >= 1 and not (isinstance(source, Words) and source.pairs):
            usual = pool_names(source, _sample(records, CHECKED_ROWS))[1]
            if usual < FEWER * source.usual:
                doubts.append(
                    f"{records.source}: a record has {usual:.2g} codes or words in "
                    f"{', '.join(map(repr, source.columns)) or 'its events'}, where the pool's "
                    f"have {source.usual:g}. Are they missing, or under other ids?"
                )
    return doubts


def relative_length(tokens: TokenEncoding, records: Records) -> float:
    """Return how many times the `usual` number of tokens a record has, or 1 if it has fewer."""
    sample = _sample(records, CHECKED_ROWS)
    usual = len(sample) * np.ceil(sum(source.usual for source, _ in tokens.levels))
    return float(max(1, tokens.bag(sample).nnz / max(usual, 1)))


def pool_names(source: Source, pool: Records) -> tuple[list[str], float]:
    """Return the different names in a sample of the pool, and how many a record has on average."""
    sample = _sample(pool, MAX_POOL_ROWS)
    names = [run.names[at] for run in source.named(sample) for at in run.weights.indices.tolist()]
    names = list(filter(None, names))
    return list(pd.unique(pd.Series(names, dtype=object))), len(names) / len(sample)


def token_parts(tokens: TokenEncoding, pool: Records) -> sparse.csr_array:
    """Return (buckets, buckets), with a 1 from each of the pool's codes to each of its prefixes."""
    firsts, links = iter(tokens.firsts), [np.zeros((2, 0), int)]
    for source in tokens.sources:
        names = [] if isinstance(source, Words) else pool_names(source, pool)[0]
        whole = next(firsts) + hashed(names, source.levels[0].buckets) // CHECKS
        for level, first in zip(source.levels[1:], firsts, strict=False):
            prefixes = list(map(level.token, names))
            part = first + hashed(prefixes, level.buckets) // CHECKS
            links.append(np.array([whole, part])[:, np.array(prefixes, str) != ""])
    at = np.unique(np.hstack(links), axis=1)
    return sparse.csr_array((np.ones(at.shape[1]), tuple(at)), (tokens.buckets,) * 2)


def system_of(name: str) -> str:
    """Return what comes before the code itself in a name, such as "icd10cm//"."""
    return name[: 1 + max(map(name.rfind, ":/ "))]


def systems_of(names: Iterable[str]) -> list[str]:
    """Return the commonest values of `system_of`."""
    counts = Counter(map(system_of, names))
    common = counts.most_common(MOST_SYSTEMS)
    return [start for start, count in common if count >= RAREST_SYSTEM * counts.total()]


def _sample(records: Records, most: int) -> Records:
    return records.take(np.arange(0, len(records), 1 + len(records) // most))


def _with_prefixes(source: AnySource, pool: Records) -> AnySource:
    """Add two levels of prefixes for each coding system whose codes in the pool share some."""
    names, levels = pool_names(source, pool)[0], [Level()]
    for start in systems_of(names):
        codes = [name.removeprefix(start) for name in names if system_of(name) == start]
        coded = [e for e in codes if re.search(r"\d", e) and not _SERIAL.fullmatch(e)]
        if 2 * len(coded) <= len(codes):
            continue
        marked = [match.end() for code in coded if (match := _FAMILY.match(code))]
        family = median_low(marked) if 2 * len(marked) > len(coded) else None
        family = family or max(CATEGORY_WIDTH, median_low(map(len, coded)) - 2)
        finer = len(codes)
        for width in (family, family - 1):
            families = len({code[:width] for code in coded})
            if LEAST_FAMILIES <= families < finer and (end := len(start) + width) < LONGEST:
                levels.append(Level(width=end, start=start, shortest=end))
                finer = families
    return source.model_copy(update={"levels": tuple(levels)})


def _sized(source: AnySource, pool: Records) -> AnySource:
    """Return it with its usual number of names, and with buckets to spare for unseen tokens."""
    names, usual = pool_names(source, pool)
    buckets = [
        np.clip(
            BUCKETS_FOR_A_TOKEN * len(set(map(level.token, names))),
            *(NAME_BUCKETS if level.width == LONGEST else PART_BUCKETS),
        )
        for level in source.levels
    ]
    usual = float(np.clip(round(usual, 1), 0.1, 10_000))
    return _with_buckets(source, buckets).model_copy(update={"usual": usual})


def _with_buckets(source: AnySource, buckets: Sequence[int]) -> AnySource:
    levels = zip(source.levels, buckets, strict=True)
    sized = tuple(level.model_copy(update={"buckets": int(own)}) for level, own in levels)
    return source.model_copy(update={"levels": sized})
