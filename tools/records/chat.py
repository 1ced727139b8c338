"""Conversations, and prompts with completions: documents with a loss mask."""

import functools
import json
import re
import secrets
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ...shards.arrays import Array, starts_of
from ...shards.manifest import LOSS_MASK
from ..declaring import declare
from .encoder import EMPTY, SPELLS_SPECIAL, BadRecordError
from .messages import Message, read_messages, read_tools
from .structured import Document, StructuredEncoder, missing, require_unicode, text_at
from .template import TEMPLATE_FAULT, Span, Template, Tools, says_something

NO_LABEL = "no label"

_CONVERSATION_KEYS = ("messages", "conversations")
# Stands for a special token that a message spells, while the template adds its own.
_HIDDEN = secrets.token_hex(12)
_HIDDEN_SPELLING = re.compile(f"{_HIDDEN}([0-9a-f]+)x")


@dataclass(frozen=True, kw_only=True)
class ChatEncoder(StructuredEncoder):
    """A token is a label if any of its characters is in a labelled turn."""

    loss_on: str | None = declare(
        None, "the turns of a chat to learn (default: assistant)", choices=("assistant", "last", "all")
    )

    columns = (LOSS_MASK,)
    telling_keys = ({"messages"}, {"conversations"}, {"prompt", "completion"})

    @property
    def fields(self) -> tuple[str, ...]:
        if self.field != "text":
            return (*dict.fromkeys([self.field.partition(".")[0], self.field]), "tools")
        return (*_CONVERSATION_KEYS, "prompt", "completion", "tools")

    def identity(self, record: Any) -> bytes:
        if self._is_plain(record):
            return json.dumps([record["prompt"], record["completion"]]).encode()
        return json.dumps([[each["role"], each["content"]] for each in self._messages(record)[0]]).encode()

    def refuse_templated(self, first_records: list[Any]) -> None:
        super().refuse_templated([record["prompt"] for record in first_records if self._is_plain(record)])

    def _is_plain(self, record: Any) -> bool:
        """Whether the record is a prompt and a completion as text, which go through no template."""
        return (
            isinstance(record, dict)
            and self.field == "text"
            and all(record.get(key) is None for key in _CONVERSATION_KEYS)
            and isinstance(record.get("prompt"), str)
        )

    def _messages(self, record: dict[str, Any]) -> tuple[list[Message], int]:
        """The conversation, and how many of its messages are a prompt."""
        if self.field != "text":
            value = record.get(self.field)
            if value is None:
                value = functools.reduce(_step, self.field.split("."), record)
            if value is None:
                raise missing(f'"{self.field}" field', record)
            return read_messages(value, self.field), 0
        for key in _CONVERSATION_KEYS:
            if record.get(key) is not None:
                return read_messages(record[key], key), 0
        if record.get("prompt") is None or record.get("completion") is None:
            raise missing('"messages", "conversations", or "prompt" with "completion"', record)
        prompt = read_messages(record["prompt"], "prompt")
        return prompt + read_messages(record["completion"], "completion"), len(prompt)

    def _encode_one(self, record: dict[str, Any]) -> Document | str:
        if self._is_plain(record):
            return self._encode_plain(text_at(record, "prompt"), text_at(record, "completion"))
        messages, prompt = self._messages(record)
        if not messages:
            return EMPTY
        replies = [
            number for number in range(prompt, len(messages)) if messages[number]["role"] == "assistant"
        ]
        wanted = [
            number
            for number in (replies[-1:] if self.loss_on == "last" else replies)
            if says_something(messages[number]) and messages[number].get("weight") != 0
        ]
        if not wanted and self.loss_on != "all":
            return NO_LABEL
        return self._encode_conversation(messages, read_tools(record.get("tools")), wanted)

    def _encode_plain(self, prompt: str, completion: str) -> Document | str:
        ids, mask = self._labelled([prompt, completion])
        if not len(ids):
            return EMPTY
        if self.loss_on != "all" and not (completion.strip() and mask.any()):
            return NO_LABEL
        head, tail = self.tokenizer.wrapping.prefix, self._tail()
        if self._parses:
            head = () if tuple(ids[: len(head)]) == head else head
            tail = () if tuple(ids[len(ids) - len(tail) :]) == tail else tail
        return self._document(ids, mask, head, tail, self._notes(prompt, completion))

    def _encode_conversation(
        self, messages: list[Message], tools: Tools, wanted: list[int]
    ) -> Document | str:
        template = self._template
        hidden, hidden_tools = self._hide(messages), self._hide(tools)
        notes = (SPELLS_SPECIAL,) if (hidden, hidden_tools) != (messages, tools) else ()
        if not self._parses:
            messages, tools = hidden, hidden_tools
        text = template.render(messages, tools)
        require_unicode(text)
        spans = template.turns(text, messages, tools, wanted)
        # A template without end-of-turn tokens would never teach the model to stop.
        open_ended = wanted[-1:] == [len(messages) - 1] and not template.ends_in_special(text, spans[-1])
        ids, mask = self._labelled([self._reveal(part) for part in _cut(text, spans)])
        if np.isin(ids, self.tokenizer.info.special_ids).sum() < len(self._specials.findall(text)):
            raise BadRecordError(TEMPLATE_FAULT, "the tokenizer does not parse its template's special tokens")
        if not len(ids) or not (mask.any() or self.loss_on == "all"):
            return NO_LABEL
        tail = self._tail() if open_ended else ()
        return self._document(ids, mask, (), () if tuple(ids[-1:]) == tail else tail, notes)

    def _hide(self, value: Any) -> Any:
        """The same JSON value with no special token spelled in it."""
        if isinstance(value, str):
            return self._specials.sub(lambda found: f"{_HIDDEN}{found[0].encode().hex()}x", value)
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list | tuple) else value

    def _reveal(self, text: str) -> str:
        """For the engine: the template's special tokens by their aliases, the hidden ones as text."""
        aliases = self._load().aliases
        text = self._specials.sub(lambda found: aliases.get(found[0], found[0]), text)
        return _HIDDEN_SPELLING.sub(lambda found: bytes.fromhex(found[1]).decode(), text)

    def _labelled(self, parts: list[str]) -> tuple[Array, Array]:
        """The ids of the joined parts, and which of them touch the second part, the fourth, and so on."""
        ids, offsets = self._load().reference.with_offsets("".join(parts))
        mask = np.zeros(len(ids), bool)
        edges = starts_of(list(map(len, parts)))
        for start, stop in zip(edges[1::2], edges[2::2], strict=False):
            mask |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        return ids, mask

    def _document(
        self, ids: Array, mask: Array, head: tuple[int, ...], tail: tuple[int, ...], notes: tuple[str, ...]
    ) -> Document | str:
        ids = np.concatenate([np.array(head, ids.dtype), ids, np.array(tail, ids.dtype)])
        mask = np.concatenate([np.zeros(len(head), bool), mask, np.ones(len(tail), bool)]) | (
            self.loss_on == "all"
        )
        # Nothing comes before a document's first token to predict it from.
        if not mask[1:].any():
            return NO_LABEL
        prefix = self.tokenizer.wrapping.prefix
        has_prefix = len(ids) > len(prefix) and tuple(ids[: len(prefix)]) == prefix
        return Document(ids, len(prefix) * has_prefix, 0, {LOSS_MASK.name: mask}, notes)

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer)


def _step(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _cut(text: str, spans: list[Span]) -> list[str]:
    """The text before the first span, in it, between it and the next, and so on."""
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    if edges != sorted(edges):
        raise BadRecordError(TEMPLATE_FAULT, "the chat template merges or reorders the assistant's messages")
    return [text[start:stop] for start, stop in pairwise(edges)]
