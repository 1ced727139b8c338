"""Weights for documents, ramps and proxies, against a plain count for each token."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.batches import plains, rank_streams
from support.corpora import make_documents, varied_lengths, write_corpus
from support.counting import Counts
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, Mix, Pack, Pad, TokenStream
from tokenfeed.tools import annotate

pytestmark = pytest.mark.filterwarnings(
    "ignore:Pack fills", "ignore:The chosen", "ignore:.*repeats teach", "ignore:.*less than one piece"
)
PACK = Pack(32, batch_size=10)
LAYOUTS = [
    PACK,
    Pack(100, batch_size=3),
    Concat(40, batch_size=8),
    Bucket(24, max_tokens=300),
    Pad(70, batch_size=9),
]
LENGTHS = np.array([*varied_lengths(399, 100), 1500])
LANGUAGES = np.array(["en"] * 7 + ["de"] * 2 + ["sw"])[np.arange(400) * 7 % 10]


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes") / "web"
    write_corpus(folder, make_documents(LENGTHS), block_tokens=32, shard_blocks=64)
    scores = [None, *(at % 4 for at in range(1, 400))]
    annotate(folder, {"lang": LANGUAGES.tolist(), "bucket": [at % 2 for at in range(400)], "score": scores})
    return Corpus(folder)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes") / "code"
    return write_corpus(folder, make_documents(varied_lengths(500, 60), 5), block_tokens=32, shard_blocks=64)


def copies_of(view, documents=400):
    return np.bincount(view.documents, minlength=documents)


def run_jobs(view, jobs, **options):
    """Count one epoch in jobs of (layout, ranks, the share of what is left). Each checks its length."""
    counts, state = Counts({"web": Corpus(view.url)}), None
    for number, (layout, ranks, share) in enumerate(jobs, 1):
        for stream in rank_streams(view, layout, ranks, objective=CausalLM(), on_change="fork", **options):
            loader = stream.loader()
            if state:
                loader.load_state_dict(state)
            left, is_last = loader.remaining, number == len(jobs)
            batches = list(loader if is_last else loader.steps(int(left * share)))
            assert not is_last or len(batches) == left
            assert state or left == len(stream)
            for batch in batches:
                counts.add(batch, ["web"])
        state = json.loads(json.dumps(loader.state_dict()))
    return counts


@settings(max_examples=40, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from([0, 0.3, 1, 1, 1.5, 2, 4]), min_size=1, max_size=6).filter(any),
    st.lists(
        st.tuples(st.sampled_from(LAYOUTS), st.integers(1, 3), st.floats(0.1, 0.8)), min_size=1, max_size=4
    ),
    st.sampled_from([None, 1, 3]),
)
def test_each_token_comes_its_count_of_times(web, pattern, jobs, lanes):
    weights = np.resize(pattern, len(web))
    copies = copies_of(view := web.repeat(weights, seed=len(jobs)))
    assert ((np.floor(weights) <= copies) & (copies <= np.ceil(weights))).all()
    assert (len(view), view.num_tokens) == (copies.sum(), copies @ LENGTHS)
    assert np.array_equal(run_jobs(view, jobs, lanes=lanes).times["web"], np.repeat(copies, LENGTHS))


def test_each_token_comes_its_count_of_times_at_production_size(production):
    corpus = Corpus(production / "short")
    view = corpus.repeat("CASE WHEN document % 10 = 0 THEN 3.5 WHEN document % 2 = 0 THEN 1 ELSE 0.4 END")
    jobs = [
        (Pack(2048, batch_size=16), 2, 0.4),
        (Concat(4096, batch_size=8), 3, 0.5),
        (Pack(8192, batch_size=4), 1, 1),
    ]
    counts = run_jobs(view, jobs)
    assert np.array_equal(
        counts.times["web"], np.repeat(copies_of(view, len(corpus)), np.diff(counts.starts["web"]))
    )


def test_a_fork_to_other_weights_gives_the_copies_that_are_still_owed(web):
    first, second = web.repeat(np.resize([3, 1, 0], 400)), web.repeat(np.resize([1, 2], 400))
    stream, counts = TokenStream(first, PACK).fork(at=40, source=second), Counts({"web": web})
    for batch in stream:
        if batch.position == 40:
            before = counts.times["web"].copy()
        counts.add(batch, ["web", "web"])
    assert np.array_equal(counts.times["web"], np.maximum(before, np.repeat(copies_of(second), LENGTHS)))


def test_a_mixture_goes_through_all_copies_in_each_pass(web, code):
    view, counts = web.repeat(np.resize([2, 1, 0], 400)), Counts({"web": web, "code": code})
    stream = TokenStream(
        Mix({view: 2 * view.num_tokens, code: code.num_tokens}, tokens=2 * view.num_tokens + code.num_tokens),
        PACK,
    )
    for batch in stream:
        counts.add(batch, ["web", "code"])
    assert np.array_equal(counts.times["web"], 2 * np.repeat(copies_of(view), LENGTHS))


def test_copies_are_spread_over_the_epoch_and_positions_of_gives_each(web):
    stream = TokenStream(web.repeat(np.resize([4, 1], 400)), Pad(128, batch_size=4, overflow="truncate"))
    documents = np.concatenate([batch.pieces.document for batch in stream])
    assert [(part % 2 == 0).mean() for part in np.array_split(documents, 4)] == pytest.approx(
        [0.8] * 4, abs=0.1
    )
    found = stream.positions_of([10, 11], epoch=0)
    assert sorted(found.document) == [10, 10, 10, 10, 11]
    assert all(each.document in stream.batch_at(each.position, epoch=0).pieces.document for each in found)


def test_select_and_split_keep_copies_together(web):
    view = web.repeat(2.5)
    rest, held = view.split(0.3)
    assert not set(rest.documents) & set(held.documents)
    assert np.array_equal(copies_of(rest) + copies_of(held), copies_of(view))
    assert np.array_equal(copies_of(view.select("lang = 'de'")), copies_of(view) * (LANGUAGES == "de"))


def tokens_by_language(view):
    return {name: int(copies_of(view) @ (LENGTHS * (name == LANGUAGES))) for name in ("en", "de", "sw")}


def test_resample_meets_each_share_to_within_a_document(web):
    short = web.select("tokens <= 100")
    stored = tokens_by_language(short)
    view = short.resample("lang", weights={"en": 1, "de": 2, "sw": 1}, tokens=20_000)
    assert tokens_by_language(view) == pytest.approx({"en": 5000, "de": 10_000, "sw": 5000}, abs=50)
    roots = {name: count**0.5 for name, count in stored.items()}
    wanted = {name: 30_000 * root / sum(roots.values()) for name, root in roots.items()}
    assert tokens_by_language(short.resample("lang", temperature=2, tokens=30_000)) == pytest.approx(
        wanted, abs=50
    )
    capped = short.resample("lang", weights={"en": 1, "sw": 1}, tokens=20_000, max_repeats=2)
    wanted = {"en": 20_000 - 2 * stored["sw"], "de": 0, "sw": 2 * stored["sw"]}
    assert tokens_by_language(capped) == pytest.approx(wanted, abs=50) and copies_of(capped).max() == 2


def test_groups_of_two_columns_are_the_same_in_python_and_in_a_file(web, tmp_path):
    view = web.resample(["lang", "bucket"], weights={("en", 0): 3, ("de", 1): 1}, tokens=9000)
    assert {(LANGUAGES[at], at % 2) for at in view.documents} == {("en", 0), ("de", 1)}
    (tmp_path / "run.toml").write_text(
        f"""layout = {{ type = "Pack", seq_len = 32, batch_size = 10 }}
        [views.cells]
        corpus = {json.dumps(web.url)}
        resample = {{ by = ["lang", "bucket"], tokens = 9000, weights = {{ en.0 = 3, de.1 = 1 }} }}
        [[mix]]
        weights = {{ cells = 1 }}"""
    )
    stream = TokenStream.from_config(tmp_path / "run.toml")
    assert plains(stream) == plains(TokenStream(Mix({view: 1}), PACK))
    assert stream.summary().sources[0].name == "cells"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda web: web.repeat(-1), "at least 0, not -1"),
        (lambda web: web.repeat("score - 2"), "document 0 is null"),
        (lambda web: web.repeat("coalesce(score, 2) - 2"), "document 1 is -1"),
        (lambda web: web.repeat([float("nan")] * 400), "not a number"),
        (lambda web: web.repeat("lang"), "number"),
        (lambda web: web.repeat([1, 2]), "each of the 400 documents"),
        (lambda web: web.repeat(256), "255"),
        (lambda web: web.repeat(16).repeat(16), "255"),
        (lambda web: web.resample("lang", weights={"fr": 1}), "No document has the lang 'fr'"),
        (lambda web: web.resample("lang", temperature=2, tokens=10**6, max_repeats=4), "at most"),
        (lambda web: web.resample("lang"), "either `weights` or `temperature`"),
        (lambda web: web.select(documents=[1, 1, 2]), "repeat"),
    ],
)
def test_bad_weights_are_refused(web, make, message):
    with pytest.raises(UsageError, match=message):
        len(make(web))


def shares_of(batches, windows):
    pieces = [batch.pieces for batch in batches]
    parts = (
        np.concatenate(pieces[at * len(pieces) // windows : (at + 1) * len(pieces) // windows])
        for at in range(windows)
    )
    return [each["length"][each["source"] == 0].sum() / each["length"].sum() for each in parts]


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_ramp_follows_its_line_with_no_short_batch(web, code, lanes):
    short = web.select("tokens <= 100")
    mix = Mix({short: 0.9, code: 0.1}, to={short: 0.1, code: 0.9}, tokens=400_000)
    stream = TokenStream(mix, Concat(32, batch_size=10), lanes=lanes)
    batches = list(stream)
    assert len(batches) == len(stream) and {each.pieces.length.sum() for each in batches[:-1]} == {320}
    assert shares_of(batches, 8) == pytest.approx(np.linspace(0.85, 0.15, 8), abs=0.02)


def test_a_ramp_goes_on_along_its_line_after_an_edit(web, code):
    short = web.select("tokens <= 100")
    mix = Mix({short: 0.9, code: 0.1}, to={short: 0.1, code: 0.9}, tokens=400_000)
    loader = TokenStream(mix, Concat(32, batch_size=10)).loader()
    batches, resumed = (
        list(loader.steps(470)),
        TokenStream(mix, Concat(64, batch_size=5), on_change="fork").loader(),
    )
    resumed.load_state_dict(loader.state_dict())
    assert shares_of([*batches, *resumed], 8) == pytest.approx(np.linspace(0.85, 0.15, 8), abs=0.03)


def test_a_proxy_has_the_shares_and_passes_of_its_run(web, code):
    mix = Mix({web.repeat(2): 0.3, code: 0.7}, tokens=60_000)
    whole, proxy = (TokenStream(each, PACK).summary() for each in (mix, mix.scaled(0.25)))
    assert proxy.tokens == pytest.approx(whole.tokens / 4, rel=0.01)
    for one, other in zip(whole.sources, proxy.sources, strict=True):
        assert (other.share, other.passes) == pytest.approx((one.share, one.passes), rel=0.1)


def test_names_change_no_batch_and_appear_in_summaries_and_errors(web, code):
    german = web.select("lang = 'de'")
    named = TokenStream(Mix({german.named("german"): 1, code: 1, web.select("false"): 0}), PACK)
    assert plains(named) == plains(TokenStream(Mix({german: 1, code: 1}), PACK))
    assert [each.name for each in named.summary().sources] == ["german", "code"]
    with pytest.raises(UsageError, match=r"lang = 'de'.*lang LIKE 'd%'"):
        TokenStream([german, web.select("lang LIKE 'd%'")], PACK)


@pytest.mark.parametrize(("version", "low", "high"), [(2, 0.6, 1), (3, -0.3, 0.3)])
def test_each_pass_has_a_new_order_and_passes_follow_each_other(tmp_path, version, low, high):
    corpus = write_corpus(tmp_path, make_documents([8] * 4000), block_tokens=32, shard_blocks=64)
    stream = TokenStream(Mix({corpus: 1}, tokens=3 * 32_000), PACK, lanes=1, plan_version=version)
    documents = np.concatenate([batch.pieces.document for batch in stream])
    places = documents.argsort(kind="stable").reshape(4000, 3).T
    for one, other in itertools.pairwise(places):
        assert low < np.corrcoef(one, other)[0, 1] < high
        # A buffer has about 1,100 documents, and may hold the end of one pass and the start of the next.
        assert one.max() < other.min() + 1100
