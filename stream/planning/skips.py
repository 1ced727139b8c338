"""`Skips`: the steps that a loader has passed over, and the text that holds them in a loader state."""

import re
from typing import NamedTuple

from ...shards import UsageError

_KEPT = 16
#: The word with which the text begins.
SKIPPED = "skipped"
_SKIP = r" (\d+):(\d+)\+(\d+)"


class Skip(NamedTuple):
    """So many `steps` were passed over, from `position` of `epoch` on."""

    epoch: int
    position: int
    steps: int


class Skips(NamedTuple):
    """The steps of all of a run's skips, and the last few skips, oldest first."""

    total: int = 0
    kept: tuple[Skip, ...] = ()

    def add(self, skip: Skip) -> "Skips":
        return Skips(self.total + skip.steps, (*self.kept, skip)[-_KEPT:])

    def words(self) -> list[str]:
        """As in `skipped 70 0:4000+20 1:96+50`. With no skip, there are none."""
        each = [f"{epoch}:{position}+{steps}" for epoch, position, steps in self.kept]
        return [SKIPPED, str(self.total), *each] if each else []

    @staticmethod
    def parse(text: str) -> "Skips":
        """The skips at the end of a text, as `words` wrote them."""
        _, word, rest = text.partition(SKIPPED)
        if not word:
            return Skips()
        if not (found := re.fullmatch(rf" (\d+)(?:{_SKIP})+", rest)):
            raise UsageError("This loader state's skips are damaged. Pass what loader.state_dict() returned.")
        return Skips(int(found[1]), tuple(Skip(*map(int, each)) for each in re.findall(_SKIP, rest)))
