"""Seeing the calls of transformers models, with their arguments, through PyTorch's global module hook.

The hook is there only while something listens. It is also taken away for the length of each call that it
sees. So the models inside a model are not reported, and `torch.compile` never traces the hook, which would
make it compile again when the hook has gone. Importing this file does not import transformers.
"""

import contextlib
import functools
import inspect
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


class Listener(Protocol):
    def module_called(self) -> None:
        """Any module is about to run, outside of a transformers model."""

    def model_called(self, model: nn.Module, arguments: dict[str, Any], output: Any) -> None:
        """A transformers model has run. `model` may be PEFT's or `torch.compile`'s wrapper around it."""


_lock = threading.RLock()
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
#: The latest listeners are kept alive, since copies of a batch can outlive the batch and its stream.
_latest: list[Listener] = []
_KEPT = 2
#: The threads that are inside a model or a check. The hook is away while there are any.
_busy: set[int] = set()
_handles: list[RemovableHandle] = []


def has_transformers() -> bool:
    """Whether this process has imported the models of transformers."""
    return "transformers.modeling_utils" in sys.modules


def is_model(module: nn.Module) -> bool:
    return isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel)


def is_listening() -> bool:
    return bool(_listeners)


def listeners() -> list[Any]:
    with _lock:
        return list(_listeners)


def listen(listener: Listener) -> None:
    """Report calls to `listener` until it is freed or `stop` is called. It needs `has_transformers()`."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    with _lock:
        _listeners.add(listener)
        _latest[:] = [*(each for each in _latest if each is not listener), listener][-_KEPT:]
    # A KeyboardInterrupt inside a model leaves its thread marked as busy.
    _set_busy(False)


def stop(listener: Listener) -> None:
    with _lock:
        _listeners.discard(listener)
        _latest[:] = [each for each in _latest if each is not listener]
        _place_hook()


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Within this, no call is reported."""
    _set_busy(True)
    try:
        yield
    finally:
        _set_busy(False)


def _set_busy(busy: bool) -> None:
    with _lock:
        (_busy.add if busy else _busy.discard)(threading.get_ident())
        _place_hook()


def _place_hook() -> None:
    wanted = bool(_listeners) and not _busy
    if wanted and not _handles:
        _handles.append(nn.modules.module.register_module_forward_pre_hook(_global_hook()))
    elif _handles and not wanted:
        _handles.pop().remove()


@functools.cache
def _global_hook() -> Callable[[nn.Module, Any], None]:
    """It is made on first use, since torch's compiler takes seconds to import."""
    from torch._dynamo.eval_frame import skip_code

    follow_call = torch.compiler.disable(_follow_call)  # type: ignore[no-untyped-call]

    def before_call(module: nn.Module, args: Any) -> None:
        # Inside a compiled function, anything more would break the graph.
        if not torch.compiler.is_compiling():
            follow_call(module)

    # After `model.compile()`, a hook is compiled as a function of its own, unless it is marked so.
    skip_code(before_call.__code__)
    return before_call


def _follow_call(module: nn.Module) -> None:
    """A global pre-hook gets no keyword arguments, so this adds a hook that does, for the one call."""
    if not (present := listeners()):
        return _set_busy(False)
    for listener in present:
        listener.module_called()
    compiled = type(module).__name__ == "OptimizedModule" or vars(module).get("_compiled_call_impl")
    # PEFT's prompt tuning gives the model inside it embeddings in place of the ids.
    if not (compiled or is_model(module) or hasattr(type(module), "active_peft_config")):
        return None

    def after_call(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        handle.remove()
        _set_busy(False)
        # There is no output if the model has raised.
        models = _outermost_models(module) if output is not None else []
        arguments = _by_name(module, args, kwargs) if models else {}
        # The wrappers around a single model can matter, as PEFT's virtual tokens do.
        for model in [module] if len(models) == 1 else models:
            for listener in listeners():
                listener.model_called(model, arguments, output)

    hook = torch.compiler.disable(after_call)  # type: ignore[no-untyped-call]
    handle = module.register_forward_hook(hook, with_kwargs=True, always_call=True)
    return _set_busy(True)


def _outermost_models(module: nn.Module) -> list[nn.Module]:
    if is_model(module):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]


def _by_name(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are not None. A batch that is passed as one argument counts with its keys."""
    names: list[str] = []
    # A wrapper such as DDP takes `*args`, which the module inside it names.
    for each in module.modules():
        parameters = inspect.signature(type(each).forward).parameters.values()
        if names := [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD][1:]:
            break
    arguments: dict[str, Any] = {}
    for name, value in (dict(zip(names, args, strict=False)) | dict(kwargs)).items():
        is_batch = isinstance(value, Mapping) and "input_ids" in value
        arguments |= value if is_batch else {name: value}
    return {name: value for name, value in arguments.items() if value is not None}
