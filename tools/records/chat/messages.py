"""Reading the many ways in which data sets write messages, and their marks for what not to train on."""

from collections.abc import Mapping
from typing import Any, get_origin

import msgspec
import numpy as np

from ...inputs import BadRecordError
from ..fields import WRONG_SHAPE, truth_of

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call", "function_calls")

#: The key that a reply gets in place of any tool's mark that it is not to be trained on.
UNTRAINED = "\0untrained"

# The type decides, since some data sets give an image an empty "text" too.
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_CALL_PARTS = {"name", "arguments", "id"}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}


def says_something(message: Message) -> bool:
    """Whether the message has text, reasoning or a tool call."""
    return bool(message["content"].strip()) or any(map(message.get, REASONING_KEYS + CALL_KEYS))


def read_messages(value: Any, key: str) -> list[Message]:
    """Messages with a known `role` and text as `content`. ShareGPT's `from` and `value` are understood."""
    if not isinstance(value, list | tuple):
        raise BadRecordError(WRONG_SHAPE, f'"{key}" is not a list of messages')
    return [_read_message(each, f'message {number} of "{key}"') for number, each in enumerate(value, 1)]


def _read_message(value: Any, where: str) -> Message:
    if not isinstance(value, dict):
        raise BadRecordError(WRONG_SHAPE, f"{where} is not an object")
    # Arrow gives every message the keys of all, with nulls that a template would print as "None".
    message = {key: item for key, item in value.items() if item is not None}
    role = message.pop("role", message.pop("from", None))
    if not isinstance(role, str) or role.lower() not in _ROLES:
        found = f"the role {role[:40]!r}" if isinstance(role, str) else "no role"
        raise BadRecordError("unknown role", f"{where} has {found}. Use system, user, assistant or tool")
    if isinstance(calls := message.get("tool_calls"), str):
        message["tool_calls"] = read_json(calls, list[dict[str, Any]], f'"tool_calls" in {where}')
    # Some templates take a message that has this key for a call, even if the list is empty.
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    content = message.pop("content", message.pop("value", "" if any(map(message.get, CALL_KEYS)) else None))
    if isinstance(content, list) and all(isinstance(each, dict) for each in content):
        content = _joined_parts(content, where)
    if not isinstance(content, str):
        raise BadRecordError(WRONG_SHAPE, f"{where} needs text, and only text, as its content")
    if role.lower() == "function_call" and not any(map(message.get, CALL_KEYS)):
        content, message["tool_calls"] = "", as_tool_calls(content, where)
    role = _ROLES[role.lower()]
    # A mark that is not understood stays in the message, and is reported as any key that is not printed.
    for key, trains in marks_in(message).items():
        if role == "assistant" and trains is False:
            message[UNTRAINED] = True
        if trains is False or (trains and (role == "assistant" or key == "weight")):
            del message[key]
    return {"role": role, "content": content, **message}


def _joined_parts(parts: list[dict[str, Any]], where: str) -> str | None:
    """The text of a content that is a list, or None if it holds anything else."""
    if not all(all(marks_in(part).values()) for part in parts):
        finding = f"{where} marks a part of its content as not to be trained on"
        raise BadRecordError(WRONG_SHAPE, f'{finding}. Mark the whole message, with "train": false')
    texts: list[Any] = [part.get("text") if part.get("type") in _TEXT_TYPES else None for part in parts]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else None


def as_tool_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """A "function_call" of ShareGPT or of OpenAI's older API, as the "tool_calls" that templates print."""
    try:
        value = msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, UnicodeError):
        value = None
    calls = value if value and isinstance(value, list) else [value]
    if not all(isinstance(call, dict) and "name" in call and call.keys() <= _CALL_PARTS for call in calls):
        shape = 'a JSON object with "name" and "arguments", or a list of those'
        raise BadRecordError(WRONG_SHAPE, f"the function call in {where} is not {shape}")
    return [
        {"type": "function", "function": {"name": call["name"], "arguments": call.get("arguments", {})}}
        | ({"id": call["id"]} if "id" in call else {})
        for call in calls
    ]


def read_json(value: Any, shape: Any, name: str) -> Any:
    """An object or a list of objects, or None if it is empty. Columnar formats often hold it as JSON text."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    try:
        decoded = msgspec.json.decode(value) if value and isinstance(value, str) else value
        return msgspec.convert(decoded, shape) if decoded else None
    except (msgspec.DecodeError, UnicodeError):
        wanted = "an object" if get_origin(shape) is dict else "a list of objects"
        raise BadRecordError(WRONG_SHAPE, f"{name} is not {wanted}") from None


#: Each key, with the value that means "do not train on this".
_MARKS = {
    **dict.fromkeys(("train", "training", "trainable", "train_on", "weight", "label"), False),
    **dict.fromkeys(("loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"), False),
    "masked": True,
}
#: These describe a whole record. "label" and "kto_tag" are false for a reply that the model should avoid.
RECORD_MARKS = (*_MARKS, "kto_tag", "mask", "message_loss_mask")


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
