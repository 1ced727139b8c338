"""The folder or URL that a corpus is written to: claiming it, and deleting files that are not needed.

A claim has two parts. A lock on a local folder keeps out the other processes of one machine, and ends with
its process. A lease is a small file that its holder rewrites every few seconds. It says what work is being
done, and it also serves in a bucket and between the machines of a network file system, where no lock does.
"""

import contextlib
import fcntl
import os
import re
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.format.manifest import MANIFEST, Manifest, Shard, read_manifest
from ...shards.storage.store import LocalStore, MissingFileError, Store
from ..terminal import printable
from .journal import FOLDER, PUBLISHING, SHARD_FOLDERS, shard_files

_LEASE = f"{FOLDER}/owner"
# A holder whose lease has not changed for this long is taken to have died.
_LEASE_SECONDS = 30.0
_RENEW_SECONDS = 5.0
# How long a process that has just got the lock may take to replace the lease of one that died.
_HANDOVER_SECONDS = 2.0
_HASH = "[0-9a-f]{32}"
# Only names that tokenfeed writes are ever deleted, since the folder may hold the user's files too.
_OURS = re.compile(
    rf"(shards/{_HASH}\.tar|(index|tables|lineage|hashes)/{_HASH}\.zst|tokenizer/{_HASH}\.json"
    rf"|columns/{_HASH}\.parquet|plans/[^/]*[0-9a-f]{{16}}.*"
    rf"|skipped/\d+-\d+\.jsonl|{FOLDER}/(tasks/{_HASH}-.*|\w+\.json|owner|reference-{_HASH}))(\.{_HASH}\.partial)?"
)
_FOLDERS = (*SHARD_FOLDERS, "tables", "tokenizer", "plans", "skipped", f"{FOLDER}/tasks", FOLDER)
_T = TypeVar("_T")


class _Lease(msgspec.Struct, frozen=True):
    #: Equal for processes that do the same work, and so wait for one another.
    work: str
    host: str
    token: str
    renewals: int = 0


def write_once(
    destinations: Sequence["Destination"],
    work: str,
    finished: Callable[[bool], _T | None],
    write: Callable[[], _T],
    *,
    shared: bool = False,
    rereadable: bool = True,
) -> _T:
    """Have one of the processes that do the same `work` write, while the others wait for its result.

    `finished` returns the result if the folders hold it already. It runs without a claim, and is told whether
    this process has waited for another. Otherwise `write` runs under the claim, on the folders as `finished`
    saw them. `rereadable` says whether `finished` can still be asked once `write` has read the inputs.
    """
    waited = False

    def result() -> _T | None:
        nonlocal waited
        waited |= destinations[0].wait_for(work)
        for each in destinations:
            each.look()
        return finished(waited)

    while (found := result()) is None:
        with contextlib.ExitStack() as claims:
            if all(each.take(claims, work, shared) and each.is_unchanged() for each in destinations):
                try:
                    return write()
                except DataError:
                    # Where there are no locks, two processes may both have begun, and the later one wins.
                    if shared or not rereadable or destinations[0].is_held():
                        raise
                    claims.close()
                    waited = True
                    if (found := result()) is None:
                        raise
                    return found
        waited = True
        destinations[0].pause()
    return found


