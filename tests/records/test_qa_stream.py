"""One QA record becomes several windows, and their logits become one answer again."""

import json

import pytest
import torch
from transformers import BertConfig, BertForQuestionAnswering

from support.pretraining import on_ranks
from support.scripts import run_example
from support.vocabularies import loaded, resolved
from tokenfeed.shards import DataError, UsageError
from tokenfeed.stream import Bucket, ExtractiveQA, Pack, Pad, TokenStream, best_answers
from tokenfeed.tools import build

CONTEXT = " ".join(
    f"À {town}, l'été {1900 + 7 * number} a duré {90 + number} jours."
    for number, town in enumerate(["Zürich", "Kraków", "São Paulo", "Hà Nội", "Besançon", "Málaga", "Århus"])
)


def record(name, answer, context=CONTEXT, question="Où était-ce?"):
    answers = [{"text": answer, "answer_start": context.index(answer)}] if answer else []
    return {"id": name, "question": question, "context": context, "answers": answers}


RECORDS = [
    record("first", "À Zürich"),
    record("middle", "Hà Nội", question="Quelle ville, déjà, était-ce donc?"),
    record("none", ""),
    record("last", "96 jours."),
    record("short", "Genève", "C'est Genève."),
]
TEXTS = ["À Zürich", "Hà Nội", "", "96 jours.", "Genève"]


def make_corpus(path, records=RECORDS, family="bert"):
    return build(records, path, tokenizer=resolved(family), kind="qa", workers=1)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("qa"))


def windows(source, layout, **options):
    return TokenStream(source, layout, objective=ExtractiveQA(), **{"shuffle": False} | options)


def perfect(stream):
    """Logits that point where the labels do."""
    for batch in stream:
        columns = torch.arange(batch["input_ids"].shape[1])
        yield batch, *((columns == batch[key][:, None]) * 1.0 for key in ("start_positions", "end_positions"))


def tiny_bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return BertForQuestionAnswering(
        BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    )


