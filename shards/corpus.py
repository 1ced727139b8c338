"""A built corpus, or a view of one, as a sequence of documents."""

import copy
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Array, Ints, owner_of
from .errors import DataError, UsageError
from .format.block import Blocks, parse_blocks
from .format.manifest import read_manifest
from .format.reader import ShardReader, decompress
from .format.verify import verify_corpus
from .lazy import cached_property
from .scan import scan
from .storage.block_cache import CacheDir, open_cache
from .storage.opening import open_store
from .storage.store import Location
from .views.bitmaps import Bitmap, Bitmaps
from .views.choice import Choice
from .views.query import Query, describe_steps
from .views.steps import Among, Sample, Step
from .views.table import column_types, empty_table, require_columns

if TYPE_CHECKING:
    from datasets import Dataset
    from pyarrow import Table
    from tokenizers import Tokenizer


class Origin(NamedTuple):
    """Where a document came from. `line` counts from 1, and is the row in inputs that have no lines."""

    input: str
    line: int


class Corpus:
    """The documents of a corpus, in input order. Opening one reads only its manifest.

    `corpus[i]` is a numpy array of ids, special tokens included. `select`, `split`, `repeat` and `resample`
    give views: corpora that have only some of the documents, or some several times, and store nothing.
    Indexing, `origin` and `columns` count a view's own documents from 0.

    Args:
        location: The folder or URL.
        storage_options: For fsspec, if `location` is a URL.
        cache_dir: A local folder that keeps what is downloaded from a URL. Processes may share it.
        cache_limit: The most that it holds, in bytes or as "1.5TB". The default is "100GB".

    Raises:
        DataError: There is no corpus there. Any later read raises it too, if a file is damaged.

    Examples:
        >>> from tokenfeed.shards import Corpus
        >>> corpus = Corpus("corpus/")
        >>> corpus.num_tokens == sum(len(ids) for ids in corpus)
        True
    """

    def __init__(
        self,
        location: Location,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Location | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        store, cache = open_store(location, storage_options), open_cache(cache_dir, cache_limit)
        reader = ShardReader(store, read_manifest(store), cache)
        self._open(Query(reader), reader)

    def __getstate__(self) -> tuple[Query, ShardReader]:
        # What has been read so far stays behind. A worker reads what it needs for itself.
        return self._query, self._reader

    def __setstate__(self, state: tuple[Query, ShardReader]) -> None:
        self._open(*state)

    def _open(self, query: Query, reader: ShardReader) -> None:
        self._reader, self._query = reader, query
        self._index = functools.lru_cache(maxsize=8)(reader.index)
        self._lines = functools.lru_cache(maxsize=2)(lambda shard: reader.index(shard).lines())
        self._chosen = functools.lru_cache(maxsize=8)(query.numbers)
        self._last: tuple[tuple[range, bool], Blocks] | None = None
        self.url = reader.store.url
        self.tokenizer = reader.manifest.tokenizer

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the documents, wherever they lie and whichever filters chose them."""
        return (self._query.choice or self._reader.manifest).fingerprint

    @cached_property
    def num_tokens(self) -> int:
        """The tokens of all documents."""
        return sum(self._query.tokens.tolist())

    @property
    def name(self) -> str:
        """What summaries, errors and logs call it. Without `named`, that is its folder and its filter.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").select("tokens > 9").name
            'corpus, where tokens > 9'
        """
        return self._query.name or ", ".join(
            [self.url.rpartition("/")[2], *describe_steps(self._query.steps)]
        )

    @property
    def label_names(self) -> list[str] | None:
        """The classes of a corpus built with `kind="classify"` or `"tag"`, or None where there are none.

        A label in a batch is an index into this list. A view has all the classes of its corpus.

        Examples:
            >>> from tokenfeed.tools import build
            >>> records = [{"text": "Fine.", "label": "good"}, {"text": "Dull.", "label": "bad"}]
            >>> build(records, "moods/", tokenizer="openai-community/gpt2", kind="classify").label_names
            ['bad', 'good']
        """
        labels = self._reader.manifest.labels
        return list(labels.names) if labels and labels.names else None

    @property
    def documents(self) -> Ints:
        """Each document's number in the stored corpus, in rising order. A copy repeats its number."""
        numbers, starts = np.empty(len(self), np.int64), self._query.starts
        for shard in self._query.shards():
            first = self._reader.document_starts[shard]
            numbers[starts[shard] : starts[shard + 1]] = first + self._query.numbers(shard)
        return numbers

    def __repr__(self) -> str:
        kind = "Corpus, a view of" if self._query.choice else "Corpus"
        return f"<{kind} {self.url!r}: {len(self):,} documents, {self.num_tokens:,} tokens>"

    def __len__(self) -> int:
        return int(self._query.starts[-1])

    def __getitem__(self, document: int) -> Array:
        blocks, _, tokens = self._find(document, with_columns=False)
        return blocks.ids[tokens].copy()

    def __iter__(self) -> Iterator[Array]:
        for documents in scan(self._query):
            for start, stop in itertools.pairwise(documents.starts.tolist()):
                yield documents.ids[start:stop].copy()

    def select(
        self,
        where: str | None = None,
        *,
        documents: Iterable[int] | None = None,
        exclude: Iterable[int] | None = None,
        fraction: float | None = None,
        seed: int = 0,
        by: str | None = None,
    ) -> "Corpus":
        """A view of the documents that meet all the conditions given, in their stored order.

        Args:
            where: An SQL expression over the columns of `table`. Null is false. It needs the extra `sql`.
            documents: Numbers in the stored corpus. Only these are kept.
            exclude: Numbers in the stored corpus. These are left out.
            fraction: About this share is kept. With one seed, a smaller sample lies inside a larger one.
            seed: Decides the sample.
            by: A column. Documents with equal values in it are sampled together.

        Returns:
            The view. Its documents are worked out when they are first needed.

        Raises:
            UsageError: A column or a document does not exist, or `where` is not a condition, or could give
                other documents on another rank or day.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").select("document < 5", exclude=[1]).documents.tolist()
            [0, 2, 3, 4]
        """
        return view_from_query(self._query.select(where, documents, exclude, fraction, seed, by))

    def split(self, fraction: float, *, seed: int = 0, by: str | None = None) -> tuple["Corpus", "Corpus"]:
        """Two views that share no document and together have them all.

        Args:
            fraction: About this share of the documents is held out.
            seed: Decides the split.
            by: A column. Documents with equal values in it stay on one side, in every corpus.

        Returns:
            The rest, and the documents held out.

        Raises:
            UsageError: `fraction` is not from 0 to 1, or there is no such column.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> corpus = Corpus("corpus/")
            >>> train, valid = corpus.split(0.1)
            >>> len(train) + len(valid) == len(corpus)
            True
        """
        query = self._query
        rest, held = (query.then(query.sample("split", fraction, seed, by, side)) for side in (False, True))
        return view_from_query(rest), view_from_query(held)

    def repeat(self, weight: float | str | ArrayLike, *, seed: int = 0) -> "Corpus":
        """A view in which a document of weight w comes ⌊w⌋ or ⌈w⌉ times, and w times on average.

        `len` and `num_tokens` count the copies. A stream spreads them over the epoch, and `select` and
        `split` keep them together.

        Args:
            weight: One number for all documents, an SQL expression over the columns of `table`, or an array
                with a number for each document. SQL needs the extra `sql`.
            seed: Decides which weights are rounded up.

        Returns:
            The view.

        Raises:
            UsageError: A weight is negative, null or not a number, or a document would come more than 255
                times.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").repeat("CASE WHEN document < 2 THEN 3 ELSE 0 END").documents.tolist()
            [0, 0, 0, 1, 1, 1]
        """
        return view_from_query(self._query.repeat(weight, seed))

    def resample(
        self,
        by: str | Sequence[str],
        *,
        weights: Mapping[Any, Any] | None = None,
        temperature: float | None = None,
        tokens: int | None = None,
        max_repeats: float | None = None,
        seed: int = 0,
    ) -> "Corpus":
        """A view like that of `repeat`, in which each group has its share of the tokens to within a document.

        Args:
            by: The column or columns whose values make up to 100,000 groups. It needs the extra `arrow`.
            weights: Each group's share, by its value or a tuple of its values. They need not add up to 1. A
                group that is not named is left out.
            temperature: In place of `weights`: a group's share is proportional to its tokens to the power of
                1 / `temperature`.
            tokens: The tokens of the view. The default is as many as there are now.
            max_repeats: The most times that a group comes. What this cuts off goes to the other groups.
            seed: Decides which of a group's documents come once more than the others.

        Returns:
            The view.

        Raises:
            UsageError: No document has a group that is named, `max_repeats` leaves too few tokens, or a
                document would come more than 255 times.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> view = Corpus("corpus/").resample("input", temperature=3, tokens=50_000, max_repeats=4)
            >>> round(view.num_tokens, -3)
            50000
        """
        return view_from_query(self._query.resample(by, weights, temperature, tokens, max_repeats, seed))

    def named(self, name: str) -> "Corpus":
        """The same documents, with a name for summaries, errors and logs. No fingerprint or order changes.

        Args:
            name: Any text that is not empty.

        Returns:
            A new `Corpus`.

        Raises:
            UsageError: `name` is no such text.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").named("web").name
            'web'
        """
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f'A name is a text such as "web", not {name!r}.')
        query = copy.copy(self._query)
        query.name = name
        return view_from_query(query, self._reader)

    def table(self, columns: Sequence[str] | None = None) -> "Table":
        """Facts about the documents, with one row for each. It reads no tokens, and needs the extra `arrow`.

        Args:
            columns: Names, or None for all. Every corpus has `document` (the number in the stored corpus),
                `tokens`, `input` and `line`. Others come from `build(keep=...)` and `annotate`.

        Returns:
            A `pyarrow.Table`.

        Raises:
            UsageError: There is no such column.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").select(documents=[2, 5]).table(["document"]).to_pydict()
            {'document': [2, 5]}
        """
        reader, shards = self._reader, self._query.shards()
        given = column_types(reader.manifest) if columns is None else columns
        names = [given] if isinstance(given, str) else list(given)
        require_columns(reader, names)
        return self._query.rows(shards, names) if shards else empty_table(reader.manifest, names)

    def columns(self, document: int) -> dict[str, Any]:
        """What a document's blocks hold beside its ids: an array for each token column, else one value.

        These are what objectives read, such as a chat's loss mask. `table` has the columns that filters read.

        Args:
            document: Its number in this corpus or view.

        Returns:
            The values, by name. A corpus of plain text has none.

        Raises:
            IndexError: There is no such document.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").columns(0)
            {}
        """
        blocks, segment, tokens = self._find(document, with_columns=True)
        per_token = {name: values[tokens].copy() for name, values in blocks.token_columns.items()}
        return per_token | {name: values.item(segment) for name, values in blocks.document_columns.items()}

    def origin(self, document: int) -> Origin:
        """The input and line that a document was made from.

        Args:
            document: Its number in this corpus or view.

        Returns:
            A named tuple of `input` and `line`.

        Raises:
            IndexError: There is no such document.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").origin(2).line
            3
        """
        shard, number = self._locate(document)
        manifest = self._reader.manifest
        entry = manifest.shards[shard]
        source = manifest.provenance.inputs[entry.input_base + int(self._index(shard).input[number])]
        return Origin(source.name, entry.line_base + int(self._lines(shard)[number]))

    def load_tokenizer(self) -> "Tokenizer":
        """The `tokenizers.Tokenizer` that made the ids. For SentencePiece and tiktoken, it only decodes.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").load_tokenizer().decode([15496, 995])
            'Hello world'
        """
        from tokenizers import Tokenizer

        data = self._reader.read_checked(self.tokenizer.file, self.tokenizer.digest)
        tokenizer: Tokenizer = Tokenizer.from_str(data.decode())
        return tokenizer

    def to_hf_dataset(self) -> "Dataset":
        """A `datasets.Dataset` with each document's `input_ids`, as TRL's `SFTTrainer` takes it.

        A corpus with a loss mask also gives the mask as `assistant_masks`, and `labels` that are -100 where
        it is 0. The rows are written once to the `datasets` cache folder, and mapped from there.

        Raises:
            UsageError: The extra `datasets` is not installed, this is a view of no documents, or the
                records are of the kind seq2seq or preference.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").to_hf_dataset().column_names
            ['input_ids']
        """
        if not len(self):
            raise UsageError(f"No document of {self.url} is chosen, so there is no dataset to make.")
        try:
            from .hf_dataset import to_hf_dataset
        except ModuleNotFoundError as error:
            advice = "Run `pip install 'tokenfeed[datasets]'`."
            raise UsageError(f"to_hf_dataset needs {error.name}. {advice}") from None
        return to_hf_dataset(self._query)

    def verify(self) -> None:
        """Read every byte of the stored corpus.

        Raises:
            DataError: With a line for each file that is damaged or missing.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> Corpus("corpus/").verify()
        """
        verify_corpus(self._reader)

    def _locate(self, document: int) -> tuple[int, int]:
        """A document's shard, and its number among all the documents stored there."""
        document = operator.index(document)
        if not -len(self) <= document < len(self):
            name = f"this view of {self.url}" if self._query.choice else self.url
            raise IndexError(f"There is no document {document:,}: {name} has {len(self):,}.")
        document %= len(self)
        shard = int(owner_of(self._query.starts, document))
        number = document - int(self._query.starts[shard])
        return shard, int(self._chosen(shard)[number]) if self._query.choice else number

    def _find(self, document: int, with_columns: bool) -> tuple[Blocks, int, slice]:
        """The blocks that hold a document, its first segment in them, and its tokens."""
        shard, number = self._locate(document)
        held = self._index(shard).blocks_of(number)
        base = int(self._reader.block_starts[shard])
        blocks = self._read(range(base + held.start, base + held.stop), with_columns)
        segment = number - int(blocks.document[0])
        start = int(blocks.starts[segment])
        return blocks, segment, slice(start, start + int(blocks.length[segment]))

    def _read(self, numbers: range, with_columns: bool) -> Blocks:
        # Documents read in order mostly share a block with the one before.
        last = self._last
        if last is None or last[0] != (numbers, with_columns):
            payloads = decompress(self._reader.fetch(np.array(numbers, np.int64)))
            wanted = self._reader.manifest.columns if with_columns else []
            last = self._last = (numbers, with_columns), parse_blocks(payloads, wanted)
        return last[1]


