"""`plan` gives the figures of a real epoch."""

import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from support.batches import rank_streams
from support.corpora import make_documents, write_corpus
from tokenfeed.shards import Corpus
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.storage.store import LocalStore
from tokenfeed.stream import Bucket, Concat, Mix, Pack, Pad, TokenStream
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.planning import staging
from tokenfeed.stream.reading import buffer
from tokenfeed.stream.reading.reader import read_positions, read_steps
from tokenfeed.tools.cli.plan.shares import count_shares

LAYOUTS = {
    "--seq-len 96 --batch-size 4": Pack(96, batch_size=4),
    "--seq-len 96 --batch-size 4 --overflow truncate": Pack(96, batch_size=4, overflow="truncate"),
    "--layout Concat --seq-len 61 --batch-size 5": Concat(61, batch_size=5),
    "--layout Bucket --max-len 80 --max-tokens 400 --overlap 7": Bucket(80, max_tokens=400, overlap=7),
    "--layout Pad --max-len 80 --batch-size 7": Pad(80, batch_size=7),
}


def tokens_in(batches):
    return sum(int(batch.pieces.length.sum()) for batch in batches)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("flags", LAYOUTS)
def test_the_figures_are_those_of_a_real_epoch(command, records, flags, drop_last):
    layout, lengths = LAYOUTS[flags], [len(ids) for ids in Corpus("web")]
    plan = command(f"plan web {flags} --dp-world-size 3 --json" + " --drop-last" * drop_last)
    by_rank = [list(stream) for stream in rank_streams("web", layout, 3, drop_last=drop_last)]
    batches, whole = [batch for own in by_rank for batch in own], list(TokenStream("web", layout))
    assert [len(own) for own in by_rank] == [plan["steps"]] * 3
    assert plan["batches"] == len({batch.position for batch in batches})
    assert plan["tokens"] == tokens_in(batches)
    assert plan["tokens_dropped"] == tokens_in(whole) - tokens_in(batches)
    assert bool(plan["tokens_dropped"]) <= drop_last

    pieces = [piece for batch in whole for piece in batch.pieces.tolist()]
    seen = {
        (document, at) for *_, document, offset, length in pieces for at in range(offset, offset + length)
    }
    assert plan["tokens_truncated"] == sum(lengths) - len(seen)
    assert plan["tokens_repeated"] == tokens_in(whole) - len(seen)
    cut = {document for *_, document, _, length in pieces if length < lengths[document]}
    assert plan["documents_cut"] == (0 if isinstance(layout, Concat) else len(cut))
    cells = sum(len(set(batch.pieces.row)) * batch["input_ids"].shape[1] for batch in whole)
    assert plan["fill"] == pytest.approx(tokens_in(whole) / cells)


def test_a_mixtures_shares_and_passes_are_those_of_its_batches(command, records):
    plan, stream = command("plan mix.toml --json"), TokenStream.from_config("mix.toml")
    by_position = [Counter() for _ in range(len(stream))]
    for batch in stream:
        for _, _, source, _, _, length in batch.pieces.tolist():
            by_position[batch.position][source] += length
    tokens = sum(by_position, Counter())
    assert plan["sources"] == [
        {
            "name": corpus.name,
            "url": corpus.url,
            "tokens": tokens[number],
            "share": tokens[number] / tokens.total(),
            "passes": tokens[number] / corpus.num_tokens,
        }
        for number, corpus in enumerate(map(Corpus, ["web", "books"]))
    ]
    shares = count_shares(timeline_of(stream).sequence(0))
    windows = [
        sum(by_position[a:b], Counter()) for a, b in zip(shares.bounds, shares.bounds[1:], strict=False)
    ]
    assert shares.exact
    assert shares.tokens.tolist() == [[window[0], window[1]] for window in windows]


