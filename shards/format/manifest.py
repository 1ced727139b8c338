"""manifest.json: the one file that says what a corpus is."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import xxhash

from ..errors import DataError
from ..storage.store import MissingFileError, Store
from .tokenizer import Hash, TokenizerInfo

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_SEAL = b'"manifest_checksum":'


def digest(data: bytes) -> str:
    """The hash used throughout the format: XXH3-128, in hex."""
    return xxhash.xxh3_128_hexdigest(data)


class Column(msgspec.Struct, frozen=True):
    """Values stored beside the ids. `dtype` is a numpy name, or "text" for one string a document."""

    name: str
    per: Literal["token", "document"]
    dtype: str


#: 1 where a token is a label. In a corpus without this column, every token is.
LOSS_MASK = Column("loss_mask", "token", "uint8")


class Annotation(msgspec.Struct, frozen=True):
    """A column of `corpus.table`. Unlike a `Column`, it lies outside the blocks, in Parquet files."""

    name: str
    #: An Arrow type such as "float64", or "list<TYPE>". Values in a file are cast to it when they are read.
    type: str
    #: The index, in each shard's `annotations`, of the file that has this column.
    file: int = msgspec.field(name="slot")


class Ancestors(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where the documents of a stored view, or of merged corpora, came from."""

    #: The fingerprints of the corpora that they were copied from.
    parents: list[str]
    #: The fingerprints of the corpora that were first built from their text.
    roots: list[str]
    #: For each seed, how many splits chose the documents. A split of the copy goes on counting from there, so
    #: that it does not repeat one of them.
    splits: dict[str, int] = {}
    #: If the copy replaced one of its own parents, a hash of each step of the selection that made it.
    selection: list[str] = []
    #: For each root that had been appended to: the documents and the fingerprint that it had before each
    #: append. A document can then be recognised in a copy of one of those earlier corpora.
    prefixes: dict[str, list[tuple[int, str]]] = {}


class Labels(msgspec.Struct, frozen=True):
    """What the labels of a corpus of the kind "classify" or "tag" mean."""

    #: Whether a record has one class, any number of them, a number, or a class for each word.
    problem: Literal["single", "multi", "regression", "tags"]
    #: The classes. Each one's number is its index here.
    names: list[str]
    #: Whether `label_names` or a `ClassLabel` gave the names. Otherwise they are those found, sorted.
    declared: bool
    #: Which documents have a label. A copy that chose from a partly labelled corpus may say "some" for all.
    labelled: Literal["all", "some", "none"]


def annotation_file(file_hash: str) -> str:
    return f"columns/{file_hash}.parquet"


def lineage_file(file_hash: str) -> str:
    return f"lineage/{file_hash}.zst"


def past_file(fingerprint: str) -> str:
    return f"past/{fingerprint}.json"


def hashes_file(file_hash: str) -> str:
    return f"hashes/{file_hash}.zst"


