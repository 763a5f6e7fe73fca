"""Public names for the strongest buckets: from the pool, or from a dictionary that a study pins."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from protocols.arrays import Floats, Ints
from protocols.records import cells
from protocols.records.encode.token_fitting import pool_names, systems_of
from protocols.records.encode.tokens import (
    CHECKS,
    Level,
    Named,
    Source,
    TokenEncoding,
    Words,
    hashed,
)
from protocols.records.read.files import read_table
from protocols.records.read.headers import find
from protocols.records.records import Records
from student.tokens.counts import LEAST_HOLDERS, TokenPool

OMOP_COLUMNS = "concept_id", "concept_name"
#: A token from the pool is named unless its count is clearly under half of its bucket's. One that
#: only the dictionary has needs a count that stands clear of the noise too.
POOL_DEVIATIONS, DICTIONARY_DEVIATIONS = 2, 4


def dictionary_digest(listed: Mapping[str, str]) -> str:
    """Return the SHA-256 of the codes and their meanings, however they were stored."""
    return hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest()


def read_dictionary(path: Path) -> dict[str, str]:
    """Return each code's meaning, from OMOP's concept table, or else a table's first two columns."""
    table = read_table(path, None)
    names = [find(table, name) for name in OMOP_COLUMNS]
    own = table[names] if all(names) else table.iloc[:, :2]
    codes = cells.keyed(own.iloc[:, 0])
    meanings = own.iloc[:, 1].astype("str").fillna("") if own.shape[1] > 1 else [""] * len(own)
    return dict(zip(np.array(codes.spellings, object)[codes.places], meanings, strict=True))


def public_names(
    tokens: TokenEncoding,
    records: Records,
    pool: TokenPool,
    listed: Mapping[str, str],
    buckets: Ints,
) -> pd.DataFrame:
    """Return each public token in the rising `buckets`, with its bucket's `place` and its `check`.

    A word is public only if several of the pool's patients have it, since it may be a name.
    """
    firsts, frames, own_records = iter(tokens.firsts), [], records.take(pool.rows)
    for source in tokens.sources:
        meanings, runs = _meanings(source, records, listed), list(source.named(own_records))
        for level, first in zip(source.levels, firsts, strict=False):
            own = np.array(list(dict.fromkeys(filter(None, map(level.token, meanings)))), object)
            bucket, check = np.divmod(hashed(list(own), level.buckets), CHECKS)
            asked = np.isin(first + bucket, buckets)
            columns = {
                "place": buckets.searchsorted(first + bucket[asked]),
                "check": check[asked],
                "token": list(map(level.label, own[asked])),
                "meaning": [meanings.get(token, "") for token in own[asked]],
                "holders": pool.holders(_bag_of(list(own[asked]), level, runs)),
            }
            least = LEAST_HOLDERS if isinstance(source, Words) else 0
            frame = pd.DataFrame(columns)
            frames.append(frame[frame["holders"] >= least])
    return pd.concat(frames, ignore_index=True)


def confirmed(
    names: pd.DataFrame, means: Floats, checked: Floats, variances: Floats
) -> pd.DataFrame:
    """Return the one name, if any, whose check makes up most of each bucket.

    Args:
        means: Each bucket's, at the hospitals.
        checked: (buckets, checks), the noisy means of its parts, whose noise has the `variances`.
    """
    place = names["place"].to_numpy()
    own, deviations = checked[place, names["check"]], np.sqrt(variances[place])
    half = np.minimum(means, checked.max(axis=1))[place] / 2
    believed = np.where(
        names["holders"] > 0,
        own > half - POOL_DEVIATIONS * deviations,
        own > np.maximum(half, DICTIONARY_DEVIATIONS * deviations),
    )
    ranked: pd.DataFrame = names.assign(own=own)[believed]
    ranked = ranked.sort_values(["own", "holders"], kind="stable")
    return ranked.drop_duplicates("place", keep="last")


def _bag_of(tokens: Sequence[str], level: Level, runs: Sequence[Named]) -> sparse.csr_array:
    """Return (records, tokens). They are not hashed, so none borrows the records of another."""
    places, bags = {token: at for at, token in enumerate(tokens)}, []
    for run in runs:
        place = np.array([places.get(level.token(name), -1) for name in run.names], int)
        found = np.flatnonzero(place >= 0)
        bags.append(run.weights @ Named.of(found, place[found], tokens, len(place)).weights)
    return sparse.csr_array(sparse.vstack(bags))


def _meanings(source: Source, records: Records, listed: Mapping[str, str]) -> dict[str, str]:
    """Return the pool's names, and the dictionary's under each coding system that the pool has."""
    names = dict.fromkeys(pool_names(source, records)[0], "")
    if isinstance(source, Words):
        return names
    systems = dict.fromkeys(["", *systems_of(names)])
    return names | {start + code: meaning for start in systems for code, meaning in listed.items()}
