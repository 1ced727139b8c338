"""Whether a corpus holds a build's inputs already, for a build that is run again and for an append.

`Comparison` goes from cheap evidence to dear, and stops at the first that decides:

1. The manifest shows another tokenizer, other options or inputs of other sizes.
2. A receipt in the user's cache says that these very files are in the corpus.
3. The inputs are read, and the hashes of their records are compared with those in the manifest.
4. The manifest has no such hashes, because the corpus was imported or built before version 0.3.0. The inputs
   are then tokenized, and their documents are compared with the stored ones.
"""

import contextlib
import functools
import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ...shards import DataError
from ...shards.advice import option
from ...shards.format.manifest import Manifest, RecordHashes, digest, read_manifest
from ...shards.format.reader import ShardReader
from ...shards.format.tokenizer import tokenizer_difference
from ...shards.storage.cache import user_cache
from ...shards.storage.store import Store
from ..inputs import File, Reading, Source, some_of
from ..tokenizing import ResolvedTokenizer
from . import finishing
from .classes import labels_of_build
from .finishing import FinishedTask
from .options import Options, describe_changes
from .outputs import Output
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


@dataclass(frozen=True)
class Comparison:
    """Compares the inputs of one build with what its outputs hold."""

    options: Options
    recipe: BuildRecipe
    outputs: Sequence[Output]
    receipts: Receipts
    workers: WorkerSet
    #: The hash of the tokenizer's chat template, if the build uses that.
    template: str | None

    def difference(
        self, manifest: Manifest, sources: Sequence[Source], tokenize: Callable[[], Sequence[FinishedTask]]
    ) -> str | None:
        """How this build differs from the one that began the corpus, or None if it is the same.

        `tokenize` runs the build's tasks without storing anything.
        """
        if change := self.tokenizer_change(self.outputs[0].store, manifest):
            return f"it {change}"
        if change := _evident_change(manifest, self.options.content(), sources):
            return change
        try:
            manifests = [read_manifest(each.store) if each.is_holdout else manifest for each in self.outputs]
            for output in self.outputs:
                output.destination.require(manifests[output.number].shards)
        except DataError:
            return "it lacks some of its files, or its holdout does"
        receipt = self.receipts.of_build(sources)
        # A part sees only some of the documents, so it leaves the rest to the build's last step.
        if self.options.part is not None or receipt in self.receipts.load(manifests):
            return None
        stored = [[each.records for each in old.provenance.inputs[: len(sources)]] for old in manifests]
        if None in stored[0]:
            change = self._change_of_documents(manifests, sources, tokenize())
        elif stored[-1] != stored[0]:
            change = "its holdout was made from other inputs"
        else:
            change = self._change_of_records(sources, stored[0])
        if change is None:
            self.receipts.save(manifests, [receipt, *map(self.receipts.of, sources)])
        return change

    def tokenizer_change(self, store: Store, manifest: Manifest) -> str | None:
        """Like the function `tokenizer_change`, but it compares the chat templates too."""
        if change := tokenizer_change(store, manifest, self.recipe.encoder.tokenizer):
            return change
        old = manifest.provenance.template
        if old and self.template and old != self.template:
            return "was built with a tokenizer that has another chat template"
        return None

    def _change_of_records(
        self, sources: Sequence[Source], stored: Sequence[RecordHashes | None]
    ) -> str | None:
        read = functools.partial(hashes_of_input, reading=self.recipe.reading, encoder=self.recipe.encoder)
        found = map_inputs(self.workers, read, sources)
        triples = zip(sources, stored, found, strict=True)
        if changed := [source.label for source, old, new in triples if old and old.all != new.all]:
            return f"it has other documents than {some_of(changed)}"
        return None if found == stored else f"it has other values for {option('keep')}"

    def _change_of_documents(
        self, manifests: Sequence[Manifest], sources: Sequence[Source], tasks: Sequence[FinishedTask]
    ) -> str | None:
        for output in self.outputs:
            tallies = finishing.tallies(tasks, output, len(sources))
            if changed := changed_inputs(output.store, manifests[output.number], tallies):
                return f"it has other documents than {some_of([sources[at].label for at in changed])}"
        corpus = manifests[0]
        if "appended" not in corpus.provenance.options:
            labels = labels_of_build(self.recipe.encoder, tasks, sources, self.outputs, self.outputs[0])
            if labels != corpus.labels:
                return "it has other classes"
        if finishing.kept_digest(tasks) != corpus.provenance.kept:
            return f"it has other values for {option('keep')}"
        return None

    def stored_parts(self, sources: Sequence[Source], base: Manifest, *, use_receipts: bool) -> list[Match]:
        """How much of each input of an append the corpus `base` holds. An edited file is refused."""
        known = self.receipts.load([each.base for each in self.outputs]) if use_receipts else set()
        unknown = {at: each for at, each in enumerate(sources) if self.receipts.of(each) not in known}
        matches = dict(zip(unknown, self._match_records(list(unknown.values()), base), strict=True))
        return [matches.get(at, Match(whole=True)) for at in range(len(sources))]

    def _match_records(self, sources: Sequence[Source], base: Manifest) -> list[Match]:
        stored: dict[str, set[RecordHashes]] = {}
        names = set()
        for each in base.provenance.inputs:
            if each.records and each.records.count:
                stored.setdefault(each.records.first, set()).add(each.records)
                names.add((posixpath.basename(each.name), each.records.first))
        read = functools.partial(
            match_input, reading=self.recipe.reading, encoder=self.recipe.encoder, stored=stored
        )
        matches = map_inputs(self.workers, read, sources) if stored else [Match()] * len(sources)
        for source, match in zip(sources, matches, strict=True):
            looks_stored = source.stamp and (posixpath.basename(source.name), match.first) in names
            if looks_stored and not (match.whole or match.line):
                raise DataError(
                    f"{source.label} has the name and first record of a file in the corpus, but has changed "
                    "in other ways than by new records at its end, so some would be stored twice. Build "
                    f"again with {option('overwrite', True)}. If it is another file, give it another name."
                )
        return matches

    def held_by_documents(self, tasks: Sequence[FinishedTask], inputs: int) -> set[int]:
        """The numbers of an append's inputs that gave the same documents as an input of the corpus did."""
        matched: set[int] = set()
        new: set[int] = set()
        for output in self.outputs:
            if output.base is not None:
                given = finishing.tallies(tasks, output, inputs)
                stored = set(stored_tallies(ShardReader(output.store, output.base), given))
                for at, tally in enumerate(given):
                    if tally.documents:
                        (matched if tally in stored else new).add(at)
        return matched - new


