"""Storing a view over its own corpus destroys nothing that the user did not choose to leave out."""

import pytest

from support.building import make_texts, snapshot, texts_of
from tokenfeed import tools
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.storage.store import LocalStore
from tokenfeed.tools.cli import main

TEXTS = make_texts(40)


@pytest.fixture
def corpus(build, tmp_path):
    return build(TEXTS, tmp_path / "corpus")


@pytest.mark.parametrize("added", ["documents", "a column"])
def test_what_was_added_since_the_corpus_was_opened_is_not_deleted(corpus, build, tmp_path, added):
    view = corpus.select(exclude=[3])
    if added == "documents":
        build(["one more"], corpus.url, append=True)
    else:
        tools.annotate(corpus.url, {"n": range(40)})
    before = Corpus(corpus.url).table()
    (tmp_path / "link").symlink_to(corpus.url)
    for out in (corpus.url, tmp_path / "link"):
        with pytest.raises(DataError, match=r"has changed since it was opened.*Open it again"):
            tools.build(view, out, overwrite=True)
    after = tools.build(Corpus(corpus.url).select(exclude=[3]), corpus.url, overwrite=True).table()
    assert after.shape == (before.num_rows - 1, before.num_columns)


@pytest.mark.filterwarnings("always::UserWarning")
@pytest.mark.parametrize(
    "flags",
    [
        ["--exclude", "3,7"],
        ["--exclude", "3,39"],
        ["--documents", "5,20"],
        ["--fraction", "0.5"],
        ["--split", "0.3"],
        ["--where", "document % 2 = 0"],
        ["--where", "tokens > 20"],
        ["other"],
    ],
    ids=" ".join,
)
def test_a_selection_that_was_killed_late_and_is_run_again_changes_nothing(
    corpus, build, tmp_path, monkeypatch, capsys, flags
):
    def select(name):
        return main(["select", name, *flags, "--out", name, "--overwrite"])

    def killed(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    build(TEXTS, "clean")
    build(["some other text"], "other")
    assert select("clean") == 0
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "delete", killed)
        assert select("corpus") == 130
    capsys.readouterr()
    assert select("corpus") == 0
    out, err = capsys.readouterr()
    assert "is unchanged" in out and "nothing was changed" in err
    assert snapshot(tmp_path / "corpus") == snapshot(tmp_path / "clean")


def test_another_selection_and_a_filter_on_new_values_are_applied(corpus):
    for number in (39, 4):
        corpus = tools.build(corpus.select(exclude=[number]), corpus.url, overwrite=True)
    for _ in range(2):
        corpus = tools.annotate(corpus, {"bad": [at == 0 for at in range(len(corpus))]}, overwrite=True)
        corpus = tools.build(corpus.select("NOT bad"), corpus.url, overwrite=True)
    assert texts_of(corpus) == TEXTS[2:4] + TEXTS[5:39]


def test_a_number_that_the_last_selection_removed_makes_no_view(corpus):
    corpus = tools.build(corpus.select(exclude=[3, 39]), corpus.url, overwrite=True)
    with pytest.raises(UsageError, match="has 39, and the documents"):
        len(corpus.select(exclude=[3, 39]))


def test_no_tool_takes_the_text_false_as_leave_to_overwrite(corpus, tokenizer, tmp_path):
    before = snapshot(tmp_path)
    for call in (
        lambda **options: tools.build(corpus.select(exclude=[1]), corpus.url, **options),
        lambda **options: tools.annotate(corpus, {"n": range(40)}, **options),
        lambda **options: tools.export_megatron(corpus, tmp_path / "ids", **options),
        lambda **options: tools.import_tokens(tmp_path / "ids", corpus.url, tokenizer=tokenizer, **options),
    ):
        with pytest.raises(UsageError, match=r"`overwrite` cannot be of the type str\. Give True or False"):
            call(overwrite="false")
    assert snapshot(tmp_path) == before
