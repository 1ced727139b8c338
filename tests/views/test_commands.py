"""Views in the commands and the config file."""

import json
import shutil
import subprocess
import sys

import pytest

from support.batches import plains
from support.building import save
from support.scored import KEEP, make_records
from tokenfeed import tools
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import Mix, Pack, TokenStream
from tokenfeed.tools.cli import main

RECORDS = [*make_records(199), {"text": "the last", "id": 'x\n"\x1b[31m[red]', "lang": "fr"}]
LAYOUT = ["--seq-len", "64", "--batch-size", "2"]
WHERE = "quality > 5 AND lang <> 'de'"
CONFIG = f"""
layout = {{ type = "Pack", seq_len = 64, batch_size = 2 }}
views.good = {{ corpus = "web", where = "{WHERE}", exclude = "gone.txt" }}
views.train = {{ corpus = "good", split = 0.3, by = "id", seed = 2 }}
views.valid = {{ corpus = "good", split = 0.3, by = "id", seed = 2, side = "held" }}
mix = [{{ weights = {{ train = 2, valid = 1, web = 1 }}, tokens = 3000 }}]
"""


@pytest.fixture(scope="module")
def built(tokenizer, tmp_path_factory):
    return tools.build(RECORDS, tmp_path_factory.mktemp("web"), tokenizer=tokenizer, keep=KEEP, workers=1)


@pytest.fixture
def web(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "gone.txt", "6\r\n8\r\n".encode("utf-8-sig"))
    return Corpus(shutil.copytree(built.url, "web"))


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        found, (out, err) = main(list(map(str, words))), capsys.readouterr()
        assert found == status, err
        return err if status else json.loads(out) if "--json" in words else out

    return run


def test_the_file_and_the_flags_give_the_views_that_python_does(web, run, tmp_path):
    train, valid = web.select(WHERE, exclude=[6, 8]).split(0.3, by="id", seed=2)
    expected = TokenStream(Mix({train: 2, valid: 1, web: 1}, tokens=3000), Pack(64, batch_size=2))
    assert plains(TokenStream.from_config(save(tmp_path / "a.toml", CONFIG.encode()))) == plains(expected)

    flags = ["--where", WHERE, "--exclude", "6,8", "--split", 0.3, "--by", "id", "--view-seed", 2]
    report = run("plan", "web", *flags, *LAYOUT, "--save", "--json")
    assert report["tokens"] == train.num_tokens
    assert any("plans/view-" in name for name in report["saved"])
    assert (
        run("export", "web", *flags, "--side", "held", "--out", "out", "--json")["tokens"] == valid.num_tokens
    )
    (batch,) = run("show", "a.toml", "--where", "tokens < 40", "--position", 0, "--json")["batches"]
    assert {len(web[each["document"]]) < 40 for row in batch["rows"] for each in row["pieces"]} == {True}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('views.a = { corpus = "web", were = "x" }', r"a.toml: \[views.a\] has no setting were"),
        ('views.a = { corpus = "web", side = "held" }', "needs a split"),
        ('views.a = { corpus = "web", documents = "1,204" }', "one document or several"),
        ('views.a = { corpus = "web", exclude = "a.toml" }', "a.toml line 1 is not a document number"),
        ('views.a = { corpus = "web", where = "tokens < 0" }', "has no documents"),
    ],
)
def test_a_bad_view_in_the_file_is_refused(web, tmp_path, line, message):
    path = save(tmp_path / "a.toml", f'source = "a"\n{line}\n{CONFIG.splitlines()[1]}'.encode())
    with pytest.raises(UsageError, match=message):
        TokenStream.from_config(path)


def test_select_counts_stores_and_merges(web, run):
    view = web.select(WHERE, fraction=0.5, seed=1)
    flags = ["--where", WHERE, "--fraction", 0.5, "--seed", 1]
    assert run("select", "web", *flags).startswith(f"{len(view)} of 200 documents")
    assert run("select", "web", *flags, "--out", "some", "--json")["tokens"] == view.num_tokens
    run("select", "some", "web", "--out", "merged")
    assert (
        Corpus("merged").table(["id"]).to_pylist()
        == view.table(["id"]).to_pylist() + web.table(["id"]).to_pylist()
    )
    assert "give --exclude one corpus" in run("select", "some", "web", "--exclude", 1, status=2)
    assert "--where 'random() < 1' uses random" in run("select", "web", "--where", "random() < 1", status=2)
    with pytest.raises(SystemExit):
        run("select", "web", "--where", "true", "--where", "false")


