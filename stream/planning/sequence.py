"""The global sequence of batches, and one reader's way through it."""

from collections.abc import Generator, Mapping
from fractions import Fraction
from functools import partial
from typing import Any

import msgspec

from ...shards import Corpus, UsageError
from ...shards.arrays import owner_of, starts_of
from ...shards.manifest import digest
from ...shards.store import Location
from ..core.randomness import derive_key
from ..core.rows import Rows
from ..core.sources import Sources
from ..reading.buffer import Recipe
from ..reading.reader import read_stage
from .mix import Mix
from .mixture import MixtureBuffers, deal_sources, plan_stage
from .plan import PLAN_VERSION, CorpusBuffers
from .plan_cache import find_plan, save_plan
from .stage import Order, Stage
from .steps import Group, Steps, count_shares

Source = Location | Corpus | Mix | list[Any] | tuple[Any, ...]
#: A stage of a mixture: the share of each source that takes part, and the token budget.
Blend = tuple[dict[int, Fraction], int | None]


def open_sources(source: Source, storage_options: Mapping[str, Any] | None) -> tuple[Sources, list[Blend]]:
    """The corpora in order of first mention, and the stages if `source` is a mixture."""
    items = list(source) if isinstance(source, list | tuple) else [source]
    mixes = [item for item in items if isinstance(item, Mix)]
    if not items or 0 < len(mixes) < len(items):
        raise UsageError("A source is a corpus, a list of corpora, a Mix or a list of Mixes.")
    corpora: dict[str, Corpus] = {}

    def number_all(locations: Any) -> list[int]:
        numbers = []
        for location in locations:
            corpus = _open(location, storage_options)
            corpora.setdefault(corpus.url, corpus)
            number = list(corpora).index(corpus.url)
            if number in numbers:
                raise UsageError(f"{corpus.url} is named twice. Name it once, in a Mix if it should repeat.")
            numbers.append(number)
        return numbers

    blends: list[Blend] = []
    for mix in mixes:
        shares = sorted(zip(number_all(mix.weights), mix._shares(), strict=True))
        blends.append(({number: share for number, share in shares if share}, mix.tokens))
    if not mixes:
        number_all(items)
    return Sources(list(corpora.values())), blends


def _open(location: Any, storage_options: Mapping[str, Any] | None) -> Corpus:
    if isinstance(location, Corpus):
        return location
    if not isinstance(location, str) and not hasattr(location, "__fspath__"):
        advice = (
            "Wrap weights in Mix(...)." if isinstance(location, Mapping) else "Run `build` on the text first."
        )
        raise UsageError(f"A corpus is a path, a URL or a Corpus, not a {type(location).__name__}. {advice}")
    return Corpus(location, storage_options=storage_options)


def _key(*facts: Any) -> str:
    return digest(msgspec.json.encode(facts))


