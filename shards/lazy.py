"""Values that are worked out on first use and then kept in memory.

Nothing here takes a lock, because the process may fork while another thread holds it.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_Key = TypeVar("_Key")


class cached_property(functools.cached_property[_T]):
    """`functools.cached_property` as it is from Python 3.12 on, with no lock.

    In 3.11 all instances share one lock for the property. A worker that is forked while another thread holds
    it, as for the whole download of an index, would wait for ever.
    """

    def __init__(self, function: Callable[[Any], _T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()


class Memo(Generic[_Key, _T]):
    """Values that can be worked out again, kept in memory up to a total size.

    Once it is over the limit, it forgets everything before it takes more. So the values that were added last
    are always there, however large they are. Threads may share it, and it is pickled empty.

    Args:
        limit: In any unit, as long as the sizes given to `put` are in the same one.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._values: dict[_Key, _T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._limit,)

    def get(self, key: _Key) -> _T | None:
        return self._values.get(key)

    def put(self, key: _Key, value: _T, size: int) -> _T:
        """Keep a value, and return it."""
        self.put_all({key: value}, size)
        return value

    def put_all(self, values: Mapping[_Key, _T], size: int) -> None:
        """Keep several values that are needed together. `size` is that of them all."""
        if self._size > self._limit:
            self._values, self._size = {}, 0
        self._values.update(values)
        self._size += size
