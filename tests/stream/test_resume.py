"""A state resumes at the exact next batch, on any cluster."""

import itertools
import json
import shutil

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from support.batches import in_step_order, plains, rank_streams, rejoin
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import CausalLM, Pack, TokenStream

PACK = Pack(16, batch_size=32)


def resumed(stream, state, **options):
    loader = stream.loader(**options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def run(source, layout, ranks, state=None, steps=None, workers=0, **options):
    """Each rank's next batches in step order, and the state after them."""
    loaders = [
        stream.loader(num_workers=workers) for stream in rank_streams(source, layout, ranks, **options)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    expected = loaders[0].remaining if steps is None else steps
    by_rank = [list(itertools.islice(loader, steps)) for loader in loaders]
    assert [len(batches) for batches in by_rank] == [expected] * ranks
    states = [loader.state_dict() for loader in loaders]
    assert states == [states[0]] * ranks
    return in_step_order(by_rank), states[0]


@pytest.mark.parametrize("ranks", [1, 3])
def test_resume_from_every_step(tmp_path, layout, ranks):
    corpus = write_corpus(tmp_path, make_documents(varied_lengths(150, 70)))
    stream = TokenStream(corpus, layout, lanes=3, dp_rank=ranks - 1, dp_world_size=ranks)
    loader = stream.loader()
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches += plains([batch])
        states.append(loader.state_dict())
    for step, state in enumerate(states[:-1]):
        again = resumed(stream, state)
        assert (len(again), again.remaining) == (len(batches), len(batches) - step)
        # Four batches reach every lane. From there the state is that of a later step, which has its own turn.
        taken = plains(again.steps(min(4, again.remaining)))
        assert (taken, again.state_dict()) == (batches[step : step + 4], states[step + len(taken)])
    assert plains(resumed(stream, states[5])) == batches[5:]
    assert (states[-1]["epoch"], states[-1]["position"]) == (1, 0)
    assert plains(resumed(stream, states[-1])) == plains(loader)


@pytest.mark.parametrize("clusters", [[4, 2], [2, 4], [2, 3, 7, 1, 5]])
def test_resume_on_other_ranks_continues_the_same_order(corpus, documents, layout, clusters):
    seen, state = [], None
    for ranks in clusters[:-1]:
        batches, state = run(corpus, layout, ranks, state, steps=7)
        seen += batches
    assert plains(seen) == plains(itertools.islice(TokenStream(corpus, layout), len(seen)))
    assert rejoin(seen + run(corpus, layout, clusters[-1], state)[0]) == documents


def test_resume_between_the_last_two_steps_on_other_ranks(corpus, documents):
    steps = len(TokenStream(corpus, PACK, dp_rank=0, dp_world_size=7))
    first, state = run(corpus, PACK, 7, steps=steps - 1)
    assert state["position"] % 7
    assert rejoin(first + run(corpus, PACK, 2, state)[0]) == documents


def test_the_state_counts_what_was_received_not_what_eight_workers_read_ahead(corpus):
    whole = plains(run(corpus, PACK, 2)[0])
    first, state = run(corpus, PACK, 2, steps=7, workers=8)
    assert plains(first + run(corpus, PACK, 2, state, workers=2)[0]) == whole


def test_the_state_is_small_and_fits_a_moved_corpus(corpus, tmp_path):
    state = run(corpus, PACK, 1, steps=3)[1]
    assert len(json.dumps(state)) < 1024
    moved = shutil.copytree(corpus.url, tmp_path / "moved")
    assert plains(resumed(TokenStream(moved, PACK), state)) == plains(TokenStream(corpus, PACK))[3:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"layout": Pack(16, batch_size=8)},
            r"layout was Pack\(16, batch_size=32\) and is now Pack\(16, batch_size=8\)",
        ),
        (
            {"objective": CausalLM(shift=True)},
            r"objective was CausalLM\(\) and is now CausalLM\(shift=True\)",
        ),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"lanes": 5}, "lanes was the default and is now 5"),
        ({"shuffle": False}, r"shuffle was True and is now False\. "),
    ],
)
def test_a_state_of_another_stream_is_refused_with_the_difference(corpus, change, message):
    state = run(corpus, PACK, 1, steps=3)[1]
    with pytest.raises(UsageError, match=message):
        resumed(TokenStream(**{"source": corpus, "layout": PACK} | change), state)