def test_the_shares_of_a_long_mixture_come_from_a_sample_of_its_buffers(many_buffers, tmp_path):
    other = write_corpus(tmp_path, make_documents([200] * 50))
    stages = [Mix({many_buffers: share, other: 1 - share}, tokens=420_000) for share in (0.75, 0.25)]
    sequence = timeline_of(TokenStream(stages, Concat(16, batch_size=8))).sequence(0)
    shares = count_shares(sequence)
    assert not shares.exact
    expected = [0.75 if first < sequence.starts[1] else 0.25 for first in shares.bounds[:-1]]
    assert shares.tokens[:, 0] / shares.tokens.sum(axis=1) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("ranks", [1, 7, 60])
def test_a_stage_begins_at_the_step_that_first_holds_one_of_its_batches(command, records, ranks):
    first, second = command(f"plan mix.toml --dp-world-size {ranks} --json")["stages"]
    alone = TokenStream(Mix({"web": 0.8, "books": 0.2}, tokens=30_000), Pack(96, batch_size=4), seed=5)
    assert first == {"step": 0, "position": 0, "batches": len(alone)}
    before, at = (
        command(f"show mix.toml --dp-world-size {ranks} --step {step} --json")["batches"]
        for step in (second["step"] - 1, second["step"])
    )
    assert before[-1]["position"] < second["position"] == len(alone)
    assert second["position"] in [batch["position"] for batch in at]


def test_concat_is_not_said_to_have_no_long_documents(command, records):
    long = str(sum(len(ids) > 96 for ids in Corpus("books")))
    [row] = [
        line
        for line in command("plan books --seq-len 96 --batch-size 4 --compare").splitlines()
        if "longer" in line
    ]
    assert row.split()[-4:] == [long, "-", long, long]


def test_each_compared_layout_has_the_figures_of_its_own_plan(command, records):
    compared = command("plan web --seq-len 96 --batch-size 4 --dp-world-size 2 --compare --json")["compare"]
    assert list(compared) == ["Pack", "Concat", "Bucket", "Pad"]
    for name, plan in compared.items():
        length = "--seq-len" if name in ("Pack", "Concat") else "--max-len"
        alone = command(f"plan web --layout {name} {length} 96 --batch-size 4 --dp-world-size 2 --json")
        del plan["worker_memory"]
        assert plan == {key: alone[key] for key in plan}


def test_a_layout_that_cannot_serve_the_objective_is_compared_with_its_reason(command, tmp_path):
    write_corpus(tmp_path, make_documents([5, 200]), mask_id=1)
    line = "plan --layout Bucket --max-len 96 --max-tokens 400 --compare"
    assert "Pass --objective MaskedLM, --objective None" in command(line, tmp_path, status=2)
    report = command(f"{line} --objective MaskedLM", tmp_path)
    assert "Pack(96, batch_size=4)" in report
    assert "Concat does not work here" in report


def test_a_saved_plan_spares_training_the_planning(command, records, tmp_path, monkeypatch):
    copy = shutil.copytree("books", tmp_path / "books")
    plan = command("plan --seq-len 50 --batch-size 2 --seed 4 --save --json", copy)
    assert [Path(name) for name in plan["saved"]] == list((copy / "plans").iterdir())
    monkeypatch.setattr(staging, "plan_corpora", lambda *_: pytest.fail("planned again"))
    assert len(list(TokenStream(copy, Pack(50, batch_size=2), seed=4))) == plan["steps"]
    assert "is intact" in command("verify", copy)


def test_plan_gives_the_warnings_that_training_would(command, tmp_path):
    corpus = write_corpus(tmp_path, make_documents([17] * 50))
    command("plan --seq-len 32 --batch-size 2", corpus.url)
    assert "Pack fills rows to only 53%" in command.stderr


def bytes_read(monkeypatch, corpus, layout, ranks, **options):
    """The bytes of shards that all ranks read in an epoch."""
    sizes, read = [], LocalStore.read_ranges
    sequence = timeline_of(TokenStream(corpus, layout, **options)).sequence(0)
    steps = sequence.steps(0, ranks)

    def counting(store, ranges):
        found = read(store, ranges)
        sizes.extend(map(len, found))
        return found

    monkeypatch.setattr(LocalStore, "read_ranges", counting)
    for rank in range(ranks):
        list(read_steps(sequence, 0, steps, rank, range(steps.count)))
    return sum(sizes)