class Destination:
    """Under `write_once` or `claim`: `refuse_existing`, write shards, `confirm`, publish, `sweep`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._token = uuid.uuid4().hex
        self._manifest: bytes | None = None
        self._publishing: bytes | None = None
        self._expired: _Lease | None = None
        self._renewing = contextlib.ExitStack()

    @contextlib.contextmanager
    def claim(self, work: str | None = None) -> Iterator[None]:
        """Keep other writers out. It waits for one that does the same `work`, and refuses any other."""
        work = work or self._token
        while True:
            self.wait_for(work)
            with contextlib.ExitStack() as claims:
                if self.take(claims, work):
                    self.look()
                    yield
                    return
            self.pause()

    def look(self) -> None:
        """Note what the folder holds now, for `existing`, `is_unchanged` and `confirm`."""
        self._publishing, self._manifest = self._read(PUBLISHING), self._read(MANIFEST)

    def is_unchanged(self) -> bool:
        return (self._publishing, self._manifest) == (self._read(PUBLISHING), self._read(MANIFEST))

    def wait_for(self, work: str) -> bool:
        """Wait while a living process does this work here. Returns whether there was one."""
        seen, since = None, 0.0
        while (lease := self._lease()) and lease.work == work and lease != self._expired:
            if lease.host == socket.gethostname() and self._is_unlocked():
                break
            if seen is None:
                print(printable(f"Waiting for the process that writes {self.store.url}."), file=sys.stderr)
            if lease != seen:
                seen, since = lease, time.monotonic()
            elif time.monotonic() - since > _LEASE_SECONDS:
                self._expired = lease
            self.pause()
        # A build gives up its lease just before it deletes the note that it publishes.
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while seen and not lease and time.monotonic() < deadline and self.store.exists(PUBLISHING):
            self.pause()
        return seen is not None

    def pause(self) -> None:
        time.sleep(0.5 if self.store.remote else 0.05)

    def take(self, claims: contextlib.ExitStack, work: str, shared: bool = False) -> bool:
        """Claim the folder until `claims` closes. Returns False if a process with the same work was first.

        With `shared`, the parts of one build may all enter.
        """
        started = time.monotonic()
        while (locked := self._lock(claims, shared)) is False:
            lease = self._lease()
            if lease and lease.work == work:
                return False
            if time.monotonic() - started > (_HANDOVER_SECONDS if lease else _LEASE_SECONDS):
                advice = f"Wait for it, or give each build its own {option('out')}."
                raise DataError(f"Another build is writing {self.store.url}. {advice}")
            self.pause()
        if shared:
            return True
        started, lease, host = time.monotonic(), self._lease(), socket.gethostname()
        if lease and lease.work == work and lease != self._expired and not (locked and lease.host == host):
            return False
        mine = _Lease(work, host, self._token)
        try:
            self.store.write(_LEASE, msgspec.json.encode(mine))
        except DataError:  # The last holder, on another machine, may just have removed the empty folder.
            self.store.write(_LEASE, msgspec.json.encode(mine))
        claims.callback(self._release)
        # Another machine may have found no lease at the same moment. It gets time to write. The last wins.
        time.sleep(min(3 * (time.monotonic() - started), _HANDOVER_SECONDS))
        self._keep_renewing(mine)
        return self.is_held()

    def is_held(self) -> bool:
        """Whether the lease is still this process's."""
        return (lease := self._lease()) is not None and lease.token == self._token

    def refuse_existing(self) -> None:
        if self._manifest is not None:
            raise UsageError(
                f"{self.store.url} already holds a corpus. Pass {option('overwrite', True)} to replace it, "
                "or choose another folder."
            )

    def confirm(self) -> None:
        """Raise if another build has begun or published here since the claim. Call it before publishing."""
        if not self.is_held() or self._read(MANIFEST) != self._manifest:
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
        needed = {*(manifest.files() if manifest else ()), *keep, PUBLISHING, _LEASE}
        for name in {name: None for folder in _FOLDERS for name in self.store.names(folder)}:
            spared = name in needed or (name.startswith(kept) and not name.endswith(".partial"))
            if not spared and _OURS.fullmatch(name):
                self.store.delete(name)
        if isinstance(self.store, LocalStore):
            for name in os.listdir(self.store.url):
                if re.fullmatch(rf"{re.escape(MANIFEST)}\.{_HASH}\.partial", name):
                    self.store.delete(name)
        self._release()
        self.store.delete(PUBLISHING)
        self._remove_empty_folders()

    def existing(self) -> Manifest | None:
        return None if self._manifest is None else read_manifest(self.store)

    def _lease(self) -> _Lease | None:
        try:
            return msgspec.json.decode(self._read(_LEASE) or b"", type=_Lease)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def _keep_renewing(self, lease: _Lease) -> None:
        stop = threading.Event()

        def renew(lease: _Lease) -> None:
            while not stop.wait(_RENEW_SECONDS):
                lease = msgspec.structs.replace(lease, renewals=lease.renewals + 1)
                # If the storage stays out of reach, the build's own writes report it.
                with contextlib.suppress(DataError):
                    if self.is_held():
                        self.store.write(_LEASE, msgspec.json.encode(lease))

        thread = threading.Thread(target=renew, args=(lease,), daemon=True)
        thread.start()
        self._renewing.callback(thread.join)
        self._renewing.callback(stop.set)

    def _release(self) -> None:
        self._renewing.close()
        # A lease that cannot be deleted expires, and must not hide the error that ended the build.
        with contextlib.suppress(DataError):
            if self.is_held():
                self.store.delete(_LEASE)
                self._remove_empty_folders()

    def _lock(self, claims: contextlib.ExitStack, shared: bool) -> bool | None:
        """Lock the folder until `claims` closes. False if another process has it, and None without locks."""
        if not isinstance(self.store, LocalStore):
            return None
        folder, is_new = self.store.url, not os.path.exists(self.store.url)
        try:
            os.makedirs(folder, exist_ok=True)
            with contextlib.ExitStack() as attempt:
                if (locked := attempt.enter_context(_locked(folder, shared))) is not False:
                    claims.push(attempt.pop_all())
        except FileExistsError:
            raise UsageError(
                f"{folder} is a file, and a corpus is a folder. Choose another folder."
            ) from None
        except OSError as error:
            raise DataError(f"{folder} cannot be written: {error.strerror}. Choose another folder.") from None
        if is_new and not shared and locked is not False:
            claims.callback(_remove_if_empty, folder)
        return locked

    def _is_unlocked(self) -> bool:
        """Whether the folder has locks and no process of this machine holds it."""
        if not isinstance(self.store, LocalStore):
            return False
        with _locked(self.store.url, shared=True) as locked:
            return bool(locked)

    def _remove_empty_folders(self) -> None:
        for folder in _FOLDERS if isinstance(self.store, LocalStore) else ():
            _remove_if_empty(self.store.path(folder))

    def _read(self, name: str) -> bytes | None:
        try:
            return self.store.read(name)
        except MissingFileError:
            return None


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


@contextlib.contextmanager
def _locked(folder: str, shared: bool) -> Iterator[bool | None]:
    """The lock is on the folder itself, so it leaves no file. Yields as `Destination._lock` returns."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:  # A build that failed has just removed its empty folder.
        yield False
        return
    locked: bool | None = True
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        locked = False if isinstance(error, BlockingIOError) else None
    try:
        yield locked
    finally:
        # A child that was forked meanwhile has the descriptor too, so closing alone would not unlock.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
