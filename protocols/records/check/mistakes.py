"""Mistakes that real tables invite: a leaked outcome, an unnamed patient id, a flipped label.

They are looked for in labelled records, by whoever holds them. They set nothing.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from protocols.arrays import Bools, Floats, Ints
from protocols.records import cells
from protocols.records.encode.table import Category, Number
from protocols.records.faults import Fault
from protocols.records.read.headers import looks_like_id
from protocols.records.records import Records

MAX_ROWS_EXAMINED = 30_000
MIN_PER_CLASS = 20
BANDS = 32
TELLING_AUROC = 0.97
COPIED = 0.9  # a rank correlation
COARSEST = 0.6  # The ties of a flag that one row in seven has allow about that much of one.
FLIPPED_Z = 4
OLDEST = 130
ROWS_FOR_A_RANGE = 100
UNIT_RATIO = 2  # A pound is 2.2 to the kilogram, and few units are closer.
STRAY_OVERLAPS = 0.01  # the share of the rows that is too small to bias a hazard
_UNIT = r"(time|(day|week|month|year)s?)"
_START = rf"(t|{_UNIT})?(at|to)?(start|entry|enter|enrol+(ment)?){_UNIT}?|t(ime)?0"
_AGE_AT_START = r"(entry|start)age|age(at)?(entry|start)"
_PERSON = re.compile(r"patient|subject|person|member|mrn|(^|[^a-z])(pid|pat|pt)($|[^a-z])", re.I)


def leaks(columns: Iterable[Number | Category], table: pd.DataFrame, truth: Bools) -> list[str]:
    """A message for each column that gives the outcome away."""
    stride = math.ceil(len(table) / MAX_ROWS_EXAMINED)
    table, truth = table.iloc[::stride], truth[::stride]
    rarer = [head if head.mean() <= 0.5 else ~head for head in truth.T]
    rarer = [head for head in rarer if head.sum() >= MIN_PER_CLASS]
    found = []
    for column in columns:
        bands, named = _bands(column, table[column.name])
        if how := next(filter(None, (_gives_away(bands, named, head) for head in rarer)), None):
            found.append(_leak(column.name, how))
    return found


def plain_leaks(
    columns: Iterable[Number | Category], table: pd.DataFrame, truth: Bools, shares: Floats
) -> Iterator[Fault]:
    """Yield, for each column and head, the rarer class against the rows that the column misplaces.

    Unlike `leaks`, this has no threshold. A patient, whose rows' `shares` add up to 1, adds between
    0 and 1 to the weight of either, whichever class is then the rarer one, overall or in a band.
    """
    for column in columns:
        bands, named = _bands(column, table[column.name])
        for head in truth.T:
            has, lacks = (
                np.bincount(bands[rows], shares[rows], max(named) + 1) for rows in (head, ~head)
            )
            text = _leak(column.name, "alone it tells nearly every record's class")
            rarer = head if has.sum() <= lacks.sum() else ~head
            yield Fault(text, rarer, head != (has > lacks)[bands], stops=False)


def copies(
    records: Records, columns: Iterable[str], name: str, times: Floats, known: Floats
) -> dict[str, str]:
    """A message for each column that ranks the rows as `times` do, unless what is `known` does too.

    A coarse copy, such as whole years, counts by the share of the correlation that its ties allow.
    """

    def agreement(values: Floats) -> float:
        ranks = pd.DataFrame({"times": times, "values": values}).dropna().rank()
        allowed = ranks["values"].std() / max(ranks["times"].std(), 1)
        if len(ranks) < 2 * MIN_PER_CLASS or not allowed > COARSEST:
            return 0
        return float(abs(ranks.corr().to_numpy()[0, 1]) / min(allowed, 1))

    def ordered(column: pd.Series) -> Floats:
        """Its numbers, or else each category's mean time, where categories are large."""
        if not np.isnan(values := cells.numbers(column)).all():
            return values
        keyed = cells.keyed(column)
        if len(keyed.spellings) * MIN_PER_CLASS > len(times):
            return values
        return np.asarray(
            (np.bincount(keyed.places, times, len(keyed.counts)) / keyed.counts.clip(1))[
                keyed.places
            ]
        )

    if agreement(known) > COPIED - 0.1:
        return {}
    table = pd.DataFrame(
        {each: ordered(records.column(each)) for each in filter(records.has, columns)}
    )
    return {
        column: _leak(
            column, f"it follows {name!r}, with a rank correlation of {found:.2f} but for ties"
        )
        for column in map(str, table)
        if (found := agreement(table[column].to_numpy())) > COPIED
    } or _differences(table, name, times)


