"""Batches with classes and tags are those of the tokenizer and the usual collator."""

import copy
import json
import pickle

import pytest
import torch
import transformers

from support.families import tiny_model
from support.labelled import TOPICS, make, tag_records, topic_records, with_labels
from support.released import FIXTURES
from support.vocabularies import HUB, loaded
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import (
    Bucket,
    Classification,
    Concat,
    Mix,
    Pack,
    Pad,
    TokenClassification,
    TokenStream,
)
from tokenfeed.tools import build
from tokenfeed.tools.cli import main

FAMILIES = ["bert", *(pytest.param(name, marks=pytest.mark.heavy) for name in ("roberta", "xlm-r", "gpt2"))]
PROBLEMS = {"single": {}, "multi": {"label": "labels"}, "regression": {"label": "score", "regression": True}}
NAMES = sorted(TOPICS)


def label_of(record, problem):
    if problem == "multi":
        return [float(name in record["labels"]) for name in NAMES]
    return NAMES.index(record["label"]) if problem == "single" else record["score"]


def padding_tokenizer(family, **options):
    pad = {"pad_token": "<|endoftext|>"} if family == "gpt2" else {}
    if not pad and not options:
        return copy.copy(loaded(family))
    return transformers.AutoTokenizer.from_pretrained(HUB[family], **pad, **options)


def assert_same(batch, wanted):
    assert batch.keys() - {"position_ids"} == wanted.keys()
    for key, value in wanted.items():
        assert (key, batch[key].dtype, batch[key].tolist()) == (key, value.dtype, value.tolist())


@pytest.mark.parametrize("family", FAMILIES)
def test_classification_equals_the_tokenizer_and_its_collator(tmp_path, family):
    records, tokenizer = topic_records(61), padding_tokenizer(family)
    collate = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
    for problem, pair, side in (
        ("single", "other", "right"),
        ("multi", None, "right"),
        ("regression", "other", "left"),
    ):
        if pair:
            records[5]["other"] = records[6]["text"] = ""
        kept = [each for each in records if pair or each["text"]]
        corpus = make(records, tmp_path / problem, family, pair=pair, **PROBLEMS[problem])
        tokenizer.padding_side, stream = (
            side,
            TokenStream(corpus, Bucket(40, batch_size=7, padding_side=side, overflow="truncate")),
        )
        texts = [[each[key] for each in kept] for key in ("text", pair) if key]
        encoded, seen = tokenizer(*texts, truncation=True, max_length=40), []
        for batch in stream:
            seen += (numbers := batch.pieces.document.tolist())
            rows = [
                {key: encoded[key][at] for key in encoded} | {"label": label_of(kept[at], problem)}
                for at in numbers
            ]
            assert_same(batch, collate(rows))
            assert (batch.num_labels, batch.num_bytes, batch.source_ids.tolist()) == (
                len(rows),
                0,
                [0] * len(rows),
            )
        assert sorted(seen) == list(range(len(kept)))
        long = sum(len(ids) > 40 for ids in tokenizer(*texts)["input_ids"])
        assert stream.summary().documents_cut == long > 0


def aligned(encoded, row, tags, names):
    words = encoded.word_ids(row)
    firsts = [word if word != before else None for word, before in zip(words, [None, *words], strict=False)]
    return [-100 if word is None else names.index(tags[word]) for word in firsts]


@pytest.mark.parametrize("family", FAMILIES)
def test_tagging_equals_the_tokenizer_and_its_collator(tmp_path, family):
    records = [*tag_records(40), {"text": ["a", "", "\u200b", "b"], "label": ["O", "B-PER", "O", "B-LOC"]}]
    tokenizer = padding_tokenizer(
        family, **{"add_prefix_space": True} if family in ("roberta", "gpt2") else {}
    )
    corpus = make(records, tmp_path / "out", family, "tag")
    encoded = tokenizer([each["text"] for each in records], is_split_into_words=True)
    collate = transformers.DataCollatorForTokenClassification(tokenizer, pad_to_multiple_of=8)
    for batch in TokenStream(corpus, Bucket(128, batch_size=7)):
        rows = [
            {key: encoded[key][at] for key in encoded}
            | {"labels": aligned(encoded, at, records[at]["label"], corpus.label_names)}
            for at in batch.pieces.document.tolist()
        ]
        assert_same(batch, collate(rows))
        assert (batch.num_labels, batch.num_bytes) == (int((batch["labels"] != -100).sum()), 0)
    words = corpus.columns(40)["word"]
    assert (words[words > 0] - 1).tolist() == sorted(set(encoded.word_ids(40)) - {None})


