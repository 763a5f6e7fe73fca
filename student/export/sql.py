"""A computation as one SELECT, in the SQL of one database."""

import math
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from protocols.errors import InputError
from protocols.records import cells
from student.export.cells import foldings, letter_values, unfolded_key
from student.export.computation import Computation
from student.export.dialects import CODE, CODES, TABLE, Dialect
from student.export.expression import Expr, in_order

MAX_DEPTH = 6  # of nested expressions: SQLite's parser has a small stack
TERMS_IN_A_GROUP = 40
SUMS = "code_sums"

TESTS = {
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} = {1}",
    "isnan": "{0} IS NULL",
}
TEMPLATES = {
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    "divide": "({0} / {1})",
    # ROUND takes halves away from zero. Adding 1.5 × 2^52 takes them to even, as NumPy does.
    "rint": "(({0} + 6755399441055744e0) - 6755399441055744e0)",
    # Veltkamp's split by 2^29 + 1 keeps the 24 bits of a float32.
    "single": "({0} * 536870913e0 - ({0} * 536870913e0 - {0}))",
}
FUNCTIONS = {"exp": "EXP({0})", "log": "LN({0})", "sqrt": "SQRT({0})", "absolute": "ABS({0})"}
BARE = "LOWER(LTRIM(RTRIM(REPLACE({0}, '−', '-'), ' %+'), ' <>≤≥='))"
RESPELT = (
    "CASE WHEN {0} LIKE '%or %' OR {0} LIKE '%and %' THEN RTRIM({0}, ' abcdefghijklmnopqrstuvwxyz') "
    "WHEN {0} NOT LIKE '%,%' THEN {0} "
    "WHEN {0} LIKE '%,___.%' OR {0} LIKE '%,___,___' THEN REPLACE({0}, ',', '') "
    "WHEN {0} NOT LIKE '%,___' OR {0} LIKE '0,%' OR {0} LIKE '-0,%' OR LTRIM({0}, '+-') "
    "LIKE '%____,___' THEN REPLACE({0}, ',', '.') END"
)
# To Oracle, empty text is NULL. So a blank cell has the key of another gap.
WHOLE = (
    "COALESCE(RTRIM(CASE WHEN RTRIM(LTRIM({0}, '+-0123456789'), '0') = '.' AND {0} NOT LIKE '.%' "
    "THEN RTRIM({0}, '0') ELSE {0} END, '.'), 'na')"
)


@dataclass(frozen=True, eq=False)
class Sql:
    """An expression: `template` with {0}, {1}, ... for its `args`.

    One that is `inline` is written wherever it is used, and never becomes a column of a step. One
    that is `joined` reads the sums over each record's codes, and has the record's id as its argument.
    """

    template: str
    args: Sequence["Sql"] = ()
    inline: bool = False
    joined: bool = False


def to_sql(computation: Computation, dialect: Dialect, keep: Sequence[str] = ()) -> str:
    """Return a query of the table `records` for its `keep` columns and the outputs."""
    graph, record = in_order(computation.outputs.values()), computation.record
    lowering = _Lowering(dialect, record).of(graph)
    outputs = {name: lowering.cell("{0}", name) for name in keep}
    outputs |= {name: lowering.done[each] for name, each in computation.outputs.items()}
    read = [*keep, *(each.value for each in graph if each.op == "column")]
    summed = next((each.value[0] for each in graph if each.op == "summed"), ())
    source = dialect.source(dialect, list(dict.fromkeys([*read, record] if summed else read)))
    return _query(outputs, source, dialect, _sums(summed, record, dialect) if summed else [])


def _sums(summed: Sequence[Expr], record: str, dialect: Dialect) -> list[str]:
    """Return the steps that end in `SUMS`: each record's sums over its different codes."""
    lowering = _Lowering(dialect, record).of(in_order(summed))
    owner, code = dialect.identifier(record), dialect.identifier(CODE)
    spelt = f"LOWER(TRIM({dialect.text.format(f'{CODES}.{code}')})) AS {code}"
    different = f"(SELECT DISTINCT {CODES}.{owner}, {spelt} FROM {CODES}) {TABLE}"
    wanted = [lowering.owner, *(lowering.done[each] for each in summed)]
    parts, (owner, *names) = _steps(wanted, different, dialect, "code")
    sums = ", ".join(f"SUM({name}) AS sum{at}" for at, name in enumerate(names))
    select = f"SELECT {owner} AS id, {sums} FROM code{len(parts)} GROUP BY {owner}"
    return [*parts, f"{SUMS} AS ({select})"]


def _verbatim(text: str) -> str:
    """Return it as a template that stands for itself."""
    return text.replace("{", "{{").replace("}", "}}")


def _number(value: float) -> str:
    """With an exponent, since a plain decimal is not a float in every engine."""
    text = repr(float(value)).removesuffix(".0")
    return text if "e" in text else f"{text}e0"


