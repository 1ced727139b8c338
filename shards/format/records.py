"""What kind of documents a corpus holds, as far as that decides how they may be cut into rows.

Plain text can be split anywhere. A chat or a classified record loses its meaning when it is split.
"""

from typing import Any

import numpy as np

from ..arrays import Ints
from .columns import ANSWER_START, TWO_SIDED
from .index import ShardIndex
from .manifest import LOSS_MASK, Manifest
from .tokenizer import FIM_SPAN


def _builds(manifest: Manifest) -> list[dict[str, Any]]:
    """The options of the first build and of each append, which records only those that differ."""
    first = manifest.provenance.options
    return [first, *(first | other for other in first.get("appended", ()))]


def holds_prompts(manifest: Manifest) -> bool:
    """Whether each document ends where a model is to go on generating."""
    return all(options.get("add_generation_prompt") for options in _builds(manifest))


def holds_questions(manifest: Manifest) -> bool:
    return ANSWER_START in manifest.columns


def holds_replies(manifest: Manifest) -> bool:
    """Whether documents have a prompt that their labelled tokens depend on, as chats do."""
    return LOSS_MASK in manifest.columns


def fim_span_of(manifest: Manifest) -> int:
    """The tokens in each stretch that is filled in the middle, or 0 for a corpus that has none."""
    spans = (options.get("fim_span") or FIM_SPAN for options in _builds(manifest) if options.get("fim"))
    return int(next(spans, 0))


def needs_whole_rows(manifest: Manifest) -> bool:
    """Whether a document must fit in a row under the objective of its kind. Plain text may be split."""
    is_labelled = manifest.kind in ("classify", *TWO_SIDED)
    return is_labelled or holds_questions(manifest) or holds_replies(manifest)


def row_lengths(index: ShardIndex, two_sided: bool) -> Ints:
    """(2, documents) the tokens that each document needs in its row, and in that of its second side."""
    length = index.length.astype(np.int64)
    first = index.prefix.astype(np.int64) if two_sided else length
    return np.stack([first, length - first])
