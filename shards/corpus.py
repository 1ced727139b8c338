"""A built corpus, as a sequence of documents."""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .arrays import Array, owner_of
from .block import Blocks, parse_blocks
from .errors import UsageError
from .manifest import read_manifest
from .opening import open_store
from .reader import ShardReader, decompress
from .scan import scan
from .store import Location
from .verify import verify_corpus

if TYPE_CHECKING:
    from datasets import Dataset
    from tokenizers import Tokenizer


class Origin(NamedTuple):
    """Where a document came from. `line` counts from 1, and is the row in inputs that have no lines."""

    input: str
    line: int


class Corpus:
    """The documents of a corpus, in input order. Opening one reads only its manifest.

    `corpus[i]` is a numpy array of ids, special tokens included. Damage raises a `DataError`.
    """

    def __init__(self, location: Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
        store = open_store(location, storage_options)
        self.__setstate__({"reader": ShardReader(store, read_manifest(store))})

    def __getstate__(self) -> dict[str, ShardReader]:
        return {"reader": self._reader}

    def __setstate__(self, state: dict[str, ShardReader]) -> None:
        self._reader = reader = state["reader"]
        self._index = functools.lru_cache(maxsize=8)(reader.index)
        self._lines = functools.lru_cache(maxsize=2)(lambda shard: reader.index(shard).lines())
        self._last: tuple[tuple[range, bool], Blocks] | None = None
        self.url = reader.store.url
        self.fingerprint = reader.manifest.fingerprint
        self.tokenizer = reader.manifest.tokenizer
        self.num_tokens = sum(shard.tokens for shard in reader.manifest.shards)

    def __repr__(self) -> str:
        return f"<Corpus {self.url!r}: {len(self):,} documents, {self.num_tokens:,} tokens>"

    def __len__(self) -> int:
        return int(self._reader.document_starts[-1])

    def __getitem__(self, document: int) -> Array:
        blocks, _, tokens = self._find(document, with_columns=False)
        return blocks.ids[tokens].copy()

    def __iter__(self) -> Iterator[Array]:
        for starts, ids, _ in scan(self._reader):
            for start, stop in itertools.pairwise(starts.tolist()):
                yield ids[start:stop].copy()

    def columns(self, document: int) -> dict[str, Any]:
        """What is stored beside a document's ids: an array for each token column, a value for the others."""
        blocks, part, tokens = self._find(document, with_columns=True)
        per_token = {name: values[tokens].copy() for name, values in blocks.token_columns.items()}
        return per_token | {name: values.item(part) for name, values in blocks.document_columns.items()}

    def origin(self, document: int) -> Origin:
        """The input and line that a document was made from."""
        shard, number = self._locate(document)
        manifest = self._reader.manifest
        entry = manifest.shards[shard]
        source = manifest.provenance.inputs[entry.input_base + int(self._index(shard).input[number])]
        return Origin(source.name, entry.line_base + int(self._lines(shard)[number]))

    def load_tokenizer(self) -> "Tokenizer":
        """The `tokenizers.Tokenizer` that made the ids."""
        from tokenizers import Tokenizer

        data = self._reader.read_checked(self.tokenizer.file, self.tokenizer.digest)
        tokenizer: Tokenizer = Tokenizer.from_str(data.decode())
        return tokenizer

    def to_hf_dataset(self) -> "Dataset":
        """A `datasets.Dataset` with each document's `input_ids`, as TRL's `SFTTrainer` takes it.

        A corpus with a loss mask also gives the mask as `assistant_masks`, and `labels` that are -100 where
        it is 0. The rows are written once to the `datasets` cache folder, and mapped from there.
        """
        try:
            from .hf_dataset import to_hf_dataset
        except ModuleNotFoundError as error:
            raise UsageError(
                f"to_hf_dataset needs {error.name}. Run `pip install 'tokenfeed[datasets]'`."
            ) from None
        return to_hf_dataset(self._reader)

    def verify(self) -> None:
        """Read every byte of the corpus. Raises one `DataError` that lists each damaged or missing file."""
        verify_corpus(self._reader)

    def _locate(self, document: int) -> tuple[int, int]:
        """A document's shard, and its number there."""
        document = operator.index(document)
        if not -len(self) <= document < len(self):
            raise IndexError(f"There is no document {document:,}: {self.url} has {len(self):,}.")
        document %= len(self)
        shard = int(owner_of(self._reader.document_starts, document))
        return shard, document - int(self._reader.document_starts[shard])

    def _find(self, document: int, with_columns: bool) -> tuple[Blocks, int, slice]:
        """The blocks that hold a document, its first part in them, and its tokens."""
        shard, number = self._locate(document)
        held = self._index(shard).blocks_of(number)
        base = int(self._reader.block_starts[shard])
        blocks = self._read(range(base + held.start, base + held.stop), with_columns)
        part = number - int(blocks.document[0])
        start = int(blocks.starts[part])
        return blocks, part, slice(start, start + int(blocks.length[part]))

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
