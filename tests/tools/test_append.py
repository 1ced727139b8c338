"""An append is like the corpus that it adds to, and stores no record twice."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.building import as_earlier_release, as_jsonl, as_lines, make_texts, save, snapshot, texts_of
from support.vocabularies import resolved
from tokenfeed import tools
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.tools.cli import main
from tokenfeed.tools.records.text import TextEncoder

TEXTS = make_texts(900)
A, B = TEXTS[:600], TEXTS[600:]
TEMPLATE = "{% for m in messages %}NAME {{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def encoded(monkeypatch):
    """Every text that this process tokenizes."""
    seen, encode = [], TextEncoder.encode
    monkeypatch.setattr(TextEncoder, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts))
    return seen


def chats(*replies):
    user = {"role": "user", "content": "Say it."}
    return [{"messages": [user, {"role": "assistant", "content": reply}]} for reply in replies]


@pytest.mark.parametrize("since", ["nothing", "a move", "a takedown"])
def test_an_append_keeps_validation_documents_out_of_train(build, tokenizer_file, tmp_path, since):
    train = build(A, "a/train", holdout=0.1, holdout_out="a/valid")
    held, folder = texts_of(Corpus("a/valid")), "a"
    if since == "a move":
        folder = shutil.move("a", "b")
    if since == "a takedown":
        tools.build(train.select(exclude=[0]), "a/train", overwrite=True)
    save(tmp_path / "more.txt", as_lines(B + held))
    assert (
        main(["build", "more.txt", "--out", f"{folder}/train", "--tokenizer", tokenizer_file, "--append"])
        == 0
    )
    train, valid = (texts_of(Corpus(f"{folder}/{name}")) for name in ("train", "valid"))
    assert not set(train) & set(valid) and valid[-len(held) :] == held
    assert len(train) + len(valid) == len(TEXTS) + len(held) - (since == "a takedown")
    assert texts_of(build(held[:2], f"{folder}/train", append=True)) == train


def test_a_holdout_that_cannot_be_found_has_to_be_named(build):
    build(A, "train", holdout=0.1, holdout_out="valid")
    shutil.move("valid", "dev")
    build(B, "valid")
    with pytest.raises(UsageError, match=r"holdout is no longer at \S+valid\. Name it with `holdout_out`"):
        build(B, "train", append=True)
    as_earlier_release(Corpus("train"))
    with pytest.raises(UsageError, match="has not recorded where the holdout is"):
        build(B, "train", append=True)
    build(B, "train", append=True, holdout_out="dev")
    build(TEXTS, "whole", holdout=0.1, holdout_out="whole-dev")
    assert texts_of(Corpus("dev")) == texts_of(Corpus("whole-dev"))


@pytest.mark.filterwarnings("ignore:The unfinished build")
def test_an_append_inherits_fields_columns_and_limits(build):
    records = [{"body": text, "meta": {"n": at}} for at, text in enumerate(TEXTS)]
    options = {"field": "body", "keep": "meta.n", "min_tokens": 20, "eos": False}
    build(records[:600], "out", **options)
    appended, whole = build(records[600:], "out", append=True), build(records, "whole", **options)
    assert [ids.tolist() for ids in appended] == [ids.tolist() for ids in whole]
    assert appended.table(["n"]) == whole.table(["n"])
    other = {"text": "other keys " * 20, "number": -1}
    with pytest.raises(DataError, match=r'value at "meta\.n".*keep="n=PATH"'):
        build([other], "out", append=True, field="text")
    assert build([other], "out", append=True, field="text", keep="n=number").table()["n"][-1].as_py() == -1


def test_an_append_inherits_the_template_and_refuses_another(build):
    options = {"tokenizer": resolved("llama"), "kind": "chat", "chat_template": TEMPLATE}
    build(chats("Yes."), "out", **options)
    with pytest.raises(UsageError, match=r"`chat_template` was .*NAME.* is now .*OTHER.* Leave that out"):
        build(
            chats("No."), "out", append=True, **options | {"chat_template": TEMPLATE.replace("NAME", "OTHER")}
        )
    appended = build(chats("No."), "out", append=True, tokenizer=resolved("llama"))
    assert texts_of(appended) == texts_of(build(chats("Yes.", "No."), "whole", **options))


def test_a_tokenizer_with_another_template_of_its_own_is_refused(build, tokenizer_file):
    from transformers import PreTrainedTokenizerFast

    first, second = (
        PreTrainedTokenizerFast(tokenizer_file=tokenizer_file, eos_token="<|endoftext|>", chat_template=text)
        for text in (TEMPLATE, TEMPLATE.replace("NAME", "OTHER"))
    )
    build(chats("Yes."), "out", tokenizer=first, kind="chat")
    for inputs, append in ((chats("No."), True), (chats("Yes."), False)):
        with pytest.raises(UsageError, match="another chat template"):
            build(inputs, "out", tokenizer=second, kind="chat", append=append)
    assert len(build(chats("No."), "out", tokenizer=first, append=True)) == 2


def test_single_texts_and_pairs_do_not_mix(build):
    options = {"tokenizer": resolved("bert"), "kind": "classify"}
    pairs = [{"text": "It rains.", "next": "It is wet.", "label": label} for label in ("yes", "no")]
    build(pairs, "pairs", pair="next", **options)
    build(pairs, "singles", **options)
    with pytest.raises(DataError, match='"next"'):
        build([{"text": "It snows.", "label": "no"}], "pairs", append=True, **options)
    with pytest.raises(UsageError, match="`pair` was not given"):
        build(pairs, "singles", append=True, pair="next", **options)
    renamed = [{"text": "It snows.", "then": "It is cold.", "label": "no"}]
    assert len(build(renamed, "pairs", append=True, pair="then", **options)) == 3


@pytest.mark.parametrize(
    "options", [{"min_tokens": 5}, {"holdout": 0.1, "holdout_out": "valid"}, {"kind": "chat"}, {"bos": True}]
)
def test_an_option_that_conflicts_is_refused_before_anything_is_written(build, tmp_path, options):
    build(A, "out")
    before = snapshot(tmp_path / "out")
    with pytest.raises(UsageError, match=f"built with other options: `{next(iter(options))}` was"):
        build(B, "out", append=True, **options)
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("form", ["a.txt", "a.jsonl.gz", "a.csv", "list", "iterator"])
def test_an_input_that_has_grown_adds_only_its_new_records(build, tmp_path, encoded, form):
    def first(count):
        texts = TEXTS[:count]
        if "." not in form:
            return texts if form == "list" else iter(texts)
        data = {"a.txt": as_lines(texts), "a.csv": as_lines(["text", *texts])}.get(form)
        return save(tmp_path / form, data or gzip.compress(as_jsonl(texts)))

    build(first(500), "out")
    for old, new in ((500, 501), (501, 900)):
        encoded.clear()
        corpus = build(first(new), "out", append=True)
        assert (texts_of(corpus), encoded) == (TEXTS[:new], TEXTS[old:new])
    assert corpus.origin(899).line == 900 + (form == "a.csv")
    assert reader_of(corpus).manifest.provenance.counts.skipped == {"already stored": 500 + 501}
    corpus.verify()


@pytest.mark.filterwarnings("ignore")
def test_a_growing_folder_with_bad_lines_and_columns_can_be_appended_in_parts(build, tmp_path):
    def write(count):
        save(tmp_path / "data/1.jsonl", as_jsonl(A[:5]))
        save(tmp_path / "data/2.jsonl", b"{bad\n" + as_jsonl(B[:count]))

    write(3)
    build("data", "out", keep="id", on_error="skip")
    write(300)
    save(tmp_path / "data/3.jsonl", as_jsonl(A[5:]))
    with ThreadPoolExecutor(2) as executor:
        for part in ("1/2", "2/2", None):
            corpus = build("data", "out", append=True, part=part, workers=None, executor=executor)
    assert texts_of(corpus) == A[:5] + B + A[5:]
    assert corpus.table()["id"].to_pylist() == [*range(5), *range(300), *range(595)]


def test_new_records_on_a_line_that_has_old_ones_are_refused(build, tmp_path):
    def run(name, numbers):
        questions = [{"question": f"Why {at}?", "answers": []} for at in numbers]
        nested = {"data": [{"paragraphs": [{"context": "Just so.", "qas": questions}]}]}
        path = save(tmp_path / name, json.dumps(nested).encode())
        return build(path, "out", append=True, kind="qa", tokenizer=resolved("bert"))

    run("a.json", range(5))
    with pytest.raises(DataError, match=r"grown since its first 5 records .* only the new records"):
        run("a.json", range(9))
    assert len(run("b.json", range(5, 9))) == 9


def test_a_stored_input_is_recognised_without_tokenizing_it(build, tmp_path, cache, encoded):
    paths = [save(tmp_path / "a.txt", as_lines(A)), save(tmp_path / "b.txt", as_lines(B))]
    corpus = build(paths, "out")
    shutil.rmtree(cache)
    encoded.clear()
    assert len(build(paths, "out")) == 900
    tools.build(corpus.select(exclude=[3]), "out", overwrite=True)
    for same in (save(tmp_path / "copy.jsonl.gz", gzip.compress(as_jsonl(A))), B, iter(A)):
        with pytest.warns(UserWarning, match="nothing is added"):
            assert len(build(same, "out", append=True)) == 899
    assert encoded == []


def test_an_input_of_an_earlier_release_is_recognised_by_its_documents(build):
    as_earlier_release(build(A, "out"))
    assert len(build(iter(A), "out")) == 600
    with pytest.raises(UsageError, match="other documents"):
        build(A[::-1], "out")
    build(B, "out", append=True)
    for same in (A, B):
        with pytest.warns(UserWarning, match="nothing is added"):
            assert texts_of(build(same, "out", append=True)) == TEXTS
