"""Making corpora: the build, converters and the command line."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .annotating.annotate import annotate
    from .building.build import build
    from .converters import export_megatron, import_tokens

__all__ = ["annotate", "build", "export_megatron", "import_tokens"]

# Each is imported on first use, so that `tokenfeed --help` and a build's workers start quickly.
_MODULES = {
    "annotate": "annotating.annotate",
    "build": "building.build",
    "export_megatron": "converters",
    "import_tokens": "converters",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
