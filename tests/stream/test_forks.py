"""Forks against a plain count for each token: nothing comes again before all that has not come."""

import itertools
import json
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.batches import in_step_order, plains, rejoin, stretches, without_history
from support.corpora import make_documents, varied_lengths, write_corpus
from support.counting import Counts
from support.production import BLOCK, spread_lengths, write_lengths
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, MaskedLM, Mix, Pack, Pad, TokenStream
from tokenfeed.stream.core.sources import Sources
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.planning import plan_cache
from tokenfeed.stream.planning.forks import history
from tokenfeed.stream.planning.shuffle import BlockShuffle
from tokenfeed.stream.reading.reader import read_positions
from tokenfeed.tools import build

pytestmark = pytest.mark.filterwarnings(
    "ignore:Pack fills", "ignore:The chosen", "ignore:.*repeats teach", "ignore:.*less than one piece"
)
PACK = Pack(16, batch_size=20)
LAYOUTS = [
    PACK,
    Pack(100, batch_size=3),
    Pack(48, batch_size=2, align=4, max_pieces=3, balance=4),
    Concat(7, batch_size=50),
    Concat(40, batch_size=2, balance=3),
    Bucket(11, batch_size=30),
    Bucket(24, max_tokens=400),
    Pad(70, batch_size=9),
]
CAUSAL = {"objective": CausalLM()}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """With blocks of 32 tokens: documents of up to 5 blocks, one longer than a buffer, and a tiny corpus."""
    lengths = {
        "web": [*varied_lengths(200, 150), 2500],
        "code": varied_lengths(300, 40),
        "tiny": [3, 70, 9, 33],
    }
    shape = {"block_tokens": 32, "shard_blocks": 16, "wrap": (1, 1), "mask_id": 999}
    return {
        name: write_corpus(
            tmp_path_factory.mktemp(name), make_documents([n + 1 for n in each], salt), **shape
        )
        for salt, (name, each) in enumerate(lengths.items())
    }


def names_of(stream, corpora):
    by_url = {corpus.url: name for name, corpus in corpora.items()}
    return [by_url[corpus.url] for corpus in timeline_of(stream).last.corpora]


def read(stream, epoch, first=0, stop=None):
    timeline = timeline_of(stream)
    positions = range(first, len(timeline.sequence(epoch)) if stop is None else stop)
    return map(timeline.collate, read_positions(timeline.sequence(epoch), epoch, positions))


def check_rest(stream, corpora, counts, epoch, at, in_epoch):
    """Run a fork to its epoch's end on a copy of the counts, and check each source's tokens."""
    timeline, names = timeline_of(stream), names_of(stream, corpora)
    before = {name: times.copy() for name, times in counts.times.items()}
    used = timeline.last.members or {source for shares, *_ in timeline.last.blends for source in shares}
    wanted = {n: counts.of_documents(names[n], timeline.last.corpora[n].documents) for n in used}
    given = {source: np.zeros(len(mask), int) for source, mask in wanted.items()}
    latest = dict.fromkeys(used, 0)
    for batch in read(stream, epoch, at):
        least = {}
        for source, tokens in counts.add(batch, names):
            given[source][tokens] += 1
            least[source] = min(least.get(source, 1 << 30), before[names[source]][tokens].min())
        # A corpus gives its least-seen tokens first.
        assert timeline.last.blends or all(times >= latest[source] for source, times in least.items())
        latest |= least
    counts.times = before
    for source, mask in wanted.items():
        seen, own = before[names[source]], given[source]
        assert not own[~mask].any()
        if timeline.last.blends and not timeline.last.keeps_source and own.any():
            # No token has come again while another stood at a lower count.
            after = (seen + own)[mask]
            assert after[own[mask] > 0].max() <= after.min() + 1
        elif not timeline.last.blends:
            times = (seen - in_epoch[names[source]])[mask]
            expected = (times == times.min()) & (times.min() < max(times.max(), 1))
            assert np.array_equal(own[mask], expected)


