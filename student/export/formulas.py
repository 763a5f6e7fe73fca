"""A derived column's formula as expressions, with the meaning that `Formula.values` gives it."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from protocols.records.select.formulas import ARITHMETIC, COMPARISONS, Formula
from student.export.cells import Cell, Choice, Computed, Literal, NotExportableError
from student.export.expression import GAP, Expr, exp, isnan, lifted, maximum, minimum, node, where

OVERFLOWS = 709.78  # an exponential does


@dataclass(frozen=True)
class Translation:
    """Raises NotExportableError for `left`, times, and `==` between two columns."""

    formula: Formula
    column: Callable[[str], Cell]

    def cell(self, tree: ast.expr) -> Cell:
        match tree:
            case ast.Name(name):
                return self.column(self.formula.name(name))
            case ast.Constant(str() as text):
                return Literal(text)
            case ast.Constant(int() | float() as number):
                return Literal(repr(float(number)))
            case ast.IfExp(test, body, otherwise):
                holds = self._truth(test)
                chosen = Choice(node("equal", holds, 1), self.cell(body), self.cell(otherwise))
                return Choice(isnan(holds), Literal(""), chosen)
        return Computed(self._computed(tree))

    def _computed(self, tree: ast.expr) -> Expr:
        match tree:
            case ast.BinOp(left, ast.Div(), right):
                divisor = self._number(right)
                divisor = where(node("equal", divisor, 0), GAP, divisor)
                return node("divide", self._number(left), divisor)
            case ast.BinOp(left, ast.Pow(), right):
                return _power(self._number(left), self._number(right))
            case ast.Call(ast.Name(name), [argument]) if name in FUNCTIONS:
                return FUNCTIONS[name](self._number(argument))
            case ast.BinOp(left, op, right):
                return lifted(ARITHMETIC[type(op)](self._number(left), self._number(right)))
            case ast.UnaryOp(ast.USub(), operand):
                return node("subtract", 0, self._number(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return _negated(self._truth(operand))
            case ast.BoolOp(op, parts):
                join = _both if isinstance(op, ast.And) else _either
                return reduce(join, map(self._truth, parts))
            case ast.Compare(first, ops, others):
                tests: list[Expr] = list(map(self._compared, [first, *others], ops, others))
                return reduce(_both, tests)
            case ast.Call(ast.Name("present"), [argument]):
                return _negated(self.cell(argument).one_of([""]))
            case ast.Call(ast.Name("min" | "max" as which), parts):
                numbers = list(map(self._number, parts))
                return _known(reduce(minimum if which == "min" else maximum, numbers), *numbers)
        raise NotExportableError

    def _compared(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Expr:
        if isinstance(right, ast.List | ast.Tuple):
            matches = (self._compared(left, ast.Eq(), each) for each in right.elts)
            found = reduce(_either, matches, lifted(0))
            return found if isinstance(op, ast.In) else _negated(found)
        if not isinstance(op, ast.Eq | ast.NotEq):
            numbers = self._number(left), self._number(right)
            return _known(COMPARISONS[type(op)](*numbers), *numbers)
        match self.cell(left), self.cell(right):
            case (cell, Literal(text)) | (Literal(text), cell):
                blank = maximum(cell.one_of([""]), Literal(text).one_of([""]))
                same = where(blank, GAP, cell.one_of([text]))
            case Computed(one), Computed(other):
                same = _known(node("equal", one, other), one, other)
            case _:
                raise NotExportableError
        return same if isinstance(op, ast.Eq) else _negated(same)

    def _number(self, tree: ast.expr) -> Expr:
        return self.cell(tree).number_or_truth

    def _truth(self, tree: ast.expr) -> Expr:
        number = self._number(tree)
        return _known(_negated(node("equal", number, 0)), number)


def _exp(value: Expr) -> Expr:
    return where(node("less_equal", value, OVERFLOWS), exp(value), GAP)


def _log(value: Expr) -> Expr:
    return node("log", where(node("less", 0, value), value, GAP))


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "log": _log,
    "sqrt": lambda value: node("sqrt", where(node("less_equal", 0, value), value, GAP)),
    "abs": lambda value: node("absolute", value),
}


def _power(base: Expr, power: Expr) -> Expr:
    """A negative base has only whole powers, and 0 no negative one."""
    size, half = _exp(power * _log(abs(base))), power / 2
    signed = where(node("equal", node("rint", half), half), size, node("subtract", 0, size))
    negative = where(node("equal", node("rint", power), power), signed, GAP)
    zero = where(node("less", 0, power), 0, where(node("equal", power, 0), 1, GAP))
    return where(node("equal", base, 0), zero, where(node("less", base, 0), negative, size))


def _known(result: Expr, *operands: Expr) -> Expr:
    return reduce(lambda kept, operand: where(isnan(operand), GAP, kept), operands, result)


def _negated(truth: Expr) -> Expr:
    return node("subtract", 1, truth)


def _both(one: Expr, other: Expr) -> Expr:
    return where(node("equal", one, 0), 0, where(node("equal", other, 0), 0, one * other))


def _either(one: Expr, other: Expr) -> Expr:
    return _negated(_both(_negated(one), _negated(other)))
