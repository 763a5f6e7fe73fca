"""A computation as an ONNX model, in the standard operators of opset 20."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, compose, helper, numpy_helper

from protocols.records import cells
from student.export.cells import foldings, letter_values, unfolded_key
from student.export.computation import Computation
from student.export.expression import OPSET, Expr, in_order

IR_VERSION = 10
ROWS = "records"
OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "exp": "Exp",
    "log": "Log",
    "sqrt": "Sqrt",
    "absolute": "Abs",
    "rint": "Round",
}
TESTS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal", "isnan": "IsNaN"}
READ_TEXT = {"one_of", "spelt", "letter_sum", "letter"}
ASCII_BITS = 7
SPACE = r"[\s\pZ]"
ZEROS = r"(?:\.0*)?"
NUMBER = r" *[-+]?(\d{1,99}\.?\d*|\.\d+)([eE][-+]?\d\d?)? *%? *"


def to_onnx(computation: Computation, metadata: Mapping[str, str]) -> bytes:
    """Return a model with an input and an output of shape (records,) for each column.

    A column is a string input if its text matters, and otherwise a double.
    """
    inputs, outputs = computation.inputs, computation.outputs
    graph = in_order([*inputs.columns.values(), *outputs.values()])
    text = {each.args[0] for each in graph if each.op in READ_TEXT}
    text |= {each for name, each in inputs.columns.items() if name in inputs.categories}
    builder = _Builder(text, taken=set(outputs))
    for each in graph:
        builder.add(each)
    rows = builder.op("Shape", builder.inputs[0].name, end=1)
    for name, each in outputs.items():
        builder.nodes.append(helper.make_node("Expand", [builder.done[each], rows], [name]))
    read = {name for each in builder.nodes for name in each.input}
    constants = [each for each in builder.constants if each.name in read]
    described = [helper.make_tensor_value_info(n, TensorProto.DOUBLE, [ROWS]) for n in outputs]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "student", builder.inputs, described, constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="fedpate",
    )
    helper.set_model_props(model, dict(metadata))
    return bytes(model.SerializeToString())


def _pattern(spellings: Sequence[str]) -> str:
    """Return a regular expression for the cells whose key is that of one of `spellings`."""
    forms: dict[str, list[str]] = {}
    for form, folded in foldings(spellings).items():
        forms.setdefault(folded, [folded]).append(form)

    def escaped(text: str) -> str:
        return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)

    def spelt(key: str) -> str:
        if not key:
            return ""
        start = max((each for each in forms if key.startswith(each)), key=len, default=key[0])
        own = f"{SPACE}+" if start == " " else "|".join(map(escaped, forms.get(start, [start])))
        return (f"(?:{own})" if start in forms else own) + spelt(key[len(start) :])

    keys = dict.fromkeys(map(unfolded_key, spellings))
    options = (spelt(key) + (ZEROS if key.lstrip("+-").isdecimal() else "") for key in keys)
    return rf"(?i){SPACE}*(?:{'|'.join(options)})\.*{SPACE}*"


@dataclass
class _Builder:
    """Turns expressions into nodes. `done` names each one's doubles, and `tests` its booleans."""

    text: set[Expr]
    taken: set[str]
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    done: dict[Expr, str] = field(default_factory=dict)
    tests: dict[Expr, str] = field(default_factory=dict)
    _made: dict[object, str] = field(default_factory=dict)

    def op(self, kind: str, *args: str, **attributes: Any) -> str:
        if (key := (kind, args, *attributes.items())) not in self._made:
            name = self._made[key] = f"fedpate/{len(self._made)}"
            unused = [f"{name}/pieces"] if kind == "StringSplit" else []
            self.nodes.append(helper.make_node(kind, args, [*unused, name], **attributes))
        return self._made[key]

    def constant(self, value: ArrayLike, dtype: type = np.float64) -> str:
        array: Any = np.asarray(value, dtype)
        key = dtype, array.shape, str(value) if dtype is object else array.tobytes()
        if key not in self._made:
            name = self._made[key] = f"fedpate/{len(self._made)}"
            self.constants.append(numpy_helper.from_array(array, name))
        return self._made[key]

    def add(self, expr: Expr) -> None:
        args = [self.done[each] for each in expr.args]
        if test := self._test(expr, args):
            self.tests[expr], self.done[expr] = test, self._double(test)
        else:
            self.done[expr] = self._value(expr, args)

    def _test(self, expr: Expr, args: list[str]) -> str | None:
        if expr.op == "one_of":
            return self._matches(args[0], _pattern(expr.value))
        if expr.op == "spelt":
            return self._matches(args[0], rf"{SPACE}*\Q{expr.value}\E{SPACE}*")
        return self.op(TESTS[expr.op], *args) if expr.op in TESTS else None

    def _value(self, expr: Expr, args: list[str]) -> str:
        gap, is_text = self.constant([np.nan]), bool(expr.args) and expr.args[0] in self.text
        match expr.op:
            case "constant":
                return self.constant([expr.value])
            case "column":
                kind = TensorProto.STRING if expr in self.text else TensorProto.DOUBLE
                return self._input(expr.value, kind, ())
            case "tensor":
                return self._input(expr.value[0], TensorProto.FLOAT, expr.value[1])
            case "where":
                test = self.tests.get(expr.args[0]) or self.op("Equal", args[0], self.constant([1]))
                return self.op("Where", test, *args[1:])
            case "single":
                return self._double(self.op("Cast", *args, to=TensorProto.FLOAT))
            case "remainder":
                return self.op("Mod", *args, self.constant([expr.value]), fmod=1)
            case "steps":
                edges, heights = map(self.constant, expr.value)
                passed = self.op("GreaterOrEqual", self._upright(args[0]), edges)
                passed = self.op("Cast", passed, to=TensorProto.INT64)
                place = self.op("ReduceSum", passed, self.constant([1], np.int64), keepdims=0)
                return self.op("Gather", heights, place)
            case "dot":
                terms = zip(args, expr.value, strict=True)
                scaled = (a if w == 1 else self.op("Mul", a, self.constant([w])) for a, w in terms)
                return self.op("Sum", *scaled)
            case "number":
                value = args[0]
                if is_text:
                    nan = self.constant(["NaN"], object)
                    value = self._double(self.op("Where", self._matches(value, NUMBER), value, nan))
                return self.op("Where", self.op("IsInf", value), gap, value)
            case "truth":
                for word, digit in cells.TRUTHS.items() if is_text else ():
                    said = self._matches(args[0], _pattern([word]))
                    gap = self.op("Where", said, self.constant([int(digit)]), gap)
                return gap
            case "letter_sum":
                return self._letter_sum(args[0])
            case "letter":
                return self._letter(args[0], expr.value)
            case "lookup":
                table = np.zeros(max(expr.value) + 2)
                table[list(expr.value)] = list(expr.value.values())
                place = self.op("Min", *args, self.constant([len(table) - 1]))
                place = self.op("Cast", place, to=TensorProto.INT64)
                return self.op("Gather", self.constant(table), place)
            case "network":
                return self._network(expr, args)
            case "pick":
                return self.op("Gather", *args, self.constant(expr.value, np.int64), axis=1)
        return self.op(OPERATORS[expr.op], *args)

    def _input(self, name: str, kind: int, shape: tuple[int, ...]) -> str:
        if name in self.taken:
            name += " (input)"
        self.taken.add(name)
        self.inputs.append(helper.make_tensor_value_info(name, kind, [ROWS, *shape]))
        return name

    def _double(self, name: str) -> str:
        return self.op("Cast", name, to=TensorProto.DOUBLE)

    def _upright(self, name: str) -> str:
        return self.op("Unsqueeze", name, self.constant([1], np.int64))

    def _matches(self, text: str, pattern: str) -> str:
        return self.op("RegexFullMatch", text, pattern=pattern)

    def _letter_sum(self, text: str) -> str:
        """A letter occurs one time fewer than the pieces into which it splits the text."""
        padded = self.op("StringConcat", text, self.constant([" "], object))
        values = letter_values()
        pieces = [self._double(self.op("StringSplit", padded, delimiter=c)) for c in values]
        weights = map(self.constant, ([value] for value in values.values()))
        terms = (self.op("Mul", *pair) for pair in zip(pieces, weights, strict=True))
        return self.op("Sum", *terms, self.constant([-sum(values.values())]))

    def _letter(self, text: str, place: int) -> str:
        """No operator reads a character, so a pattern finds each bit of an ASCII one."""
        before, terms = rf"(?s){SPACE}*" + (rf"\S.{{{place - 1}}}" if place else ""), []
        for bit in (1 << at for at in range(ASCII_BITS)):
            points = (at for at in range(32 + (not place), 127) if ord(chr(at).lower()) & bit)
            letters = "".join(f"\\x{{{at:x}}}" for at in points)
            found = self._double(self._matches(text, f"{before}[{letters}].*"))
            terms.append(self.op("Mul", found, self.constant([bit])))
        whole = rf"|\d{{1,{place}}}{ZEROS}" if place else ""
        ended = self._matches(text, rf"(?s){SPACE}*(?:.{{0,{place}}}{whole})\.*{SPACE}*")
        return self.op("Where", ended, self.constant([0]), self.op("Sum", *terms))

    def _network(self, expr: Expr, args: list[str]) -> str:
        """Splice in a traced model, which reads any tensor and then the other arguments as one."""
        given = args[:1] if expr.args[0].op == "tensor" else []
        if columns := args[len(given) :]:
            rows = self.op("Shape", self.inputs[0].name, end=1)
            upright = (self._upright(self.op("Expand", each, rows)) for each in columns)
            given.append(self.op("Cast", self.op("Concat", *upright, axis=1), to=TensorProto.FLOAT))
        traced = compose.add_prefix(expr.value, f"fedpate/network{len(self._made)}/").graph
        for name, entry in zip(given, traced.input, strict=True):
            self.nodes.append(helper.make_node("Identity", [name], [entry.name]))
        for each in traced.node:
            del each.metadata_props[:]  # stack traces, with this machine's paths
        self.nodes += traced.node
        self.constants += traced.initializer
        return self._double(traced.output[0].name)
