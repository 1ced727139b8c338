"""Putting a conversation through a chat template, in the form that the template expects."""

import contextlib
import datetime
import functools
import json
import os
import re
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from operator import length_hint
from pathlib import Path
from typing import Any

from ....shards import UsageError
from ....shards.advice import option, spelled
from ...inputs import BadRecordError
from ..fields import WRONG_SHAPE, require_unicode
from .messages import CALL_KEYS, REASONING_KEYS, UNTRAINED, Message, as_tool_calls
from .passages import MARK, Marked, is_plain, outline

TEMPLATE_FAULT = "chat template"

# Made-up messages, from which we learn how a template behaves. MARK shows where each one is printed.
USER, REPLY = ({"role": role, "content": MARK} for role in ("user", "assistant"))
# Mistral's templates refuse an id that does not have nine characters.
RESULT = {"role": "tool", "content": MARK, "name": "probe", "tool_call_id": "123456789"}
_SCHEMA = {"name": MARK, "description": "-", "parameters": {"type": "object", "properties": {}}}
_SAMPLES = {"tools": [{"type": "function", "function": _SCHEMA}], "documents": [{"title": "-", "text": MARK}]}
# Names that `render_jinja_template` would take for its own arguments.
_RESERVED = {"messages", "conversations", "chat_template", "add_generation_prompt"}
_RESERVED |= {"continue_final_message", "return_assistant_tokens_mask"}
# The keys of a message that `Marked` looks for in the text, or that are not meant to be printed.
_ACCOUNTED_FOR = {"role", "content", UNTRAINED, "id", "tool_call_id", *REASONING_KEYS, *CALL_KEYS}
_RESULT_ROLES = ("tool", "function", "ipython")
_OUTLINES_KEPT = 256

# A template that prints today's date would give other ids tomorrow. This is the date in Llama 3's own.
_TODAY = datetime.datetime(2024, 7, 26)
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f' | replace("%{code}", "{_TODAY:%{code}}")' for code in "YymdbBaAjHIMSp")
    + ' | replace("%-d", "26") | replace("%-m", "7") }}{% endmacro +%}'
)


def template_text(value: Any) -> str:
    """The option `chat_template` as the template's own text, so that a change to its file is noticed."""
    if isinstance(value, str) and re.search("{{|{%", value):
        return value
    try:
        text = Path(value).expanduser().read_text("utf-8-sig")
        text = json.loads(text)["chat_template"] if os.fspath(value).endswith(".json") else text
        if re.search("{{|{%", text):
            return text
        cause = "it has no Jinja tags"
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    except (LookupError, TypeError):
        cause = "it holds no template as text"
    raise UsageError(
        f"{option('chat_template')} cannot be {str(value)!r} ({cause}). "
        "Give a Jinja template, or the path of a UTF-8 file that holds one."
    )


def checked_variables(value: Any) -> dict[str, Any] | None:
    """The option `chat_template_kwargs`, a mapping or JSON text, as plain JSON values in one order."""
    name = option("chat_template_kwargs")
    try:
        variables = json.loads(value if isinstance(value, str) else json.dumps({**value}))
        variables = dict(sorted(variables.items()))
    except (AttributeError, TypeError, ValueError):
        raise UsageError(
            f"{name} cannot be {value!r}. Give names with JSON values, as in "
            + spelled(python='{"enable_thinking": False}.', command="""'{"enable_thinking": false}'.""")
        ) from None
    if reserved := variables.keys() & _RESERVED:
        raise UsageError(f"{name} cannot set {min(reserved)}, which the build sets itself. Leave it out.")
    return variables or None