@pytest.mark.parametrize(
    "layout",
    [Pack(24, batch_size=3), Pack(24, batch_size=2, align=4), Pad(12, batch_size=5, overlap=4)],
    ids=repr,
)
def test_each_word_is_labelled_once_in_packed_and_split_rows(tmp_path, layout):
    records = tag_records(50)
    records[3]["label"][0], records[4]["label"] = -100, None
    corpus, found = make(records, tmp_path / "out", "bert", "tag"), []
    for batch in TokenStream(corpus, layout):
        for row, column, _, document, offset, length in batch.pieces.tolist():
            labels = batch["labels"][row, column : column + length].tolist()
            found += [(document, offset + at, label) for at, label in enumerate(labels) if label >= 0]
    wanted = [(at, tag) for at, each in enumerate(records) for tag in each["label"] or () if tag != -100]
    assert [(document, corpus.label_names[label]) for document, _, label in sorted(found)] == wanted


@pytest.mark.heavy
@pytest.mark.parametrize("problem", PROBLEMS)
def test_labels_stay_with_their_records_through_many_buffers_views_workers_and_a_fork(tmp_path, problem):
    records = topic_records(100) * 250
    records[17] = records[17] | {"text": "long " * 40_000}
    corpus = make(records, tmp_path / "out", pair="other", **PROBLEMS[problem]).select(
        exclude=range(0, 25_000, 9)
    )
    assert corpus.num_tokens > 2_000_000
    stream = TokenStream(corpus, Bucket(128, batch_size=64, overflow="truncate")).fork(
        101, layout=Bucket(64, max_tokens=4096, overflow="truncate")
    )
    wanted, seen = torch.tensor([label_of(each, problem) for each in records]), []
    for batch in stream.loader(num_workers=2 * (problem == "multi")):
        seen += batch.pieces.document.tolist()
        assert torch.equal(batch["labels"], wanted[batch.pieces.document.tolist()])
    assert sorted(seen) == corpus.documents.tolist()


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("problem", [*PROBLEMS, "tags"])
def test_rows_without_labels_add_nothing_to_the_loss(tmp_path, problem, family):
    is_tags, options = problem == "tags", PROBLEMS.get(problem, {"kind": "tag"})
    records = tag_records(3) if is_tags else topic_records(3)
    records[1] = {"text": records[1]["text"]}
    corpus = make(records, tmp_path / "out", **options)
    head = "TokenClassification" if is_tags else "SequenceClassification"
    model = tiny_model(family, head, num_labels=len(corpus.label_names or "1"), pad_token_id=0)

    def loss(batch):
        model.zero_grad()
        (value := model(**pickle.loads(pickle.dumps(batch)).to("cpu")).loss).backward()
        gradients = torch.cat([each.grad.ravel() for each in model.parameters() if each.grad is not None])
        return torch.cat([value.detach()[None], gradients]).as_subclass(torch.Tensor)

    plain = TokenStream(corpus.select(exclude=[1]), Pad(256, batch_size=5)).batch_at(0)
    one_shape = Pad(256, batch_size=5, pad_to_multiple_of=256)
    padded = TokenStream(corpus, one_shape).batch_at(0)
    assert (len(padded["labels"]), padded.num_labels) == (5, plain.num_labels)
    torch.testing.assert_close(loss(padded), loss(plain), rtol=1e-3, atol=1e-3)
    for layout in (one_shape, Pad(256, batch_size=5)):
        batches = [next(iter(TokenStream(corpus, layout, dp_rank=at, dp_world_size=4))) for at in range(4)]
        empty = [batch for batch in batches if not batch.num_labels]
        assert sorted(len(batch.pieces) for batch in empty) == [0, 1]
        assert not any(loss(batch).any() for batch in empty)


def test_a_stream_without_labels_is_refused_for_training_and_works_for_inference(tmp_path):
    records, layout = topic_records(9), Bucket(24, batch_size=4, overflow="truncate")
    train = make([*records, {"text": "a", "other": "b"}], tmp_path / "train", "bert", pair="other")
    test = make(records, tmp_path / "test", "bert", pair="other", label="none", label_names=train)
    unlabelled = train.select(documents=[9])
    for source in (
        test,
        unlabelled,
        build(unlabelled, tmp_path / "stored"),
        Mix({test: 1, train: 0}, tokens=99),
    ):
        with pytest.raises(UsageError, match=r"has a label, so training would learn nothing.*shuffle=False"):
            TokenStream(source, layout)
    labelled = TokenStream(train.select(exclude=[9]), layout, shuffle=False)
    for inputs in (
        TokenStream(test, layout, shuffle=False),
        TokenStream(test, layout, objective=None, shuffle=False),
    ):
        for batch, wanted in zip(inputs, labelled, strict=True):
            del wanted["labels"]
            assert_same(batch, wanted)
            assert batch.num_labels == 0
    assert sum(batch.num_labels for batch in TokenStream([test, train], layout)) == 9

    text = build(["some text"], tmp_path / "text", tokenizer=loaded("bert"))
    for objective, kind in ((Classification(), "classify"), (TokenClassification(), "tag")):
        with pytest.raises(UsageError, match=f'text holds no .*kind="{kind}"'):
            TokenStream(text, layout, objective=objective)
    with pytest.raises(UsageError, match="text holds no labelled texts"):
        TokenStream([text, train], layout)