def reader_of(corpus: Corpus) -> ShardReader:
    """The store, manifest and blocks behind a corpus, for the rest of tokenfeed. Not public."""
    return corpus._reader


def query_of(corpus: Corpus) -> Query:
    """Which documents of each shard a corpus or view has."""
    return corpus._query


def choice_of(corpus: Corpus) -> Choice | None:
    """The documents of a view. None for a whole corpus, and for a view that has every document."""
    return corpus._query.choice


def whole_of(corpus: Corpus) -> Corpus:
    """The stored corpus that a view chooses from, for looking up documents by their stored numbers."""
    return view_from_query(Query(corpus._reader)) if corpus._query.steps else corpus


def view_of(corpus: Corpus, masks: Callable[[int], Array | None]) -> Corpus:
    """The documents of `corpus` for which `masks(shard)` is true. None stands for none of that shard.

    A mask has a value for every document that the shard stores. `masks` is called now, once for each shard.
    """
    totals = np.diff(corpus._reader.document_starts)
    bitmaps = []
    for shard, total in enumerate(totals.tolist()):
        mask = masks(shard)
        if mask is not None and len(mask) != total:
            raise ValueError(f"shard {shard} has {total} documents, and its mask has {len(mask)}")
        bitmaps.append(Bitmap() if mask is None else Bitmap.of(mask))
    return view_by(corpus, Among(Bitmaps.of(totals, bitmaps)))


