"""Recognising inputs that a corpus holds already: in a build that is run again, and in an append."""

import contextlib
import functools
import posixpath
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ...shards import DataError
from ...shards.advice import option
from ...shards.format.manifest import Manifest, RecordHashes, digest
from ...shards.format.reader import ShardReader
from ...shards.format.tokenizer import tokenizer_difference
from ...shards.storage.cache import user_cache
from ...shards.storage.store import Store
from ..inputs import File, Reading, Source, some_of
from ..tokenizing import ResolvedTokenizer
from .options import describe_changes
from .recognising import Match, hashes_of_input, match_input
from .running import map_inputs
from .tally import Tally, stored_tallies
from .tasks import BuildRecipe
from .workers import WorkerSet

#: The manifest of the corpus, then that of any holdout. None stands for one that does not exist yet.
Manifests = Sequence[Manifest | None]


class Receipts:
    """Notes in the user's cache that say "this file, read with these settings, is in this corpus".

    A receipt saves reading an unchanged file again just to recognise it. It names the file's path and
    modification time, which the manifest must not, since a build gives the same bytes on every machine.
    """

    def __init__(self, settings: Any, reading: Reading) -> None:
        self._limits = [reading.strict, reading.max_record_bytes]
        self._settings = digest(msgspec.json.encode(settings))

    def of(self, source: Source) -> str | None:
        """The receipt that says "the corpus holds this input". None if only its content can identify it."""
        if isinstance(source, File) and source.stamp:
            return digest(ascii([self._settings, source.location, source.stamp]).encode())
        return None

    def of_build(self, sources: Sequence[Source]) -> str | None:
        """The receipt that says "the corpus begins with these inputs, in this order"."""
        receipts = list(map(self.of, sources))
        return digest(ascii([self._limits, receipts]).encode()) if all(receipts) else None

    def load(self, manifests: Manifests) -> set[str]:
        try:
            return set(user_cache().read(_receipts_file(manifests)).decode(errors="replace").split())
        except DataError:
            return set()

    def save(self, manifests: Manifests, receipts: Iterable[str | None]) -> None:
        """Add to the receipts of these corpora. Without a cache that can be written, they are just lost."""
        if new := set(filter(None, receipts)):
            with contextlib.suppress(DataError):
                user_cache().write(_receipts_file(manifests), " ".join(new | self.load(manifests)).encode())


def _receipts_file(manifests: Manifests) -> str:
    return f"receipts/{'-'.join(each.fingerprint if each else 'none' for each in manifests)}"


def option_changes(manifest: Manifest, options: dict[str, Any]) -> list[str]:
    """How `options` differ from those of the build that began a corpus."""
    old, new = manifest.provenance.options, msgspec.json.decode(msgspec.json.encode(options))
    return describe_changes(old, new, (name for name in old | new if name != "appended"))


def tokenizer_change(store: Store, manifest: Manifest, tokenizer: ResolvedTokenizer) -> str | None:
    """How `tokenizer` differs from a corpus's, as the rest of a sentence whose subject is the corpus."""
    old, new = manifest.tokenizer, tokenizer.info
    difference = tokenizer_difference(old, new, lambda: (store.read(old.file), tokenizer.json))
    return difference and f"was built with the tokenizer {old.name}, and {new.name} is another: {difference}"


def template_change(manifest: Manifest, template: str | None) -> str | None:
    """Like `tokenizer_change`, for the hash of the tokenizer's chat template."""
    if None in (old := manifest.provenance.template, template) or old == template:
        return None
    return "was built with a tokenizer that has another chat template"


def evident_change(manifest: Manifest, options: dict[str, Any], sources: Sequence[Source]) -> str | None:
    """Why a corpus cannot have begun with these options and inputs, as far as its manifest can tell."""
    made = manifest.provenance
    if made.options.get("imported"):
        return "it was imported"
    if manifest.ancestors:
        return "it was copied from other corpora"
    if changes := option_changes(manifest, options):
        return "; ".join(changes)
    ends = [*(append["first_input"] for append in made.options.get("appended", ())), len(made.inputs)]
    if len(sources) not in ends:
        return f"the number of inputs was {ends[0]:,} and is now {len(sources):,}"
    for old, new in zip(made.inputs, sources, strict=False):
        if None not in (old.size, new.size) and old.size != new.size:
            return f"{old.name} had {old.size:,} bytes, and {new.label} has {new.size:,}"
    return None


def change_of_records(
    sources: Sequence[Source], stored: Sequence[RecordHashes | None], recipe: BuildRecipe, workers: WorkerSet
) -> str | None:
    """How the records of `sources` differ from those that a corpus has noted for its first inputs."""
    read = functools.partial(hashes_of_input, reading=recipe.reading, encoder=recipe.encoder)
    found = map_inputs(workers, read, sources)
    triples = zip(sources, stored, found, strict=True)
    if changed := [source.label for source, old, new in triples if old and old.all != new.all]:
        return f"it has other documents than {some_of(changed)}"
    return None if found == stored else f"it has other values for {option('keep')}"


def stored_parts(
    sources: Sequence[Source], base: Manifest, recipe: BuildRecipe, workers: WorkerSet
) -> list[Match]:
    """How much of each input of an append the corpus `base` holds. Refuses a file that has been edited."""
    stored: dict[str, set[RecordHashes]] = {}
    names = set()
    for each in base.provenance.inputs:
        if each.records and each.records.count:
            stored.setdefault(each.records.first, set()).add(each.records)
            names.add((posixpath.basename(each.name), each.records.first))
    read = functools.partial(match_input, reading=recipe.reading, encoder=recipe.encoder, stored=stored)
    matches = map_inputs(workers, read, sources) if stored else [Match()] * len(sources)
    for source, match in zip(sources, matches, strict=True):
        looks_stored = source.stamp and (posixpath.basename(source.name), match.first) in names
        if looks_stored and not (match.whole or match.line):
            raise DataError(
                f"{source.label} has the name and first record of a file in the corpus, but has changed in "
                "other ways than by new records at its end, so some would be stored twice. Build again with "
                f"{option('overwrite', True)}. If it is another file, give it another name."
            )
    return matches


def changed_inputs(store: Store, manifest: Manifest, tallies: Sequence[Tally]) -> list[int]:
    """The numbers of the inputs whose documents are not those of the corpus's input with that number."""
    stored = stored_tallies(ShardReader(store, manifest), tallies)
    return [at for at, tally in enumerate(tallies) if stored[at : at + 1] != [tally]]


def held_inputs(stores: Sequence[Store], bases: Manifests, tallies: Sequence[Sequence[Tally]]) -> set[int]:
    """The numbers of the inputs that give the same documents as one that the corpora were built from."""
    matched: set[int] = set()
    new: set[int] = set()
    for store, base, given in zip(stores, bases, tallies, strict=True):
        if base is not None:
            stored = set(stored_tallies(ShardReader(store, base), given))
            for at, tally in enumerate(given):
                if tally.documents:
                    (matched if tally in stored else new).add(at)
    return matched - new
