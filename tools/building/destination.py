"""How every tool writes a corpus: see if it is there already, claim the folder, publish, and clean up.

A tool makes a `Destination` and calls `write_once` with two functions. The first asks
`Destination.already_built`. The second writes shards, and hands them to `publish`.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.format import writer
from ...shards.format.manifest import (
    MANIFEST,
    Ancestors,
    Annotation,
    Labels,
    Manifest,
    Provenance,
    Shard,
    past_file,
    read_manifest,
)
from ...shards.format.past import rewritten_forms
from ...shards.storage.store import LocalStore, Store
from .claims import LEASE, PUBLISHING, UNFINISHED, Claim, read_if_present, remove_if_empty

_SHARD_FOLDERS = ("shards", "index", "hashes", "columns", "lineage")
_HASH = "[0-9a-f]{32}"
# Only names that tokenfeed writes are ever deleted, since the folder may hold the user's files too.
_OURS = re.compile(
    rf"(shards/{_HASH}\.tar|(index|tables|lineage|hashes)/{_HASH}\.zst|(tokenizer|past)/{_HASH}\.json"
    rf"|columns/{_HASH}\.parquet|plans/[^/]*[0-9a-f]{{16}}.*"
    rf"|skipped/\d+-\d+\.jsonl|{UNFINISHED}/(tasks/{_HASH}-.*|\w+\.json|owner|reference-{_HASH}))(\.{_HASH}\.partial)?"
)
_FOLDERS = (
    *_SHARD_FOLDERS,
    "tables",
    "tokenizer",
    "past",
    "plans",
    "skipped",
    f"{UNFINISHED}/tasks",
    UNFINISHED,
)
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Content:
    """Shards that have been written, and everything else that is needed to make them a corpus."""

    schema: writer.Schema
    tokenizer_json: bytes
    shards: Sequence[writer.WrittenShard]
    provenance: Provenance
    annotations: Sequence[Annotation] = ()
    ancestors: Ancestors | None = None
    labels: Labels | None = None
    past: Sequence[str] = ()
    #: The names and bytes of files that belong with the corpus but are not in its manifest.
    extra_files: Iterable[tuple[str, bytes]] = ()


class Published(NamedTuple):
    manifest: Manifest
    extra_files: list[str]


class Destination:
    """The folder or URL of a corpus, and what it held when this process last looked."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.claim = Claim(store, on_release=self._remove_empty_folders)
        self._manifest: bytes | None = None
        self._publishing: bytes | None = None

    def look(self) -> None:
        self._publishing, self._manifest = self._read_state()

    def is_unchanged(self) -> bool:
        return (self._publishing, self._manifest) == self._read_state()

    def _read_state(self) -> tuple[bytes | None, bytes | None]:
        return read_if_present(self.store, PUBLISHING), read_if_present(self.store, MANIFEST)

    def existing(self) -> Manifest | None:
        return None if self._manifest is None else read_manifest(self.store)

    def already_built(
        self,
        difference: Callable[[Manifest], str | None],
        *,
        overwrite: bool,
        waited: bool,
        can_append: bool = False,
    ) -> Manifest | None:
        """The manifest of the corpus here, if it is the one that the caller is about to write.

        `difference` says how a corpus differs from the caller's, or returns None if it does not. A corpus
        that differs is an error without `overwrite`. With `overwrite` even the same corpus is written again,
        unless this process has `waited` for another that has just written it.
        """
        if (overwrite and not waited) or (manifest := self.existing()) is None:
            return None
        if (change := difference(manifest)) is None:
            return manifest
        if overwrite:
            return None
        raise self.occupied(change, can_append)

    def occupied(self, change: str, can_append: bool = False) -> UsageError:
        or_append = f" or {option('append', True)} to add to it" if can_append else ""
        return UsageError(
            f"{self.store.url} already holds a corpus from another build ({change}). "
            f"Pass {option('overwrite', True)} to replace it{or_append}, or choose another folder."
        )

    def confirm(self) -> None:
        """Raise if another build has begun or published here since this one claimed the folder."""
        if not self.claim.is_held() or read_if_present(self.store, MANIFEST) != self._manifest:
            raise DataError(
                f"Another build has started to write {self.store.url}, so this one published nothing. "
                f"Let that one finish, or give each build its own {option('out')}."
            )

    def require(self, shards: Iterable[Shard]) -> None:
        """Raise if a shard's files are missing, as when a worker has written them to its own disk."""
        present = shard_files(self.store)
        for name in (name for shard in shards for name in sorted(shard.files(), reverse=True)):
            if name not in present:
                raise DataError(
                    f"{self.store.path(name)} is missing, so nothing was published. "
                    "Every worker must see the same storage there, and nothing else may delete from it."
                )

    def sweep(self, manifest: Manifest | None, *, appended: bool = False, keep: Collection[str] = ()) -> None:
        """Delete the files that the published corpus does not need, and give up the claim."""
        # Jobs that opened the corpus before an append still read its earlier tables, columns and plans.
        kept: tuple[str, ...] = ("tables/", "columns/", "plans/", "skipped/") if appended else ()
        # Stored plans stay valid for a corpus with the same documents, and for an earlier form that is kept.
        if manifest and (manifest.past or manifest.fingerprint.encode() in (self._manifest or b"")):
            kept += ("plans/",)
        needed = {*(manifest.files() if manifest else ()), *keep, PUBLISHING, LEASE}
        for form in rewritten_forms(self.store, manifest) if manifest else ():
            needed |= {past_file(form.fingerprint), *(form.files() - {each.file for each in form.shards})}
        for name in {name: None for folder in _FOLDERS for name in self.store.names(folder)}:
            spared = name in needed or (name.startswith(kept) and not name.endswith(".partial"))
            if not spared and _OURS.fullmatch(name):
                self.store.delete(name)
        if isinstance(self.store, LocalStore):
            for name in os.listdir(self.store.url):
                if re.fullmatch(rf"{re.escape(MANIFEST)}\.{_HASH}\.partial", name):
                    self.store.delete(name)
        self.claim.release()
        self.store.delete(PUBLISHING)
        self._remove_empty_folders()

    def _remove_empty_folders(self) -> None:
        for folder in _FOLDERS if isinstance(self.store, LocalStore) else ():
            remove_if_empty(self.store.path(folder))