def made_up_call(arguments: Any) -> Message:
    """An assistant's message that calls a tool, for `RESULT` to answer."""
    function = {"name": RESULT["name"], "arguments": arguments}
    call = {"type": "function", "id": RESULT["tool_call_id"], "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Template:
    """One Jinja chat template, with the variables that it is given beside the conversation."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._source = _FIXED_CLOCK + source if "strftime_now" in source else source
        self._variables = variables
        self._outline = functools.lru_cache(_OUTLINES_KEPT)(
            lambda roles, prompt: outline(roles, functools.partial(self.attempt, prompt=prompt))
        )
        # The templates of vision models print nothing of a content that is not a list.
        self._wants_lists = self._wants_null = False
        if MARK not in self.attempt([USER, REPLY]):
            self._wants_lists = True
            self._wants_lists = MARK in self.attempt([USER, REPLY])
        # Which of "tools" and "documents" the template is known not to print.
        self._ignored = {
            name
            for name, sample in _SAMPLES.items()
            if name not in source or self.attempt([USER], {name: sample}) == self.attempt([USER]) != ""
        }
        # A tool call's arguments are saved as an object or as JSON text, and most templates take only one.
        sample = {"key": "value"}
        # DeepSeek's older templates print a call only if the content beside it is null.
        if RESULT["name"] not in self.attempt([USER, call := made_up_call(json.dumps(sample))]):
            self._wants_null = RESULT["name"] in self.attempt([USER, call | {"content": None}])
        as_object, as_text = self.attempt([USER, made_up_call(sample)]), self.attempt([USER, call])
        self._wants_objects = as_object not in ("", as_text) and repr(sample) not in as_object
        self._wants_text = bool(as_text) and not as_object

    def render(self, messages: Sequence[Message], extras: Mapping[str, Any], prompt: bool = False) -> str:
        """The conversation as text. `extras` are its tools and documents; `prompt` opens a reply after it."""
        import jinja2
        from transformers.utils.chat_template_utils import render_jinja_template

        if self._wants_lists:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        elif self._wants_null:
            messages = [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]
        arguments: dict[str, Any] = {**self._variables, **extras, "chat_template": self._source}
        with template_time_limit(len(messages)):
            try:
                texts = render_jinja_template([list(messages)], add_generation_prompt=prompt, **arguments)[0]
                return texts[0]
            except jinja2.TemplateSyntaxError as error:
                raise UsageError(
                    f"The chat template is broken at line {error.lineno}: {error.message}. "
                    f"Mend it, or give another with {option('chat_template')}."
                ) from None
            except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
                raise BadRecordError(TEMPLATE_FAULT, f"the chat template refuses it: {error}") from None

    def attempt(
        self, messages: Sequence[Message], extras: Mapping[str, Any] | None = None, prompt: bool = False
    ) -> str:
        """As `render`, but empty if the template refuses the conversation."""
        try:
            return self.render(messages, extras or {}, prompt)
        except BadRecordError:
            return ""

    def marked(self, messages: list[Message], extras: Mapping[str, Any], prompt: bool) -> Marked:
        """As `render`, with the place of each message in the text."""
        text = self.render(messages, extras, prompt)
        require_unicode(text)
        plain = not extras and all(map(is_plain, messages))
        around = self._outline(tuple(each["role"] for each in messages), prompt) if plain else []
        return Marked(messages, text, lambda each: self.attempt(each, extras, prompt), around)

    def ignores(self, messages: Sequence[Message], extras: Mapping[str, Any]) -> set[str]:
        """The extras, and the uncommon keys of the messages, that the template does not read."""
        keys = {
            key
            for message in messages
            for key in message.keys() - _ACCOUNTED_FOR
            # An empty value says nothing, and the name in a tool's result repeats that of the call.
            if length_hint(message[key], 1) and not (key == "name" and message["role"] in _RESULT_ROLES)
        }
        unread = {key for key in keys if not re.search(rf"""[.'"]{re.escape(str(key))}\b""", self._source)}
        return unread | (extras.keys() & self._ignored)

    def adapt(self, message: Message) -> Message:
        """The message with its tool calls and their arguments in the form that this template prints."""
        # OpenAI's older API has "function_call" and the role "function", which few templates know.
        if "function_call" not in self._source:
            if message["role"] == "function":
                return message | {"role": "tool"}
            if message.get("function_call") and "tool_calls" not in message:
                message = dict(message)
                message["tool_calls"] = as_tool_calls(message.pop("function_call"), "a message")
        calls = message.get("tool_calls")
        adapted = {"tool_calls": list(map(self._adapt_call, calls))} if type(calls) is list else {}
        return message | adapted

    def _adapt_call(self, call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": self._adapt_call(call["function"])}
        arguments = call.get("arguments")
        try:
            if isinstance(arguments, str) and self._wants_objects:
                return call | {"arguments": json.loads(arguments.strip() or "{}")}
            if isinstance(arguments, dict) and self._wants_text:
                return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        except (ValueError, TypeError):
            raise BadRecordError(WRONG_SHAPE, "the arguments of a tool call are not valid JSON") from None
        return call


#: The CPU time that one conversation may take. Real templates need well under a millisecond for a message.
_SECONDS = 2.0
_SECONDS_PER_MESSAGE = 0.01


class _OutOfTime(BaseException):
    """It is no `Exception`, so neither Jinja nor the handling of bad records catches it."""


@contextlib.contextmanager
def template_time_limit(messages: int) -> Iterator[None]:
    """Raise a `UsageError` if rendering this many messages does not end.

    It stops the build, and never skips the record, since the corpus would then depend on the machine's speed.
    Python delivers signals only to the main thread, so in other threads only endless recursion is caught.
    """
    limit = _SECONDS + _SECONDS_PER_MESSAGE * messages
    advice = f"Mend it, or give another with {option('chat_template')}."
    try:
        is_main = threading.current_thread() is threading.main_thread()
        with _interrupted_after(limit) if is_main else contextlib.nullcontext():
            yield
    except _OutOfTime:
        finding = f"it was still running after {limit:.0f} seconds on one conversation"
        raise UsageError(f"The chat template loops: {finding}. {advice}") from None
    except RecursionError:
        finding = "it calls itself without end, or the conversation is nested hundreds of levels deep"
        raise UsageError(f"The chat template loops: {finding}. {advice}") from None


@contextlib.contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    deadline = time.thread_time() + seconds

    def check(*_: object) -> None:
        # The timer counts the CPU time of all threads, so it may ring early. It then rings again.
        if time.thread_time() > deadline:
            raise _OutOfTime

    handler = signal.signal(signal.SIGVTALRM, check)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds / 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_DFL)
