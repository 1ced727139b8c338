"""Labels, targets and positions, as literal values and against their definitions."""

import copy
import pickle

import numpy as np
import pytest
import torch

from support.batches import in_step_order, plain, rank_streams
from support.corpora import write_corpus
from tokenfeed.stream import Batch, Bucket, CausalLM, Concat, Pack, Pad, TokenStream

X = -100
TWO = [[11, 12, 13, 0], [21, 0]]


def first_batch(path, documents, layout, objective=None, **corpus):
    stream = TokenStream(
        write_corpus(path, documents, **corpus), layout, shuffle=False, objective=objective or CausalLM()
    )
    return next(iter(stream))


def test_a_real_eos_is_a_label_although_it_is_the_pad_id(tmp_path):
    batch = first_batch(tmp_path, TWO, Pad(8, batch_size=2, pad_to_multiple_of=1))
    assert plain(batch) == {
        "input_ids": [[11, 12, 13, 0], [21, 0, 0, 0]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
        "labels": [[X, 12, 13, 0], [X, 0, X, X]],
        "pieces": [(0, 0, 0, 0, 0, 4), (1, 0, 0, 1, 0, 2)],
        "num_labels": 4,
    }


def test_a_packed_batch_restarts_positions_at_each_piece_and_at_the_padding(tmp_path):
    batch = first_batch(tmp_path, TWO, Pack(8, batch_size=2), first_position=2)
    assert plain(batch) == {
        "input_ids": [[11, 12, 13, 0, 21, 0, 0, 0], [0] * 8],
        "position_ids": [[2, 3, 4, 5, 2, 3, 2, 3], [2, 3, 4, 5, 6, 7, 8, 9]],
        "use_cache": False,
        "labels": [[X, 12, 13, 0, X, 0, X, X], [X] * 8],
        "pieces": [(0, 0, 0, 0, 0, 4), (0, 4, 0, 1, 0, 2)],
        "num_labels": 4,
    }
    assert {batch[key].dtype for key in ("input_ids", "position_ids", "labels")} == {torch.int64}


def test_without_isolation_positions_run_through_and_every_token_is_a_label(tmp_path):
    batch = plain(first_batch(tmp_path, TWO, Concat(8, batch_size=1, isolate=False)))
    assert batch["position_ids"] == [list(range(8))]
    assert (batch["labels"], batch["num_labels"]) == ([[11, 12, 13, 0, 21, 0, X, X]], 5)


def test_left_padding_comes_with_positions(tmp_path):
    batch = plain(first_batch(tmp_path, TWO, Pad(4, batch_size=2, padding_side="left")))
    assert batch["position_ids"] == [[0, 1, 2, 3], [0, 1, 0, 1]]
    assert batch["labels"] == [[X, 12, 13, 0], [X, X, X, 0]]


def test_shifted_targets_reach_across_a_cut(tmp_path):
    batch = plain(first_batch(tmp_path, TWO, Pack(3, batch_size=2), CausalLM(shift=True)))
    assert list(batch) == ["input_ids", "position_ids", "targets", "pieces", "num_labels"]
    assert (batch["input_ids"], batch["targets"]) == ([[11, 12, 13], [0, 21, 0]], [[12, 13, 0], [X, 0, X]])


@pytest.fixture(scope="module")
def masked(tmp_path_factory, documents):
    masks = [(np.array(ids) % 3 > 0).astype(np.uint8) for ids in documents]
    return write_corpus(tmp_path_factory.mktemp("masked"), documents, token_columns={"loss_mask": masks})


@pytest.mark.filterwarnings("ignore:Some rows have nothing to learn")
@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        Pack(16, batch_size=5, overflow="split"),
        Concat(15, batch_size=5, overflow="split"),
        Bucket(16, batch_size=5, overlap=3),
        Pad(13, batch_size=5, overlap=1),
    ],
    ids=str,
)
def test_each_labelled_token_is_predicted_once_from_the_token_before(masked, documents, layout, shift):
    predicted, piece_starts = [], set()
    for batch in in_step_order(map(list, rank_streams(masked, layout, 3, objective=CausalLM(shift=shift)))):
        labels = batch["targets" if shift else "labels"].tolist()
        own = [
            (document, offset + i + shift, labels[row][column + i])
            for row, column, _, document, offset, length in batch.pieces.tolist()
            for i in range(length)
            if labels[row][column + i] != X
        ]
        assert batch.num_labels == len(own) == sum(label != X for row in labels for label in row)
        predicted += own
        piece_starts |= {(piece.document, piece.offset) for piece in batch.pieces}
    # Unshifted labels cannot predict a piece's first token, unless overlap had it in the piece before.
    lost = set() if shift or getattr(layout, "overlap", 0) else piece_starts
    assert sorted(predicted) == [
        (number, place, id_)
        for number, ids in enumerate(documents)
        for place, id_ in enumerate(ids)
        if place and id_ % 3 and (number, place) not in lost
    ]


