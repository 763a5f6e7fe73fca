"""Step 2: a hospital's own column names, codes and units, turned into the study's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from protocols.errors import InputError
from protocols.records import cells
from protocols.records.encode.column_types import unread_problem
from protocols.records.records import Records
from protocols.records.settings import LocalColumn


def in_study_terms(records: Records, columns: Mapping[str, LocalColumn]) -> Records:
    """Apply the mappings, which are keyed by the study's names.

    One whose column the records have under neither name is for another study, and is passed over.
    """
    columns = {
        name: local
        for name, local in columns.items()
        if records.has(local.source) or records.has(name)
    }
    if not columns:
        return records
    mapped = {
        name: _mapped(records, local.source or name, local) for name, local in columns.items()
    }
    rest = records.without(*columns, *(local.source for local in columns.values()))
    return replace(records, table=rest.table.assign(**mapped))


def with_gaps(records: Records, missing: Mapping[str, Sequence[str]]) -> Records:
    """Blank the cells that hold one of their column's codes for a missing value."""
    blanked = {}
    for name in filter(records.has, missing):
        # As text whatever it holds, so that no cell depends on whether another one is blanked.
        text = _mapped(records, name, LocalColumn(missing=tuple(missing[name])))
        blanked[name] = text.mask(text == "")
    return records.with_columns(blanked)


def _mapped(records: Records, name: str, local: LocalColumn) -> pd.Series:
    own = records.column(name)
    if local.codes or local.missing:
        codes = {cells.key(old): new for old, new in local.codes.items()}
        codes |= {cells.key(gap): "" for gap in local.missing}
        own = cells.respelt(
            own, lambda text: local.codes.get(text, codes.get(cells.key(text), text))
        )
    if (local.multiply, local.add) == (1, 0):
        return own
    values = cells.numbers(own)
    if unread := cells.unread(own, values):
        raise InputError(f"{records.source}: {unread_problem(name, unread)}")
    return pd.Series(values * local.multiply + local.add, own.index)
