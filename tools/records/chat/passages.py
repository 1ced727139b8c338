"""Finding where a chat template prints each message, by rendering a copy that has marks in it.

A passage is one thing that a message says: its text, its reasoning, or the name of a tool that it calls.
Most conversations need no such copy, because their text is just an `outline` with their messages put in.
"""

import functools
import re
import secrets
from collections.abc import Callable, Container, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

from .messages import CALL_KEYS, REASONING_KEYS, Message

#: No real text holds this. It is made of digits, which no change of case or escaping alters.
MARK = str(10**23 + secrets.randbelow(9 * 10**23))
TEXT, REASONING, CALL = "content", "reasoning", "tool_calls"

# Passage n is put between the marks numbered 2n and 2n + 1.
_NUMBERED_MARK = re.compile(MARK + r"(\d{7})")
_THINKING = re.compile(r"(\s*<think>|)(.*)(</think>)(.*)", re.DOTALL)

Render = Callable[[list[Message]], str]


class Passage(NamedTuple):
    """A passage that the template prints, with its range of characters in the rendered text."""

    start: int
    stop: int
    #: The index of its message.
    message: int
    what: str
    number: int


class Marked:
    """A rendered conversation, and where its passages are. `around` is its `outline`, if it is plain."""

    def __init__(self, messages: list[Message], text: str, render: Render, around: Sequence[str]) -> None:
        self.text, self._given = text, messages
        #: In the order of the text.
        self.passages: list[Passage] = []
        #: What is not printed whole: a message's index, with `TEXT`, `REASONING` or `CALL`.
        self.left_out: set[tuple[int, str]] = set()
        parts = [*chain(*zip(around, (each["content"] for each in messages), strict=False)), *around[-1:]]
        if around and "".join(parts) == text:
            edges = list(accumulate(map(len, parts)))
            self.passages = [
                Passage(edges[2 * n], edges[2 * n + 1], n, TEXT, n) for n in range(len(messages))
            ]
        else:
            self._find_by_marks(render)

    @functools.cached_property
    def messages(self) -> list[Message]:
        """The copy with marks. Rendered, and with the marks taken out again, it gives `text`."""
        return _with_marks(self._given, None)[0]

    def through(self, message: int) -> str:
        """The text up to the end of the last thing that a message says."""
        return self.text[: max((each.stop for each in self.passages if each.message == message), default=0)]

    def _find_by_marks(self, render: Render) -> None:
        messages, text = self._given, self.text
        self.messages, said = _with_marks(messages, None)
        plain, marks = _without_marks(render(self.messages))
        unmarked = set()
        if plain != text:
            # The template looks at what some passage starts or ends with. Those are found by their text.
            numbers = set(range(len(said)))
            alone = {n: render(_with_marks(messages, {n})[0]) for n in numbers}
            unmarked = {n for n in numbers if _without_marks(alone[n])[0] != text}
            self.messages, _ = _with_marks(messages, numbers - unmarked)
            plain, marks = _without_marks(render(self.messages))
            marks = marks if plain == text else {}
        for number, (message, what, words) in enumerate(said):
            ends = [marks[each] for each in (2 * number, 2 * number + 1) if each in marks]
            if number in unmarked:
                at = text.find(words, self.passages[-1].stop if self.passages else 0)
                ends = [at, at + len(words)] if at >= 0 else []
            if ends:
                self.passages.append(Passage(min(ends), max(ends), message, what, number))
            if len(ends) < 2:
                self.left_out.add((message, what))
        self.passages.sort()


def is_plain(message: Message) -> bool:
    """Whether a message has only a role and a content, and all of that is one passage."""
    content = message["content"]
    return len(message) == 2 and "" != content == content.strip() and "</think>" not in content


