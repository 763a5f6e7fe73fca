"""Symbolic columns of numbers. NumPy's elementwise functions on them build a graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike

from protocols.errors import InputError

OPSET = 20  # of ONNX, for traced networks and for the rest alike
LARGEST_EXPONENT = 700.0  # databases raise an error where exp() overflows or underflows


@dataclass(frozen=True, eq=False, repr=False)
class Expr(NDArrayOperatorsMixin):
    """One float64 for each record. A gap is NaN in ONNX and NULL in SQL. A test gives 1 or 0.

    Both formats render each `op`. Those that take no `value` are add, subtract, multiply, divide,
    exp, log, sqrt, absolute, less, less_equal, equal, isnan, where, rint and single, which rounds
    to float32. The others are:

        constant: The number `value`.
        remainder: Of a whole number, on division by `value`.
        steps: `value` is (edges, heights). It is the height after the last edge at or below it.
        dot: The sum of the arguments times the weights in `value`.
        lookup: What the dict `value` has for a whole number, or else 0.
        column: The raw cell of the column named `value`. Only the next six read it.
        number: The cell as a finite number.
        truth: 1 for yes or true, 0 for no or false, and otherwise a gap.
        one_of: Whether the cell is the same category as one of the spellings in `value`.
        spelt: Whether it is exactly `value`, but for surrounding spaces.
        letter_sum: What `bucket_of` adds up.
        letter: The code point at the place `value` in its key, or 0 beyond the end.

    SQL alone has summed (`value` is some expressions of a row in the table of codes, and the place of
    the one to add up over a record's codes) and code_letter (as letter, but of the code as it is).

    ONNX alone has tensor (an input, with `value` its name and shape), network (a traced model, on
    a tensor and then columns) and pick (the network's output number `value`).
    """

    op: str
    args: tuple["Expr", ...] = ()
    value: Any = None

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError("An exported computation cannot branch on a record. Use np.where.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> "Expr":
        if method != "__call__" or options:
            raise InputError(f"{ufunc.__name__}.{method} cannot be exported.")
        return _applied(ufunc.__name__, args)

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any], options: Any
    ) -> "Expr":
        return _applied(function.__name__, args, **options)

    def __iadd__(self, other: Any) -> "Expr":
        return _applied("add", (self, other))


Operand = Expr | float


def lifted(operand: Operand) -> Expr:
    return operand if isinstance(operand, Expr) else Expr("constant", value=float(operand))


def node(op: str, *args: Operand, value: Any = None) -> Expr:
    return Expr(op, tuple(map(lifted, args)), value)


GAP = lifted(np.nan)


def where(test: Operand, yes: Operand, no: Operand) -> Expr:
    if (test := lifted(test)).op == "constant":
        return lifted(yes if test.value else no)
    return node("where", test, yes, no)


def isnan(operand: Expr) -> Expr:
    return lifted(np.isnan(operand.value)) if operand.op == "constant" else node("isnan", operand)


def maximum(one: Operand, other: Operand) -> Expr:
    return where(node("less", one, other), other, one)


def minimum(one: Operand, other: Operand) -> Expr:
    return where(node("less", other, one), other, one)


def clip(operand: Expr, low: Operand | None, high: Operand | None) -> Expr:
    above = operand if low is None else maximum(operand, low)
    return above if high is None else where(node("less", high, operand), high, above)


def any_of(tests: Iterable[Expr]) -> Expr:
    tests = [test for test in tests if test.op != "constant" or test.value]
    if len(tests) < 2:
        return tests[0] if tests else lifted(0)
    return node("less", 0, dot(tests, np.ones(len(tests))))


def dot(columns: Sequence[Expr], weights: ArrayLike) -> Expr:
    """Return the weighted sum. A column whose weight is 0 is never computed."""
    terms = [(c, float(w)) for c, w in zip(columns, np.ravel(weights), strict=True) if w]
    if not terms:
        return lifted(0)
    if len(terms) == 1 and terms[0][1] == 1:
        return terms[0][0]
    return node("dot", *(c for c, _ in terms), value=[w for _, w in terms])


def steps(operand: Expr, edges: ArrayLike, heights: ArrayLike) -> Expr:
    """Return the step function with rising `edges`, and one more of `heights` than of those."""
    edges, heights = np.asarray(edges, float), np.asarray(heights, float)
    if (heights == heights[0]).all():
        return lifted(heights[0])
    return node("steps", operand, value=(edges, heights))


def interp(operand: Expr, knots: ArrayLike, levels: ArrayLike) -> Expr:
    """Return `np.interp`, in the same order of operations."""
    knots, levels = np.asarray(knots, float), np.asarray(levels, float)
    widths = np.diff(knots)
    slopes = np.r_[0, np.diff(levels) / np.where(widths > 0, widths, np.inf), 0]
    along = operand - steps(operand, knots, np.r_[knots[0], knots])
    start = steps(operand, knots, np.r_[levels[0], levels])
    return node("add", steps(operand, knots, slopes) * along, start)


def exp(operand: Operand) -> Expr:
    return node("exp", clip(lifted(operand), -LARGEST_EXPONENT, LARGEST_EXPONENT))


def _power(base: Operand, exponent: Operand) -> Expr:
    if not isinstance(exponent, Expr) and exponent == 2:
        return node("multiply", base, base)
    return where(node("less", 0, base), exp(exponent * node("log", maximum(base, 1e-300))), 0)


_PRIMITIVES = {"add", "subtract", "multiply", "divide", "log", "sqrt", "absolute", "rint"}
_PRIMITIVES |= {"less", "less_equal", "equal"}
_COMPOSITES: dict[str, Callable[..., Expr]] = {
    "clip": clip,
    "exp": exp,
    "expit": lambda x: 1 / (1 + exp(-x)),
    "expm1": lambda x: exp(x) - 1,
    "greater": lambda x, y: node("less", y, x),
    "greater_equal": lambda x, y: node("less_equal", y, x),
    "hypot": lambda x, y: node("sqrt", x * x + y * y),
    "interp": interp,
    "isnan": isnan,
    "log1p": lambda x: node("log", x + 1),
    "maximum": maximum,
    "minimum": minimum,
    "negative": lambda x: 0 - x,
    "not_equal": lambda x, y: 1 - node("equal", x, y),
    "power": _power,
    "sign": lambda x: (x > 0) - (x < 0),
    "square": lambda x: x * x,
    "where": where,
}


def _applied(name: str, args: Sequence[Any], **options: Any) -> Expr:
    if name in _PRIMITIVES:
        return node(name, *args)
    if name not in _COMPOSITES:
        raise InputError(f"This student's predictions use np.{name}, which cannot be exported.")
    return _COMPOSITES[name](*args, **options)


class _Node(Protocol):
    @property
    def args(self) -> Sequence[Self]: ...


Node = TypeVar("Node", bound=_Node)


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Return every node of a graph once, each after its arguments."""
    done: dict[int, Node] = {}
    waiting = list(roots)[::-1]
    while waiting:
        if needed := [each for each in waiting[-1].args if id(each) not in done]:
            waiting += needed[::-1]
        else:
            done.setdefault(id(waiting[-1]), waiting[-1])
            waiting.pop()
    return list(done.values())
