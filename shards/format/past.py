"""The earlier forms of a corpus, which a run that began on one of them needs in order to go on.

An append leaves the earlier corpus as the first shards of the new one. A rewrite in place keeps the earlier
manifest under `past/`, with the files that it names except the tar files. None of those holds a token.
"""

import contextlib
from collections.abc import Iterator

import msgspec

from ..storage.store import MissingFileError, Store
from .manifest import Manifest, fingerprint_of, past_file, read_manifest


def prefixes(manifest: Manifest) -> list[Manifest]:
    """The corpus as it was before each of its appends, oldest first."""
    found, made = [], manifest.provenance
    appends = made.options.get("appended", [])
    for number, append in enumerate(appends):
        shards = [shard for shard in manifest.shards if shard.input_base < append["first_input"]]
        options = {name: value for name, value in made.options.items() if name != "appended"}
        options |= {"appended": appends[:number]} if number else {}
        # An append may add classes after those that there were.
        classes = next(
            (each["earlier_classes"] for each in appends[number:] if "earlier_classes" in each), None
        )
        labels = manifest.labels and msgspec.structs.replace(
            manifest.labels, names=manifest.labels.names[:classes]
        )
        found.append(
            msgspec.structs.replace(
                manifest,
                fingerprint=fingerprint_of(shards, manifest.tokenizer, manifest.block_tokens, labels),
                provenance=msgspec.structs.replace(
                    made, inputs=made.inputs[: append["first_input"]], options=options
                ),
                labels=labels,
                shards=shards,
            )
        )
    return found


def rewritten_forms(store: Store, manifest: Manifest) -> Iterator[Manifest]:
    """The corpus as it was before each rewrite in place. A user may have deleted these."""
    for fingerprint in manifest.past:
        with contextlib.suppress(MissingFileError):
            yield read_manifest(store, past_file(fingerprint))


def find_form(store: Store, manifest: Manifest, fingerprint: str) -> Manifest | None:
    """The present or earlier form of a corpus that has this fingerprint, if there is one."""
    if manifest.fingerprint == fingerprint:
        return manifest
    forms = (
        each for form in (manifest, *rewritten_forms(store, manifest)) for each in (form, *prefixes(form))
    )
    return next((each for each in forms if each.fingerprint == fingerprint), None)
