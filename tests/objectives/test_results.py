"""Results by row come back in the order of the input, once each."""

import json
import multiprocessing
import os

import numpy as np
import pytest
import torch

from support.batches import rank_streams
from support.corpora import make_documents, varied_lengths, write_corpus
from support.vocabularies import loaded
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, Concat, Mix, Pack, Pad, TokenStream, in_input_order
from tokenfeed.tools import build

DOCUMENTS = make_documents(varied_lengths(101, 30))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), DOCUMENTS)


def echoes(batches):
    """Each row's own ids as its result, so that a result shows where it came from."""
    for batch in batches:
        rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        yield batch, [ids[real].tolist() for ids, real in rows]


def values(results):
    return [result.value for result in results]


@pytest.mark.parametrize(
    "layout",
    [
        Bucket(32, batch_size=7),
        Bucket(32, max_tokens=100, padding_side="left"),
        Pad(32, batch_size=8, pad_to_multiple_of=32),
    ],
)
def test_shuffled_rows_come_back_in_order_without_those_that_fill_a_batch(corpus, layout):
    stream = TokenStream(corpus, layout, objective=None)
    results = in_input_order(stream, echoes(stream))
    assert values(results) == DOCUMENTS
    assert [(each.document, each.line) for each in results] == [(n, n + 1) for n in range(101)]


def test_a_split_document_has_a_result_for_each_piece_and_a_truncated_one_has_one(corpus):
    stream = TokenStream(corpus, Bucket(12, batch_size=5), objective=None)
    assert [
        (each.document, each.offset, each.length, each.value)
        for each in in_input_order(stream, echoes(stream))
    ] == [
        (number, at, len(ids[at : at + 12]), ids[at : at + 12])
        for number, ids in enumerate(DOCUMENTS)
        for at in range(0, len(ids), 12)
    ]
    stream = TokenStream(corpus, Bucket(12, batch_size=5, overflow="truncate"), objective=None)
    assert values(in_input_order(stream, echoes(stream))) == [ids[:12] for ids in DOCUMENTS]


def test_corpora_keep_the_order_of_their_list(corpus, tmp_path):
    first = make_documents([3, 20, 1], salt=5)
    stream = TokenStream([write_corpus(tmp_path, first), corpus], Bucket(32, batch_size=7), objective=None)
    results = in_input_order(stream, echoes(stream))
    assert values(results) == first + DOCUMENTS
    assert [each.source for each in results] == [0] * 3 + [1] * 101


