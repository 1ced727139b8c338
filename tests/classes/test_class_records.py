"""Records with classes and tags are stored with the right classes, from every format and by every route."""

import json
import warnings

import datasets
import numpy as np
import pandas as pd
import pytest

from support.building import SMALL_TASKS, as_lines, as_tar, save, snapshot
from support.labelled import TAGS, TOPICS, make, stored_labels, tag_records, topic_records, with_labels
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.tools import build
from tokenfeed.tools.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def jsonl(path, records):
    return save(path, as_lines(map(json.dumps, records)))


def counts(corpus):
    return reader_of(corpus).manifest.provenance.counts


def in_every_format(folder, records):
    frame, dataset = pd.DataFrame(records), datasets.Dataset.from_list(records)
    frame.to_csv(folder / "a.csv", index=False)
    frame.to_csv(folder / "a.tsv", index=False, sep="\t")
    frame.to_parquet(folder / "a.parquet")
    dataset.to_csv(folder / "numpy.csv")
    members = [(f"{at}.json", json.dumps(record).encode()) for at, record in enumerate(records)]
    files = [jsonl(folder / "a.jsonl", records), save(folder / "a.json", json.dumps(records).encode())]
    files += [save(folder / "a.tar", as_tar(members)), *folder.glob("*.?sv"), folder / "a.parquet"]
    return [*files, frame, dataset, dataset.to_iterable_dataset(), iter(records)]


@pytest.mark.parametrize(
    "options",
    [{"pair": "other"}, {"label": "labels"}, {"label": "score", "regression": True}, {"kind": "tag"}],
    ids=str,
)
def test_every_format_gives_the_same_corpus(tmp_path, options):
    records = tag_records(20) if "kind" in options else topic_records(20)
    wanted = make(records, tmp_path / "list", **options)
    names = None if "regression" in options else sorted(TAGS if "kind" in options else TOPICS)
    assert (len(wanted), wanted.label_names) == (20, names)
    for number, source in enumerate(in_every_format(tmp_path, records)):
        assert make(source, tmp_path / str(number), **options).fingerprint == wanted.fingerprint, source


def test_a_tar_may_hold_the_text_and_the_label_as_members(tmp_path):
    members = [("0.cls", b"4\n"), ("0.txt", b"one"), ("1.json", b'{"label": 3}'), ("1.txt", b"two")]
    corpus = make(save(tmp_path / "a.tar", as_tar([*members, ("2.txt", b"three")])), tmp_path / "out")
    assert (stored_labels(corpus), corpus.label_names) == (["4", "3", ""], ["3", "4"])
    assert [corpus.load_tokenizer().decode(ids.tolist()) for ids in corpus] == ["one", "two", "three"]


def test_a_class_label_gives_the_names_and_their_order(tmp_path):
    names = datasets.ClassLabel(names=["yes", "no", "unused"])
    dataset = datasets.Dataset.from_list(with_labels(1, -1, 0)).cast_column("label", names)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    sources = [
        dataset,
        dataset.to_iterable_dataset(),
        tmp_path / "a.parquet",
        *tmp_path.glob("saved/*.arrow"),
    ]
    for number, source in enumerate(sources):
        corpus = make(source, tmp_path / str(number))
        assert (corpus.label_names, stored_labels(corpus)) == (names.names, ["no", "", "yes"])
        assert counts(corpus).noted == {"has no label": 1}
    exported = make(with_labels(1, -1, "0"), tmp_path / "exported", label_names=corpus)
    assert exported.fingerprint == corpus.fingerprint

    words = datasets.Dataset.from_list([{"text": ["a", "b"], "label": [1, 0]}])
    words.cast_column("label", datasets.Sequence(names)).to_parquet(tmp_path / "tags.parquet")
    named = make([{"text": "a b", "label": "no yes"}], tmp_path / "named", kind="tag", label_names=names)
    assert make(tmp_path / "tags.parquet", tmp_path / "tags", kind="tag").fingerprint == named.fingerprint

    other = datasets.Dataset.from_list(with_labels(0)).cast_column("label", datasets.ClassLabel(names=["no"]))
    other.to_parquet(tmp_path / "b.parquet")
    both = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    with pytest.raises(DataError, match=r"a.parquet line 1 numbers the classes .*b.parquet line 1 numbers"):
        make(both, tmp_path / "both")
    assert stored_labels(make(both, tmp_path / "cured", label_names=["no", "yes"])) == ["no", "", "yes", "no"]


