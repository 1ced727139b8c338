"""Where the documents of a stored view, or of merged corpora, came from."""

import numpy as np

from ..arrays import Array, Ints, dump_arrays, load_arrays, starts_of
from ..format.manifest import Ancestors, digest, lineage_file
from ..format.past import prefixes
from ..format.reader import ShardReader
from ..storage.store import Store
from .table import ShardTable


class Lineage:
    """Traces a corpus's documents back to their parents and roots.

    A parent is a corpus that documents were copied from. A root is the one first built from their text.
    """

    def __init__(self, reader: ShardReader) -> None:
        manifest = reader.manifest
        ancestors = manifest.ancestors or Ancestors(parents=[], roots=[])
        # Documents that were built or appended here have this corpus as their parent and root.
        itself = [manifest.fingerprint] * any(shard.lineage is None for shard in manifest.shards)
        #: The fingerprints of those corpora.
        self.parents, self.roots = ancestors.parents + itself, ancestors.roots + itself
        self._reader = reader

    def prefixes(self) -> dict[str, list[tuple[int, str]]]:
        """For each root that was appended to, the documents and fingerprint of each of its earlier forms."""
        manifest = self._reader.manifest
        earlier = [
            (sum(shard.documents for shard in each.shards), each.fingerprint) for each in prefixes(manifest)
        ]
        inherited = manifest.ancestors.prefixes if manifest.ancestors else {}
        return inherited | ({manifest.fingerprint: earlier} if earlier else {})

    def of_shard(self, shard: int, kind: str = "root") -> tuple[Ints, Ints]:
        """For each document of a shard: an index into `roots` or `parents`, and its number in that corpus."""
        file_hash = self._reader.manifest.shards[shard].lineage
        if file_hash is None:
            numbers = np.arange(*self._reader.document_starts[shard : shard + 2], dtype=np.int64)
            return np.full(len(numbers), len(self.roots if kind == "root" else self.parents) - 1), numbers
        arrays = load_arrays(self._reader.read_checked(lineage_file(file_hash), file_hash))
        steps = arrays[f"{kind}_step"].astype(np.int64)
        return arrays[kind].astype(np.int64), starts_of((steps >> 1) ^ -(steps & 1))[1:]


def lasting_hashes(table: ShardTable, lineage: Lineage) -> Array:
    """What a copy stores as a shard's hashes. A document that has none gets its number in its root."""
    stored = table.hashes()
    return lineage.of_shard(table.number)[1].astype(np.uint64) if stored is None else stored


def write_lineage(store: Store, parents: tuple[Ints, Ints], roots: tuple[Ints, Ints]) -> str:
    """Store one shard's lineage, given as `Lineage` returns it. Returns the file's hash."""
    arrays: dict[str, Array] = {}
    for kind, (corpora, numbers) in (("parent", parents), ("root", roots)):
        # The distances between numbers are small and compress well. The lowest bit holds the sign.
        steps = np.diff(numbers, prepend=0)
        arrays |= {kind: corpora, f"{kind}_step": (steps << 1) ^ (steps >> 63)}
    data = dump_arrays(arrays)
    store.write(lineage_file(digest(data)), data)
    return digest(data)
