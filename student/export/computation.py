"""All that a student does to a record, from its cells to its predictions, as expressions."""

from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from itertools import combinations
from typing import Any

import numpy as np

from learners.linear.expansion import LARGEST_SCORE, PAIR_SCALE
from learners.linear.fixed_point import FEATURE_STEPS, LARGEST, snapped_weights
from learners.links import MIN_REST, Link, Softmax
from learners.model import Model
from learners.tokens import TokenModel
from protocols.arrays import Bools, Floats
from protocols.records import cells
from protocols.records.encode.features import BEND_CENTRE, BEND_SCALE, CATEGORY_SCALE, GAP_SCALE
from protocols.records.encode.table import Category, Number, TableEncoding
from protocols.records.encode.tokens import Categories, Codes
from protocols.records.read.headers import folded
from protocols.records.select.formulas import Formula
from student.export.cells import Cell, Computed, NotExportableError, Raw
from student.export.expression import (
    Expr,
    any_of,
    clip,
    dot,
    exp,
    interp,
    isnan,
    lifted,
    maximum,
    node,
    steps,
    where,
)
from student.export.formulas import Translation
from student.export.tokens import token_scores
from student.student import Student

IMAGE, SEQUENCE, ARRAY = "image", "sequence", "array"


@dataclass
class Inputs:
    """The cells of the study's columns, from those of the table that the export will read.

    Attributes:
        columns: The table's columns that have been asked for, by name.
        categories: The names of those that hold categories.
        underived: The derived columns whose formulas cannot be exported. The table must have them.
        joins: Whether it can read a table of codes. If not, the tokens' scores may be among its inputs.
    """

    student: Student
    joins: bool = False
    columns: dict[str, Expr] = field(default_factory=dict)
    categories: set[str] = field(default_factory=set)
    underived: list[str] = field(default_factory=list)
    _cells: dict[str, Cell] = field(default_factory=dict)

    def features(self, column: Number | Category, used: Bools) -> list[Expr]:
        """Return the column's features. Those that are not `used` may be wrong."""
        hashed = bool(used[len(used) - column.buckets :].any())
        encode: Any = _category if isinstance(column, Category) else _number
        if isinstance(column, Category):
            self.categories.add(column.name)
        try:
            return list(encode(column, self._cell(column.name), hashed=hashed))
        except NotExportableError:
            return list(encode(column, self._underived(column.name), hashed=hashed))

    @cached_property
    def _scores(self) -> dict[str, Expr]:
        """The tokens' scores by name, if they can be computed."""
        tokens = self.student.description.encoding.tokens
        readable = (Categories, Codes) if self.joins else Categories
        if not (tokens and all(isinstance(each, readable) for each in tokens.sources)):
            return {}
        self.categories.update(tokens.columns)
        scores = token_scores(TokenModel.read(self.student.learnt, tokens), tokens, self._code)
        return dict(zip(tokens.scores, scores, strict=True))

    def _code(self, name: str) -> Cell:
        try:
            self._cell(name).letter(0)
        except NotExportableError:
            return self._underived(name)
        return self._cell(name)

    def _cell(self, name: str) -> Cell:
        if folded(name) not in self._cells:
            self._cells[folded(name)] = self._new_cell(name)
        return self._cells[folded(name)]

    def _new_cell(self, name: str) -> Cell:
        if name in self.student.description.encoding.scores and name in self._scores:
            return Computed(self._scores[name])
        if text := _entry(self.student.description.reading.cohort.derive, name):
            formula, before = Formula(text), (dict(self.columns), dict(self._cells))
            try:
                return Translation(formula, self._operand).cell(formula.tree)
            except NotExportableError:
                self.columns, self._cells = before
                return self._underived(name)
        local = _entry(self.student.columns, name)
        return self._raw(local.source or name).mapped(local) if local else self._raw(name)

    def _operand(self, name: str) -> Cell:
        """Return a column as formulas see it. One of numbers is never asked for its text."""
        description = self.student.description
        encoded = _entry({each.name: each for each in description.encoding.columns}, name)
        cell = self._cell(name).blanked(_entry(description.reading.missing, name) or ())
        return (
            Computed(cell.number) if isinstance(encoded, Number) and not encoded.buckets else cell
        )

    def _underived(self, name: str) -> Cell:
        self.underived.append(name)
        return self._raw(name)

    def _raw(self, name: str) -> Cell:
        return Raw(self.columns.setdefault(name, node("column", value=name)))


