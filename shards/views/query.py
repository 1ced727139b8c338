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
from .groups import check_group_columns
from .resampling import Resample
from .steps import Among, AnyStep, Recordable, Sample, Step, Weighing
from .table import ShardTable
from .weights import Counted, Repeat, check_amount
from .where import Number, Where


class Query:
    """The steps from a stored corpus to a view. A whole corpus has none.

    Nothing runs until `choice` is asked for. So in a chain of views whose last one is stored, the earlier
    ones cost nothing.
    """

    def __init__(
        self, reader: ShardReader, steps: tuple[AnyStep, ...] = (), known: Choice | None = None
    ) -> None:
        self.reader, self.steps = reader, steps
        #: The result of as many of the steps as have been run or found, counted from the first.
        self._known = known
        #: What `Corpus.named` has called it.
        self.name: str | None = None

    @cached_property
    def choice(self) -> Choice | None:
        """The documents chosen, or None for all of them."""
        found = self._result() if self.steps else None
        return (
            found
            if found and (found.layers > 1 or found.starts[-1] < self.reader.document_starts[-1])
            else None
        )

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

    def counts(self, shard: int) -> Array:
        """For each document of a shard, its number of copies."""
        return self.choice.counts(shard) if self.choice else self.mask(shard).view(np.uint8)

    def numbers(self, shard: int) -> Ints:
        """The chosen documents of a shard, by their numbers in it. Each comes as often as it has copies."""
        counts = self.counts(shard)
        return np.arange(len(counts)).repeat(counts)

    @property
    def layers(self) -> int:
        """The most copies that any document has."""
        return self.choice.layers if self.choice else 1

    def refuse_copies(self, what: str) -> None:
        if self.layers > 1:
            raise UsageError(
                f"{what} cannot be used with a view that repeats documents, as this one of "
                f"{self.reader.store.url} does. Do that first, and then repeat or resample the result."
            )

    def rows(self, shards: Sequence[int], names: Sequence[str]) -> Any:
        """An Arrow table with these columns of the shards' chosen documents."""

        def read(shard: int) -> Any:
            whole = ShardTable(self.reader, shard).read(names)
            return whole.take(self.numbers(shard)) if self.choice and names else whole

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

    def then(self, *steps: AnyStep) -> "Query":
        """A query with further steps. SQL and weights are checked now, so that their errors come early."""
        query = Query(self.reader, self.steps + steps, self._known)
        for step in steps:
            sql = Number(step.weight) if isinstance(step, Repeat) and isinstance(step.weight, str) else step
            # A stored result shows that the SQL was checked, and spares loading DuckDB.
            if isinstance(sql, Where) and not query.is_known():
                sql.check(self.reader)
        if any(isinstance(step, Weighing) for step in steps):
            _ = query.choice
        query.name = self.name and ", ".join([self.name, *describe_steps(steps)])
        return query

    def repeat(self, weight: Any, seed: Any) -> "Query":
        salt = self._salt(seed)
        if isinstance(weight, str):
            return self.then(Repeat(weight, salt))
        if np.ndim(weight):
            self.refuse_copies("Weights in an array")
            return self.then(Counted.of(self, weight, salt))
        return self.then(Repeat(check_amount("A weight", weight), salt))

    def resample(
        self, by: Any, weights: Any, temperature: Any, tokens: Any, max_repeats: Any, seed: Any
    ) -> "Query":
        if not self.starts[-1]:
            raise UsageError(
                f"No document of {self.reader.store.url} is chosen, so none can be resampled. Choose more."
            )
        return self.then(Resample.of(self, by, weights, temperature, tokens, max_repeats, self._salt(seed)))

    def _salt(self, seed: Any) -> str:
        return f"weights {_checked_seed(seed)} {sum(isinstance(step, Weighing) for step in self.steps)}"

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
        seed = _checked_seed(seed)
        check_group_columns(self.reader, [] if by is None else [by])
        earlier = [(each.use, each.seed, each.by) for each in self.steps if isinstance(each, Sample)]
        is_split = use == "split" and by is None
        repeat = self.splits()[str(seed)] if is_split else earlier.count((use, seed, by))
        return Sample(use, seed, by, repeat, float(fraction), inside)

    def splits(self) -> Counter[str]:
        """For each seed, how many splits chose these documents. Those of a copied view's parents count."""
        ancestors = self.reader.manifest.ancestors
        seeds = [str(each.seed) for each in self.steps if isinstance(each, Sample) and each.by_content]
        return Counter(seeds) + Counter(ancestors.splits if ancestors else {})


def _checked_seed(seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise UsageError(f"The seed cannot be {seed!r}. Give a whole number.")
    return int(seed)


def describe_steps(steps: Iterable[AnyStep]) -> list[str]:
    """A few words for each step that a user has asked for."""
    return [step.describe() for step in steps if isinstance(step, Recordable)]
