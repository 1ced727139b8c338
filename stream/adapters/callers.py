"""Finding the framework that is calling a loader, for programs that use no explicit way in.

`accelerate` and Lightning pass a loader nothing of themselves, and with a loader that they do not know they
train on part of the data without an error. The call stack is the only way to find them.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple


class Caller(NamedTuple):
    owner: Any
    arguments: dict[str, Any]
    method: str


def callers(*packages: str) -> Iterator[Caller]:
    """The running methods of these packages or modules. The nearest comes first."""
    prefixes = tuple(f"{package}." for package in packages)
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if f"{frame.f_globals.get('__name__')}.".startswith(prefixes) and "self" in frame.f_locals:
            yield Caller(frame.f_locals["self"], frame.f_locals, frame.f_code.co_name)
