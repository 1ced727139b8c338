"""One bit for each document of a corpus, compressed shard by shard."""

import base64
import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
import zstandard

from ..arrays import FRAME_ERRORS, Array, Ints, starts_of
from ..errors import DataError
from ..format.manifest import digest
from ..lazy import Memo
from ..storage.cache import user_cache
from ..storage.store import Range, Store

# Up to this size the bits travel inside a pickle. Larger ones go through the cache folder.
_PICKLED_BYTES = 1 << 18
# Up to this size one request fetches the bits of all shards.
_FETCHED_WHOLE_BYTES = 4 << 20
# Unpacked bitmaps are dropped past this size, which holds those of two billion documents.
_UNPACKED_BYTES = 256 << 20


class Bitmap(NamedTuple):
    """The bits of one shard: how many are set, their hash, and the bits themselves as a zstd frame.

    Where none or all are set, the count says everything, so `hash` is 0 and `frame` is empty.
    """

    documents: int = 0
    hash: int = 0
    frame: bytes = b""

    @staticmethod
    def of(mask: Array) -> "Bitmap":
        documents = int(np.count_nonzero(mask))
        if documents in (0, len(mask)):
            return Bitmap(documents)
        bits = np.packbits(mask).tobytes()
        return Bitmap(documents, _hash(bits), zstandard.compress(bits))


def layers_of(counts: Array) -> list[Bitmap]:
    """A count for each document of a shard, as bits. Layer k has the documents with more than k copies."""
    return [Bitmap.of(counts > layer) for layer in range(int(counts.max(initial=1)))]


def _hash(bits: bytes) -> int:
    return xxhash.xxh3_64_intdigest(bits) >> 1


