"""Conversations, and prompts with completions: documents with a loss mask."""

import functools
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ....shards import UsageError
from ....shards.advice import option
from ....shards.arrays import Array
from ....shards.format.manifest import LOSS_MASK
from ....shards.lazy import Memo
from ...declaring import declare
from ...inputs import BadRecordError
from ..encoder import EMPTY, NOT_WHOLE, TRIMMED, part_names, skip
from ..fields import WRONG_SHAPE, columns_for
from ..ready_ids import keys_beside, mask_advice, read_ready
from ..structured import Document, Draft, StructuredEncoder
from .conversation import BESIDE_KEYS, PROMPT_KEYS, USUAL_KEYS, Conversation, Pair, is_pair, read_record
from .messages import RECORD_MARKS, UNTRAINED, Message, says_something
from .passages import REASONING, Marked, Rendering, divided
from .template import TEMPLATE_FAULT, Template, checked_variables, template_text
from .turns import Span, Turns

NO_LABEL = "no label"
REPLY_CUT = "last reply cut off"
ENDING_CUT = "messages after the last label cut off"
EARLIER_REASONING = "earlier reasoning left out"

# A special token that a message spells is written in hex behind this while the template runs. The tokens
# that the template adds can then be told from those that have to stay text.
_HIDDEN = secrets.token_hex(12)
_HIDDEN_SPELLING = re.compile(f"{_HIDDEN}([0-9a-f]+)x")
_TEMPLATES_KEPT = 64


