"""The commands on a run's state, with no script or config, and `plan --by`."""

import json
from pathlib import Path

import pytest

from support.building import make_texts
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed import Corpus, Mix, Pack, TokenStream

pytestmark = pytest.mark.filterwarnings("ignore:Pack fills", "ignore:The chosen", "ignore:.*repeats teach")


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Each step's batches in a run that changes its cluster and its layout, skips, and ends an epoch."""
    monkeypatch.chdir(tmp_path)
    corpus, state, found = write_corpus("c", make_documents(varied_lengths(300, 30))).named("web"), None, []
    for ranks, width, count, skip in [(2, 32, 5, 0), (7, 32, 3, 2), (3, 64, 14, 0)]:
        by_rank = []
        for rank in range(ranks):
            loader = TokenStream(
                corpus, Pack(width, batch_size=2), dp_rank=rank, dp_world_size=ranks, on_change="fork"
            ).loader()
            if state:
                loader.load_state_dict(state)
            loader.skip(skip)
            by_rank.append(list(loader.steps(count)))
        state = loader.state_dict()
        found += zip(*by_rank, strict=True)
    assert state["epoch"] == 1
    Path("checkpoint").mkdir()
    for name in ("state.json", "checkpoint/loader_state.json"):
        Path(name).write_text(json.dumps(state))
    return found


def test_when_gives_the_step_that_a_document_really_had(command, steps):
    for epoch in (0, 1):
        pieces = command("when state.json --json --matching true --epoch", epoch)["pieces"]
        had = {
            (number, document)
            for number, step in enumerate(steps)
            for batch in step
            for document in batch.pieces.document.tolist()
            if batch.epoch == epoch
        }
        assert {(each["step"], each["document"]) for each in pieces if each["step"] < len(steps)} == had


def test_show_gives_the_batches_that_a_step_really_had(command, records):
    state, steps = None, []
    for ranks in (2, 5):
        loaders = [
            TokenStream("web", Pack(96, batch_size=2), dp_rank=rank, dp_world_size=ranks).loader()
            for rank in range(ranks)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        steps += zip(*(list(loader.steps(4)) for loader in loaders), strict=True)
        state = loaders[0].state_dict()
    Path("run.json").write_text(json.dumps(state))
    for number in (3, 6):
        shown = command("show run.json --json --step", number)["batches"]
        assert [each["tensors"]["input_ids"] for each in shown] == [
            each["input_ids"].tolist() for each in steps[number]
        ]
    assert "on 5 ranks" in command("show web --seq-len 96 --batch-size 2 --state run.json --step 6")
    assert "Pack(96, batch_size=2) with CausalLM() does not fit" in command(
        "check run.json --model openai-community/gpt2", status=1
    )


def test_plan_and_info_tell_the_history(command, steps):
    run = command("plan checkpoint --json")["run"]
    assert [(each["step"], each["position"], each["row_length"]) for each in run] == [(0, 0, 32), (8, 45, 64)]
    Path("c").rename("moved")
    text = command("info checkpoint")
    assert all(part in text for part in ("skipped 2 steps", "From position 45", "Pack(seq_len=64", "web"))
    assert [each["ranks"] for each in command("info state.json --json")["stretches"]] == [2, 7, 3]
    assert "--location OLD=NEW" in command("plan state.json", status=2)
    assert command("plan state.json --location c=moved --json")["run"][1]["step"] == 8


def test_a_state_takes_no_other_settings_and_guesses_no_step(command, steps):
    assert "without --seq-len" in command("plan state.json --seq-len 8", status=2)
    loader = TokenStream("c", Pack(32, batch_size=2)).loader()
    loader.seek(9)
    next(iter(loader))
    Path("sought.json").write_text(json.dumps(loader.state_dict()))
    assert "numbers are unknown" in command("when sought.json --doc 3", status=2)
    assert command("when sought.json --doc 3 --dp-world-size 1 --json")["pieces"]
    Path("broken.json").write_text("{")
    assert "cannot be read as JSON" in command("info broken.json", status=2)


def test_plan_by_a_column_counts_what_the_batches_hold(command, make):
    langs = ["en", "en", "en", "<b>de"] * 50
    corpus = make(
        [{"text": text, "lang": lang} for text, lang in zip(make_texts(200), langs, strict=True)],
        "in.jsonl",
        keep=["lang"],
    )
    stream = TokenStream(
        Mix({corpus.resample("lang", temperature=9): 1}, tokens=20_000), Pack(64, batch_size=2)
    )
    loader, tokens = stream.loader(), dict.fromkeys(langs, 0)
    Path("run.json").write_text(json.dumps(loader.state_dict()))
    for batch in loader:
        for document, length in batch.pieces[["document", "length"]].tolist():
            tokens[langs[document]] += length
    groups = command("plan run.json --by lang --json --html plan.html")["groups"]
    assert {each["group"]: each["tokens"] for each in groups} == tokens
    stored = Corpus("c").select("lang = 'en'").num_tokens
    assert groups[0]["repeats"] == tokens["en"] / stored
    assert "&lt;b&gt;de" in Path("plan.html").read_text()
    assert "1.00  en" in command("plan c --seq-len 64 --batch-size 2 --by lang")