def tokenizer_change(store: Store, manifest: Manifest, tokenizer: ResolvedTokenizer) -> str | None:
    """How `tokenizer` differs from a corpus's, as the rest of a sentence whose subject is the corpus."""
    old, new = manifest.tokenizer, tokenizer.info
    difference = tokenizer_difference(old, new, lambda: (store.read(old.file), tokenizer.json))
    return difference and f"was built with the tokenizer {old.name}, and {new.name} is another: {difference}"


def _evident_change(manifest: Manifest, options: dict[str, Any], sources: Sequence[Source]) -> str | None:
    """Why a corpus cannot have begun with these options and inputs, as far as its manifest can tell."""
    made = manifest.provenance
    if made.options.get("imported"):
        return "it was imported"
    if manifest.ancestors:
        return "it was copied from other corpora"
    # The manifest has the options as JSON, in which a tuple is a list.
    given = msgspec.json.decode(msgspec.json.encode(options))
    names = [name for name in made.options | given if name != "appended"]
    if changes := describe_changes(made.options, given, names):
        return "; ".join(changes)
    ends = [*(append["first_input"] for append in made.options.get("appended", ())), len(made.inputs)]
    if len(sources) not in ends:
        return f"the number of inputs was {ends[0]:,} and is now {len(sources):,}"
    for old, new in zip(made.inputs, sources, strict=False):
        if None not in (old.size, new.size) and old.size != new.size:
            return f"{old.name} had {old.size:,} bytes, and {new.label} has {new.size:,}"
    return None


def changed_inputs(store: Store, manifest: Manifest, tallies: Sequence[Tally]) -> list[int]:
    """The numbers of the inputs whose documents are not those of the corpus's input with that number."""
    stored = stored_tallies(ShardReader(store, manifest), tallies)
    return [at for at, tally in enumerate(tallies) if stored[at : at + 1] != [tally]]
