"""Pickles of the first release, which name each class by the module that it had then.

Importing this module makes those module names importable. Public classes resolve to today's. Inner classes
resolve to `Retired`, from which `TokenStream` takes its settings and plans again.
"""

import sys
from types import ModuleType
from typing import Any

from .core.batch import Batch, Constant
from .inference.answers import Answer
from .inference.results import Result
from .loading.dataset import TokenStream
from .loading.loader import Loader
from .objectives.zero_loss import ZeroLossLabels
from .planning.mix import Mix
from .reports.explain import ExplainedPiece
from .reports.summary import SourceSummary, Summary


class Retired:
    """Keeps the arguments and attributes that an object of a class that is gone was pickled with."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "Retired":
        self = super().__new__(cls)
        self.arguments = arguments
        return self


_MODULES: dict[str, list[type | str]] = {
    "answers": [Answer],
    "batch": [Batch, Constant],
    "buffer": ["Recipe"],
    "cutting": ["Cutting"],
    "dataset": [TokenStream],
    "deal": ["Deal"],
    "explain": [ExplainedPiece],
    "lanes": ["Lanes"],
    "loader": [Loader],
    "mix": [Mix],
    "mixture": ["MixtureBuffers"],
    "objectives.no_labels": [],
    "plan": ["CorpusBuffers", "Plan"],
    "ranks": ["Rank", "Ranks"],
    "results": [Result],
    "sequence": ["GlobalSequence"],
    "shared_epoch": ["SharedEpoch"],
    "sources": ["Sources"],
    "stage": ["Stage"],
    "state": ["States"],
    "summary": [SourceSummary, Summary],
}

for _name, _classes in _MODULES.items():
    _module = sys.modules[f"{__package__}.{_name}"] = ModuleType(f"{__package__}.{_name}")
    vars(_module).update(
        (each, Retired) if isinstance(each, str) else (each.__name__, each) for each in _classes
    )
vars(sys.modules[f"{__package__}.objectives.no_labels"])["NoLabels"] = ZeroLossLabels
