"""Warnings for loops that are fine with a shuffling `DataLoader`, and here give the same batches again."""

import gc
import itertools
import sys
import warnings

RESTARTED = (
    "This loop starts the epoch again, and so repeats the batches of an earlier loop that stopped inside it. "
    "To go on from there, loop over loader.steps(n), or keep one iterator. To start again with no warning, "
    "call loader.seek(0) first."
)
OVERTAKEN = (
    "This loop and another run over one loader at once, and each gets all of its batches. For several "
    "batches at a time, take them from one iterator."
)
SAME_EPOCH = (
    "This loop over a stream starts the same epoch again, with the same batches in the same order. Call "
    "stream.set_epoch(epoch) before each loop, or use stream.loader(), which counts epochs and has steps(n)."
)


def may_be_cycled() -> bool:
    """Whether the code that asked for the iterator which is being made has the name `cycle` in it.

    An iterator's `__init__` calls this. It spares nearly all loops the search in `warn_if_cycled`.
    """
    frame = sys._getframe(2).f_back
    return frame is not None and "cycle" in frame.f_code.co_names + frame.f_code.co_varnames


def warn_if_cycled(iterator: object) -> None:
    """`itertools.cycle` asks for one epoch only, so the one sign of it is that it holds the iterator."""
    if any(type(holder) is itertools.cycle for holder in gc.get_referrers(iterator)):
        warnings.warn(
            "itertools.cycle keeps every batch of the first epoch in memory, and repeats them in that order. "
            "Use loader.steps(n), which goes on into new epochs.",
            stacklevel=3,
        )