def test_annotate_reports_its_matches(web, run, tmp_path):
    save(tmp_path / "a.csv", b"id,toxic\nd1,True\nd2,False\nother,True\n")
    report = run("annotate", "web", "a.csv", "--on", "id", "--json")
    assert (report["columns"], report["documents_without"], report["keys_unmatched"]) == (
        {"toxic": "bool"},
        198,
        1,
    )
    assert Corpus("web").select("toxic").documents.tolist() == [1]


def test_info_describes_each_column_of_a_view(web, run):
    facts = run("info", "web", "--documents", "0,1,2,3,6", "--json")
    _, lang, quality = facts["annotations"]
    assert (lang["distinct"], lang["commonest"][0], lang["null"]) == (3, ["en", 0.6], 0)
    assert [quality[key] for key in ("type", "null", "min", "median", "max")] == ["float64", 0.2, 0, 2, 6]
    assert facts["lengths"]["max"] == max(len(web[at]) for at in (0, 1, 2, 3, 6))
    assert "4 distinct: en 33.5%" in run("info", "web")
    assert "nothing to describe" in run("info", "web", "--where", "false", status=2)


def test_show_and_explain_give_a_pieces_columns_as_text(web, run):
    line = r'├ id = "x\n\"\u001b[31m[red]", lang = "fr", quality = null'
    assert line in run("show", "web", "--doc", 199)
    assert line in run("show", "web", "--where", "lang = 'fr'", *LAYOUT, "--step", 0)
    for piece in TokenStream(web.select(WHERE), Pack(64, batch_size=2)).explain(1):
        record = RECORDS[piece.document]
        assert piece.columns == {
            "id": record["id"],
            "lang": record["lang"],
            "quality": record["meta"]["score"],
        }


@pytest.mark.parametrize("drop_last", [False, True])
def test_when_names_the_step_and_rank_of_every_piece(web, run, drop_last):
    view, seen = web.select("document < 40"), {}
    for rank in range(7):
        stream = TokenStream(view, Pack(64, batch_size=2), drop_last=drop_last, dp_rank=rank, dp_world_size=7)
        stream.set_epoch(1)
        for turn, batch in enumerate(stream):
            seen |= {(each.document, each.offset): (turn // 2, rank) for each in batch.pieces}
    flags = ["--where", "document < 40", *LAYOUT, "--epoch", 1, "--dp-world-size", 7, "--accumulation", 2]
    flags += ["--drop-last"] * drop_last
    report = run("when", "web", *flags, "--matching", "document <= 40", "--json")
    pieces = {(each["document"], each["offset"]): each for each in report["pieces"]}
    assert {key: each["step"] for key, each in pieces.items()} == {
        key: step for key, (step, _) in seen.items()
    }
    assert {each["dp_rank"] in (None, seen[key][1]) for key, each in pieces.items()} == {True}
    assert (None in [each["dp_rank"] for each in pieces.values()]) != drop_last
    assert report["absent"] == sorted(set(range(41)) - {document for document, _ in seen})
    assert "It leaves out 2 documents: 50, 51" in run("when", "web", *flags, "--doc", 50, "51")


WITHOUT_EXTRAS = """
import sys, warnings
sys.modules.update(pyarrow=None, duckdb=None)
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import Pack, TokenStream
from tokenfeed.tools import annotate, build

web = Corpus("web")
web.verify()
view = web.select(documents=range(99), exclude=[1], fraction=0.9).split(0.1)[0]
stream = TokenStream(view, Pack(64, batch_size=2))
assert sum(batch.pieces.length.sum() for batch in stream) == view.num_tokens
assert stream.explain(0)[0].columns == {}
print(len(web.select("lang = 'fr'")))
for call in (
    lambda: web.select("tokens > 1"), web.table, lambda: web.split(0.1, by="id"), lambda: build(view, "out"),
    lambda: annotate(web, repeats=True), lambda: build([], "out", tokenizer="none", keep="id"),
):
    try:
        call()
    except UsageError as error:
        print(str(error).split("tokenfeed")[-1].strip("'`."))
"""


def test_without_the_extras_views_stream_and_the_rest_says_what_to_install(web, run):
    run("plan", "web", "--where", "lang = 'fr'", *LAYOUT, "--save")
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert done.stdout.split() == ["1", "[sql]", *["[arrow]"] * 5], done.stderr
    assert "columns are left out" in done.stderr


def test_a_merge_with_a_corpus_that_lacks_a_column_needs_a_flag(web, run, tokenizer):
    tools.build(["no columns"], "bare", tokenizer=tokenizer, workers=1)
    assert "--allow-missing-columns" in run("select", "web", "bare", "--out", "both", status=2)
    run("select", "web", "bare", "--out", "both", "--allow-missing-columns")
    assert Corpus("both").table(["lang"])["lang"].to_pylist()[-2:] == ["fr", None]
