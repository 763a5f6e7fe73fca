"""Made-up records that reach every branch of a student's encoding, to check an export on."""

import ast
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from learners.encoder import Encoder
from learners.tokens import TokenModel
from protocols.records.encode.table import Category, Number
from protocols.records.encode.tokens import CHECKS, Codes, hashed
from protocols.records.events.encoding import EventEncoding, Variable
from protocols.records.hourly import Hourly, packed, slot
from protocols.records.read.headers import folded
from protocols.records.records import Records
from protocols.records.select.formulas import Formula
from student.export.computation import Inputs
from student.student import Student

TABLE_ROWS, OTHER_ROWS = 400, 16
TRIED_CODES, CODES_A_LEVEL = 5_000, 12
NAME = "The made-up records"
WORDS = ('it\'s "unlisted"', "Ward 7", "Zürich")
UNLISTED = (*WORDS, "12", "12.0", "1", "0", "x", "TRUE", "no", "N/A", "")


def made_up_records(inputs: Inputs) -> Records:
    """Return records in the terms of the table that the export reads."""
    encoding, generator = inputs.student.description.encoding, np.random.default_rng(0)
    rows = TABLE_ROWS if encoding.kind == "table" else OTHER_ROWS
    choices = _choices(inputs, generator)
    summaries, codes = {*encoding.summaries, *encoding.scores}, _codes(inputs.student)
    read = [*inputs.columns, *(encoding.tokens.columns if encoding.tokens else ())]
    for name in read[len(inputs.columns) :]:
        choices[folded(name)] += [*codes, *codes, *UNLISTED, *(f" {e.upper()} " for e in codes)]
    drawn = {
        name: generator.permutation(np.resize(generator.permutation(choices[folded(name)]), rows))
        for name in read
        if name not in summaries
    }
    table = pd.DataFrame(drawn, index=range(rows), dtype="str")
    if encoding.images or encoding.arrays:
        return replace(Encoder(encoding).made_up(rows, generator), table=table)
    if encoding.events:
        sources = encoding.tokens.sources if encoding.tokens else ()
        starts = tuple(each.start for each in sources if isinstance(each, Codes))
        codes = [each for each in codes if each.startswith(starts)]  # The rest are of columns.
        return Records(table, NAME, _events(encoding.events, rows, codes, generator))
    return Records(table, NAME)


def _choices(inputs: Inputs, generator: np.random.Generator) -> dict[str, list[str]]:
    """Return the cells that each column may hold, by its folded name."""
    description = inputs.student.description
    choices: dict[str, list[str]] = defaultdict(lambda: ["", "0", "1", "2.5", "40", "170"])
    for column in description.encoding.columns:
        own = _categories(column) if isinstance(column, Category) else _numbers(column, generator)
        choices[folded(column.name)] = [*own, *column.missing]
    for formula in map(Formula, description.reading.cohort.derive.values()):
        constants = (each for each in ast.walk(formula.tree) if isinstance(each, ast.Constant))
        spellings = [str(each.value) for each in constants]
        for name in formula.columns:
            choices[folded(name)] += [*spellings, *description.reading.missing.get(name, ())]
    for name, local in inputs.student.columns.items():
        own = choices[folded(name)]
        if (local.multiply, local.add) != (1, 0):
            values = pd.to_numeric(pd.Series(own), errors="coerce").dropna()
            own = ["", *map(repr, (values - local.add) / (local.multiply or 1))]
        choices[folded(local.source or name)] = [*own, *local.codes, *local.missing]
    return choices


def _categories(column: Category) -> list[str]:
    respelt = [f" {each.upper() if each.isascii() else each} " for each in column.categories]
    return [*column.categories, *column.categories, *respelt, *UNLISTED]


def _numbers(column: Number, generator: np.random.Generator) -> list[str]:
    knots = np.array(column.knots)
    places = generator.uniform(0, len(knots) - 1, 40)
    between = np.interp(places, np.arange(len(knots)), knots)
    values = [*knots, *between, knots[0] - np.ptp(knots), knots[-1] + np.ptp(knots)]
    words = UNLISTED if column.buckets else ()
    return [*(f"{each:.9g}" for each in values), "", "NA", *words]


def _codes(student: Student) -> list[str]:
    """Return some names that have a weight at each level. The student knows only their hashes."""
    if not (tokens := student.description.encoding.tokens):
        return []
    model, found = TokenModel.read(student.learnt, tokens), list[str]()
    weighted = model.buckets[model.weights.any(axis=0)]
    for (source, level), first in zip(tokens.levels, tokens.firsts, strict=False):
        start = level.start or (source.start if isinstance(source, Codes) else "")
        names = np.array(
            [f"{start}{np.base_repr(n, 36).lower()[::-1]}.1" for n in range(TRIED_CODES)]
        )
        buckets = first + hashed(list(map(level.token, names.tolist())), level.buckets) // CHECKS
        found += names[np.isin(buckets, weighted)][:CODES_A_LEVEL].tolist()
    return found


def _events(
    encoding: EventEncoding, rows: int, codes: list[str], generator: np.random.Generator
) -> Hourly:
    taken = {each.name for each in encoding.variables}
    variables = [*encoding.variables, *(Variable(name=e) for e in sorted(set(codes) - taken))]
    measured = generator.random((rows, len(variables), encoding.window)) < 2 / (1 + encoding.window)
    record, variable, hour = np.nonzero(measured)
    limits = np.array([(each.low, each.high) for each in variables]).reshape(-1, 2)[variable]
    keys = packed(record, variable, hour - slot(-encoding.lookback))
    return Hourly.of(rows, [each.name for each in variables], keys, generator.uniform(*limits.T))
