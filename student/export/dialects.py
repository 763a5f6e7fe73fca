"""What differs between databases. SQLGlot knows their syntax, and `DIALECTS` their behaviour."""

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import sqlglot
from sqlglot import exp

TABLE, CODES, CODE = "records", "codes", "code"
DIGITS = f"'{string.digits}'"
FINITE = "CASE WHEN {0} - {0} = 0 THEN {0} END"
#: SQLite has no regular expressions, and casts any text to a number.
NUMBER_BY_TRIMMING = (
    f"CASE WHEN RTRIM(LTRIM(LTRIM(LTRIM(LTRIM({{0}}, '+-'), {DIGITS}), '.'), {DIGITS}), {DIGITS}) "
    "IN ('', 'e', 'e+', 'e-') AND SUBSTR(LTRIM({0}, '+-.'), 1, 1) BETWEEN '0' AND '9' "
    "AND SUBSTR({0}, 2, 1) NOT IN ('+', '-') AND {0} NOT LIKE '%..%' AND RTRIM({0}, 'e+-') = {0} "
    "THEN CAST({0} AS DOUBLE PRECISION) END"
)
#: Numbers from 1e-299 to 1e308, if they have under 200 characters. A cast of others may fail.
IN_RANGE = (
    "'^[-+]?(([0-9]+[.]?[0-9]*|[.][0-9]+)(e[-+]?0*[0-9]?[0-9])?"
    "|[1-9]([.][0-9]*)?e[-+]?([12][0-9][0-9]|30[0-7]))$'"
)


def _as_it_is(_: "Dialect", __: Sequence[str]) -> str:
    return TABLE


def _in_either_case(dialect: "Dialect", names: Sequence[str]) -> str:
    """Return the table with these columns, each taken in lower case if the table has it so.

    PostgreSQL lowers the names in a CREATE TABLE unless they are quoted, and a query cannot know
    which they were. A name means the innermost column that has it: the table's own, then its
    lower-case twin, and last a cast that fails with a message.
    """
    if not (cased := [name for name in names if name != name.lower()]):
        return TABLE
    quoted = dialect.identifier
    errors = ",\n    ".join(
        f"CAST(TEXT {dialect.literal(f'{TABLE} has no column {name}')} AS INT) AS {quoted(name)}"
        for name in dict.fromkeys(map(str.lower, cased))
    )
    twins = ", ".join(f"{quoted(name.lower())} AS {quoted(name)}" for name in cased)
    own = f"SELECT {', '.join(map(quoted, names))} FROM (SELECT {TABLE}.*) AS stored"
    return (
        f"(SELECT\n    {errors}\n  ) AS absent, LATERAL (SELECT own.* FROM {TABLE},\n"
        f"    LATERAL (SELECT {twins}) AS twins,\n    LATERAL ({own}) AS own\n  ) AS {TABLE}"
    )


@dataclass(frozen=True)
class Dialect:
    """One database's SQL. In a template, {0} stands for what it is applied to.

    Attributes:
        name: SQLGlot's name for it.
        most_columns: How many columns a SELECT may have.
        text: A cell as text that is compared letter for letter.
        number: The templates that, one after another, make text a finite double or else NULL.
        exact: A typed cell as a double, where its text would lose digits. It is {1} of `number`.
        double: A constant as a double, where 1e0 is not one.
        step: One step's query, {0}, in a form that the planner will not merge into the next.
            Merging would double the size of the expressions at each step.
        place: A row's number as it is read, where the steps would lose that order.
        wrapped: Whether the WITH clause is inside a SELECT.
        unicode: What goes before a string that is not ASCII.
        upper: Whether names that need no quotes are stored in upper case.
        forbidden: The characters that a column's name cannot have. Each becomes an underscore.
        point: The code point of a character, or 0 or NULL for empty text.
        whole: A whole number in a type that has an exact remainder, up to 2^53.
        source: What the first step selects from, given the names of the columns that it reads.
    """

    name: str
    most_columns: int
    text: str
    number: tuple[str, ...]
    exact: str = ""
    double: str = "{0}"
    step: str = "({0})"
    place: str = ""
    wrapped: bool = False
    unicode: str = ""
    upper: bool = False
    forbidden: str = ""
    point: str = "UNICODE({0})"
    whole: str = "CAST({0} AS BIGINT)"
    source: Callable[["Dialect", Sequence[str]], str] = _as_it_is

    def identifier(self, name: str) -> str:
        if self.upper and re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII):
            name = name.upper()
        name = name.translate(dict.fromkeys(map(ord, self.forbidden), "_"))
        return exp.to_identifier(name, quoted=True).sql(self.name)

    def literal(self, text: str) -> str:
        return ("" if text.isascii() else self.unicode) + exp.Literal.string(text).sql(self.name)

    def translated(self, template: str) -> str:
        """Return a template that is written for PostgreSQL, and holds nobody's text, in this SQL."""
        return _translated(template, self)