@pytest.mark.parametrize(
    ("ranks", "workers", "lanes", "batch_size"),
    [
        (1, 0, 12, 8),
        (1, 0, 1, 8),
        (2, 3, 12, 8),
        (4, 3, 12, 8),
        (5, 0, 12, 8),
        (8, 2, 4, 8),
        (3, 0, 48, 8),
        (12, 0, 2, 40),
    ],
)
def test_read_amplification_is_what_the_readers_read(
    command, many_buffers, monkeypatch, ranks, workers, lanes, batch_size
):
    cluster = f"--dp-world-size {ranks} --num-workers {workers} --lanes {lanes}"
    plan = command(f"plan --seq-len 16 --batch-size {batch_size} {cluster} --json", many_buffers.url)
    read = bytes_read(monkeypatch, many_buffers, Pack(16, batch_size=batch_size), ranks, lanes=lanes)
    stored = int(reader_of(many_buffers).sectors.sum()) * 512
    assert plan["read_amplification"] == pytest.approx(read / stored, rel=0.1)


@pytest.mark.parametrize("layout", [Pack(24, batch_size=8), Concat(24, batch_size=8)], ids=["Pack", "Concat"])
def test_read_amplification_counts_the_blocks_that_long_documents_reach_into(
    command, tmp_path, monkeypatch, layout
):
    corpus = write_corpus(tmp_path, make_documents([640] * 60))
    plan = command(f"plan --layout {type(layout).__name__} --seq-len 24 --batch-size 8 --json", corpus.url)
    read = bytes_read(monkeypatch, corpus, layout, 1) / (int(reader_of(corpus).sectors.sum()) * 512)
    assert plan["read_amplification"] == pytest.approx(read, rel=0.1)
    assert (read > 1.5) == isinstance(layout, Pack)


@pytest.mark.parametrize("ranks", [1, 4])
def test_read_amplification_holds_for_a_mixtures_stages(command, records, monkeypatch, ranks):
    plan, fetched, parse = command(f"plan mix.toml --dp-world-size {ranks} --json"), [], buffer.parse_blocks
    monkeypatch.setattr(buffer, "parse_blocks", lambda *given: fetched.append(parse(*given)) or fetched[-1])
    for rank in range(ranks):
        list(TokenStream.from_config("mix.toml", dp_rank=rank, dp_world_size=ranks))
    read = sum(len(blocks.ids) for blocks in fetched) / plan["tokens"]
    assert plan["read_amplification"] == pytest.approx(read, rel=0.15)


@pytest.mark.filterwarnings("ignore:One reader follows")
@pytest.mark.parametrize("kilobytes", [20, 32, 48, 56, 64, 80])
def test_read_amplification_counts_the_reads_of_a_reader_short_of_memory(
    command, many_buffers, monkeypatch, kilobytes
):
    monkeypatch.setattr("tokenfeed.stream.reading.schedule.MEMORY", kilobytes << 10)
    plan = command("plan --seq-len 16 --batch-size 8 --lanes 12 --json", many_buffers.url)
    read = bytes_read(monkeypatch, many_buffers, Pack(16, batch_size=8), 1, lanes=12)
    read /= int(reader_of(many_buffers).sectors.sum()) * 512
    assert read > 2
    assert plan["read_amplification"] == pytest.approx(read, rel=0.15)


@pytest.mark.parametrize("lanes", [1, 12])
def test_a_workers_memory_is_about_what_reading_an_epoch_takes(command, tmp_path, lanes):
    corpus = write_corpus(tmp_path, make_documents([500]) * 4000, block_tokens=2048, shard_blocks=256)
    plan = command(f"plan --seq-len 512 --batch-size 8 --lanes {lanes} --json", corpus.url)
    sequence = timeline_of(TokenStream(corpus, Pack(512, batch_size=8), lanes=lanes)).sequence(0)
    # The first read of a process makes one allocation that is no part of reading.
    next(read_positions(sequence, 0, range(1)))
    tracemalloc.start()
    try:
        for _ in read_positions(sequence, 0, range(len(sequence))):
            pass
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert plan["worker_memory"] == pytest.approx(peak, rel=0.3)
