"""Keeping a `cache_dir` within its limit, with any number of writers and no lock between them.

The files' sizes are the only record of what is used, so a killed process leaves no count wrong. A process
adds them up, may then write a thousandth of the limit, and adds them up again.

A full cache keeps what it has of the corpora in use, and takes no more. An epoch reads each block once, so
replacing the least recently used would delete most blocks before they are needed again: a cache of half the
corpus would serve 15% of a shuffled epoch and none of an unshuffled one. Keeping serves 50% of both.
"""

import contextlib
import errno
import os
import re
import shutil
import threading
import time
from pathlib import Path
from typing import NamedTuple

#: A corpus's name, then a file's hash or the empty file whose date says when the corpus was last read.
_OWN_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32}|used)")
_USED = "used"
#: A corpus that nobody has read for this long gives way to others.
IDLE_SECONDS = 3600
#: A file's date may lag the clock by this much.
_TICK_SECONDS = 0.02
_PAGE = 4096
#: The cache leaves a twentieth of its disk free, or this much if that is less, for checkpoints and logs.
_LEFT_FREE = 10**10


class _File(NamedTuple):
    """Files sort in the order in which they are given up."""

    last_read: float
    corpus: str
    name: str
    size: int


class Space:
    """What one process knows of the room in a cache's folder."""

    def __init__(self, folder: str, limit: int) -> None:
        self.folder, self._limit = Path(folder), limit
        #: This process's threads write in turn.
        self.turn = threading.Lock()
        self._allowed = 0
        self._next_count = 0.0
        self._applied = self._failed = False

    def path(self, corpus: str, file_hash: str) -> Path:
        return self.folder / f"{corpus}-{file_hash}"

    def mark_used(self, corpus: str) -> None:
        self.path(corpus, _USED).touch()

    def waits(self) -> bool:
        """Whether the cache was full or failing a moment ago."""
        return time.monotonic() < self._next_count

    def note_failure(self) -> bool:
        """Stop writing for a while. Returns whether this is the first failure."""
        first, self._failed = not self._failed, True
        self._allowed, self._next_count = 0, time.monotonic() + 1
        return first

    def take(self, size: int, corpus: str, opened: float) -> bool:
        """Whether `size` more bytes of a corpus may be written. `opened` is when its run began."""
        size = _in_pages(size)
        if size > self._allowed and not self.waits():
            self.folder.mkdir(parents=True, exist_ok=True)
            self.mark_used(corpus)
            # Only this thread's CPU time counts, since it may wait long for the GIL.
            began, wanted = time.thread_time(), max(size, self._limit // 1000)
            idle_before = max(opened - _TICK_SECONDS, time.time() - IDLE_SECONDS)
            self._allowed = min(wanted, self._make_room(wanted, corpus, idle_before))
            if self._allowed < size:
                # Counting a full cache again and again takes a hundredth of the time at most.
                self._next_count = time.monotonic() + 100 * (time.thread_time() - began)
        if size > self._allowed:
            return False
        self._allowed -= size
        return True

    def apply_limit(self, corpus: str) -> None:
        """On first use, shrink a cache that is over the limit, as it is after a run with a higher one."""
        with self.turn:
            if self._applied:
                return
            self._applied = True
            files = sorted(self._files(), key=lambda file: file.corpus == corpus)
            excess = sum(file.size for file in files) - self._limit
            for file in files:
                if excess <= 0:
                    break
                if file.size > excess:
                    # The blocks before the cut stay good.
                    os.truncate(self.folder / file.name, file.size - _in_pages(excess))
                elif file.size:
                    (self.folder / file.name).unlink(missing_ok=True)
                excess -= file.size

    def _make_room(self, wanted: int, corpus: str, idle_before: float) -> int:
        """Delete idle corpora's files until `wanted` bytes are free or none is left. Returns what is free."""
        files, disk = self._files(), shutil.disk_usage(self.folder)
        in_limit = self._limit - sum(file.size for file in files)
        on_disk = disk.free - min(disk.total // 20, _LEFT_FREE)
        free = min(in_limit, on_disk)
        for file in files:
            if free >= wanted or file.last_read >= idle_before:
                break
            if file.corpus != corpus:
                # In a folder that several users share, the file may be another's.
                with contextlib.suppress(PermissionError):
                    (self.folder / file.name).unlink(missing_ok=True)
                    free += file.size
        if free < _PAGE and on_disk < in_limit:
            raise OSError(errno.ENOSPC, "its disk is nearly full")
        return free

    def _files(self) -> list[_File]:
        """The cache's own files. Nothing else in the folder is counted, changed or deleted."""
        found = {}
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if (name := _OWN_NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        found[name[1], name[2]] = entry.stat()
        last_read = {corpus: facts.st_mtime for (corpus, name), facts in found.items() if name == _USED}
        return sorted(
            _File(last_read.get(corpus, 0), corpus, f"{corpus}-{name}", _in_pages(facts.st_size))
            for (corpus, name), facts in found.items()
        )


def _in_pages(size: int) -> int:
    """A size as the disk counts it."""
    return size + -size % _PAGE


# By process id too: a forked child must not spend its parent's allowance, or wait for a thread that it lacks.
_spaces: dict[tuple[int, str, int], Space] = {}


def space_of(folder: str, limit: int) -> Space:
    key = os.getpid(), folder, limit
    return _spaces.get(key) or _spaces.setdefault(key, Space(folder, limit))
