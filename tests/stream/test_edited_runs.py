"""Jobs that have only their own settings and the last state, against a plain count for each token."""

import functools
import json
import shutil
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.batches import plain, plains, rank_streams, rejoin, stretches
from support.building import as_earlier_release, make_texts, snapshot
from support.corpora import make_documents, varied_lengths, write_corpus
from support.vocabularies import resolved
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import whole_of
from tokenfeed.shards.format.writer import Schema
from tokenfeed.stream import Bucket, CausalLM, Concat, Mix, Pack, Pad, TokenStream
from tokenfeed.stream.loading.feed import feed_of, timeline_of
from tokenfeed.stream.planning.period import Point
from tokenfeed.stream.planning.step_log import Numbering
from tokenfeed.tools import annotate, build
from tokenfeed.tools.cli.show.steps import read_step

pytestmark = pytest.mark.filterwarnings(
    "ignore:Pack fills", "ignore:The chosen", "ignore:.*repeats teach", "ignore:.*less than one piece"
)
PACK = Pack(32, batch_size=6)
#: With rows this short, a mixture's buffer is a small part of each corpus.
LAYOUTS = [
    Pack(8, batch_size=40),
    Pack(12, batch_size=20),
    Concat(10, batch_size=35),
    Bucket(8, max_tokens=300),
    Pad(11, batch_size=30),
]
BUFFER = 2 * 128 * 12
BLOCK = 32


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "tokenfeed.tools.building.builder.Schema",
            functools.partial(Schema, block_tokens=BLOCK, shard_blocks=16),
        )
        yield


def add(path, first, count, **options):
    """Build or append records whose ids start at `first`."""
    records = [
        {"id": at, "text": text, "score": at % 5, "site": f"site-{at}"}
        for at, text in enumerate(make_texts(count, seed=first), first)
    ]
    options |= {"append": True} if path.exists() else {"keep": ["id", "score", "site"]}
    return build(records, path, tokenizer=resolved("trained"), workers=1, **options)


def take_down(path, condition):
    return build(Corpus(path).select(f"NOT ({condition})"), path, overwrite=True)


@pytest.fixture(scope="module")
def originals(tmp_path_factory, small_blocks):
    folder = tmp_path_factory.mktemp("originals")
    add(folder / "web", 0, 300)
    add(folder / "code", 1000, 200)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "data")


def run(stream, state=None, steps=5):
    """The batches of a job, and its last state as it comes back from a file."""
    loader = stream.loader()
    if state:
        loader.load_state_dict(state)
    batches = list(loader if steps is None else loader.steps(steps))
    return batches, json.loads(json.dumps(loader.state_dict()))


@functools.lru_cache
def ids_of(corpus):
    return whole_of(corpus).table(["id"])["id"].to_pylist()


def tokens_of(stream, batches):
    """(the record's id, offset) for each token of the batches."""
    ids = [ids_of(each) for each in timeline_of(stream).last.corpora]
    return [
        (ids[source][document], offset + at)
        for source, document, offset, tokens in stretches(batches)
        for at in range(len(tokens))
    ]


def all_tokens(corpus):
    table = corpus.table(["id", "tokens"]).to_pydict()
    return {
        (name, at) for name, count in zip(table["id"], table["tokens"], strict=True) for at in range(count)
    }


JOBS = st.fixed_dictionaries(
    {
        "layout": st.sampled_from([None, None, *LAYOUTS]),
        "source": st.sampled_from([None, None, "web", "both", (7, 3), (1, 4), (1, 0)]),
        "view": st.sampled_from([None, None, "score > 0", "score < 3", "true"]),
        "edit": st.sampled_from([None, None, None, "append", "take down"]),
        "ranks": st.integers(1, 3),
        "steps": st.integers(1, 30),
    }
)


