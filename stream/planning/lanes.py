"""Lanes: how a stage's batches, in buffer order, are dealt into the global sequence."""

import math
from typing import NamedTuple

_DEFAULTS = (1, 2, 4, 12, 24, 48, 96)
_BUFFERS_A_LANE = 8


def default_lanes(buffers: int) -> int:
    return max(lanes for lanes in _DEFAULTS if lanes == 1 or lanes * _BUFFERS_A_LANE <= buffers)


class Track(NamedTuple):
    """Positions that lie in one lane, and the batches there, numbered in buffer order."""

    positions: range
    batches: range


class Lanes(NamedTuple):
    """`full` batches cut into `number` stretches. Position `full`, where there is one, is the short batch."""

    number: int
    full: int

    def start(self, lane: int) -> int:
        return lane * (self.full // self.number) + min(lane, self.full % self.number)

    def tracks(self, positions: range) -> list[Track]:
        """Positions of full batches, by lane. Taking one from each track in turn gives them in order."""
        period = self.number // math.gcd(self.number, positions.step)
        tracks = []
        for turn in range(min(period, len(positions))):
            own = positions[turn::period]
            first, step = self.start(own[0] % self.number) + own[0] // self.number, own.step // self.number
            tracks.append(Track(own, range(first, first + len(own) * step, step)))
        return tracks

    def followed(self, readers: int) -> int:
        """How many lanes each of so many readers follows."""
        return self.number // math.gcd(self.number, readers)

    def sharing(self, readers: int) -> int:
        """How many of so many readers follow each lane."""
        return readers // math.gcd(self.number, readers)
