"""Progress on stderr: a bar in a terminal, and a line now and then in a log."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

_LOG_SECONDS = 30


@contextlib.contextmanager
def show_progress(title: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields `advance(size, reused=False)`, for bytes. Work that is reused does not count toward the rate."""
    started = logged = time.monotonic()
    done = fresh = 0

    def status() -> str:
        rate = fresh / max(time.monotonic() - started, 1e-9)
        amount = f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB" if total else f"{done / 1e6:,.0f} MB"
        left = datetime.timedelta(seconds=round(max(total - done, 0) / rate)) if total and rate else None
        return f"{amount}, {rate / 1e6:,.1f} MB/s" + ("" if left is None else f", {left} left")

    def log(_: int, text: str) -> None:
        nonlocal logged
        if time.monotonic() - logged >= _LOG_SECONDS:
            logged = time.monotonic()
            print(f"{title}: {text}", file=sys.stderr, flush=True)

    def advance(size: int, reused: bool = False) -> None:
        nonlocal done, fresh
        done += size
        fresh += 0 if reused else size
        show(done, status())

    in_terminal = sys.stderr is not None and sys.stderr.isatty()
    with _bar(title, total) if in_terminal else contextlib.nullcontext(log) as show:
        yield advance


@contextlib.contextmanager
def _bar(title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (TextColumn(title), BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total or None)
        yield lambda done, text: bar.update(task, completed=done, description=text)