def with_cache(corpus: Corpus, cache: CacheDir | None) -> Corpus:
    """The same documents, read through `cache`. A corpus that is local or has a cache stays as it is."""
    reader = corpus._reader
    if cache is None or reader.cache or not reader.store.remote:
        return corpus
    return view_from_query(corpus._query, ShardReader(reader.store, reader.manifest, cache))


def view_by(corpus: Corpus, step: Step) -> Corpus:
    """The documents of `corpus` that pass a step. They keep its name, and are chosen on first use."""
    return view_from_query(corpus._query.then(step)).named(corpus.name)


def reopened(corpus: Corpus) -> Corpus:
    """The same documents, with the columns that the stored corpus has by now."""
    corpus._query.refuse_copies("annotate")
    store, choice = corpus._reader.store, corpus._query.choice
    fresh = view_from_query(Query(ShardReader(store, read_manifest(store), corpus._reader.cache)))
    if fresh.fingerprint != corpus._reader.manifest.fingerprint:
        raise DataError(f"{corpus.url} has been changed by a build since it was opened. Open it again.")
    if choice is None:
        return fresh
    # Each sample is salted with the number of samples before it. Samples that keep every document preserve
    # that count. Without them, a second split would repeat the first.
    samples = [each for each in corpus._query.steps if isinstance(each, Sample)]
    placeholders = (dataclasses.replace(each, fraction=1.0, inside=True) for each in samples)
    return view_from_query(view_of(fresh, choice.mask)._query.then(*placeholders)).named(corpus.name)


def save_view(corpus: Corpus) -> list[str]:
    """Store a view's choice with its corpus, so that no rank works it out. Returns the files' names."""
    return corpus._query.save()


def view_from_query(query: Query, reader: ShardReader | None = None) -> Corpus:
    """The documents of a query. They are read through `reader`, which by default is the query's own."""
    view = Corpus.__new__(Corpus)
    view._open(query, reader or query.reader)
    return view
