"""A filter in SQL, checked once and then run by DuckDB on the rows of each shard."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..advice import option
from ..arrays import Array
from ..errors import UsageError
from ..format.reader import ShardReader
from .extras import arrow, duckdb
from .table import ShardTable, column_types, columns_digest, empty_table, unknown_column

# DuckDB marks functions such as random() as volatile. These also depend on the clock, the machine or the
# session, but have the same mark as year(). Some are written without brackets.
_ENVIRONMENT_FUNCTIONS = re.compile(
    r"now|today|ago|age|version|getenv|getvariable|get_block_size|in_search_path|local(time|timestamp)"
    r"|transaction_timestamp|txid_current|pg_\w+|(get_)?current_\w+"
)
# These kinds of expression look beyond one row. A filter runs shard by shard, so they would see only a part.
_BEYOND_ONE_ROW = ("SUBQUERY", "WINDOW", "STAR", "POSITIONAL_REFERENCE")
# DuckDB reads these names as calls of its own macros where there is no such column, so `user <> 'bot'` would
# be true of every document. `_database` replaces them with macros that such a call does not fit.
_USER_MACROS = ("user", "session_user")
_USER_MACRO_CALLED = re.compile(r'(\w+)"?\(missing_column\)')
#: How deep brackets and CASEs may nest. DuckDB has a limit too, but can take minutes to find it.
_DEEPEST = 100
_NESTING = re.compile(
    r"""'[^']*'|"[^"]*"|--.*|(?P<opens>[(\[{]|\bcase\b)|(?P<closes>[)\]}]|\bend\b)""", re.IGNORECASE
)
_TOO_DEEP = (
    f"is nested too deeply: the limit is {_DEEPEST} levels of brackets, or a few hundred operators on one "
    "value. Write alternatives as a list, as in id IN (3, 7, 12)."
)
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class Where:
    """The documents for which an expression is true. Null is false."""

    expression: str
    #: The argument that gave the expression, and what a null in its result becomes.
    _argument: ClassVar[str] = "where"
    _null: ClassVar[Any] = False

    def key(self, reader: ShardReader) -> Any:
        return ["where", self.expression, columns_digest(reader.manifest, self._columns(reader))]

    def record(self) -> list[Any]:
        return ["where", self.expression]

    def describe(self) -> str:
        return f"where {_shortened(self.expression)}"

    def check(self, reader: ShardReader) -> None:
        """Raise a `UsageError` unless this is a condition that gives every rank the same documents."""
        self._check_depth()
        types = column_types(reader.manifest)
        columns = {name.lower() for name in types}
        with self._refusing_errors(reader), _cursor() as cursor:
            parsed = self._parsed()
            tree = cursor.execute("SELECT json_serialize_sql(?)", [f"SELECT {parsed}"]).fetchone()[0]
            for node in _nodes(json.loads(tree)):
                self._check_node(node, columns)
            rows = cursor.from_arrow(empty_table(reader.manifest, self._columns(reader)))
            condition = self._as_condition(parsed, str(rows.select(parsed).types[0]))
            rows.filter(condition)  # This refuses an aggregate, such as avg().

    def _as_condition(self, parsed: Any, kind: str) -> Any:
        if kind != "BOOLEAN":
            raise self._refusal(f"gives {kind}, not true or false. Compare it, as in quality > 0.5.")
        return parsed

    def _result(self) -> Any:
        return self._parsed()

    def passes(self, table: ShardTable) -> Array:
        return self.passes_together(table.reader, [self.rows_of(table)])[0]

    def rows_of(self, table: ShardTable) -> Any:
        """The columns that the expression needs, as an Arrow table."""
        return table.read(self._columns(table.reader))

    def passes_together(self, reader: ShardReader, rows: Sequence[Any]) -> list[Array]:
        """A mask for each of several shards, from their `rows_of`. The expression is parsed only once."""
        with self._refusing_errors(reader), _cursor() as cursor:
            joined = cursor.from_arrow(arrow().concat_tables(rows))
            (verdicts,) = joined.select(self._result()).fetchnumpy().values()
        return np.split(np.ma.filled(verdicts, self._null), np.cumsum([len(each) for each in rows])[:-1])

    def _columns(self, reader: ShardReader) -> list[str]:
        """The columns whose names occur. This needs no parser, so a stored view is found without DuckDB."""
        text = self.expression.lower().replace('""', '"')
        names = [name for name in column_types(reader.manifest) if name == "document" or name.lower() in text]
        patterns = {name: rf"(?<!\w){re.escape(name.lower())}(?!\w)" for name in names}
        return [name for name, pattern in patterns.items() if name == "document" or re.search(pattern, text)]

    def _parsed(self) -> Any:
        return duckdb().SQLExpression(self.expression)

    def _check_depth(self) -> None:
        depth = 0
        for token in _NESTING.finditer(self.expression):
            depth += (token.lastgroup == "opens") - (token.lastgroup == "closes")
            if depth > _DEEPEST:
                raise self._refusal(_TOO_DEEP)

    def _check_node(self, node: dict[str, Any], columns: set[str]) -> None:
        if node["class"] in _BEYOND_ONE_ROW:
            raise self._refusal(
                "has a subquery, a window or a wildcard, and a filter sees one document at a time. "
                f"Work out the documents from the corpus's table, and give them as {option('documents')}."
            )
        name = (node.get("function_name") or node.get("column_names", [""])[0]).lower()
        is_column = node["class"] == "COLUMN_REF" and name in columns
        # With two arguments, age() is the time between them.
        is_span = name == "age" and len(node.get("arguments", node.get("children", ()))) != 1
        is_volatile = node["class"] == "FUNCTION" and name in _volatile_functions()
        if is_volatile or (_ENVIRONMENT_FUNCTIONS.fullmatch(name) and not is_column and not is_span):
            raise self._refusal(
                f"uses {name}, which can differ between ranks or days. Write a fixed value, or take a random "
                f"sample with {option('fraction')}."
            )

    def _refusal(self, finding: str) -> UsageError:
        return UsageError(f"{option(self._argument, _shortened(self.expression))} {finding}")

    @contextlib.contextmanager
    def _refusing_errors(self, reader: ShardReader) -> Iterator[None]:
        failure = duckdb().Error
        try:
            yield
        except RecursionError:
            raise self._refusal(_TOO_DEEP) from None
        except failure as error:
            types, finding = column_types(reader.manifest), str(error).partition("\n")[0].rstrip(".!")
            if "expression depth" in finding:
                raise self._refusal(_TOO_DEEP) from None
            missing = re.search(r'Referenced (?:column|table) "(.*?)" (was )?not found', finding)
            if missing := missing or _USER_MACRO_CALLED.search(str(error)):
                unknown = unknown_column(reader.store.url, missing[1], list(types))
                quoted = f'"{missing[1]}"' in self.expression
                raise UsageError(f"{unknown}{' In SQL, text goes in single quotes.' * quoted}") from None
            columns = ", ".join(f"{name} ({kind})" for name, kind in types.items())
            raise self._refusal(f"cannot be run: {_shortened(finding)}. The columns are {columns}.") from None


