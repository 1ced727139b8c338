"""`balance=N`: the same batches, in an order in which each run of N costs about the same."""

import dataclasses
import itertools
import warnings

import numpy as np
import pytest

from support.batches import in_step_order, plain, plains, rank_streams, rejoin
from support.corpora import make_documents, varied_lengths, write_corpus
from support.production import checksum
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import CausalLM, Concat, Mix, Pack, TokenStream, batch_size_ramp
from tokenfeed.stream.loading.feed import timeline_of

pytestmark = pytest.mark.filterwarnings("ignore:Pack fills", "ignore:.*repeats teach")
PACK = Pack(128, batch_size=1, balance=4)
LAYOUTS = [
    PACK,
    Pack(96, batch_size=3, align=4, max_pieces=4, balance=4),
    Concat(96, batch_size=2, balance=4),
]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.describe())


def unbalanced(layout):
    return dataclasses.replace(layout, balance=None)


def costs_of(batches):
    return np.array([np.square(batch.pieces.length).sum() for batch in batches])


def waiting(costs, run):
    """The share of attention's time that ranks would wait, if each step were `run` of these batches."""
    steps = costs[: len(costs) // run * run].reshape(-1, run)
    return 1 - steps.mean() / steps.max(axis=1).mean()


@each_layout
@pytest.mark.parametrize("order", [{"lanes": 3}, {"shuffle": False}], ids=str)
def test_the_same_batches_come_in_another_order(corpus, documents, layout, order):
    options = {"objective": CausalLM(shift=True), **order}
    ours, usual = (list(TokenStream(corpus, each, **options)) for each in (layout, unbalanced(layout)))
    assert plains(ours) != plains(usual)
    assert sorted(map(repr, plains(ours))) == sorted(map(repr, plains(usual)))
    assert rejoin(ours) == documents
    assert waiting(costs_of(ours), 4) < 0.75 * waiting(costs_of(usual), 4)


@each_layout
def test_ranks_workers_and_a_resume_do_not_move_the_order(corpus, documents, layout):
    stream = TokenStream(corpus, layout, lanes=3)
    whole = plains(stream)
    batches = in_step_order(map(list, rank_streams(corpus, layout, 4, lanes=3)))
    assert plains(batches)[:-8] == whole[: len(batches) - 8]
    assert rejoin(batches) == documents
    first = stream.loader()
    first.seek(100)
    second = TokenStream(corpus, layout, lanes=3, dp_rank=1, dp_world_size=2).loader(num_workers=2)
    second.load_state_dict(first.state_dict())
    assert plains(second.steps(10)) == whole[101:121:2]


@each_layout
def test_positions_of_finds_documents_in_their_balanced_places(corpus, layout):
    view = corpus.select(fraction=0.6)
    stream = TokenStream([Mix({view: 1}, tokens=9000), Mix({view: 1}, tokens=40_000)], layout, lanes=3)
    stream = stream.fork(101, seed=3)
    wanted = view.documents[::9]
    found = [(*piece[3:], batch.position) for batch in stream for piece in batch.pieces.tolist()]
    assert sorted(stream.positions_of(wanted).tolist()) == sorted(each for each in found if each[0] in wanted)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Short and long documents in buffers of many rows."""
    shape = {"block_tokens": 256}
    short = write_corpus(tmp_path_factory.mktemp("short"), make_documents(varied_lengths(3000, 30)), **shape)
    long = write_corpus(tmp_path_factory.mktemp("long"), make_documents(varied_lengths(900, 128)), **shape)
    return short, long


def test_runs_count_from_the_epochs_start_through_the_stages_of_a_mixture(varied):
    shares = dict.fromkeys(varied, 1)
    stream = TokenStream([Mix(shares, tokens=2200), Mix(shares, tokens=80_000)], PACK, lanes=2)
    begun = timeline_of(stream).sequence(0).starts[1]
    assert begun % 4 == 2
    costs = costs_of(stream)
    assert waiting(costs[begun + 2 :], 4) < 0.3 * waiting(costs[begun:], 4)


@pytest.mark.parametrize("change", [{}, {"objective": CausalLM(shift=True)}, {"seed": 1}], ids=str)
def test_runs_count_from_a_fork(varied, change):
    stream = TokenStream(list(varied), PACK, lanes=2)
    batches = list(stream.fork(102, **change))
    assert plains(batches[:102]) == plains(stream.loader().steps(102))
    assert rejoin(batches) == [ids.tolist() for corpus in varied for ids in corpus]
    costs = costs_of(batches)
    assert waiting(costs[102:], 4) < 0.3 * waiting(costs[104:], 4)


def test_a_fork_of_the_objective_at_the_start_of_a_run_keeps_the_order(corpus):
    stream = TokenStream(corpus, PACK)
    forked = stream.fork(100, objective=CausalLM(shift=True))
    assert [batch.pieces.tolist() for batch in forked] == [batch.pieces.tolist() for batch in stream]


def test_a_schedule_forks_at_the_end_of_a_run(corpus):
    stream = batch_size_ramp(TokenStream(corpus, PACK), {9 * 128: 2, 22 * 128: 3})
    assert [len(batch["input_ids"]) for batch in stream.loader().steps(21)] == [1] * 12 + [2] * 8 + [3]


def test_a_mixtures_shares_hold_over_a_few_runs(varied):
    batches = TokenStream(Mix(dict.fromkeys(varied, 1), tokens=100_000), PACK, lanes=4)
    tokens = np.array([np.bincount(batch.pieces.source, batch.pieces.length, 2) for batch in batches])
    runs = tokens[: len(tokens) // 4 * 4].reshape(-1, 4, 2).sum(axis=1)
    windows = np.lib.stride_tricks.sliding_window_view(runs, 21, axis=0).sum(axis=2)
    assert np.abs(runs[:, 0] / runs.sum(axis=1) - 0.5).max() > 0.4
    assert np.abs(windows[:, 0] / windows.sum(axis=1) - 0.5).max() < 0.08


def test_a_move_into_a_run_warns_and_names_two_cures(corpus):
    stream = TokenStream(corpus, PACK, dp_rank=0, dp_world_size=2)
    loader = stream.loader()
    list(loader.steps(5))
    state = loader.state_dict()
    advice = r"Position 10 lies inside a run of balance=4.*stream\.fork\(10, epoch=0\).*loader\.seek\(12\)"
    for move in (lambda new: new.load_state_dict(state), lambda new: new.skip(5), lambda new: new.seek(10)):
        with pytest.warns(UserWarning, match=advice):
            move(TokenStream(corpus, PACK, dp_rank=0, dp_world_size=2).loader())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*balance=")
        list(loader.steps(1))
        loader.skip(2)
        loader.seek(12)
        forked = stream.fork(10, epoch=0).loader()
        forked.load_state_dict(state)
        forked.skip(2)
        assert next(iter(forked)).position == 14


@pytest.mark.parametrize("loop", [iter, lambda stream: iter(stream.loader())], ids=["bare", "loader"])
def test_steps_that_cannot_line_up_with_runs_warn_at_the_start(corpus, loop):
    with pytest.warns(UserWarning, match="balance=4 is no multiple of the 3 ranks.*Start with balance=6"):
        next(loop(TokenStream(corpus, PACK, dp_rank=0, dp_world_size=3)))
    forked = TokenStream(corpus, unbalanced(PACK), dp_rank=0, dp_world_size=4).fork(41, layout=PACK)
    with pytest.warns(UserWarning, match="position 41 lies inside a step of 4 ranks.*Fork at position 44"):
        next(loop(forked))


def test_a_balance_that_cannot_work_is_refused():
    with pytest.raises(UsageError, match="nothing to balance"):
        Concat(64, batch_size=1, isolate=False, balance=8)
    with pytest.raises(UsageError, match="balance must be a whole number of at least 1, not True"):
        Pack(64, batch_size=1, balance=True)
    with pytest.raises(UsageError, match="batches of one step, not tokens"):
        Pack(64, batch_size=1, balance=4_000_000)


@pytest.mark.parametrize(
    ("layout", "lanes", "first", "everything"),
    [
        (Pack(96, batch_size=2, align=8), 3, [225, 327, 158, 337, 50, 569], [216, "64ac20cd1eb4119b"]),
        (Pack(96, batch_size=2, max_pieces=2), 3, [498, 287, 543, 311, 381, 59], [226, "3623506b03f98aa1"]),
        (Pack(96, batch_size=2, balance=4), 3, [53, 488, 183, 182, 458, 128], [206, "ae4b13fb54ac13b8"]),
        (Concat(96, batch_size=2, balance=2), 6, [377, 96, 551, 307, 125, 555], [205, "c4f552f9fab4ed2d"]),
    ],
    ids=["align", "max_pieces", "balance", "concat"],
)
def test_the_literal_order_of_each_option(corpus, layout, lanes, first, everything):
    """A stored state means a place in these orders, so they must never change."""
    stream = TokenStream(corpus, layout, seed=1, lanes=lanes)
    stream.set_epoch(2)
    documents = [batch.pieces.document[0] for batch in itertools.islice(stream, 6)]
    stream.set_epoch(2)
    assert (documents, checksum(stream)) == (first, everything)


def spans_of(batches):
    return np.concatenate([batch.pieces[["source", "document", "offset", "length"]] for batch in batches])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("layout", "pinned"),
    [
        (Pack(8192, batch_size=1, align=16, max_pieces=24, balance=8), [1571, "30ecc2de1b862690"]),
        (Concat(8192, batch_size=1, balance=8), [1558, "8e0f3c40a4ceec86"]),
    ],
    ids=["pack", "concat"],
)
def test_the_promises_hold_at_production_sizes_through_a_mixture_and_a_fork(production, layout, pinned):
    view, short = Corpus(production / "long").select(fraction=0.7), Corpus(production / "short")
    mix = Mix({view: 2, short: 1}, tokens=9_000_000)
    parent = TokenStream(mix, layout, lanes=3, objective=CausalLM(shift=True))
    at = 8 * 61
    stream = parent.fork(at, source=[view, short], layout=dataclasses.replace(layout, seq_len=16_384))
    batches = list(stream)
    assert len(batches) == len(stream)

    spans = np.sort(spans_of(batches), order=["source", "document", "offset"])
    firsts = np.flatnonzero(spans["offset"] == 0)
    ends = spans["offset"] + spans["length"]
    assert np.delete(spans["offset"], firsts).tolist() == np.delete(np.roll(ends, 1), firsts).tolist()
    assert np.roll(ends[firsts - 1], -1).tolist() == [len(ids) for corpus in (view, short) for ids in corpus]

    middle = spans_of(batches[:at])
    assert [each.tokens for each in parent.consumed(at)] == np.bincount(
        middle["source"], middle["length"]
    ).tolist()
    for position in (at - 1, at, at + 333):
        assert plain(stream.batch_at(position)) == plain(batches[position])
    usual = costs_of(TokenStream(mix, unbalanced(layout), lanes=3, objective=CausalLM()))
    assert waiting(costs_of(batches[:at]), 8) < 0.5 * waiting(usual, 8) > waiting(costs_of(batches[at:]), 8)
    assert checksum(batches) == pinned
