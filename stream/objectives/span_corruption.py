"""`SpanCorruption`: write out the spans of a text that sentinels have replaced."""

import itertools
import math
import numbers
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.format.manifest import LOSS_MASK, Column
from ..core.batch import Batch, facts_of
from ..core.facts import Targets
from ..core.kernels import copy, in_place, inlined, kernel
from ..core.randomness import Use, derive_key, draw
from ..core.rows import PIECE, Rows
from ..core.vectors import lowest_bit
from ..layouts import Pad
from ..layouts.base import PaddedLayout
from .base import IGNORE, NO_MASK, Collate, Context, Finding, Objective
from .frame import Frame
from .seq2seq import check_decoder

#: T5's spelling of its sentinels, and mT5's.
_SPELLINGS = ("<extra_id_{}>", "\u2581<extra_id_{}>")
#: By the tokenizer's digest, so that each fork of a run does not parse the tokenizer again.
_SENTINELS: dict[str, Ints] = {}


@dataclass(frozen=True)
class SpanCorruption(Objective):
    """T5's objective. A sentinel replaces each of some spans, and `labels` has each sentinel with its span.

    Special tokens, overlap and whatever a loss mask hides stay in the input. Spans are new in each epoch,
    and do not depend on ranks, workers or a resume. It takes `Bucket`, `Pad` and `Concat(isolate=False)`.

    Args:
        noise_density: The share of each piece's tokens that lie in spans (default: 0.15).
        mean_span_length: The average number of tokens in a span (default: 3).
        first_position: Of no use here, since an encoder-decoder numbers its own rows. It is refused.
        flash_keys: Likewise.
        flash_pad_to: Likewise.

    Raises:
        UsageError: An argument has a wrong value.

    Examples:
        >>> from tokenfeed.stream import Pad, SpanCorruption, TokenStream
        >>> from tokenfeed.tools import build
        >>> corpus = build(["Thank you for inviting me to your party"], "t5/", tokenizer="google-t5/t5-small")
        >>> batch = TokenStream(corpus, Pad(16, batch_size=1), objective=SpanCorruption(0.25)).batch_at(0)
        >>> batch.num_labels  # a sentinel, two tokens and EOS
        4
    """

    wraps: ClassVar[bool] = True
    decodes: ClassVar[bool] = True
    noise_density: float = 0.15
    _: KW_ONLY
    mean_span_length: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        density, length = map(_real, (self.noise_density, self.mean_span_length))
        if not 0 < density < 1:
            raise UsageError(
                f"SpanCorruption's noise_density must be above 0 and below 1, not {self.noise_density!r}."
            )
        if not 1 <= length < math.inf:
            raise UsageError(
                f"SpanCorruption's mean_span_length must be at least 1, not {self.mean_span_length!r}."
            )
        if self.flash_keys or self.first_position is not None:
            raise UsageError(
                "SpanCorruption's rows have an attention mask and no positions. Leave out "
                f"{option('flash_keys' if self.flash_keys else 'first_position')}."
            )
        object.__setattr__(self, "noise_density", density)
        object.__setattr__(self, "mean_span_length", length)

    def columns(self, context: Context) -> tuple[Column, ...]:
        return context.loss_mask()

    def check_model(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        yield from check_decoder("SpanCorruption", head, config, context)
        last, size = int(_find_sentinels(context.sources.widest).max()), getattr(config, "vocab_size", None)
        if size and size <= last:
            needed = context.sources.tokenizer.size
            yield Finding(
                True,
                f"The sentinels have ids up to {last:,}, and the model has only {size:,} tokens. Call "
                f"resize_token_embeddings({needed}), or set vocab_size={needed} in a new model.",
            )

    def collator(self, context: Context) -> Collate:
        if context.layout.packed and context.layout.isolates:
            raise UsageError(
                f"{context.layout.describe()} keeps the documents of a row apart, and an encoder-decoder "
                "cannot: its decoder attends to the whole row. For SpanCorruption use Concat with "
                f"{option('isolate', False)}, as T5 was trained, or Bucket or Pad."
            )
        return _Corrupter(self, context)


def _real(value: Any) -> float:
    """The value as a float, or NaN if it is no number."""
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan


def _find_sentinels(corpus: Corpus) -> Ints:
    """The ids of the sentinels, in the order in which a row uses them."""
    if (known := _SENTINELS.get(corpus.tokenizer.digest)) is not None:
        return known
    tokenizer = corpus.load_tokenizer()
    for spelling in _SPELLINGS:
        ids = (tokenizer.token_to_id(spelling.format(number)) for number in itertools.count())
        if found := list(itertools.takewhile(lambda id_: id_ is not None, ids)):
            return _SENTINELS.setdefault(corpus.tokenizer.digest, np.array(found, np.int64))
    raise UsageError(
        f"SpanCorruption needs sentinels, and the tokenizer {corpus.tokenizer.name} has no <extra_id_0>. "
        "Build the corpus with T5's tokenizer, or with yours after "
        'tokenizer.add_tokens([f"<extra_id_{n}>" for n in range(100)], special_tokens=True).'
    )


class _Corrupter:
    """Makes the batches of one `SpanCorruption` stream."""

    def __init__(self, objective: SpanCorruption, context: Context) -> None:
        tokenizer, layout = context.sources.tokenizer, context.layout
        sentinels = _find_sentinels(context.sources.widest)
        if tokenizer.eos_id is None:
            raise UsageError(
                f"SpanCorruption ends its labels with EOS, and the tokenizer {tokenizer.name} has none. Set "
                "tokenizer.eos_token, and pass that tokenizer to build."
            )
        special = np.zeros(tokenizer.size, bool)
        special[[*tokenizer.special_ids, *sentinels]] = True
        rates = objective.noise_density, objective.mean_span_length
        key = derive_key(context.seed, Use.OBJECTIVE)
        self._rules = special, sentinels, tokenizer.eos_id, rates, layout.width, layout.packed, key
        # Corruption leaves the rows of Concat with unequal lengths, so they too are padded and masked.
        padded = layout if isinstance(layout, PaddedLayout) else Pad(layout.width, batch_size=1)
        self._frame, self._shape = Frame(context._replace(layout=padded)), padded.shape
        #: If the inputs have one shape, the labels are padded to the longest possible. Otherwise this is 0.
        self._label_width = 0
        if padded is layout and padded.one_shape:
            noise, spans = _count_noise(layout.width, rates, len(sentinels))
            self._label_width = min(noise + spans + 1, layout.width)

    def __call__(self, rows: Rows) -> Batch:
        pieces, mask = rows.pieces, rows.token_columns.get(LOSS_MASK.name, NO_MASK)
        whole_rows = np.zeros(rows.row_count, PIECE)
        inputs, targets, target_sizes, placed = _corrupt(
            pieces, rows.ids, mask, *self._rules, rows.epoch, rows.position, whole_rows
        )
        batch, ids, cells = self._frame.lay_out(Rows(rows.epoch, rows.position, whole_rows, inputs, {}, {}))
        labels = np.empty((len(ids), self._label_width or self._shape(target_sizes)[1]), np.int64)
        _spread_targets(targets, target_sizes, labels)
        batch["labels"], batch.num_labels = torch.from_numpy(labels), len(targets)
        # The frame saw each row as one piece, but `batch.pieces` has to name the text as it was stored.
        facts = facts_of(batch)
        facts.pieces, facts.cells = pieces, cells[pieces["row"]] + placed[0]
        facts.targets = Targets(placed[1], labels.shape[1])
        return batch


@kernel
def _count_noise(tokens: int, rates: tuple[float, float], most_spans: int) -> tuple[int, int]:
    """T5's formula for how many of a piece's tokens are hidden, and in how many spans."""
    if tokens < 2 or most_spans < 1:
        return 0, 0
    noise = min(max(int(np.rint(tokens * rates[0])), 1), tokens - 1)
    return noise, min(max(int(np.rint(noise / rates[1])), 1), tokens - noise, most_spans)


@kernel
def _corrupt(
    pieces: Array,
    ids: Array,
    mask: Array,
    special: Array,
    sentinels: Ints,
    eos_id: int,
    rates: tuple[float, float],
    width: int,
    shares_rows: bool,
    key: int,
    epoch: int,
    position: int,
    whole_rows: Array,
) -> tuple[Array, Array, Ints, Ints]:
    """All rows' inputs end to end, and their targets. `whole_rows` gets one piece for each row's inputs.

    It also returns the size of each row's targets, and (2, pieces) where each piece starts in its row's
    inputs and how many targets it has. A piece's spans depend on no other piece, since the last steps of an
    epoch split batches among ranks. The exception is a row with more pieces than there are sentinels left.
    """
    inputs, targets = np.empty(len(ids), np.uint32), np.empty(len(ids) + len(whole_rows), np.uint32)
    target_sizes, placed = np.empty(len(whole_rows), np.int64), np.empty((2, len(pieces)), np.int64)
    ordinary, spans = np.empty(width, np.int64), np.empty((width, 2), np.int64)
    marks = np.zeros((2, width // 32 + 1), np.int64)
    batch_key = draw(draw(key, epoch), position)
    # How far `ids`, `inputs` and `targets` have come, and how far they had at the start of this row.
    token = shown = hidden = row_token = row_shown = row_hidden = used = 0
    for i in range(len(pieces)):
        row, size = pieces[i]["row"], pieces[i]["size"]
        stop, before = token + size, hidden
        # A later piece's overlap could already be hidden in the document's previous piece.
        found = _list_ordinary(ids, mask, special, token + pieces[i]["repeated"], stop, ordinary)
        share = max(1, len(sentinels) * size // width) if shares_rows else len(sentinels)
        noise, count = _count_noise(found, rates, min(share, len(sentinels) - used))
        piece_key = draw(draw(batch_key, pieces[i]["document"]), pieces[i]["start"])
        _choose_spans(ordinary[:found], noise, piece_key, marks, spans[:count])

        placed[0, i] = shown - row_shown
        for span in range(count):
            start, end = spans[span, 0], spans[span, 1]
            copy(ids, token, inputs, shown, start - token)
            shown += start - token + 1
            inputs[shown - 1] = targets[hidden] = sentinels[used + span]
            copy(ids, start, targets, hidden + 1, end - start)
            hidden, token = hidden + 1 + end - start, end
        copy(ids, token, inputs, shown, stop - token)
        shown, token, used = shown + stop - token, stop, used + count

        if i + 1 == len(pieces) or pieces[i + 1]["row"] != row:
            if inputs[shown - 1] != eos_id and shown - row_shown < token - row_token:
                inputs[shown] = eos_id
                shown += 1
            if hidden - row_hidden < width:
                targets[hidden] = eos_id
                hidden += 1
            whole_rows[row]["row"], whole_rows[row]["size"] = row, shown - row_shown
            target_sizes[row] = hidden - row_hidden
            row_token, row_shown, row_hidden, used = token, shown, hidden, 0
        placed[1, i] = hidden - before
    return inputs[:shown], targets[:hidden], target_sizes, placed


@in_place
def _list_ordinary(ids: Array, mask: Array, special: Array, first: int, stop: int, ordinary: Ints) -> int:
    """Write which of the tokens `first` to `stop` a span may have, and return how many they are."""
    # Unsigned indices need no check for wrap-around.
    found, masks = 0, len(mask) > 0
    for k in range(first, stop):
        ordinary[np.uint64(found)] = k
        found += not special[ids[np.uint64(k)]] and (not masks or mask[np.uint64(k)] != 0)
    return found


@in_place
def _choose_spans(ordinary: Ints, noise: int, key: int, marks: Array, spans: Ints) -> None:
    """Write where each span starts and stops. Together they have `noise` of the tokens listed in `ordinary`.

    Every way to place them with a kept token between any two is equally likely. `marks` is scratch space
    for two sets of bits, 32 to an entry, and is all zero before and after.
    """
    count = len(spans)
    if not count:
        return
    # A span goes in front of each marked kept token, or after them all. One ends at each marked noise token.
    gaps, ends = marks[0], marks[1]
    _mark_some(gaps, len(ordinary) - noise + 1, count, draw(key, 0))
    _mark_some(ends, noise - 1, count - 1, draw(key, 1))
    ends[(noise - 1) >> 5] |= 1 << (noise - 1 & 31)
    kept = drawn = taken = 0
    for span in range(count):
        kept, drawn = _take_mark(gaps, kept), _take_mark(ends, drawn)
        # A span stops at a token that must stay, and leaves the rest of its length to the next span.
        at, length = kept + taken, drawn + 1 - taken
        while ordinary[at + length - 1] - ordinary[at] >= length:
            length -= 1
        spans[span, 0], spans[span, 1] = ordinary[at], ordinary[at] + length
        taken += length


@in_place
def _mark_some(marks: Array, size: int, count: int, key: int) -> None:
    """Mark `count` of the first `size` bits at random, with one draw for each (Floyd's algorithm)."""
    for last in range(size - count, size):
        pick = draw(key, last) % (last + 1)
        pick = last if marks[pick >> 5] >> (pick & 31) & 1 else pick
        marks[pick >> 5] |= 1 << (pick & 31)


@inlined
def _take_mark(marks: Array, first: int) -> int:
    """Clear the lowest marked bit, which is not below `first`, and return its number."""
    word = first >> 5
    while not marks[word]:
        word += 1
    bits = marks[word]
    marks[word] = bits & bits - 1
    return 32 * word + lowest_bit(bits)


@in_place
def _spread_targets(targets: Array, sizes: Ints, labels: Ints) -> None:
    labels[:] = IGNORE
    at = 0
    for row in range(len(sizes)):
        for column in range(sizes[row]):
            labels[row, column] = targets[at + column]
        at += sizes[row]