@dataclass(frozen=True, kw_only=True)
class ChatEncoder(StructuredEncoder):
    """Stores a conversation as its chat template prints it, with a loss mask.

    A token is a label if the model has to generate any of its characters.
    """

    loss_on: str | None = declare(
        None, "the turns of a chat to learn (default: assistant)", choices=("assistant", "last", "all")
    )
    chat_template: str | None = declare(
        None, "a Jinja template or its file (default: the tokenizer's)", "TEXT|FILE", convert=template_text
    )
    chat_template_kwargs: dict[str, Any] | None = declare(
        None,
        """variables for the template, as '{"enable_thinking": false}'""",
        "JSON",
        convert=checked_variables,
    )
    add_generation_prompt: bool = declare(False, "store prompts for a model to answer, with no labels")
    one_document: bool = declare(
        False, "keep a conversation in one document, though its template drops earlier turns' reasoning"
    )
    #: The kind "text" has the flag and its help.
    leave_out: list[str] | None = declare(None, convert=part_names)

    fast: bool = True

    locates = True
    columns = (LOSS_MASK,)
    telling_keys = ({"messages"}, {"conversations"}, {"prompt", "completion"}, {"instruction", "output"})

    def __post_init__(self) -> None:
        if self.add_generation_prompt and self.loss_on:
            raise UsageError(
                f"{option('add_generation_prompt', True)} stores prompts, which have no labels. "
                f"Leave out {option('loss_on')}."
            )
        if keys_beside(self.field):
            for name in ("loss_on", "chat_template", "chat_template_kwargs", "add_generation_prompt"):
                if getattr(self, name):
                    raise UsageError(f"{option(name)} has no effect on ready token ids. Leave it out.")

    @property
    def fields(self) -> tuple[str, ...]:
        main = columns_for(self.field) if self._path else USUAL_KEYS
        return keys_beside(self.field) or tuple(
            dict.fromkeys(main + BESIDE_KEYS + PROMPT_KEYS + RECORD_MARKS)
        )

    def refuse_templated(self, first_records: list[Any]) -> None:
        super().refuse_templated([each["prompt"] for each in first_records if is_pair(each, self._path)])

    @property
    def _path(self) -> str | None:
        """Where the caller says that the messages are."""
        return None if self.field == "text" else self.field

    def _read(self, record: dict[str, Any]) -> tuple[bytes, Document | Draft]:
        if keys_beside(self.field):
            return self._read_ready(record)
        needs_reply = not self.add_generation_prompt
        read = read_record(record, self._path, needs_reply)
        if isinstance(read, Conversation):
            said: list[Any] = [[each["role"], each["content"]] for each in read.messages]
        else:
            said = [read.prompt, read.completion]
            if self.chat_template or self.chat_template_kwargs:
                # The caller asks for a template, so the two texts are the user's and the assistant's.
                prompt = [{"role": "user", "content": read.prompt}]
                read = read_record(record | {"prompt": prompt}, self._path, needs_reply)
        return json.dumps(said).encode(), self.encode_read(read)

    def encode_read(self, read: Conversation | Pair, may_only_stop: bool = False) -> Draft:
        """The draft of a record that has been read, with a text for each of its documents.

        With `may_only_stop`, a blank completion is stored, so that its EOS is a label.
        """
        if isinstance(read, Pair):
            return self._encode_pair(read, may_only_stop)
        return self._encode_conversation(read)

    def _read_ready(self, record: dict[str, Any]) -> tuple[bytes, Document]:
        ready = read_ready(record, self.field, self.tokenizer.info)
        unwanted = [name for name in ready.hiding() if name in (self.leave_out or ())]
        notes = self._allow_loss(mask_advice(ready.unusable) | dict.fromkeys(unwanted, ""))
        masks = [mask for name, mask in ready.masks.items() if name not in unwanted]
        mask = functools.reduce(np.logical_and, masks, np.ones(len(ready.ids), bool))
        if not len(ready.ids):
            raise skip(EMPTY)
        return ready.ids.astype("<u4").tobytes(), self._document(ready.ids, mask, (), (), notes)

    def _encode_pair(self, pair: Pair, may_only_stop: bool) -> Draft:
        prompt, completion, notes = pair.prompt, self._trimmed(pair.completion), self._allow_loss(pair.lost)
        if self.add_generation_prompt and completion:
            completion, notes = "", [*notes, REPLY_CUT]
        elif completion != pair.completion:
            notes.append(TRIMMED)

        def finish(ids: Array, mask: Array) -> Document:
            if not len(ids):
                raise skip(EMPTY)
            if self._needs_label and not may_only_stop and not (completion.strip() and mask.any()):
                raise skip(NO_LABEL)
            head, tail = self.tokenizer.wrapping.prefix, () if self.add_generation_prompt else self._tail()
            if self._parses:
                head = () if tuple(ids[: len(head)]) == head else head
                tail = () if tuple(ids[len(ids) - len(tail) :]) == tail else tail
            mask |= self.loss_on == "all"
            return self._document(ids, mask, head, tail, [*notes, *self._notes(prompt, completion)])

        return _labelled([prompt, completion] if completion else [prompt], finish)

    def _encode_conversation(self, conversation: Conversation) -> Draft:
        messages, prompt, extras, variables, lost = conversation
        notes = []
        if self.add_generation_prompt:
            kept = len(messages)
            while kept > prompt and messages[kept - 1]["role"] == "assistant":
                kept -= 1
            messages, notes = messages[:kept], [REPLY_CUT] * (kept < len(messages))
        if not messages:
            raise skip(EMPTY)
        replies = [at for at in range(prompt, len(messages)) if messages[at]["role"] == "assistant"]
        replies = [] if self.add_generation_prompt else replies[-1:] if self.loss_on == "last" else replies
        wanted = {at for at in replies if says_something(messages[at]) and UNTRAINED not in messages[at]}
        if not wanted and self._needs_label:
            raise skip(NO_LABEL)

        turns = self._turns(variables, "tools" in extras)
        template = turns.template
        messages = list(map(template.adapt, messages))
        unread = template.ignores(messages, extras)
        spelled: list[str] = []
        hidden = self._hide([messages, extras], spelled)
        if not self._parses:
            messages, extras = hidden
        renderings, dropped = self._renderings(template, messages, extras, wanted)
        # This comes first, because `leave_out` is no cure for a reply of which nothing is printed.
        spans = [turns.spans(each.marked, extras, each.labelled) for each in renderings]
        advice = (
            f"The chat template does not print that, so give one that does with {option('chat_template')}"
        )
        notes += self._allow_loss(lost | dict.fromkeys(unread | dropped, advice))
        last = renderings[-1]
        shown = {reply for each in renderings[:-1] for reply in each.labelled}
        hidden_thoughts = {at for at, what in last.marked.left_out if what == REASONING} - shown
        notes += [EARLIER_REASONING] * bool(hidden_thoughts and REASONING not in dropped)
        notes += [ENDING_CUT] * (last.length < len(messages)) + [*self._notes(*spelled)]
        drafts = [
            self._draft(turns, messages[: each.length], extras, each, labels, notes)
            for each, labels in zip(renderings, spans, strict=True)
        ]
        return drafts[0] if len(drafts) == 1 else _together(drafts)

    def _renderings(
        self, template: Template, messages: list[Message], extras: dict[str, Any], wanted: set[int]
    ) -> tuple[list[Rendering], set[str]]:
        """What each of a conversation's documents holds, and the parts that the template keeps from all."""

        @functools.cache
        def render(length: int) -> Marked:
            return template.marked(messages[:length], extras, self.add_generation_prompt)

        whole = Rendering(len(messages), render(len(messages)), wanted)
        if not whole.marked.passages and whole.marked.left_out:
            raise BadRecordError(TEMPLATE_FAULT, "the chat template prints none of its messages")
        if not any(message in wanted for message, _ in whole.marked.left_out):
            return [whole], whole.missing(set())
        if self.one_document:
            # Only the last reply is sure to keep its reasoning.
            return [whole], whole._replace(labelled={max(wanted)}).missing(set())
        renderings = divided(wanted, render)
        if len(renderings) > 1 and self.loss_on == "all":
            raise needs_several_documents(f"{option('loss_on', 'all')} would learn its start several times")
        return renderings, {what for each in renderings for what in each.missing(wanted)}

    def _draft(
        self,
        turns: Turns,
        messages: list[Message],
        extras: dict[str, Any],
        rendering: Rendering,
        spans: list[Span],
        notes: list[str],
    ) -> Draft:
        """The draft of one document of a conversation. `spans` are the labelled replies in its text."""
        text = rendering.marked.text
        is_open = len(messages) - 1 in rendering.labelled and turns.is_open(text, spans[-1])
        if self.loss_on == "all":
            # The spans are now those of the few tokens that are no labels.
            marked = {at for at, each in enumerate(messages) if UNTRAINED in each and says_something(each)}
            spans = turns.spans(rendering.marked, extras, marked)

        def finish(ids: Array, mask: Array) -> Document:
            if np.count_nonzero(self._is_special.take(ids)) < len(self._specials.findall(text)):
                raise BadRecordError(
                    TEMPLATE_FAULT, "the tokenizer does not parse its template's special tokens"
                )
            mask ^= self.loss_on == "all"
            if not len(ids) or (self._needs_label and not mask.any()):
                raise skip(NO_LABEL)

            # Without a token after its last reply, the model would never learn to stop.
            tail: tuple[int, ...] = ()
            if is_open:
                stop = turns.call_stop if self.eos and messages[-1].get("tool_calls") else None
                tail = (self.tokenizer.specials[stop],) if stop else self._tail()
            return self._document(ids, mask, (), () if tuple(ids[-1:]) == tail else tail, notes)

        return _labelled(self._reveal(_cut(text, spans)), finish)

    @property
    def _needs_label(self) -> bool:
        """Whether a record is skipped when none of its replies can be labelled."""
        return self.loss_on != "all" and not self.add_generation_prompt

    def _turns(self, variables: dict[str, Any], has_tools: bool) -> Turns:
        """The template for a record with these variables of its own. A tokenizer may have one for tools."""
        try:
            key = json.dumps([checked_variables(variables) if variables else None, has_tools])
        except UsageError as error:
            raise BadRecordError(WRONG_SHAPE, str(error)) from None
        if (turns := self._templates.get(key)) is None:
            given = self.chat_template or self.tokenizer.chat_template
            sources = given if isinstance(given, dict) else {"default": given or ""}
            if not (source := (has_tools and sources.get("tool_use")) or sources.get("default")):
                raise UsageError(
                    f"The tokenizer {self.tokenizer.info.name!r} has no chat template, which conversations "
                    f"need. Give one with {option('chat_template')}, use the tokenizer of an "
                    'instruction-tuned model, or give text as "prompt" and "completion".'
                )
            variables = self.tokenizer.named | (self.chat_template_kwargs or {}) | variables
            turns = self._templates.put(key, Turns(Template(source, variables), self.tokenizer), 1)
        return turns

    @functools.cached_property
    def _templates(self) -> Memo[str, Turns]:
        return Memo(_TEMPLATES_KEPT)

    @functools.cached_property
    def _is_special(self) -> Array:
        return np.isin(np.arange(self.tokenizer.info.size), self.tokenizer.info.special_ids)

    def _hide(self, value: Any, spelled: list[str]) -> Any:
        """The same JSON value with no special token spelled in it. Adds those that it hid to `spelled`."""
        if isinstance(value, str):
            if not (found := self._specials.findall(value)):
                return value
            spelled += found
            return self._specials.sub(lambda each: f"{_HIDDEN}{each[0].encode().hex()}x", value)
        if isinstance(value, dict):
            return {self._hide(key, spelled): self._hide(item, spelled) for key, item in value.items()}
        return [self._hide(item, spelled) for item in value] if isinstance(value, list | tuple) else value

    def _reveal(self, texts: list[str]) -> list[str]:
        """The texts to tokenize: the template's special tokens get the names that the engine parses.

        The tokens that `_hide` hid get their own spelling back, which the engine takes for text.
        """
        aliases = self._load().aliases
        texts = [self._specials.sub(lambda found: aliases.get(found[0], found[0]), text) for text in texts]
        return [_HIDDEN_SPELLING.sub(lambda found: bytes.fromhex(found[1]).decode(), text) for text in texts]

    def _document(
        self, ids: Array, mask: Array, head: tuple[int, ...], tail: tuple[int, ...], notes: list[str]
    ) -> Document:
        ids = np.concatenate([np.array(head, ids.dtype), ids, np.array(tail, ids.dtype)])
        mask = np.concatenate([np.full(len(head), self.loss_on == "all"), mask, np.ones(len(tail), bool)])
        # Nothing comes before a document's first token to predict it from.
        if not mask[1:].any() and not self.add_generation_prompt:
            raise skip(NO_LABEL)
        prefix = self.tokenizer.wrapping.prefix
        has_prefix = len(ids) > len(prefix) and tuple(ids[: len(prefix)]) == prefix
        return Document(ids, len(prefix) * has_prefix, 0, {LOSS_MASK.name: mask}, tuple(notes))