class Number(Where):
    """An expression that gives each document a number, which its `passes` returns. Null becomes NaN."""

    _argument, _null = "repeat", np.nan

    def _as_condition(self, parsed: Any, kind: str) -> Any:
        if not re.fullmatch(r"U?\w*INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*", kind):
            raise self._refusal(f"gives {kind}, not a number. Write it as CASE WHEN ... THEN 2 ELSE 1 END.")
        return parsed.isnotnull()

    def _result(self) -> Any:
        return self._parsed().cast("DOUBLE")


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    """Every expression in a syntax tree from `json_serialize_sql`."""
    if isinstance(tree, dict) and "class" in tree:
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child)


def _cursor() -> Any:
    """A connection for one thread."""
    return _database(os.getpid()).cursor()


@functools.cache
def _database(process: int) -> Any:
    """A database that can open no file and no address. Each process has one, as none survives a fork."""
    closed = ("enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions")
    database = duckdb().connect(config={"threads": 1, **dict.fromkeys(closed, False)})
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    database.execute("SET GLOBAL Calendar = 'gregorian'")
    for name in _USER_MACROS:
        database.execute(f'CREATE MACRO "{name}"(missing_column) AS NULL')
    return database


@functools.cache
def _volatile_functions() -> set[str]:
    query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
    with _cursor() as cursor:
        return {name for (name,) in cursor.execute(query).fetchall()}