class Bitmaps:
    """The bitmaps of all shards. Those that are stored in a file are fetched when first needed.

    Args:
        totals: The number of documents that each shard stores.
        header: For each shard, the number of `documents` whose bit is set, the hash of its bits (`hashes`)
            and the size of its zstd frame (`sizes`). `file` is the hash of all the frames, end to end.
        frames: Those frames, or None if they are in a file.
    """

    def __init__(self, totals: Ints, header: dict[str, Array], frames: bytes | None = None) -> None:
        self.header = {name: header[name] for name in ("documents", "hashes", "sizes", "file")}
        self.documents: Ints = header["documents"].astype(np.int64)
        #: Where to look for the file, beside the cache folder.
        self.stores: list[Store] = []
        #: Works out a shard's mask again, if the file has been lost.
        self.recompute: Callable[[int], Array] | None = None
        self._totals = totals
        self._frames = frames
        self._starts = starts_of(header["sizes"])
        self._file = f"plans/view-{header['file'].tobytes().hex()}.bits"
        self._unpacked = Memo[int, Array](_UNPACKED_BYTES)

    @staticmethod
    def of(totals: Ints, bitmaps: Sequence[Bitmap]) -> "Bitmaps":
        frames = b"".join(each.frame for each in bitmaps)
        header: dict[str, Array] = {
            "documents": np.array([each.documents for each in bitmaps], np.int64),
            "hashes": np.array([each.hash for each in bitmaps], np.int64),
            "sizes": np.array([len(each.frame) for each in bitmaps], np.int64),
            "file": np.frombuffer(bytes.fromhex(digest(frames)), np.uint8),
        }
        return Bitmaps(totals, header, frames)

    @staticmethod
    def of_layers(totals: Ints, layers: Sequence[Sequence[Bitmap]]) -> "Bitmaps":
        """From each shard's `layers_of`: the first layer of all shards, then the second, and so on."""
        by_layer = list(itertools.zip_longest(*layers, fillvalue=Bitmap()))
        return Bitmaps.of(np.tile(totals, len(by_layer)), list(itertools.chain(*by_layer)))

    def texts(self) -> dict[str, str]:
        """For JSON: the frame of each shard that has a bit set, in base64. It is "" where all are set."""
        shards = np.flatnonzero(self.documents).tolist()
        masks = (Bitmap.of(self.mask(shard)).frame for shard in shards)
        return {str(at): base64.b64encode(frame).decode() for at, frame in zip(shards, masks, strict=True)}

    @staticmethod
    def from_texts(totals: Ints, texts: dict[str, str]) -> "Bitmaps":
        bitmaps = [Bitmap()] * len(totals)
        # The corpus may be an earlier form, without the later shards.
        for shard, text in ((at, text) for at, text in texts.items() if int(at) < len(totals)):
            total, frame = int(totals[int(shard)]), io.BytesIO(base64.b64decode(text))
            bits = zstandard.ZstdDecompressor().stream_reader(frame).read(total // 8 + 1)
            mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=total) if text else np.ones(total, bool)
            bitmaps[int(shard)] = Bitmap.of(mask)
        return Bitmaps.of(totals, bitmaps)

    def __reduce__(self) -> tuple[Any, ...]:
        frames, cache = self._frames, user_cache()
        if frames is not None and len(frames) > _PICKLED_BYTES:
            with contextlib.suppress(DataError):
                if not cache.exists(self._file):
                    self.save(cache)
                frames = None
        return (
            Bitmaps,
            (self._totals, self.header, frames),
            {"stores": self.stores, "recompute": self.recompute},
        )

    def digest(self) -> str:
        """A hash of the bits alone, whatever compressed them."""
        return digest(b"".join(self.header[name].astype("<i8").tobytes() for name in ("documents", "hashes")))

    def mask(self, shard: int, first: int = 0, stop: int | None = None) -> Array:
        """A new boolean array for the documents `first` to `stop` of a shard."""
        total = int(self._totals[shard])
        stop = total if stop is None else min(stop, total)
        if self.documents[shard] in (0, total):
            return np.full(stop - first, bool(self.documents[shard]))
        bits = self._unpacked.get(shard)
        if bits is None:
            bits = self._load([shard])[0]
        return np.unpackbits(bits[first >> 3 : (stop + 7) >> 3])[first & 7 :][: stop - first].view(bool)

    def counts(self, shard: int, shards: int) -> Array:
        """For each document of a shard, in how many layers its bit is set. A layer has so many `shards`."""
        counts = self.mask(shard).view(np.uint8)
        for layer in range(shard + shards, len(self.documents), shards):
            if self.documents[layer]:
                counts += self.mask(layer)
        return counts

    def fetch(self, shards: Iterable[int]) -> None:
        """Get the bits of these shards ready for `mask`, with all reads in flight together."""
        sizes = self.header["sizes"]
        wanted = {int(shard) for shard in shards if sizes[shard] and self._unpacked.get(shard) is None}
        if wanted:
            self._load(sorted(wanted))

    def save(self, store: Store) -> None:
        if self._starts[-1]:
            frames = self._frames or self._read([range(self._starts[-1])])[0]
            if bytes.fromhex(digest(frames)) != self.header["file"].tobytes():
                raise self._lost()
            store.write(self._file, frames)

    def _load(self, shards: list[int]) -> list[Array]:
        if self._frames is None and self._starts[-1] <= _FETCHED_WHOLE_BYTES:
            self._frames = self._read([range(self._starts[-1])])[0] or None
        frames = self._read([range(*self._starts[shard : shard + 2]) for shard in shards])
        found = [self._checked(shard, frame) for shard, frame in zip(shards, frames, strict=True)]
        self._unpacked.put_all(dict(zip(shards, found, strict=True)), sum(map(len, found)))
        return found

    def _read(self, spans: list[range]) -> list[bytes]:
        """These bytes of the file. They are empty if no store has them."""
        if self._frames is not None:
            return [self._frames[span.start : span.stop] for span in spans]
        for store in (user_cache(), *self.stores):
            with contextlib.suppress(DataError):
                return store.read_ranges([Range(self._file, span.start, len(span)) for span in spans])
        return [b""] * len(spans)

    def _checked(self, shard: int, frame: bytes) -> Array:
        """Decompress a shard's bits. If they are missing or damaged, work them out again where possible."""
        expected, bits = int(self.header["hashes"][shard]), b""
        with contextlib.suppress(*FRAME_ERRORS):
            bits = zstandard.decompress(frame)
        if _hash(bits) != expected and self.recompute:
            bits = np.packbits(self.recompute(shard)).tobytes()
        if _hash(bits) != expected:
            raise self._lost()
        return np.frombuffer(bits, np.uint8)

    def _lost(self) -> DataError:
        folders = " and ".join(store.path("plans") for store in (user_cache(), *self.stores))
        return DataError(
            f"{self._file} holds a view's documents, and is missing or damaged. "
            f"Delete the files view-* in {folders}, and select the documents again."
        )
