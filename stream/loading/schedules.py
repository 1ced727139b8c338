"""The two common schedules, each a chain of forks at so many tokens."""

import dataclasses
from collections.abc import Callable, Mapping

from ...shards import UsageError
from ..core.settings import whole_number
from ..layouts import Layout
from ..layouts.base import PackedLayout
from ..planning.timeline import MOST_FORKS
from .dataset import TokenStream
from .feed import timeline_of


def batch_size_ramp(stream: TokenStream, sizes: Mapping[int, int]) -> TokenStream:
    """Fork a stream so that its `batch_size` changes after so many tokens.

    A change falls at the first position that has at least that many tokens before it, over all ranks and
    epochs. Each batch counts as `batch_size * seq_len` tokens, padding included. With `balance`, the change
    waits for the end of a run, so that steps stay in line with runs.

    Args:
        stream: A stream of `Pack` or `Concat`, with the batch size that the run begins with.
        sizes: For each number of tokens, the rows in one rank's batch from there on.

    Returns:
        A new stream, with one fork for each change.

    Raises:
        UsageError: For another layout, or a change before the stream's last fork or after a mixture's end.

    Examples:
        >>> from tokenfeed.stream import Pack, TokenStream, batch_size_ramp
        >>> stream = batch_size_ramp(TokenStream("corpus/", Pack(100, batch_size=1)), {1000: 2, 3000: 4})
        >>> [len(stream.batch_at(position)["input_ids"]) for position in (9, 10, 19, 20)]
        [1, 2, 2, 4]
    """
    return _fork_at_tokens(stream, sizes, lambda layout, rows: dataclasses.replace(layout, batch_size=rows))


def length_curriculum(stream: TokenStream, lengths: Mapping[int, int]) -> TokenStream:
    """Fork a stream so that its `seq_len` changes after so many tokens, and a batch keeps its tokens.

    A batch then has as many rows as fit in a batch of `stream.layout`, and at least one. The changes fall
    where those of `batch_size_ramp` do.

    Args:
        stream: A stream of `Pack` or `Concat`, with the row length that the run begins with.
        lengths: For each number of tokens, the tokens in a row from there on.

    Returns:
        A new stream, with one fork for each change.

    Raises:
        UsageError: For another layout, or a change before the stream's last fork or after a mixture's end.

    Examples:
        >>> from tokenfeed.stream import Pack, TokenStream, length_curriculum
        >>> stream = length_curriculum(TokenStream("corpus/", Pack(50, batch_size=8)), {2000: 200})
        >>> [tuple(stream.batch_at(position)["input_ids"].shape) for position in (4, 5)]
        [(8, 50), (2, 200)]
    """

    def with_length(layout: PackedLayout, length: int) -> PackedLayout:
        return dataclasses.replace(layout, seq_len=length, batch_size=max(_tokens_in(layout) // length, 1))

    return _fork_at_tokens(stream, lengths, with_length)


def _fork_at_tokens(
    stream: TokenStream, schedule: Mapping[int, int], change: Callable[[PackedLayout, int], PackedLayout]
) -> TokenStream:
    if not isinstance(schedule, Mapping):
        raise UsageError(f"A schedule is a dict from tokens to values, as {{10**9: 8}}, not {schedule!r}.")
    if len(timeline_of(stream).periods) - 1 + len(schedule) > MOST_FORKS:
        raise UsageError(
            f"A stream has at most {MOST_FORKS} forks, and this schedule adds {len(schedule):,}. Use fewer."
        )
    layout, layouts = _packed(stream.layout), {}
    for tokens, value in schedule.items():
        # People write 1e9 for a number of tokens, as `Mix` allows.
        count = int(tokens) if isinstance(tokens, float) and tokens % 1 == 0 else tokens
        count = whole_number("A schedule's tokens", count, least=0)
        layouts[count] = change(layout, whole_number(f"The value at {count:,} tokens", value))
    for tokens in sorted(layouts):
        timeline = timeline_of(stream)
        (epoch, position), excess = timeline.point_after(tokens, lambda period: _tokens_in(period.layout))
        if position == len(timeline.sequence(epoch)):
            raise UsageError(
                f"The change at {tokens:,} tokens would never come: the mixture's batches end after "
                f"{tokens + excess:,}. Leave it out, or raise the mixture's tokens."
            )
        if (boundary := timeline.run_boundary(epoch, position)) < len(timeline.sequence(epoch)):
            position = boundary
        if (epoch, position) < timeline.last.start:
            raise UsageError(
                f"The change at {tokens:,} tokens falls at position {position:,} of epoch {epoch}, so it "
                f"would undo the stream's fork at position {timeline.last.start.position:,} of epoch "
                f"{timeline.last.start.epoch}. Make the changes in the order in which the run meets them."
            )
        stream = stream.fork(position, epoch=epoch, layout=layouts[tokens])
    return stream


def _tokens_in(layout: Layout) -> int:
    return _packed(layout).batch_size * layout.width


def _packed(layout: Layout) -> PackedLayout:
    if not isinstance(layout, PackedLayout):
        raise UsageError(
            f"A schedule in tokens needs Pack or Concat, since the batches of {layout.describe()} differ in "
            "size. Use stream.fork(position, layout=...) for each change."
        )
    return layout
