"""The commands on a run with forks and skips, against what its loaders really gave."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from support.batches import rank_streams
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import Concat, Pack, Pad, TokenStream
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.planning.state import skips_of
from tokenfeed.stream.planning.step_log import Numbering
from tokenfeed.tools.cli.plan.shares import count_run_shares
from tokenfeed.tools.cli.show.steps import Run, read_step, steps_of

RUN = """
source = "web"
layout = { type = "Pack", seq_len = 64, batch_size = 40 }
views.half = { corpus = "web", fraction = 0.5 }
[[fork]]
at = 5
source = "half"
layout = { type = "Pad", max_len = 100, batch_size = 30, padding_side = "left" }
objective = { type = "None" }
[[fork]]
epoch = 2
at = 4
layout = { type = "Concat", seq_len = 256, batch_size = 4 }
objective = { type = "CausalLM" }
mix = [{ weights = { web = 1, books = 3 }, tokens = 9000 }, { weights = { books = 1 }, tokens = 3000 }]
"""


@pytest.fixture(scope="module")
def run(texts):
    """The batches of forks.toml on two ranks, by step."""
    (texts.folder / "forks.toml").write_text(RUN)
    streams = (
        TokenStream.from_config(texts.folder / "forks.toml", dp_rank=rank, dp_world_size=2) for rank in (0, 1)
    )
    by_rank = [[batch for _ in range(3) for batch in loader] for loader in map(TokenStream.loader, streams)]
    return list(zip(*by_rank, strict=True))


def tokens_by_source(batches):
    tokens = Counter()
    for batch in batches:
        for *_, source, _, _, length in batch.pieces.tolist():
            tokens[source] += length
    return [tokens[source] for source in range(3)]


def test_plan_and_show_reach_a_fork_after_a_million_epochs(command, records, tmp_path):
    path = tmp_path / "far.toml"
    path.write_text(
        f'source = "{Path("books").resolve()}"\nlayout = {{ type = "Pack", seq_len = 64, batch_size = 40 }}\n'
        '[[fork]]\nepoch = 1_000_000\nat = 1\nobjective = { type = "None" }\n'
    )
    plan = command("plan --json", path)
    step = 10**6 * plan["steps"] + 1
    assert [entry["step"] for entry in plan["run"]] == [0, step]
    (batch,) = command(f"show --json --step {step}", path)["batches"]
    assert (batch["epoch"], batch["position"], batch["num_labels"]) == (10**6, 1, 0)


def test_show_gives_each_step_across_forks_and_epochs_of_differing_length(command, records, run):
    line = "show forks.toml --dp-world-size 2 --step"
    ends = [step for step in range(1, len(run)) if run[step][0].epoch > run[step - 1][0].epoch]
    for step in [2, *ends, ends[1] - 1, len(run) - 1]:
        shown = command(f"{line} {step} --json")["batches"]
        assert [each["tensors"]["input_ids"] for each in shown] == [
            b["input_ids"].tolist() for b in run[step]
        ]
    assert f"ends after {len(run)} steps" in command(f"{line} {len(run)}", status=2)
    settings, first, second = re.split("\nRank [01], ", command(f"{line} 2"))
    assert re.search(r"\nPack\(64.*CausalLM.*\nPad\(100.*no objective", settings)
    assert ("⟦" in first, "⟦" in second) == (True, False)


def test_when_follows_a_document_through_the_views_of_forks(command, records, run):
    for epoch in (0, 2):
        expected = [
            (batch.position, document, offset)
            for batches in run
            for batch in batches
            for *_, source, document, offset, _ in batch.pieces.tolist()
            if batch.epoch == epoch and source < 2 and document < 200
        ]
        numbers = ",".join(map(str, range(200)))
        found = command(f"when forks.toml --doc {numbers} --epoch {epoch} --json")["pieces"]
        assert sorted((each["position"], each["document"], each["offset"]) for each in found) == sorted(
            expected
        )
    assert command("when forks.toml --doc 3 --source 2 --json")["absent"] == [3]


def test_plan_counts_the_whole_run(command, records, run):
    plan, batches = command("plan forks.toml --dp-world-size 2 --json"), [b for step in run for b in step]
    entries = plan["run"]
    points = [(entry["epoch"], entry["position"]) for entry in entries]
    assert (points[:3], [entry["row_length"] for entry in entries]) == (
        [(0, 0), (0, 5), (2, 4)],
        [64, 100, 256, 256],
    )
    for entry, first, stop in zip(entries, points, [*points[1:], (3, 0)], strict=True):
        own = [batch for batch in batches if first <= (batch.epoch, batch.position) < stop]
        assert [source["tokens"] for source in entry["sources"]] == tokens_by_source(own)
        assert any(batch is own[0] for batch in run[entry["step"]])
    assert sum(entry["steps"] for entry in entries) == len(run)
    assert [source["tokens"] for source in plan["sources"]] == tokens_by_source(batches)
    shares = count_run_shares(Numbering(timeline_of(TokenStream.from_config("forks.toml")), 2))
    assert (shares.tokens.sum(axis=0).tolist(), shares.bounds[-1]) == (tokens_by_source(batches), len(run))


@pytest.mark.heavy
def test_the_page_and_the_comparison_of_a_forked_run(command, records, run, tmp_path):
    text = command("plan forks.toml --compare --html", tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    for words in ("From step 5 (position 5 of epoch 0): Pad(100", "without the forks"):
        assert words in text and words in page
    assert "The row length at each step" in page and "passes at each step" in page


@pytest.mark.heavy
def test_check_covers_every_layout_of_a_run(command, records, run, tmp_path):
    from transformers import GPT2Config

    config = GPT2Config(n_positions=80, vocab_size=700, n_layer=1, n_embd=8, n_head=1, use_cache=False)
    stream = TokenStream("web", Pad(64, batch_size=2)).fork(3, layout=Pad(90, batch_size=2))
    with pytest.raises(UsageError, match="From position 3 of epoch 0: Rows have up to 90"):
        stream.fork(5, layout=Pad(70, batch_size=2)).check(config)
    config.save_pretrained(tmp_path)
    assert "Pack(64, batch_size=40) with CausalLM(), then Pad(100" in command(
        "check forks.toml --model", tmp_path, status=1
    )


@pytest.mark.heavy
def test_check_needs_no_shards_of_a_dropped_source(records, tmp_path):
    from transformers import GPT2Config

    web = shutil.copytree("web", tmp_path / "web")
    shutil.rmtree(web / "shards")
    stream = TokenStream(web, Pad(64, batch_size=2)).fork(3, source="books", layout=Pad(90, batch_size=2))
    with pytest.warns(UserWarning, match="was not checked"), pytest.raises(UsageError, match="up to 90"):
        stream.check(GPT2Config(n_positions=80, vocab_size=700))


def train(loader, epochs, accumulation, skips):
    """The epoch and position of each batch of each optimizer step. `skips` is by the batches received."""
    steps, received = [], 0
    while loader.epoch < epochs:
        own = []
        for batch in loader:
            own.append((batch.epoch, batch.position))
            loader.skip(skips.get(received := received + 1, 0))
        steps += [own[at : at + accumulation] for at in range(0, len(own), accumulation)]
    return steps


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("small"), make_documents(varied_lengths(150, 40)))


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize(
    ("rows", "skips"),
    [
        (9, {2: 3, 5: 1, 9: 30, 10: 2}),
        (1, dict.fromkeys(range(2, 21), 2)),
        (9, dict.fromkeys(range(2, 21), 2)),
    ],
    ids=["all kept", "some forgotten", "some forgotten in earlier epochs"],
)
def test_a_step_of_a_run_with_skips_is_what_it_had_or_is_refused(small, rows, skips, accumulation):
    stream = rank_streams(small, Pack(16, batch_size=rows), 3)[0].fork(
        4, epoch=1, layout=Pack(16, batch_size=7)
    )
    loader = stream.loader()
    steps, refused = train(loader, 7, accumulation, skips), []
    run = Run(0, 0, 3, accumulation, skips_of(loader.state_dict()))
    for step, expected in enumerate(steps):
        try:
            turns = read_step(timeline_of(stream), steps_of(timeline_of(stream), run, step), 0)
            assert [(turn.rows.epoch, turn.rows.position) for turn in turns] == expected
        except UsageError as error:
            assert "keeps only the last 16 skips" in str(error)
            refused.append(step)
    oldest = run.skips.kept[0]
    unknown = [
        step for step, own in enumerate(steps) if own[0] < oldest[:2] or (oldest.epoch and accumulation > 1)
    ]
    assert refused == (unknown if len(skips) > 16 else [])


def test_show_takes_skips_and_plan_version_from_a_state(command, records, tmp_path):
    layout = Concat(61, batch_size=5)
    loader = TokenStream("web", layout, plan_version=1, dp_rank=0, dp_world_size=2).loader()
    list(loader.steps(2)), loader.skip(9)
    batch = next(loader.steps(1))
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    line = "show web --layout Concat --seq-len 61 --batch-size 5 --step 2 --dp-world-size 2"
    state = ("--state", tmp_path / "state.json")
    assert (
        command(f"{line} --json", *state)["batches"][0]["tensors"]["input_ids"] == batch["input_ids"].tolist()
    )
    assert not batch["input_ids"].equal(TokenStream("web", layout).batch_at(batch.position)["input_ids"])
    assert "seed was 0 and is now 1" in command(f"{line} --seed 1", *state, status=2)
    assert "3 ranks does not stop there" in command(
        f"{line} --dp-world-size 3 --position 0", *state, status=2
    )
    assert "on 2 ranks" in command(f"{line} --dp-world-size 3", *state)
    assert "cannot be read as JSON" in command(line, "--state", Path("mix.toml"), status=2)


def test_a_summary_fits_a_step_of_half_a_million_tokens_on_a_screen(command, records):
    config = 'layout = { type = "Pack", seq_len = 2048, batch_size = 8 }\n'
    Path("long.toml").write_text(config + "mix = { weights = { web = 3, books = 1 }, tokens = 1_100_000 }")
    line = "show long.toml --dp-world-size 32 --step 0 --summary"
    with pytest.warns(UserWarning, match="repeats teach"):
        batches = list(TokenStream.from_config("long.toml").loader().steps(32))
    report, text = command(f"{line} --json"), command(line)
    assert [source["tokens"] for source in report["sources"]] == tokens_by_source(batches)[:2]
    assert report["tokens"] + report["padding"] == 512 * 1024
    assert report["labels"] == sum(batch.num_labels for batch in batches)
    tokens = Counter()
    for batch in batches:
        for *_, source, document, _, length in batch.pieces.tolist():
            tokens[source, document] += length
    assert [each["tokens"] for each in report["largest"]] == sorted(tokens.values())[:-9:-1]
    assert all(each["text"].strip("�") in records[each["input"], each["line"]] for each in report["largest"])
    assert (
        len(text.splitlines()) <= 24 and f"{report['tokens']:,} tokens of {len(tokens):,} documents" in text
    )