@settings(max_examples=25, phases=[Phase.generate])
@given(st.lists(JOBS, min_size=2, max_size=5))
def test_random_jobs_repeat_nothing_while_anything_is_unseen(originals, tmp_path_factory, jobs):
    folder = shutil.copytree(originals, tmp_path_factory.mktemp("jobs") / "data")
    now, state, times, had, gone_before = (
        {"layout": LAYOUTS[0], "source": (7, 3), "view": None},
        None,
        Counter(),
        [],
        0,
    )
    for number, job in enumerate(jobs):
        now |= {name: job[name] for name in now if job[name]}
        if job["edit"] == "append":
            add(folder / "web", 2000 + 100 * number, 40)
        elif job["edit"]:
            take_down(folder / "web", f"id % 17 = {number}")
            gone_before = len(had)
        web, code = Corpus(folder / "web"), Corpus(folder / "code")
        web = web.select(now["view"]) if now["view"] else web
        if is_mixed := isinstance(now["source"], tuple):
            weights = dict(zip((web, code), now["source"], strict=True))
            source, used = Mix(weights, tokens=150_000), [each for each in weights if weights[each]]
        else:
            source = used = [web] if now["source"] == "web" else [web, code]
        options = {"objective": CausalLM(), "lanes": 1, "on_change": "fork"}
        streams = rank_streams(source, now["layout"], job["ranks"], **options)
        by_rank, states = zip(*(run(each, state, job["steps"]) for each in streams), strict=True)
        assert all(each == states[0] for each in states)
        state, unseen = states[0], [all_tokens(each) - set(times) for each in used]
        owners = [set(ids_of(each)) for each in used]
        for step in zip(*by_rank, strict=True):
            had.append(list(map(plain, step)))
            tokens = tokens_of(streams[0], step)
            times.update(tokens)
            for left, own in zip(unseen, owners, strict=True):
                left -= set(tokens)
                if any(times[each] > 1 for each in tokens if each[0] in own):
                    # A mixture's buffer may hold the end of one pass and the start of the next.
                    assert len(left) <= (BUFFER if is_mixed else 0)

    stream = TokenStream.from_state(state)
    timeline, start = timeline_of(stream), feed_of(stream).start
    numbering = Numbering(timeline, 1, 1, start.steps, Point(start.epoch, start.position))
    for number, step in enumerate(had):
        try:
            found = read_step(timeline, numbering.steps_of(number), None)
        except DataError as error:
            assert number < gone_before and "rewritten" in str(error)
        else:
            assert [plain(timeline.collate(each.rows)) for each in found] == step


def test_other_settings_are_refused_with_the_option_that_takes_them(folder, caplog):
    _, state = run(TokenStream(folder / "web", PACK))
    with pytest.raises(UsageError, match=r'layout was Pack\(32.* is now Pack\(64.*on_change="fork"'):
        run(TokenStream(folder / "web", Pack(64, batch_size=2)), state)
    _, state = run(TokenStream(folder / "web", Pack(64, batch_size=2), on_change="fork"), state)
    assert "The run forks at position 5 of epoch 0: layout was" in caplog.text
    # The next job has the run's latest settings, and needs no option.
    batches, _ = run(TokenStream(folder / "web", Pack(64, batch_size=2)), state)
    assert [batch.position for batch in batches] == [10, 11, 12, 13, 14]


def test_a_fork_at_a_state_that_has_passed_it_is_not_made_again(folder):
    def script(state):
        return TokenStream(folder / "web", PACK).fork(at=state, layout=Pack(64, batch_size=2))

    batches, state = run(TokenStream(folder / "web", PACK))
    whole = plains(script(state))
    for _ in range(3):
        more, state = run(script(state), state)
        batches += more
    assert plains(batches) == whole[:20]
    assert len(timeline_of(TokenStream.from_state(state)).periods) == 2


def test_new_weights_keep_the_budget_and_the_stages(folder):
    def stream(share):
        first = Mix({folder / "web": share, folder / "code": 1 - share}, tokens=6000)
        return TokenStream([first, Mix({folder / "code": 1}, tokens=2000)], PACK, on_change="fork")

    before, state = run(stream(0.9), steps=10)
    after, state = run(stream(0.5), state, None)
    counts = Counter()
    for source, _, _, ids in stretches(after):
        counts[source] += len(ids)
    spent = sum(batch.pieces.length.sum() for batch in before)
    assert counts == pytest.approx({0: (6000 - spent) / 2, 1: (6000 - spent) / 2 + 2000}, abs=70)
    with pytest.raises(UsageError, match=r"(?i)raise.*tokens"):
        run(TokenStream(Mix({folder / "web": 1}, tokens=5000), PACK, on_change="fork"), state)


@pytest.mark.parametrize("is_old", [False, True])
def test_after_an_append_a_plain_resume_keeps_its_corpus_and_a_fork_takes_in_the_rest(folder, is_old):
    first = as_earlier_release(Corpus(folder / "web")) if is_old else Corpus(folder / "web")
    whole = plains(TokenStream(first, PACK))
    before, state = run(TokenStream(first, PACK), steps=20)
    grown = add(folder / "web", 5000, 50)
    assert plains(run(TokenStream(grown, PACK), state, None)[0]) == whole[20:]
    after, _ = run(stream := TokenStream(grown, PACK, on_change="fork"), state, None)
    assert Counter(tokens_of(stream, before + after)) == Counter(all_tokens(grown))


def test_after_a_takedown_only_a_fork_goes_on_and_no_removed_text_is_kept(folder):
    before, state = run(first := TokenStream(folder / "web", PACK), steps=20)
    seen = tokens_of(first, before)
    rest = take_down(folder / "web", "id % 3 = 1")
    with pytest.raises(UsageError, match='on_change="fork"'):
        run(TokenStream(rest, PACK), state)
    after, state = run(stream := TokenStream(rest, PACK, on_change="fork"), state, None)
    assert Counter(tokens_of(stream, after)) == Counter(all_tokens(rest) - set(seen))
    with pytest.raises(DataError, match="rewritten"):
        TokenStream.from_state(state).batch_at(0, epoch=0)
    earlier = timeline_of(TokenStream.from_state(state)).first.corpora[0].table(["id", "site"]).to_pydict()
    assert earlier["site"] == [None if at % 3 == 1 else f"site-{at}" for at in earlier["id"]]