@pytest.mark.parametrize("family", ["xlm-r", "bert", "roberta"])
@pytest.mark.parametrize(("max_len", "overlap"), [(48, 12), (37, 9)])
def test_rows_and_positions_equal_the_tokenizers_own_windows(tmp_path, family, max_len, overlap):
    theirs = loaded(family)(
        [each["question"] for each in RECORDS],
        [each["context"] for each in RECORDS],
        truncation="only_second",
        max_length=max_len,
        stride=overlap,
        return_overflowing_tokens=True,
        padding="max_length",
    )
    expected = {key: theirs[key] for key in loaded(family).model_input_names}
    spans = []
    for row, number in enumerate(theirs["overflow_to_sample_mapping"]):
        span = [None]
        for answer in RECORDS[number]["answers"]:
            edges = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
            span = [theirs.char_to_token(row, at, sequence_index=1) for at in edges]
        spans.append([0, 0] if None in span else span)
    expected["start_positions"], expected["end_positions"] = map(list, zip(*spans, strict=True))
    assert len(spans) > 2 * len(RECORDS)

    layout = Pad(max_len, batch_size=4, overlap=overlap, pad_to_multiple_of=max_len)
    stream = windows(make_corpus(tmp_path, family=family), layout)
    batches = list(stream)
    assert len(batches) == len(stream) == -(-len(spans) // 4)
    assert {batch["input_ids"].shape for batch in batches} == {(4, max_len)}
    ours = {key: torch.cat([batch[key] for batch in batches])[: len(spans)].tolist() for key in batches[0]}
    assert ours == expected
    assert ("token_type_ids" in ours) == (family == "bert")
    assert [answer.text for answer in best_answers(stream, perfect(stream), null_threshold=-1e-6)] == TEXTS


def test_only_a_window_with_the_whole_answer_points_at_it(tmp_path):
    context = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
    source = make_corpus(tmp_path, [record("a", "five six seven eight", context, "which")])
    [batch] = windows(source, Pad(10, batch_size=8, overlap=3))
    rows = zip(batch["input_ids"], batch["start_positions"], batch["end_positions"], strict=True)
    found = [loaded("bert").decode(ids[start : end + 1]) for ids, start, end in rows]
    assert found == ["[CLS]", "five six seven eight", "[CLS]", "[CLS]"]
    for layout in (Pad(10, batch_size=8, overlap=1), Pad(8, batch_size=8, overflow="truncate")):
        with pytest.warns(UserWarning, match="whole in no window"):
            assert not next(iter(windows(source, layout)))["end_positions"].any()


@pytest.mark.parametrize(("question", "overlap"), [(11, 128), (11, 114), (125, 0), (200, 0)])
def test_a_question_that_leaves_no_room_is_refused(tmp_path, question, overlap):
    source = make_corpus(tmp_path, [record("a", "b", "b " * 157, "a " * question)])
    with pytest.raises(UsageError, match="room"):
        len(windows(source, Pad(128, batch_size=2, overlap=overlap)))


def test_odd_questions_can_be_left_out_without_longer_rows(tmp_path):
    sizes = [3, 200, 3, 100]
    source = make_corpus(
        tmp_path, [record(f"{at}", "b", "b " * 157, "a " * size) for at, size in enumerate(sizes)]
    )
    layout = Pad(128, batch_size=2, overlap=32)
    with pytest.raises(
        UsageError, match=r"2 documents have .*select\(exclude=\[1, 3\]\).* rows of 236 tokens"
    ):
        len(windows(source, layout))
    assert {
        piece.document for batch in windows(source.select(exclude=[1, 3]), layout) for piece in batch.pieces
    } == {0, 2}
    assert len(windows(source, Pad(236, batch_size=2, overlap=32)))


def test_a_stream_that_cannot_work_is_refused(tmp_path, corpus):
    plain = build([{"text": "a"}], tmp_path, tokenizer=resolved("bert"), workers=1)
    for source, layout, message in [
        (plain, Pad(64, batch_size=2), 'kind="qa"'),
        (corpus, Pack(64, batch_size=2), "Use Pad or Bucket"),
        (corpus, Pad(64, batch_size=2, padding_side="left"), "padding_side"),
    ]:
        with pytest.raises(UsageError, match=message):
            windows(source, layout)


def test_rows_that_fill_a_batch_do_not_change_the_loss(corpus):
    model = tiny_bert()
    [plain], [filled] = (
        windows(corpus, Pad(48, batch_size=32, overlap=8, pad_to_multiple_of=m)) for m in (1, 48)
    )
    assert len(plain["input_ids"]) == plain.num_labels == filled.num_labels < len(filled["input_ids"])
    torch.testing.assert_close(model(**filled).loss, model(**plain).loss)


@pytest.mark.parametrize("multiple", [8, 48])
def test_a_rank_with_no_window_learns_nothing(tmp_path, multiple):
    source, model = make_corpus(tmp_path, RECORDS[-1:]), tiny_bert()
    layout = Pad(48, batch_size=2, pad_to_multiple_of=multiple)
    batches = [batch for rank in (0, 1) for batch in windows(source, layout, dp_rank=rank, dp_world_size=2)]
    [filler] = [batch for batch in batches if not batch.num_labels]
    loss = model(**filler).loss
    loss.backward()
    assert not any(weight.grad.any() for weight in model.parameters())
    assert loss == 0 and (multiple != 48 or filler["input_ids"].shape == (2, 48))


def test_answers_come_back_in_order_from_shuffled_buckets_and_workers(corpus):
    stream = windows(corpus, Bucket(40, batch_size=3, overlap=10), shuffle=True)
    answers = best_answers(stream, perfect(stream.loader(2)), null_threshold=0.0)
    assert [(each.id, each.text) for each in answers] == [
        (given["id"], text) for given, text in zip(RECORDS, TEXTS, strict=True)
    ]
    assert answers[1].start == CONTEXT.index("Hà Nội")


def test_the_answer_is_the_best_short_span_of_the_context(corpus):
    stream, generator = windows(corpus, Pad(40, batch_size=3, overlap=10)), torch.Generator().manual_seed(0)
    predictions = [
        (batch, *torch.randn(2, *batch["input_ids"].shape, generator=generator)) for batch in stream
    ]
    spans = [[] for _ in RECORDS]
    for batch, starts, ends in predictions:
        for piece in batch.pieces:
            columns, shift = corpus.columns(piece.document), piece.offset - piece.column
            inside = batch["token_type_ids"][piece.row].nonzero().flatten().tolist()[:-1]
            spans[piece.document] += [
                (
                    float(starts[piece.row, first] + ends[piece.row, last]),
                    columns["context"][
                        columns["char_start"][first + shift] : columns["char_stop"][last + shift]
                    ],
                )
                for first in inside
                for last in inside
                if 0 <= last - first < 5
            ]
    answers = best_answers(stream, predictions, max_answer_tokens=5)
    assert [each.text for each in answers] == [max(each)[1] for each in spans]
    assert [each.score for each in answers] == pytest.approx([max(each)[0] for each in spans])


def test_missing_or_misshapen_logits_are_refused(corpus):
    stream = windows(corpus, Pad(40, batch_size=1, overlap=10))
    predictions = list(perfect(stream))
    for absent in (1, len(predictions) - 1):
        with pytest.raises(UsageError, match="have no logits"):
            best_answers(stream, predictions[:absent] + predictions[absent + 1 :])
    with pytest.raises(UsageError, match="logits of that shape"):
        best_answers(stream, [(batch, starts[:, :5], ends) for batch, starts, ends in predictions])


def test_each_rank_gets_every_answer(corpus):
    def answers():
        stream = windows(corpus, Pad(40, batch_size=3, overlap=10), shuffle=True)
        return [each.text for each in best_answers(stream, perfect(stream), null_threshold=0)]

    assert on_ranks(2, answers) == [TEXTS] * 2


def test_a_context_longer_than_a_block(tmp_path):
    context = "a " * 32_760 + "the needle is right here" + " b" * 500
    source = make_corpus(tmp_path, [RECORDS[-1], record("long", "needle is right here", context), RECORDS[0]])
    stream = windows(source, Pad(256, batch_size=32, overlap=128), shuffle=True)
    answers = best_answers(stream, perfect(stream))
    assert [(each.id, each.text) for each in answers] == [
        ("short", "Genève"),
        ("long", "needle is right here"),
        ("first", "À Zürich"),
    ]


def nested(records):
    paragraphs = [
        {"context": each["context"], "qas": [{key: each[key] for key in ("id", "question", "answers")}]}
        for each in records
    ]
    return {"version": "v2.0", "data": [{"title": "Summers", "paragraphs": paragraphs}]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("flat.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("nested.json", json.dumps(nested(RECORDS))),
        ("indented.json", json.dumps(nested(RECORDS), indent=2)),
    ],
    ids=["flat", "nested", "indented"],
)
def test_flat_and_nested_files_give_the_same_corpus(tmp_path, corpus, name, text):
    (tmp_path / name).write_text(text)
    assert make_corpus(tmp_path / "out", tmp_path / name).fingerprint == corpus.fingerprint
    with pytest.raises(DataError, match='kind="qa"'):
        build(tmp_path / name, tmp_path / "plain", tokenizer=resolved("bert"), workers=1)


def test_a_wrong_offset_names_its_line_or_is_skipped(tmp_path):
    shifted = record("bad", "Kraków") | {"context": " " + CONTEXT}
    path = tmp_path / "translated.jsonl"
    path.write_text("\n".join(map(json.dumps, [RECORDS[0], shifted, RECORDS[1]])))
    with pytest.raises(DataError, match=r"translated.jsonl line 2: the answer 'Kraków'.*on_error=.skip."):
        make_corpus(tmp_path / "out", path)
    with pytest.warns(UserWarning, match="skipped"):
        kept = build(
            path, tmp_path / "out", tokenizer=resolved("bert"), kind="qa", on_error="skip", workers=1
        )
    assert [kept.columns(number)["id"] for number in range(len(kept))] == ["first", "middle"]


def test_the_example_learns_to_answer(tmp_path):
    tiny_bert().save_pretrained(tmp_path / "model")
    loaded("bert").save_pretrained(tmp_path / "model")
    (tmp_path / "train.json").write_text(json.dumps(nested([RECORDS[0], RECORDS[1], RECORDS[4]])))
    options = ["--model", tmp_path / "model", "--max-len", 48, "--epochs", 60, "--learning-rate", 0.005]
    assert run_example("qa", tmp_path / "train.json", *options).endswith("exact match: 3 of 3\n")
