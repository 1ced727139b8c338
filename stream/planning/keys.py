"""Every hash that names a plan or a run's past, in one place, because they decide the order of batches.

A key is the name of a stored plan. It is also written into loader states, and the key of a run's past seeds
the order of a mixture after a fork. So a change that looks harmless, such as a renamed argument of a layout
or two swapped values below, gives a resumed run other batches. tests/stream/test_keys.py pins each of them.
A new fact may enter a key only where it is used, so that all other keys stay as they are.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import msgspec

from ...shards.format.manifest import digest
from ..core.cutting import Cutting
from ..core.randomness import Use, derive_key
from ..layouts import Layout

_MARK_LENGTH = 8


def hash_of(*facts: Any) -> str:
    """A hash of JSON values."""
    return digest(msgspec.json.encode(facts))


def settings_key(layout: Layout, cutting: Cutting, seed: int | None) -> str:
    """The key of the rules by which documents become batches. `seed` is None where nothing is shuffled."""
    rules: list[object] = [cutting.width, cutting.overlap, cutting.truncate, cutting.wrap]
    for_records = [cutting.drop, cutting.sides, cutting.second]
    if cutting.span or any(for_records):
        rules.append(cutting.span)
    if any(for_records):
        rules += for_records
    if cutting.context:
        rules.append({"context": cutting.context})
    # The 1 is a constant, and not the plan version, because versions that give the same order share their
    # keys.
    return hash_of(1, layout.describe(), rules, str(seed))


def corpora_key(settings: str, fingerprints: Sequence[str], members: Sequence[int]) -> str:
    """The key of an epoch of the sources numbered `members`. `fingerprints` covers every source."""
    facts: list[object] = [fingerprints[source] for source in members]
    if list(members) != list(range(len(fingerprints))):
        facts += [members, len(fingerprints)]
    return hash_of(settings, facts)


def rest_of_epoch_key(corpora: str, past: str, stage: int) -> str:
    """The key of a stage of what a fork leaves of an epoch. `corpora` is the key of the whole epoch."""
    return hash_of(corpora, past, stage)


def mixture_key(settings: str, past: str | None) -> str:
    """The key that `stage_key` takes as `before` for the first stage of a mixture."""
    return hash_of(settings, past) if past else settings


def stage_key(
    before: str,
    fingerprints: Sequence[str],
    shares: Mapping[int, Fraction],
    tokens: int | None,
    slopes: Mapping[int, Fraction] | None = None,
) -> str:
    """The key of a stage of a mixture. It depends on the stages before it, and not on those after."""
    ramp = [[[at, str(slope)] for at, slope in slopes.items()]] if slopes else []
    return hash_of(
        before, [[at, fingerprints[at], str(share)] for at, share in shares.items()], tokens, *ramp
    )


def reordered_key(stage: str) -> str:
    """The key of a stage of a mixture in which each pass through a source has a new order."""
    return hash_of(stage, "passes")


def stage_seed(seed: int, stage: int, past: str | None) -> int:
    """The seed that shuffles a stage of a mixture."""
    return derive_key(seed, stage, *([Use.FORK, int(past, 16)] if past else []))


def order_key(plan: str, seed: int | None, lanes: int, in_order: bool, first: int | None) -> str:
    """All that decides which pieces each position of a stage has, but for the epoch.

    `first` is the stage's first position. It matters only to a layout with `balance`, and is otherwise None.
    """
    return f"{plan} {seed} {lanes} {in_order}" + ("" if first is None else f" {first}")


def past_key(before: str | None, epoch: int, times: int, entered: Sequence[tuple[str, int]]) -> str:
    """The key of what a run has delivered. `entered` has each stage's `order_key` and batches delivered."""
    return hash_of(before, epoch, times, entered)


def kinship_key(past: str, earlier: Mapping[str, object]) -> str:
    """The key of a past in which corpora count as having the documents of their `earlier` forms."""
    return hash_of(past, earlier)


def union_fingerprint(fingerprints: Sequence[str]) -> str:
    """How a state names the corpora of an epoch."""
    return fingerprints[0] if len(fingerprints) == 1 else digest(" ".join(fingerprints).encode())


def stage_mark(before: str, plan: str, lanes: int, first: int) -> str:
    """How a state names a stage of a mixture, and through the mark `before` it all earlier ones."""
    return digest(f"{before} {plan} {lanes} {first}".encode())[:_MARK_LENGTH]
