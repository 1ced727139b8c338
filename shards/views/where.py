"""A filter in SQL, checked once and then run by DuckDB on one shard at a time."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..advice import option
from ..arrays import Array
from ..errors import UsageError
from ..reader import ShardReader
from .extras import duckdb
from .table import ShardTable, column_types, columns_digest, empty_table, unknown_column

# DuckDB marks functions such as random() as volatile. These also depend on the clock, the machine or the
# session, but have the same mark as year(). Some are written without brackets.
_AMBIENT = re.compile(
    r"now|today|ago|age|version|getenv|getvariable|get_block_size|in_search_path|local(time|timestamp)"
    r"|transaction_timestamp|txid_current|pg_\w+|(get_)?current_\w+"
)
# What looks beyond one document's values would see only one shard.
_BEYOND_ONE_ROW = ("SUBQUERY", "WINDOW", "STAR", "POSITIONAL_REFERENCE")


@dataclass(frozen=True)
class Where:
    """The documents for which an expression is true. Null is false."""

    expression: str

    def key(self, reader: ShardReader) -> Any:
        return ["where", self.expression, columns_digest(reader.manifest, self._columns(reader))]

    def check(self, reader: ShardReader) -> None:
        """Raise a `UsageError` unless this is a condition that gives every rank the same documents."""
        types = column_types(reader.manifest)
        with self._refusing_errors(reader), _cursor() as cursor:
            tree = cursor.execute("SELECT json_serialize_sql(?)", [f"SELECT {self._parsed()}"]).fetchone()[0]
            for node in _nodes(json.loads(tree)):
                self._check_node(node, {name.lower() for name in types})
            rows = cursor.from_arrow(empty_table(reader.manifest, self._columns(reader)))
            kind = str(rows.select(self._parsed()).types[0])
            if kind != "BOOLEAN":
                raise self._refusal(f"gives {kind}, not true or false. Compare it, as in quality > 0.5.")
            rows.filter(self._parsed())  # This refuses an aggregate, such as avg().

    def passes(self, table: ShardTable) -> Array:
        rows = table.read(self._columns(table.reader))
        with self._refusing_errors(table.reader), _cursor() as cursor:
            (verdicts,) = cursor.from_arrow(rows).select(self._parsed()).fetchnumpy().values()
        mask: Array = np.ma.filled(verdicts, False)
        return mask

    def _columns(self, reader: ShardReader) -> list[str]:
        """The columns whose names occur. This needs no parser, so a stored view is found without DuckDB."""
        text = self.expression.lower().replace('""', '"')
        names = column_types(reader.manifest)
        patterns = {name: rf"(?<!\w){re.escape(name.lower())}(?!\w)" for name in names}
        return [name for name, pattern in patterns.items() if name == "document" or re.search(pattern, text)]

    def _parsed(self) -> Any:
        return duckdb().SQLExpression(self.expression)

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
        if is_volatile or (_AMBIENT.fullmatch(name) and not is_column and not is_span):
            raise self._refusal(
                f"uses {name}, which can differ between ranks or days. Write a fixed value, or take a random "
                f"sample with {option('fraction')}."
            )

    def _refusal(self, finding: str) -> UsageError:
        return UsageError(f"{option('where', self.expression)} {finding}")

    @contextlib.contextmanager
    def _refusing_errors(self, reader: ShardReader) -> Iterator[None]:
        failure = duckdb().Error
        try:
            yield
        except failure as error:
            types, finding = column_types(reader.manifest), str(error).partition("\n")[0].rstrip(".!")
            if missing := re.search(r'Referenced (?:column|table) "(.*?)" (was )?not found', finding):
                unknown = unknown_column(reader.store.url, missing[1], list(types))
                quoted = f'"{missing[1]}"' in self.expression
                raise UsageError(f"{unknown}{' In SQL, text goes in single quotes.' * quoted}") from None
            columns = ", ".join(f"{name} ({kind})" for name, kind in types.items())
            raise self._refusal(f"cannot be run: {finding}. The columns are {columns}.") from None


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
    """One for each process, since a database does not survive a fork. It opens no file and no address."""
    closed = ("enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions")
    database = duckdb().connect(config={"threads": 1, **dict.fromkeys(closed, False)})
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    database.execute("SET GLOBAL Calendar = 'gregorian'")
    return database


@functools.cache
def _volatile_functions() -> set[str]:
    query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
    with _cursor() as cursor:
        return {name for (name,) in cursor.execute(query).fetchall()}
