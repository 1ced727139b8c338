"""A build that is run again, and an append, go by what the inputs hold."""

import gzip
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.building import as_jsonl, as_lines, make_texts, save, snapshot, texts_of
from support.corpora import make_documents
from support.vocabularies import resolved
from tokenfeed import tools
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.format.documents import Documents
from tokenfeed.stream import Pad, TokenStream
from tokenfeed.tools.building import running, tally
from tokenfeed.tools.cli import main

TEXTS = make_texts(900)
A, B, C = TEXTS[:500], TEXTS[500:700], TEXTS[700:]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files_of(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def swapped(texts):
    """The same size and the same documents, in another order."""
    return [*texts[:-2], texts[-1], texts[-2]]


def as_dataset(texts):
    import datasets

    return datasets.Dataset.from_dict({"text": texts})


@pytest.mark.parametrize("form", [list, iter, as_dataset, "file"])
def test_the_same_build_returns_the_corpus_and_writes_nothing(form, build, tmp_path):
    if form == "file":
        form = lambda texts: save(tmp_path / "a.txt", as_lines(texts))  # noqa: E731
    options = {"holdout": 0.1, "holdout_out": "both/valid"}
    first = build(form(A), "both/out", **options)
    before = files_of(tmp_path / "both")
    assert build(form(A), "both/out", **options).fingerprint == first.fingerprint
    held_out = texts_of(Corpus("both/valid"))[0]
    for other in (swapped(A), [text.replace("0.", "1.", text == held_out) for text in A]):
        with pytest.raises(UsageError, match=r"another build \(it has other documents than .*overwrite=True"):
            build(form(other), "both/out", **options)
    assert files_of(tmp_path / "both") == before


def test_an_unchanged_file_is_recognised_without_tokenizing_it(build, tmp_path, cache, monkeypatch):
    path = save(tmp_path / "a.txt", as_lines(A))
    build(path, "out")
    with monkeypatch.context() as patch:
        patch.delattr(running.Runner, "run")
        assert len(build("a.txt", "out")) == 500
        with pytest.warns(UserWarning, match=r"already holds the documents of a\.txt, so nothing is added"):
            assert len(build("a.txt", "out", append=True)) == 500
    shutil.rmtree(cache)
    save(cache, b"A cache that cannot be written costs only time.")
    assert len(build(path, "out", workers=2)) == 500


def test_another_build_is_refused_and_the_difference_is_named(build, tmp_path):
    a, b = save(tmp_path / "a.txt", as_lines(A)), save(tmp_path / "b.txt", as_lines(B))
    build([a, b], "out")
    for inputs, options, message in [
        ([a], {}, "the number of inputs was 2 and is now 1"),
        ([b, a], {}, r"a\.txt had [\d,]+ bytes, and \S+b\.txt has"),
        ([a, b], {"min_tokens": 1}, "`min_tokens` was 0 and is now 1"),
        ([a, b], {"holdout": 0.5, "holdout_out": "valid"}, "`holdout` was not given and is now 0.5"),
        ([a, b], {"tokenizer": resolved("llama")}, r"is another: the id of '.*' is \w+ in the first"),
    ]:
        with pytest.raises(UsageError, match=message):
            build(inputs, "out", **options)
    next(tmp_path.glob("out/shards/*")).unlink()
    with pytest.raises(UsageError, match="lacks some of its files"):
        build([a, b], "out")


def test_two_tokenizers_of_one_name_are_told_apart_by_their_difference(build, tokenizer_file, tmp_path):
    config = json.loads(Path(tokenizer_file).read_text())
    build(A, "out")
    lowercase = save(
        tmp_path / "a/tokenizer.json", json.dumps(config | {"normalizer": {"type": "Lowercase"}}).encode()
    )
    with pytest.raises(UsageError, match=r'tokenizer\.json is another: .* differ under "normalizer"'):
        build(B, "out", append=True, tokenizer=lowercase)
    TokenStream(["out", build(B, "lowercase", tokenizer=lowercase)], Pad(8, batch_size=1))
    ids = config["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    other = build(B, "other", tokenizer=save(tmp_path / "b/tokenizer.json", json.dumps(config).encode()))
    with pytest.raises(
        UsageError, match=f"the id of 'a' is {ids['b']} in the first and {ids['a']} in the second"
    ):
        TokenStream(["out", other], Pad(8, batch_size=1))


def test_other_answers_are_another_build():
    def build(answer):
        answers = [{"text": "Rome", "answer_start": 0}, {"text": answer, "answer_start": 0}]
        records = [{"id": "1", "question": "Where?", "context": "Rome is old.", "answers": answers}]
        return tools.build(records, "qa", tokenizer=resolved("bert"), kind="qa", workers=1)

    assert build("Rome is").fingerprint == build("Rome is").fingerprint
    with pytest.raises(UsageError, match="other documents"):
        build("Rome is old")


def test_a_script_that_builds_and_appends_can_run_twice(build, tmp_path):
    def script():
        build(A, "out")
        return build(B, "out", append=True)

    script()
    before = snapshot(tmp_path / "out")
    with (
        pytest.warns(UserWarning, match="appended later"),
        pytest.warns(UserWarning, match="nothing is added"),
    ):
        assert texts_of(script()) == A + B
    assert snapshot(tmp_path / "out") == before


def test_append_knows_the_documents_under_any_name_and_in_any_format(build, tmp_path, cache):
    build([save(tmp_path / "a.txt", as_lines(A)), save(tmp_path / "b.txt", as_lines(B))], "out")
    shutil.rmtree(cache)
    before = snapshot(tmp_path / "out")
    copy = save(tmp_path / "elsewhere/copy.jsonl.gz", gzip.compress(as_jsonl(A)))
    for same in ("./b.txt", copy, A, iter(B), as_dataset(B)):
        with pytest.warns(UserWarning, match="so nothing is added"):
            build(same, "out", append=True)
    assert snapshot(tmp_path / "out") == before
    edited = save(tmp_path / "b.txt", as_lines(swapped(B)))
    with pytest.raises(DataError, match=r"b\.txt has the name and first record .* give it another name"):
        build(edited, "out", append=True)
    assert texts_of(build(edited.rename("c.txt"), "out", append=True)) == A + B + swapped(B)


@pytest.mark.parametrize("forget", [False, True])
def test_a_growing_folder_adds_only_its_new_files(forget, build, tokenizer_file, tmp_path, cache, capsys):
    save(tmp_path / "data/1.txt", as_lines(A))
    save(tmp_path / "data/3.txt", as_lines(B[:3]))
    build("data", "out")
    if forget:
        shutil.rmtree(cache)
    save(tmp_path / "data/2.txt", as_lines(C[:3]))
    words = ["build", "data", "--out", "out", "--tokenizer", tokenizer_file, "--workers", "1", "--append"]
    with warnings.catch_warnings(action="always"):
        assert main([*words, "--json"]) == 0
        out, err = capsys.readouterr()
        assert main(words) == 0
    summary, corpus = json.loads(out), Corpus("out")
    assert (summary["stored"], summary["already_held"]) == (3, ["data/1.txt", "data/3.txt"])
    assert "data/1.txt, data/3.txt, so they are not added again" in err
    assert "Nothing was written" in capsys.readouterr().out
    assert texts_of(corpus) == A + B[:3] + C[:3]
    assert corpus.origin(505) == ("data/2.txt", 3)
    corpus.verify()


def test_documents_longer_than_a_block_are_recognised_at_production_sizes(tokenizer_file):
    chance = np.random.default_rng(0)
    records = [
        {"text": chance.integers(0, 600, size).tolist()} for size in (1, 32_768, 100_000, 7, 2_200_000)
    ]
    first = tools.build(records, "out", tokenizer=tokenizer_file, workers=1)
    assert tools.build(records, "out", tokenizer=tokenizer_file, workers=1).fingerprint == first.fingerprint
    records[-1]["text"][2_100_000] += 1
    with pytest.raises(UsageError, match="other documents"):
        tools.build(records, "out", tokenizer=tokenizer_file, workers=1)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 70_000), min_size=2, max_size=4), st.data())
def test_the_tallies_of_two_halves_add_up_to_that_of_the_whole(lengths, data):
    zeros = np.zeros(len(lengths), np.int64)
    ids = np.concatenate(make_documents(lengths))
    documents = Documents(
        ids=ids, lengths=np.array(lengths), prefix=zeros, suffix=zeros, inputs=zeros, lines=zeros
    )
    early = np.arange(len(lengths)) < data.draw(st.integers(0, len(lengths)))
    whole, halves = tally.Tallies(), tally.Tallies()
    whole.add(documents)
    halves.add(documents.select(early))
    halves.add(documents.select(~early))
    assert halves == whole
    assert sum(each.tokens for each in whole.values()) == sum(lengths)
