"""The ways in which data sets write a conversation, brought to one."""

from typing import Any, get_origin

import msgspec
import numpy as np

from .encoder import BadRecordError
from .structured import WRONG_SHAPE

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call", "function_calls")

# Some data sets give a content of these types an empty "text" too.
_MEDIA = ("image", "image_url", "video", "audio")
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
        texts: list[Any] = [each.get("text") if each.get("type") not in _MEDIA else None for each in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise BadRecordError(WRONG_SHAPE, f"{where} needs text, and only text, as its content")
    return {"role": _ROLES[role.lower()], "content": content, **message}


def read_json(value: Any, shape: Any, name: str) -> Any:
    """An object or a list of objects, or None if it is empty. Columnar formats often hold it as JSON text."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    try:
        decoded = msgspec.json.decode(value) if value and isinstance(value, str) else value
        return msgspec.convert(decoded, shape) if decoded else None
    except (msgspec.DecodeError, UnicodeError):
        wanted = "an object" if get_origin(shape) is dict else "a list of objects"
        raise BadRecordError(WRONG_SHAPE, f"{name} is not {wanted}") from None
