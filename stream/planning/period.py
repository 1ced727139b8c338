"""`Period`: the settings of a run from its start or from one fork, and all that follows from them alone."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.format.records import holds_prompts
from ...shards.lazy import cached_property
from ..core.cutting import Cutting
from ..core.sources import Sources
from ..layouts import Layout
from ..layouts.base import PaddedLayout
from ..objectives import Objective, default_objective
from ..objectives.base import Collate, Context
from ..objectives.unlabelled import InputsOf, Unlabelled
from .dropping import Dropping, fitting
from .forks.overlaps import Overlaps
from .mixtures.mix import Blend
from .recipe import Recipe
from .sequence import GlobalSequence
from .staging import StagePlanner


class Point(NamedTuple):
    """A place in a run. Points compare in the order in which the run meets them."""

    epoch: int = 0
    position: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Period:
    """The checked arguments of `TokenStream` or of a fork. It knows nothing of the periods around it."""

    start: Point = Point()  # noqa: RUF009
    #: Every corpus and view that the run has named so far. A source is known by its index in this tuple.
    corpora: tuple[Corpus, ...]
    #: Exactly one of these two is empty. Without a mixture, `members` has the sources that an epoch goes
    #: through once each. With one, `blends` has the shares and the budget of each of its stages.
    members: tuple[int, ...]
    blends: tuple[Blend, ...]
    #: True for a fork that was given no source. A mixture then goes on with the rest of its stages.
    keeps_source: bool = False
    #: True for a fork that `on_change="fork"` has made. A mixture's budget then counts from the run's start,
    #: and so many of its tokens are `spent` already.
    is_edit: bool = False
    spent: int = 0
    #: True once the run is known to have had this period, because a state says so.
    is_settled: bool = False
    layout: Layout
    objective: Objective | None
    seed: int
    #: False while nobody has given a seed, so that a trainer's or a loaded state's can take its place.
    has_own_seed: bool
    shuffle: bool
    drop_last: bool
    lanes: int | None
    #: False while nobody has given `lanes`. They are then None, or those of a large cluster.
    has_own_lanes: bool
    #: The plan version.
    version: int
    #: Whether the run's keys include an `overflow` that `keyed_layout` would otherwise leave out. That is so
    #: for a run of tokenfeed 0.2 that named its default, and only loading its state can reveal it.
    keys_spell_overflow: bool = False

    @cached_property
    def used(self) -> tuple[int, ...]:
        """The sources that give batches in this period."""
        return tuple(sorted({*self.members, *(source for shares, *_ in self.blends for source in shares)}))

    @cached_property
    def effective_objective(self) -> Objective:
        """The objective, or for `objective=None` one that gives the same inputs and no labels."""
        if self.objective:
            return self.objective
        default = default_objective([self.corpora[source] for source in self.used])
        return InputsOf(objective=default) if default else Unlabelled()

    @cached_property
    def cutting(self) -> Cutting:
        return self.effective_objective.cutting(self.layout)

    @cached_property
    def overlaps(self) -> Overlaps:
        return Overlaps(self.corpora)

    @cached_property
    def _distinct(self) -> Sequence[Corpus]:
        """The corpora, narrowed so that a document which several of the `members` have comes only once."""
        return self.overlaps.each_once(self.members) if self.version >= 3 else self.corpora

    @cached_property
    def sources(self) -> Sources:
        """The corpora, without any documents that are dropped for their length."""
        return Sources([fitting(corpus, self.cutting) for corpus in self._distinct])

    @cached_property
    def context(self) -> Context:
        given = self.effective_objective.first_position
        first_position = self.sources.tokenizer.first_position if given is None else given
        layout = self.layout
        prompts = any(holds_prompts(self.sources.readers[source].manifest) for source in self.used)
        if prompts and isinstance(layout, PaddedLayout) and not layout.padding_side:
            # A model generates after a row's last cell, so no padding may lie there.
            layout = dataclasses.replace(layout, padding_side="left")
        return Context(
            self.sources, layout, self.seed, first_position, self.used, self.effective_objective.causal
        )

    @cached_property
    def collate(self) -> Collate:
        """The function from compact `Rows` to a `Batch`. Raises if the objective does not suit the data."""
        collate = self.effective_objective.bind(self.context)
        if self.shuffle and (lack := self.effective_objective.lacks_labels(self.context)):
            raise UsageError(
                f"{lack} For inference, pass {option('objective', None)} or {option('shuffle', False)}."
            )
        return collate

    @cached_property
    def spells_old_default(self) -> bool:
        """Whether `overflow` names what tokenfeed 0.2 did by default with a long labelled record."""
        old_default = "drop" if self.cutting.sides == "rows" else "truncate"
        return bool(self.cutting.sides) and getattr(self.layout, "overflow", None) == old_default

    @cached_property
    def keyed_layout(self) -> Layout:
        """The layout as keys and states describe it.

        To resume a run of tokenfeed 0.2, a user has to name the `overflow` that used to be the default. It is
        left out here, so that naming it changes neither the run's keys nor its order.
        """
        if self.spells_old_default and not self.keys_spell_overflow:
            assert isinstance(self.layout, PaddedLayout)
            return dataclasses.replace(self.layout, overflow=None)
        return self.layout

    @cached_property
    def planner(self) -> StagePlanner:
        """The planner of this period's stages. It knows nothing yet of what the run has seen before."""
        objective, cutting = self.effective_objective, self.cutting
        columns = objective.columns(self.context)
        recipe = Recipe(self.sources, self.keyed_layout, cutting, columns, objective.lookahead)
        if cutting.drop:
            used = [source for source in self.used if len(self._distinct[source])]
            dropping = Dropping({self._distinct[source]: self.sources.corpora[source] for source in used})
            dropping.require_documents(cutting, of_each=bool(self.blends))
            recipe = recipe._replace(dropping=dropping)
        seed = self.seed if self.shuffle else None
        return StagePlanner(recipe, seed, self.lanes, self.version, self.overlaps, self.start.epoch)

    @cached_property
    def whole_epoch(self) -> GlobalSequence:
        """The sequence of an epoch that has these settings from its first position on."""
        planner = self.planner
        stages = planner.of_mixture(self.blends) if self.blends else planner.of_corpora(self.members)
        return GlobalSequence.of(stages, self.blends, self.drop_last)

    def into_run(self, epoch: int, position: int) -> int:
        """With `balance=N`, how far a position lies into its run of N batches. A fork begins a new run."""
        first = self.start.position if epoch == self.start.epoch else 0
        return (position - first) % (self.layout.run or 1)
