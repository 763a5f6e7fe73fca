"""Formulas over one row's cells, such as `hours(outtime - intime) >= 36 and age > 15`.

They look like Python, but are never executed. A blank cell makes a result blank, unless the rest
of an `and` or an `or` settles it. So does an unreadable one: a coordinator writes the formulas, and
could otherwise make one fail for just the patient whom they want to know about. So a time in doubt
is a `Fault` that no record bears out: it stops a simulation or a prediction, and only warns a hospital.
"""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records import cells
from protocols.records.faults import Ambiguous, Fault
from protocols.records.read.clock import SECONDS, Clock
from protocols.records.read.headers import column
from protocols.records.read.times import parse_times, stated_unit

LONGEST = 1_000
LATEST_START = 7 * 24  # hours. A start that is a larger number is a date's serial number.
Operation = Callable[[Any, Any], Any]
ARITHMETIC: dict[type, Operation] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
COMPARISONS: dict[type, Operation] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
#: NumPy's own exp, log and power may round an entry differently beside other neighbours.
FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    "exp": partial(np.float_power, np.e),
    "log": partial(special.xlogy, 1),
    "sqrt": np.sqrt,
    "abs": np.abs,
}
GRAMMAR = (
    "Use columns (in `backticks` if they have spaces), numbers, 'text', + - * / **, comparisons, "
    "in [...], and, or, not, A if TEST else B, present(column), left(column, 3), min(A, B), "
    "max(A, B), exp, log, sqrt, abs and hours(later - earlier)."
)