def test_a_corpus_that_moved_is_found_among_the_sources_or_by_its_location(folder):
    web = Corpus(folder / "web").select("score > 1")
    batches, state = run(TokenStream([web, folder / "code"], PACK))
    moved = folder.rename(folder.with_name("moved"))
    run(TokenStream([Corpus(moved / "web").select("score > 1"), moved / "code"], PACK), state)
    with pytest.raises(UsageError, match=r"data/web, which is missing.*locations="):
        TokenStream.from_state(state)
    for locations in (
        {folder: moved},
        {folder / "web": Corpus(moved / "web"), folder / "code": moved / "code"},
    ):
        stream = TokenStream.from_state(state, locations=locations)
        assert plain(stream.batch_at(3)) == plain(batches[3])
        assert next(iter(stream.loader())).position == 5


def test_a_rebuilt_source_and_a_replaced_column_are_refused(folder):
    _, of_view = run(TokenStream(Corpus(folder / "web").select("score > 1").named("good"), PACK))
    _, of_code = run(TokenStream(folder / "code", PACK))
    annotate(folder / "web", {"score": [4] * 150 + [0] * 150}, overwrite=True)
    with pytest.raises(UsageError, match=r"good \(a view of .*column of that view has since been replaced"):
        run(TokenStream(folder / "web", PACK, on_change="fork"), of_view)
    shutil.rmtree(folder / "code")
    add(folder / "code", 7000, 200)
    with pytest.raises(UsageError, match=r"data/code.*it was rebuilt"):
        run(TokenStream(folder / "code", PACK, on_change="fork"), of_code)
    # The advice for the column works.
    annotate(folder / "web", {"score": [at % 5 for at in range(300)]}, overwrite=True)
    run(TokenStream(folder / "web", PACK, on_change="fork"), of_view)


def test_another_tokenizer_is_refused(folder):
    _, state = run(TokenStream(folder / "web", PACK))
    other = build(make_texts(9), folder / "other", tokenizer=resolved("llama"), workers=1)
    with pytest.raises(UsageError, match="tokenizer"):
        run(TokenStream(other, PACK, on_change="fork"), state)


def test_a_damaged_history_is_refused(folder):
    _, state = run(TokenStream(folder / "web", PACK))
    marks = state["stage_marks"]
    for damaged in (marks[:-9], marks.replace('"seq_len":32', '"seq_len":33')):
        with pytest.raises(UsageError, match=r"history is damaged.*another checkpoint"):
            TokenStream.from_state(state | {"stage_marks": damaged})


def test_a_state_does_not_grow_with_the_steps_and_loading_changes_no_file(folder):
    stream = TokenStream(folder / "web", PACK)
    _, early = run(stream, steps=2)
    files, state = snapshot(folder), early
    for _ in range(6):
        _, state = run(TokenStream(folder / "web", PACK), state, 40)
    assert state["epoch"] > 1 and len(json.dumps(state)) < len(json.dumps(early)) + 10
    assert all(isinstance(value, str | int) for value in state.values())
    assert snapshot(folder) == files


def test_a_large_cluster_takes_its_own_lanes_and_the_run_keeps_them(tmp_path):
    documents = make_documents(varied_lengths(6000, 60))
    corpus, layout = (
        write_corpus(tmp_path, documents, block_tokens=16, shard_blocks=1024),
        Pack(64, batch_size=1),
    )

    def job(ranks, **options):
        return TokenStream(corpus, layout, dp_rank=0, dp_world_size=ranks, **options)

    _, small = run(job(128), steps=1)
    _, large = run(job(130), steps=1)
    assert (small["lanes"], large["lanes"]) == (job(1).summary().lanes[0], 130)
    assert run(job(2), large)[1]["lanes"] == 130
    assert run(job(256), small, 1)[1]["lanes"] == small["lanes"]
    assert run(job(256, on_change="fork", lanes=small["lanes"]), small, 1)[1]["lanes"] == small["lanes"]
    _, grown = run(job(256, on_change="fork"), small, 1)
    assert grown["lanes"] == 256
    loader = TokenStream.from_state(grown).loader()
    loader.seek(0)
    assert rejoin(loader) == documents


def test_a_run_goes_on_through_a_schedule_that_its_script_plans(folder):
    def script(seed):
        stream = TokenStream(folder / "web", PACK, seed=seed, on_change="fork")
        return stream.fork(at=20, layout=Pack(64, batch_size=2))

    before, state = run(script(0))
    after, _ = run(stream := script(1), state, None)
    widths = [batch["input_ids"].shape[1] for batch in before + after]
    assert widths[:21] == [32] * 20 + [64]
    assert Counter(tokens_of(stream, before + after)) == Counter(all_tokens(Corpus(folder / "web")))
