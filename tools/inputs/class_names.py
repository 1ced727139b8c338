"""The names that a Hugging Face `ClassLabel` gives to the numbers in a table's column."""

import json
from dataclasses import dataclass
from typing import Any

from .reading import Reading

#: The key under which a record carries its `ClassNames`. No column has a name with a zero in it.
CLASS_NAMES = "\0class names"


@dataclass(frozen=True, eq=False)
class ClassNames:
    """Shared by the records of a batch. It compares by identity, so that it is quick as a key."""

    names: tuple[str, ...]


def class_names(record: Any, path: str) -> tuple[str, ...] | None:
    """The names that the record's table gives to the numbers at this path, if it gives any."""
    found = record.get(CLASS_NAMES)
    return found.names if found else None


def class_names_in(schema: Any, reading: Reading) -> dict[str, ClassNames]:
    """What to add to each record of an Arrow schema, in whose metadata `datasets` describes its columns."""
    if reading.label is None:
        return {}
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for key in [reading.label] if reading.label in feature else reading.label.split("."):
            feature = _inner(feature)[key]
        feature = _inner(feature)
        return {CLASS_NAMES: ClassNames(tuple(map(str, feature["names"])))} if "_type" in feature else {}
    except (KeyError, IndexError, TypeError, ValueError):
        return {}


def _inner(feature: Any) -> Any:
    """What a list feature holds, in the spellings of each version of `datasets`."""
    if isinstance(feature, list):
        return feature[0]
    return feature.get("feature", feature) if isinstance(feature, dict) and "_type" in feature else feature
