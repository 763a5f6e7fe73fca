"""Which columns, variables and images a study learns from, and their encoding. All from the pool."""

from collections.abc import Sequence

import pandas as pd

from aggregator.planning.tokens import named_columns, reads_tokens, text_columns, with_tokens
from learners.specs import model_spec
from protocols.errors import InputError, raise_problems
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.arrays.encoding import ArrayEncoding
from protocols.records.arrays.fitting import fit_arrays
from protocols.records.encode.column_types import ColumnSetting
from protocols.records.encode.fitting import (
    NO_COLUMN,
    declared_encoding,
    draft_declaration,
    fit_encoding,
)
from protocols.records.encode.study import Encoding, pictures_of
from protocols.records.encode.table import Number, TableEncoding
from protocols.records.events.fitting import fit_events
from protocols.records.images.backbones import PRETRAINED
from protocols.records.images.encoding import ImageEncoding
from protocols.records.images.fitting import cropped_images, fit_images
from protocols.records.loading import NUMBER
from protocols.records.read.headers import matching
from protocols.records.records import Records
from protocols.records.select.formulas import Formula
from protocols.study.settings import Data, Settings

MIN_POOL_ROWS = 20
USUAL_SIZE = 20  # Networks learn well from inputs within this factor of 1.


def feature_columns(names: Sequence[str], settings: Settings, *, images: bool = False) -> list[str]:
    """Those of `names` that the settings allow as features. Beside images, they must be named."""
    data, series = settings.data, settings.series
    roles = data.site, data.patient, series.record, series.start, settings.images.image_column
    barred = matching(
        names, [NUMBER, *data.ignore, *settings.outcome_columns, *filter(None, roles)]
    )
    chosen = matching(names, data.features) if data.features or images else names
    return [name for name in chosen if name not in barred]


def study_encoding(
    settings: Settings, pool: Records | None, observer: Observer
) -> tuple[Data, Encoding]:
    """The encoding, and the data settings with any ranges that were drafted for it."""
    data, synthetic = settings.data, settings.method.queries == "synthetic"
    if pool is None:
        if data.text:
            raise InputError("--text needs a pool with such notes.")
        if not (synthetic and data.columns):
            raise InputError(
                'A study needs a pool, or queries = "synthetic" with each column\'s range or '
                "categories under [data.columns]."
            )
        names = feature_columns(list(data.columns), settings)
        declared = declared_encoding({name: data.setting(name) for name in names})
        return data, Encoding(columns=declared.columns)
    _check_pool(pool, settings)
    names = feature_columns(list(pool.table.columns), settings, images=bool(pool.pictures))
    _point_out_rules(names, settings, observer)
    everything = settings.with_options(features=["*"])
    candidates = feature_columns(list(pool.table.columns), everything)
    texts = text_columns(settings, pool, candidates, observer)
    names = [name for name in sorted(names, key=str.casefold) if name not in texts]
    stated = {name: data.setting(name) for name in names}
    for name in matching(names, filter(None, [settings.method.exposure])):
        stated[name] = _with_both_arms(stated[name], pool.column(name))
    encoding = _attachments(settings, pool)
    if encoding.images:
        _point_out_images(encoding.images, pool, settings, observer)
    ignored = set(matching(encoding.summaries, data.ignore))
    summaries = [name for name in encoding.summaries if name not in ignored]
    stated |= dict.fromkeys(summaries, ColumnSetting(type="number"))
    table = fit_encoding(encoding.table(pool), stated, observer)
    if encoding.arrays:
        table = _with_lean_summaries(table, set(summaries))
        _point_out_arrays(encoding.arrays, settings, observer)
    if synthetic:
        drafted = draft_declaration(table, pool.table, stated)
        data = data.model_copy(update={"columns": data.columns | drafted})
        table = declared_encoding(drafted)
    encoding = encoding.model_copy(update={"columns": table.columns})
    if reads_tokens(settings.method):
        encoding = with_tokens(
            encoding, settings, pool, texts=texts, stated=stated, observer=observer
        )
    if not (encoding.columns or encoding.images):
        raise InputError(NO_COLUMN)
    return data, encoding


def _with_lean_summaries(table: TableEncoding, summaries: set[str]) -> TableEncoding:
    """Return it with one feature for each summary of an array, and none for one that is constant."""
    columns = [
        column.model_copy(update={"bend": False}) if column.name in summaries else column
        for column in table.columns
        if not (column.name in summaries and isinstance(column, Number) and column.open)
    ]
    if not columns:
        raise InputError("The pool's arrays are all alike, so nothing can be learnt from them.")
    return TableEncoding(columns=tuple(columns))


