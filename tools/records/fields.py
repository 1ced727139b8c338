"""Taking values out of a record that is an object, with an error that says what is wrong with it."""

from numbers import Real
from typing import Any

import numpy as np

from ...shards.advice import option
from ..inputs import CLASS_NAMES, BadRecordError, value_at

# The reasons under which bad records are counted.
MISSING_FIELD = "missing field"
WRONG_SHAPE = "wrong shape"
SURROGATE = "lone surrogate"

_WORDS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def truth_of(value: Any) -> bool | None:
    """True for 1 and false for 0, however a file spells them. None for any other value."""
    if isinstance(value, str):
        return _WORDS.get(value.strip().lower())
    return bool(value) if isinstance(value, Real | np.bool_) and value in (0, 1) else None


def columns_for(*paths: str | None) -> tuple[str, ...]:
    """The columns to read for these paths. "meta.body" may be a column, or lie in the column "meta"."""
    return tuple(dict.fromkeys(name for path in paths if path for name in (path.partition(".")[0], path)))


def require_unicode(*texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        finding = "the text holds a lone surrogate (half of a UTF-16 pair), which is not valid Unicode"
        raise BadRecordError(SURROGATE, finding) from None


def missing(wanted: str, record: dict[str, Any], advice: str = "") -> BadRecordError:
    """The error for a record that lacks what is `wanted`. It lists the fields that the record has."""
    keys = (key for key, value in record.items() if value is not None and key != CLASS_NAMES)
    present = ", ".join(f'"{key}"' for key in keys) or "no fields"
    return BadRecordError(MISSING_FIELD, f"no {wanted} (it has {present})" + f". {advice}" * bool(advice))


def text_at(record: dict[str, Any], key: str, named_by: str = "") -> str:
    """The text under a key that the record must have. `named_by` is the option that gave the key."""
    value = value_at(record, key)
    if value is None:
        raise missing(f'"{key}" field', record, named_by and f"Name the right one with {option(named_by)}")
    if not isinstance(value, str):
        raise BadRecordError(WRONG_SHAPE, f'"{key}" is not text')
    require_unicode(value)
    return value
