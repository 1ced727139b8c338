"""Objectives: how rows become model inputs and labels. Importing one here registers it."""

from collections.abc import Sequence

from ...shards import Corpus
from ...shards.corpus import reader_of
from .base import Objective as Objective
from .causal_lm import CausalLM as CausalLM
from .classification import Classification as Classification
from .classification import TokenClassification as TokenClassification
from .extractive_qa import ExtractiveQA as ExtractiveQA
from .masked_lm import MaskedLM as MaskedLM
from .preference import Preference as Preference
from .seq2seq import Seq2Seq as Seq2Seq
from .span_corruption import SpanCorruption as SpanCorruption

#: By class name, for TOML files and the command line. The first is the default.
OBJECTIVES: dict[str, type[Objective]] = {"CausalLM": CausalLM} | {
    name: kind
    for name, kind in vars().items()
    if isinstance(kind, type) and issubclass(kind, Objective) and kind is not Objective
}


def default_objective(corpora: Sequence[Corpus]) -> Objective | None:
    """The objective that is `default_for` the kind of one of these corpora, or None if there is none.

    One such corpus is enough: its objective refuses the others, where `CausalLM` would ignore its labels.
    """
    by_kind = {each.default_for: each for each in reversed(OBJECTIVES.values()) if each.default_for}
    kinds = (reader_of(corpus).manifest.kind for corpus in corpora)
    return next((by_kind[kind]() for kind in kinds if kind in by_kind), None)
