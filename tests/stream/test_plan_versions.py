"""The two orders that plan version 2 corrects, and how a run keeps its version."""

import itertools
import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.batches import plains, rejoin
from support.corpora import make_documents, repeat_shards, varied_lengths, write_corpus
from support.production import BLOCK, CORRECTED, STREAMS, checksum, make_stream, spread_lengths, write_lengths
from support.released import FIXTURES
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, Mix, Pack, TokenStream
from tokenfeed.stream.core.sources import Sources
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.planning.lanes import Lanes, assign_in_order
from tokenfeed.stream.planning.stage import Order

PINS = json.loads((FIXTURES / "release-1/production.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:.*repeats teach little", "ignore:Pack fills")


@pytest.mark.heavy
@pytest.mark.parametrize("name", STREAMS)
def test_only_the_two_corrected_orders_differ_from_version_1(production, name):
    count, digest = checksum(make_stream(name, production, plan_version=2))
    assert (digest != PINS[name]["whole"][1]) == (name in CORRECTED)
    assert count == PINS[name]["whole"][0] or name == "stages-concat"


@pytest.mark.parametrize("name", ["concat-long-rows", "stages"])
def test_plan_version_1_repeats_an_earlier_run_from_its_start(production, name):
    assert checksum(make_stream(name, production, plan_version=1)) == PINS[name]["whole"]


def test_a_version_1_state_switches_the_stream_and_its_workers(corpus):
    old, stream = (
        TokenStream(corpus, Concat(16, batch_size=50), **more) for more in ({"plan_version": 1}, {})
    )
    expected, saving, loader = plains(old), old.loader(), stream.loader(1, persistent_workers=True)
    assert plains(loader) != expected
    list(saving.steps(7))
    loader.load_state_dict(saving.state_dict())
    assert plains(loader) == expected[7:]
    assert (loader.state_dict()["version"], stream.loader().state_dict()["version"]) == (1, 1)
    assert plains([stream.batch_at(3, epoch=0)]) == expected[3:4]


def test_an_unknown_plan_version_is_refused(corpus):
    with pytest.raises(UsageError, match="no plan version 4"):
        TokenStream(corpus, Pack(16, batch_size=2), plan_version=4)


def cuts(stream):
    """For each document, the offsets at which it does not go on from the token just before it."""
    found, last = defaultdict(list), None
    for batch in stream:
        for _, _, source, document, offset, length in batch.pieces.tolist():
            if offset and last != (source, document, offset):
                found[source, document].append(offset)
            last = source, document, offset + length
    return found


def test_concat_gives_a_long_row_a_long_context(production):
    stream = TokenStream(production / "long", Concat(131_072, batch_size=1), objective=CausalLM())
    assert max(batch.pieces.length.max() for batch in stream) == 131_072
    assert cuts(stream) == {}


def test_concat_cuts_only_a_document_longer_than_a_buffer(tmp_path):
    span = 32 * BLOCK
    corpus = write_lengths(tmp_path, [span, 5, 3 * span + 1, *spread_lengths(3_000_000, 300_000, 1)])
    stream = TokenStream(corpus, Concat(4096, batch_size=8), objective=CausalLM(), lanes=1)
    found = cuts(stream)
    assert found.keys() == {(0, 2)}
    assert set(found[0, 2]) <= {span, 2 * span, 3 * span}
    assert sum(batch.pieces.length.sum() for batch in stream) == corpus.num_tokens


def test_concat_reads_a_long_documents_blocks_once(tmp_path, monkeypatch):
    corpus, fetched, fetch = write_corpus(tmp_path, make_documents([640] * 60)), [], Sources.fetch
    monkeypatch.setattr(Sources, "fetch", lambda self, blocks: fetched.extend(blocks) or fetch(self, blocks))
    assert rejoin(TokenStream(corpus, Concat(24, batch_size=8), lanes=1)) == make_documents([640] * 60)
    assert sorted(fetched) == list(range(600))


@settings(max_examples=25)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=6), st.integers(0, 3))
def test_stages_of_concat_meet_their_budgets_and_go_on_inside_a_long_document(books, budgets, seed):
    corpus, documents = books
    stages = [Mix({corpus: 1}, tokens=tokens) for tokens in budgets] + [Mix({corpus: 1})]
    stream = TokenStream(stages, Concat(16, batch_size=40), seed=seed)
    batches, starts = list(stream), timeline_of(stream).sequence(0).starts
    sizes = [sum(batch.pieces.length.sum() for batch in batches[a:b]) for a, b in itertools.pairwise(starts)]
    assert sizes[:-1] == budgets
    assert rejoin(batches) == documents


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    documents = make_documents([65 + length for length in varied_lengths(40, 1000)] + [9000])
    return write_corpus(tmp_path_factory.mktemp("books"), documents), documents


