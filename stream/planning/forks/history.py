"""`History`, which is what a run has delivered before a position, and the `PeriodPlan` that leads to one."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from ....shards import Corpus
from ....shards.arrays import Array, Ints
from ....shards.corpus import reader_of
from ....shards.lazy import cached_property
from ....shards.storage.cache import StoredArrays
from ..keys import hash_of, kinship_key, past_key
from ..mixtures.mix import Blend
from ..plan import CUT, consumed_tokens, source_tokens
from ..plan_cache import CachedArrays
from ..recipe import Recipe
from ..sequence import GlobalSequence
from ..stage import Order, Stage
from .kinship import WITHOUT_APPENDS, Kinship
from .pool import KinCounts
from .progress import Progress
from .seen import ONCE, Runs, Seen

#: For a run on fewer blocks than this, working a history out is about as quick as loading it.
_WORTH_CACHING = 2048


class History:
    """What a run has delivered, as a chain with a link for each fork or epoch.

    A link stands for all that the link `before` it does, and then for an epoch's `sequence` up to `position`.
    With `times` above 1, it stands for so many whole epochs.
    """

    def __init__(
        self,
        before: "History | None",
        sequence: GlobalSequence,
        epoch: int,
        position: int,
        times: int = 1,
        lasting: bool = True,
    ) -> None:
        """What is worked out for a `lasting` link, such as a fork's, goes into the cache folder."""
        self.before, self.epoch, self._times, self._lasting = before, epoch, times, lasting
        self._recipe = sequence.recipe
        #: Each stage that was entered, and its positions that were delivered.
        self._entered = [
            (stage, len(positions)) for stage, _, positions in sequence.by_stage(range(position))
        ]
        entered = [(stage.order_key, delivered) for stage, delivered in self._entered]
        self.key: str = past_key(before.key if before else None, epoch, times, entered)
        self.kinship: Kinship = before.kinship if before else WITHOUT_APPENDS
        self._kept: dict[str, CachedArrays] = {}
        self._seen: dict[str, Seen] = {}

    def __getstate__(self) -> dict[str, object]:
        # A worker loads what it needs again from the cache, unless it is too small to be there.
        unsent = ("_progress", "_pool", "_sources_of", "_corpora_of")
        return {name: value for name, value in vars(self).items() if name not in unsent} | {"_seen": {}}

    def related_by(self, kinship: Kinship) -> "History":
        """The same deliveries, counted for all corpora that have the documents by this kinship."""
        if kinship == self.kinship:
            return self
        link = copy.copy(self)
        link.before = self.before and self.before.related_by(kinship)
        vars(link).update(key=kinship_key(self.key, kinship.earlier), kinship=kinship, _kept={})
        return link

    def consumed(self, sources: int) -> Ints:
        """For each source, over the whole chain: its tokens in batches, and its stored tokens used up."""
        consumed = self.before.consumed(sources) if self.before else np.zeros((sources, 2), np.int64)
        consumed[: len(self.consumed_here)] += self.consumed_here
        return consumed

    @cached_property
    def consumed_here(self) -> Ints:
        """`consumed`, for this link alone."""
        return self._keep("consumed", self._count).arrays()["tokens"].astype(np.int64)

    def _count(self) -> dict[str, Array]:
        consumed = np.zeros((len(self._recipe.sources.corpora), 2), np.int64)
        for stage, progress in self._progress:
            totals = progress.totals() * self._times
            consumed[: len(totals)] += consumed_tokens(totals, stage.recipe.cutting)
        return {"tokens": consumed}

    def seen(self, corpus: Corpus) -> Seen:
        """How often each token of the stored corpus behind `corpus` has come, through any view of it."""
        name = reader_of(corpus).manifest.fingerprint
        if name not in self._seen:
            self._seen[name] = Seen(corpus, self._keep_seen(corpus).arrays())
        return self._seen[name]

    def histogram(self, view: Corpus) -> dict[str, Array]:
        """For a corpus or view, how many tokens of each shard have come never, once, twice and so on."""
        self._keep_seen(view)
        return self._keep(f"histogram {view.fingerprint}", partial(self._make_histogram, view), view).arrays()

    def _make_histogram(self, view: Corpus) -> dict[str, Array]:
        return self.seen(view).histogram(view)

    def _keep_seen(self, corpus: Corpus) -> CachedArrays:
        name = f"seen {reader_of(corpus).manifest.fingerprint}"
        return self._keep(name, partial(self._make_seen, corpus), corpus)

    def _make_seen(self, corpus: Corpus) -> dict[str, Array]:
        seen = self.before.seen(corpus).copy() if self.before else Seen(corpus)
        if self.before and self.before.epoch != self.epoch:
            seen.begin_epoch()
        name = reader_of(corpus).manifest.fingerprint
        own = self.delivered(corpus, self._sources_of.get(name, ()))
        for shard in own.touched_shards():
            seen.add(shard, own.runs(shard))
        if any(self._corpora_of.get(root, set()) - {name} for root in self.kinship.roots_of(corpus)):
            # The pool has this corpus's own deliveries too, which must not count twice.
            own_pool = KinCounts(self.kinship).add(corpus, own)
            for shard in range(len(reader_of(corpus).manifest.shards)):
                twice = (Runs(keys, -values) for keys, values in own_pool.counts(corpus, shard))
                if parts := [*self._pool.counts(corpus, shard), *twice]:
                    seen.add(shard, Runs.total(parts))
        return seen.arrays()

    def delivered(self, corpus: Corpus, sources: Iterable[int]) -> Seen:
        """What this link alone delivered through some sources, which are views of one stored corpus."""
        seen, shards = Seen(corpus), len(reader_of(corpus).manifest.shards)
        for source in sources:
            for _, progress in self._progress:
                for shard, (keys, times) in progress.times(source):
                    seen.add(shard % shards, Runs(keys, times * (ONCE * self._times)))
        return seen

    @cached_property
    def _sources_of(self) -> dict[str, list[int]]:
        """The sources that gave batches, by the fingerprint of their stored corpus."""
        found, readers = defaultdict(list), self._recipe.sources.readers
        used = {at for stage, _ in self._entered for at in np.flatnonzero(stage.plan.totals[:, 0]).tolist()}
        for source in sorted(used):
            found[readers[source].manifest.fingerprint].append(source)
        return found

    @cached_property
    def _corpora_of(self) -> dict[str, set[str]]:
        """For each root, the fingerprints of the corpora that gave batches and may have its documents."""
        found = defaultdict(set)
        for name, sources in self._sources_of.items():
            for root in self.kinship.roots_of(self._recipe.sources.corpora[sources[0]]):
                found[root].add(name)
        return found

    @cached_property
    def _pool(self) -> KinCounts:
        pool = KinCounts(self.kinship)
        for sources in self._sources_of.values():
            corpus = self._recipe.sources.corpora[sources[0]]
            pool.add(corpus, self.delivered(corpus, sources))
        return pool

    @cached_property
    def _progress(self) -> list[tuple[Stage, Progress]]:
        return [(stage, Progress(Order(stage, self.epoch), delivered)) for stage, delivered in self._entered]

    def _keep(
        self, name: str, make: Callable[[], dict[str, Array]], corpus: Corpus | None = None
    ) -> CachedArrays:
        """The link's result of this name, which `make` works out only if it is not stored."""
        if name not in self._kept:
            blocks = self._recipe.sources.block_starts[-1]
            blocks += reader_of(corpus).block_starts[-1] if corpus else 0
            cached = self._lasting and blocks >= _WORTH_CACHING
            stored = StoredArrays(self._recipe.store, hash_of(self.key, name))
            self._kept[name] = CachedArrays(stored, make, cached)
        return self._kept[name]

    def save(self) -> list[str]:
        """Store with the first corpus all that forks have asked of the chain. Returns the files' names."""
        names = [kept.save() for kept in list(self._kept.values())]
        return names + (self.before.save() if self.before else [])