@dataclass
class _Lowering:
    """Turns expressions into SQL. `tests` holds the condition behind each 1 or 0."""

    dialect: Dialect
    record: str
    spellings: dict[Expr, list[str]] = field(default_factory=lambda: defaultdict(list))
    done: dict[Expr, Sql] = field(default_factory=dict)
    tests: dict[Expr, Sql] = field(default_factory=dict)
    keys: dict[Expr, Sql] = field(default_factory=dict)

    def of(self, graph: Sequence[Expr]) -> Self:
        for each in graph:
            if each.op == "one_of":
                self.spellings[each.args[0]] += each.value
        for each in graph:
            self.add(each)
        return self

    @cached_property
    def owner(self) -> Sql:
        return self.cell("{0}", self.record)

    @cached_property
    def _code(self) -> Sql:
        return self.cell("{0}", CODE)

    def add(self, expr: Expr) -> None:
        if test := self._test(expr):
            self.tests[expr] = test
            flag = f"CASE WHEN {{0}} THEN 1e0 ELSE {self._double(0)} END"
            self.done[expr] = Sql(flag, [test], inline=True)
        else:
            self.done[expr] = self._value(expr, [self.done[each] for each in expr.args])

    def cell(self, template: str, name: str) -> Sql:
        return Sql(_verbatim(template.format(f"{TABLE}.{self.dialect.identifier(name)}")))

    def _test(self, expr: Expr) -> Sql | None:
        args = [self.done[each] for each in expr.args]
        if expr.op == "one_of":
            listed = ", ".join(map(self._text, dict.fromkeys(map(unfolded_key, expr.value))))
            return Sql(f"{{0}} IN ({listed})", [self._key(expr)], inline=True)
        if expr.op == "spelt":
            return Sql(f"TRIM({{0}}) = {self._text(expr.value)}", args, inline=True)
        return Sql(TESTS[expr.op], args, inline=True) if expr.op in TESTS else None

    def _value(self, expr: Expr, args: list[Sql]) -> Sql:
        dialect = self.dialect
        match expr.op:
            case "constant":
                return Sql(self._double(expr.value), inline=True)
            case "column":
                return self.cell(dialect.text, expr.value)
            case "where":
                test = self.tests.get(expr.args[0]) or Sql("{0} = 1", args[:1], inline=True)
                flag = all(each.op == "constant" for each in expr.args[1:])
                return Sql("CASE WHEN {0} THEN {1} ELSE {2} END", [test, *args[1:]], inline=flag)
            case "remainder":
                return self._portable(f"({{0}} % {expr.value})", Sql(dialect.whole, args))
            case "lookup":
                cases = (f"WHEN {key} THEN {_number(own)}" for key, own in expr.value.items())
                return Sql(f"CASE {{0}} {' '.join(cases)} ELSE {self._double(0)} END", args)
            case "letter" | "code_letter":
                text = self._key(expr) if expr.op == "letter" else self._code
                letter = self._portable(f"SUBSTR({{0}}, {expr.value + 1}, 1)", text)
                return Sql(f"COALESCE({dialect.point}, 0)", [letter])
            case "summed":
                return Sql(f"COALESCE({SUMS}.sum{expr.value[1]}, 0)", [self.owner], joined=True)
            case "steps":
                edges, heights = (list(map(_number, each)) for each in expr.value)
                cases = (f"WHEN {{0}} < {e} THEN {h}" for e, h in zip(edges, heights, strict=False))
                return Sql(
                    f"CASE {' '.join(cases)} ELSE {self._double(expr.value[1][-1])} END", args
                )
            case "dot":
                return _sum(args, expr.value)
            case "number":
                value = self._portable(RESPELT, self._portable(BARE, *args))
                exact = [self.cell(dialect.exact, expr.args[0].value)] if dialect.exact else []
                for template in dialect.number:
                    value = Sql(template, [value, *exact])
                return value
            case "truth":
                truths = cells.TRUTHS.items()
                cases = (f"WHEN '{word}' THEN {self._double(int(digit))}" for word, digit in truths)
                return Sql(f"CASE {{0}} {' '.join(cases)} END", [self._key(expr)])
            case "letter_sum":
                values = {c: value for c, value in letter_values().items() if c == c.lower()}
                count = "(LENGTH(REPLACE({{0}}, '{0}', '{0}{0}')) - LENGTH({{0}})) * {1}"
                terms = (count.format(letter, value) for letter, value in values.items())
                return self._portable(f"({' + '.join(terms)})", self._key(expr))
        if expr.op in FUNCTIONS:
            return self._portable(FUNCTIONS[expr.op], *args)
        return Sql(TEMPLATES[expr.op], args)

    def _key(self, expr: Expr) -> Sql:
        """Return `cells.key` of the column that `expr` reads, less its gaps and truths."""
        column = expr.args[0]
        if column not in self.keys:
            spellings = self.spellings[column]
            spaces = {each for each in "\t\xa0" + "".join(spellings) if each.isspace()} - {" "}
            folds = foldings(spellings) | dict.fromkeys(sorted(spaces), " ")
            text = Sql("LOWER(TRIM({0}))", [self._replaced(self.done[column], folds.items())])
            if any(" " in unfolded_key(each) for each in spellings):
                text = self._replaced(text, [(" ", "⟦⟧"), ("⟧⟦", ""), ("⟦⟧", " ")])
            self.keys[column] = self._portable(WHOLE, text)
        return self.keys[column]

    def _portable(self, template: str, *args: Sql) -> Sql:
        return Sql(self.dialect.translated(template), args)

    def _double(self, value: float) -> str:
        if math.isnan(value):
            return self.dialect.translated("CAST(NULL AS DOUBLE PRECISION)")
        return self.dialect.double.format(_number(value))

    def _text(self, text: str) -> str:
        return _verbatim(self.dialect.literal(text))

    def _replaced(self, text: Sql, replacements: Iterable[tuple[str, str]]) -> Sql:
        for old, new in replacements:
            text = Sql(f"REPLACE({{0}}, {self._text(old)}, {self._text(new)})", [text])
        return text


