"""The arguments of `select` and `split`, as steps that are run only when their result is needed."""

import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..advice import option
from ..arrays import Array, Ints
from ..errors import UsageError
from ..format.reader import ShardReader
from ..lazy import cached_property
from .choice import Choice, find_choice, make_choice, map_shards
from .extras import arrow
from .steps import Among, Sample, Step
from .table import ShardTable, column_types, require_columns
from .where import Where


class Query:
    """The steps from a stored corpus to a view. A whole corpus has none.

    Nothing runs until `choice` is asked for. So in a chain of views whose last one is stored, the earlier
    ones cost nothing.
    """

    def __init__(
        self, reader: ShardReader, steps: tuple[Step, ...] = (), known: Choice | None = None
    ) -> None:
        self.reader, self.steps = reader, steps
        #: The result of as many of the steps as have been run or found, counted from the first.
        self._known = known

    @cached_property
    def choice(self) -> Choice | None:
        """The documents chosen, or None for all of them."""
        found = self._result() if self.steps else None
        return found if found and found.starts[-1] < self.reader.document_starts[-1] else None

    @property
    def starts(self) -> Ints:
        """(shards + 1,) the chosen documents before each shard."""
        return self.choice.starts if self.choice else self.reader.document_starts

    def shards(self) -> list[int]:
        """The shards with a chosen document."""
        return np.flatnonzero(np.diff(self.starts)).tolist()

    @property
    def tokens(self) -> Ints:
        """(shards,) the tokens of the chosen documents."""
        shards = self.reader.manifest.shards
        return self.choice.tokens if self.choice else np.array([each.tokens for each in shards], np.int64)

    def mask(self, shard: int) -> Array:
        """For each document of a shard, whether it is chosen."""
        total = self.reader.manifest.shards[shard].documents
        return self.choice.mask(shard) if self.choice else np.ones(total, bool)

    def rows(self, shards: Sequence[int], names: Sequence[str]) -> Any:
        """An Arrow table with these columns of the shards' chosen documents."""

        def read(shard: int) -> Any:
            whole = ShardTable(self.reader, shard).read(names)
            return whole.filter(self.mask(shard)) if self.choice and names else whole

        return arrow().concat_tables(map_shards(self.reader, read, shards))

    def save(self) -> list[str]:
        """Store the result with the corpus. Returns the names of the files written."""
        return [self._result().save()] if self.steps else []

    def _result(self) -> Choice:
        if not self.is_known() or not self._known:
            self._known = make_choice(self.reader, self.steps, self._known)
        return self._known

    def is_known(self) -> bool:
        """Whether the result of all the steps is in memory, in the cache folder or stored with the corpus."""
        if not self._known or len(self._known.steps) < len(self.steps):
            self._known = find_choice(self.reader, self.steps) or self._known
        return self._known is not None and len(self._known.steps) == len(self.steps)

    def then(self, *steps: Step) -> "Query":
        """A query with further steps. A filter in SQL is checked now, so that its errors come early."""
        query = Query(self.reader, self.steps + steps, self._known)
        for step in steps:
            # A stored result shows that the filter was checked, and spares loading DuckDB.
            if isinstance(step, Where) and not query.is_known():
                step.check(self.reader)
        return query

    def select(
        self,
        where: str | None,
        documents: Iterable[int] | None,
        exclude: Iterable[int] | None,
        fraction: float | None,
        seed: int,
        by: str | None,
    ) -> "Query":
        steps: list[Step] = []
        if documents is not None:
            steps.append(Among.of_numbers(self.reader, documents, "documents", inside=True))
        if exclude is not None:
            steps.append(Among.of_numbers(self.reader, exclude, "exclude", inside=False))
        if where is not None:
            if not isinstance(where, str) or not where.strip():
                raise UsageError(
                    f"{option('where')} cannot be {where!r}. Give a condition in SQL, as in "
                    f"{option('where', 'tokens >= 64')}."
                )
            steps.append(Where(where))
        if fraction is not None:
            steps.append(self.sample("fraction", fraction, seed, by))
        elif by is not None:
            raise UsageError(f"{option('by')} says how to draw a sample. Give {option('fraction')} too.")
        return self.then(*steps)

    def sample(self, use: str, fraction: Any, seed: Any, by: str | None, inside: bool = True) -> Sample:
        """Check the arguments of a sample or a split, and make the step that would come next."""
        is_number = isinstance(fraction, numbers.Real) and not isinstance(fraction, bool)
        if not is_number or not 0 <= float(fraction) <= 1:
            raise UsageError(f"The fraction cannot be {fraction!r}. Give a share from 0 to 1, such as 0.1.")
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
            raise UsageError(f"The seed cannot be {seed!r}. Give a whole number.")
        if by is not None:
            require_columns(self.reader, [by])
            arrow()
            if column_types(self.reader.manifest)[by].startswith("list<"):
                raise UsageError(f"{option('by', by)} names a column of lists. Name one of single values.")
        earlier = [(each.use, each.seed, each.by) for each in self.steps if isinstance(each, Sample)]
        is_split = use == "split" and by is None
        repeat = self.splits()[str(int(seed))] if is_split else earlier.count((use, int(seed), by))
        return Sample(use, int(seed), by, repeat, float(fraction), inside)

    def splits(self) -> Counter[str]:
        """For each seed, how many splits chose these documents. Those of a copied view's parents count."""
        ancestors = self.reader.manifest.ancestors
        seeds = [str(each.seed) for each in self.steps if isinstance(each, Sample) and each.by_content]
        return Counter(seeds) + Counter(ancestors.splits if ancestors else {})
