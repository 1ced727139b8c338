"""A split goes by what a document holds, so no later change to a corpus moves one to the other side."""

import json
import shutil

import numpy as np
import pytest

from support.building import as_earlier_release, make_texts, texts_of
from support.released import FIXTURES
from support.vocabularies import resolved
from tokenfeed import tools
from tokenfeed.shards import Corpus, DataError
from tokenfeed.shards.corpus import save_view
from tokenfeed.stream import Pack, TokenStream

TEXTS = make_texts(600)


def held(corpus, **options):
    return texts_of(corpus.split(0.1, **options)[1])


def test_duplicates_stay_on_one_side_and_the_seed_draws_afresh(build, tmp_path):
    corpus = build(TEXTS + TEXTS[::-1], tmp_path / "a", holdout=0.2, holdout_out=tmp_path / "b")
    train, valid = map(texts_of, corpus.split(0.1))
    assert not set(train) & set(valid)
    assert len(valid) == pytest.approx(96, abs=40)
    assert len(set(valid) & set(held(corpus, seed=1))) < 15


def test_the_questions_about_one_context_stay_on_one_side(build, tmp_path):
    records = [{"question": f"Why {at}?", "context": f"Story {at % 50}.", "answers": []} for at in range(200)]
    corpus = build(records, tmp_path, kind="qa", tokenizer=resolved("bert"))
    train, valid = ({side.columns(at)["context"] for at in range(len(side))} for side in corpus.split(0.3))
    assert train and valid and not train & valid


def test_imported_duplicates_stay_on_one_side(tokenizer, tmp_path):
    from tokenizers import Tokenizer

    eos = Tokenizer.from_file(tokenizer).token_to_id("<|endoftext|>")
    np.array([[300 + at % 100, 7, eos] for at in range(400)], np.uint16).tofile(tmp_path / "a.bin")
    corpus = tools.import_tokens(tmp_path / "a.bin", tmp_path / "out", tokenizer=tokenizer, dtype="uint16")
    train, valid = ({int(ids[0]) for ids in side} for side in corpus.split(0.3))
    assert train and valid and not train & valid


@pytest.mark.parametrize("release", ["this", "earlier"])
def test_takedowns_merges_and_appends_move_no_document(build, tmp_path, release):
    corpus = build(TEXTS[:500], tmp_path / "a")
    corpus = as_earlier_release(corpus) if release == "earlier" else corpus
    before = held(corpus)
    gone = TEXTS.index(before[0])
    tools.build(corpus.select(exclude=[gone]), tmp_path / "a", overwrite=True)
    appended = build(TEXTS[500:550], tmp_path / "a", append=True)
    merged = tools.build([build(TEXTS[550:], tmp_path / "b"), appended], tmp_path / "c")
    for later in (appended, merged):
        assert [text for text in held(later) if text in TEXTS[:500]] == before[1:]


def test_a_copy_of_an_earlier_release_keeps_its_split_until_it_is_copied_or_appended_to(build, tmp_path):
    root = as_earlier_release(build(TEXTS[:500], tmp_path / "root"))
    copy = as_earlier_release(tools.build(root.select(exclude=[0]), tmp_path / "copy"))
    assert copy.split(0.1)[1].documents.tolist() == [at for at in root.split(0.1)[1].documents if at < 499]
    expected = held(root.select(exclude=[0]))
    assert held(tools.build(copy, tmp_path / "again")) == expected
    assert held(build(TEXTS[500:], tmp_path / "copy", append=True))[: len(expected)] == expected


def test_a_stored_side_splits_as_its_view_does(build, tmp_path):
    train = build(TEXTS, tmp_path / "a").split(0.1)[0]
    assert held(tools.build(train, tmp_path / "train")) == held(train)
    assert len(held(train)) == pytest.approx(54, abs=25)


def test_a_saved_split_by_numbers_is_not_used_for_the_same_documents_with_hashes(build, tmp_path):
    expected = held(build(TEXTS, tmp_path))
    old = as_earlier_release(Corpus(tmp_path))
    save_view(old.split(0.1)[1])
    new = build(TEXTS, tmp_path, overwrite=True)
    assert new.fingerprint == old.fingerprint and held(new) == expected != held(old)


def test_only_a_split_reads_the_hashes_and_it_checks_them(build, tmp_path):
    corpus = build(TEXTS, tmp_path)
    for path in tmp_path.glob("hashes/*"):
        path.write_bytes(b"")
    assert len(list(TokenStream(corpus.select(fraction=0.5), Pack(256, batch_size=4)))) > 0
    for read in (corpus.verify, lambda: held(corpus)):
        with pytest.raises(DataError, match=r"hashes/\w+\.zst is damaged"):
            read()


def test_released_hashes_give_the_same_split_and_recognise_the_same_input(tmp_path):
    folder = shutil.copytree(FIXTURES / "release-3" / "split", tmp_path / "split")
    pins = json.loads((folder / "split.json").read_text())
    tokenizer = folder / "tokenizer.json"
    rebuilt = tools.build(folder / "input.jsonl", tmp_path / "new", tokenizer=tokenizer, keep="n", workers=1)
    for corpus in (Corpus(folder / "corpus"), rebuilt):
        corpus.verify()
        assert corpus.split(0.3, seed=5)[1].documents.tolist() == pins["corpus"]
    assert Corpus(folder / "stored").split(0.3, seed=5)[1].documents.tolist() == pins["stored"]
    assert len(tools.build(folder / "input.jsonl", folder / "corpus", tokenizer=tokenizer, keep="n")) == 40
