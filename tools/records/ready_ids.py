"""Records that are token ids already."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ...shards.arrays import Array
from ...shards.format.tokenizer import TokenizerInfo
from ..inputs import BadRecordError, value_at
from .fields import WRONG_SHAPE, missing

_IDS, _ATTENTION = "input_ids", "attention_mask"
_OTHER_IDS = ("token_ids", "tokens", "ids")
_MASKS = (
    *("labels", "assistant_masks", "assistant_tokens_mask", "completion_mask", "response_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "loss_weights", "train_mask"),
)
_NO_LABEL = -100


class Ready(NamedTuple):
    """A tokenized record without its padding."""

    ids: Array
    #: For each column that says which tokens are labels, a bool for each id.
    masks: dict[str, Array]
    #: The columns that have the name of such a mask, but do not fit the ids.
    unusable: list[str]

    def hiding(self) -> list[str]:
        """The masks that keep some token from being a label. A document's first token never is one."""
        return [name for name, mask in self.masks.items() if not mask[1:].all()]


def mask_advice(names: Iterable[str]) -> dict[str, str]:
    """Advice for each of these unusable masks."""
    advice = 'A mask has a 0 or 1 for each id, and "labels" has the id itself or -100, unshifted'
    return {name: f'"{name}" does not fit the ids. {advice}' for name in names}


def _stem(field: str) -> str | None:
    """What the names of the masks begin with, or None if the field is not named as ids are."""
    last = field.rpartition(".")[2]
    if field.endswith(_IDS):
        return field.removesuffix(_IDS)
    return field.removesuffix(last) if last in _OTHER_IDS else None


@functools.cache
def keys_beside(field: str) -> tuple[str, ...]:
    """The columns to read for a field that is named as ids are, and none for another field.

    The masks of "chosen_input_ids" are "chosen_attention_mask" and so on.
    """
    if (stem := _stem(field)) is None:
        return ()
    names = (stem + name for name in (_ATTENTION, *_MASKS))
    return tuple(dict.fromkeys([field.partition(".")[0], field, *names]))


def read_ready(record: dict[str, Any], field: str, tokenizer: TokenizerInfo) -> Ready:
    """The ids of a record whose `field` has `keys_beside`, and its masks. Raises `BadRecordError`."""
    if (given := value_at(record, field)) is None:
        raise missing(f'"{field}" field', record)
    ids, stem = checked_ids(given, tokenizer), _stem(field) or ""
    kept: Array | slice = slice(None)
    if (given := value_at(record, stem + _ATTENTION)) is not None:
        if (attention := _one_for_each(given, ids)) is None:
            finding = f'"{stem}{_ATTENTION}" does not have a number for each of the {len(ids):,} ids'
            raise BadRecordError(WRONG_SHAPE, finding)
        kept = attention != 0
    ready = Ready(ids[kept], {}, [])
    for name in _MASKS:
        if (given := value_at(record, stem + name)) is None:
            continue
        values = _one_for_each(given, ids)
        on, off = (ready.ids, _NO_LABEL) if name == "labels" else (1, 0)
        if values is not None and ((values[kept] == on) | (values[kept] == off)).all():
            ready.masks[stem + name] = values[kept] != off
        else:
            ready.unusable.append(stem + name)
    return ready


def _one_for_each(value: Any, ids: Array) -> Array | None:
    """The value as an array, if it has one number for each id."""
    try:
        numbers = np.asarray(value)
    except ValueError:
        return None
    return numbers if numbers.shape == ids.shape and numbers.dtype.kind in "biuf" else None


def checked_ids(record: Any, tokenizer: TokenizerInfo) -> Array:
    """A list or array of whole numbers in the tokenizer's range, as uint32."""
    if isinstance(record, list | tuple):
        kinds = set(map(type, record))
        strange = [each.__name__ for each in kinds if each is bool or not issubclass(each, int | np.integer)]
        if strange:
            finding = f"the list holds a value of type {min(strange)}, and token ids are whole numbers"
            raise BadRecordError("not text or ids", finding)
        least, most = min(record, default=0), max(record, default=0)
    else:
        record = np.asarray(record)
        if record.ndim != 1 or (record.size and record.dtype.kind not in "iu"):
            raise BadRecordError("not text or ids", "the field is neither text nor a flat list of token ids")
        least, most = (record.min(), record.max()) if record.size else (0, 0)
    if least < 0 or most >= tokenizer.size:
        raise BadRecordError(
            "id out of range",
            f"the id {least if least < 0 else most} is not in {tokenizer.name}, whose ids are 0 to "
            f"{tokenizer.size - 1:,}. Give the tokenizer that made the ids",
        )
    return np.asarray(record, np.uint32)
