"""All random choices: a counter-based hash that is the same on every platform and library version.

Changing a value here changes every order, so it needs a new `PLAN_VERSION`. Tests pin literal values.
"""

from enum import IntEnum

import numpy as np

from ...shards.arrays import Ints
from .kernels import kernel

_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = (1 << 64) - 1
_FEISTEL_ROUNDS = 6


class Use(IntEnum):
    """What a key is for, so that no two choices share their numbers."""

    SHARDS = 1
    BLOCKS = 2
    BUFFERS = 3
    PIECES = 4
    OBJECTIVE = 5
    FORK = 6
    PASSES = 7
    GENERATOR = 16


def derive_key(*numbers: int) -> int:
    """A key of 63 bits from any integers."""
    value = 0
    for number in numbers:
        value = (value + (number + 1) * _GOLDEN) & _WORD
        value = (value ^ value >> 30) * _FIRST & _WORD
        value = (value ^ value >> 27) * _SECOND & _WORD
        value ^= value >> 31
    return value >> 1


@kernel
def draw(key: int, counter: int) -> int:
    """63 random bits, from output number `counter` of SplitMix64 seeded with `key`. They can be a key too."""
    value = np.uint64(key) + np.uint64(counter + 1) * np.uint64(_GOLDEN)
    value = (value ^ value >> np.uint64(30)) * np.uint64(_FIRST)
    value = (value ^ value >> np.uint64(27)) * np.uint64(_SECOND)
    return np.int64((value ^ value >> np.uint64(31)) >> np.uint64(1))  # type: ignore[return-value]


@kernel
def permutation(key: int, count: int) -> Ints:
    """`range(count)` in a random order."""
    order = np.zeros(count, np.int64)
    for i in range(count):
        other = draw(key, i) % (i + 1)
        order[i] = order[other]
        order[other] = i
    return order


@kernel
def permuted(key: int, count: int, index: int, backwards: bool = False) -> int:
    """One value of a random order of `range(count)`, without making the others. `backwards` undoes that."""
    half = 1
    while 1 << 2 * half < count:
        half += 1
    mask = (1 << half) - 1
    # A Feistel network permutes a range whose size is a power of four. Applying it again until the value is
    # below `count`, which is called cycle walking, gives a permutation of the smaller range.
    while True:
        left, right = index >> half, index & mask
        for round_ in range(_FEISTEL_ROUNDS):
            if backwards:
                left, right = right ^ draw(key, (left + 1) * _FEISTEL_ROUNDS - 1 - round_) & mask, left
            else:
                left, right = right, left ^ draw(key, right * _FEISTEL_ROUNDS + round_) & mask
        index = left << half | right
        if index < count:
            return index