def test_a_number_is_one_class_however_it_is_typed(tmp_path):
    labels = [1, "1", 1.0, "1.0", " +1 ", np.int64(1), np.float32(1), 10, "-2", 2, None, "", float("nan")]
    corpus = make(with_labels(*labels), tmp_path / "out", label_names=[-2, 1, 2, 10])
    assert corpus.label_names == ["-2", "1", "2", "10"]
    assert stored_labels(corpus) == [*"1111111", "10", "-2", "2", "", "", ""]
    assert counts(corpus).noted == {"has no label": 3}
    assert make(with_labels("9.000000000000000000e+00", "1.0E+01"), tmp_path / "e").label_names == ["9", "10"]
    assert make(with_labels("caf\xe9", "cafe\u0301"), tmp_path / "accents").label_names == ["caf\xe9"]
    assert make(with_labels(True, False), tmp_path / "bools").label_names == ["false", "true"]
    assert make(with_labels("007", 7), tmp_path / "codes").label_names == ["007", "7"]


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (
            with_labels("a", "c"),
            {"label_names": ["a", "b"]},
            "the label 'c' is not among the classes 'a', 'b'",
        ),
        (with_labels(0, 2), {"label_names": ["a", "b"]}, "the label is 2, and the classes .* 0 to 1"),
        (with_labels(1, 0), {"label_names": [1, 2]}, "the label '0' is not among"),
        (with_labels("a", {"b": 1}), {}, "a label is a dict"),
        (with_labels("a", "b\nc"), {}, "is not one line"),
        (with_labels([1], [0, 1, 0]), {}, "a row of 0s and 1s"),
        (with_labels([1], [True, False]), {}, "a row of 0s and 1s"),
        (with_labels([1], "[False, True]"), {}, "a row of 0s and 1s"),
        (with_labels("O O", "[B, O]"), {"kind": "tag"}, "a list without quotes"),
        (
            [{"text": "[ a ]", "label": "0 1 0"}, {"text": "[Ada, left]", "label": "[1, 0]"}],
            {"kind": "tag"},
            "a list without quotes",
        ),
        (with_labels("2.5", "2,5"), {"regression": True}, "the label '2,5' is not one number"),
        (with_labels(1, 1e39), {"regression": True}, "that float32 can hold"),
        ([{"text": "a", "b": "c", "label": 1}, {"text": "a"}], {"pair": "b"}, 'no "b" field'),
        (with_labels("O O", ["O"]), {"kind": "tag"}, '"text" number 2, and the tags 1'),
        (with_labels("O O", "[]"), {"kind": "tag"}, '"text" number 2, and the tags 0'),
        (with_labels("O O", 3), {"kind": "tag"}, "not a list with a tag for each word"),
        (with_labels("O O", "O X"), {"kind": "tag", "label_names": ["O"]}, "the label 'X' is not among"),
    ],
)
def test_a_bad_label_names_its_line_or_is_counted(tmp_path, records, options, message):
    path = jsonl(tmp_path / "in.jsonl", records)
    with pytest.raises(DataError, match=f"in.jsonl line 2: .*{message}"):
        make(path, tmp_path / "out", **options)
    with pytest.warns(UserWarning, match="skipped"):
        corpus = make(path, tmp_path / "out", on_error="skip", **options)
    assert (len(corpus), sum(counts(corpus).skipped.values())) == (1, 1)


@pytest.mark.parametrize("odd", ["one", ["1"]])
def test_mixed_types_name_a_line_of_each_also_across_tasks(tmp_path, monkeypatch, odd):
    for name, value in SMALL_TASKS.items():
        monkeypatch.setattr(name, value)
    path = jsonl(tmp_path / "in.jsonl", with_labels(None, *[1] * 1500, odd))
    with pytest.raises(DataError, match=r"mixed types: .*in.jsonl line 2 has .*in.jsonl line 1,502 has"):
        make(path, tmp_path / "out")