@st.composite
def sources(draw, corpora):
    def one(name):
        step = draw(st.sampled_from([1, 1, 2, 7]))
        return corpora[name].select(documents=range(draw(st.integers(0, step > 1)), len(corpora[name]), step))

    def mix():
        names = draw(st.lists(st.sampled_from(list(corpora)), min_size=1, unique=True))
        return Mix(
            {views[name]: draw(st.integers(1, 5)) for name in names}, tokens=draw(st.integers(3000, 20_000))
        )

    views = {name: one(name) for name in corpora}
    kind = draw(st.sampled_from(["corpus", "union", "mix", "stages"]))
    if kind in ("mix", "stages"):
        return [mix() for _ in range(1 + (kind == "stages"))]
    return [views["web"], views["code"]] if kind == "union" else views[draw(st.sampled_from(["web", "code"]))]


@st.composite
def ways_to_cut(draw):
    layout = draw(st.sampled_from(LAYOUTS))
    objectives = [CausalLM(), CausalLM(shift=True)] + [None] * 2 * (not isinstance(layout, Concat))
    return {"layout": layout, "objective": draw(st.sampled_from(objectives))}


def check_chain(corpora, data):
    lanes = st.sampled_from([None, 1, 3, 5])
    order = {
        "plan_version": data.draw(st.sampled_from([1, 2, 3])),
        "shuffle": data.draw(st.integers(0, 7)) > 0,
    }
    order |= {"lanes": data.draw(lanes)} if order["shuffle"] else {}
    stream = TokenStream(data.draw(sources(corpora)), **data.draw(ways_to_cut()), **order)
    counts, epoch, position = Counts(corpora), 0, 0
    earlier = {name: times.copy() for name, times in counts.times.items()}
    for _ in range(data.draw(st.integers(1, 3))):
        names = names_of(stream, corpora)
        if not timeline_of(stream).is_last(epoch) and data.draw(st.integers(0, 4)) == 0:
            for batch in read(stream, epoch, position):
                counts.add(batch, names)
            epoch, position, earlier = (
                epoch + 1,
                0,
                {name: times.copy() for name, times in counts.times.items()},
            )
        at = data.draw(st.integers(position, len(timeline_of(stream).sequence(epoch))))
        for batch in read(stream, epoch, position, at):
            counts.add(batch, names)
        for name, view, rest in zip(
            names, timeline_of(stream).last.corpora, stream.unseen(at, epoch=epoch), strict=True
        ):
            begun = np.add.reduceat(counts.times[name], counts.starts[name][:-1]) > 0
            assert list(rest.documents) == [number for number in view.documents if not begun[number]]

        changes = data.draw(ways_to_cut()) | {"source": data.draw(st.none() | sources(corpora))}
        changes |= (
            {"lanes": data.draw(lanes), "seed": data.draw(st.sampled_from([None, 5]))}
            if order["shuffle"]
            else {}
        )
        try:
            forked = stream.fork(at, epoch=epoch, **changes)
        except UsageError as error:
            assume("leaves nothing" not in str(error))
            raise
        last = max(at - 2, 0)
        assert plains(read(forked, epoch, last, at)) == plains(read(stream, epoch, last, at))
        check_rest(forked, corpora, counts, epoch, at, earlier)
        stream, position = forked, at


@settings(max_examples=12)
@given(st.data())
def test_chains_of_forks_match_a_plain_count(corpora, data):
    check_chain(corpora, data)


@pytest.mark.heavy
@settings(max_examples=80)
@given(st.data())
def test_many_chains_of_forks_match_a_plain_count(corpora, data):
    check_chain(corpora, data)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(LAYOUTS[1:], repeat=2)))
