"""Keeping other writers out of a folder or URL.

A claim has two parts. A lock on a local folder keeps out the other processes of one machine, and ends with
its process. A lease is a small file that its holder rewrites every few seconds. It says what work is being
done, and it also serves in a bucket and between the machines of a network file system, where no lock does.
"""

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import msgspec

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.storage.store import LocalStore, MissingFileError, Store
from ..terminal import printable

#: The subfolder of a corpus that holds the lease and the journal, and is gone once the corpus is published.
UNFINISHED = "unfinished"
LEASE = f"{UNFINISHED}/owner"
#: A build writes this before its first manifest and deletes it last. While it exists, the same command may
#: finish publishing although the folder already has a manifest.
PUBLISHING = f"{UNFINISHED}/publishing.json"
# A holder whose lease has not changed for this long is taken to have died.
_LEASE_SECONDS = 30.0
_RENEW_SECONDS = 5.0
# How long a process that has just got the lock may take to replace the lease of one that died.
_HANDOVER_SECONDS = 2.0


class _Lease(msgspec.Struct, frozen=True):
    #: Equal for processes that do the same work, and so wait for one another.
    work: str
    host: str
    token: str
    renewals: int = 0


class Claim:
    """One process's claim on a folder. `work` is a text that is equal for processes that do the same work."""

    def __init__(self, store: Store, on_release: Callable[[], None]) -> None:
        self.store, self._on_release = store, on_release
        self._token = uuid.uuid4().hex
        #: A lease that this process has watched stand still, so that its holder counts as dead.
        self._expired: _Lease | None = None
        self._renewing = contextlib.ExitStack()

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
        # A build gives up its lease just before it deletes its PUBLISHING file, so wait for that too.
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while seen and not lease and time.monotonic() < deadline and self.store.exists(PUBLISHING):
            self.pause()
        return seen is not None

    def pause(self) -> None:
        time.sleep(0.5 if self.store.remote else 0.05)

    def take(self, claims: contextlib.ExitStack, work: str, shared: bool = False) -> bool:
        """Claim the folder until `claims` closes. Returns False if a process with the same work was first.

        A process that does other work there is an error. With `shared`, the parts of one build may all enter.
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
            self.store.write(LEASE, msgspec.json.encode(mine))
        except DataError:  # The last holder, on another machine, may just have removed the empty folder.
            self.store.write(LEASE, msgspec.json.encode(mine))
        claims.callback(self.release)
        # Another machine may have found no lease at the same moment. Give it time to write its own, so
        # that both then see the same lease, which is the one that was written last.
        time.sleep(min(3 * (time.monotonic() - started), _HANDOVER_SECONDS))
        self._keep_renewing(mine)
        return self.is_held()

    def is_held(self) -> bool:
        """Whether the lease is still this process's."""
        return (lease := self._lease()) is not None and lease.token == self._token

    def _lease(self) -> _Lease | None:
        try:
            return msgspec.json.decode(read_if_present(self.store, LEASE) or b"", type=_Lease)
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
                        self.store.write(LEASE, msgspec.json.encode(lease))

        thread = threading.Thread(target=renew, args=(lease,), daemon=True)
        thread.start()
        self._renewing.callback(thread.join)
        self._renewing.callback(stop.set)

    def release(self) -> None:
        self._renewing.close()
        # A lease that cannot be deleted expires, and must not hide the error that ended the build.
        with contextlib.suppress(DataError):
            if self.is_held():
                self.store.delete(LEASE)
                self._on_release()

    def _lock(self, claims: contextlib.ExitStack, shared: bool) -> bool | None:
        """Lock the folder until `claims` closes.

        Returns False if another process has the lock, and None if the storage has no locks.
        """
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
            claims.callback(remove_if_empty, folder)
        return locked

    def _is_unlocked(self) -> bool:
        """Whether the folder has locks and no process of this machine holds it."""
        if not isinstance(self.store, LocalStore):
            return False
        with _locked(self.store.url, shared=True) as locked:
            return bool(locked)


def read_if_present(store: Store, name: str) -> bytes | None:
    try:
        return store.read(name)
    except MissingFileError:
        return None


def remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


@contextlib.contextmanager
def _locked(folder: str, shared: bool) -> Iterator[bool | None]:
    """The lock is on the folder itself, so it leaves no file. It yields what `Claim._lock` returns."""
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
