"""`Groups`: the documents that have equal values in some columns, numbered as they are met."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ..advice import option
from ..arrays import Ints
from ..errors import UsageError
from ..format.reader import ShardReader
from .choice import map_shards
from .extras import arrow
from .table import ShardTable, column_types, require_columns

_MOST_GROUPS = 100_000
_SHARDS_AT_ONCE = 16
_T = TypeVar("_T")
#: A group's value in each column. None stands for null, which is a value like any other.
Group = tuple[Any, ...]


def check_group_columns(reader: ShardReader, names: Sequence[str]) -> None:
    require_columns(reader, names)
    for name in names:
        arrow()
        if column_types(reader.manifest)[name].startswith("list<"):
            raise UsageError(f"{option('by', name)} names a column of lists. Name one of single values.")


def group_text(group: Group) -> str:
    """A group in words, such as "law, 3". It is also how a TOML file, whose keys are text, names one."""
    words = (
        "null" if each is None else str(each).lower() if isinstance(each, bool) else each for each in group
    )
    return ", ".join(
        str(int(each) if isinstance(each, float) and each.is_integer() else each) for each in words
    )


class Groups:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.numbers: dict[Group, int] = {}

    def of_shard(self, table: ShardTable) -> tuple[list[Group], Ints]:
        """A shard's groups, and for each document its index among them. Threads may call this."""
        codes, groups = np.zeros(table.shard.documents, np.int64), [()]
        for name in self._names:
            values, indexes = _encoded(table.column(name))
            pairs, codes = _encoded(arrow().array(codes * len(values) + indexes))
            groups = [(*groups[pair // len(values)], values[pair % len(values)]) for pair in pairs]
        return list(groups), codes

    def numbered(self, groups: list[Group], codes: Ints) -> Ints:
        """The number of each document's group, from the result of `of_shard`. New groups are added."""
        numbers = np.array([self.numbers.setdefault(group, len(self.numbers)) for group in groups])
        if len(self.numbers) > _MOST_GROUPS:
            raise UsageError(
                f"{' and '.join(self._names)} make more than {_MOST_GROUPS:,} groups. Annotate the corpus "
                f"with a column of fewer values, such as the rounded score."
            )
        found: Ints = numbers[codes]
        return found


def _encoded(column: Any) -> tuple[list[Any], Ints]:
    """A column's distinct values, and each row's index among them."""
    column = column if isinstance(column, arrow().Array) else column.combine_chunks()
    coded = column.dictionary_encode(null_encoding="encode")
    return coded.dictionary.to_pylist(), coded.indices.to_numpy().astype(np.int64)


def each_shard(reader: ShardReader, work: Callable[[int], _T], shards: Sequence[int]) -> Iterator[_T]:
    """`map_shards`, but with only a few results in memory at a time."""
    some = (shards[at : at + _SHARDS_AT_ONCE] for at in range(0, len(shards), _SHARDS_AT_ONCE))
    return itertools.chain.from_iterable(map_shards(reader, work, each) for each in some)
