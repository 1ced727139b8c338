"""The steps of a run in which some documents come, as JSON values and as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...stream import TokenStream
from ...stream.loading.feed import timeline_of
from .printing import counted, table

_ABSENT_SHOWN = 20


def find_pieces(
    stream: TokenStream, documents: Sequence[int], source: int, epoch: int, ranks: int, accumulation: int
) -> dict[str, Any]:
    """Each piece of the documents, with its optimizer step counted from the start of `epoch`."""
    timeline = timeline_of(stream)
    sequence = timeline.sequence(timeline.check_epoch(epoch))
    records = stream.positions_of(documents, source, epoch=epoch)
    found = [dict(zip(records.dtype.names or (), record, strict=True)) for record in records.tolist()]
    steps = sequence.steps(0, ranks)
    pieces = []
    for piece in found:
        step, rank = divmod(piece["position"], ranks)
        if step >= steps.even:
            # In the last two steps ranks split batches between them. `drop_last` leaves those batches out.
            last = range(steps.even, steps.count)
            step = next((each for each in last if piece["position"] < steps.position(each + 1)), None)
            rank = None
        if step is not None:
            pieces.append(piece | {"step": step // accumulation, "dp_rank": rank})
    absent = sorted(set(documents) - {piece["document"] for piece in pieces})
    return {"epoch": epoch, "documents": len(documents), "pieces": pieces, "absent": absent}


def piece_lines(report: dict[str, Any]) -> Iterator[str]:
    pieces, absent = report["pieces"], report["absent"]
    documents = counted(report["documents"], "document")
    yield f"Epoch {report['epoch']:,} has {counted(len(pieces), 'piece')} of {documents}. Steps count from 0."
    if pieces:
        keys = ("step", "dp_rank", "position", "document", "offset", "length")
        rows = [["shared" if piece[key] is None else str(piece[key]) for key in keys] for piece in pieces]
        yield from table([[key.removeprefix("dp_") for key in keys], *rows], ">" * len(keys))
    if absent:
        shown = ", ".join(map(str, absent[:_ABSENT_SHOWN])) + ", ..." * (len(absent) > _ABSENT_SHOWN)
        yield f"It leaves out {counted(len(absent), 'document')}: {shown}"