class Shard(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    #: The hash of the uncompressed blocks. Each block repeats it.
    id: Hash
    #: The hashes of the tar file and of its index, which name those files. Another zstd version gives
    #: the same id and other bytes, and a rebuild with it must not overwrite a file that is in use.
    checksum: Hash
    index: Hash
    size: int
    blocks: int
    documents: int
    tokens: int
    #: Added to the input and line numbers in the index. A task that starts in the middle of a file
    #: counts lines from its own start, and only the last step of the build knows how many came before.
    input_base: int = 0
    line_base: int = 0
    #: The hashes of its Parquet files. Where one is None, the columns of that file are null.
    annotations: tuple[Hash | None, ...] = ()
    #: The hash of the file with its documents' numbers in the ancestors, if they were copied from any.
    lineage: Hash | None = None
    #: The hash of the file that has a hash of each document. `split` uses those, so that duplicates stay on
    #: one side. In a shard without the file, it uses the documents' numbers.
    hashes: Hash | None = None

    def annotation_hash(self, file: int) -> str | None:
        return self.annotations[file] if file < len(self.annotations) else None

    def side_files(self) -> dict[str, str]:
        """The name and hash of each of its files other than the tar file and the index."""
        files = {annotation_file(each): each for each in self.annotations if each}
        files |= {hashes_file(self.hashes): self.hashes} if self.hashes else {}
        return files | ({lineage_file(self.lineage): self.lineage} if self.lineage else {})

    def files(self) -> set[str]:
        return {self.file, self.index_file, *self.side_files()}

    @property
    def file(self) -> str:
        return f"shards/{self.checksum}.tar"

    @property
    def index_file(self) -> str:
        return f"index/{self.index}.zst"


class RecordHashes(msgspec.Struct, frozen=True):
    """What an input held, whatever its name, format and compression. Each hash has 16 hex digits."""

    count: int
    #: The hashes of its first record, of all its records in order, and of their kept values.
    first: str
    all: str
    kept: str


class Input(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One source of records. `name` holds no credentials."""

    name: str
    size: int | None = None
    #: None for an input that was imported, or stored before version 0.3.0.
    records: RecordHashes | None = None


class Counts(msgspec.Struct, frozen=True, kw_only=True):
    """What became of the records: `read == stored + sum(skipped.values())`."""

    read: int
    stored: int
    skipped: dict[str, int] = {}
    #: Stored records that deserve a mention, by reason.
    noted: dict[str, int] = {}


class Provenance(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a corpus was made. A stream reads only its `kind`, to choose the default objective."""

    inputs: list[Input]
    options: dict[str, Any]
    counts: Counts
    #: Before version 0.3.0: a hash of the values that the first build kept, by which it is recognised.
    kept: str | None = None
    #: A hash of the tokenizer's chat template, if the build had no other.
    template: str | None = None
    #: Where the held-out documents went: a path from this corpus, or a full one on another kind of storage.
    holdout: str | None = None


class Manifest(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    format_version: int
    fingerprint: str
    dtype: Literal["uint16", "uint32"]
    block_tokens: int
    columns: list[Column]
    tokenizer: TokenizerInfo
    #: The hash of the table of block sizes.
    table: Hash
    provenance: Provenance
    annotations: tuple[Annotation, ...] = ()
    ancestors: Ancestors | None = None
    labels: Labels | None = None
    #: The fingerprint that the corpus had before each rewrite in place.
    past: tuple[Hash, ...] = ()
    shards: list[Shard]

    @property
    def table_file(self) -> str:
        return f"tables/{self.table}.zst"

    @property
    def kind(self) -> str:
        """The kind of record that the corpus was built from."""
        return str(self.provenance.options.get("kind", "text"))

    def files(self) -> set[str]:
        """Every file that the corpus needs."""
        of_shards = {name for shard in self.shards for name in shard.files()}
        return {MANIFEST, self.tokenizer.file, self.table_file, *of_shards}


def fingerprint_of(
    shards: Sequence[Shard], tokenizer: TokenizerInfo, block_tokens: int, labels: Labels | None = None
) -> str:
    """A hash of all that decides the batches. Paths and compression do not enter it."""
    facts = [
        block_tokens,
        [tokenizer.size, tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id, tokenizer.mask_id],
        [tokenizer.special_ids, tokenizer.first_position, tokenizer.token_types],
        [[shard.id, shard.blocks, shard.documents, shard.tokens] for shard in shards],
        *([[labels.problem, labels.names]] if labels else []),
    ]
    return digest(msgspec.json.encode(facts))


class _Versioned(msgspec.Struct):
    format_version: int


def read_manifest(store: Store, name: str = MANIFEST) -> Manifest:
    def is_intact(data: bytes) -> bool:
        # The version comes first, since a later format may seal its manifest in another way.
        try:
            version = msgspec.json.decode(data, type=_Versioned).format_version
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        if version > FORMAT_VERSION:
            raise DataError(
                f"{store.url} has format version {version}, and this tokenfeed reads up to version "
                f"{FORMAT_VERSION}. Upgrade tokenfeed."
            )
        return data == _sealed(data[: data.rfind(_SEAL)])

    try:
        data = store.read_intact(name, is_intact, "it was cut or changed, or tokenfeed did not write it")
        return msgspec.json.decode(data, type=Manifest)
    except MissingFileError:
        raise MissingFileError(
            f"{store.url} is not a corpus: it has no {MANIFEST}. "
            "Check the path, or run `tokenfeed build` to make or finish the corpus."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise store.damaged(name, str(error)) from None


def has_fingerprint(store: Store, fingerprint: str) -> bool:
    """Whether the manifest's first lines name this fingerprint. It spares parsing a large manifest."""
    return f'"fingerprint": "{fingerprint}"'.encode() in store.read(MANIFEST)[:200]


def write_manifest(store: Store, manifest: Manifest, name: str = MANIFEST) -> None:
    text = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
    store.write(name, _sealed(text.removesuffix(b"\n}") + b",\n "))


def _sealed(start: bytes) -> bytes:
    """End a manifest with the hash of all before it: one changed letter could turn off the loss mask."""
    return b'%s%s "%s"\n}\n' % (start, _SEAL, digest(start).encode())