@dataclass(frozen=True)
class Computation:
    """`outputs` are the numeric columns of `predict`."""

    inputs: Inputs
    outputs: dict[str, Expr]

    @property
    def record(self) -> str:
        """The column that joins the table of codes to the records."""
        reading = self.inputs.student.description.reading
        return reading.series.record or reading.patient or ""


def computation(student: Student, *, joins: bool = True) -> Computation:
    """Return it for a format that can join a table of codes, as SQL does, or for one that cannot."""
    model, encoding, inputs = student.model, student.description.encoding, Inputs(student, joins)
    linear = linear_part(model)
    used = _used(linear) if linear else np.ones(len(encoding.names), bool)
    blocks, places = encoding.blocks, {own.name: at for at, own in enumerate(encoding.columns)}
    image = _tensor(IMAGE, encoding.images.shape) if encoding.images else None

    @cache
    def of_column(at: int) -> list[Expr]:
        return inputs.features(encoding.columns[at], used[blocks[at]])

    def features(part: TableEncoding) -> list[Expr]:
        return [each for own in part.columns for each in of_column(places[own.name])]

    @cache
    def vector() -> list[Expr]:
        if image is None:
            return features(encoding)
        from student.export.networks import image_vector

        return [*features(encoding), *map(_stored, image_vector(student, image))]

    def logits_of(part: Model) -> list[Expr]:
        """Each part reads what `Encoder.inputs` gives it."""
        if part.is_linear:
            return _linear(part, vector())
        from student.export.networks import network_logits

        architecture = part.architecture
        if architecture.spec.flat or encoding.kind == "table":
            return network_logits(part, None, vector())
        if image is not None:
            return network_logits(part, image, [])
        if encoding.arrays:
            return network_logits(part, _tensor(ARRAY, architecture.input_shape), [])
        hours = _tensor(SEQUENCE, (architecture.input_shape[0], 3 * architecture.variables))
        return network_logits(part, hours, features(student.encoder.without_tokens.encoding.static))

    logits = model.combined(lambda part: np.array(logits_of(part), object))
    scores: Any = _head_scores(logits, model.architecture.link)
    outputs: Any = student.task.outputs(scores, student.description.calibration)
    return Computation(inputs, {name: lifted(each) for name, each in outputs.items()})


def linear_part(model: Model) -> Model | None:
    """Return the linear model that gives all of a model's scores, if there is one."""
    if model.is_linear:
        return model
    return model.base if model.base and not model.share else None


def _entry(entries: Any, name: str) -> Any:
    return next((each for key, each in entries.items() if folded(key) == folded(name)), None)


def _tensor(name: str, shape: tuple[int, ...]) -> Expr:
    return node("tensor", value=(name, shape))


def _used(model: Model) -> Bools:
    """Return which features a linear model's scores depend on."""
    expansion, count = model.expansion, model.architecture.features
    used = np.asarray(snapped_weights(model.rows[:, 1 : 1 + count]).any(axis=0))
    used[list(expansion.splines)] = True
    return np.asarray(used | (expansion.scores[:, 1:].any(axis=0) if expansion.pairs else False))


def _snapped(value: Expr) -> Expr:
    return node("divide", node("rint", value * FEATURE_STEPS), FEATURE_STEPS)


def _stored(value: Expr) -> Expr:
    """Return it as `snap_features` leaves a float32."""
    return _snapped(node("single", clip(value, -LARGEST, LARGEST)))


def _flag(test: Expr, scale: float) -> Expr:
    return where(test, round(scale * FEATURE_STEPS) / FEATURE_STEPS, 0)


