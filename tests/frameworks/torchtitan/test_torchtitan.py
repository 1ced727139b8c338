import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchtitan.components.data import TextCollator, TextSequence
from torchtitan.models.common.attention.attention import create_varlen_metadata_for_document

from support.manual import run_docstring, run_page
from support.pretraining import PACK, STREAMS, WIDTH, epochs_of, on_ranks, positions_in, rows_in, rows_of
from support.titan import fit
from tokenfeed.shards import UsageError
from tokenfeed.stream import Concat, Mix, Pack, TokenStream
from tokenfeed.stream.adapters.torchtitan import TitanDataLoader


def loader_of(stream, rank=0, ranks=1, longest=WIDTH, tokens=2 * WIDTH, **fields):
    return TitanDataLoader.Config(stream=stream, **fields).build(
        dp_world_size=ranks,
        dp_rank=rank,
        tokenizer=None,
        max_context_length=longest,
        num_tokens_per_microbatch=tokens,
    )


def plain(microbatch):
    counts = {name: getattr(microbatch, name) for name in ("loss_token_counts", "routing_token_counts")}
    return {key: value.tolist() for key, value in (microbatch.to_input_dict("cpu") | counts).items()}


def take(loader, count):
    return [plain(each) for each in itertools.islice(loader, count)]


def microbatches(rows):
    return [
        {
            "input": a.ids + b.ids,
            "labels": a.labels + b.labels,
            "positions": positions_in(a.spans + b.spans),
            "padding_mask": [not real for real in a.real + b.real],
            "loss_token_counts": sum(label != -100 for label in a.labels + b.labels),
            "routing_token_counts": [sum(a.real + b.real)],
        }
        for a, b in zip(rows[::2], rows[1::2], strict=True)
    ]


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("ranks", [1, 3])
def test_each_rank_gets_its_batches_of_one_epoch_after_another(corpora, name, ranks):
    for rank in range(ranks):
        own = STREAMS[name](corpora, dp_rank=rank, dp_world_size=ranks)
        epochs = [microbatches(rows_in(own, epoch)) for epoch in epochs_of(name)]
        whole = [each for epoch in epochs for each in epoch]
        found = take(loader_of(STREAMS[name](corpora), rank, ranks), len(whole) + 1)
        assert found[: len(whole)] == whole and len(found) == len(whole) + (name != "mixture")
        assert take(loader_of(STREAMS[name](corpora), rank, ranks, repeat=False), 1000) == epochs[0]


@pytest.mark.parametrize("depth", [0, 2])
def test_a_microbatch_is_what_torchtitans_collator_makes_of_its_documents(corpora, depth):
    stream = TokenStream(corpora / "web", Pack(2 * WIDTH, batch_size=1))
    sizes = {"num_tokens_per_microbatch": 2 * WIDTH, "max_context_length": 2 * WIDTH, "num_mtp_layers": depth}
    collate = TextCollator.Config().build(context=SimpleNamespace(**sizes))
    for batch, ours in zip(stream, loader_of(stream, longest=2 * WIDTH, num_mtp_layers=depth), strict=False):
        ids = batch["input_ids"][0].numpy()
        documents = [ids[piece.column : piece.column + piece.length] for piece in batch.pieces]
        theirs = collate([TextSequence(input_ids=d, labels=np.append(d[1:], -100)) for d in documents])
        assert [(each.dtype, each.shape) for each in ours.as_input_dict().values()] == [
            (each.dtype, each.shape) for each in theirs.as_input_dict().values()
        ]
        # Its padding is a segment of its own, where ours goes on with the last document.
        theirs.positions[theirs.padding_mask] = ours.positions[theirs.padding_mask]
        assert plain(ours) == plain(theirs)


@pytest.mark.parametrize("longest", [WIDTH, 4 * WIDTH])
@pytest.mark.parametrize("source", ["web", "few"])
def test_boundaries_fit_the_room_of_max_num_documents_with_aligned_pieces_and_fillers(
    corpora, source, longest
):
    layout, limits = Pack(WIDTH, batch_size=4, align=4, max_pieces=2), {"max_num_documents": 8}
    for rank in range(3):
        stream = TokenStream(corpora / source, layout, dp_rank=rank, dp_world_size=3)
        loader = loader_of(stream, rank, 3, longest, 4 * WIDTH, repeat=False, **limits)
        for batch, each in zip(stream, loader, strict=True):
            found = create_varlen_metadata_for_document(
                each.positions, padding_mask=each.padding_mask, max_context_length=longest, **limits
            ).cu_seq_q
            starts = (batch.pieces.row * WIDTH + batch.pieces.column).tolist()
            assert found[: len(starts)].tolist() == starts
            assert found[-1] == 4 * WIDTH and found.diff().max() <= longest


@pytest.mark.parametrize("name", ["pack", "unshuffled", "dropped", "forked", "mixture"])
def test_a_state_from_any_microbatch_goes_on_with_the_next(corpora, name):
    loader, run, states = loader_of(STREAMS[name](corpora)), [], []
    for microbatch in itertools.islice(loader, 45):
        run.append(plain(microbatch))
        states.append(json.dumps(loader.state_dict()))
    for count, state in enumerate(states, 1):
        resumed = loader_of(STREAMS[name](corpora))
        resumed.load_state_dict(json.loads(state))
        assert take(resumed, min(3, 45 - count)) == run[count : count + 3]


