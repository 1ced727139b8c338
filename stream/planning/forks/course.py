"""`Course`: the stages that one set of settings gives an epoch, from the start or from a fork."""

from fractions import Fraction
from typing import NamedTuple

from ..mixtures.mix import Blend
from ..plan import CUT, source_tokens
from ..recipe import Recipe
from ..sequence import GlobalSequence
from .history import History


class Course(NamedTuple):
    #: Its positions count from `origin`, a position of the epoch.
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
            given = history.own_consumed[:, 0].tolist()
            left = {source: source_tokens(plans, source) - given[source] for source in blends[0][0]}
            tokens = sum(left.values())
            blends[0] = {source: Fraction(count, tokens) for source, count in left.items() if count}, tokens
        return blends

    def differs_by_version(self) -> bool:
        """Whether plan versions 1 and 2 may order these stages differently."""
        return self.sequence.recipe.fuses or any(stage.repeats for stage in self.sequence.stages)

    def for_objective(self, recipe: Recipe) -> "Course | None":
        """The same order under the recipe of another objective, or None if that one cuts other pieces."""
        stages = []
        for stage in self.sequence.stages:
            own = stage.recipe
            if own.cutting._replace(wrap=recipe.cutting.wrap, span=0, context=0) != recipe.cutting:
                return None
            # Wrapping changes only a document that is cut, and what a fork has left of one.
            if own.cutting.wrap != recipe.cutting.wrap and (own.remains or stage.plan.totals[:, CUT].any()):
                return None
            cutting = own.cutting._replace(wrap=recipe.cutting.wrap)
            changed = own._replace(cutting=cutting, columns=recipe.columns, lookahead=recipe.lookahead)
            stages.append(stage.under(changed))
        sequence = GlobalSequence.of(stages, self.sequence.blends, self.sequence.drop_last)
        return self._replace(sequence=sequence)
