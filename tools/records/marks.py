"""The marks with which other tools say that a message or a record is not to be trained on."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

#: Each key, with the value that means "do not train on this".
_MARKS = {
    **dict.fromkeys(("train", "training", "trainable", "train_on", "weight", "label"), False),
    **dict.fromkeys(("loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"), False),
    "masked": True,
}
#: These describe a whole record. "label" and "kto_tag" are false for a reply that the model should avoid.
RECORD_MARKS = (*_MARKS, "kto_tag", "mask", "message_loss_mask")
_WORDS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def truth_of(value: Any) -> bool | None:
    """True for 1 and false for 0, however a file spells them. None for any other value."""
    if isinstance(value, str):
        return _WORDS.get(value.strip().lower())
    return bool(value) if isinstance(value, Real | np.bool_) and value in (0, 1) else None


def marks_in(message: Mapping[str, Any]) -> dict[str, bool | None]:
    """Whether each of a message's marks allows training. None stands for a value such as a weight of 0.5."""
    truths = {key: truth_of(message[key]) for key in message.keys() & _MARKS if message[key] is not None}
    return {key: None if truth is None else truth != _MARKS[key] for key, truth in truths.items()}


def limiting_marks(record: Mapping[str, Any]) -> list[str]:
    """The columns that ask for something other than training on all of a record's replies."""
    given = ((key, record.get(key)) for key in RECORD_MARKS)
    return [key for key, value in given if value is not None and str(value) and _limits(key, value)]


def _limits(key: str, value: Any) -> bool:
    if key == "label":
        # Any other value is a class or a score, which says nothing about the loss.
        return str(value).lower() == "false"
    if key == "mask":
        # NeMo names the role that gets no loss.
        return str(value).lower() not in ("user", "human")
    values = value if isinstance(value, list | tuple) else [value]
    return any(truth_of(each) in (None, _MARKS.get(key, False)) for each in values)