@pytest.mark.parametrize("options", [{}, {"label_names": ["no", "yes"]}], ids=str)
def test_one_hot_rows_of_two_classes_are_told_from_lists_of_both(tmp_path, options):
    labels = [0, 1], None, "[1.0, 0.0]"
    with pytest.raises(DataError, match=r"rows of 0s and 1s: .*line 1 has \[0, 1\], and .*line 3 has"):
        make(jsonl(tmp_path / "in.jsonl", with_labels(*labels)), tmp_path / "rows", **options)
    assert len(make(with_labels(*labels, [1]), tmp_path / "lists", **options).label_names) == 2


@pytest.mark.parametrize("name", ["label", "target", "chosen"])
def test_a_field_that_is_named_without_its_kind_is_warned_of(tmp_path, name):
    with pytest.warns(UserWarning, match=f"{name}.* has no use with"):
        make(with_labels("a"), tmp_path / "out", kind="text", **{name: name})


def test_a_table_without_the_text_names_the_columns_that_it_has(tmp_path):
    frame = pd.DataFrame({"sentence": ["a b"], "label": [1]})
    for source in frame, save(tmp_path / "a.csv", frame.to_csv(index=False).encode()):
        with pytest.raises(
            DataError, match=r'no "text" column .it has "sentence", "label".*field="sentence"'
        ):
            make(source, tmp_path / "out")


def test_empty_texts_are_counted(tmp_path):
    records = [{"text": text, "b": other, "label": 1} for text in ("a", "") for other in ("b", "")]
    found = counts(make(records, tmp_path / "out", pair="b"))
    assert (found.stored, found.skipped, found.noted) == (3, {"empty": 1}, {"pair with an empty text": 2})
    for kind, records in (("classify", [{"text": ""}]), ("tag", [{"text": []}]), ("tag", [{"words": ["a"]}])):
        with pytest.raises(DataError, match="Every record in <iterable> was skipped"):
            make(records, tmp_path / f"{kind}-{len(str(records))}", kind=kind, on_error="skip")


def test_a_column_of_ids_is_refused_as_classes(tmp_path, monkeypatch):
    for module in ("filtering", "tasks", "classes"):
        monkeypatch.setattr(f"tokenfeed.tools.building.{module}.MOST_CLASSES", 10)
    for count in (11, 30):
        with pytest.raises(DataError, match="more than 10 classes"):
            make(with_labels(*range(count)), tmp_path / str(count))


@pytest.mark.parametrize("kind", ["classify", "tag"])
def test_parts_and_processes_give_the_same_bytes_and_tokenize_once(tmp_path, monkeypatch, kind):
    for name, value in SMALL_TASKS.items():
        monkeypatch.setattr(name, value)
    # The class that sorts first comes only in the last task, so no task can know any class's number.
    records = tag_records(600) if kind == "tag" else topic_records(300)
    path = jsonl(tmp_path / "in.jsonl", [*records, {"text": "last", "label": "A"}])

    def run(name, **options):
        held = {"holdout": 0.1, "holdout_out": tmp_path / name / "held"}
        return make(path, tmp_path / name / "rest", kind=kind, **held, **options)

    whole = run("whole")
    assert len(reader_of(whole).manifest.shards) > 3
    names = ["A", *sorted(TAGS if kind == "tag" else TOPICS)]
    assert whole.label_names == Corpus(tmp_path / "whole/held").label_names == names
    for part in (3, 1, 2):
        run("parts", part=(part, 3), workers=2 if part == 1 and kind == "classify" else 1)
    monkeypatch.setattr("tokenfeed.tools.records.labelled.LabelledEncoder._tokenize", None)
    run("parts")
    assert snapshot(tmp_path / "parts") == snapshot(tmp_path / "whole")