def test_labels_with_two_meanings_are_never_mixed(tmp_path):
    one, layout = make(with_labels("a", "b"), tmp_path / "one"), Pad(16, batch_size=4)
    others = {"turned": {"label_names": ["b", "a"]}, "numbers": {"regression": True}}
    for name, options in others.items():
        other = make(with_labels(0, 1), tmp_path / name, **options)
        with pytest.raises(UsageError, match="two meanings"):
            TokenStream([one, other], layout)
        with pytest.raises(UsageError, match="two meanings"):
            TokenStream(one, layout).fork(0, source=other)
    cured = build(Corpus(tmp_path / "turned"), tmp_path / "cured", label_names=one)
    batch = TokenStream([one, cured], Pad(16, batch_size=5, pad_to_multiple_of=16), shuffle=False).batch_at(0)
    assert (batch["labels"].tolist(), batch.source_ids.tolist()) == ([0, 1, 1, 0, -100], [0, 0, 1, 1, -1])


def test_layouts_that_cannot_hold_the_labels_are_refused(tmp_path):
    with pytest.raises(UsageError, match="Classification gives each record rows of its own, and Pack"):
        TokenStream(make(with_labels(0, 1), tmp_path / "classes"), Pack(16, batch_size=1))
    with pytest.raises(UsageError, match="have labels, which rows of input_ids would lose"):
        Corpus(tmp_path / "classes").to_hf_dataset()
    with pytest.raises(UsageError, match="Concat cuts anywhere"):
        TokenStream(make(tag_records(2), tmp_path / "tags", kind="tag"), Concat(16, batch_size=1))


def test_files_and_commands_pick_the_objective_and_show_the_labels(tmp_path, monkeypatch, capsys):
    def output(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    make(with_labels(["b", "a"], [], None), "multi")
    make(with_labels(0.1, None), "numbers", regression=True)
    make([{"text": ["the", "width"], "label": ["O", "B-\x1b"]}], "tags", kind="tag")
    (tmp_path / "s.toml").write_text('source = "multi"\nlayout = {type = "Pad", max_len = 9, batch_size = 3}')
    stream = TokenStream.from_config("s.toml", shuffle=False)
    assert stream.objective == Classification()
    assert [(piece.line, piece.text) for piece in stream.explain(0)] == [
        (n + 1, f"text {n}") for n in range(3)
    ]

    assert "any of 'a', 'b'" in output("info multi")
    assert json.loads(output("info multi --json"))["labels"]["names"] == ["a", "b"]
    shown = output("show s.toml --position 0 --no-shuffle --first-position 0")
    assert [line[6:] for line in shown.splitlines() if "├" in line] == [
        'label = ["a", "b"]',
        "label = []",
        "label = null",
    ]
    assert "│ text 0\n" in shown
    assert 'label = ["a", "b"]' in output("show multi --doc 0")
    shown = output("show numbers --position 0 --no-shuffle --layout Pad --max-len 9 --batch-size 2 --json")
    (batch,) = json.loads(shown, parse_constant=pytest.fail)["batches"]
    assert [row["pieces"][0]["label"] for row in batch["rows"]] == [0.1, None]
    for line in ("show tags --position 0 --seq-len 8 --batch-size 1", "show tags --doc 0"):
        assert 'tags = [["the", "O"], ["width", "B-\\u001b"]]' in output(line)
    output("plan s.toml --compare --html plan.html")


def test_released_corpora_with_classes_give_the_same_labels():
    def labels(name):
        (corpus := Corpus(FIXTURES / "version-2" / name)).verify()
        stream = TokenStream(corpus, Pad(5, batch_size=3, overflow="truncate"), shuffle=False)
        return corpus.label_names, stream.batch_at(0)["labels"].tolist()

    assert labels("classify") == (["yes", "no"], [1, -100, 0])
    assert labels("several-labels") == (["a", "b"], [[1, 1], [0, 0], [0, 1]])
    assert labels("tag") == (["B", "O"], [[-100, 1, 0, -100, -100]])
