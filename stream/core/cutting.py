"""How documents become pieces. Planning and reading both use this, so they cannot disagree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, join_fields, starts_of
from .kernels import in_place
from .sides import Sides, SideWidths

#: The first four fields of a `Cutting`, as kernels take them.
_Rules = tuple[int, int, bool, bool]


class Cutting(NamedTuple):
    """The rules by which a layout has its documents cut into pieces."""

    #: The most tokens in a piece. It is 0 for Concat, which cuts pieces into rows itself.
    width: int
    overlap: int = 0
    truncate: bool = False
    #: Whether every piece repeats its document's prefix and suffix, such as BERT's [CLS] and [SEP].
    wrap: bool = False
    #: Only for Concat: the most tokens of a document that stay together. With 0, each segment is a piece.
    span: int = 0
    #: Whether a document that does not fit is left out. Such a document never reaches `cut_pieces`.
    drop: bool = False
    #: For labelled records, each of which is one piece: how its two sides lie in a batch.
    sides: Sides = ""
    #: The most tokens in a second side that has a row of its own. `width` then limits only the first side.
    second: int = 0
    #: After a fork, how many tokens before a stretch that is left come again with it, as its context.
    context: int = 0

    def side_widths(self, size: Array, first: Array) -> SideWidths:
        """The columns that each side of some records needs. `first` has the sizes of their first sides."""
        first, second = first.astype(np.int64), (size - first).astype(np.int64)
        if self.sides == "rows":
            first = second = np.maximum(first, second)
        return SideWidths(first, second, self.second)


class Segments(NamedTuple):
    """What some blocks hold. A segment is a document, or as much of a long one as fits in a block."""

    #: For each block, its number of segments.
    counts: Ints
    #: For each segment: it has the tokens `offset` to `stop` of its document.
    offset: Ints
    stop: Ints
    #: That document's length, the special tokens at its two ends, and its number through all sources.
    length: Ints
    prefix: Ints
    suffix: Ints
    document: Ints

    def where(self, kept: Array) -> "Segments":
        """The same blocks, with only the segments for which `kept` is true."""
        numbers = np.flatnonzero(kept)
        counts = np.diff(numbers.searchsorted(starts_of(self.counts)))
        return Segments(counts, *(values[numbers] for values in self[1:]))

    @staticmethod
    def join(groups: Sequence["Segments"]) -> "Segments":
        return Segments(*join_fields(groups))


class Pieces(NamedTuple):
    """The pieces that start in some blocks. A piece is a prefix, a body and a suffix."""

    #: The number of each block's first piece, and then the total.
    starts: Ints
    segment: Ints
    #: Where the body starts in the document.
    start: Ints
    #: All tokens of the piece.
    size: Ints
    #: The tokens that truncation leaves out after this piece, or else those in it that an earlier piece had.
    extra: Ints
    #: True for the first piece of a document that is longer than a row.
    cut: Array
    #: A fork cuts pieces from the unseen stretches of documents. These are the offsets of each one's stretch.
    low: Ints | None = None
    high: Ints | None = None
    #: The size of the first side, where the second has a row of its own.
    first: Ints | None = None

    def take(self, numbers: Ints) -> "Pieces":
        """The pieces with these numbers. `starts` is left as it was, and does not describe the result."""
        return Pieces(self.starts, *(None if values is None else values[numbers] for values in self[1:]))  # type: ignore[arg-type]


def owned_offsets(pieces: Pieces, numbers: Ints, segments: Segments, cutting: Cutting) -> tuple[Ints, Ints]:
    """For each of the pieces `numbers`, the start and stop of the part of its document that it consumes.

    That leaves out what a piece repeats from another, and includes what truncation cuts off after it.
    """
    segment, start, size = pieces.segment[numbers], pieces.start[numbers], pieces.size[numbers]
    length = segments.length[segment]
    head, tail = segments.prefix[segment] * cutting.wrap, segments.suffix[segment] * cutting.wrap
    low = 0 if pieces.low is None else pieces.low[numbers]
    high = length if pieces.high is None else pieces.high[numbers]
    begin = np.minimum(np.maximum(low, head), length - tail)
    is_first = start == np.maximum(begin - cutting.context, head)
    stop = start + size - head - tail
    is_last = cutting.truncate | (stop >= np.minimum(high, length - tail))
    return np.where(is_first, low, start + cutting.overlap), np.where(is_last, high, stop)


def too_tight(segments: Segments, cutting: Cutting) -> Ints:
    """The segments that cannot be cut, since the tokens that each piece repeats would fill its row."""
    if cutting.sides or not cutting.wrap:
        return np.zeros(0, np.int64)
    room = cutting.width - segments.prefix - segments.suffix
    return np.flatnonzero((segments.length > cutting.width) & (room <= cutting.overlap))


def cut_pieces(segments: Segments, cutting: Cutting) -> Pieces:
    """The pieces that start in these segments. Check first that none of them is `too_tight`."""
    if not cutting.second and segments.length.max(initial=0) <= cutting.width and not segments.offset.any():
        # Each document is one piece, as in a corpus of short lines. The result can reuse the input's arrays.
        count, none = len(segments.length), segments.offset
        start = segments.prefix if cutting.wrap else none
        whole = np.arange(count), start, segments.length, none, np.zeros(count, bool)
        return Pieces(starts_of(segments.counts), *whole)
    rules = cutting.width or cutting.span, cutting.overlap, cutting.truncate, cutting.wrap
    firsts, starts = np.empty_like(segments.offset), np.zeros(len(segments.offset) + 1, np.int64)
    _number_pieces(segments[1:6], rules, firsts, starts)
    segment, start, size, extra = np.empty((4, starts[-1]), np.int64)
    pieces = Pieces(
        starts[starts_of(segments.counts)], segment, start, size, extra, np.empty(len(size), bool)
    )
    _measure_pieces(segments[1:6], rules, firsts, starts, pieces[1:5], pieces.cut)
    if cutting.span:
        pieces.cut[:] = False
    if cutting.second:
        length, prefix = segments.length[pieces.segment], segments.prefix[pieces.segment]
        first = np.minimum(prefix, cutting.width)
        size = first + np.minimum(length - prefix, cutting.second)
        return pieces._replace(size=size, extra=length - size, cut=size < length, first=first)
    return pieces


@in_place
def _number_pieces(segments: tuple[Ints, ...], rules: _Rules, firsts: Ints, starts: Ints) -> None:
    """Fill in each segment's first piece: its number in its document, and among all these pieces.

    A segment owns the pieces whose body starts in it. The exception is piece 0, which belongs to the first
    segment even if its prefix fills that.
    """
    (offset, stop, length, prefix, suffix), (width, overlap, truncate, wrap) = segments, rules
    for i in range(len(offset)):
        first, last = 0, int(offset[i] == 0 or not width)
        if width and not truncate and length[i] > width:
            head = prefix[i] * wrap
            stride = width - head - suffix[i] * wrap - overlap
            first = max(1, -((head - offset[i]) // stride)) if offset[i] else 0
            in_document = 1 - (width - length[i]) // stride
            last = max(first, min(in_document, max(1, -((head - stop[i]) // stride))))
        firsts[i], starts[i + 1] = first, starts[i] + last - first


@in_place
def _measure_pieces(
    segments: tuple[Ints, ...],
    rules: _Rules,
    firsts: Ints,
    starts: Ints,
    pieces: tuple[Ints, ...],
    cut: Array,
) -> None:
    (offset, stop, length, prefix, suffix), (width, overlap, truncate, wrap) = segments, rules
    segment, start, size, extra = pieces
    i = 0
    for at in range(len(cut)):
        while starts[i + 1] <= at:
            i += 1
        number, repeated = firsts[i] + at - starts[i], (prefix[i] + suffix[i]) * wrap + overlap
        passed = number * (width - repeated)
        segment[at] = i
        start[at] = prefix[i] * wrap + passed if width else offset[i]
        size[at] = min(width, length[i] - passed) if width else stop[i] - offset[i]
        extra[at] = length[i] - size[at] if truncate else repeated * (number > 0)
        cut[at] = number == 0 and 0 < width < length[i]
