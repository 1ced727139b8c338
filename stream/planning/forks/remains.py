"""`Remains`: which tokens each source gives after a fork, in each of its passes.

After a fork, a run gets the tokens that it has seen least before it gets any others. So the first pass
through a source has only the least seen tokens, a later one has those and the second least seen, and so on
until a pass has every token.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ....shards import Corpus, UsageError
from ....shards.arrays import Array, Ints, join_fields, owner_of, starts_of
from ....shards.lazy import Memo
from ...core.cutting import Cutting, Pieces, Segments
from ...core.kernels import kernel
from ...core.sources import Sources
from .seen import Runs, Seen, least_value, times_in_epoch, times_in_run, token_keys

#: A reader keeps the stretches of the shards that it has met, up to this many.
_STRETCHES_KEPT = 1 << 21


class Past(Protocol):
    """The part of `History` that is needed here. Importing that class would make a circle."""

    def seen(self, corpus: Corpus) -> Seen: ...

    def save(self) -> list[str]: ...


class Level(NamedTuple):
    """Consecutive passes through a source that give the same tokens.

    Suppose that a run has seen half of a source twice, and the other half never. The first level is then two
    passes through the unseen half. The second level begins at pass 2, has every token, and never ends.
    """

    first_pass: int
    #: The level takes the tokens whose value in `Seen` lies in this range. With None, it takes all.
    values: range | None
    #: For each shard of the source, how many tokens one pass takes from it.
    tokens: Ints
    #: In a mixture, how many whole passes through the source the run had made before the fork.
    earlier_passes: int = 0


def mixture_levels(histogram: Mapping[str, Array]) -> list[Level]:
    """The levels of a source in a mixture, from its `Seen.histogram`."""
    times, tokens = times_in_run(histogram["values"].astype(np.int64)), histogram["tokens"].astype(np.int64)
    levels = []
    for count in np.unique(times).tolist():
        values = None if count == times[-1] else range(least_value(count + 1))
        levels.append(Level(count - int(times[0]), values, tokens[times <= count].sum(axis=0), int(times[0])))
    return levels


def epoch_levels(histogram: Mapping[str, Array]) -> list[Level]:
    """The levels that complete an epoch of a corpus, from the least seen tokens to the most.

    Each becomes one stage. Together they have the tokens that this epoch has not delivered. If a mixture has
    already been through all of them in this epoch, they have the rest of its present pass.
    """
    values, tokens = histogram["values"].astype(np.int64), histogram["tokens"].astype(np.int64)
    times = times_in_epoch(values)
    wanted = np.flatnonzero((times == times.min()) & (times < max(times.max(), 1)))
    return [Level(0, range(values[i], values[i] + 1) if len(values) > 1 else None, tokens[i]) for i in wanted]


def left_in_pass(levels: Sequence[Level], size_of: Callable[[int], int], used: int) -> int:
    """The tokens left in the present pass after `used` tokens. `size_of(i)` is one pass of level i."""
    for number, (level, following) in enumerate(itertools.pairwise(levels)):
        size = size_of(number)
        if used < size * (following.first_pass - level.first_pass):
            return size - used % size
        used -= size * (following.first_pass - level.first_pass)
    # A source that the stage does not use may have lost all its documents to `overflow="drop"`.
    size = size_of(len(levels) - 1) or 1
    return size - used % size


class Remains:
    """Cuts documents into pieces that hold only the tokens which a level wants."""

    def __init__(self, sources: Sources, levels: Mapping[int, Sequence[Level]], past: Past) -> None:
        """`levels` has the levels of each source, by the source's number."""
        self._sources, self.levels, self.past = sources, levels, past
        self._kept: Memo[tuple[int, int], tuple[Ints, Ints]] = Memo(_STRETCHES_KEPT)

    def shard_tokens(self, level: int) -> Ints:
        """For the shards of all sources, the tokens that a level takes."""
        tokens = np.zeros_like(self._sources.shard_tokens)
        for source in self.levels:
            tokens[self._sources.shards_of(source)] = self._level(source, level).tokens
        return tokens

    def _level(self, source: int, level: int) -> Level:
        return self.levels[source][min(level, len(self.levels[source]) - 1)]

    def cut(self, segments: Segments, cutting: Cutting, level: int) -> Pieces:
        """Cut each stretch that a level takes as if it were a document, but with its true offsets."""
        owner, low, high = self.stretches(segments, level)
        if cutting.sides:
            return self._whole_records(segments, cutting, owner, high - low)
        *fields, shift = _as_documents(owner, low, high, segments[1:], cutting.wrap, cutting.context)
        stretches = Segments(np.diff(owner.searchsorted(starts_of(segments.counts))), *fields)
        pieces = self._sources.cut(stretches, cutting)
        stretch, extra = pieces.segment, pieces.extra
        if (cutting.wrap or cutting.context) and not cutting.truncate:
            is_first = pieces.start == stretches.prefix[stretch]
            extra = extra + (stretches.length - high + low)[stretch] * is_first
        start = pieces.start + shift[stretch]
        pieces = pieces._replace(segment=owner[stretch], start=start, extra=extra)
        return pieces._replace(low=low[stretch], high=high[stretch])

    def _whole_records(self, segments: Segments, cutting: Cutting, owner: Ints, sizes: Ints) -> Pieces:
        if (sizes < segments.length[owner]).any():
            raise UsageError(
                "The run has delivered parts of some records, and this objective takes only whole ones. Fork "
                "at the end of the epoch, or start a new stream."
            )
        pieces = self._sources.cut(
            segments.where(np.bincount(owner, minlength=len(segments.length))), cutting
        )
        segment = owner[pieces.segment]
        return pieces._replace(segment=segment, low=0 * segment, high=segments.length[segment])

    def stretches(self, segments: Segments, level: int) -> tuple[Ints, Ints, Ints]:
        """Find the stretches of tokens that a level takes from these segments.

        Returns three arrays, with an entry wherever a stretch overlaps a segment: the segment, and the
        offsets in its document at which the stretch begins and ends.
        """
        starts = self._sources.document_starts
        firsts = starts_of(segments.counts)[:-1][segments.counts > 0]
        shards = list(dict.fromkeys(owner_of(starts, segments.document[firsts]).tolist()))
        if not shards:
            return firsts, firsts, firsts
        taken = [self.taken(shard, level) for shard in shards]
        bounds = np.append(segments.document.searchsorted(starts[shards]), len(segments.document))
        keys = token_keys(segments.document - np.repeat(starts[shards], np.diff(bounds)))
        by_shard = bounds, starts_of([len(begins) for begins, _ in taken])
        return _meet((keys, *segments[1:4]), *by_shard, *join_fields(taken))

    def taken(self, shard: int, level: int) -> tuple[Ints, Ints]:
        """The keys at which the stretches that a level takes from a shard begin and end."""
        found = self._kept.get((shard, level))
        if found is None:
            source, shard_in_source = self._sources.locate(shard)
            values = self._level(source, level).values
            view = self._sources.corpora[source]
            runs = self.past.seen(view).runs_in(view, shard_in_source) if values else Runs.constant(0)
            values = values or range(1)
            found = runs.stretches((values.start <= runs.values) & (runs.values < values.stop))
            self._kept.put((shard, level), found, len(found[0]))
        return found