def _sum(args: Sequence[Sql], weights: Sequence[float]) -> Sql:
    """In groups, since engines limit the length of a chain of additions."""
    if len(args) > TERMS_IN_A_GROUP:
        parts = [slice(at, at + TERMS_IN_A_GROUP) for at in range(0, len(args), TERMS_IN_A_GROUP)]
        return _sum([_sum(args[part], weights[part]) for part in parts], [1] * len(parts))
    terms = (f"{{{at}}}" if w == 1 else f"{_number(w)} * {{{at}}}" for at, w in enumerate(weights))
    return Sql(f"({' + '.join(terms)})", args)


def _named(graph: list[Sql], outputs: Sequence[Sql]) -> set[Sql]:
    """Return the expressions that become columns: those used twice, or nested too deeply."""
    uses, named = Counter(outputs), set(outputs)
    for each in reversed(graph):
        if not each.inline and (uses[each] > 1 or each.joined or not each.args):
            named.add(each)
        for _, place, _, _ in string.Formatter().parse(each.template):
            if place:
                uses[each.args[int(place)]] += 1 if each in named else uses[each]
    depth: dict[Sql, int] = {}
    for each in graph:
        depth[each] = 1 + max((depth[arg] for arg in each.args if arg not in named), default=0)
        if depth[each] >= MAX_DEPTH and not each.inline:
            named.add(each)
    return named


def _steps(
    wanted: Sequence[Sql], table: str, dialect: Dialect, prefix: str
) -> tuple[list[str], list[str]]:
    """Return a chain of steps, and the last one's names for what is `wanted`.

    Each step computes some columns, and passes on those that are still needed.
    """
    named = _named(graph := in_order(wanted), wanted)
    names = {each: f"v{at}" for at, each in enumerate((e for e in graph if e in named), 1)}
    text: dict[Sql, str] = {}
    reads: dict[Sql, set[Sql]] = {}
    step: dict[Sql, int] = {}
    last_read: dict[Sql, int] = {}
    for each in graph:
        text[each] = each.template.format(*(names.get(arg) or text[arg] for arg in each.args))
        reads[each] = {r for arg in each.args for r in ([arg] if arg in named else reads[arg])}
        if each in named:
            step[each] = 1 + max((step[read] for read in reads[each]), default=0)
            last_read |= {read: max(last_read.get(read, 0), step[each]) for read in reads[each]}
    count = max(step.values())
    last_read |= dict.fromkeys(wanted, count + 1)
    parts = []
    for at in range(1, count + 1):
        passed = [name for each, name in names.items() if step[each] < at < last_read[each]]
        new = [f"{text[each]} AS {name}" for each, name in names.items() if step[each] == at]
        if (width := len(passed) + len(new)) > dialect.most_columns:
            raise InputError(
                f"This student's SQL needs {width:,} columns at once, and the database allows "
                f"{dialect.most_columns:,}. Use --format onnx, or --dialect duckdb."
            )
        columns = ",\n    ".join(filter(None, [", ".join(passed), *new]))
        source = f"{prefix}{at - 1}" if at > 1 else table
        for owner in {names[each.args[0]] for each in names if each.joined and step[each] == at}:
            source += f" LEFT JOIN {SUMS} ON {SUMS}.id = {owner}"
        select = f"\n  SELECT\n    {columns}\n  FROM {source}\n"
        parts.append(f"{prefix}{at} AS {dialect.step.format(select)}")
    return parts, [names[each] for each in wanted]


def _query(outputs: dict[str, Sql], table: str, dialect: Dialect, first: Sequence[str]) -> str:
    """Return the SELECT, after the `first` steps. A parallel engine mixes rows, so it sorts them."""
    order = [Sql(dialect.place)] if dialect.place else []
    parts, names = _steps([*order, *outputs.values()], table, dialect, "step")
    steps, last = "WITH " + ",\n".join([*first, *parts]) + "\n", f"step{len(parts)}"
    if dialect.wrapped:
        steps, last = "", f"(\n{steps}SELECT * FROM {last}\n)"
    chosen = ",\n  ".join(
        f"{own} AS {dialect.identifier(name)}"
        for name, own in zip(outputs, names[len(order) :], strict=True)
    )
    ending = f"ORDER BY scored.{names[0]}\n" if order else ""
    return f"{steps}SELECT\n  {chosen}\nFROM {last} scored\n{ending}"