@cache
def _translated(template: str, dialect: Dialect) -> str:
    named = re.sub(r"\{(\d)\}", r"_arg\1", template)
    tree = sqlglot.parse_one(f"SELECT {named}", read="postgres")
    # MySQL's TRIM takes a string to remove, where the others' takes a set of characters.
    for trim in reversed(list(tree.find_all(exp.Trim))) if dialect.name == "mysql" else ():
        run = f"[{''.join(sorted(trim.expression.name, key='-'.__eq__))}]+"
        pattern = exp.convert(f"^{run}" if trim.args["position"] == "LEADING" else f"{run}$")
        trim.replace(exp.func("REGEXP_REPLACE", trim.this, pattern, exp.convert("")))
    for literal in list(tree.find_all(exp.Literal)):
        if literal.is_string:
            literal.replace(exp.var(dialect.literal(literal.name)))
    return re.sub(r"_arg(\d)", r"{\1}", tree.expressions[0].sql(dialect.name))


#: SQLite and DuckDB share one text, which is also what an export is checked with.
SHARED = Dialect(
    "duckdb",
    most_columns=1 << 16,
    text="CAST({0} AS VARCHAR)",
    number=(NUMBER_BY_TRIMMING, FINITE),
    step="MATERIALIZED ({0})",
    place="ROW_NUMBER() OVER ()",
    wrapped=True,
    point="UNICODE(NULLIF({0}, ''))",
)
DIALECTS = {
    "sqlite": replace(SHARED, most_columns=2_000),
    "duckdb": SHARED,
    "postgres": Dialect(
        "postgres",
        most_columns=1_664,
        text='CAST({0} AS TEXT) COLLATE "C"',
        number=(
            f"CASE WHEN {{0}} ~ {IN_RANGE} AND OCTET_LENGTH({{0}}) < 200 THEN {{0}}::FLOAT8 END",
        ),
        double="{0}::FLOAT8",
        # This is no limit, but the planner takes it to leave a tenth of the rows. So the query seems
        # too cheap for the JIT compiler, which would spend minutes on its thousands of expressions.
        step="({0}  LIMIT (SELECT NULL::BIGINT)\n)",
        point="ASCII({0})",
        source=_in_either_case,
    ),
    "mysql": Dialect(
        "mysql",
        most_columns=4_096,
        # A step allows a double's text 22 characters, and cuts off the rest. The spaces make room.
        text=f"CONVERT(CONCAT({{0}}, '{' ' * 12}') USING utf8mb4) COLLATE utf8mb4_bin",
        number=(
            f"CASE WHEN {{0}} REGEXP {IN_RANGE} AND LENGTH({{0}}) < 200 THEN CAST({{0}} AS DOUBLE) END",
        ),
        step="({0}  LIMIT 9223372036854775807\n)",
        # MariaDB alone reads the comment. Without it, it would number the rows in any order.
        place="ROW_NUMBER() OVER (/*M!100601 ORDER BY ROWNUM() */)",
        unicode="_utf8mb4",
        point="ORD(CONVERT({0} USING utf32))",
        whole="CAST({0} AS SIGNED)",
    ),
    "tsql": Dialect(
        "tsql",
        most_columns=4_096,
        text="CAST({0} AS NVARCHAR(400)) COLLATE Latin1_General_100_BIN2",
        number=("CASE WHEN {0} <> '' THEN COALESCE({1}, TRY_CAST({0} AS FLOAT)) END", FINITE),
        exact="TRY_CAST({0} AS FLOAT)",
        step="(SELECT TOP 9223372036854775807 * FROM ({0}) AS own)",
        unicode="N",
    ),
    "oracle": Dialect(
        "oracle",
        most_columns=1_000,
        text="CAST({0} AS VARCHAR2(400))",
        number=("CAST({0} AS BINARY_DOUBLE DEFAULT NULL ON CONVERSION ERROR)", FINITE),
        double="CAST({0} AS BINARY_DOUBLE)",
        step="({0}  WHERE ROWNUM > 0\n)",
        upper=True,
        forbidden='"',
        point="ASCII(TO_NCHAR({0}))",
        whole="CAST({0} AS NUMBER(19))",
    ),
    "snowflake": Dialect(
        "snowflake",
        most_columns=1 << 16,
        text="CAST({0} AS VARCHAR)",
        number=("TRY_CAST({0} AS DOUBLE)", FINITE),
        double="CAST({0} AS DOUBLE)",
        upper=True,
    ),
    "bigquery": Dialect(
        "bigquery",
        most_columns=10_000,
        text="CAST({0} AS STRING)",
        number=("SAFE_CAST({0} AS FLOAT64)", FINITE),
        forbidden='!"$()*,./;?@[\\]^`{}~',
    ),
}
