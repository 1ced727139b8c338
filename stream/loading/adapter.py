"""`Adapter`: the one way in which a training framework changes what a loader does.

Each framework has a subclass in adapters/. Code that is handed both a framework and a loader, such as
`prepare(accelerator, loader)`, attaches an adapter to the loader.

A program can also give a loader straight to accelerate or Lightning. They tell the loader nothing of
themselves, and would train on part of the data without an error. So a subclass can name the framework's
modules, and `calling_adapter` then looks for them on the call stack. It looks only while such a framework is
in use, so a plain loop enters no adapter and walks no stack.
"""

import inspect
import operator
import sys
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from ..core.batch import Batch
from .cursor import Cursor
from .feed import FedDataset


class Caller(NamedTuple):
    """A method that is running further up the call stack."""

    module: str
    method: str
    #: Its `self`, and all of its arguments and local variables.
    owner: Any
    variables: dict[str, Any]


class Adapter:
    """What a framework adds to a loader. This base class adds nothing."""

    #: The framework's modules or packages. When one of them calls, the adapter is made from that `Caller`.
    modules: ClassVar[tuple[str, ...]] = ()
    #: For a framework that is often imported and not used: a dotted attribute of its modules that stays
    #: empty until it is used.
    used_if: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        _BY_MODULE.update(dict.fromkeys(vars(cls).get("modules", ()), cls))

    @classmethod
    def for_caller(cls, caller: Caller) -> "Adapter":
        return cls()

    def before_stream_use(self, stream: FedDataset) -> None:
        """A bare stream is about to be iterated, pickled or given an epoch. Raise if that would lose data."""

    def before_length(self, measured: Any) -> None:
        """A loader or a stream is about to give its length, which a checkpoint can change."""

    def set_epoch(self, loader: Any, epoch: int) -> None:
        """Answer `loader.sampler.set_epoch`."""
        loader.set_epoch(epoch)

    def batch_sampler(self, loader: Any) -> Any:
        """Answer `loader.batch_sampler`. A loader of ready batches has none."""
        return None

    def prepare(self, loader: Any) -> None:
        """accelerate is about to ask whether the loader is prepared already."""

    #: Whether the loader needs none of accelerate's wrappers, and is saved by `accelerator.save_state`.
    is_prepared = False

    def before_rewind(self, cursor: Cursor, ranks: int) -> None:
        """A loop over one epoch is about to decide where it starts."""

    def begin_loop(self) -> None:
        """A loop is about to read its first batch."""

    def deliver(self, batch: Batch, last: bool) -> Batch:
        """The batch as the loop should get it. `last` is true for the loop's last batch."""
        return batch

    def end_loop(self) -> None:
        """A loop that had begun is finished or abandoned."""


_BY_MODULE: dict[str, type[Adapter]] = {}


def calling_adapter() -> Adapter | None:
    """An adapter for the nearest framework on the call stack, if there is one."""
    if not (in_use := [name for name, kind in _BY_MODULE.items() if _is_in_use(name, kind.used_if)]):
        return None
    caller = next(callers(*in_use), None)
    return _BY_MODULE[caller.module].for_caller(caller) if caller else None


def _is_in_use(module: str, used_if: str | None) -> bool:
    if module not in sys.modules:
        return False
    try:
        return not used_if or bool(operator.attrgetter(used_if)(sys.modules[module]))
    except AttributeError:
        # The framework has changed, so it may be in use.
        return True


def callers(*modules: str) -> Iterator[Caller]:
    """The running methods of these modules or packages. The nearest comes first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        name = f"{frame.f_globals.get('__name__')}."
        for module in modules:
            if name.startswith(f"{module}.") and "self" in frame.f_locals:
                yield Caller(module, frame.f_code.co_name, frame.f_locals["self"], frame.f_locals)
