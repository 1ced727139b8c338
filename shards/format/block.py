"""The bytes of a block. docs/format.md has the same layout as a table."""

import functools
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard

from ..arrays import FRAME_ERRORS, Array, Ints, starts_of
from ..errors import DataError
from .documents import Documents
from .manifest import LOSS_MASK, Column

BLOCK_TOKENS = 32_768

_MAGIC = b"TFB1"
# The label says where a block belongs. The shard's id is a hash of all that follows the labels.
_LABEL = struct.Struct("<4sI16s")
_HEADER = struct.Struct("<QQQIIII")
_ARRAYS_AT = _LABEL.size + _HEADER.size
LABEL_SIZE = _LABEL.size

#: An uncompressed block.
Payload = bytes | memoryview


class Extent(NamedTuple):
    """What a block holds: `count` documents from number `first`, the first of them from token `offset`."""

    first: int
    count: int  # type: ignore[assignment]
    offset: int
    tokens: int


def label(shard_id: str, number: int) -> bytes:
    return _LABEL.pack(_MAGIC, number, bytes.fromhex(shard_id))


def encode_block(
    documents: Documents, extent: Extent, at: int, number_in_shard: int, dtype: str, columns: Sequence[Column]
) -> bytes:
    """A block without its label. Its ids start at `documents.ids[at]`."""
    held = slice(extent.first, extent.first + extent.count)
    tokens = slice(at, at + extent.tokens)
    lengths = documents.lengths[held].copy()
    full_length = int(lengths[0])
    lengths[0] = extent.tokens - lengths[1:].sum()
    directory = msgspec.json.encode(columns) if columns else b""
    header = number_in_shard, extent.offset, full_length, extent.count, extent.tokens
    fields = [
        _HEADER.pack(*header, np.dtype(dtype).itemsize, len(directory)),
        *(_raw(values, "uint32") for values in (lengths, documents.prefix[held], documents.suffix[held])),
        _raw(documents.ids[tokens], dtype),
        directory,
    ]
    for column in columns:
        if column.per == "token":
            fields.append(_raw(documents.token_columns[column.name][tokens], column.dtype))
        elif column.dtype != "text":
            fields.append(_raw(documents.document_columns[column.name][held], column.dtype))
        else:
            texts = [text.encode() for text in documents.document_columns[column.name][held]]
            if extent.offset:
                texts[0] = b""
            fields += [_raw(np.array([len(text) for text in texts]), "uint64"), *texts]
    return b"".join(fields)


@functools.cache
def _stored(dtype: str) -> np.dtype[Any]:
    return np.dtype(dtype).newbyteorder("<")


def _raw(values: Array, dtype: str) -> bytes:
    return values.astype(_stored(dtype), copy=False).tobytes()


@dataclass(frozen=True, slots=True)
class Blocks:
    """`b` decoded blocks, joined. Each of their `n` segments is a document, or a stretch of a long one."""

    #: (b,) the number of segments in each block.
    counts: Ints
    #: (n,) each segment's document, counted from the start of its shard.
    document: Ints
    #: (n,) each: a segment holds the tokens from `offset` to `stop` of its document.
    offset: Ints
    stop: Ints
    #: (n,) each: the length, prefix and suffix of the whole document.
    length: Ints
    prefix: Ints
    suffix: Ints
    #: (n + 1,) where each segment starts in `ids` and in the token columns.
    starts: Ints
    ids: Array
    token_columns: dict[str, Array]
    document_columns: dict[str, Array]


def parse_blocks(payloads: Sequence[Payload], wanted: Sequence[Column] = ()) -> Blocks:
    """Decode uncompressed blocks and join them, with the `wanted` columns and in their widest id type.

    For speed, the loop runs once for each block, and all work on documents is left to numpy.
    """
    headers = []
    sizes, prefixes, suffixes, ids = [], [], [], []
    found: list[list[Array]] = [[] for _ in wanted]
    for payload in payloads:
        header = _HEADER.unpack_from(payload, _LABEL.size)
        headers.append(header)
        count, tokens, id_bytes = header[3:6]
        view = memoryview(payload)[_ARRAYS_AT:]
        sizes.append(view[: 4 * count])
        prefixes.append(view[4 * count : 8 * count])
        suffixes.append(view[8 * count : 12 * count])
        ids.append(view[12 * count : 12 * count + id_bytes * tokens])
        if wanted:
            for into, values in zip(found, _read_columns(payload, wanted), strict=True):
                into.append(values)

    first_document, first_offset, first_length, counts, _, id_sizes, _ = np.array(headers, np.int64).T
    if (widest := id_sizes.max()) > id_sizes.min():
        # Added tokens have taken one corpus's vocabulary past 16 bits.
        narrow = zip(ids, id_sizes, strict=True)
        ids = [np.frombuffer(raw, f"<u{size}").astype(f"<u{widest}").data for raw, size in narrow]
    joined = map(b"".join, (sizes, prefixes, suffixes))
    size, prefix, suffix = (np.frombuffer(each, "<u4").astype(np.int64) for each in joined)
    firsts = starts_of(counts)[:-1]
    offset = np.zeros_like(size)
    offset[firsts] = first_offset
    length = size.copy()
    length[firsts] = first_length
    columns = [(column, np.concatenate(each)) for column, each in zip(wanted, found, strict=True)]
    return Blocks(
        counts=counts,
        document=np.arange(len(size)) + np.repeat(first_document - firsts, counts),
        offset=offset,
        stop=offset + size,
        length=length,
        prefix=prefix,
        suffix=suffix,
        starts=starts_of(size),
        ids=np.frombuffer(b"".join(ids), f"<u{widest}"),
        token_columns={column.name: values for column, values in columns if column.per == "token"},
        document_columns={column.name: values for column, values in columns if column.per == "document"},
    )


