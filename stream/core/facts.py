"""What a batch knows about itself beside its tensors.

Making a batch only stores references to arrays that exist anyway. `batch.pieces`, `batch.source_ids` and
`batch.num_bytes` are worked out from them when they are read, which most training loops never do.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints
from .context import Packing, Split, pieces_within
from .kernels import ranges
from .masks import stretch_bounds
from .rows import Rows, piece_stretches
from .sources import DocumentNumbers

_PUBLIC_PIECE = np.dtype(
    [(name, np.int64) for name in ("row", "column", "source", "document", "offset", "length")]
)


class StreamFacts(NamedTuple):
    """The facts that are the same for all batches of a stream."""

    seed: int
    numbers: DocumentNumbers
    #: None unless the layout puts several pieces in a row.
    packing: Packing | None
    #: The first column whose labels count in the loss. It is 1 where the model shifts the labels itself.
    first_label: int
    #: Gives the bytes of text that some token ids stand for. None where the labels are no tokens.
    count_bytes: Callable[[Ints], int] | None
    #: Whether a token attends only to those before it.
    causal: bool


class Targets(NamedTuple):
    """Where a decoder's labels lie. Each row begins with the labels of its pieces, one after another."""

    #: The number of labels that each piece has.
    counts: Array
    width: int


@dataclass(slots=True)
class BatchFacts:
    """The facts of one batch. They describe it as the stream made it, before any `stream.map`."""

    stream: StreamFacts
    #: The shape of `input_ids`. For a context shard, this and the next two describe the whole batch.
    shape: tuple[int, int]
    #: The pieces, as records of the type `PIECE`.
    pieces: Array
    #: The index of each piece's first token in the flattened `input_ids`.
    cells: Ints
    #: True where each row has one label, such as a class, in place of one for each token.
    labels_per_row: bool = False
    #: Only where the labels are a sequence of their own, which a decoder generates.
    targets: Targets | None = None
    #: The tokens of `input_ids`, where they are not the `Rows` that were read. For example, a record's target
    #: is not among the inputs, and a preference becomes two pieces.
    inputs: Rows | None = None
    #: Only for a context shard: the cells of the whole batch that it has.
    split: Split | None = None
    #: Only from `Loader.updates`: the weight of one label in its update.
    label_weight: float | None = None
    #: Set by the model guard on the batches that it watches. It travels with a batch out of a worker.
    receipt: object = None

    @property
    def packing(self) -> Packing | None:
        """How the pieces lie in the rows. None unless this is a whole batch of a packed layout."""
        return None if self.split else self.stream.packing

    def public_pieces(self) -> Array:
        """The records of `Batch.pieces`."""
        public = np.empty(len(self.pieces), _PUBLIC_PIECE)
        repeated, public["offset"], public["length"] = piece_stretches(self.pieces)
        public["row"], public["column"] = np.divmod(self.cells + repeated, self.shape[1])
        public["source"], public["document"] = self.stream.numbers.split(self.pieces["document"])
        return pieces_within(public, self.split, self.shape[1]) if self.split else public

    def stretches(self) -> Ints:
        """The `stretch_bounds` of a whole batch."""
        packing = self.stream.packing
        cells = self.cells if packing is None or packing.isolates else self.cells[:0]
        return stretch_bounds(cells, self.pieces["size"], *self.shape)

    def piece_numbers(self, public: Array) -> Ints:
        """The values of `Batch.piece_ids`. `public` is what `public_pieces` gave."""
        height, width = self.shape
        firsts, sizes = self.cells, self.pieces["size"]
        if self.split:
            width //= self.split.members
            firsts, sizes = public["row"] * width + public["column"], public["length"]
        numbers = np.full((height, width), -1, np.int64)
        numbers.ravel()[ranges(firsts, firsts + sizes)] = np.arange(len(firsts)).repeat(sizes)
        return numbers

    def flattened(self) -> "BatchFacts":
        """The facts of this packed batch once its rows lie end to end, as one."""
        shape, pieces = (1, self.shape[0] * self.shape[1]), self.pieces.copy()
        pieces["row"] = 0
        assert self.packing
        stream = self.stream._replace(packing=self.packing._replace(shape=shape))
        return replace(self, stream=stream, shape=shape, pieces=pieces)

    def label_sources(self, public: Array) -> Ints:
        """The values of `Batch.source_ids`. `public` is what `public_pieces` gave."""
        (height, width), row, source = self.shape, public["row"], public["source"]
        if self.labels_per_row:
            sources = np.full(height, -1, np.int64)
            sources[row] = source
        elif self.targets:
            counts, width = self.targets
            sources = np.full((height, width), -1, np.int64)
            sources[np.arange(width) < np.bincount(row, counts, height)[:, None]] = source.repeat(counts)
        else:
            width //= self.split.members if self.split else 1
            sources, firsts = np.full((height, width), -1, np.int64), row * width + public["column"]
            sources.ravel()[ranges(firsts, firsts + public["length"])] = source.repeat(public["length"])
        return sources

    def without_empty_rows(self) -> "BatchFacts":
        """The facts of this batch once the rows that hold no piece have been taken out."""
        row, column = np.divmod(self.cells, width := self.shape[1])
        kept, row = np.unique(row, return_inverse=True)
        pieces = self.pieces.copy()
        pieces["row"] = row
        return replace(self, shape=(len(kept), width), pieces=pieces, cells=row * width + column)
