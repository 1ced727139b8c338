"""The step of `Corpus.resample`, which gives each group of documents a share of the tokens.

A group's documents all get the same whole number of copies, and some get one more. Those are the first in a
hashed order, up to where their tokens add up to what the group still lacks. So a group meets its share to
within one document. That order is never sorted whole: one pass finds the bin of hashes in which each group's
sum is reached, and a second sorts only that bin.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..advice import option
from ..arrays import Array, Ints, join_fields
from ..errors import UsageError
from ..format.reader import ShardReader
from ..lazy import cached_property
from .choice import too_many_copies
from .groups import Groups, check_group_columns, each_shard, group_text
from .steps import MOST_COPIES, Chosen, Weighing
from .table import ShardTable, columns_digest
from .weights import check_amount, draws

_BINS, _BIN_SHIFT = 256, 55
_GROUPS_SHOWN = 8


class _Solution(NamedTuple):
    groups: Groups
    #: For each group: the copies of each of its documents, and the hash below which one gets another.
    whole: Ints
    threshold: Ints


@dataclass(frozen=True)
class Resample(Weighing):
    #: The documents that are resampled.
    before: Chosen = dataclasses.field(repr=False)
    by: tuple[str, ...]
    #: Each group's `group_text` with its weight. None where the `temperature` decides.
    weights: dict[str, float] | None
    temperature: float
    tokens: int | None
    max_repeats: float | None
    salt: str

    @staticmethod
    def of(
        before: Chosen, by: Any, weights: Any, temperature: Any, tokens: Any, max_repeats: Any, salt: str
    ) -> "Resample":
        """The step for a user's arguments, which are checked here."""
        names = tuple(by) if isinstance(by, list | tuple) else (by,)
        check_group_columns(before.reader, names)
        if (weights is None) == (temperature is None):
            raise UsageError(f"resample needs either {option('weights')} or {option('temperature')}.")
        if tokens is not None and not check_amount(option("tokens"), tokens, above_zero=True).is_integer():
            raise UsageError(f"{option('tokens')} must be a whole number, not {tokens!r}.")
        return Resample(
            before,
            names,
            None if weights is None else _by_text(weights, names),
            1.0 if temperature is None else check_amount(option("temperature"), temperature, above_zero=True),
            None if tokens is None else int(tokens),
            None
            if max_repeats is None
            else check_amount(option("max_repeats"), max_repeats, above_zero=True),
            salt,
        )

    def key(self, reader: ShardReader) -> Any:
        return [*self.record(), columns_digest(reader.manifest, self.by)]

    def record(self) -> list[Any]:
        return ["resample", self.by, self.weights, self.temperature, self.tokens, self.max_repeats, self.salt]

    def describe(self) -> str:
        return f"resampled by {' and '.join(self.by)}" if self.by else f"resampled to {self.tokens:,} tokens"

    def prepare(self) -> None:
        _ = self._solution

    def copies(self, table: ShardTable, chosen: Array) -> Array:
        groups, whole, threshold = self._solution
        numbers = groups.numbered(*groups.of_shard(table))
        copies: Ints = whole[numbers] + (draws(table.documents(), self.salt) < threshold[numbers])
        return copies

    def _documents(self, groups: Groups) -> Iterator[tuple[Ints, Ints, Ints]]:
        """For the documents of each shard: their groups, their hashes and their tokens."""
        query = self.before

        def read(shard: int) -> tuple[Any, Ints, Ints]:
            table = ShardTable(query.reader, shard)
            sizes = table.index.length.astype(np.int64) * query.counts(shard)
            return groups.of_shard(table), draws(table.documents(), self.salt), sizes

        for found, hashes, sizes in each_shard(query.reader, read, query.shards()):
            yield groups.numbered(*found), hashes, sizes

    @cached_property
    def _solution(self) -> _Solution:
        groups, bins = Groups(self.by), np.zeros(0, np.int64)
        for numbers, hashes, sizes in self._documents(groups):
            if len(bins) < len(groups.numbers) * _BINS:
                bins = np.pad(bins, (0, len(groups.numbers) * _BINS - len(bins)))
            np.add.at(bins, numbers * _BINS + (hashes >> _BIN_SHIFT), sizes)
        sums = bins.reshape(-1, _BINS).cumsum(axis=1)
        stored = sums[:, -1]
        whole, lacking = np.divmod(
            self._targets(list(map(group_text, groups.numbers)), stored), np.maximum(stored, 1)
        )
        # The bins before this one are taken whole.
        last = np.where(lacking, (sums <= lacking[:, None]).sum(axis=1), -1)
        threshold = np.maximum(last, 0) << _BIN_SHIFT
        if not lacking.any():
            return _Solution(groups, whole, threshold)
        lacking -= np.where(last > 0, sums[np.arange(len(last)), last - 1], 0)
        numbers, hashes, sizes = join_fields(
            [values[(fields[1] >> _BIN_SHIFT) == last[fields[0]]] for values in fields]
            for fields in self._documents(groups)
        )
        order = np.lexsort((hashes, numbers))
        numbers, hashes, sizes = numbers[order], hashes[order], sizes[order]
        before = sizes.cumsum() - sizes
        before -= before[numbers.searchsorted(numbers)]
        # A document is taken if that brings its group nearer to the target.
        taken = 2 * before + sizes < 2 * lacking[numbers]
        np.maximum.at(threshold, numbers[taken], hashes[taken] + 1)
        return _Solution(groups, whole, threshold)

    def _targets(self, names: list[str], stored: Ints) -> Ints:
        """The tokens that each group is to have."""
        total = self.tokens or int(stored.sum())
        shares = np.array([float(f"{each:.12g}") for each in self._shares(names, stored)])
        room = (self.max_repeats or math.inf) * np.where(stored, stored, 1.0)
        if (most := room[shares > 0].sum()) < total:
            raise UsageError(
                f"With {option('max_repeats', self.max_repeats)} these groups give at most {int(most):,} "
                f"tokens, and {total:,} are asked for. Raise it, or use {option('tokens', int(most))} or "
                f"fewer."
            )
        # What the limit cuts off a group goes to the others, some of which may then reach it too.
        targets, is_open = np.zeros(len(stored)), shares > 0
        while is_open.any():
            targets[is_open] = (
                shares[is_open] * (total - math.fsum(targets[~is_open])) / math.fsum(shares[is_open])
            )
            if not (is_full := targets > room).any():
                break
            targets, is_open = np.minimum(targets, room), is_open & ~is_full
        if (repeats := targets / np.maximum(stored, 1)).max() > MOST_COPIES:
            cure = f"Give {option('max_repeats')}"
            raise too_many_copies(f"The group {names[repeats.argmax()]}", math.ceil(repeats.max()), cure)
        rounded: Ints = np.minimum(targets.round(), room).astype(np.int64)
        return rounded

    def _shares(self, names: list[str], stored: Ints) -> Sequence[float]:
        if self.weights is None:
            return [(count / stored.max()) ** (1 / self.temperature) for count in stored.tolist()]
        present = [name for name, count in zip(names, stored, strict=True) if count]
        if absent := self.weights.keys() - set(present):
            shown = ", ".join(map(repr, present[:_GROUPS_SHOWN])) + ", ..." * (len(present) > _GROUPS_SHOWN)
            raise UsageError(
                f"No document has the {' and '.join(self.by)} {min(absent)!r}. The groups are {shown}. "
                f"Correct it, or take it out of {option('weights')}."
            )
        return [self.weights.get(name, 0) if count else 0 for name, count in zip(names, stored, strict=True)]


def _by_text(weights: Any, names: tuple[str, ...]) -> dict[str, float]:
    """A user's weights by `group_text`. For several columns a key is a tuple, or the dicts are nested."""

    def flat(given: Any, outer: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        for key, value in given.items():
            group = (*outer, *(key if isinstance(key, tuple) else [key]))
            yield from flat(value, group) if isinstance(value, Mapping) else [(group, value)]

    if not isinstance(weights, Mapping):
        raise UsageError(
            f'{option("weights")} is a dict of groups and shares, as in {{"en": 0.7, "de": 0.3}}.'
        )
    found: dict[str, float] = {}
    for group, weight in flat(weights, ()):
        if len(group) != len(names) or (text := group_text(group)) in found:
            raise UsageError(
                f"Name each group once, by its value of {' and '.join(names)}. Correct {group!r}."
            )
        found[text] = check_amount(f"The weight of the group {text}", weight)
    if not any(found.values()):
        raise UsageError("resample needs at least one group with a weight above 0.")
    return dict(sorted(found.items()))