def test_workers_change_no_batch(corpora):
    stream = STREAMS["pack"](corpora)
    assert take(loader_of(stream, num_workers=2), 40) == take(loader_of(stream), 40)


def test_a_run_that_outlasts_its_mixture_is_refused_with_the_steps_that_work(corpora, tmp_path):
    stream = TokenStream(Mix({corpora / "web": 1}, tokens=600), PACK)
    most = len(stream) // 4

    def run():
        with pytest.raises(UsageError, match=f"Set it to {most},"):
            fit(stream, tmp_path, most + 1)
        return len(fit(stream, tmp_path, most)[0])

    assert on_ranks(1, run) == [most]


def test_the_trainer_goes_from_one_rank_to_two_and_back_through_its_checkpoints(corpora, tmp_path):
    stream, valid = STREAMS["pack"](corpora), TokenStream(corpora / "code", PACK)
    ((first, losses),) = on_ranks(1, lambda: fit(stream, tmp_path, 2, valid))
    (even, _), (odd, _) = on_ranks(2, lambda: fit(stream, tmp_path, 5))
    ((last, more),) = on_ranks(1, lambda: fit(stream, tmp_path, 10))
    middle = [[a[0], b[0], a[1], b[1]] for a, b in zip(even, odd, strict=True)]
    whole = microbatches(rows_in(stream, 0) + rows_in(stream, 1))
    assert 20 < len(stream) < 40, "The last run is meant to go into the second epoch."
    found = [each for step in first + middle + last for each in step]
    assert found == [[each["input"], each["labels"]] for each in whole[:40]]
    assert all(map(math.isfinite, losses + more))


def test_an_edited_script_resumes_from_a_distributed_checkpoint(corpora, tmp_path):
    first, longer = TokenStream(corpora / "web", PACK), Pack(4 * WIDTH, batch_size=1)
    take(loader := loader_of(first), 5)
    dcp.save({"dataloader": loader}, checkpoint_id=tmp_path)
    edited = TokenStream(corpora / "web", longer, on_change="fork")
    resumed = loader_of(edited, longest=4 * WIDTH, tokens=4 * WIDTH, repeat=False)
    dcp.load({"dataloader": resumed}, checkpoint_id=tmp_path)
    forked = first.fork(5, layout=longer)
    rest = [rows_of(forked.batch_at(at))[0] for at in range(5, len(forked))]
    assert [(each["input"], each["labels"]) for each in take(resumed, 1000)] == [row[:2] for row in rest]


def test_a_fork_at_a_state_changes_the_row_length_of_a_resumed_run(corpora):
    first = STREAMS["pack"](corpora)
    loader = loader_of(first)
    take(loader, 5)
    stream = first.fork(loader.state_dict(), layout=Pack(4 * WIDTH, batch_size=1))
    sizes = {"longest": 4 * WIDTH, "tokens": 4 * WIDTH, "repeat": False}
    with pytest.raises(UsageError, match="lasts until the fork at position 5 of epoch 0"):
        take(loader_of(stream, **sizes), 1)
    resumed = loader_of(stream, **sizes)
    resumed.load_state_dict(loader.state_dict())
    rest = [rows_of(stream.batch_at(at))[0] for at in range(5, len(stream))]
    assert [(each["input"], each["labels"]) for each in take(resumed, 1000)] == [row[:2] for row in rest]


@pytest.mark.parametrize(
    ("layout", "wrong", "advice", "right"),
    [
        (PACK, {"tokens": 128}, "Set it to 64, or use batch_size=4", {"tokens": 64}),
        (PACK, {"tokens": 100}, r"Set it to 64\.", {"tokens": 64}),
        (PACK, {"longest": 16}, "Set it to 32, or use seq_len=16", {"longest": 32}),
        (
            PACK,
            {"max_num_documents": 9},
            "Set it to 64, or use Pack with max_pieces=4",
            {"max_num_documents": 64},
        ),
        (
            Concat(WIDTH, batch_size=2, isolate=False),
            {"max_num_documents": 1},
            r"to 2\.",
            {"max_num_documents": 2},
        ),
    ],
)
def test_a_size_that_disagrees_is_refused_with_one_that_works(corpora, layout, wrong, advice, right):
    stream = TokenStream(corpora / "web", layout)
    with pytest.raises(UsageError, match=advice):
        loader_of(stream, **wrong)
    assert len(take(loader_of(stream, **right), 1)) == 1


def test_a_state_of_other_data_or_of_another_loader_is_refused(corpora):
    loader = loader_of(STREAMS["pack"](corpora, seed=0))
    with pytest.raises(UsageError, match="seed was 1"):
        loader.load_state_dict(loader_of(STREAMS["pack"](corpora, seed=1)).state_dict())
    with pytest.raises(UsageError, match="not a tokenfeed loader state"):
        loader.load_state_dict({"version": 1, "dp_world_size": 1, "dp_rank_0": {}})


def test_the_examples_run(example_folder):
    run_docstring(TitanDataLoader)
    config = run_page("frameworks.md", "torchtitan")["llama3_with_tokenfeed"]()
    assert json.loads(json.dumps(config.to_dict()))["dataloader"]["stream"] == "config.toml"
    loader = config.dataloader.build(
        dp_world_size=1,
        dp_rank=0,
        max_context_length=config.training.max_context_length,
        num_tokens_per_microbatch=config.training.num_tokens_per_microbatch_per_dp_rank,
    )
    assert torch.equal(
        next(iter(loader)).input, TokenStream.from_config("config.toml").batch_at(0)["input_ids"].ravel()
    )
