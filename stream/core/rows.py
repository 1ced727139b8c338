"""`Rows`: a batch in compact form. An objective later collates it, which is to pad it into int64 tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...shards.arrays import Array, Ints, starts_of
from ...shards.format.documents import join_columns

#: One piece. Its `size` tokens are the document's first `prefix`, a body from token `start`, and the
#: document's last `suffix`. `document` is numbered through all sources. Its first `repeated` tokens belong to
#: another piece: they are the prefix and any overlap, on all but a document's first piece.
#: A labelled record is described as if it had been stored as truncated, so `prefix` is its first side's size.
PIECE = np.dtype(
    [
        ("document", np.int64),
        ("start", np.int64),
        ("row", np.int32),
        ("size", np.int32),
        ("prefix", np.int32),
        ("suffix", np.int32),
        ("following", np.int32),
        ("repeated", np.int32),
    ]
)
#: `following` is the id that the piece's last token predicts. It is `AT_END` where the document ends, and
#: `NO_TARGET` where it goes on but the next token is no label, or was not looked up.
AT_END, NO_TARGET = -1, -2


@dataclass(slots=True)
class Rows:
    """Pieces in row order, with their tokens end to end and no padding. The arrays may be views."""

    epoch: int
    position: int
    pieces: Array
    ids: Array
    token_columns: dict[str, Array]
    document_columns: dict[str, Array]

    def slice(self, position: int, first: int, stop: int, first_token: int, stop_token: int) -> "Rows":
        """The pieces `first` to `stop`, which hold the given tokens, as the batch at `position`."""
        per_token, per_piece = self.token_columns, self.document_columns
        return Rows(
            self.epoch,
            position,
            self.pieces[first:stop],
            self.ids[first_token:stop_token],
            per_token and {name: values[first_token:stop_token] for name, values in per_token.items()},
            per_piece and {name: values[first:stop] for name, values in per_piece.items()},
        )

    @staticmethod
    def join(slices: Sequence["Rows"]) -> "Rows":
        """A copy of the slices, end to end."""
        return Rows(
            slices[0].epoch,
            slices[0].position,
            # numpy is slow to join structured arrays, since it looks for a common type field by field.
            np.frombuffer(bytearray().join([each.pieces.view(np.uint8).data for each in slices]), PIECE),
            np.concatenate([each.ids for each in slices]),
            join_columns([each.token_columns for each in slices]),
            join_columns([each.document_columns for each in slices]),
        )

    @property
    def row_count(self) -> int:
        return int(self.pieces["row"][-1]) + 1 if len(self.pieces) else 0

    def portion(self, number: int, portions: int) -> "Rows":
        """One rank's part of a batch that several share: whole rows if there are enough, or else pieces."""
        if portions <= self.row_count:
            rows = np.array([number, number + 1]) * self.row_count // portions
            first, stop = self.pieces["row"].searchsorted(rows)
        else:
            first, stop = len(self.pieces) * number // portions, len(self.pieces) * (number + 1) // portions
        tokens = starts_of(self.pieces["size"])
        portion = Rows.join([self.slice(self.position, first, stop, tokens[first], tokens[stop])])
        portion.pieces["row"] -= portion.pieces["row"][0]
        return portion

    def filler(self) -> "Rows":
        """A batch like this one with no pieces, for a rank that would have no batch at an epoch's end."""
        return self.slice(self.position, 0, 0, 0, 0)

    def sides(self) -> tuple["Rows", "Rows"]:
        """Copies of the first and the second sides of labelled records, each side a piece of its own."""
        size, first = self.pieces["size"], self.pieces["prefix"]
        is_first = np.tile([True, False], len(size)).repeat(np.stack([first, size - first], axis=1).ravel())

        def side(tokens: Array, start: Array | int, size: Array) -> Rows:
            pieces = self.pieces.copy()
            pieces["start"], pieces["size"], pieces["prefix"], pieces["suffix"] = start, size, 0, 0
            columns = {name: values[tokens] for name, values in self.token_columns.items()}
            return Rows(self.epoch, self.position, pieces, self.ids[tokens], columns, self.document_columns)

        return side(is_first, 0, first), side(~is_first, first, size - first)

    def continuations(self) -> Array:
        """For each piece but the first, whether it continues the previous piece's document in its row."""
        before, after = self.pieces[:-1], self.pieces[1:]
        same = (after["document"] == before["document"]) & (after["row"] == before["row"])
        found: Array = same & (after["start"] == before["start"] + before["size"])
        return found

    def fused(self) -> "Rows":
        """The same tokens, with each continuation joined to the piece before it."""
        firsts = np.flatnonzero(np.concatenate([[True], ~self.continuations()]))
        pieces = self.pieces[firsts]
        pieces["size"] = np.add.reduceat(self.pieces["size"], firsts)
        pieces["following"] = self.pieces["following"][np.append(firsts[1:], len(self.pieces)) - 1]
        columns = {name: values[firsts] for name, values in self.document_columns.items()}
        return Rows(self.epoch, self.position, pieces, self.ids, self.token_columns, columns)


def piece_stretches(pieces: Array) -> tuple[Ints, Ints, Ints]:
    """For each piece: the tokens that it repeats in front, and the offset and length of its own stretch.

    Every piece may repeat its document's opening and closing tokens. The opening ones belong to the first
    piece only, and the closing ones to the last.
    """
    repeated = np.minimum(pieces["repeated"], pieces["prefix"])
    closing = np.where(pieces["following"] == AT_END, 0, pieces["suffix"])
    return repeated, pieces["start"] - pieces["prefix"] + repeated, pieces["size"] - repeated - closing
