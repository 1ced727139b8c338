"""A prompt with a chosen and a rejected reply: two documents of the kind "chat", stored as one."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import common_length
from ...shards.format.manifest import LOSS_MASK
from ..declaring import declare
from ..inputs import BadRecordError, value_at
from .chat.conversation import BESIDE_KEYS, PROMPT_KEYS, Conversation, Pair, read_record, unsaid
from .chat.encoder import ChatEncoder, needs_several_documents
from .chat.messages import read_json, read_messages
from .chat.template import checked_variables, template_text
from .encoder import SPECIALS_AS_TEXT, part_names, skip
from .fields import columns_for, missing, text_at
from .structured import Document, Draft, StructuredEncoder

EQUAL_SIDES = "chosen equals rejected"
OTHER_PROMPTS = "different prompts"

_SIDES = ("chosen", "rejected")
# Tables hold a list of messages as text. Taken for a reply, that would teach the model to write JSON.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True, kw_only=True)
class PreferenceEncoder(StructuredEncoder):
    """A document is the prompt with the chosen reply, which is its prefix, and then with the rejected one."""

    prompt: str = declare("prompt", "the field of a preference's prompt (default: prompt)", "PATH")
    chosen: str = declare("chosen", "the field of its better reply (default: chosen)", "PATH")
    rejected: str = declare("rejected", "the field of its worse reply (default: rejected)", "PATH")
    #: Other kinds have the flags and help of these four.
    chat_template: str | None = declare(None, convert=template_text)
    chat_template_kwargs: dict[str, Any] | None = declare(None, convert=checked_variables)
    one_document: bool = declare(False)
    leave_out: list[str] | None = declare(None, convert=part_names)

    fast: bool = True

    locates = True
    columns = (LOSS_MASK,)
    telling_keys = (set(_SIDES),)

    def __post_init__(self) -> None:
        names = f"{option('prompt')}, {option('chosen')} and {option('rejected')}"
        if self.field != "text":
            raise UsageError(f"{option('kind', 'preference')} reads {names}. Leave out {option('field')}.")
        if not all(isinstance(each, str) and each for each in self._paths) or len(set(self._paths)) < 3:
            raise UsageError(f"{names} must name three different fields.")

    @property
    def _paths(self) -> tuple[str, str, str]:
        return self.prompt, self.chosen, self.rejected

    @property
    def fields(self) -> tuple[str, ...]:
        return columns_for(*self._paths, *(key for key in BESIDE_KEYS if key != "prompt"), *PROMPT_KEYS)

    def refuse_templated(self, first_records: list[Any]) -> None:
        records = [each for each in first_records if isinstance(each, dict)]
        texts = [value_at(each, self.prompt) or value_at(each, self.chosen) for each in records]
        super().refuse_templated(texts)

    @functools.cached_property
    def _chat(self) -> ChatEncoder:
        shared = ("tokenizer", "eos", "special_tokens", "fast", "chat_template", "chat_template_kwargs")
        return ChatEncoder(**{name: getattr(self, name) for name in (*shared, "one_document", "leave_out")})

    def _read(self, record: dict[str, Any]) -> tuple[bytes, Draft]:
        read = self._sides(record)
        if read[0] == read[1]:
            raise skip(EQUAL_SIDES)
        # Two whole texts differ after their common start, even if one of them just stops there.
        whole_texts = isinstance(read[0], Pair) and not _text_or_messages(record, self.prompt)
        lost = self._unused_prompts(record, read)
        one, two = (
            self._chat.encode_read(each._replace(lost=each.lost | lost), whole_texts) for each in read
        )
        if len(texts := one.texts + two.texts) > 2:
            raise needs_several_documents("a side of a pair is only one")
        draft = Draft(texts, lambda a, b: self._join_sides(one.finish(a), two.finish(b), whole_texts))
        # The prompt is the identity, so that all pairs of one prompt stay on one side of a holdout.
        if isinstance(side := read[0], Pair):
            return side.prompt.encode(), draft
        prompt = [[each["role"], each["content"]] for each in side.messages[: side.prompt]]
        return json.dumps(prompt).encode(), draft

    def _unused_prompts(self, record: dict[str, Any], read: list[Conversation | Pair]) -> dict[str, str]:
        """Advice for each column that looks like a prompt, and says something that the sides lack."""
        named = {path.partition(".")[0] for path in self._paths}
        said = [{"content": each.prompt + each.completion} for each in read if isinstance(each, Pair)]
        said += [message for each in read if isinstance(each, Conversation) for message in each.messages]
        keys = unsaid(record, tuple(key for key in PROMPT_KEYS if key not in named), said)
        return {
            key: f"If that is the prompt, pass {option('prompt', key)}, and if it is a part, add it there"
            for key in keys
        }

    def _join_sides(self, chosen: Document, rejected: Document, whole_texts: bool) -> Document:
        """With `whole_texts` no prompt was given, so the labels start where the sides' ids differ."""
        if np.array_equal(chosen.ids, rejected.ids):
            raise skip(EQUAL_SIDES)
        masks = [side.columns[LOSS_MASK.name] for side in (chosen, rejected)]
        if whole_texts:
            # "Yes" and "Yesterday" begin with the same characters, but not with the same token.
            shorter = min(map(len, masks))
            shared = np.append(chosen.ids[:shorter] == rejected.ids[:shorter], False).argmin()
            for each in masks:
                each[shared:] = True
        mask = np.concatenate(masks)
        # Nothing comes before a row's first token to predict it from.
        mask[[0, len(chosen.ids)]] = False
        more = [note for note in rejected.notes if note == SPECIALS_AS_TEXT or note not in chosen.notes]
        ids = np.concatenate([chosen.ids, rejected.ids])
        return Document(ids, len(chosen.ids), 0, {LOSS_MASK.name: mask}, (*chosen.notes, *more))

    def _sides(self, record: dict[str, Any]) -> list[Conversation | Pair]:
        """The chosen and the rejected side. Without a column for it, the prompt is their common start."""
        prompt, *sides = (_text_or_messages(record, path) for path in self._paths)
        for name, path, side in zip(_SIDES, self._paths[1:], sides, strict=True):
            if side is None:
                raise missing(f'"{path}" field', record, f"Name its field with {option(name)}")
        # An empty cell of a table is a prompt that is not there.
        prompt = prompt or None
        templated = self.chat_template or self.chat_template_kwargs
        as_text = not templated and all(isinstance(each, str | None) for each in (prompt, *sides))
        if prompt is None and as_text and self.prompt == "prompt":
            # A word's token has the space before it, so that space belongs to the replies.
            prompt = sides[0][: common_length(sides)].removesuffix(" ") or None
            sides = [side[len(prompt or "") :] for side in sides]
        if prompt is None and (self.prompt != "prompt" or not all(map(_has_prompt, sides))):
            filled = {key: value for key, value in record.items() if key != self.prompt}
            advice = f"Name its field with {option('prompt')}, or begin both sides with it"
            raise missing(f'prompt in "{self.prompt}"', filled, advice)
        if isinstance(prompt, str) and not as_text:
            prompt = [{"role": "user", "content": prompt}]

        given = {key: record.get(key) for key in BESIDE_KEYS} | {"prompt": prompt}
        paths = zip(self._paths[1:], sides, strict=True)
        one, two = (read_record(given | {path: side}, path, needs_reply=True) for path, side in paths)
        if isinstance(one, Pair) or isinstance(two, Pair) or not any(map(_has_prompt, sides)):
            return [one, two]
        alike = [first == second for first, second in zip(one.messages, two.messages, strict=False)]
        shared = [*alike, False].index(False)
        if any(
            each["role"] != "assistant" for side in (one, two) for each in side.messages[shared : shared + 1]
        ):
            finding = (
                f"the two sides differ in message {shared + 1}, which is no reply, so they have no one prompt"
            )
            raise BadRecordError(OTHER_PROMPTS, finding)
        return [one._replace(prompt=shared), two._replace(prompt=shared)]


def _text_or_messages(record: dict[str, Any], path: str) -> Any:
    """A text, a list of messages, or None."""
    value = value_at(record, path)
    if isinstance(value, dict | list | tuple | np.ndarray):
        return read_messages([value] if isinstance(value, dict) else list(value), path)
    # Data frames write NaN for a missing value, and that alone differs from itself.
    if value is None or value != value:
        return None
    text = text_at(record, path)
    if _MESSAGES_AS_TEXT.match(text):
        name = f'"{path}" looks like messages, but as JSON it'
        return read_messages(read_json(text, list[dict[str, Any]], name), path)
    return text


def _has_prompt(side: Any) -> bool:
    """Whether a side is a whole conversation, and not only the reply."""
    return not isinstance(side, str) and bool(side) and side[0]["role"] != "assistant"