def _differences(table: pd.DataFrame, name: str, times: Floats) -> dict[str, str]:
    """A message if two columns together give the `times`, as the ages at the end and the start do."""
    if len(table) < 2 * MIN_PER_CLASS or not times.std():
        return {}
    table = table.loc[:, (table.notna().mean() > COPIED) & (table.std() > 0)]
    z = ((table - table.mean()) / table.std()).fillna(0).to_numpy()
    r, between = z.T @ (times - times.mean()) / (times.std() * len(z)), z.T @ z / (len(z) - 1)
    # What the second of each pair adds to the first's share of the variance
    explained = r[:, None] ** 2 + (r - between * r[:, None]) ** 2 / (1 - between**2).clip(1e-9)
    np.fill_diagonal(explained, 0)
    if explained.max(initial=0) < COPIED:
        return {}
    pair = sorted(np.unravel_index(explained.argmax(), explained.shape), key=lambda at: r[at])
    first, last = (str(table.columns[at]) for at in pair)
    return {last: _leak(last, f"together with {first!r} it gives {name!r}")}


def start_times(table: pd.DataFrame, stops: Floats, patients: Ints) -> dict[str, str]:
    """A message by column, for those that seem to say when each row's time at risk begins.

    Such a column holds the stop of its patient's row before, or is named as a start and is no later.
    """
    order = np.lexsort([stops, patients])[:MAX_ROWS_EXAMINED]
    table, stops = table.iloc[order], stops[order]
    later = np.flatnonzero((np.diff(patients[order]) == 0) & (np.diff(stops) > 0)) + 1
    names, found = f"{_START}|{_AGE_AT_START}" if stops.max(initial=0) < OLDEST else _START, {}
    for name in map(str, table):
        named = re.fullmatch(names, re.sub(r"[\W_]", "", name), re.I)
        if not (named or len(later) >= MIN_PER_CLASS):
            continue
        values = cells.numbers(table[name])
        continued = np.isclose(values[later], stops[later - 1]).sum()
        chained = continued > max(len(later) / 2, MIN_PER_CLASS)
        if (named or chained) and (values > 0).any() and (values <= stops).mean() > 0.95:
            found[name] = (
                f"Column {name!r} looks like the time at which a row comes at risk, and every row "
                f"would count as followed from 0. If it is, use --entry {name!r}. If not, use "
                f"--confirm {name!r}."
            )
    return found


def overlaps(name: str, starts: Floats, stops: Floats, patients: Ints) -> dict[str, str]:
    """A message for the column of `starts`, if many rows begin before their patient's last one ends."""
    order = np.lexsort([stops, starts, patients])
    starts, stops = starts[order][1:], stops[order][:-1]
    found = (np.diff(patients[order]) == 0) & (starts < stops) & ~np.isclose(starts, stops)
    if found.sum() <= STRAY_OVERLAPS * len(order):
        return {}
    return {
        name: f"In {found.sum():,} rows, {name!r} is before the end of the same patient's row "
        "before, so that time would count twice. Remove repeated rows, and start each where the "
        f"last one stops. To go on as it is, use --confirm {name!r}."
    }


def _leak(name: str, how: str) -> str:
    return (
        f"Column {name!r} gives the outcome away: {how}. If it is recorded after the moment of "
        f"prediction, use --ignore {name!r}. If it is truly known by then, use --confirm {name!r}."
    )


