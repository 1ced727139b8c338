"""Lanes: how a stage's batches, in buffer order, are dealt into the global sequence."""

import math
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Ints, owner_of

_DEFAULTS = (1, 2, 4, 12, 24, 48, 96)
_BUFFERS_A_LANE = 8


def default_lanes(buffers: int) -> int:
    """Many lanes suit many readers, but slow a small corpus down."""
    return max(lanes for lanes in _DEFAULTS if lanes == 1 or lanes * _BUFFERS_A_LANE <= buffers)


class Track(NamedTuple):
    """Positions that lie in one lane, and the batches there, numbered in buffer order."""

    positions: range
    batches: range


class Lanes(NamedTuple):
    """`full` batches cut into `number` stretches of equal length. Position p is in lane `p % number`.

    Position `full`, where there is one, is the short batch.
    """

    number: int
    full: int

    def start(self, lane: int) -> int:
        return lane * (self.full // self.number) + min(lane, self.full % self.number)

    def tracks(self, positions: range) -> list[Track]:
        """Evenly spaced positions, sorted by lane."""
        if positions and positions[0] == self.full:
            return [Track(positions, positions)]
        period, tracks = self.followed(positions.step), []
        for offset in range(min(period, len(positions))):
            own = positions[offset::period]
            first, step = self.start(own[0] % self.number) + own[0] // self.number, own.step // self.number
            tracks.append(Track(own, range(first, first + len(own) * step, step)))
        return tracks

    def positions_of(self, batches: Ints) -> Ints:
        """Where these batches, numbered in buffer order, are dealt."""
        starts = np.array([self.start(lane) for lane in range(min(self.number, self.full + 1))])
        lane = owner_of(starts, batches)
        return np.where(batches < self.full, (batches - starts[lane]) * self.number + lane, batches)

    def followed(self, readers: int) -> int:
        """How many lanes each of so many readers follows."""
        return self.number // math.gcd(self.number, readers)

    def followers(self, readers: int) -> int:
        """How many of so many readers follow each lane."""
        return readers // math.gcd(self.number, readers)