def _directory(payload: Payload) -> tuple[tuple[Column, ...], int]:
    """A block's columns, and the byte where the first one starts."""
    count, tokens, id_bytes, size = _HEADER.unpack_from(payload, _LABEL.size)[3:]
    at = _ARRAYS_AT + 12 * count + id_bytes * tokens
    return _parse_directory(bytes(payload[at : at + size])), at + size


@functools.lru_cache(maxsize=64)
def _parse_directory(data: bytes) -> tuple[Column, ...]:
    return msgspec.json.decode(data, type=tuple[Column, ...]) if data else ()


def _read_columns(payload: Payload, wanted: Sequence[Column]) -> list[Array]:
    count, tokens = _HEADER.unpack_from(payload, _LABEL.size)[3:5]
    columns, at = _directory(payload)
    found: dict[Column, Array] = {}
    for column in columns:
        dtype = _stored("uint64" if column.dtype == "text" else column.dtype)
        values = np.frombuffer(payload, dtype, tokens if column.per == "token" else count, at)
        at += values.nbytes
        if column.dtype == "text":
            bounds = at + starts_of(values)
            at = int(bounds[-1])
            if (as_bytes := Column(column.name, column.per, "bytes")) in wanted:
                found[as_bytes] = _padded_texts(payload, bounds)
            if column in wanted:
                ends = bounds.tolist()
                texts = [str(payload[ends[i] : ends[i + 1]], "utf-8") for i in range(count)]
                values = np.array(texts, object)
        found[column] = values
    if LOSS_MASK in wanted and LOSS_MASK not in found:
        found[LOSS_MASK] = np.ones(tokens, np.uint8)
    return [found[column] for column in wanted]


def _padded_texts(payload: Payload, bounds: Ints) -> Array:
    """The texts between `bounds` as one numpy array of bytes, padded with zeros to the longest one's size."""
    sizes = np.diff(bounds)
    grid = np.zeros((len(sizes), max(sizes.max(), 1)), np.uint8)
    grid[np.arange(grid.shape[1]) < sizes[:, None]] = np.frombuffer(payload, np.uint8)[bounds[0] : bounds[-1]]
    return grid.view(f"S{grid.shape[1]}").ravel()


def decode_block(key: str, data: bytes) -> list[dict[str, Any]] | None:
    """A handler for `webdataset`'s `.decode()`. It turns the `block` member into a list of segments.

    Args:
        key: The member's name or extension.
        data: The member's bytes.

    Returns:
        None for any other member, or else a dict for each segment. It has `ids`, `document` (its number in
        the shard), `offset`, `length` (of the whole document), `prefix`, `suffix`, and an entry for each
        column. A document longer than a block comes in several segments.

    Raises:
        DataError: If the block is damaged, or in a newer format.

    Examples:
        >>> import glob, webdataset
        >>> from tokenfeed.shards import decode_block
        >>> shards = webdataset.WebDataset(sorted(glob.glob("corpus/shards/*.tar")), shardshuffle=False)
        >>> next(iter(shards.decode(decode_block)))["block"][0]["document"]
        0
    """
    if key.rpartition(".")[2] != "block":
        return None
    try:
        payload = zstandard.ZstdDecompressor().decompress(data)
    except FRAME_ERRORS as error:
        raise DataError(f"A block is damaged ({error}). Run `tokenfeed verify` to find its shard.") from None
    if not payload.startswith(_MAGIC):
        raise DataError("A `.block` member is not in a format that this tokenfeed reads. Upgrade tokenfeed.")
    blocks = parse_blocks([payload], _directory(payload)[0])
    numbers = {name: getattr(blocks, name) for name in ("document", "offset", "length", "prefix", "suffix")}
    per_segment = {name: values.tolist() for name, values in (numbers | blocks.document_columns).items()}
    per_token = {"ids": blocks.ids, **blocks.token_columns}
    return [
        {name: values[segment] for name, values in per_segment.items()}
        | {name: values[start:stop] for name, values in per_token.items()}
        for segment, (start, stop) in enumerate(itertools.pairwise(blocks.starts))
    ]
