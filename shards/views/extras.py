"""Importing the optional libraries, with advice for someone who lacks one."""

import importlib
from typing import Any

from ..errors import UsageError


def arrow() -> Any:
    """The `pyarrow` module, with `pyarrow.compute` and `pyarrow.parquet` loaded."""
    return _imported(["pyarrow", "pyarrow.compute", "pyarrow.parquet"], "Columns need pyarrow", "arrow")


def duckdb() -> Any:
    return _imported(["duckdb", "pyarrow"], "A filter in SQL needs DuckDB and pyarrow", "sql")


def _imported(names: list[str], finding: str, extra: str) -> Any:
    try:
        first, *_ = map(importlib.import_module, names)
    except ImportError:
        raise UsageError(f"{finding}. Run `pip install 'tokenfeed[{extra}]'`.") from None
    return first
