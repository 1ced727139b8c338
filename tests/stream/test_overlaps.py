"""Plan version 3: sources with documents in common, forks that keep their overlap, and versions of forks."""

import itertools
import json

import numpy as np
import pytest

from support.batches import plains, rejoin
from support.corpora import make_documents, varied_lengths, write_corpus
from support.counting import Counts
from support.production import BLOCK, spread_lengths, write_lengths
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, ExtractiveQA, Mix, Pack, Pad, TokenStream
from tokenfeed.tools import build

pytestmark = pytest.mark.filterwarnings("ignore:Pack fills", "ignore:The chosen", "ignore:.*repeats teach")
PACK = Pack(16, batch_size=20)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    documents = make_documents([n + 2 for n in varied_lengths(400, 150)])
    return write_corpus(
        tmp_path_factory.mktemp("web"), documents, block_tokens=32, shard_blocks=16, wrap=(1, 1)
    )


def times_of(batches, web, sources=3):
    counts = Counts({"web": web})
    for batch in batches:
        counts.add(batch, ["web"] * sources)
    return counts


def state_at(stream, position):
    loader = stream.loader()
    loader.seek(position)
    return json.loads(json.dumps(loader.state_dict()))


def test_a_fork_of_lanes_alone_loses_no_answer(tmp_path):
    lengths = [40 + n for n in varied_lengths(300, 200)]
    starts = np.array([5 + number * 7 % (length - 14) for number, length in enumerate(lengths)], np.uint32)
    columns = {"answer_start": starts, "answer_stop": starts + 6}
    corpus = write_corpus(tmp_path, make_documents(lengths), wrap=(4, 1), document_columns=columns)
    stream = TokenStream(corpus, Pad(32, batch_size=8, overlap=8), objective=ExtractiveQA())

    def answered(batches):
        pairs = (zip(batch.pieces.document, batch["start_positions"], strict=True) for batch in batches)
        return {document for document, column in itertools.chain(*pairs) if column}

    assert answered(stream.fork(len(stream) // 2, lanes=2)) == set(range(300))


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("overlap", [1, 5, 10])
def test_forks_with_overlap_label_each_token_once(web, shift, overlap):
    stream = TokenStream(web, Pad(20, batch_size=30, overlap=3), objective=CausalLM(shift=shift), lanes=3)
    stream = stream.fork(20, layout=Bucket(12, batch_size=90, overlap=overlap)).fork(30, seed=1)
    found, tokens = [], 0
    for batch in stream:
        tokens += batch.pieces.length.sum()
        for row, _, _, document, offset, _ in batch.pieces.tolist():
            labels = batch["targets" if shift else "labels"][row].numpy()
            found += [(document, offset + k + shift) for k in np.flatnonzero(labels != -100).tolist()]
    assert sorted(found) == [(number, k) for number, ids in enumerate(web) for k in range(1, len(ids))]
    summary = stream.summary()
    assert (summary.tokens, summary.tokens - summary.tokens_repeated) == (tokens, web.num_tokens)


@pytest.mark.parametrize("layout", [PACK, Concat(7, batch_size=50), Pad(99, batch_size=9, overflow="drop")])
def test_a_document_that_several_views_of_a_list_choose_comes_once(web, layout):
    views = [web.select(documents=numbers) for numbers in (range(200), range(0, 400, 3), range(10, 20))]
    stream = TokenStream(views, layout)
    longest = 99 if isinstance(layout, Pad) else 999
    chosen = [number for number in {*range(200), *range(0, 400, 3)} if len(web[number]) <= longest]
    for each in (stream.fork(9, seed=1), stream):
        counts = times_of(each, web)
        assert np.array_equal(counts.times["web"], counts.of_documents("web", chosen))
    assert [source.passes for source in stream.summary().sources][:2] == [1, 1]


def test_a_stored_copy_of_a_view_adds_nothing_to_a_list_with_its_corpus(web, tmp_path):
    stored = build(web.select(fraction=0.5), tmp_path / "stored")
    assert sorted(rejoin(TokenStream([stored, web], PACK))) == sorted(ids.tolist() for ids in web)


def test_sources_with_nothing_in_common_keep_the_batches_of_version_2(web):
    rest, held = web.split(0.3)
    for source in ([rest, held], [Mix({rest: 1}, tokens=3000), Mix({rest: 1, held: 1}, tokens=3000)]):
        old, new = (
            TokenStream(source, PACK, plan_version=version).fork(4, source=Mix({held: 1}, tokens=900))
            for version in (2, 3)
        )
        assert plains(old) == plains(new)


@pytest.mark.parametrize("layout", [Pack(2048, batch_size=8), Concat(2048, batch_size=8)])
def test_a_stage_on_a_view_takes_its_unseen_documents_first(tmp_path, layout):
    web = write_lengths(tmp_path, spread_lengths(8_000_000, 3 * BLOCK, 1), shard_blocks=64)
    best = web.select(fraction=0.4)
    stages = [Mix({web: 1}, tokens=3_000_000), Mix({best: 1}), Mix({web: 1})]
    stream, counts = TokenStream(stages, layout, objective=CausalLM()), Counts({"web": web})
    for batch in stream:
        if batch.pieces.source[0] == 0 and batch.position > 200:
            # The last stage has begun, so the view is used up.
            assert counts.times["web"][counts.of_documents("web", best.documents)].min() == 1
        counts.add(batch, ["web", "web"])
    assert (counts.times["web"].min(), counts.times["web"].max()) == (1, 1)
    assert [source.passes for source in stream.summary().sources] == [1, 1]


def test_a_run_resumes_and_forks_inside_a_stage_that_carries_over(web):
    stages = [Mix({web: 1}, tokens=9000), Mix({web.select(fraction=0.5): 1})]
    stream = TokenStream(stages, PACK)
    at = len(stream) - 9
    loader = TokenStream([*stages, Mix({web: 1})], PACK).loader()
    loader.load_state_dict(state_at(stream, at))
    assert plains(loader)[:9] == plains(stream)[at:]
    times = times_of(stream.fork(at, source=web, layout=Concat(9, batch_size=30)), web).times["web"]
    assert (times.min(), times.max()) == (1, 1)


def test_passes_count_what_came_through_an_overlapping_source(web):
    best = web.select(fraction=0.2)
    stream = TokenStream(Mix({web: 3, best: 1}, tokens=60_000), PACK)
    for stop, sources in [(50, stream.consumed(50)), (None, stream.summary().sources)]:
        counts = times_of(list(stream.map(dict))[:stop], web)
        expected = [
            counts.times["web"][counts.of_documents("web", each.documents)].mean() for each in (web, best)
        ]
        assert [source.passes for source in sources] == pytest.approx(expected)


def test_positions_of_finds_a_document_that_only_a_later_view_holds(web):
    stream = TokenStream(web.select(exclude=[7]), PACK).fork(20, source=web)
    found = stream.positions_of([7])
    assert found.length.sum() == len(web[7])
    assert all(7 in stream.batch_at(position).pieces.document for position in found.position)


def test_forks_that_an_old_state_has_passed_keep_their_version_and_later_ones_take_the_newest(web):
    def make(**more):
        first = TokenStream(web, Pad(20, batch_size=30, overlap=5), **more)
        return first.fork(10, seed=1).fork(30, seed=2)

    old = make(plan_version=2)
    loader = make().loader()
    loader.load_state_dict(state_at(old, 20))
    batches = plains(loader.steps(15))
    state = loader.state_dict()
    batches += plains(loader.steps(loader.remaining))
    expected = plains(old)[20:]
    assert batches[:10] == expected[:10] and batches[10:] != expected[10:]
    assert (state["version"], state_at(old, 35)["version"]) == (3, 2)
    for stream in (make(), make(plan_version=2)):
        resumed = stream.loader()
        resumed.load_state_dict(state)
        assert plains(resumed) == batches[15:]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda web: Mix({web: 1}, tokens=10**15), "at most 100,000,000,000,000 tokens"),
        (lambda web: TokenStream(web, PACK, lanes=10**9), "limit of 1,000,000"),
        (lambda web: TokenStream(web, PACK).fork(1, lanes=10**9), "limit of 1,000,000"),
        (lambda web: TokenStream(web, PACK).fork(0, epoch=10**12, seed=1), "up to epoch 1,000,000"),
        (lambda web: TokenStream(web, PACK).consumed(0, epoch=10**12), "up to epoch 1,000,000"),
        (
            lambda web: TokenStream([Mix({web: 1, web.select(fraction=0.5): 1}, tokens=99)] * 70, PACK),
            "at most 64",
        ),
    ],
)
def test_a_number_past_its_limit_is_refused(web, make, message):
    with pytest.raises(UsageError, match=message):
        make(web)
