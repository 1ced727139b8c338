"""`Pipeline`: the function from an epoch and a position to a batch."""

import dataclasses
import multiprocessing.context
from collections.abc import Generator
from functools import cached_property
from typing import Any

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ..core.rows import Rows
from ..core.settings import whole_number
from ..core.sources import Sources
from ..layouts import Layout
from ..objectives import Objective
from ..objectives.base import Context, Widen
from ..objectives.unlabelled import Unlabelled
from ..planning.mix import Blend
from ..planning.recipe import Recipe
from ..planning.sequence import GlobalSequence
from ..planning.staging import make_stages
from ..planning.state import States, version_of
from ..planning.steps import Steps
from .batches import read_positions, read_steps


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Pipeline:
    """All that decides a stream's batches. It never changes, and knows nothing of ranks or of loops.

    The fields are `TokenStream`'s arguments, checked. The rest is worked out from them on first use.
    """

    corpora: tuple[Corpus, ...]
    #: The stages of a mixture. Where there are none, an epoch has each corpus once.
    blends: tuple[Blend, ...]
    layout: Layout
    objective: Objective | None
    seed: int
    shuffle: bool
    drop_last: bool
    lanes: int | None
    plan_version: int

    def __getstate__(self) -> dict[str, Any]:
        # A worker gets the finished plan. A stored pickle has only the fields, which later releases read.
        if multiprocessing.context.get_spawning_popen():
            return vars(self)
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def sources(self) -> Sources:
        return Sources(self.corpora)

    @cached_property
    def _objective(self) -> Objective:
        return self.objective or Unlabelled()

    @cached_property
    def context(self) -> Context:
        given = self._objective.first_position
        first_position = self.sources.tokenizer.first_position if given is None else given
        return Context(self.sources, self.layout, self.seed, first_position)

    @cached_property
    def widen(self) -> Widen:
        """Turns the compact `Rows` that the read methods give into a `Batch` of tensors."""
        return self._objective.bind(self.context)

    @cached_property
    def _sequence(self) -> GlobalSequence:
        objective, seed = self._objective, self.seed if self.shuffle else None
        cutting, columns = self.layout.cutting(objective.wraps), objective.columns(self.context)
        recipe = Recipe(self.sources, self.layout, cutting, columns, objective.lookahead)
        stages = make_stages(recipe, self.blends, seed, self.lanes, self.plan_version)
        return GlobalSequence(stages, self.blends, self.drop_last)

    @cached_property
    def _states(self) -> States:
        return States(self._sequence, self._objective.describe(), self.seed, self.shuffle, self.plan_version)

    def prepare(self) -> None:
        """Make the plan now, and raise if the settings cannot work together."""
        _ = self.widen, self._sequence

    def sequence(self, epoch: int) -> GlobalSequence:
        """The stages and positions of an epoch. Its `len` is the epoch's number of batches."""
        return self._sequence

    def steps(self, epoch: int, start: int, ranks: int) -> Steps:
        """How so many ranks take the positions from `start` to the end of an epoch."""
        return self.sequence(epoch).steps(start, ranks)

    def is_last(self, epoch: int) -> bool:
        """Whether no epoch follows this one, as none follows a mixture."""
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

    def write_state(self, epoch: int, position: int) -> dict[str, Any]:
        return self._states.write(epoch, position)

    def read_state(self, state: Any) -> tuple["Pipeline", int, int]:
        """The pipeline that goes on from a state, and the state's epoch and position.

        That pipeline is this one, unless the state was saved under another plan version.
        """
        if (version := version_of(state)) != self.plan_version:
            return dataclasses.replace(self, plan_version=version).read_state(state)
        return self, *self._states.read(state)
