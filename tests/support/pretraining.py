"""What the pretraining frameworks should get, worked out in plain Python from a stream's own batches."""

import datetime
import os
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards.format.manifest import LOSS_MASK
from tokenfeed.stream import CausalLM, Concat, Mix, Pack, TokenStream

WIDTH = 32
PACK = Pack(WIDTH, batch_size=2)


class Row(NamedTuple):
    ids: list
    labels: list
    #: The lengths that attend to themselves. Padding counts to the piece before it.
    spans: list
    real: list


def write_corpora(folder):
    """Also one with a loss mask, and one with fewer documents than a cluster has ranks."""
    write_corpus(folder / "web", make_documents(varied_lengths(91, 45)))
    write_corpus(folder / "code", make_documents(varied_lengths(40, 20), salt=5))
    write_corpus(folder / "few", make_documents([7, 9]))
    replies = make_documents([4 + length for length in varied_lengths(61, 25)], salt=9)
    masks = [(np.arange(len(ids)) >= 3).astype(np.uint8) for ids in replies]
    write_corpus(folder / "chat", replies, token_columns={LOSS_MASK.name: masks})
    return folder


def hide_odd_labels(batch):
    batch["labels"][batch["labels"] % 2 == 1] = -100


#: Streams with batches of 2 rows of `WIDTH` tokens.
STREAMS = {
    "pack": lambda data, **more: TokenStream(data / "web", PACK, **more),
    "aligned": lambda data, **more: TokenStream(data / "web", Pack(WIDTH, batch_size=2, align=4), **more),
    "concat": lambda data, **more: TokenStream(data / "web", Concat(WIDTH, batch_size=2), **more),
    "across": lambda data, **more: TokenStream(
        data / "web", Concat(WIDTH, batch_size=2, isolate=False), **more
    ),
    "targets": lambda data, **more: TokenStream(data / "web", PACK, objective=CausalLM(shift=True), **more),
    "masked": lambda data, **more: TokenStream(data / "chat", PACK, **more),
    "unshuffled": lambda data, **more: TokenStream(data / "web", PACK, shuffle=False, **more),
    "dropped": lambda data, **more: TokenStream(data / "web", PACK, drop_last=True, **more),
    "few": lambda data, **more: TokenStream(data / "few", PACK, **more),
    "mixture": lambda data, **more: TokenStream(
        Mix({data / "web": 2, data / "code": 1}, tokens=1500), PACK, **more
    ),
    "mapped": lambda data, **more: TokenStream(data / "web", PACK, **more).map(hide_odd_labels),
    "forked": lambda data, **more: TokenStream(data / "web", PACK, **more).fork(7, source=data / "code"),
}


def epochs_of(name):
    return range(1 if name == "mixture" else 2)


def rows_of(batch, isolates=True):
    """Each row of a batch, the empty ones too."""
    rows = []
    for number, ids in enumerate(batch["input_ids"].tolist()):
        pieces = [piece for piece in batch.pieces if piece.row == number]
        real = [any(0 <= at - piece.column < piece.length for piece in pieces) for at in range(len(ids))]
        starts = [int(piece.column) for piece in pieces] if pieces and isolates else [0]
        if "targets" in batch:
            labels = batch["targets"][number].tolist()
        else:
            labels = [*batch["labels"][number, 1:].tolist(), -100]
        spans = [stop - start for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True)]
        rows.append(Row(ids, labels, spans, real))
    return rows


def rows_in(stream, epoch=0):
    """The rows that one rank of a stream has in an epoch."""
    stream.set_epoch(epoch)
    return [row for batch in stream for row in rows_of(batch, stream.layout.isolates)]


def positions_in(spans):
    return [at for length in spans for at in range(length)]


def on_ranks(count, function):
    """What a function returns on each rank of a gloo group. Ranks are forked, to import nothing again."""
    with tempfile.TemporaryDirectory() as folder:

        def run(rank):
            os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
            store, patience = dist.FileStore(f"{folder}/store", count), datetime.timedelta(minutes=10)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=patience)
            Path(folder, str(rank)).write_bytes(pickle.dumps(function()))
            dist.barrier()

        torch.multiprocessing.start_processes(run, nprocs=count, start_method="fork")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]