def test_results_name_their_file_and_line_when_some_lines_were_skipped(tmp_path):
    files = {
        "a.jsonl": ['{"text": ""}', '{"text": "A much longer line than the rest"}', "{", '{"text": "Two"}'],
        "b.jsonl": ['{"text": null}', "", '{"text": "And three"}'],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    tokenizer, paths = loaded("trained"), [tmp_path / name for name in files]
    with pytest.warns(UserWarning, match="skipped"):
        corpus = build(paths, tmp_path / "out", tokenizer=tokenizer, eos=False, on_error="skip", workers=1)
    stream = TokenStream(corpus, Bucket(64, batch_size=2), objective=None)
    assert [
        (each.input, each.line, tokenizer.decode(each.value))
        for each in in_input_order(stream, echoes(stream))
    ] == [
        ("a.jsonl", 2, "A much longer line than the rest"),
        ("a.jsonl", 4, "Two"),
        ("b.jsonl", 3, "And three"),
    ]


@pytest.mark.parametrize("kind", [lambda rows: rows, lambda rows: rows.detach().numpy(), list])
def test_values_are_copied_out_of_a_buffer_that_is_used_again(corpus, kind):
    stream = TokenStream(corpus, Bucket(32, batch_size=7), objective=None)
    buffer = torch.zeros(7, 1000)

    def first_ids():
        for batch in stream:
            rows = len(batch["input_ids"])
            buffer[:rows, 0] = batch["input_ids"][:, 0]
            yield batch, kind(buffer[:rows, 0].requires_grad_())

    assert np.array(values(in_input_order(stream, first_ids()))).tolist() == [ids[0] for ids in DOCUMENTS]


@pytest.mark.parametrize("layout", [Pack(16, batch_size=3), Concat(16, batch_size=3)], ids=str)
def test_a_packed_rows_values_for_each_token_go_to_their_own_pieces(corpus, layout):
    ranks = rank_streams(corpus, layout, 5)
    given = [(batch, batch["input_ids"]) for stream in ranks for batch in stream]
    documents = [[] for _ in DOCUMENTS]
    for result in in_input_order(ranks[0], given):
        assert (result.offset, result.length) == (len(documents[result.document]), len(result.value))
        documents[result.document] += result.value.tolist()
    assert documents == DOCUMENTS
    with pytest.raises(UsageError, match="Pass every batch"):
        in_input_order(ranks[0], given[1:])


def test_missing_and_repeated_batches_are_refused(corpus):
    stream = TokenStream(corpus, Pad(32, batch_size=10), objective=None, shuffle=False)
    given = list(echoes(stream))
    with pytest.raises(UsageError, match="results for 91 rows, and the stream has 101"):
        in_input_order(stream, given[1:])
    with pytest.raises(UsageError, match="Document 10 has two results"):
        in_input_order(stream, [given[1], *given[1:]])
    dropping = TokenStream(corpus, stream.layout, objective=None, drop_last=True)
    with pytest.raises(UsageError, match="without drop_last"):
        in_input_order(dropping, echoes(dropping))
    alone = rank_streams(corpus, stream.layout, 2, objective=None)[0]
    with pytest.raises(UsageError, match="start the process group"):
        in_input_order(alone, echoes(alone))


@pytest.mark.parametrize(
    ("given", "found"),
    [
        (torch.zeros(3, 2), "not 3"),
        (torch.tensor(1.0), "a single Tensor"),
        ({"logits": 1, "loss": 2}, "a single dict"),
        ("ab", "a single str"),
        (None, "a single NoneType"),
    ],
)
def test_values_that_are_not_by_row_are_refused(corpus, given, found):
    stream = TokenStream(corpus, Pad(32, batch_size=2), objective=None)
    with pytest.raises(UsageError, match=f"2 rows needs 2 values, .*{found}"):
        in_input_order(stream, [(stream.batch_at(0), given)])


def test_streams_and_batches_whose_rows_have_no_one_line_are_refused(corpus):
    packed = TokenStream(corpus, Pack(32, batch_size=2))
    with pytest.raises(UsageError, match=r"shape \(rows, 32, ...\). Use Bucket or Pad"):
        in_input_order(packed, ((batch, batch["input_ids"].sum(1)) for batch in packed))
    with pytest.raises(UsageError, match="A mixture, a fork or a repeated view"):
        in_input_order(TokenStream(Mix({corpus.url: 1}, tokens=500), Pad(32, batch_size=2)), [])
    stream = TokenStream(corpus, Pad(32, batch_size=1))
    with pytest.raises(UsageError, match="starts with a dict"):
        in_input_order(stream, [(dict(stream.batch_at(0)), [0])])


def run_rank(rank, folder, url, few_url):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", (folder / "group").as_uri(), rank=rank, world_size=4)
    layout = Bucket(32, batch_size=7)
    streams = [
        TokenStream(url, layout, objective=None),
        # Two processes for each data-parallel rank, as under tensor parallelism.
        TokenStream(url, layout, objective=None, dp_rank=rank // 2, dp_world_size=2),
        TokenStream(few_url, layout, objective=None),
    ]
    found = [values(in_input_order(stream, echoes(stream))) for stream in streams]
    streams[0].set_epoch(0)
    sums = ((batch, (batch["input_ids"] * batch["attention_mask"]).sum(1)) for batch in streams[0])
    found.append(torch.stack(values(in_input_order(streams[0], sums))).tolist())
    (folder / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def test_each_of_four_processes_gets_every_result_even_with_fewer_rows_than_ranks(corpus, tmp_path):
    few = write_corpus(tmp_path / "few", DOCUMENTS[:3])
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=run_rank, args=(rank, tmp_path, corpus.url, few.url)) for rank in range(4)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(120)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    expected = [DOCUMENTS, DOCUMENTS, DOCUMENTS[:3], [sum(ids) for ids in DOCUMENTS]]
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)] == [expected] * 4