def _buckets(column: Number | Category, cell: Cell, taken: Expr, *, hashed: bool) -> list[Expr]:
    if not hashed:
        return [lifted(0)] * column.buckets
    bucket = node("remainder", cell.letter_sum, value=column.buckets)
    bucket = where(any_of([taken, cell.one_of(["", *column.missing])]), -1, bucket)
    return [_flag(node("equal", bucket, at), CATEGORY_SCALE) for at in range(column.buckets)]


def _number(column: Number, cell: Cell, *, hashed: bool) -> list[Expr]:
    value = cell.without(column.missing)
    absent, level = isnan(value), interp(value, column.knots, column.levels)
    bend = BEND_SCALE * (abs(level) - BEND_CENTRE)
    curves = [level, bend] if column.bend else [level]
    features = [_snapped(node("single", where(absent, 0, each))) for each in curves]
    if column.gap:
        features.append(_flag(absent, GAP_SCALE))
    return features + _buckets(column, cell, 1 - absent, hashed=hashed)


def _category(column: Category, cell: Cell, *, hashed: bool) -> list[Expr]:
    """Of the codes that differ only in trailing zeros, the first takes all that no other spells."""
    gaps, keys = ["", *column.missing], list(map(cells.key, column.categories))
    blank, tests = set(map(cells.key, gaps)), []
    for at, (category, key) in enumerate(zip(column.categories, keys, strict=True)):
        if key in blank:
            tests.append(lifted(0) if key else cell.one_of(gaps))
        elif keys.index(key) < at:
            tests.append(cell.spelt(category))
        else:
            twins = [each for each in column.categories[at + 1 :] if cells.key(each) == key]
            tests.append(where(any_of(map(cell.spelt, twins)), 0, cell.one_of([category])))
    flags = [_flag(test, CATEGORY_SCALE) for test in tests]
    return flags + _buckets(column, cell, cell.one_of(column.categories), hashed=hashed)


def _linear(model: Model, features: list[Expr]) -> list[Expr]:
    """Return each output's logit, as `Expansion.design` and the weights give it."""
    expansion, rows = model.expansion, snapped_weights(model.rows)
    design = [lifted(1), *features]
    first, terms = len(design), [[dot(design, row[: len(design)])] for row in rows]
    for place, knots in expansion.splines.items():
        own = rows[:, first : first + len(knots)]
        for row, term in zip(
            terms, _spline(features[place], knots.astype(float), own), strict=True
        ):
            row.append(term)
        first += len(knots)
    if expansion.pairs:
        scores = (dot(design, row) for row in snapped_weights(expansion.scores))
        limited = [clip(score, -LARGEST_SCORE, LARGEST_SCORE) for score in scores]
        pairs = [_snapped(PAIR_SCALE * one * other) for one, other in combinations(limited, 2)]
        for row, weights in zip(terms, rows[:, first:], strict=True):
            row.append(dot(pairs, weights))
    return [dot(row, np.ones(len(row))) for row in terms]


def _spline(feature: Expr, knots: Floats, heights: Floats) -> list[Expr]:
    """Return the line through each row of `heights` at the `knots`."""
    value, inner = clip(feature, knots[0], knots[-1]), knots[1:-1]
    along = _snapped(
        (value - steps(value, inner, knots[:-1])) / steps(value, inner, np.diff(knots))
    )
    return [
        steps(value, inner, own[:-1]) + steps(value, inner, np.diff(own)) * along
        if own.any()
        else lifted(0)
        for own in heights
    ]


def _head_scores(logits: Any, link: Link) -> list[Expr]:
    """As `Link.head_scores`. Only a softmax over several heads needs more than their logits."""
    if not (isinstance(link, Softmax) and link.heads > 1):
        return list(link.head_logits(logits))
    top = reduce(maximum, logits)
    powers = [exp(each - top) for each in logits]
    rests = [maximum(dot(powers, others), MIN_REST) for others in 1 - np.eye(len(logits))]
    return [own - top - node("log", rest) for own, rest in zip(logits, rests, strict=True)]
