"""Objectives: how rows become model inputs and labels. Importing one here registers it."""

from .base import Objective as Objective
from .causal_lm import CausalLM as CausalLM
from .classification import Classification as Classification
from .extractive_qa import ExtractiveQA as ExtractiveQA
from .masked_lm import MaskedLM as MaskedLM
from .preference import Preference as Preference
from .seq2seq import Seq2Seq as Seq2Seq
from .span_corruption import SpanCorruption as SpanCorruption
from .token_classification import TokenClassification as TokenClassification

#: By class name, for TOML files and the command line. The first is the default.
OBJECTIVES: dict[str, type[Objective]] = {"CausalLM": CausalLM} | {
    name: kind for name, kind in vars().items() if isinstance(kind, type) and kind is not Objective
}