def test_a_fork_of_a_corpus_delivers_each_token_once(corpora, first, second):
    stream = TokenStream(corpora["web"], first, **CAUSAL, lanes=3)
    forked = stream.fork(len(stream) // 3, layout=second)
    assert rejoin(forked) == [ids.tolist() for ids in corpora["web"]]
    assert forked.summary().tokens == corpora["web"].num_tokens


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Documents longer than a block and than a buffer, and a corpus small enough to repeat."""
    lengths = {
        "web": [80 * BLOCK + 5, *spread_lengths(9_000_000, 300_000, 1)],
        "code": spread_lengths(3_000_000, 70_000, 2),
    }
    return {
        name: write_lengths(tmp_path_factory.mktemp(name), each, shard_blocks=64)
        for name, each in lengths.items()
    }


@pytest.mark.parametrize("version", [1, 3])
def test_a_chain_at_production_size(large, version):
    web, code = large.values()
    counts, none = Counts(large), dict.fromkeys(large, 0)
    mix = Mix({web.select(fraction=0.5): 1, code: 1}, tokens=11_000_000)
    stream, position = (
        TokenStream(mix, Concat(2048, batch_size=8), **CAUSAL, lanes=2, plan_version=version),
        0,
    )
    for steps, changes in [
        # In the second pass of code: a wider view, other weights, longer rows.
        (500, {"source": Mix({web: 3, code: 1}, tokens=12_000_000), "layout": Pack(8192, batch_size=2)}),
        (200, {"source": web, "layout": Pack(40_000, batch_size=1), "lanes": 3}),
        (40, {"layout": Concat(131_072, batch_size=1)}),
    ]:
        for batch in read(stream, 0, position, position + steps):
            counts.add(batch, names_of(stream, large))
        position += steps
        stream = stream.fork(position, **changes)
        check_rest(stream, large, counts, 0, position, none)
    for batch in read(stream, 0, position):
        counts.add(batch, names_of(stream, large))
    assert (counts.times["web"].min(), counts.times["web"].max(), counts.times["code"].max() > 1) == (
        1,
        1,
        True,
    )


def test_a_mixture_gives_what_is_unseen_before_anything_again(large):
    """In the middle of the run, and not only at its end. Two lanes have up to four buffers open."""
    web, counts = large["web"], Counts(large)
    stream = TokenStream(web, Pack(2048, batch_size=8), **CAUSAL)
    forked = stream.fork(100, source=Mix({web: 1}, tokens=30_000_000), lanes=2)
    for batch in forked:
        if any(counts.times["web"][tokens].max() > 1 for _, tokens in counts.add(batch, ["web"])):
            break
    assert 0 < batch.position < len(forked) - 1
    assert np.count_nonzero(counts.times["web"] == 0) < 2 * 64 * BLOCK


def test_a_fork_with_no_source_keeps_the_budget_stages_and_shares(corpora):
    web, code, _ = corpora.values()
    stream = TokenStream([Mix({web: 3, code: 1}, tokens=12_000), Mix({code: 1}, tokens=2000)], PACK, **CAUSAL)
    forked = stream.fork(11, layout=Pack(32, batch_size=5))
    before, after = ([each.tokens for each in own.summary().sources] for own in (stream, forked))
    assert after == pytest.approx(before, abs=32)
    assert after == [
        sum(len(ids) for own, *_, ids in stretches(read(forked, 0)) if own == source) for source in (0, 1)
    ]
    assert {piece[0] for piece in stretches(list(forked)[-10:])} == {1}


@pytest.mark.parametrize("workers", [0, 2])
def test_any_cluster_resumes_on_both_sides_of_a_fork_and_across_it(corpora, workers):
    def loaders(ranks):
        streams = (
            TokenStream(corpora["web"], PACK, **CAUSAL, dp_rank=rank, dp_world_size=ranks)
            for rank in range(ranks)
        )
        return [
            each.fork(13, layout=Pad(70, batch_size=4)).loader(workers * (ranks == 2)) for each in streams
        ]

    batches, state = [], TokenStream(corpora["web"], PACK, **CAUSAL).loader().state_dict()
    for ranks, steps in [(3, 3), (2, 4), (5, None)]:
        cluster = loaders(ranks)
        for loader in cluster:
            loader.load_state_dict(state)
        assert len({len(loader) for loader in cluster}) == 1
        batches += in_step_order([list(loader.steps(steps or loader.remaining)) for loader in cluster])
        state = json.loads(json.dumps(cluster[0].state_dict()))
    assert [batch.position for batch in batches[:30]] == list(range(30))
    assert rejoin(batches) == [ids.tolist() for ids in corpora["web"]]
    assert (state["epoch"], state["position"]) == (1, 0)


def test_a_worker_sends_batches_from_both_sides_of_a_fork_to_a_loss_mask(corpus, tmp_path, forkserver):
    documents = make_documents([30] * 40)
    masks = {"loss_mask": [np.arange(30, dtype=np.uint8) % 2] * 40}
    chats = write_corpus(tmp_path, documents, token_columns=masks)
    forked = TokenStream(corpus, Pack(16, batch_size=20, overflow="split")).fork(5, source=chats)
    assert plains(forked.loader(1, multiprocessing_context=forkserver)) == plains(forked)


def test_later_epochs_are_whole_epochs_of_the_new_settings(corpus):
    stream, other = TokenStream(corpus, PACK), Pad(64, batch_size=7)
    forked, fresh = stream.fork(9, epoch=1, layout=other), TokenStream(corpus, other)
    for epoch, same in [(0, stream), (2, fresh)]:
        forked.set_epoch(epoch), same.set_epoch(epoch)
        assert (len(forked), plains(forked)) == (len(same), plains(same))
    assert forked.consumed(0, epoch=3)[0].passes == 3


def test_a_fork_of_the_objective_alone_keeps_the_order(corpora):
    stream = TokenStream(corpora["code"], Pack(64, batch_size=4), **CAUSAL)
    forked = stream.fork(7, objective=MaskedLM())
    assert [batch.pieces.tolist() for batch in forked] == [batch.pieces.tolist() for batch in stream]
    assert [bool((batch["input_ids"] == 999).sum() > 9) for batch in read(forked, 0, 5, 9)] == [
        False,
        False,
        True,
        True,
    ]
    assert rejoin(stream.fork(7, objective=None).fork(15, layout=PACK)) == [
        ids.tolist() for ids in corpora["code"]
    ]


def test_overlap_is_labelled_once_across_a_fork(corpus):
    def labelled(stream):
        found = []
        for batch in read(stream, 0):
            for row, column, _, document, offset, length in batch.pieces.tolist():
                targets = batch["targets"][row, column : column + length].numpy()
                found += [(document, offset + k + 1) for k in np.flatnonzero(targets != -100).tolist()]
        return found

    stream = TokenStream(corpus, Pad(20, batch_size=30), objective=CausalLM(shift=True), lanes=3)
    assert sorted(labelled(stream.fork(25, layout=Bucket(12, batch_size=30, overlap=5)))) == sorted(
        labelled(stream)
    )


def test_what_truncation_cut_off_stays_out(corpus, documents):
    stream = TokenStream(corpus, Pad(20, batch_size=10, overflow="truncate"))
    begun = {document for _, document, _, _ in stretches(read(stream, 0, 0, 20))}
    expected = [ids[:20] if number in begun else ids for number, ids in enumerate(documents)]
    assert rejoin(stream.fork(20, layout=PACK)) == expected


def test_consumed_counts_each_source_without_reading_a_token(corpora, monkeypatch):
    web, code, tiny = corpora.values()
    stream = TokenStream(Mix({web: 2, tiny: 1}, tokens=9000), Concat(16, batch_size=9), **CAUSAL, lanes=3)
    stream = stream.fork(31, source=Mix({code: 1, tiny: 1}, tokens=9000), layout=PACK)
    pieces = stretches(read(stream, 0, 0, 45))
    monkeypatch.delattr(Sources, "fetch")
    expected = [sum(len(ids) for own, *_, ids in pieces if own == source) for source in range(3)]
    found = stream.consumed(45)
    assert [(each.url, each.tokens) for each in found] == list(
        zip([web.url, tiny.url, code.url], expected, strict=True)
    )
    assert found[1].passes == expected[1] / tiny.num_tokens


def test_a_version_1_run_forks_into_the_newest(corpus, documents):
    loader = TokenStream(corpus, Concat(16, batch_size=9), plan_version=1).loader()
    batches = list(loader.steps(100))
    forked = TokenStream(corpus, Concat(16, batch_size=9)).fork(loader.state_dict()).loader()
    forked.load_state_dict(loader.state_dict())
    batches += forked.steps(50)
    # Whoever knows only the position gets the run's version from its state.
    resumed = TokenStream(corpus, Concat(16, batch_size=9)).fork(100).loader()
    resumed.load_state_dict(forked.state_dict())
    assert resumed.state_dict()["version"] == 3
    assert rejoin(batches + list(resumed)) == documents


def test_a_fork_adds_only_what_it_changes_to_the_state(corpus):
    stream, sizes = TokenStream(corpus, PACK), []
    for number in range(1, 9):
        stream = stream.fork(10 + number, seed=number)
        loader = stream.loader()
        loader.seek(50)
        sizes.append(len(json.dumps(loader.state_dict())))
    assert loader.state_dict().keys() == TokenStream(corpus, PACK).loader().state_dict().keys()
    assert max(np.diff(sizes)) < 40
    assert plains(pickle.loads(pickle.dumps(stream))) == plains(stream)


def test_a_saved_fork_needs_no_index_and_no_shards_of_a_dropped_source(corpora, tmp_path, monkeypatch):
    web, code = (shutil.copytree(corpora[name].url, tmp_path / name) for name in ("web", "code"))

    def make():
        first = TokenStream(Mix({web: 1, code: 1}, tokens=9000), PACK, **CAUSAL)
        return first.fork(9, layout=Pack(32, batch_size=9)).fork(15, source=code)

    expected = plains(read(make(), 0, 15))
    shutil.rmtree(web / "shards")
    assert plains(read(make(), 0, 15)) == expected
    timeline_of(make()).save_plans()
    shutil.rmtree(web / "index"), shutil.rmtree(code / "index")
    assert plains(read(make(), 0, 15)) == expected


def test_cached_forks_are_not_planned_again(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path))
    monkeypatch.setattr(history, "_WORTH_CACHING", 0)
    monkeypatch.setattr(plan_cache, "_WORTH_CACHING", 0)
    expected = plains(TokenStream(corpus, PACK).fork(30, seed=1))
    monkeypatch.delattr(Sources, "index")
    assert plains(TokenStream(corpus, PACK).fork(30, seed=1)) == expected


def state_at(stream, position):
    loader = stream.loader()
    loader.seek(position)
    return loader.state_dict()


def test_states_on_the_wrong_side_of_a_fork_are_refused(corpus):
    stream = TokenStream(corpus, PACK)
    forked = stream.fork(20, seed=1)
    assert state_at(forked, 20) == state_at(stream, 20)
    for target, state, message in [
        (forked, state_at(stream, 21), "past this stream's fork at position 20"),
        (stream, state_at(forked, 21), "saved after a fork at position 20"),
        (stream.fork(19, seed=1), state_at(forked, 21), "no such fork"),
        (stream.fork(20, seed=2), state_at(forked, 21), "seed was 1 and is now 2"),
        (
            TokenStream(corpus, Pack(32, batch_size=2)),
            state_at(stream, 5),
            r"fork\(at=state, layout=Pack\(32, batch_size=2\)\)",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            target.loader().load_state_dict(without_history(state))


def test_a_fork_that_cannot_work_names_the_cause(corpus, tmp_path):
    stream, mixed = TokenStream(corpus, PACK), TokenStream(Mix({corpus: 1}, tokens=999), PACK)
    other = write_corpus(tmp_path / "other", make_documents([9]), size=2000)
    for call, message in [
        (lambda: stream.fork(len(stream) + 1), "past the end of epoch 0"),
        (lambda: stream.fork(len(stream), seed=1), "leaves nothing"),
        (lambda: mixed.fork(len(mixed)), "leaves nothing"),
        (lambda: mixed.fork(0, epoch=1), "one epoch"),
        (lambda: stream.fork(3, source=other), "tokenizers"),
        (
            lambda: stream.fork(3, layout=Concat(8, batch_size=1), objective=MaskedLM()),
            "Concat cuts anywhere",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_a_corpus_that_was_rebuilt_under_the_same_path_says_so(tmp_path):
    stream = TokenStream(write_corpus(tmp_path, make_documents([30] * 99)), PACK)
    state = state_at(stream, 3)
    write_corpus(tmp_path, make_documents([31] * 99))
    for call in (lambda: stream.fork(0, source=tmp_path), lambda: TokenStream(tmp_path, PACK).fork(state)):
        with pytest.raises(UsageError, match="was rebuilt"):
            call()


@pytest.mark.heavy
def test_the_longest_chain_pickles_and_a_longer_one_is_refused(corpora, forkserver):
    stream = TokenStream(Mix({corpora["tiny"]: 1}, tokens=3000), Pack(16, batch_size=1), **CAUSAL)
    for number in range(1, 128):
        stream = stream.fork(number, seed=number)
    stream = stream.fork(128, source=corpora["code"], layout=PACK)
    expected = plains(stream)
    assert plains(pickle.loads(pickle.dumps(stream))) == expected
    assert plains(stream.loader(1, multiprocessing_context=forkserver)) == expected
    with pytest.raises(UsageError, match="at most 128 forks"):
        stream.fork(129, seed=0)


def test_what_was_seen_carries_to_stored_views_and_back(corpus, documents, tmp_path):
    stored = build(corpus.select(fraction=0.6), tmp_path / "stored")
    merged = build(
        [stored.select(fraction=0.5, seed=1), write_corpus(tmp_path / "new", [[5, 0]])], tmp_path / "merged"
    )
    stream = TokenStream(corpus, PACK, lanes=3).fork(30, source=stored, layout=Concat(7, batch_size=20))
    stream = stream.fork(60, source=merged, layout=PACK).fork(66, source=corpus)
    # The documents of five tokens or more differ from each other, so a copy is known by its ids.
    numbers = {tuple(ids): number for number, ids in enumerate(documents) if len(ids) > 4}
    assert len(numbers) == sum(len(ids) > 4 for ids in documents)
    times, sources = {number: np.zeros(len(ids), int) for ids, number in numbers.items()}, set()
    for source, document, offset, ids in stretches(stream):
        sources.add(source)
        if (number := numbers.get(tuple([corpus, stored, merged][source][document].tolist()))) is not None:
            times[number][offset : offset + len(ids)] += 1
    assert sources == {0, 1, 2}
    assert np.concatenate(list(times.values())).tolist() == [1] * sum(map(len, numbers))


def test_consumed_does_not_plan_again_where_the_plan_was_saved(tmp_path, monkeypatch):
    corpus = write_corpus(tmp_path / "corpus", make_documents([64] * 2100))
    stream = TokenStream(corpus, Concat(16, batch_size=8), lanes=2)
    timeline_of(stream).save_plans()
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "another-machine"))
    monkeypatch.delattr(BlockShuffle, "measure")
    assert TokenStream(corpus, stream.layout, lanes=2).consumed(500)[0].tokens == 500 * 128
