"""Finding each document's row among the values, by the columns of a key."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...shards import Corpus, DataError, UsageError
from ...shards.advice import option
from ...shards.arrays import Ints
from ...shards.views.extras import arrow
from ..inputs import NamedPath
from .values import Given

_SHOWN = 3


class Matches(NamedTuple):
    """Counts of the keys and documents that did not match one to one."""

    #: Documents that got no row.
    documents_without: int = 0
    #: Rows whose key no document has, and rows whose key several have.
    keys_unmatched: int = 0
    keys_shared: int = 0


def match(
    corpus: Corpus, given: Given, key: Sequence[NamedPath], allow_unmatched: bool
) -> tuple[Ints, Matches]:
    """Each document's row, or -1. It warns of every key that does not match exactly one document."""
    pa, names = arrow(), ", ".join(each.name for each in key)
    ours = _as_text(corpus.table([each.name for each in key]).columns)
    theirs = _as_text([given.column(each).array for each in key])
    firsts = pa.compute.index_in(theirs, theirs, skip_nulls=True).fill_null(-1).to_numpy()
    if len(again := np.flatnonzero((firsts != np.arange(len(theirs))) & (firsts >= 0))):
        raise DataError(
            f"The values have the same {names} twice, in rows {firsts[again[0]] + 1:,} and {again[0] + 1:,} "
            f"(repeated: {_some(theirs, np.unique(firsts[again]))}). Give each key one row."
        )
    rows = pa.compute.index_in(ours, theirs, skip_nulls=True).fill_null(-1).to_numpy().astype(np.int64)
    uses = np.bincount(rows[rows >= 0], minlength=len(theirs))
    if not uses.any():
        raise DataError(
            f"No {names} of the values is in {corpus.url}. The values have {_some(theirs)}, and the corpus "
            f"has {_some(ours)}. Check {option('on')}."
        )
    without, unmatched, shared = np.flatnonzero(rows < 0), np.flatnonzero(uses == 0), np.flatnonzero(uses > 1)
    # Values for a few documents are fine, and so are those of a larger corpus. Both at once suggest that the
    # two sides spell the key differently, and that the matches are by chance.
    if 2 * len(unmatched) > len(theirs) and 2 * len(without) > len(ours) and not allow_unmatched:
        raise DataError(
            f"{len(unmatched):,} of the values' {len(theirs):,} keys match no document ({names} "
            f"{_some(theirs, unmatched)}), and {len(without):,} of the {len(ours):,} documents would get no "
            f"value ({names} {_some(ours, without)}). Check {option('on')} and how each side "
            f"spells the key, or pass {option('allow_unmatched', True)} if so few are meant to match."
        )
    for keys, found, finding in [
        (theirs, unmatched, "Keys that match no document"),
        (theirs, shared, "Keys that match several documents, which all get the values"),
        (ours, without, "Documents that no key matches, whose new columns are null"),
    ]:
        if len(found):
            warnings.warn(f"{finding}: {len(found):,} ({names} {_some(keys, found)}).", stacklevel=4)
    return rows, Matches(len(without), len(unmatched), len(shared))


def _as_text(columns: Sequence[Any]) -> Any:
    """A key as one array. Keys are compared as text, so 7 from JSON matches "7" from CSV."""
    pa, texts = arrow(), []
    try:
        for column in columns:
            is_bytes = "binary" in str(column.type)
            texts.append((column if is_bytes else column.cast(pa.large_string())).cast(pa.large_binary()))
    except pa.ArrowException:
        raise UsageError(f"{option('on')} names a column of lists. Name one of single values.") from None
    joined = pa.compute.binary_join_element_wise(*texts, pa.scalar(b"\0", pa.large_binary()))
    return joined.combine_chunks() if isinstance(joined, pa.ChunkedArray) else joined


def _some(keys: Any, indexes: Ints | None = None) -> str:
    indexes = np.arange(len(keys)) if indexes is None else indexes
    shown = [
        "null" if key is None else repr(key.replace(b"\0", b", ").decode(errors="replace")[:80])
        for key in keys.take(indexes[:_SHOWN]).to_pylist()
    ]
    return ", ".join(shown) + ", ..." * (len(indexes) > _SHOWN) or "none"