def needs_several_documents(obstacle: str) -> BadRecordError:
    return BadRecordError(
        NOT_WHOLE,
        f"the chat template drops the reasoning of earlier replies, which takes several documents, and "
        f"{obstacle}. To do without that reasoning, pass {option('one_document', True)}",
    )


def _together(drafts: list[Draft]) -> Draft:
    """One draft for the documents of one record, each of which has one text."""

    def finish(*located: tuple[Array, Array]) -> list[Document]:
        return [draft.finish(each) for draft, each in zip(drafts, located, strict=True)]

    return Draft([draft.texts[0] for draft in drafts], finish)


def _labelled(texts: list[str], finish: Callable[[Array, Array], Document]) -> Draft:
    """The draft of one document from texts that are context and labels by turns, starting with context.

    They are tokenized as one text. `finish` gets its ids, and a mask of those that touch a label.
    """

    def label(located: tuple[Array, Array]) -> Document:
        ids, offsets = located
        mask = np.zeros(len(ids), bool)
        edges = list(accumulate(map(len, texts)))
        for start, stop in zip(edges[::2], edges[1::2], strict=False):
            mask |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        return finish(ids, mask)

    return Draft(["".join(texts)], label)


def _cut(text: str, spans: list[Span]) -> list[str]:
    """The text before the first span, in it, between it and the next, and so on."""
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    if edges != sorted(edges):
        raise BadRecordError(TEMPLATE_FAULT, "the chat template merges or reorders the assistant's messages")
    return [text[start:stop] for start, stop in pairwise(edges)]