class GlobalSequence:
    """Every batch of every epoch, by position. `seed` is None where nothing is shuffled."""

    def __init__(
        self, recipe: Recipe, blends: list[Blend], seed: int | None, lanes: int | None, drop_last: bool
    ) -> None:
        self.recipe, self.blends, self.drop_last, self.mixed = recipe, blends, drop_last, bool(blends)
        sources, layout, cutting = recipe.sources, recipe.layout, recipe.cutting
        self._store = store = sources.readers[0].store
        prints = [corpus.fingerprint for corpus in sources.corpora]
        key = _key(PLAN_VERSION, layout.describe(), cutting, str(seed))
        self.stages: list[Stage] = []
        if blends:
            deal = deal_sources(sources, seed)
            for number, (shares, tokens) in enumerate(blends):
                # Each key covers the stages before, and nothing of those after.
                key = _key(
                    key, [[source, prints[source], str(share)] for source, share in shares.items()], tokens
                )
                before = [stage.plan for stage in self.stages]
                plan = find_plan(
                    key, store, partial(plan_stage, sources, deal, layout, cutting, shares, tokens, before)
                )
                if not plan.counts.any():
                    raise UsageError(
                        f"Stage {number + 1} of the mixture is too small for one piece. Raise its tokens."
                    )
                own_seed = None if seed is None else derive_key(seed, number)
                self.stages.append(
                    Stage(recipe, MixtureBuffers(sources, deal, plan), plan, key, own_seed, lanes)
                )
        else:
            buffers, key = CorpusBuffers(sources, layout, seed), _key(key, prints)
            plan = find_plan(key, store, partial(buffers.plan, cutting))
            self.stages.append(Stage(recipe, buffers, plan, key, seed, lanes))
        #: The first position of each stage, and then the number of positions.
        self.starts: list[int] = starts_of(
            [stage.lanes.full if drop_last else stage.batches for stage in self.stages]
        ).tolist()

    def __len__(self) -> int:
        return self.starts[-1]

    def total(self, column: int) -> int:
        """One column of `Plan.totals`, over all sources and stages."""
        return sum(int(stage.plan.totals[:, column].sum()) for stage in self.stages)

    def save_plans(self) -> list[str]:
        """Store each stage's plan with the first corpus, and return the files' names."""
        return [save_plan(self._store, stage.key, stage.plan) for stage in self.stages]

    def steps(self, start: int, ranks: int) -> Steps:
        return Steps(start, len(self), ranks, self.drop_last)

    def read(self, epoch: int, positions: range) -> Generator[Rows, None, None]:
        """The whole batches at these positions."""
        for stage, first, stop in zip(self.stages, self.starts, self.starts[1:], strict=False):
            skipped = len(range(positions.start, first, positions.step))
            own = range(
                positions.start + skipped * positions.step - first,
                min(positions.stop, stop) - first,
                positions.step,
            )
            if own:
                yield from read_stage(Order(stage, epoch), own, first)

    def read_short_batches(self, epoch: int) -> Generator[Rows, None, None]:
        """The short batch of each stage that has one, even where `drop_last` gives it no position."""
        for stage, first in zip(self.stages, self.starts, strict=False):
            yield from read_stage(Order(stage, epoch), range(stage.lanes.full, stage.batches), first)

    def read_steps(self, epoch: int, steps: Steps, rank: int, wanted: range) -> Generator[Rows, None, None]:
        """A rank's batches at the `wanted` steps, all below `steps.count`."""
        first, stride = steps.start + rank, steps.ranks
        even = range(wanted.start, min(wanted.stop, steps.even), wanted.step)
        yield from self.read(
            epoch, range(first + even.start * stride, first + even.stop * stride, even.step * stride)
        )
        for step in wanted[len(even) :]:
            yield self._read_share(epoch, steps, rank, step)

    def _read_share(self, epoch: int, steps: Steps, rank: int, step: int) -> Rows:
        group = steps.group(step, rank)
        turn = group.ranks.index(rank)
        shares = self.planned_shares(group)
        if shares is None:
            return self.read_group(epoch, group)[turn]
        starts = starts_of(shares)
        own = int(owner_of(starts, turn))
        batch = next(self.read(epoch, group.positions[own : own + 1]))
        return batch.share(turn - int(starts[own]), shares[own])

    def planned_shares(self, group: Group) -> list[int] | None:
        """Into how many shares each batch of a group is split, or None if only reading them all can tell."""
        batches, ranks = len(group.positions), len(group.ranks)
        has_short = any(
            stage.batches > stage.lanes.full and first + stage.lanes.full in group.positions
            for stage, first in zip(self.stages, self.starts, strict=False)
        )
        rows = [getattr(self.recipe.layout, "batch_size", None) or 0] * batches
        if batches == ranks or (sum(rows) >= ranks and not has_short):
            return count_shares(rows, rows, ranks)
        return None

    def read_group(self, epoch: int, group: Group) -> list[Rows]:
        """What each rank of a group gets in an uneven step."""
        batches = list(self.read(epoch, group.positions))
        rows, pieces = [each.row_count for each in batches], [len(each.pieces) for each in batches]
        counts = zip(batches, count_shares(rows, pieces, len(group.ranks)), strict=True)
        shares = [batch.share(turn, count) for batch, count in counts for turn in range(count)]
        return shares + [batches[-1].filler()] * (len(group.ranks) - len(shares))