def write_once(
    destinations: Sequence[Destination],
    work: str,
    finished: Callable[[bool], _T | None],
    write: Callable[[], _T | None],
    *,
    shared: bool = False,
    rereadable: bool = True,
) -> _T:
    """Have one of the processes that do the same `work` write, while the others wait for its result.

    Args:
        destinations: The folders that are written.
        work: A text that is equal for processes that should wait for one another.
        finished: Returns the result if the folders hold it already, and None otherwise. It runs without a
            claim, and is told whether this process has waited for another.
        write: Runs under the claim, on the folders as `finished` saw them. It returns the result, or None to
            give up its turn and start again with `finished`.
        shared: Whether this is one part of a build, which writes at the same time as the other parts.
        rereadable: Whether `finished` can still read the inputs once `write` has read them.
    """
    waited, claim = False, destinations[0].claim

    def result() -> _T | None:
        nonlocal waited
        waited |= claim.wait_for(work)
        for each in destinations:
            each.look()
        return finished(waited)

    while (found := result()) is None:
        with contextlib.ExitStack() as claims:
            if all(each.claim.take(claims, work, shared) and each.is_unchanged() for each in destinations):
                try:
                    if (found := write()) is not None:
                        return found
                except DataError:
                    # Where there are no locks, two processes may both have begun, and the later one wins.
                    # If it did the same work, then its result is this one's too.
                    if shared or not rereadable or claim.is_held():
                        raise
                    claims.close()
                    waited = True
                    if (found := result()) is None:
                        raise
                    return found
        waited = True
        claim.pause()
    return found


def publish(contents: Mapping[Destination, Content], resume_note: bytes | None = None) -> list[Published]:
    """Make each content the corpus at its destination, and delete what that no longer needs.

    The first is published last, so a corpus that is listed before its holdout never exists without it.
    `resume_note` lies in the first folder as the file `PUBLISHING` until everything is done.
    """
    for destination, content in contents.items():
        destination.confirm()
        destination.require(written.shard for written in content.shards)
    if resume_note is not None:
        next(iter(contents)).store.write(PUBLISHING, resume_note)
    published = {each: _write_manifest(each.store, contents[each]) for each in reversed(list(contents))}
    for destination, (manifest, extra_files) in published.items():
        destination.sweep(manifest, appended="appended" in manifest.provenance.options, keep=extra_files)
    return [published[each] for each in contents]


def _write_manifest(store: Store, content: Content) -> Published:
    names = []
    for name, data in content.extra_files:
        store.write(name, data)
        names.append(name)
    manifest = writer.publish(
        store,
        content.schema,
        content.tokenizer_json,
        content.shards,
        content.provenance,
        content.annotations,
        content.ancestors,
        content.labels,
        content.past,
    )
    return Published(manifest, names)


def shard_files(store: Store) -> set[str]:
    """The names of all files in a store that could belong to a shard."""
    return {name for folder in _SHARD_FOLDERS for name in store.names(folder)}
