"""Making the encoding: from the pool, or from declared ranges and categories alone."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import special

from protocols.arrays import Floats
from protocols.errors import raise_problems
from protocols.limits import MAX_FEATURES, check_limit
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.encode.column_types import ColumnSetting
from protocols.records.encode.inference import infer_type
from protocols.records.encode.table import Category, Number, TableEncoding

KNOT_QUANTILES = special.ndtr(np.linspace(-2.6, 2.6, 13))
RAREST_CATEGORY = 0.005
MIN_PER_CATEGORY = 3
RAREST_GAP = 0.02
MAX_POOL_ROWS = 50_000
MANY_COLUMNS = 600
FEWER_COLUMNS = (
    "Choose columns with --features or --ignore. If each is a code, give a table with a row for "
    "each code as --code-list."
)
NO_COLUMN = (
    "No column is left to learn from: each is ignored, an id, a date or free text. Check "
    "--features and --ignore, or name a column of notes with --text."
)
DECLARED_LEVEL = 2.3  # a declared range stands for the 1st to the 99th percentile
# Knots and levels for a column whose range nothing tells.
OPEN_KNOTS = (-1e4, -10, -1, 0, 1, 10, 100, 1e3, 1e5)
OPEN_LEVELS = (-3, -2, -1, 0, 1, 1.7, 2.4, 3, 3.5)
# Buckets for a column with one value in the pool, for any other, and for all of either sort.
UNSEEN_BUCKETS, SPARE_BUCKETS, ALL_BUCKETS = 24, 8, 72


def fit_encoding(
    pool: pd.DataFrame, settings: Mapping[str, ColumnSetting], observer: Observer
) -> TableEncoding:
    """Return an encoding of the columns in `settings`, with room for what the pool lacks."""
    pool = pool.iloc[:: math.ceil(len(pool) / MAX_POOL_ROWS)]
    columns: list[Number | Category] = []
    for name, setting in settings.items():
        if kind := infer_type(name, pool[name], setting, observer):
            if kind == "number" or not (
                setting.stated_type or _shows_categories(pool[name], setting)
            ):
                columns.append(
                    _fit_number(name, cells.numbers(pool[name], setting.missing), setting)
                )
            else:
                columns.append(_category_feature(name, pool[name], setting))
    columns = _with_buckets(columns, settings)
    if len(columns) > MANY_COLUMNS:
        observer.notice(
            f"The study has {len(columns):,} columns. They share one budget, so the few that "
            f"matter will be learnt less well. {FEWER_COLUMNS}"
        )
        # Bends would double the features that share the budget, and the time.
        columns = [
            c.model_copy(update={"bend": False}) if c.type == "number" else c for c in columns
        ]
    if sum(len(column.kinds) for column in columns) > MAX_FEATURES:  # one feature a number
        lean = {"bend": False, "gap": False, "buckets": 0}
        columns = [c.model_copy(update=lean) if isinstance(c, Number) else c for c in columns]
    return _checked(columns)


def _shows_categories(column: pd.Series, setting: ColumnSetting) -> bool:
    """Return whether a column holds a word or two values. One number, or none, shows nothing."""
    keyed = cells.keyed(column, setting.missing)
    if sum(bool(key) for key in keyed.spellings) > 1:
        return True
    return bool(cells.unread(column, cells.numbers(column, setting.missing), setting.missing))


def _with_buckets(
    columns: list[Number | Category], settings: Mapping[str, ColumnSetting]
) -> list[Number | Category]:
    """Share out the buckets. A wide table of open columns gets one feature for each."""

    def wanted(column: Number | Category) -> int:
        own = settings[column.name]
        if isinstance(column, Number):
            return UNSEEN_BUCKETS if column.open and not own.stated_type else 0
        listed = set(map(cells.key, column.categories)) - {""}
        if own.categories or listed == {"0", "1"}:
            return 0
        return UNSEEN_BUCKETS if len(listed) <= 1 else SPARE_BUCKETS

    wishes, shared = Counter(map(wanted, columns)), []
    for column in columns:
        wish = wanted(column)
        update: dict[str, object] = {"buckets": min(wish, ALL_BUCKETS // wishes[wish])}
        if wish == UNSEEN_BUCKETS and not update["buckets"]:
            lean = isinstance(column, Number) and column.measured
            update = {"bend": False, "gap": False} if lean else {"buckets": 1}
        shared.append(column.model_copy(update=update))
    return shared


def draft_declaration(
    encoding: TableEncoding, pool: pd.DataFrame, settings: Mapping[str, ColumnSetting]
) -> dict[str, ColumnSetting]:
    """Round ranges and the common categories, for a person to confirm. Their own settings stay."""
    declared = {}
    for column in encoding.columns:
        if isinstance(column, Number) and column.open and not settings[column.name].range:
            continue
        drafted: dict[str, object] = {"type": column.type}
        if isinstance(column, Category):
            drafted["categories"] = column.categories
        else:
            values = cells.numbers(pool[column.name], column.missing)
            low, high = np.nanquantile(values, [0.01, 0.99])
            low, high = (low, high) if low < high else (column.knots[0], column.knots[-1])
            digits = 1 - math.floor(math.log10(high - low))
            drafted |= {"range": (round(low, digits), round(high, digits)), "gap": column.gap}
        own = settings[column.name].model_dump(exclude_defaults=True)
        declared[column.name] = ColumnSetting.model_validate(drafted | own)
    return declared


def declared_encoding(declared: Mapping[str, ColumnSetting]) -> TableEncoding:
    """An encoding that owes nothing to any record."""
    columns: list[Number | Category] = []
    problems = []
    for name, own in declared.items():
        if own.categories:
            columns.append(Category(name=name, categories=own.categories, missing=own.missing))
        elif own.range and own.range[0] < own.range[1]:
            levels = (-DECLARED_LEVEL, DECLARED_LEVEL)
            columns.append(
                Number(
                    name=name,
                    knots=own.range,
                    levels=levels,
                    gap=bool(own.gap),
                    missing=own.missing,
                )
            )
        else:
            problems.append(f"Column {name!r} needs a rising `range` or its `categories`.")
    raise_problems(problems if declared else [NO_COLUMN])
    return _checked(columns)


def fit_category(
    name: str, column: pd.Series, setting: ColumnSetting, rarest: float = RAREST_CATEGORY
) -> Category | None:
    """Return the stated categories, or else those that at least the share `rarest` of rows have."""
    # Zeros tell codes apart where some have decimals. Elsewhere 3.0 is how a float spells 3.
    coded = not pd.api.types.is_numeric_dtype(cells.unpacked(column).dtype) and bool(
        cells.matches(cells.as_text(column), r"\w*\d\.(\d*[1-9]\d*|00+)").any()
    )
    key_of, keys_of = (cells.code_key, cells.code_keys) if coded else (cells.key, cells.keyed)
    keyed = keys_of(column, setting.missing)
    counts = dict(zip(keyed.spellings, keyed.counts.tolist(), strict=True))
    fewest = max(MIN_PER_CATEGORY, rarest * len(column))
    spellings = cells.distinct(column, keep_zeros=coded).spellings
    spelt = {key_of(text): text for text in reversed(spellings)} | {"": ""}
    common = [key for key in sorted(counts) if fewest <= counts[key] <= len(column) - fewest]
    categories = setting.categories or tuple(spelt[key] for key in common)
    if not categories:
        return None
    listed = sum(counts.get(key, 0) for key in set(map(key_of, categories)))
    return Category(
        name=name,
        categories=categories,
        measured=round(1 - counts.get("", 0) / len(column), 3),
        listed=round(listed / len(column), 3),
        missing=setting.missing,
    )


def _category_feature(name: str, column: pd.Series, setting: ColumnSetting) -> Category:
    """Return the common categories, or failing any, the commonest."""
    if found := fit_category(name, column, setting):
        return found
    spelt = cells.distinct(column)
    commonest = setting.model_copy(update={"categories": (spelt.spellings[spelt.counts.argmax()],)})
    found = fit_category(name, column, commonest)
    assert found
    return found


def fit_levels(values: Floats) -> tuple[Floats, Floats] | None:
    """Return knots and their levels for sorted `values`, unless those hardly vary.

    A level is half the standard score and half the normal score, which tames a long tail.
    """
    if len(values) < MIN_PER_CATEGORY:
        return None
    knots = np.unique(np.quantile(values, KNOT_QUANTILES, method="nearest"))
    if len(knots) < 2:
        return None
    below, through = np.searchsorted(values, knots), np.searchsorted(values, knots, "right")

    def standard(levels: Floats) -> Floats:
        spread = np.interp(values, knots, levels)
        return np.asarray((levels - spread.mean()) / spread.std())

    normal = special.ndtri((below + through) / (2 * len(values)))
    levels = standard(standard(knots).clip(-3, 3) + standard(normal))
    # Far levels are squeezed, not cut, so that a spline can still tell their values apart.
    beyond = (np.abs(levels) - 3).clip(0)
    return knots, (levels.clip(-3, 3) + np.sign(levels) * beyond / (1 + beyond / 2)).round(3)


def _fit_number(name: str, values: Floats, setting: ColumnSetting) -> Number:
    read = np.sort(values[~np.isnan(values)].clip(*setting.range or (-np.inf, np.inf)))
    fitted, measured = fit_levels(read), len(read) / len(values)
    guess = (setting.range, (-DECLARED_LEVEL, DECLARED_LEVEL))
    knots, levels = fitted or (guess if setting.range else (OPEN_KNOTS, OPEN_LEVELS))
    return Number(
        name=name,
        knots=np.asarray(knots).tolist(),
        levels=np.asarray(levels).tolist(),
        bend=not fitted or len(fitted[0]) > 4,
        gap=(not fitted or measured < 1 - RAREST_GAP) if setting.gap is None else setting.gap,
        open=not fitted,
        measured=round(measured, 3),
        missing=setting.missing,
    )


def _checked(columns: list[Number | Category]) -> TableEncoding:
    encoding = TableEncoding(columns=tuple(columns))
    check_limit(len(encoding.names), MAX_FEATURES, "features after encoding", FEWER_COLUMNS)
    return encoding