def test_a_state_of_another_corpus_with_the_same_lengths_is_refused(corpus, documents, tmp_path):
    other = write_corpus(tmp_path, make_documents(map(len, documents), salt=1))
    with pytest.raises(UsageError, match=f"source was {corpus.name} and is now {other.name}"):
        resumed(TokenStream(other, PACK), run(corpus, PACK, 1, steps=3)[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"version": 99}, "has version 99.*Upgrade"),
        (lambda state: {"loader": state}, "not a tokenfeed loader state"),
        (lambda state: None, "not a tokenfeed loader state"),
        (lambda state: state | {"position": -1}, "position must be a whole number"),
        (lambda state: state | {"position": 10**6}, "at position 1,000,000"),
    ],
)
def test_a_broken_state_is_refused(corpus, change, message):
    stream = TokenStream(corpus, PACK)
    with pytest.raises(UsageError, match=message):
        resumed(stream, change(stream.loader().state_dict()))


def test_set_epoch_keeps_a_loaded_position_and_refuses_to_go_back(corpus):
    stream = TokenStream(corpus, PACK)
    stream.set_epoch(2)
    whole, state = plains(stream), stream.loader().state_dict() | {"position": 5}
    loader = resumed(TokenStream(corpus, PACK), state)
    with pytest.raises(UsageError, match=r"range\(loader.epoch, epochs\)"):
        loader.set_epoch(0)
    loader.set_epoch(2)
    assert plains(loader) == whole[5:]
    loader.set_epoch(2)
    assert plains(loader) == whole


@pytest.mark.parametrize("workers", [0, 2])
def test_seek_jumps_over_a_stretch_from_inside_a_loop(corpus, workers):
    stream = TokenStream(corpus, PACK)
    loader, whole, seen = stream.loader(num_workers=workers), plains(stream), []
    loader.seek(2)
    for batch in loader:
        seen.append(batch)
        if loader.position == 5:
            loader.seek(40)
    assert plains(seen) == whole[2:5] + whole[40:]
    with pytest.raises(UsageError, match=f"ends at {len(whole)}"):
        loader.seek(len(whole) + 1)


@pytest.mark.parametrize("shuffle", [True, False])
def test_steps_runs_across_epochs_and_resumes(corpus, shuffle):
    stream = TokenStream(corpus, PACK, shuffle=shuffle, dp_rank=1, dp_world_size=7)
    epochs = stream.loader()
    whole, count = plains(epochs) + plains(epochs) + plains(epochs), len(stream)
    for stop in (0, 3, count, count + 1):
        loader = stream.loader()
        loader.set_epoch(0)
        first = plains(loader.steps(stop))
        again = resumed(stream, loader.state_dict())
        assert first + plains(again.steps(2 * count + 2 - stop)) == whole[: 2 * count + 2]
        assert (again.epoch, again.position) == (2, 14)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_torchdata_resumes_at_the_next_batch(corpus, workers):
    def make(rank):
        stream = TokenStream(corpus, PACK, dp_rank=rank, dp_world_size=2)
        return stream, StatefulDataLoader(stream, batch_size=None, num_workers=workers)

    stream, loader = make(0)
    stream.set_epoch(1)
    states = [loader.state_dict() for _ in loader]
    for step in (0, 7, len(states) - 2):
        stream, loader = make(1)
        loader.load_state_dict(states[step])
        rest = plains(loader)
        stream.set_epoch(1)
        assert rest == plains(stream)[step + 1 :]
        assert plains(loader) == plains(stream)


@pytest.mark.parametrize(
    "saved", ["CausalLM()", "CausalLM(flash_keys=True)", "CausalLM(flash_keys=True, flash_pad_to=16)"]
)
@pytest.mark.parametrize("objective", [CausalLM(), CausalLM(flash_keys=True, flash_pad_to=4)], ids=str)
def test_flash_keys_may_change_on_a_resume(corpus, saved, objective):
    stream = TokenStream(corpus, Pack(16, batch_size=32), objective=objective)
    loader = stream.loader()
    loader.load_state_dict(loader.state_dict() | {"objective": saved, "position": 3})
    assert plains(loader) == plains(stream)[3:]
    with pytest.raises(UsageError, match=r"objective was CausalLM\(flash_keys=True, shift=True\)"):
        loader.load_state_dict(loader.state_dict() | {"objective": "CausalLM(flash_keys=True, shift=True)"})
