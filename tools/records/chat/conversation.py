"""Gathering a conversation from the columns of a record, in the shapes that data sets use."""

from math import isnan
from numbers import Number
from typing import Any, NamedTuple

from ....shards.advice import option
from ...inputs import BadRecordError, value_at
from ..fields import WRONG_SHAPE, missing, text_at
from .messages import RECORD_MARKS, Message, limiting_marks, read_json, read_messages

_CONVERSATION_KEYS = ("messages", "conversations")
_SYSTEM_KEYS = ("system", "system_prompt")
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_EXTRA_KEYS = ("tools", "documents")
#: Where data sets keep a prompt, or a part of one, when its column is not called "prompt".
PROMPT_KEYS = ("question", "instruction", "input", "inputs", "query", "problem", "context", "history")
#: The columns that have a standard meaning beside the messages, wherever those are.
BESIDE_KEYS = ("prompt", *_SYSTEM_KEYS, *_EXTRA_KEYS, "functions", "chat_template_kwargs", *_MEDIA_KEYS)
#: The columns in which the messages are looked for when no field is named.
USUAL_KEYS = (*_CONVERSATION_KEYS, "completion", "instruction", "input", "output", "history")

# A record with none of these columns cannot lose anything, so most records are spared the checks for that.
_CHECKED_KEYS = frozenset(BESIDE_KEYS + PROMPT_KEYS + RECORD_MARKS) - {"prompt"}

_ONLY_TEXT = "A corpus holds only text"
_NOT_IN_MESSAGES = "The messages do not have what that column holds, so add it to them"


class Conversation(NamedTuple):
    """What a record gives to the chat template."""

    messages: list[Message]
    #: How many of the messages are a prompt, whose replies are not labelled.
    prompt: int
    #: The tools and the documents, where the record has them.
    extras: dict[str, Any]
    #: The record's own variables for the template.
    variables: dict[str, Any]
    #: Advice for each column that the conversation lacks, by the column's name.
    lost: dict[str, str]


class Pair(NamedTuple):
    """A prompt and a completion as text, which go through no template."""

    prompt: str
    completion: str
    lost: dict[str, str]


def is_pair(record: Any, field: str | None) -> bool:
    """Whether the record is a `Pair`. `field` is the path of the messages, if the caller named one."""
    if not isinstance(record, dict) or not isinstance(record.get("prompt"), str):
        return False
    if field:
        return isinstance(value_at(record, field), str)
    if any(record.get(key) is not None for key in _CONVERSATION_KEYS):
        return False
    completion = record.get("completion")
    no_instruction = record.get("instruction") is None
    return no_instruction if completion is None else not isinstance(completion, list | tuple)


def read_record(record: dict[str, Any], field: str | None, needs_reply: bool) -> Conversation | Pair:
    """Raises `BadRecordError`. Without `needs_reply`, a prompt or an instruction alone will do."""
    # Data frames write NaN for a missing value.
    record = {
        key: value
        for key, value in record.items()
        if value is not None and not (isinstance(value, float) and isnan(value))
    }
    may_lose = not _CHECKED_KEYS.isdisjoint(record)
    lost = dict.fromkeys(_filled(record, _MEDIA_KEYS), _ONLY_TEXT) if may_lose else {}
    if needs_reply and may_lose:
        advice = "That column limits what is trained on, and only a message's own mark is followed"
        lost |= dict.fromkeys(limiting_marks(record), f'{advice}. Mark each such reply with "train": false')
    if is_pair(record, field):
        key = field or "completion"
        reply = text_at(record, key) if needs_reply or value_at(record, key) is not None else ""
        prompt = text_at(record, "prompt")
        if not may_lose:
            return Pair(prompt, reply, lost)
        said = [{"content": prompt + reply}]
        advice = f'Add it to "prompt", or give a {option("chat_template")} that prints it'
        keys = (*_SYSTEM_KEYS, *_EXTRA_KEYS, "functions")
        lost |= dict.fromkeys(unsaid(record, keys, said), advice)
        return Pair(prompt, reply, lost | _unused_prompts(record, field, said))

    key = field or next((key for key in _CONVERSATION_KEYS if record.get(key) is not None), "completion")
    value, has_prompt = value_at(record, key), record.get("prompt") is not None
    if not field and value is None and record.get("instruction") is not None:
        messages, length = _with_prompt(record, _alpaca(record, needs_reply), lost)
        lost |= _unused_prompts(record | {"history": None}, field, messages)
    elif key == "completion" and has_prompt and (value is not None or not needs_reply):
        asked = _as_messages(record["prompt"], "prompt", "user")
        messages, length = asked + _as_messages(value, key, "assistant"), len(asked)
        lost |= _unused_prompts(record, field, messages)
    elif value is not None and (field or key != "completion"):
        is_reply = has_prompt and field
        given = _as_messages(value, key, "assistant") if is_reply else read_messages(value, key)
        messages, length = _with_prompt(record, given, lost)
        if given and given[0]["role"] == "assistant":
            lost |= _unused_prompts(record, field, messages)
        if not field:
            lost |= dict.fromkeys(unsaid(record, ("completion",), messages), _NOT_IN_MESSAGES)
    else:
        usual = '"messages", "conversations", "prompt" with "completion", or "instruction" with "output"'
        raise missing(f'"{field}" field' if field else usual, record)

    for name in _SYSTEM_KEYS:
        system = record.get(name)
        has_system = messages and messages[0]["role"] in ("system", "developer")
        if has_system or not isinstance(system, str):
            lost |= dict.fromkeys(unsaid(record, (name,), messages[:1]), _NOT_IN_MESSAGES)
        elif messages and system.strip():
            messages, length = [{"role": "system", "content": system}, *messages], length + 1

    extras = {"tools": read_json(record.get("tools"), list[dict[str, Any]], '"tools"')}
    # This is the name for tools in OpenAI's older API.
    if not extras["tools"]:
        functions = read_json(record.get("functions"), list[dict[str, Any]], '"functions"') or []
        extras["tools"] = [{"type": "function", "function": each} for each in functions]
    try:
        extras["documents"] = read_json(record.get("documents"), list[dict[str, Any]], '"documents"')
    except BadRecordError:
        # Data sets use this name for other things too.
        lost |= dict.fromkeys(_filled(record, ("documents",)), "A template takes a list of objects there")
    variables = read_json(record.get("chat_template_kwargs"), dict[str, Any], '"chat_template_kwargs"')
    return Conversation(messages, length, {k: v for k, v in extras.items() if v}, variables or {}, lost)