def unseen_after_one_pass(stream, corpus):
    """The share of the first source's documents not begun once it has given as many tokens as it has."""
    seen, left = np.zeros(len(corpus), bool), corpus.num_tokens
    for batch in stream:
        own = batch.pieces[batch.pieces.source == 0]
        seen[own.document], left = True, left - own.length.sum()
        if left <= 0:
            return 1 - seen.mean()


@pytest.mark.parametrize(
    "layout", [Pack(2048, batch_size=8), Concat(2048, batch_size=8), Bucket(2048, batch_size=32)]
)
def test_a_mixture_repeats_in_passes(production, tmp_path, layout):
    rare = write_lengths(tmp_path, spread_lengths(10_000_000, 8192, 5))
    mix = Mix({rare: 1, production / "long": 1}, tokens=80_000_000)
    assert unseen_after_one_pass(TokenStream(mix, layout, objective=CausalLM(), lanes=2), rare) < 0.12


def test_a_mixture_of_billions_repeats_in_passes_on_96_lanes(production, tmp_path):
    """From the plan alone: a block counts as seen in the share that its buffer has been delivered."""
    rare = repeat_shards(Corpus(shutil.copytree(production / "short", tmp_path / "rare")), 80)
    mix = Mix({rare: 1, production / "long": 1}, tokens=4 * 10**9)
    (stage,) = (
        timeline_of(TokenStream(mix, Pack(4096, batch_size=4), objective=CausalLM())).sequence(0).stages
    )
    order, blocks = Order(stage, 0), stage.recipe.sources.first_blocks[1]
    done = stage.lanes.positions_of(np.arange(stage.batches)) < stage.batches * rare.num_tokens / (2 * 10**9)
    unseen = np.ones(blocks)
    for turn in range(len(stage.plan.counts)):
        own, rows = order.select(turn).blocks, order.items(turn)
        unseen[own[own < blocks]] *= 1 - done[rows.start // 4 : rows.stop // 4].mean()
    assert stage.lanes.number == 96
    assert unseen.mean() < 0.06


@given(st.lists(st.integers(0, 40), min_size=1, max_size=60), st.integers(2, 7), st.integers(1, 5), st.data())
def test_lanes_dealt_in_order_give_each_batch_one_position(counts, number, size, data):
    order, dealt_bounds = assign_in_order(np.array(counts), number, size)
    lanes = Lanes(number, sum(counts) // size, dealt_bounds)
    assert sorted(order) == list(range(len(counts)))
    by_lane = [[batch for stretch in lanes.stretches(lane) for batch in stretch] for lane in range(number)]
    dealt = [by_lane[position % number][position // number] for position in range(lanes.full)]
    assert sorted(dealt) == list(range(lanes.full))
    assert lanes.positions_of(np.array(dealt, np.int64)).tolist() == list(range(lanes.full))
    wanted = range(data.draw(st.integers(0, 9)), lanes.full, data.draw(st.integers(1, 9)))
    found = sorted(pair for track in lanes.tracks(wanted) for pair in zip(*track, strict=True))
    assert found == [(position, dealt[position]) for position in wanted]


def test_the_weights_of_a_mix_inside_a_mix_multiply(corpus, tmp_path):
    a, b = (write_corpus(tmp_path / name, make_documents([30] * 200, salt)) for salt, name in enumerate("ab"))
    nested = Mix({Mix({corpus: 3, a: 1}): 0.8, b: 0.1, Mix({a: 1}): 0.1}, tokens=9000)
    flat = Mix({corpus: 0.6, a: 0.3, b: 0.1}, tokens=9000)
    assert plains(TokenStream(nested, Pack(32, batch_size=4))) == plains(
        TokenStream(flat, Pack(32, batch_size=4))
    )
    with pytest.raises(UsageError, match="Leave out its tokens"):
        Mix({flat: 1})