@kernel
def _meet(
    segments: tuple[Ints, ...], bounds: Ints, stretch_bounds: Ints, begins: Ints, ends: Ints
) -> tuple[Ints, Ints, Ints]:
    """`Remains.stretches`, in one walk. The bounds say which segments and stretches each shard has."""
    keys, offset, stop, length = segments
    owner, low, high = np.empty((3, len(keys) + len(begins)), np.int64)
    count = 0
    for shard in range(len(bounds) - 1):
        nearest, last = stretch_bounds[shard], stretch_bounds[shard + 1]
        for i in range(bounds[shard], bounds[shard + 1]):
            while nearest < last and ends[nearest] <= keys[i] + offset[i]:
                nearest += 1
            met = nearest
            while met < last and begins[met] < keys[i] + stop[i]:
                owner[count] = i
                low[count], high[count] = max(begins[met] - keys[i], 0), min(ends[met] - keys[i], length[i])
                count, met = count + 1, met + 1
    return owner[:count], low[:count], high[:count]


@kernel
def _as_documents(
    owner: Ints, low: Ints, high: Ints, segments: tuple[Ints, ...], wrap: bool, context: int
) -> Ints:
    """Describe each stretch as if it were a whole document, so that the usual code can cut it.

    Returns a row for each field of `Segments` after `counts`. A last row has the shift that turns an offset
    in such a document back into one in the real document.

    With `wrap`, a stretch gives only the body, and borrows its document's prefix and suffix. It also borrows
    up to `context` tokens of the body before it.
    """
    offset, stop, length, prefix, suffix, document = segments
    found = np.empty((7, len(owner)), np.int64)
    for i, segment in enumerate(owner):
        head, tail = prefix[segment] * wrap, suffix[segment] * wrap
        begin = min(max(low[i], head), length[segment] - tail)
        end = max(min(high[i], length[segment] - tail), begin)
        shift = max(begin - context - head, 0)
        size = end - shift + tail
        found[0, i] = 0 if offset[segment] <= low[i] else offset[segment] - shift
        found[1, i], found[2, i] = min(stop[segment] - shift, size), size
        found[3, i], found[4, i], found[5, i], found[6, i] = head, tail, document[segment], shift
    return found
