"""A shard's index: its documents' lengths and sources, without the tokens."""

from dataclasses import dataclass, fields

import numpy as np

from ..arrays import Array, Ints, dump_arrays, load_arrays, starts_of


@dataclass(frozen=True, slots=True)
class ShardIndex:
    """One shard's index. Arrays keep their narrow stored types, so cast them to int64 before arithmetic."""

    #: These five have a value for each document.
    length: Array
    prefix: Array
    suffix: Array
    input: Array
    #: The line itself for the first document of an input, else the distance from the line before.
    line_step: Array
    #: These three have a value for each block: its first document, its number of segments (the format calls
    #: them "parts"), and the token of that document at which the block starts.
    block_document: Array
    block_parts: Array
    block_offset: Array

    def dump(self) -> bytes:
        return dump_arrays({field.name: getattr(self, field.name) for field in fields(self)})

    @staticmethod
    def load(data: bytes) -> "ShardIndex":
        arrays = load_arrays(data)
        return ShardIndex(*(arrays[field.name] for field in fields(ShardIndex)))

    def lines(self) -> Ints:
        """Each document's line, before the shard's `line_base` is added."""
        sums = starts_of(self.line_step)
        run_start = np.maximum.accumulate(np.arange(len(self.input)) * _starts_input(self.input))
        return sums[1:] - sums[run_start]

    def blocks_of(self, document: int) -> range:
        """The blocks, numbered within the shard, that hold a document."""
        last = int(self.block_document.searchsorted(document, side="right")) - 1
        return range(min(int(self.block_document.searchsorted(document)), last), last + 1)


def _starts_input(inputs: Array) -> Array:
    return np.concatenate([[True], inputs[1:] != inputs[:-1]])


def line_steps(inputs: Array, lines: Ints) -> Ints:
    """Lines as `ShardIndex.line_step` stores them. Steps of 1 compress to almost nothing."""
    steps = np.where(_starts_input(inputs), lines, np.diff(lines, prepend=0))
    if steps.min() < 0:
        raise ValueError("the lines of one input must not go backwards")
    return steps
