"""An exact, fast data loader for training language models.

Each name is imported on first use, so that a program which only builds corpora never loads torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .shards import Corpus, DataError, TokenfeedError, UsageError
    from .stream import (
        Batch,
        Bucket,
        CausalLM,
        Classification,
        Concat,
        ExtractiveQA,
        Loader,
        MaskedLM,
        Mix,
        Pack,
        Pad,
        Preference,
        Seq2Seq,
        SpanCorruption,
        TokenClassification,
        TokenStream,
        batch_size_ramp,
        best_answers,
        in_input_order,
        length_curriculum,
    )
    from .tools import annotate, build, export_megatron, import_tokens

    __version__: str

__all__ = [
    "Batch",
    "Bucket",
    "CausalLM",
    "Classification",
    "Concat",
    "Corpus",
    "DataError",
    "ExtractiveQA",
    "Loader",
    "MaskedLM",
    "Mix",
    "Pack",
    "Pad",
    "Preference",
    "Seq2Seq",
    "SpanCorruption",
    "TokenClassification",
    "TokenStream",
    "TokenfeedError",
    "UsageError",
    "annotate",
    "batch_size_ramp",
    "best_answers",
    "build",
    "export_megatron",
    "import_tokens",
    "in_input_order",
    "length_curriculum",
]

# Type checkers would take this function to mean that any name exists.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        # The part that needs torch comes last.
        for part in ("shards", "tools", "stream") if name in __all__ else ():
            if name in (module := importlib.import_module(f".{part}", __name__)).__all__:
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
