"""Values from typed columns as their authors wrote them, which is how JSON would give them.

Arrow gives every object in a column the keys of all the others, filled with nulls. A chat template would
print those: a call of one tool would carry the arguments of every other tool.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

Restore = Callable[[Any], Any]


def restorer(kind: Any, *, parse_json: bool = True) -> Restore | None:
    """A function that undoes what Arrow does to a value of this type, or None if it does nothing.

    `datasets` has already parsed the JSON in its rows, and needs `parse_json=False`.
    """
    from pyarrow import types

    restore: Restore
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _parsed if parse_json else None
    if types.is_struct(kind):
        inner = {field.name: restorer(field.type, parse_json=parse_json) or _same for field in kind}
        # A key that is null wherever it occurs was written so.
        kept = {field.name for field in kind if types.is_null(field.type)}

        def restore(value: Any) -> Any:
            return {key: inner[key](item) for key, item in value.items() if item is not None or key in kept}
    elif types.is_map(kind):
        of_item = restorer(kind.item_type, parse_json=parse_json) or _same

        def restore(value: Any) -> Any:
            return {key: of_item(item) for key, item in dict(value).items()}
    elif hasattr(kind, "value_field") and (of_each := restorer(kind.value_type, parse_json=parse_json)):

        def restore(value: Any) -> Any:
            return list(map(of_each, value))
    else:
        return None
    return lambda value: None if value is None else restore(value)


def _same(value: Any) -> Any:
    return value


def _parsed(text: str | None) -> Any:
    try:
        return text and json.loads(text)
    except (ValueError, RecursionError):
        return text


def as_lists(value: Any, *, from_arrow: bool = False) -> Any:
    """A value whose Arrow type is unknown, with lists for arrays and without the nulls that Arrow added.

    pandas holds Arrow's lists as NumPy arrays, so whatever is in such an array came from Arrow.
    """
    if isinstance(value, np.ndarray):
        items = value.tolist()
        return as_lists(items, from_arrow=True) if value.dtype == object else items
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [as_lists(item, from_arrow=from_arrow) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not from_arrow}
        return {key: as_lists(item, from_arrow=from_arrow) for key, item in kept.items()}
    return value