def outline(roles: Sequence[str], render: Render) -> list[str]:
    """What is printed before, between and after plain messages. Empty unless each comes once, in order."""
    numbers = [f"{number:07d}" for number in range(len(roles))]
    messages = [{"role": role, "content": MARK + number} for role, number in zip(roles, numbers, strict=True)]
    split = _NUMBERED_MARK.split(render(messages))
    return split[::2] if split[1::2] == numbers else []


def following(passage: Passage, rendered: str) -> str | None:
    """What comes after a passage in a rendering of the marked messages. None if it is not there."""
    _, mark, rest = rendered.partition(f"{MARK}{2 * passage.number + 1:07d}")
    return _NUMBERED_MARK.sub("", rest) if mark else None


def _without_marks(rendered: str) -> tuple[str, dict[int, int]]:
    """The text alone, and where in it each mark first stood."""
    split = _NUMBERED_MARK.split(rendered)
    marks: dict[int, int] = {}
    at = 0
    for text, number in zip(split[::2], split[1::2], strict=False):
        at += len(text)
        marks.setdefault(int(number), at)
    return "".join(split[::2]), marks


def _with_marks(
    messages: list[Message], chosen: Container[int] | None
) -> tuple[list[Message], list[tuple[int, str, str]]]:
    """Copies with marks round the chosen passages, or all. Also each passage's message, what and words."""
    copies: list[Message] = []
    said: list[tuple[int, str, str]] = []

    def mark(value: Any, what: str) -> Any:
        if isinstance(value, list):
            return [mark(item, what) for item in value]
        if isinstance(value, dict):
            keys = [key for key in ("function", "name") if key in value][:1] or value
            return value | {key: mark(value[key], what) for key in keys}
        # The marks go inside the white space, which templates often trim.
        if not isinstance(value, str) or not (words := value.strip()):
            return value
        number = len(said)
        said.append((len(copies), what, words))
        if chosen is not None and number not in chosen:
            return value
        return value.replace(words, f"{MARK}{2 * number:07d}{words}{MARK}{2 * number + 1:07d}", 1)

    for message in messages:
        copy, content = dict(message), message["content"]
        if keys := [key for key in REASONING_KEYS if key in message]:
            # Some data has the same reasoning under two names, and a template prints one of them.
            first = mark(message[keys[0]], REASONING)
            for key in keys:
                copy[key] = first if message[key] == message[keys[0]] else mark(message[key], REASONING)
        split = message["role"] == "assistant" and "</think>" in content and _THINKING.fullmatch(content)
        if split and (split[2] + split[4]).strip():
            copy["content"] = split[1] + mark(split[2], REASONING) + split[3] + mark(split[4], TEXT)
        else:
            copy["content"] = mark(content, TEXT)
        copies.append(copy | {key: mark(message[key], CALL) for key in CALL_KEYS if key in message})
    return copies, said


class Rendering(NamedTuple):
    """The first `length` messages of a conversation, which become one document."""

    length: int
    marked: Marked
    #: The indexes of the replies that are labels in this document, and in no other.
    labelled: set[int]

    def missing(self, shown: set[int]) -> set[str]:
        """What the template drops and no document has. `shown` are the replies that others have whole."""
        return {
            what
            for message, what in self.marked.left_out
            if message in self.labelled or (what != REASONING and message not in shown)
        }


def divided(wanted: set[int], render: Callable[[int], Marked]) -> list[Rendering]:
    """As few documents as hold each wanted reply as the model generates it, shortest first.

    Many templates print a reply's reasoning only while that reply is the last. The conversation is then
    stored once for each such reply, with the earlier ones as context, just as the model sees them
    when it generates. A reply joins a later document if that prints it and its context alike.

    `render` takes a number of messages.
    """
    renderings: list[Rendering] = []
    for reply in sorted(wanted, reverse=True):
        prefix = render(reply + 1)
        later = renderings[-1] if renderings else None
        if later and later.marked.through(reply) == prefix.through(reply):
            later.labelled.add(reply)
        else:
            renderings.append(Rendering(reply + 1, prefix, {reply}))
    return renderings[::-1]