def test_the_same_build_is_recognised_and_other_labels_are_not(tmp_path):
    first = make(with_labels(0.25, 1.5), tmp_path / "numbers", regression=True)
    assert (
        make(with_labels(0.25, 1.5), tmp_path / "numbers", regression=True).fingerprint == first.fingerprint
    )
    with pytest.raises(UsageError, match="other documents"):
        make(with_labels(0.5, 1.5), tmp_path / "numbers", regression=True)
    with pytest.raises(UsageError, match="regression"):
        make(with_labels(1), tmp_path / "numbers", append=True, regression=False)

    def ordered(*names):
        dataset = datasets.Dataset.from_list(with_labels(names.index("a")))
        return dataset.cast_column("label", datasets.ClassLabel(names=list(names)))

    make(ordered("a", "b"), tmp_path / "named")
    with pytest.raises(UsageError, match="already holds a corpus from another build"):
        make(ordered("b", "a"), tmp_path / "named")


def test_an_append_keeps_to_the_classes_of_the_corpus(tmp_path):
    make(with_labels("b", "c"), tmp_path / "found")
    corpus = make(with_labels("c"), tmp_path / "found", append=True)
    assert (corpus.label_names, stored_labels(corpus)) == (["b", "c"], ["b", "c", "c"])
    with pytest.raises(DataError, match=r"mixed types: .*found has one label, and .* line 1 has a list"):
        make(with_labels(["a"]), tmp_path / "found", append=True)

    make(with_labels("b"), tmp_path / "declared", label_names="c,b")
    corpus = make(with_labels(0, None), tmp_path / "declared", append=True)
    assert (corpus.label_names, stored_labels(corpus)) == (["c", "b"], ["b", "c", ""])
    with pytest.raises(DataError, match="record 1: the label 'a' is not among"):
        make(with_labels("a"), tmp_path / "declared", append=True)


def test_views_and_merges_keep_each_records_class(tmp_path):
    one, two = make(with_labels("b", "c", None), tmp_path / "one"), make(with_labels("a"), tmp_path / "two")
    view = one.select(documents=[1])
    assert view.label_names == build(view, tmp_path / "view").label_names == ["b", "c"]
    merged = build([one, two], tmp_path / "merged")
    assert (merged.label_names, stored_labels(merged)) == (["a", "b", "c"], ["b", "c", "", "a"])

    turned = build(one, tmp_path / "turned", label_names=["c", "b"])
    assert (turned.label_names, stored_labels(turned)) == (["c", "b"], stored_labels(one))
    assert turned.fingerprint != one.fingerprint
    assert turned.select(documents=[1]).fingerprint != view.fingerprint
    with pytest.raises(UsageError, match="two has the label 'a'"):
        build([turned, two], tmp_path / "refused")
    with pytest.raises(UsageError, match="already holds"):
        build(one, tmp_path / "turned", label_names=["b", "c"])
    numbers = make(with_labels(1), tmp_path / "numbers", regression=True)
    with pytest.raises(UsageError, match="cannot be merged"):
        build([one, numbers], tmp_path / "refused")


@pytest.mark.parametrize("words", [["no", "yes"], ["no,yes"], ["train"]])
def test_the_flag_takes_names_or_the_training_corpus(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    train = make(with_labels("yes", "no"), "train")
    jsonl(tmp_path / "valid.jsonl", with_labels("yes"))
    save(tmp_path / "tokenizer.json", train.load_tokenizer().to_str().encode())
    call = ["build", "valid.jsonl", "--out", "valid", "--tokenizer", "tokenizer.json", "--kind", "classify"]
    with warnings.catch_warnings(action="default"):
        assert main([*call, "--label-names", *words]) == 0
    assert "The classes are 'no', 'yes'." in capsys.readouterr().out
    assert Corpus("valid").label_names == ["no", "yes"]


@pytest.mark.parametrize(
    "options",
    [
        {"label_names": ["a", "a"]},
        {"label_names": {0: "a"}},
        {"label_names": ["a"], "regression": True},
        {"label": "text"},
        {"kind": "tag", "pair": "other"},
        {"kind": "text", "label": "topic"},
    ],
    ids=str,
)
def test_options_that_cannot_work_are_refused(tmp_path, options):
    with pytest.raises(UsageError, match=next(name for name in options if name != "kind")):
        make(with_labels("a"), tmp_path / "out", **options)
