"""The cursor and its loops against a plain model, with no corpus."""

import dataclasses
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenfeed.shards import UsageError
from tokenfeed.stream.loading.cursor import Cursor, Move
from tokenfeed.stream.loading.loop import Loop
from tokenfeed.stream.loading.ranks import Rank
from tokenfeed.stream.planning.sequence import Steps


@dataclasses.dataclass
class Epochs:
    """Stands in for a timeline. Its epochs differ in length."""

    shuffle: bool
    last: int | None
    ranks: int
    broken: bool = False

    def sequence(self, epoch):
        return range((2 + epoch % 2) * self.ranks)

    def steps(self, epoch, start, ranks):
        return Steps(start, len(self.sequence(epoch)), ranks, drop_last=False)

    def is_last(self, epoch):
        return epoch == self.last

    def check_epoch(self, epoch):
        if self.last is not None and epoch > self.last:
            raise UsageError("no such epoch")
        return epoch

    def read(self, leg):
        for step in range(leg.steps.count):
            if self.broken:
                raise OSError
            yield leg.epoch, leg.steps.position(step)


class Real:
    def __init__(self, epochs):
        self.epochs, self.cursor, self.loop = epochs, Cursor(epochs, 0, has_looped=True), None
        self.set_epoch, self.seek = self.cursor.set_epoch, self.cursor.seek

    def where(self):
        return self.cursor.epoch, self.cursor.position

    def load(self, epoch, position):
        self.cursor.go_to(epoch, position, Move.LOAD)

    def open(self, count):
        feed = SimpleNamespace(rank=lambda: Rank(0, self.epochs.ranks), record=lambda cursor: None)
        feed.progress = SimpleNamespace(leg=None)
        self.loop = Loop(feed, self.cursor, count)
        self.loop._read = self.epochs.read

    def next(self):
        return next(self.loop)


class Model:
    """The rules of docs/resume.md, for one loop at a time."""

    def __init__(self, epochs):
        self.epochs, self.epoch, self.position = epochs, 0, 0
        self.moved = self.loaded = self.by_set_epoch = False

    def where(self):
        return self.epoch, self.position

    def end(self, epoch):
        return len(self.epochs.sequence(epoch))

    def jump(self, epoch, position, loaded=False, by_set_epoch=False):
        self.epoch, self.position, self.moved = epoch, position, True
        self.loaded, self.by_set_epoch, self.reading = loaded, by_set_epoch, None

    def set_epoch(self, epoch):
        self.epochs.check_epoch(epoch)
        if self.loaded and epoch < self.epoch:
            raise UsageError("replay")
        if not (self.moved and epoch == self.epoch):
            self.jump(epoch, 0, by_set_epoch=True)

    def seek(self, position):
        epoch = self.epoch if self.reading is None else self.reading
        if position > self.end(epoch):
            raise UsageError("past the end")
        self.jump(epoch, position, self.loaded)

    def load(self, epoch, position):
        self.jump(epoch, position, loaded=True)

    def open(self, count):
        self.count, self.begun, self.over = count, False, False
        self.opened_in_last = self.epochs.is_last(self.epoch)
        # The epoch that the loop is reading, and the one whose last batch it has just given.
        self.reading = self.finished = None

    def stop(self):
        self.over, self.reading = True, None
        raise StopIteration

    def stand(self, epoch, position):
        self.epoch, self.position, self.moved, self.loaded = epoch, position, False, False
        if position == self.end(epoch) and self.epochs.shuffle and not self.epochs.is_last(epoch):
            self.epoch, self.position = epoch + 1, 0

    def next(self):
        whole = self.count is None
        if self.over or self.count == 0:
            self.stop()
        if whole and not self.begun and not self.moved:
            if self.epochs.shuffle and self.position == self.end(self.epoch):
                raise UsageError("no such epoch")
            if not self.epochs.shuffle:
                self.position = 0
            elif self.position and self.epochs.ranks > 1:
                raise UsageError("stopped early")
        self.begun = True
        went_back = self.moved and not self.by_set_epoch and self.epoch <= (self.finished or 0)
        if whole and self.finished is not None and not went_back:
            self.stop()
        epoch, position = self.where()
        if self.reading is not None and self.finished is None and self.reading > epoch:
            epoch, position = self.reading, 0  # the first batch of that epoch failed
        if position == self.end(epoch):
            self.stand(epoch, position)
            self.reading = None
            if whole or (self.opened_in_last and self.epochs.is_last(epoch)):
                self.stop()
            epoch, position = self.epochs.check_epoch(epoch + 1), 0
        self.reading, self.finished = epoch, None
        if self.epochs.broken:
            raise OSError
        after = min(position + self.epochs.ranks, self.end(epoch))
        self.stand(epoch, after)
        self.finished = epoch if after == self.end(epoch) else None
        self.count = self.count and self.count - 1
        return epoch, position


def outcome(machine, name, *arguments):
    try:
        result = getattr(machine, name)(*arguments)
    except (UsageError, OSError, StopIteration) as error:
        result = type(error)
    return result, machine.where()


NEXT = st.tuples(st.just("next"))
CALLS = st.one_of(
    st.lists(NEXT, min_size=1, max_size=4),
    st.tuples(st.tuples(st.just("fail"))),
    st.tuples(st.tuples(st.just("open"), st.none() | st.integers(0, 7))),
    st.tuples(st.tuples(st.just("set_epoch"), st.integers(0, 3))),
    st.tuples(st.tuples(st.just("seek"), st.integers(0, 4))),
    st.tuples(st.tuples(st.just("load"), st.integers(0, 2), st.integers(0, 2))),
)


@settings(max_examples=300)
@given(st.booleans(), st.sampled_from([None, 0, 2]), st.sampled_from([1, 3]), st.lists(CALLS, min_size=10))
def test_any_calls_move_the_cursor_as_they_move_the_model(shuffle, last, ranks, groups):
    epochs = Epochs(shuffle, last, ranks)
    real, model = Real(epochs), Model(epochs)
    for name, *arguments in [("open", None), *(call for group in groups for call in group)]:
        epochs.broken = name == "fail"
        if name == "seek":
            arguments = [arguments[0] * ranks]
        if name == "load":
            arguments = [0 if last == 0 else arguments[0], arguments[1] * ranks]
        name = "next" if epochs.broken else name
        assert outcome(real, name, *arguments) == outcome(model, name, *arguments)
