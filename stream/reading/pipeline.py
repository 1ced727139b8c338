"""`Pipeline`: the function from an epoch and a position to a batch."""

import contextlib
import dataclasses
import itertools
import multiprocessing.context
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.block_cache import CacheDir
from ...shards.corpus import save_view
from ...shards.lazy import cached_property
from ...shards.records import holds_prompts
from ..core.batch import Batch
from ..core.cutting import Cutting
from ..core.rows import Rows
from ..core.settings import whole_number
from ..core.sources import Sources
from ..layouts import Layout
from ..layouts.base import PaddedLayout
from ..objectives import Objective
from ..objectives.base import Context, Widen
from ..objectives.defaults import default_objective
from ..objectives.unlabelled import InputsOf, Unlabelled
from ..planning.course import Course
from ..planning.dropping import Dropping, fitting
from ..planning.history import History
from ..planning.mix import Blend
from ..planning.overlaps import Overlaps
from ..planning.recipe import Recipe
from ..planning.sequence import GlobalSequence
from ..planning.skips import Skips
from ..planning.staging import Staging
from ..planning.state import Forked, States, StateSettings, point_of, versions_of
from ..planning.steps import Steps
from .batches import read_positions, read_steps


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Pipeline:
    """All that decides a stream's batches. It never changes, and knows nothing of ranks or of loops.

    The fields are `TokenStream`'s arguments, checked. The rest is worked out from them on first use.
    """

    #: Every corpus and view that the run has named, before any forks too.
    corpora: tuple[Corpus, ...]
    #: The numbers of those that an epoch has once each, or else the stages of a mixture.
    members: tuple[int, ...]
    blends: tuple[Blend, ...]
    layout: Layout
    objective: Objective | None
    seed: int
    shuffle: bool
    drop_last: bool
    lanes: int | None
    #: The version that was asked for, and the one that a loaded state has set in its place for these fields.
    plan_version: int
    loaded_version: int | None = None
    #: Whether a loaded state has shown that the run's keys spell out an `overflow` that others leave out.
    keys_spell_overflow: bool = False
    storage_options: Mapping[str, Any] | None = None
    cache: CacheDir | None = None
    #: Where the other fields take over from another pipeline.
    fork: "Fork | None" = None

    def __getstate__(self) -> dict[str, Any]:
        # A worker gets the finished plan. A stored pickle has only the fields, which later releases read.
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        # With the earliest pipeline first, pickle does not recurse once for each fork.
        for_worker = multiprocessing.context.get_spawning_popen()
        return {"_earlier": self.earlier} | (vars(self) if for_worker else state)

    @property
    def earlier(self) -> list["Pipeline"]:
        """The pipelines before this one's fork, from the start of the run."""
        return [*self.fork.parent.earlier, self.fork.parent] if self.fork else []

    @cached_property
    def version(self) -> int:
        """The plan version of this pipeline's own batches. A fork's is never older than its parent's."""
        if self.loaded_version:
            return self.loaded_version
        return max(self.plan_version, self.fork.parent.version, 2) if self.fork else self.plan_version

    @cached_property
    def overlaps(self) -> Overlaps:
        return Overlaps(self.corpora)

    @cached_property
    def _distinct(self) -> Sequence[Corpus]:
        """The corpora, where a document that several members of a list have is left to the first of them."""
        return self.overlaps.each_once(self.members) if self.version >= 3 else self.corpora

    @cached_property
    def sources(self) -> Sources:
        """The corpora, without any documents that are dropped for their length."""
        return Sources([fitting(corpus, self.cutting) for corpus in self._distinct])

    @cached_property
    def cutting(self) -> Cutting:
        return self._objective.cutting(self.layout)

    @cached_property
    def spells_old_default(self) -> bool:
        """Whether `overflow` names what tokenfeed 0.2 did with a long labelled record when it had none."""
        old_default = "drop" if self.cutting.sides == "rows" else "truncate"
        return bool(self.cutting.sides) and getattr(self.layout, "overflow", None) == old_default

    @cached_property
    def keyed_layout(self) -> Layout:
        """The layout as keys and states describe it. Spelling an old default changes neither."""
        if self.spells_old_default and not self.keys_spell_overflow:
            assert isinstance(self.layout, PaddedLayout)
            return dataclasses.replace(self.layout, overflow=None)
        return self.layout

    @cached_property
    def _objective(self) -> Objective:
        if self.objective:
            return self.objective
        own = default_objective([self.corpora[source] for source in self._used])
        return InputsOf(objective=own) if own else Unlabelled()

    @cached_property
    def _used(self) -> tuple[int, ...]:
        return tuple(sorted({*self.members, *(source for shares, _ in self.blends for source in shares)}))

    @cached_property
    def context(self) -> Context:
        given = self._objective.first_position
        first_position = self.sources.tokenizer.first_position if given is None else given
        layout, manifests = self.layout, (self.sources.readers[source].manifest for source in self._used)
        if (
            isinstance(layout, PaddedLayout)
            and not layout.padding_side
            and any(map(holds_prompts, manifests))
        ):
            # A model generates after a row's last cell, so no padding may lie there.
            layout = dataclasses.replace(layout, padding_side="left")
        return Context(self.sources, layout, self.seed, first_position, self._used)

    @cached_property
    def widen(self) -> Widen:
        """Turns the compact `Rows` that the read methods give into a `Batch` of tensors."""
        own = self._objective.bind(self.context)
        if self.shuffle and (lack := self._objective.lacks_labels(self.context)):
            raise UsageError(
                f"{lack} For inference, pass {option('objective', None)} or {option('shuffle', False)}."
            )
        return partial(_widen_forked, self.fork.parent, self.start, own) if self.fork else own

    @cached_property
    def _staging(self) -> Staging:
        objective, seed = self._objective, self.seed if self.shuffle else None
        cutting, columns = self.cutting, objective.columns(self.context)
        recipe = Recipe(self.sources, self.keyed_layout, cutting, columns, objective.lookahead)
        if cutting.drop:
            used = [source for source in self._used if len(self._distinct[source])]
            dropping = Dropping({self._distinct[source]: self.sources.corpora[source] for source in used})
            dropping.require_documents(cutting, of_each=bool(self.blends))
            recipe = recipe._replace(dropping=dropping)
        return Staging(recipe, seed, self.lanes, self.version, self.overlaps, self.start[0])

    @cached_property
    def _whole(self) -> GlobalSequence:
        """An epoch that has these settings from its start."""
        staging = self._staging
        stages = staging.of_mixture(self.blends) if self.blends else staging.of_corpora(self.members)
        return GlobalSequence.of(stages, self.blends, self.drop_last)

    @cached_property
    def _forked(self) -> "_ForkedEpoch":
        assert self.fork
        parent, epoch, position, keeps_source = self.fork
        earlier = parent.course(epoch)
        past, course = earlier.history(position), None
        same_layout = self.keyed_layout.describe() == parent.keyed_layout.describe()
        same_order = same_layout and (self.seed, self.lanes) == (parent.seed, parent.lanes)
        # Balanced runs count from the fork, so the order stays only if one of them begins there.
        if keeps_source and same_order and not parent.into_run(epoch, position):
            corrected = parent.version == 1 and earlier.differs_by_version()
            course = None if corrected else earlier.for_objective(self._staging.recipe)
        if course is None:
            blends = earlier.rest_of_mixture(position, past) if keeps_source else self.blends
            course = self._rest(Course(earlier.sequence, epoch, position, past), blends)
        if course is None or course.origin + len(course.sequence) <= position:
            raise UsageError(
                f"A fork at position {position:,} of epoch {epoch} leaves nothing to deliver: the run has "
                "had all that this source gives. Give another source, a Mix with more tokens, or fork in "
                "the next epoch."
            )
        sequence = parent.sequence(epoch).then(position, course.sequence, course.origin)
        return _ForkedEpoch(course, sequence, past)

    def _rest(self, start: Course, blends: Sequence[Blend]) -> Course | None:
        """`start` with the stages that follow its past, or None if there are none."""
        assert self.fork
        staging = self._staging._replace(past=start.past)
        if self.blends:
            stages = staging.of_mixture(blends, first_may_vanish=self.fork.keeps_source)
        else:
            if (dropping := staging.recipe.dropping) and start.past:
                recipe = staging.recipe._replace(dropping=dropping._replace(seen=start.past.seen))
                staging = staging._replace(recipe=recipe)
            stages = staging.of_corpora(self.members)
        blends = blends[len(blends) - len(stages) :]
        return start._replace(sequence=GlobalSequence.of(stages, blends, self.drop_last)) if stages else None

    def prepare(self) -> None:
        """Make the plan now, and raise if the settings cannot work together."""
        _ = self.widen, self._forked if self.fork else self._whole

    @property
    def start(self) -> tuple[int, int]:
        """The epoch and position from which this pipeline's own fields make the batches."""
        return (self.fork.epoch, self.fork.position) if self.fork else (0, 0)

    def into_run(self, epoch: int, position: int) -> int:
        """How many positions of its balanced run lie before a position. It is 0 without `balance`."""
        own = self.in_force(epoch, position)
        return (position - (own.start[1] if own.start[0] == epoch else 0)) % (own.layout.run or 1)

    def run_boundary(self, epoch: int, position: int) -> int:
        """The first position from this one on at which a balanced run would begin."""
        return position + -self.into_run(epoch, position) % (self.in_force(epoch, position).layout.run or 1)

    def chain(self) -> list["Pipeline"]:
        """The pipelines that are in force in turn. One that a fork replaces at its start is left out."""
        pairs = itertools.pairwise([*self.earlier, self])
        return [*(each for each, following in pairs if each.start < following.start), self]

    def in_force(self, epoch: int, position: int) -> "Pipeline":
        """The pipeline whose own fields make the batch at a position: this one, or one before a fork."""
        pipeline = self
        while pipeline.fork and (epoch, position) < pipeline.start:
            pipeline = pipeline.fork.parent
        return pipeline

    def sequence(self, epoch: int) -> GlobalSequence:
        """The stages and positions of an epoch. Its `len` is the epoch's number of batches."""
        if self.fork is None or epoch > self.fork.epoch:
            return self._whole
        return self._forked.sequence if epoch == self.fork.epoch else self.fork.parent.sequence(epoch)

    def course(self, epoch: int) -> Course:
        """The stages at the end of an epoch that one set of settings has made."""
        if self.fork and epoch <= self.fork.epoch:
            return self._forked.course if epoch == self.fork.epoch else self.fork.parent.course(epoch)
        first, past = 0, None
        if self.fork:
            first, past = self.fork.epoch + 1, self._forked.course.history(len(self._forked.sequence))
        if epoch > first:
            # drop_last leaves out other tokens in each epoch. Once an epoch is over, they count as seen too.
            whole = GlobalSequence.of(self._whole.stages, (), drop_last=False)
            past = History(past, whole, first, len(whole), times=epoch - first)
        return Course(self._whole, epoch, 0, past)

    def history(self, epoch: int, position: int, lasting: bool) -> History:
        """What the run has delivered before a position."""
        return self.in_force(epoch, position).course(epoch).history(position, lasting)

    def save_plans(self) -> list[str]:
        """Store each plan with the first corpus, and each view with its own. Returns the files' names."""
        names = self.fork.parent.save_plans() + self._forked.past.save() if self.fork else []
        stages = self._forked.course.sequence.stages if self.fork else []
        stages = stages if self.fork and self.blends else [*stages, *self._whole.stages]
        names += [name for corpus in (*self.corpora, *self.sources.corpora) for name in save_view(corpus)]
        names += [name for stage in stages for name in stage.save()] + self.overlaps.save()
        pasts = dict.fromkeys(stage.recipe.remains.past for stage in stages if stage.recipe.remains)
        names += [name for past in pasts for name in past.save()]
        return list(dict.fromkeys(names))

    def steps(self, epoch: int, start: int, ranks: int) -> Steps:
        """How so many ranks take the positions from `start` to the end of an epoch."""
        return self.sequence(epoch).steps(start, ranks)

    def is_last(self, epoch: int) -> bool:
        """Whether no epoch follows this one, as none follows a mixture."""
        if self.fork and epoch < self.fork.epoch:
            return self.fork.parent.is_last(epoch)
        return bool(self.blends)

    def check_epoch(self, epoch: int) -> int:
        epoch = whole_number("epoch", epoch, least=0)
        if epoch and self.is_last(epoch - 1):
            raise UsageError("A mixture is one epoch. To train for longer, raise its tokens or add a stage.")
        return epoch

    def read(self, epoch: int, positions: range) -> Generator[Rows, None, None]:
        """The whole batches at these positions."""
        return read_positions(self.sequence(epoch), epoch, positions)

    def read_steps(self, epoch: int, steps: Steps, rank: int, wanted: range) -> Generator[Rows, None, None]:
        """A rank's batches at the `wanted` steps."""
        return read_steps(self.sequence(epoch), epoch, steps, rank, wanted)

    def rows_at(self, epoch: int, position: int) -> Rows:
        """One batch, for an epoch and a position that a user gave."""
        epoch, position = self.check_epoch(epoch), whole_number("position", position, least=0)
        count = len(self.sequence(epoch))
        if not count:
            self.require_a_step(epoch, 1)
        if position >= count:
            raise UsageError(f"There is no position {position:,}: an epoch has positions 0 to {count - 1:,}.")
        return next(self.read(epoch, range(position, position + 1)))

    def require_a_step(self, epoch: int, ranks: int) -> None:
        if not self.steps(epoch, 0, ranks).count:
            raise UsageError(
                f"{option('drop_last', True)} leaves no step: there are {len(self.sequence(epoch)):,} full "
                f"batches for {ranks:,} ranks. Use {option('drop_last', False)}, or a smaller batch."
            )

    def write_state(self, epoch: int, position: int, skips: Skips) -> dict[str, Any]:
        return self.states_at(epoch, position).write(epoch, position, skips)

    def read_state(self, state: Any) -> tuple["Pipeline", int, int]:
        """The pipeline that goes on from a state, and the state's epoch and position.

        That pipeline is this one, unless the state's run had other plan versions. Its start and the forks
        that it has passed keep theirs. The forks that lie ahead take the version that was asked for.
        """
        try:
            return self._read_state(state, keys_spell_overflow=False)
        except UsageError:
            # A run of tokenfeed 0.2 that gave the old default of its own accord has it in its keys.
            if any(each.spells_old_default for each in (*self.earlier, self)):
                with contextlib.suppress(UsageError):
                    return self._read_state(state, keys_spell_overflow=True)
            raise

    def _read_state(self, state: Any, keys_spell_overflow: bool) -> tuple["Pipeline", int, int]:
        chain = [*self.earlier, self]
        versions = versions_of(state, len(self.earlier))
        point, pipeline = point_of(state), None
        for each, saved in zip(chain, versions, strict=True):
            fork = each.fork._replace(parent=pipeline) if each.fork and pipeline else None
            passed = not fork or each.start < point
            changed = dataclasses.replace(
                each,
                loaded_version=saved if passed else None,
                keys_spell_overflow=keys_spell_overflow,
                fork=fork,
            )
            # A pipeline that stays the same keeps the plan that it has made.
            same = (changed.version, fork) == (each.version, each.fork)
            pipeline = each if same and keys_spell_overflow == each.keys_spell_overflow else changed
        assert pipeline
        return pipeline, *pipeline.states_at(*point).read(state)

    def states_at(self, epoch: int, position: int) -> States:
        """What writes and checks the states at a position.

        A state right at a fork is the parent's, so that the fork can still be changed or left out.
        """
        if self.fork and (epoch, position) <= self.start:
            return self.fork.parent.states_at(epoch, position)
        forked = self.fork and Forked(self._forked.past.key, self.fork.epoch, self.fork.position)
        course = self._forked.course if self.fork and epoch == self.fork.epoch else Course(self._whole, epoch)
        corpora = [self.corpora[number] for number in self.members]
        settings = StateSettings(corpora, self._objective.describe(), self.seed, self.shuffle)
        return States(course, settings, [each.version for each in (*self.earlier, self)], forked)


class Fork(NamedTuple):
    """Before `position` of `epoch`, the batches are the parent's."""

    parent: Pipeline
    epoch: int
    position: int
    #: Whether the fork was given no source, so that a mixture goes on with the rest of its stages.
    keeps_source: bool


class _ForkedEpoch(NamedTuple):
    """The epoch of a fork: what follows the fork, the whole epoch, and what the run had before the fork."""

    course: Course
    sequence: GlobalSequence
    past: History


def _widen_forked(parent: Pipeline, start: tuple[int, int], own: Widen, rows: Rows) -> Batch:
    if (rows.epoch, rows.position) < start:
        return parent.in_force(rows.epoch, rows.position).widen(rows)
    return own(rows)
