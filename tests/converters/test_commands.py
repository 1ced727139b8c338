"""`tokenfeed import` and `tokenfeed export`, and the corpus that an import leaves."""

import json

import numpy as np
import pytest

from support.corpora import make_documents, varied_lengths
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.tools import build, export_megatron, import_tokens
from tokenfeed.tools.cli import main

DOCUMENTS = make_documents(varied_lengths(30, 50))


@pytest.fixture(autouse=True)
def train_bin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.concatenate([*DOCUMENTS, [7]]).astype("<u2").tofile("train.bin")


def test_ids_go_from_a_flat_file_to_megatron_and_back(tokenizer, capsys):
    tokens = sum(map(len, DOCUMENTS)) + 1
    assert main(["import", "train.bin", "--dtype", "uint16", "--out", "a", "--tokenizer", tokenizer]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["documents", "31"],
        ["no", "EOS", "at", "the", "end", "of", "a", "file", "1"],
        ["tokens", str(tokens)],
    ]
    assert main(["export", "a", "--out", "web", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"out": "web", "documents": 31, "tokens": tokens}
    assert main(["import", "web.bin", "web.idx", "--out", "b", "--tokenizer", tokenizer, "--json"]) == 0
    counts = {"read": 31, "stored": 31, "skipped": {}, "noted": {}, "tokens": tokens}
    assert json.loads(capsys.readouterr().out) == {"out": Corpus("b").url, **counts}
    assert [ids.tolist() for ids in Corpus("b")] == [*DOCUMENTS, [7]]
    assert main(["export", "b", "--out", "web", "--overwrite"]) == 0
    assert "Wrote web.bin and web.idx" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["train.bin"], 2, "Pass --dtype"),
        (["train.bin", "--dtype", ">u2"], 2, "--dtype must be one of"),
        (["absent.bin"], 1, "no .bin, .idx or .npy file at absent.bin"),
    ],
)
def test_a_failed_import_prints_one_line(tokenizer, capsys, words, status, message):
    assert main(["import", *words, "--out", "a", "--tokenizer", tokenizer]) == status
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("out", ["corpus", "memory://import-twice/corpus"])
def test_a_corpus_is_replaced_only_when_told_and_only_by_a_whole_one(tokenizer, out):
    np.save("good.npy", [5, 0])
    np.save("bad.npy", [5, 0, 1000, 0])
    old = import_tokens("train.bin", out, tokenizer=tokenizer, dtype="uint16")
    open_store(out).write("notes.txt", b"the user's")
    assert import_tokens("train.bin", out, tokenizer=tokenizer, dtype="uint16").fingerprint == old.fingerprint
    np.fromfile("train.bin", "<u2")[::-1].tofile("train.bin")
    with pytest.raises(UsageError, match="already holds a corpus"):
        import_tokens("train.bin", out, tokenizer=tokenizer, dtype="uint16")
    with pytest.raises(UsageError, match=r"already holds a corpus .*\. Pass overwrite=True"):
        import_tokens("good.npy", out, tokenizer=tokenizer)
    with pytest.raises(DataError, match=r"bad\.npy document 2"):
        import_tokens(["good.npy", "bad.npy"], out, tokenizer=tokenizer, overwrite=True)
    assert Corpus(out).fingerprint == old.fingerprint
    old.verify()
    new = import_tokens("good.npy", out, tokenizer=tokenizer, overwrite=True)
    assert [ids.tolist() for ids in new] == [[5, 0]]
    assert set(open_store(out).names("")) == {*reader_of(new).manifest.files(), "notes.txt"}


@pytest.mark.parametrize("name", ["openai-community/gpt2", "FacebookAI/roberta-base"])
def test_a_built_corpus_comes_back_from_megatron_with_its_fingerprint(name):
    texts = ["Hello, world.", "naïve 漢字 " * 9000, "Last."]
    built = build(iter(texts), "built", tokenizer=name, workers=1)
    again = import_tokens(export_megatron(built, "web"), "again", tokenizer=name)
    assert again.fingerprint == built.fingerprint
    assert [again.load_tokenizer().decode(again[number]) for number in (0, 2)] == texts[::2]