def _point_out_images(
    images: ImageEncoding, pool: Records, settings: Settings, observer: Observer
) -> None:
    """Say when most of an image is cropped away, or when its features squash it."""
    for doubt in cropped_images(images, pictures_of(pool), pool.source):
        observer.notice(doubt)
    short, long = sorted(images.shape[1:])
    flat = model_spec(settings.method.student_model or settings.method.teacher_model).flat
    if flat and images.backbone == "pool" and long > 2 * short:
        observer.notice(
            f"Images of {images.height}×{images.width} are squashed to 32×32 for their features. "
            "--backbone and the model cnn read them whole, and signals can be given as arrays."
        )


def _point_out_arrays(arrays: ArrayEncoding, settings: Settings, observer: Observer) -> None:
    """Say which columns became arrays, and when a plug-in must scale its own inputs."""
    if arrays.names:
        observer.notice(
            f"Each record has an array of shape {arrays.shape}, from "
            f"{', '.join(map(repr, arrays.names))}. Use --ignore to leave such a column out."
        )
    size = max(*arrays.spread, *map(abs, arrays.centre))
    for name in settings.method.models:
        if not (model_spec(name).built_in or 1 / USUAL_SIZE < size < USUAL_SIZE):
            observer.notice(
                f"The model {name!r} gets the arrays as they are, with values of about {size:.3g}. "
                "A network learns best from values near 1, so let it scale them."
            )


def _with_both_arms(setting: ColumnSetting, column: pd.Series) -> ColumnSetting:
    """Return it with the two categories of a yes-or-no exposure, however rare one is in the pool."""
    spelt = {cells.key(each): each for each in cells.distinct(column).spellings}
    seen = [spelt[key] for key in sorted(cells.keyed(column, setting.missing).spellings) if key]
    if len(seen) == 1 and cells.key(seen[0]) in ("0", "1"):
        seen = ["0", "1"]
    if len(seen) != 2 or setting.stated_type:
        return setting
    return setting.model_copy(update={"categories": tuple(seen)})


def _attachments(settings: Settings, pool: Records) -> Encoding:
    method = settings.method
    if pool.attachments and method.queries == "synthetic":
        raise InputError(
            "Synthetic queries suit tables only. Events, images and arrays need the pool's."
        )
    if pool.arrays:
        if settings.images.backbone != "pool":
            raise InputError(f"--backbone is for images, and {pool.source} holds other arrays.")
        chosen = not (settings.data.features and pool.arrays.names)
        wanted = chosen or matching(pool.arrays.names, settings.data.features)
        return Encoding(arrays=fit_arrays(pool.arrays, pool.source) if wanted else None)
    if pool.pictures:
        named = {name for name in method.models if model_spec(name).pretrained}
        named.add(settings.images.backbone)
        pins = {name: each.fetch() for name, each in PRETRAINED.items() if name in named}
        return Encoding(images=fit_images(pool.pictures, settings.images, pins))
    if not pool.hourly:
        return Encoding()
    timed = not all(model_spec(name).flat for name in method.models)
    kept = ["*"] if timed or not reads_tokens(method) else named_columns(settings)
    return Encoding(events=fit_events(pool.hourly, settings.series, kept))


def _point_out_rules(features: Sequence[str], settings: Settings, observer: Observer) -> None:
    """A rule such as "at least 36 hours" reads a column that is known only afterwards."""
    ruled = [name for text in settings.cohort.require for name in Formula(text).columns]
    for name in matching(features, ruled):
        if not matching([name], [*settings.data.confirm, *settings.data.features, "*age*"]):
            observer.notice(
                f"Column {name!r} is in a cohort rule, and is also a feature. If it is not known "
                f"at the moment of prediction, use --ignore {name!r}."
            )


def _check_pool(pool: Records, settings: Settings) -> None:
    lists = pool.arrays.names if pool.arrays else ()
    problems = [
        f"--features {pattern!r} matches no column of {pool.source}."
        for pattern in settings.data.features
        if not matching([*pool.table.columns, *lists], [pattern])
    ]
    for role, name in ({"label": settings.label} | settings.data.outcome_columns).items():
        if role in settings.data.kind.known_at_the_start:
            continue
        if name and pool.has(name) and set(cells.keyed(pool.column(name)).spellings) != {""}:
            problems.append(
                f"{pool.source} holds the {role} {name!r}. The pool is not protected, so it "
                "must be unlabeled: remove that column."
            )
    if len(pool) < MIN_POOL_ROWS:
        problems.append(
            f"{pool.source} has {len(pool)} records; it needs at least {MIN_POOL_ROWS}."
        )
    raise_problems(problems)
