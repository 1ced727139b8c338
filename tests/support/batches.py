"""Looking at batches in tests."""

import copy
from collections import defaultdict

import torch

from tokenfeed.stream import TokenStream
from tokenfeed.stream.loading.feed import feed_of
from tokenfeed.stream.planning.run_record import HISTORY


def again(batches):
    """For a stream, a copy at the start of the epoch that `set_epoch` chose, whatever loops it has had.

    So a test can compare with a stream many times. Give `iter(stream)` to run the stream's own next loop.
    """
    if not isinstance(batches, TokenStream):
        return batches
    stream = copy.copy(batches)
    stream._feed = copy.copy(feed_of(batches))
    stream.set_epoch(feed_of(batches).chosen_epoch)
    return stream


def plain(batch):
    """A batch as lists, so that whole batches compare with ==."""
    values = {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}
    return values | {"pieces": batch.pieces.tolist(), "num_labels": batch.num_labels}


def plains(batches):
    return [plain(batch) for batch in again(batches)]


def stretches(batches):
    """(source, document, offset, ids) for each piece, with the ids taken from the tensors."""
    found = []
    for batch in again(batches):
        ids = batch["input_ids"].tolist()
        for row, column, source, document, offset, length in batch.pieces.tolist():
            found.append((source, document, offset, ids[row][column : column + length]))
    return found


def rejoin(batches, overlap=0):
    """The documents that the pieces make, in corpus order. A gap or a repeat fails."""
    documents = defaultdict(list)
    for source, document, offset, ids in sorted(stretches(batches)):
        whole = documents[source, document]
        assert offset == (len(whole) - overlap if whole else 0)
        assert ids[: len(whole) - offset] == whole[offset:]
        whole[offset:] = ids
    return list(documents.values())


def rank_streams(source, layout, world_size, **options):
    return [
        TokenStream(source, layout, dp_rank=rank, dp_world_size=world_size, **options)
        for rank in range(world_size)
    ]


def in_step_order(by_rank):
    """Each rank's batches, merged as step 0 of all ranks, step 1 of all ranks, and so on."""
    return [batch for step in zip(*by_rank, strict=True) for batch in step]


def drop_labels(batch):
    """A function for `stream.map` that a spawned worker can import. It works in place, at random."""
    batch["labels"][torch.rand(batch["labels"].shape, generator=batch.generator()) < 0.5] = -100


def without_history(state):
    """What a state has apart from the record of its run, which grows with each change."""
    return state | {"stage_marks": state["stage_marks"].partition(HISTORY)[0]}
