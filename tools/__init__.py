"""Making corpora: the build, converters and the command line."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .building.build import build
    from .editing.annotate import annotate
    from .editing.exporting import export_megatron
    from .editing.importing import import_tokens

__all__ = ["annotate", "build", "export_megatron", "import_tokens"]

# Each is imported on first use, so that `tokenfeed --help` and a build's workers start quickly.
_MODULES = {
    "annotate": "editing.annotate",
    "build": "building.build",
    "export_megatron": "editing.exporting",
    "import_tokens": "editing.importing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
