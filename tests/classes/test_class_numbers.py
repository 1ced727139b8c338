"""Class numbers do not shift, and what stands for no label is no class."""

import ast
import re

import pytest

from support.building import save
from support.labelled import make, stored_labels, with_labels
from support.vocabularies import resolved
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.stream import Pad, TokenStream
from tokenfeed.tools import build
from tokenfeed.tools.cli import main


def numbers(corpus):
    return TokenStream(corpus, Pad(16, batch_size=8), shuffle=False).batch_at(0)["labels"].tolist()


def advised(error):
    """Each list of classes that an error offers."""
    return list(map(ast.literal_eval, re.findall(r"label_names=(\[.*?'\])", str(error.value))))


@pytest.mark.parametrize(
    ("labels", "results"),
    [
        ([0, 2, 2], [[0, 2, 2], [0, 1, 1]]),
        ([0, 1, -1], [[0, 1, -100], [1, 2, 0]]),
        ([0, 1, -100], [[0, 1, -100], [1, 2, 0]]),
        ([0, 1, "NA"], [[0, 1, -100], [0, 1, 2]]),
        (["a", "b", "-"], [[0, 1, -100], [1, 2, 0]]),
        (["a", "b", -1], [[0, 1, -100], [1, 2, 0]]),
        (["Good", "good"], [[0, 1]]),
        (["good", "good."], [[0, 1]]),
        (["good", "ｇｏｏｄ"], [[0, 1]]),
        ([0.5, 1], [[0, 1]]),
        (["a", "a|b"], [[0, 1]]),
        (["[a, b]", "[c]"], [[0, 1]]),
    ],
    ids=str,
)
def test_a_doubt_is_an_error_and_each_list_that_it_offers_settles_it(tmp_path, labels, results):
    with pytest.raises(DataError, match=r"line \d has the label") as error:
        make(with_labels(*labels), tmp_path / "refused")
    assert not (tmp_path / "refused" / "manifest.json").exists()
    cured = [
        make(with_labels(*labels), tmp_path / str(at), label_names=names)
        for at, names in enumerate(advised(error))
    ]
    assert list(map(numbers, cured)) == results


@pytest.mark.parametrize(
    ("label", "kind"), [("B, O", "tag"), ([0, 2], "tag"), ([0.2, 0.8], "classify"), ([0, 2], "classify")]
)
def test_lists_and_tags_are_checked_too(tmp_path, label, kind):
    with pytest.raises(DataError, match="label_names"):
        make(with_labels(label), tmp_path, kind=kind)


def test_usual_scales_and_punctuation_as_tags_are_no_slips(tmp_path):
    assert numbers(make(with_labels(1, 2, 3), tmp_path / "stars")) == [0, 1, 2]
    assert numbers(make(with_labels(*range(-2, 3)), tmp_path / "five")) == [0, 1, 2, 3, 4]
    assert make(with_labels("NN ,", "- ?"), tmp_path / "tags", kind="tag").label_names == [
        ",",
        "-",
        "?",
        "NN",
    ]


def test_records_with_no_label_need_the_classes_named(tmp_path):
    with pytest.raises(DataError, match=r'No record has a label at "label".*label_names'):
        make(with_labels(None), tmp_path)
    assert make(with_labels(None, -1), tmp_path, label_names=[0, 1]).label_names == ["0", "1"]


def test_an_append_moves_no_class(tmp_path):
    make(with_labels("b", "c"), tmp_path)
    for options in ({"label_names": ["a", "b", "c"]}, {}):
        with pytest.raises(DataError, match="must keep its number") as error:
            make(with_labels("a", "NA"), tmp_path, append=True, **options)
    assert numbers(Corpus(tmp_path)) == [0, 1]
    grown = make(with_labels("a", "NA"), tmp_path, append=True, label_names=advised(error)[0])
    assert numbers(grown) == [0, 1, 2, -100]


def test_a_merge_that_leaves_a_gap_is_refused(tmp_path):
    parts = [make(with_labels(label), tmp_path / str(label)) for label in (0, 2)]
    with pytest.raises(UsageError, match="None has 1") as error:
        build(parts, tmp_path / "merged")
    assert numbers(build(parts, tmp_path / "merged", label_names=advised(error)[0])) == [0, 2]


def test_a_column_for_each_class_gives_lists_of_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "tokenizer.json", resolved("trained").json)
    save(tmp_path / "a.csv", b"text,threat,spam,rude\nfine,0,0,0\nbuy it,0,1,1\nor else,1,0,0\n")
    words = ["build", "a.csv", "--out", "out", "--tokenizer", "tokenizer.json", "--kind", "classify"]
    assert main([*words, "--workers", "1", "--label", "spam", "rude", "threat"]) == 0
    assert Corpus("out").label_names == ["spam", "rude", "threat"]
    assert numbers(Corpus("out")) == [[0, 0, 0], [1, 1, 0], [0, 0, 1]]

    records = [{"text": "a b", "x": True, "y": 0.0}, {"text": "c d", "x": -1, "y": -1}]
    assert stored_labels(make(records, "typed", label=["x", "y"])) == ["x\n", ""]
    with pytest.raises(DataError, match='"z" holds nothing'):
        make(records, "misspelled", label=["x", "z"])