class Formula:
    """A parsed formula. A test gives 1 or 0.

    Example:
        >>> Formula("days > 3").values(pd.DataFrame({"days": ["2", "5.5", ""]})).tolist()
        [0.0, 1.0, nan]
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.quoted: list[str] = re.findall("`([^`]*)`", text)
        plain = re.sub("`([^`]*)`", lambda name: f"_q{self.quoted.index(name[1])}_", text)
        if len(text) > LONGEST:
            raise InputError(f"A formula may have {LONGEST:,} characters. Split it into several.")
        try:
            self.tree = ast.parse(" ".join(plain.split()), mode="eval").body
            self.columns = tuple(dict.fromkeys(self._names(self.tree)))
            self.values(pd.DataFrame(columns=list(self.columns), dtype="str"))
        except (SyntaxError, RecursionError, MemoryError):
            raise InputError(f"{text!r} is not a formula. {GRAMMAR}") from None

    def values(
        self,
        table: pd.DataFrame,
        clock: Clock | None = None,
        source: str = "The table",
        observer: Observer | None = None,
        faults: list[Fault] | None = None,
    ) -> pd.Series:
        """The `observer` hears of cells that could not be read, and `faults` of times in doubt."""
        clock, observer = clock or Clock(), observer or Observer()
        with np.errstate(all="ignore"):
            return _Evaluation(self, table, clock, source, observer, faults).value(self.tree)

    def holds(
        self,
        table: pd.DataFrame,
        clock: Clock,
        source: str,
        observer: Observer,
        faults: list[Fault] | None = None,
    ) -> Floats:
        """1 where the formula is true, 0 where it is false, and NaN where that is unknown."""
        with np.errstate(all="ignore"):
            return _Evaluation(self, table, clock, source, observer, faults).truth(self.tree)

    def name(self, identifier: str) -> str:
        return {f"_q{at}_": name for at, name in enumerate(self.quoted)}.get(identifier, identifier)

    def _names(self, node: ast.AST) -> list[str]:
        if isinstance(node, ast.Name):
            return [self.name(node.id)]
        parts = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
        return [name for part in parts for name in self._names(part)]


@dataclass(frozen=True)
class _Evaluation:
    formula: Formula
    table: pd.DataFrame
    clock: Clock
    source: str
    observer: Observer
    faults: list[Fault] | None

    def value(self, node: ast.expr) -> pd.Series:
        match node:
            case ast.Name(name):
                return column(self.table, self.formula.name(name), self.source)
            case ast.Constant(str() | int() | float() as constant) if str(constant).isprintable():
                constant = constant if isinstance(constant, str) else float(min(constant, 1e308))
                return pd.Series(constant, self.table.index)
            case ast.IfExp(test, body, otherwise):
                holds = self.truth(test)
                yes, no = (_objects(self.value(part)) for part in (body, otherwise))
                return yes.where(holds == 1, no).where(~np.isnan(holds), None)
            case ast.Call(ast.Name("left"), [text, ast.Constant(int() as length)], []):
                return cells.respelt(self.value(text), partial(_left, length=length))
        return pd.Series(self._computed(node), self.table.index, np.float64)

    def truth(self, node: ast.expr) -> Floats:
        return np.abs(np.sign(self._number(node)))

    def _computed(self, node: ast.expr) -> Floats:
        match node:
            case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
                return np.asarray(ARITHMETIC[type(op)](self._number(left), self._number(right)))
            case ast.BinOp(left, ast.Pow(), right):
                base, power = self._number(left), self._number(right)
                known = ~(np.isnan(base) | np.isnan(power))
                return cells.measured(np.where(known, np.float_power(base, power), np.nan))
            case ast.Call(ast.Name(name), [argument], []) if name in FUNCTIONS:
                return cells.measured(FUNCTIONS[name](self._number(argument)))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._number(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return 1 - self.truth(operand)
            case ast.BoolOp(op, parts):
                return reduce(_both if isinstance(op, ast.And) else _either, map(self.truth, parts))
            case ast.Compare(first, ops, others):
                tests: list[Floats] = list(map(self._compared, [first, *others], ops, others))
                return reduce(_both, tests)
            case ast.Call(ast.Name("present"), [argument], []):
                return np.asarray(self._keys(argument) != "", np.float64)
            case ast.Call(ast.Name("min" | "max" as which), [_, _, *_] as parts, []):
                extreme = np.minimum if which == "min" else np.maximum
                return np.asarray(extreme.reduce(list(map(self._number, parts))))
            case ast.Call(ast.Name(unit), [ast.BinOp(later, ast.Sub(), earlier)], []) if (
                unit in SECONDS
            ):
                return self._elapsed(self.value(later), self.value(earlier)) / SECONDS[unit]
        raise SyntaxError

    def _elapsed(self, later: pd.Series, earlier: pd.Series) -> Floats:
        faults: list[Fault] = []
        end, start = (parse_times(t, self.clock, self.source, faults) for t in (later, earlier))
        seconds = end.since(start, self.source, faults)
        doubts = [each.text for each in faults if isinstance(each, Ambiguous)]
        if (doubts := doubts or self._serial_dates(earlier)) and self.faults is not None:
            self.faults.append(Fault(doubts[0], np.zeros(len(self.table), bool)))
        else:
            for fault in faults[:1]:
                self.observer.notice(
                    f"{fault.text} Until then, {self.formula.text!r} is blank there."
                )
        return seconds

    def _serial_dates(self, starts: pd.Series) -> list[str]:
        plain = cells.numbers(starts)
        stated = stated_unit(str(starts.name), self.clock) or "%" in str(self.clock.dates)
        if stated or 2 * (np.abs(plain) > LATEST_START).sum() <= np.isfinite(plain).sum():
            return []
        return [
            f"{self.source}: {starts.name!r} holds numbers such as {np.nanmax(plain):.10g}, which "
            "would be read as hours. Give their --time-unit, which is days for the dates of a "
            "spreadsheet, SAS or Stata, or their format, as in --dates %Y%m%d."
        ]

    def _compared(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Floats:
        if isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple):
            matches = (self._compared(left, ast.Eq(), each) for each in right.elts)
            found = reduce(_either, [np.zeros(len(self.table)), *matches])
            return found if isinstance(op, ast.In) else 1 - found
        if type(op) not in COMPARISONS:
            raise SyntaxError
        if isinstance(op, ast.Eq | ast.NotEq):
            one, other = self._keys(left), self._keys(right)
            known = (one != "") & (other != "")
        else:
            one, other = self._number(left), self._number(right)
            known = ~np.isnan(one + other)
        return np.where(known, COMPARISONS[type(op)](one, other), np.nan)

    def _keys(self, node: ast.expr) -> np.ndarray:
        keyed = cells.keyed(self.value(node))
        return np.array(keyed.spellings, object)[keyed.places]

    def _number(self, node: ast.expr) -> Floats:
        own = self.value(node)
        values = cells.numbers_or_truths(own)
        if own.dtype != np.float64 and (words := list(cells.unread(own, values))):
            self.observer.notice(
                f"{self.source}: {self.formula.text!r} needs numbers, but meets {words[0]!r}, which "
                "counts as blank. Compare text with ==, and times with hours(later - earlier)."
            )
        return values


def _objects(column: pd.Series) -> pd.Series:
    """Times become text, since a file can hold some that Python's own types cannot."""
    column = cells.unpacked(column)
    return (cells.respelt(column, str) if column.dtype.kind in "Mm" else column).astype(object)


def _left(text: str, length: int) -> str:
    return text[:length] if cells.key(text) else ""


def _both(one: Floats, other: Floats) -> Floats:
    return np.where((one == 0) | (other == 0), 0, one * other)


def _either(one: Floats, other: Floats) -> Floats:
    return 1 - _both(1 - one, 1 - other)
