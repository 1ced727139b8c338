"""Which characters of a rendered conversation the model has to generate.

A turn starts where the template's generation prompt ends, and runs through the first token that stops
generation. Templates rewrite earlier turns, so whole renderings cannot be compared. We compare only what
follows the passage before the turn, which `Marked` has found in the text.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ....shards.advice import option
from ...inputs import BadRecordError
from ...tokenizing.searching import any_of
from .passages import CALL, MARK, Marked, Passage, following
from .template import REPLY, RESULT, TEMPLATE_FAULT, USER, Template, made_up_call

if TYPE_CHECKING:
    from ...tokenizing import ResolvedTokenizer

Span = tuple[int, int]


class Turns:
    """Finds the assistant's turns in a template's output. The template needs no generation tags."""

    def __init__(self, template: Template, tokenizer: "ResolvedTokenizer") -> None:
        self.template = template
        self._special = any_of(tokenizer.specials)
        self._specials = tuple(tokenizer.specials)
        # Texts are compared in these steps, so that "<think>" and "<tool_call>" have no common start.
        self._step = re.compile(rf"{self._special.pattern}|<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
        self._learn_prompt()
        self._learn_stops(tokenizer.named.get("eos_token"))

    def spans(self, marked: Marked, extras: Mapping[str, Any], wanted: set[int]) -> list[Span]:
        """The labels of the wanted messages. A turn has several spans when a tool's result is inside it."""
        passages, spans = marked.passages, []
        started: set[int] = set()
        start = None
        for at, passage in enumerate(passages):
            if passage.message not in wanted:
                continue
            if start is None:
                start = passage.start if passage.message in started else self._start(marked, extras, at)
                started.add(passage.message)
            after = passages[at + 1] if at + 1 < len(passages) else None
            goes_on = after is not None and after.message == passage.message
            result_follows = passage.what == CALL and "tool_responses" in marked.messages[passage.message]
            if after and goes_on and (after.what == CALL or not result_follows):
                continue
            limit = after.start if after else len(marked.text)
            stop = None if result_follows else self._stop.search(marked.text, passage.stop, limit)
            spans.append((start, stop.end() if stop else self._end(marked, extras, passage, limit)))
            start = None
        if lost := wanted - started:
            finding = f"message {min(lost) + 1} cannot be found in the chat template's text"
            advice = f"Give a template that prints it with {option('chat_template')}"
            raise BadRecordError(TEMPLATE_FAULT, f"{finding}. {advice}")
        return spans

    def is_open(self, text: str, span: Span) -> bool:
        """Whether the conversation's last turn lacks a token that stops generation."""
        return not text.endswith(self._stops if self._next_role_stops else self._specials, *span)

    def _start(self, marked: Marked, extras: Mapping[str, Any], at: int) -> int:
        """Where the generation prompt ends, for the turn whose first passage is `marked.passages[at]`."""
        text, first = marked.text, marked.passages[at]
        least = marked.passages[at - 1].stop if at else 0
        # Most turns have just the usual prompt before them, and need no rendering of their own.
        if at and self._prompt.startswith(text[least : first.start]):
            return least + self._shared(self._prompt, text, least)

        rendered = self.template.attempt(marked.messages[: first.message], extras, prompt=True)
        start, prompt = 0, rendered
        for passage in reversed(marked.passages[:at]):
            if (rest := following(passage, rendered)) is not None:
                start, prompt = passage.stop, rest
                break
        shared = self._shared(prompt, text, start)
        start += shared
        found = bool(rendered) and start >= least
        if found and ((self._has_prompt and shared == len(prompt)) or self._header in text[least:start]):
            return start
        # The template refuses the conversation so far, or ends it otherwise when no reply follows.
        header = text.rfind(self._header, least, first.start) if self._header else -1
        if header >= 0:
            return header + max(len(self._header), self._shared(self._opening, text, header))
        return start if found else first.start

    def _end(self, marked: Marked, extras: Mapping[str, Any], last: Passage, limit: int) -> int:
        """Where a turn ends when no known token stops it: where it would if the conversation ended there."""
        message = marked.messages[last.message]
        if last.what == CALL and "tool_responses" in message:
            message = message | {"content": ""}
            del message["tool_responses"]
        rendered = self.template.attempt([*marked.messages[: last.message], message], extras)
        rest = following(last, rendered) or ""
        shared = self._shared(rest, marked.text[last.stop : limit])
        end = last.stop + len(rest[:shared].rstrip())
        if self._next_role_stops or self._special.search(rest, shared):
            special = self._special.search(marked.text, end, limit)
            if special and not marked.text[end : special.start()].strip():
                return special.end()
        return end

    def _shared(self, expected: str, text: str, start: int = 0) -> int:
        """How many characters of `expected` the text has from `start` on."""
        if text.startswith(expected, start):
            return len(expected)
        steps = self._step.finditer(expected)
        return next(step.start() for step in steps if not text.startswith(step[0], start + step.start()))

    def _after(self, messages: list[dict[str, Any]], count: int, prompt: bool = False) -> str:
        """What the template prints between the `count`th made-up message and the next one."""
        return "".join(self.template.attempt(messages, prompt=prompt).split(MARK)[count : count + 1])

    def _learn_prompt(self) -> None:
        """Find what stands between a user's text and the first character that the model generates."""
        closing, prompt = self._after([USER], 1), self._after([USER], 1, prompt=True)
        between = self._after([USER, REPLY, USER, REPLY], 1)
        self._has_prompt = prompt.strip() != closing.strip()
        # A template without a generation prompt still has a header, which the model does not write.
        if not self._has_prompt and between.strip() != closing.strip():
            prompt = between
        self._prompt = prompt
        # The opening is the prompt without the end of the user's turn, unless that leaves nothing.
        opening = prompt[self._shared(closing, prompt) :]
        self._opening = (opening if opening.strip() else prompt).lstrip()
        # The header is as much of the opening as an earlier turn has, which may lack a "<think>".
        common = (self._shared(self._opening, between, at) for at in range(len(between)))
        self._header = self._opening[: max(common, default=0)]

    def _learn_stops(self, eos: str | None) -> None:
        """Find the tokens that stop a turn, by comparing a turn that is last with one that is followed."""
        followed, last = self._after([USER, REPLY, USER, REPLY], 2), self._after([USER, REPLY], 2)
        # Some templates end every conversation with the generation prompt, whether asked to or not.
        last = last.removesuffix(self._special.split(self._prompt, maxsplit=1)[-1])
        self._next_role_stops = not self._special.search(last)
        shared = self._shared(last, followed)
        if shared_specials := self._special.findall(last[:shared]):
            stops: list[str] = [eos if eos and eos in shared_specials else shared_specials[-1]]
        else:
            stops = self._special.findall(followed)[:1] + self._special.findall(last)[:1]

        call = self.template.adapt(made_up_call({"key": MARK}))
        followed, last = self._after([USER, call, RESULT], 2), self._after([USER, call], 2)
        #: The token with which the model stops for a tool's result, if that is not how it ends a reply.
        self.call_stop: str | None = None
        if last and not any_of(stops).search(followed):
            shared = self._shared(last, followed)
            if not self._next_role_stops and not last[shared:].strip():
                self.call_stop = next(reversed(self._special.findall(last)), None)
            else:
                self.call_stop = next(iter(self._special.findall(followed[shared:])), None)
        self._stops = (*stops, *filter(None, [self.call_stop]))
        self._stop = any_of(self._stops)
