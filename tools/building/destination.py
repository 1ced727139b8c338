"""The folder or URL that a corpus is written to: locking it, and deleting files that are not needed."""

import contextlib
import fcntl
import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.manifest import MANIFEST, Manifest, Shard, read_manifest
from ...shards.store import LocalStore, MissingFileError, Store
from .journal import FOLDER, PUBLISHING, SHARD_FOLDERS, shard_files

_OWNER = f"{FOLDER}/owner"
_HASH = "[0-9a-f]{32}"
# Only names that tokenfeed writes are ever deleted, since the folder may hold the user's files too.
_OURS = re.compile(
    rf"(shards/{_HASH}\.tar|(index|tables|lineage)/{_HASH}\.zst|tokenizer/{_HASH}\.json"
    rf"|columns/{_HASH}\.parquet|plans/[^/]*[0-9a-f]{{16}}.*"
    rf"|skipped/\d+-\d+\.jsonl|{FOLDER}/(tasks/{_HASH}-.*|\w+\.json|owner|reference-{_HASH}))(\.{_HASH}\.partial)?"
)
_FOLDERS = (*SHARD_FOLDERS, "tables", "tokenizer", "plans", "skipped", f"{FOLDER}/tasks", FOLDER)


class Destination:
    """Use it as: `with claim()`, `refuse_existing`, write shards, `confirm`, `publish`, `sweep`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._token = uuid.uuid4().hex.encode()
        self._manifest: bytes | None = None

    @contextlib.contextmanager
    def claim(self, *, shared: bool = False) -> Iterator[None]:
        """Keep other builds out of a local folder. With `shared`, the parts of one build may all enter."""
        is_folder = isinstance(self.store, LocalStore)
        with _locked(self.store.url, shared) if is_folder else contextlib.nullcontext():
            self._manifest = self._read(MANIFEST)
            yield

    def refuse_existing(self) -> None:
        if self._manifest is not None:
            raise UsageError(
                f"{self.store.url} already holds a corpus. Pass {option('overwrite', True)} to replace it, "
                "or choose another folder."
            )

    def begin(self) -> None:
        """Write this build's token, for `confirm`. Where there are no locks, the last build to begin wins."""
        self.store.write(_OWNER, self._token)

    def confirm(self) -> None:
        """Raise if another build has begun or published here since `begin`. Call it before publishing."""
        if self._read(_OWNER) != self._token or self._read(MANIFEST) != self._manifest:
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
        """Delete what the published corpus does not need. After an append, readers need old tables."""
        kept: tuple[str, ...] = ("tables/", "columns/", "plans/", "skipped/") if appended else ()
        if self._manifest and manifest and manifest.fingerprint.encode() in self._manifest:
            kept += ("plans/",)
        needed = {*(manifest.files() if manifest else ()), *keep, PUBLISHING}
        for name in {name: None for folder in _FOLDERS for name in self.store.names(folder)}:
            spared = name in needed or (name.startswith(kept) and not name.endswith(".partial"))
            if not spared and _OURS.fullmatch(name):
                self.store.delete(name)
        if isinstance(self.store, LocalStore):
            for name in os.listdir(self.store.url):
                if re.fullmatch(rf"{re.escape(MANIFEST)}\.{_HASH}\.partial", name):
                    self.store.delete(name)
        self._remove_empty_folders()
        self.store.delete(PUBLISHING)
        self._remove_empty_folders()

    def existing(self) -> Manifest | None:
        return None if self._manifest is None else read_manifest(self.store)

    def _remove_empty_folders(self) -> None:
        for folder in _FOLDERS if isinstance(self.store, LocalStore) else ():
            with contextlib.suppress(OSError):
                os.rmdir(self.store.path(folder))

    def _read(self, name: str) -> bytes | None:
        try:
            return self.store.read(name)
        except MissingFileError:
            return None


@contextlib.contextmanager
def _locked(folder: str, shared: bool) -> Iterator[None]:
    """The lock is on the folder itself, so it leaves no file and ends with the process."""
    is_new = not os.path.exists(folder)
    try:
        os.makedirs(folder, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except FileExistsError:
        raise UsageError(f"{folder} is a file, and a corpus is a folder. Choose another folder.") from None
    except OSError as error:
        raise DataError(f"{folder} cannot be written: {error.strerror}. Choose another folder.") from None
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = f"Wait for it, or give each build its own {option('out')}."
            raise DataError(f"Another build is writing {folder}. {advice}") from None
        except OSError:  # The file system has no locks, so only `Destination.confirm` guards it.
            pass
        try:
            yield
        finally:
            if is_new and not shared:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)  # It fails unless nothing was written.
    finally:
        # A child that was forked meanwhile has the descriptor too, so closing alone would not unlock.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
