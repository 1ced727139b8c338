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


_PUBLIC = Answer, Batch, Constant, ExplainedPiece, Loader, Mix, Result, SourceSummary, Summary, TokenStream
_RETIRED = (
    "CorpusBuffers Cutting Deal GlobalSequence Lanes MixtureBuffers Plan Rank Ranks Recipe SharedEpoch "
    "Sources Stage States"
)
_MODULES = (
    "answers batch buffer cutting dataset deal explain lanes loader mix mixture objectives.no_labels plan "
    "ranks results sequence shared_epoch sources stage state summary"
)

_classes: dict[str, type] = {each.__name__: each for each in _PUBLIC}
_classes.update(dict.fromkeys(_RETIRED.split(), Retired), NoLabels=ZeroLossLabels)
for _name in _MODULES.split():
    _module = sys.modules[f"{__package__}.{_name}"] = ModuleType(f"{__package__}.{_name}")
    vars(_module).update(_classes)