class PeriodPlan(NamedTuple):
    """The stages that one period gives an epoch, from the epoch's start or from the period's fork."""

    #: The stages. Their position 0 is position `origin` of the epoch.
    sequence: GlobalSequence
    epoch: int
    origin: int = 0
    #: What the run delivered before `origin`.
    past: History | None = None

    def history(self, position: int, lasting: bool = True) -> History:
        """What the run has delivered before a position of the epoch. If `lasting`, the result is cached."""
        return History(self.past, self.sequence, self.epoch, position - self.origin, lasting=lasting)

    def rest_of_mixture(self, position: int, history: History) -> list[Blend]:
        """The shares and budgets of the stages that are not over at a position.

        A stage that has begun gets new shares, from the tokens that each of its sources has yet to give.
        """
        sequence, position = self.sequence, position - self.origin
        over = sum(stop <= position for stop in sequence.starts[1:])
        blends = list(sequence.blends[over:])
        if blends and sequence.starts[over] < position:
            plans = [stage.plan for stage in sequence.stages[: over + 1]]
            given = history.consumed_here[:, 0].tolist()
            left = {source: source_tokens(plans, source) - given[source] for source in blends[0][0]}
            tokens = sum(left.values())
            shares = {source: Fraction(count, tokens) for source, count in left.items() if count}
            # What is left of a ramp rises by less, and must not take a share below zero at either end.
            part = Fraction(tokens, int(plans[-1].totals[:, 0].sum()))
            slopes = {at: slope * part for at, slope in blends[0].slopes.items() if at in shares}
            slopes = {at: max(-shares[at], min(slope, shares[at])) for at, slope in slopes.items()}
            blends[0] = Blend(shares, tokens, slopes)
        return blends

    def differs_by_version(self) -> bool:
        """Whether plan versions 1 and 2 may order these stages differently."""
        return self.sequence.recipe.fuses or any(stage.repeats for stage in self.sequence.stages)

    def for_objective(self, recipe: Recipe) -> "PeriodPlan | None":
        """The same order under the recipe of another objective, or None if that one cuts other pieces."""
        stages = []
        for stage in self.sequence.stages:
            old = stage.recipe
            if old.cutting._replace(wrap=recipe.cutting.wrap, span=0, context=0) != recipe.cutting:
                return None
            # Objectives differ in whether each piece repeats its document's special tokens. That matters only
            # if a document is cut, or a fork has left a part of one.
            if old.cutting.wrap != recipe.cutting.wrap and (old.remains or stage.plan.totals[:, CUT].any()):
                return None
            cutting = old.cutting._replace(wrap=recipe.cutting.wrap)
            changed = old._replace(cutting=cutting, columns=recipe.columns, lookahead=recipe.lookahead)
            stages.append(stage.under(changed))
        sequence = GlobalSequence.of(stages, self.sequence.blends, self.sequence.drop_last)
        return self._replace(sequence=sequence)
