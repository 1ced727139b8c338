"""Many documents as flat arrays: what the builder hands to the writer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from ..arrays import Array, Ints, starts_of


@dataclass(frozen=True, kw_only=True)
class Documents:
    """`n` documents of `t` tokens in all. No document is empty."""

    #: (t,) the documents' ids, end to end.
    ids: Array
    #: (n,) the number of tokens in each document.
    lengths: Ints
    #: (n,) each: how many tokens at a document's start and end wrap its text, such as BOS, EOS or a question.
    prefix: Ints
    suffix: Ints
    #: (n,) each: the input that a document came from, counted from 0, and its line or row, counted from 1.
    inputs: Ints
    lines: Ints
    #: (t,) each: values that belong to tokens, such as a loss mask.
    token_columns: dict[str, Array] = field(default_factory=dict)
    #: (n,) each: values that belong to documents. A text column is an object array of `str`.
    document_columns: dict[str, Array] = field(default_factory=dict)
    #: (n,) uint64, equal for documents that must stay on one side of a split.
    hashes: Array | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, keep: Array) -> "Documents":
        """The documents where the (n,) boolean array `keep` is true."""
        return self._take(keep, np.repeat(keep, self.lengths))

    def repeat(self, copies: Array) -> "Documents":
        """Each document so many times."""
        numbers = np.arange(len(self)).repeat(copies)
        lengths = self.lengths[numbers]
        shifts = self.starts[numbers] - starts_of(lengths)[:-1]
        return self._take(numbers, np.arange(lengths.sum()) + shifts.repeat(lengths))

    def tail(self, first: int) -> "Documents":
        """The documents from number `first` on."""
        return self._take(slice(first, None), slice(int(self.lengths[:first].sum()), None))

    def _take(self, documents: Array | slice, tokens: Array | slice) -> "Documents":
        return Documents(
            ids=self.ids[tokens],
            **{name: getattr(self, name)[documents] for name in _PER_DOCUMENT},
            token_columns={name: values[tokens] for name, values in self.token_columns.items()},
            document_columns={name: values[documents] for name, values in self.document_columns.items()},
            hashes=None if self.hashes is None else self.hashes[documents],
        )

    @property
    def starts(self) -> Ints:
        """(n + 1,) where each document starts in `ids`."""
        return starts_of(self.lengths)

    @staticmethod
    def join(groups: Sequence["Documents"]) -> "Documents":
        """One or more groups with the same columns, end to end."""
        if len(groups) == 1:
            return groups[0]
        hashes = [each.hashes for each in groups if each.hashes is not None]
        return Documents(
            ids=np.concatenate([each.ids for each in groups]),
            **{name: np.concatenate([getattr(each, name) for each in groups]) for name in _PER_DOCUMENT},
            token_columns=join_columns([each.token_columns for each in groups]),
            document_columns=join_columns([each.document_columns for each in groups]),
            hashes=np.concatenate(hashes) if hashes else None,
        )


_PER_DOCUMENT = ("lengths", "prefix", "suffix", "inputs", "lines")


def hashes_of(contents: Iterable[bytes]) -> Array:
    """The XXH3-64 of each. Holdouts and splits depend on it, so it must never change."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64)


def join_columns(groups: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([each[name] for each in groups]) for name in groups[0]}
