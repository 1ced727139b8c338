"""The objective of a stream that was given none."""

from collections.abc import Sequence

from ...shards import Corpus
from ...shards.corpus import reader_of
from . import OBJECTIVES, Objective


def default_objective(corpora: Sequence[Corpus]) -> Objective | None:
    """The objective that is `default_for` the kind of one of these corpora, or None if there is none.

    One such corpus is enough: its objective refuses the others, where `CausalLM` would ignore its labels.
    """
    by_kind = {each.default_for: each for each in reversed(OBJECTIVES.values()) if each.default_for}
    kinds = (reader_of(corpus).manifest.kind for corpus in corpora)
    return next((by_kind[kind]() for kind in kinds if kind in by_kind), None)
