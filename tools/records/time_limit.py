"""Stopping a chat template that loops. Jinja's sandbox limits one `range`, but not loops inside loops."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from ...shards import UsageError
from ...shards.advice import option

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