@pytest.mark.filterwarnings("ignore:Some rows have nothing to learn")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("seq_len", "batch_size"), [(16, 3), (2, 1)])
def test_nanogpt_targets_are_the_ids_moved_by_one(masked, shuffle, seq_len, batch_size):
    layout = Concat(seq_len, batch_size=batch_size, isolate=False, overflow="split")
    stream = TokenStream(masked, layout, objective=CausalLM(shift=True), shuffle=shuffle, lanes=1)
    pairs = [(batch["input_ids"].ravel().tolist(), batch["targets"].ravel().tolist()) for batch in stream]
    ids, targets = ([value for pair in pairs for value in pair[side]] for side in (0, 1))
    expected = [id_ if id_ % 3 else X for id_ in ids[1 : masked.num_tokens]]
    assert targets == expected + [X] * (len(ids) - len(expected))


def test_rows_with_nothing_to_learn_are_reported(tmp_path):
    mask = {"loss_mask": [np.array([0, 0, 0, 1], np.uint8)]}
    with pytest.warns(UserWarning, match="nothing to learn"):
        batch = first_batch(tmp_path, TWO[:1], Pad(2, batch_size=1, overflow="split"), token_columns=mask)
    assert (batch.num_labels, batch["num_items_in_batch"]) == (0, 1)


def test_flash_keys_bound_every_piece_and_the_padding(tmp_path):
    batch = first_batch(tmp_path, TWO, Pack(7, batch_size=2), CausalLM(flash_keys=True))
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 4, 6, 7, 14]
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    assert batch["max_length_q"] == batch["max_length_k"] == 7
    batch = first_batch(tmp_path, TWO, Pack(7, batch_size=1), CausalLM(flash_keys=True))
    assert batch["max_length_q"] == 4
    batch = first_batch(tmp_path, TWO, Pack(7, batch_size=1), CausalLM(flash_keys=True, flash_pad_to=5))
    assert (batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]) == ([0, 4, 6, 7, 7, 7], 7)


def test_a_batch_keeps_its_attributes_when_moved_copied_or_pickled(tmp_path):
    batch = first_batch(tmp_path, TWO, Pack(8, batch_size=2), CausalLM(flash_keys=True))
    for other in (batch.to("cpu"), batch.copy(), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        assert (type(other), plain(other)) == (Batch, plain(batch))
    assert batch.to("meta")["labels"].is_meta and not batch["labels"].is_meta
    assert {key: value.to("meta") for key, value in batch.items()}["use_cache"] == 0


def test_ids_past_16_bits_arrive_whole(tmp_path):
    batch = first_batch(
        tmp_path, [[70_000, 65_536, 65_535]], Pack(2, batch_size=2), CausalLM(shift=True), size=70_001
    )
    assert batch["input_ids"].tolist() == [[70_000, 65_536], [65_535, 0]]
    assert batch["targets"].tolist() == [[65_536, 65_535], [X, X]]
