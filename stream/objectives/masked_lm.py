"""`MaskedLM`: predict hidden tokens from those around them."""

import numbers
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from ...shards import UsageError
from ...shards.arrays import Array, Ints
from ...shards.format.manifest import LOSS_MASK, Column
from ..core.batch import Batch
from ..core.kernels import kernel
from ..core.randomness import Use, derive_key, draw
from ..core.rows import Rows
from .base import IGNORE, NO_MASK, Collate, Context, Finding, Objective
from .frame import Frame
from .vocabulary import CLOSES, OPENS, word_edges

#: Marks a token that is never masked, in the table whose other bits are OPENS and CLOSES.
_SPECIAL = 4
#: The probability is kept as a whole number out of this, so that no platform rounds it another way.
_SCALE = 1 << 32


@dataclass(frozen=True)
class MaskedLM(Objective):
    """BERT's objective. Of the labelled tokens, 80% become the mask token, 10% a random one, and 10% stay.

    Special tokens, padding, overlap and whatever a loss mask hides are never chosen. Masks are new in each
    epoch, and do not depend on ranks, workers or a resume.

    Args:
        probability: The share of each piece's tokens that become labels (default: 0.15). A piece always has
            at least one.
        whole_words: Choose words in place of tokens, and label every token of a chosen word.
        flash_keys: Add the document boundaries that flash attention needs with `Pack`.
        flash_pad_to: Round the number of sequences in the flash keys up to a multiple of this.
        first_position: The position of each piece's first token. The default is the tokenizer's.

    Raises:
        UsageError: An argument has a wrong value.

    Examples:
        >>> from tokenfeed.stream import Bucket, MaskedLM, TokenStream
        >>> from tokenfeed.tools import build
        >>> corpus = build(["Some of these words are hidden."], "mlm/", tokenizer="FacebookAI/roberta-base")
        >>> batch = TokenStream(corpus, Bucket(16, batch_size=1), objective=MaskedLM(1.0)).batch_at(0)
        >>> batch.num_labels
        7
    """

    wraps: ClassVar[bool] = True
    masks: ClassVar[bool] = True
    probability: float = 0.15
    _: KW_ONLY
    whole_words: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_flag("whole_words")
        given = self.probability
        if isinstance(given, bool) or not isinstance(given, numbers.Real) or not 0 < float(given) <= 1:
            raise UsageError(f"MaskedLM's probability must be above 0 and at most 1, not {given!r}.")
        object.__setattr__(self, "probability", float(given))

    def columns(self, context: Context) -> tuple[Column, ...]:
        return context.loss_mask()

    def check_model(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        if head.endswith(("ForCausalLM", "GPT2LMHeadModel", "BertLMHeadModel")):
            yield Finding(True, f"{head} predicts the next token, not a masked one. Use CausalLM().")

    def collator(self, context: Context) -> Collate:
        return _Masker(self, context)


class _Masker:
    """Makes the batches of one `MaskedLM` stream."""

    def __init__(self, objective: MaskedLM, context: Context) -> None:
        tokenizer, layout = context.sources.tokenizer, context.layout
        if tokenizer.mask_id is None:
            raise UsageError(
                f"MaskedLM needs a mask token, and the tokenizer {tokenizer.name} has none. Build the corpus "
                "with an encoder's tokenizer, or set tokenizer.mask_token and pass that tokenizer to build."
            )
        if objective.whole_words:
            kinds = word_edges(context.sources.widest)
        else:
            kinds = np.full(tokenizer.size, OPENS, np.uint8)
        kinds[[tokenizer.mask_id, *tokenizer.special_ids]] = _SPECIAL
        self._frame = Frame(context, positions=layout.pads_left or objective.first_position is not None)
        ordinary = np.flatnonzero(kinds != _SPECIAL).astype(np.uint32)
        chance, key = round(objective.probability * _SCALE), derive_key(context.seed, Use.OBJECTIVE)
        self._rules = kinds, ordinary, tokenizer.mask_id, chance, key

    def __call__(self, rows: Rows) -> Batch:
        batch, ids, cells = self._frame.lay_out(rows)
        labels, mask = np.empty(ids.shape, np.int64), rows.token_columns.get(LOSS_MASK.name, NO_MASK)
        batch.num_labels = _mask(
            rows.pieces, cells, rows.ids, mask, *self._rules, rows.epoch, rows.position, ids, labels
        )
        batch["labels"] = torch.from_numpy(labels)
        return batch


@kernel
def _mask(
    pieces: Array,
    cells: Ints,
    ids: Array,
    mask: Array,
    kinds: Array,
    ordinary: Array,
    mask_id: int,
    scaled_probability: int,
    key: int,
    epoch: int,
    position: int,
    inputs: Ints,
    labels: Ints,
) -> int:
    """Hide tokens in the grid `inputs`, fill `labels`, and return the number of labels.

    A piece's choices depend on no other piece, since the last steps of an epoch split batches among ranks.
    That is also why every piece has a label: any one of them may be all that a rank gets.
    """
    flat, shown = labels.reshape(-1), inputs.reshape(-1)
    flat[:] = IGNORE
    words = np.empty((labels.shape[1], 2), np.int32)
    batch_key = draw(draw(key, epoch), position)
    token, count = 0, 0
    for i in range(len(pieces)):
        start, size = pieces[i]["start"], pieces[i]["size"]
        # A later piece's overlap could already be chosen in the document's previous piece.
        first = pieces[i]["repeated"]
        stop = token + size
        found = _find_words(ids[token:stop], mask[token:stop], first, kinds, words)
        piece_key = draw(draw(batch_key, pieces[i]["document"]), start)
        # Rounding at random gives each word exactly the probability, in pieces long enough to have one.
        wanted = min(found, max(1, (found * scaled_probability + draw(piece_key, 0) % _SCALE) // _SCALE))
        for turn in range(wanted):
            pick = turn + draw(piece_key, 2 * turn + 2) % (found - turn)
            for k in range(words[pick, 0], words[pick, 1]):
                flat[cells[i] + k] = ids[token + k]
                other, tenth = divmod(draw(piece_key, 2 * k + 1), 10)
                if tenth < 8:
                    shown[cells[i] + k] = mask_id
                elif tenth == 8:
                    shown[cells[i] + k] = ordinary[other % len(ordinary)]
                count += 1
            words[pick, 0], words[pick, 1] = words[turn, 0], words[turn, 1]
        token = stop
    return count


@kernel
def _find_words(ids: Array, mask: Array, first: int, kinds: Array, words: Array) -> int:
    """Write where each word from token `first` on starts and stops, and return how many there are."""
    found, closed = 0, True
    for k in range(first, len(ids)):
        kind = kinds[ids[k]] if ids[k] < len(kinds) else _SPECIAL
        if kind == _SPECIAL or (len(mask) and mask[k] == 0):
            closed = True
            continue
        if closed or kind & OPENS:
            words[found, 0] = k
            found += 1
        words[found - 1, 1] = k + 1
        closed = kind & CLOSES != 0
    return found
