"""`Ahead`: a thread that makes a loop's next batches while the training step runs."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from ..core.batch import Batch

#: A loop whose steps take less than this many seconds gains nothing from the thread. Handing the GIL back and
#: forth for each batch would cost it more than making the batch does.
_SHORTEST_STEP = 0.0005
#: So many batches are kept ahead, or fewer if they would have more than so many cells together.
_MOST_BATCHES, _MOST_CELLS = 32, 1 << 19


class Ahead(Iterator[Batch]):
    """The first `count` of some batches, in order. An error is raised in the place of its batch.

    The thread uses `batches` only while some that it was asked for are still `_asked`, and the caller only
    while none are. So there is no lock. The thread ends once this object is freed.
    """

    def __init__(self, batches: Iterator[Batch], count: int) -> None:
        self._batches, self._unasked, self._asked = batches, count, 0
        self._ready: SimpleQueue[Batch | BaseException] = SimpleQueue()
        self._thread = ThreadPoolExecutor(1, "tokenfeed-ahead")
        #: It is empty while the batches are wanted. The thread holds this, and not the object itself.
        self._ended: list[bool] = []
        #: How many batches to keep ahead, which is known once the first is made.
        self._most = 0
        #: When the latest batch was handed over, and by how much the steps so far exceed `_SHORTEST_STEP`.
        self._handed, self._spare = 0.0, 0.0

    def __next__(self) -> Batch:
        if self._most:
            self._spare += time.perf_counter() - self._handed - _SHORTEST_STEP
        if self._asked:
            self._asked -= 1
            if isinstance(batch := self._ready.get(), BaseException):
                try:
                    raise batch
                finally:
                    # The traceback has this frame, so the name would make a cycle that keeps workers alive.
                    del batch
        else:
            self._unasked -= 1
            batch = next(self._batches)
            self._most = self._most or max(2, min(_MOST_BATCHES, _MOST_CELLS // batch["input_ids"].numel()))
        # Waking the thread takes time too, so it is asked for several batches at once.
        if self._spare > 0 and self._asked <= self._most // 2 and self._unasked:
            count = min(self._most - self._asked, self._unasked)
            self._asked, self._unasked = self._asked + count, self._unasked - count
            self._thread.submit(_make, self._batches, count, self._ready, self._ended)
        self._handed = time.perf_counter()
        return batch

    def __del__(self) -> None:
        self._ended.append(True)


def _make(
    batches: Iterator[Batch], count: int, ready: "SimpleQueue[Batch | BaseException]", ended: list[bool]
) -> None:
    try:
        for _ in range(count):
            if not ended:
                ready.put(next(batches))
    except BaseException as error:
        ready.put(error)
        del ready