def repeated_ids(table: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """A message for each column that seems to name patients, some of them more than once."""
    return [
        f"Column {name!r} looks like a patient id with several rows a patient, and the guarantee "
        f"would then cover single rows only. If it is one, use --patient {name!r}. If not, use "
        f"--confirm {name!r}."
        for name in names
        if _repeats_patients(name, table[name])
    ]


def against_the_rest(samples: Mapping[str, tuple[Floats, Bools]]) -> list[str]:
    """The names of the tables in which the label runs against what the other tables teach.

    A sample is (rows, features) and each row's label. Each table is scored along the sum of the
    others' covariances with the label, and is named if that correlates clearly the wrong way.
    """
    centred = {
        name: (features - features.mean(axis=0), truth - truth.mean())
        for name, (features, truth) in samples.items()
        if min(truth.sum(), (~truth).sum()) >= MIN_PER_CLASS
    }
    covariances = {name: features.T @ truth for name, (features, truth) in centred.items()}
    total, found = sum(covariances.values()), []
    for name, (features, truth) in centred.items():
        scores = features @ (total - covariances[name])
        if scores @ truth < -FLIPPED_Z * scores.std() * np.linalg.norm(truth):
            found.append(name)
    return found


def other_units(name: str, samples: Mapping[str, Floats]) -> list[str]:
    """A message for each hospital whose values of a column are a multiple of most hospitals'.

    Its median must lie outside their range, or theirs outside its own, and its spread and its
    least value must have changed with it. Case mix seldom does all that.
    """
    known = {site: own[~np.isnan(own)] for site, own in samples.items()}
    spans = {
        site: np.quantile(own, [0.01, 0.5, 0.99])
        for site, own in known.items()
        if len(own) >= ROWS_FOR_A_RANGE
    }
    spans = {site: own for site, own in spans.items() if own[1] > 0 and own[0] < own[1] < own[2]}
    if len(spans) < 2:
        return []
    low, usual, high = sorted(spans.values(), key=lambda own: own[1])[len(spans) // 2]
    found = []
    for site, (least, middle, most) in spans.items():
        shift, stretch = np.log([middle / usual, (most - least) / (high - low)])
        apart = not (low <= middle <= high and least <= usual <= most)
        scaled = abs(shift) > np.log(UNIT_RATIO) and stretch / shift > 1 / 2
        if apart and scaled and not least == low != 0:
            found.append(
                f"At {site}, {name!r} has a median of {middle:.4g}, against {usual:.4g} elsewhere. "
                "Is it in another unit?"
            )
    return found


def _repeats_patients(name: str, column: pd.Series) -> bool:
    opening = [text for text in cells.distinct(column.iloc[:300]).spellings if cells.key(text)]
    if not opening or not all(re.fullmatch(r"[\w-]*\d[\w-]*", text) for text in opening):
        return False
    if any(re.match(r"\d{1,4}-\w+-\d{2,4}$|-", text) for text in opening):  # dates, negatives
        return False
    counts = (spelt := cells.identifiers(column)).value_counts().drop("", errors="ignore")
    rows, different = int(counts.sum()), len(counts)
    if different in (rows, 0) or rows < 0.9 * len(column):
        return False
    if _PERSON.search(name) and (looks_like_id(name) or _PERSON.fullmatch(name)):
        return different >= 20
    if different < max(50, rows / 30) or counts.iloc[0] > max(0.02 * rows, 10):
        return False
    values = cells.numbers(counts.index.to_series())
    if looks_like_id(name) or np.isnan(values).all():
        return different >= rows / 10
    # Unlike a measurement's, an id's values are no more frequent in the middle of their range, and
    # they either run on without gaps or repeat far more often than chance would have them.
    ordered = counts.to_numpy()[np.argsort(values)]
    fifths = [part.mean() for part in np.array_split(ordered, 5)]
    span = np.nanmax(values) - np.nanmin(values) + 1
    pairs, by_chance = (ordered * (ordered - 1)).sum() / 2, rows**2 / (2 * span)
    flat = max(fifths) < 1.6 * min(fifths)
    sparse = pairs > 30 * by_chance + 5 and np.gcd.reduce(np.nan_to_num(values).astype(int)) == 1
    in_runs = (spelt.to_numpy()[1:] == spelt.to_numpy()[:-1]).sum() > (rows - different) / 2
    return bool(in_runs or (flat and (sparse or (different > 0.99 * span and different > 300))))


def _bands(column: Number | Category, own: pd.Series) -> tuple[Ints, dict[int, str]]:
    """Each row's band, and how to speak of the bands that stand for one value."""
    if isinstance(column, Category):
        names = [repr(each) if each else "a missing value" for each in column.categories]
        return column.places(own), dict(enumerate([*names, "a rare value"]))
    values = cells.numbers(own, column.missing)
    edges = np.interp(np.linspace(-3, 3, BANDS), column.levels, column.knots)
    bands = (values > edges[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8).astype(int)
    bands[np.isnan(values)] = BANDS + 1
    bands[values == column.knots[0]] = BANDS + 2
    return bands, {BANDS + 1: "a missing value", BANDS + 2: f"{column.knots[0]:g}"}


def _gives_away(bands: Ints, named: dict[int, str], rare: Bools) -> str | None:
    size = max(named) + 1
    even, odd = (
        np.bincount(bands[half::2] + size * ~rare[half::2], minlength=2 * size).reshape(2, size)
        for half in (0, 1)
    )
    has, lacks = even + odd
    for band, name in named.items():
        # One value marks the rarer class, or every value but one does.
        for text, with_it, without in (
            (name, has[band], lacks[band]),
            (f"anything but {name}", has.sum() - has[band], lacks.sum() - lacks[band]),
        ):
            certain = with_it >= max(0.2 * has.sum(), MIN_PER_CLASS, 100 * without)
            always = has.sum() - with_it <= 0.005 * has.sum() and without <= 0.25 * lacks.sum()
            if certain or (always and has.sum() >= 100):
                return (
                    f"{text} occurs in {with_it / has.sum():.0%} of one class and "
                    f"{without / lacks.sum():.0%} of the rest"
                )
    # Bands are ranked on the even rows and scored on the odd ones.
    order = np.argsort((even[0] + rare.mean()) / (even[0] + even[1] + 1))
    auroc = banded_auroc(odd[0][order], odd[1][order])
    return f"alone it predicts it with an AUROC of {auroc:.2f}" if auroc >= TELLING_AUROC else None


def banded_auroc(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """AUROC from counts in rising bands along the last axis. A tie within a band counts half."""
    below = np.cumsum(negatives, axis=-1) - negatives / 2
    pairs = positives.sum(axis=-1) * negatives.sum(axis=-1)
    return np.asarray((positives * below).sum(axis=-1) / np.maximum(pairs, 1))