def _with_prompt(
    record: dict[str, Any], messages: list[Message], lost: dict[str, str]
) -> tuple[list[Message], int]:
    """The messages after any "prompt" that they lack, and how many messages are the prompt.

    Some data sets keep the prompt apart from the reply. Others repeat it beside the whole conversation.
    """
    given = record.get("prompt")
    if messages and messages[0]["role"] == "assistant":
        prompt = _as_messages(given, "prompt", "user")
        return prompt + messages, len(prompt)
    if not _repeats(given, messages):
        lost |= dict.fromkeys(_filled(record, ("prompt",)), _NOT_IN_MESSAGES)
        return messages, 0
    prompt = _as_messages(given, "prompt", "user")
    return messages, len(prompt) if prompt != messages and messages[: len(prompt)] == prompt else 0


def _repeats(value: Any, messages: list[Message]) -> bool:
    """Whether a column, of text or of messages, says nothing that these messages lack."""
    try:
        texts = [each["content"].strip() for each in _as_messages(value, "", "")]
    except BadRecordError:
        return False
    return all(any(text in message["content"] for message in messages) for text in texts)


def _filled(record: dict[str, Any], keys: tuple[str, ...]) -> list[str]:
    """Those of these columns that hold something. A number is a count or an id under the same name."""
    values = ((key, record[key]) for key in keys if key in record)
    return [
        key
        for key, value in values
        if not isinstance(value, Number | None)
        and (not isinstance(value, str | list | tuple | dict) or value)
    ]


def unsaid(record: dict[str, Any], keys: tuple[str, ...], messages: list[Message]) -> list[str]:
    """Those of these columns that say something which the messages lack."""
    return [key for key in _filled(record, keys) if not _repeats(record[key], messages)]


def _unused_prompts(record: dict[str, Any], field: str | None, messages: list[Message]) -> dict[str, str]:
    """Advice for each column that looks like a part of the prompt, and that the messages lack."""
    keys = tuple(key for key in PROMPT_KEYS if key != (field or "").partition(".")[0])
    return dict.fromkeys(
        unsaid(record, keys, messages), 'If that is part of the prompt, put it into "prompt"'
    )


def _as_messages(value: Any, key: str, role: str) -> list[Message]:
    """A list of messages, or a text that is one message of this role."""
    if value is None or isinstance(value, str):
        return [{"role": role, "content": value}] if value else []
    return read_messages(value, key)


def _alpaca(record: dict[str, Any], needs_reply: bool) -> list[Message]:
    """The user says the instruction, a blank line and the input. "history" holds earlier exchanges."""
    asked = [text_at(record, key) for key in ("instruction", "input") if record.get(key) is not None]
    history = read_json(record.get("history"), list[Any], '"history"') or []
    if not all(isinstance(pair, list | tuple) and list(map(type, pair)) == [str, str] for pair in history):
        raise BadRecordError(WRONG_SHAPE, '"history" is not a list of pairs of an instruction and an output')
    texts = [*(text for pair in history for text in pair), "\n\n".join(filter(str.strip, asked))]
    if needs_reply or record.get("output") is not None:
        texts.append(text_at(record, "output"))
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
