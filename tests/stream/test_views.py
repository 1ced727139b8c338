"""A view streams like a corpus: each chosen token comes once, and no other does."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.batches import in_step_order, plains, rank_streams, rejoin, stretches, without_history
from support.corpora import make_documents, write_corpus
from support.production import write_lengths
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, Mix, Pack, Pad, TokenStream
from tokenfeed.stream.core.sources import Sources
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.planning.stage import Order
from tokenfeed.stream.reading.buffer import read_buffer

pytestmark = pytest.mark.filterwarnings(
    "ignore:Pack fills", "ignore:The chosen documents", "ignore:.*repeats teach"
)
LAYOUTS = [
    Pack(48, batch_size=5),
    Concat(16, batch_size=9),
    Bucket(48, batch_size=5),
    Bucket(48, max_tokens=200),
    Pad(100, batch_size=5),
]


@pytest.fixture
def fetched(monkeypatch):
    blocks, fetch = [], Sources.fetch
    monkeypatch.setattr(Sources, "fetch", lambda self, own: blocks.extend(own.tolist()) or fetch(self, own))
    return blocks


@settings(max_examples=40)
@given(
    chosen=st.sets(st.integers(0, 569), min_size=1)
    | st.builds(lambda a, n: set(range(a, 570, n)), st.integers(0, 300), st.integers(1, 9)),
    layout=st.sampled_from(LAYOUTS),
    ranks=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    stop=st.floats(0, 0.99),
    lanes=st.sampled_from([None, 3]),
)
def test_each_chosen_token_comes_once_across_a_resume(corpus, documents, chosen, layout, ranks, stop, lanes):
    view = corpus.select(documents=sorted(chosen))
    before, after = (
        [stream.loader() for stream in rank_streams(view, layout, size, lanes=lanes)] for size in ranks
    )
    batches = [batch for loader in before for batch in loader.steps(int(stop * len(loader)))]
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    batches += in_step_order([list(loader) for loader in after])
    assert sorted({piece[1] for piece in stretches(batches)}) == sorted(chosen)
    assert rejoin(batches) == [documents[number] for number in sorted(chosen)]


@pytest.mark.parametrize(
    ("layout", "fraction"), [(Pack(2048, batch_size=8), 0.5), (Concat(2048, batch_size=8), 0.12)]
)
def test_a_view_at_production_size(production, layout, fraction):
    view = Corpus(production / "long").select(fraction=fraction)
    streams = rank_streams(view, layout, 2, objective=CausalLM())
    found = {}
    for batch in in_step_order(list(map(list, streams))):
        for row, column, _, document, offset, length in batch.pieces.tolist():
            found[document, offset] = batch["input_ids"][row, column : column + length].numpy()
    assert sorted({document for document, _ in found}) == list(view.documents)
    assert np.array_equal(np.concatenate([found[key] for key in sorted(found)]), np.concatenate(list(view)))
    assert streams[0].summary().tokens == view.num_tokens
    assert streams[0].summary().fill > 0.99


def test_a_sparse_view_has_full_buffers_and_keeps_only_what_is_chosen(tmp_path):
    corpus = write_lengths(tmp_path, [500] * 40_000)
    view = corpus.select(documents=range(0, 40_000, 9))
    stream = TokenStream(view, Pack(512, batch_size=8), objective=CausalLM())
    with pytest.warns(UserWarning, match=r"about 9 bytes are read.*build\(view"):
        assert stream.summary().bytes_read_per_byte == pytest.approx(9, rel=0.01)
    (stage,) = timeline_of(stream).sequence(0).stages
    held = [len(read_buffer(Order(stage, 0), turn).decoded.ids) for turn in range(len(stage.plan.counts))]
    assert held == pytest.approx([view.num_tokens / 2] * 2, rel=0.01)
    assert sum(held) == view.num_tokens


def test_a_block_with_nothing_chosen_is_never_read(tmp_path, fetched):
    corpus = write_corpus(tmp_path, make_documents([32] * 400))
    view = corpus.select(documents=[0, 1, 7, 200, 399])
    for source in (view, Mix({view: 1}, tokens=5000)):
        fetched.clear()
        list(TokenStream(source, Pack(32, batch_size=2)))
        assert set(fetched) == {0, 3, 100, 199}


def test_a_view_of_everything_has_the_corpus_order_and_states(corpus):
    whole, view = (TokenStream(each, LAYOUTS[0]) for each in (corpus, corpus.select(exclude=[])))
    assert plains(view) == plains(whole)
    assert without_history(view.loader().state_dict()) == without_history(whole.loader().state_dict())
    whole.loader().load_state_dict(view.loader().state_dict())


def test_an_empty_view_and_a_state_of_other_documents_are_refused(corpus):
    with pytest.raises(UsageError, match="has no documents"):
        TokenStream(corpus.select(documents=[]), LAYOUTS[0])
    one, same, other = (
        TokenStream(view, LAYOUTS[0]).loader()
        for view in (
            corpus.select(exclude=[3]),
            corpus.select(documents=set(range(570)) - {3}),
            corpus.select(exclude=[4]),
        )
    )
    next(iter(one))
    same.load_state_dict(one.state_dict())
    assert same.position == 1
    with pytest.raises(UsageError, match="from another stream"):
        other.load_state_dict(one.state_dict())


@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=lambda layout: layout.describe())
def test_views_of_one_corpus_are_sources_of_their_own(corpus, documents, layout):
    most, few = corpus.select(exclude=range(0, 570, 50)), corpus.select(documents=range(0, 570, 50))
    assert rejoin(TokenStream([most, few], layout)) == [
        documents[n] for n in [*most.documents, *few.documents]
    ]
    stages = [Mix({most: 1, few: 1}, tokens=10 * few.num_tokens), Mix({few: 1}, tokens=3 * few.num_tokens)]
    times = Counter()
    for source, document, offset, ids in stretches(TokenStream(stages, layout, lanes=2)):
        assert ids == documents[document][offset : offset + len(ids)]
        assert (document % 50 == 0) == bool(source)
        times.update((source, document, offset + k) for k in range(len(ids)))
    assert {(source, count) for (source, _, _), count in times.items()} == {(0, 1), (1, 8)}


def test_a_view_reaches_spawned_workers(corpus, forkserver):
    stream = TokenStream(corpus.select(fraction=0.3), LAYOUTS[0])
    assert plains(stream.loader(1, multiprocessing_context=forkserver)) == plains(stream)


@pytest.mark.parametrize(
    "layout", [*LAYOUTS, Pad(16, batch_size=5, overlap=3)], ids=lambda layout: layout.describe()
)
@pytest.mark.parametrize("kind", ["corpus", "view", "mixture"])
def test_positions_of_finds_every_piece_without_reading_a_token(corpus, layout, kind, fetched):
    view = corpus.select(documents=range(0, 570, 2))
    mixture = [Mix({corpus: 1, view: 4}, tokens=tokens) for tokens in (9000, 31_000)]
    source, number, epoch = {"corpus": (corpus, 0, 1), "view": (view, 0, 0), "mixture": (mixture, 1, 0)}[kind]
    stream, wanted = TokenStream(source, layout, lanes=3, drop_last=kind == "view"), range(0, 570, 19)
    stream.set_epoch(epoch)
    found = stream.positions_of(wanted, number)
    assert fetched == []
    expected = [
        (batch.position, document, offset, length)
        for batch in stream
        for _, _, _, document, offset, length in batch.pieces.tolist()
        if document in wanted
    ]
    assert found[["position", "document", "offset", "length"]].tolist() == sorted(expected)


def test_positions_of_names_what_does_not_exist(corpus):
    stream = TokenStream(corpus, LAYOUTS[0])
    assert len(stream.positions_of([])) == 0
    for arguments, message in [
        (([570],), "no document 570"),
        (([1], 1), "no source 1"),
        ((3,), "a list of numbers"),
    ]:
        with pytest.raises(UsageError, match=message):
            stream.positions_of(*arguments)
