"""overflow="drop" leaves out the documents that are longer than a row, and counts them."""

import logging
import pickle

import pytest

from support.batches import in_step_order, plains, rank_streams, rejoin, stretches
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import Bucket, CausalLM, Mix, Pack, Pad, TokenStream

WIDTH = 24
DOCUMENTS = make_documents(
    [*varied_lengths(400, 40), *[200] * 30, WIDTH, WIDTH + 1, *varied_lengths(300, 70)]
)
SHORT = [number for number, ids in enumerate(DOCUMENTS) if len(ids) <= WIDTH]
LONG = [number for number, ids in enumerate(DOCUMENTS) if len(ids) > WIDTH]
LAYOUTS = [
    Pack(WIDTH, batch_size=3, overflow="drop"),
    Bucket(WIDTH, max_tokens=100, overflow="drop"),
    Pad(WIDTH, batch_size=5, overflow="drop"),
]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("mixed"), DOCUMENTS)


@pytest.fixture(scope="module")
def only_long(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("long"), make_documents([30, 100, 25], salt=5))


def tokens_of(numbers):
    return sum(len(DOCUMENTS[number]) for number in numbers)


def documents_of(batches):
    return sorted(document for _, document, _, _ in stretches(batches))


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: type(layout).__name__)
def test_each_document_that_fits_comes_once_and_the_rest_are_counted(corpus, layout, caplog):
    streams = rank_streams(corpus, layout, 3)
    with caplog.at_level(logging.WARNING, "tokenfeed"):
        epochs = [list(stream) for stream in streams]
    assert [len(epoch) for epoch in epochs] == [len(streams[0])] * 3
    assert rejoin(in_step_order(epochs)) == [DOCUMENTS[number] for number in SHORT]
    assert f"{len(LONG)} documents are longer than a row of 24 tokens. They are dropped" in caplog.text

    summary = streams[0].summary()
    assert (summary.documents_dropped, summary.tokens_dropped) == (len(LONG), tokens_of(LONG))
    assert (summary.tokens, summary.documents_cut, summary.sources[0].passes) == (tokens_of(SHORT), 0, 1)


def test_reports_know_only_the_documents_that_come(corpus):
    stream = TokenStream(corpus, LAYOUTS[0])
    wanted = sorted((int(each), batch.position) for batch in stream for each in batch.pieces.document)
    found = stream.positions_of(range(len(corpus)))
    assert sorted(zip(found.document.tolist(), found.position.tolist(), strict=True)) == wanted
    (consumed,), (unseen,) = stream.consumed(at=len(stream)), stream.unseen(at=len(stream))
    assert (consumed.tokens, consumed.passes) == (tokens_of(SHORT), 1)
    assert unseen.documents.tolist() == LONG


def test_a_view_counts_only_its_own_long_documents(corpus):
    stream = TokenStream(corpus.select(documents=range(0, len(corpus), 2)), LAYOUTS[2])
    assert documents_of(stream) == [number for number in SHORT if number % 2 == 0]
    assert stream.summary().documents_dropped == sum(number % 2 == 0 for number in LONG)


def test_a_resumed_or_pickled_stream_goes_on_alike(corpus):
    stream = TokenStream(corpus, LAYOUTS[1])
    whole, loader = plains(stream), stream.loader()
    list(loader.steps(11))
    resumed = pickle.loads(pickle.dumps(TokenStream(corpus, LAYOUTS[1]))).loader(num_workers=2)
    resumed.load_state_dict(loader.state_dict())
    assert plains(resumed) == whole[11:]


def test_a_mixture_has_its_shares_in_delivered_tokens(corpus, tmp_path):
    other = write_corpus(tmp_path, make_documents(varied_lengths(500, WIDTH), salt=3))
    stream = TokenStream(Mix({corpus: 3, other: 1}, tokens=12_000), LAYOUTS[2])
    found = stretches(stream)
    tokens = [sum(len(ids) for source, _, _, ids in found if source == own) for own in (0, 1)]
    assert tokens == pytest.approx([9000, 3000], abs=WIDTH)
    summary = stream.summary()
    assert [source.tokens for source in summary.sources] == tokens
    assert summary.sources[0].passes == tokens[0] / tokens_of(SHORT)
    assert summary.documents_dropped == len(LONG)
    assert documents_of(TokenStream(Mix({corpus: 1}), LAYOUTS[2])) == SHORT


def test_a_source_with_nothing_short_enough(corpus, only_long):
    union = TokenStream([only_long, corpus], LAYOUTS[0])
    assert documents_of(union) == documents_of(union.fork(at=7, seed=1)) == SHORT
    assert union.summary().documents_dropped == len(LONG) + 3
    for source in (only_long, Mix({only_long: 1, corpus: 1}, tokens=1000)):
        with pytest.raises(
            UsageError, match=f"Every document of {only_long.name} is longer than a row of 24"
        ):
            TokenStream(source, LAYOUTS[0])
    first = TokenStream(only_long, Pad(100, batch_size=1))
    later = first.fork(at=1, source=Mix({corpus: 1}), layout=LAYOUTS[2])
    assert documents_of(list(later)[1:]) == SHORT


@pytest.mark.parametrize("at", [0, 17, -1])
def test_a_fork_to_longer_rows_delivers_what_was_dropped(corpus, at):
    first = TokenStream(corpus, LAYOUTS[0])
    stream = first.fork(at=at % len(first), layout=Pack(256, batch_size=2, overflow="drop"))
    assert rejoin(stream) == DOCUMENTS
    summary = stream.summary()
    assert (summary.tokens, summary.tokens_dropped, summary.documents_dropped) == (corpus.num_tokens, 0, 0)
    assert stream.consumed(at=len(stream))[0].passes == 1


@pytest.mark.parametrize("before", [LAYOUTS[0], Pack(32, batch_size=3)], ids=["drop", "split"])
def test_a_fork_counts_what_the_epoch_never_had(corpus, before):
    stream = TokenStream(corpus, before).fork(at=40, layout=LAYOUTS[2])
    had = [0] * len(DOCUMENTS)
    for _, document, _, ids in stretches(stream):
        had[document] += len(ids)
    summary = stream.summary()
    assert (summary.tokens, summary.tokens_dropped) == (sum(had), corpus.num_tokens - sum(had))
    assert summary.documents_dropped == sum(own < len(ids) for own, ids in zip(had, DOCUMENTS, strict=True))


def test_a_mixture_that_forks_to_longer_rows_begins_with_what_it_dropped(corpus):
    first = TokenStream(Mix({corpus: 1}, tokens=2 * tokens_of(SHORT)), LAYOUTS[2])
    source, layout = Mix({corpus: 1}, tokens=tokens_of(LONG)), Pad(256, batch_size=4)
    assert documents_of(list(first.fork(at=len(first), source=source, layout=layout))[len(first) :]) == LONG
    again = first.fork(at=len(first), source=Mix({corpus: 1}, tokens=tokens_of(SHORT)), seed=1)
    assert documents_of(list(again)[len(first) :]) == SHORT


@pytest.mark.heavy
def test_dropping_at_production_sizes(production):
    corpus = Corpus(production / "long")
    lengths = corpus.table(["tokens"])["tokens"].to_numpy()
    width = int(sorted(lengths)[len(lengths) // 2])
    stream = TokenStream(corpus, Pack(width, batch_size=4, overflow="drop"), objective=CausalLM())
    found = sorted((int(each.document), int(each.length)) for batch in stream for each in batch.pieces)
    assert found == [(number, length) for number, length in enumerate(lengths.tolist()) if length <= width]
    assert stream.summary().tokens_dropped == lengths[lengths > width].sum()
