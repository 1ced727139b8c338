"""Properties that are worked out on first use, in a process that may fork meanwhile."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


class cached_property(functools.cached_property[_T]):
    """`functools.cached_property` as it is from Python 3.12 on, with no lock.

    In 3.11 all instances share one lock for the property. A worker that is forked while another thread holds
    it, as for the whole download of an index, would wait for ever.
    """

    def __init__(self, function: Callable[[Any], _T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()
