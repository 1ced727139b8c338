"""SQuAD's records become the tokenizer's pairs, with the answer's tokens and the context's offsets."""

import json

import pytest

from support.vocabularies import loaded, resolved, rows_of
from tokenfeed.tools.records import make_encoder

CONTEXT = "Le café 🙂 de Zürich a ouvert en 1923, près du lac."


def record(*texts, **changes):
    answers = {"text": list(texts), "answer_start": [CONTEXT.index(text) for text in texts]}
    return {"id": "q", "question": "Où?", "context": CONTEXT, "answers": answers} | changes


def encode(records, family="bert"):
    return make_encoder(resolved(family), kind="qa").encode(records)


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama"])
@pytest.mark.parametrize("answer", ["Le", "🙂 de Zürich", " 1923", "lac."])
def test_a_document_is_the_tokenizers_pair_and_its_span_is_the_answer(family, answer):
    documents = encode([record(answer, "café")], family).documents
    pair = loaded(family)("Où?", CONTEXT)
    assert rows_of(documents) == [pair.input_ids]
    parts = pair.sequence_ids()
    assert (documents.prefix[0], documents.suffix[0]) == (parts.index(1), parts[::-1].index(1))
    values = {name: column[0] for name, column in documents.document_columns.items()}
    first = documents.token_columns["char_start"][values["answer_start"]]
    stop = documents.token_columns["char_stop"][values["answer_stop"] - 1]
    assert CONTEXT[first:stop].strip() == answer.strip()
    assert (values["id"], values["context"], json.loads(values["answers"])) == (
        "q",
        CONTEXT,
        [answer, "café"],
    )


def test_every_way_to_write_answers():
    at = CONTEXT.index("1923")
    answered = [record("1923"), record(answers=[{"text": "1923", "answer_start": at}], id=7)]
    unanswered = [record(), record(answers=[], is_impossible=True), record(answers=None, id=None)]
    encoded = encode([*answered, *unanswered])
    values = encoded.documents.document_columns
    position = loaded("bert")("Où?", CONTEXT).char_to_token(at, sequence_index=1)
    assert values["answer_start"].tolist() == [position] * 2 + [0] * 3
    assert values["answer_stop"].tolist() == [position + 1] * 2 + [0] * 3
    assert values["id"].tolist() == ["q", "7", "q", "q", ""]
    assert encoded.noted == {"has no answer": 3, "unknown tokens": 5}  # BERT has no token for the emoji.


@pytest.mark.parametrize(
    ("changes", "reason", "message"),
    [
        ({"answers": [{"text": "café", "answer_start": 4}]}, "answer offset", "'afé ' there, and it is at 3"),
        ({"answers": [{"text": "thé", "answer_start": 3}]}, "answer offset", "does not hold it"),
        ({"answers": [{"text": "lac", "answer_start": -4}]}, "answer offset", "answer_start -4"),
        ({"answers": [{"text": "lac", "answer_start": 2**70}]}, "answer offset", "is not at"),
        ({"answers": {"text": ["Le", "lac"], "answer_start": [0, 0]}}, "answer offset", "'lac'"),
        (
            {"context": "a\u200b", "answers": [{"text": "\u200b", "answer_start": 1}]},
            "answer offset",
            "no token",
        ),
        ({"answers": {"text": ["Le"], "answer_start": []}}, "wrong shape", '"answer_start"'),
        ({"answers": [{"text": "Le", "answer_start": "n/a"}]}, "wrong shape", "whole number"),
        ({"answers": [{"text": "Le", "answer_start": 0.5}]}, "wrong shape", "whole number"),
        ({"answers": ["Le"]}, "wrong shape", '"answers"'),
        ({"answers": None, "answer": "Le"}, "missing field", 'no "answers" field'),
        ({"question": None}, "missing field", 'no "question" field'),
        ({"context": 12}, "wrong shape", '"context"'),
        ({"question": "\ud800"}, "lone surrogate", "surrogate"),
        ({"id": "\ud800"}, "lone surrogate", "surrogate"),
    ],
)
def test_a_bad_record_is_named_and_the_next_is_stored(changes, reason, message):
    encoded = encode([record(**changes), record("Le")])
    [(index, found_reason, found_message)] = encoded.bad
    assert (index, found_reason, encoded.documents.lines.tolist()) == (0, reason, [1])
    assert message in found_message


def test_an_empty_question_or_context_is_skipped():
    encoded = encode([record(question=" "), record(context="")])
    assert (encoded.skipped, len(encoded.documents)) == ([(0, "empty"), (1, "empty")], 0)


def test_a_nested_file_gives_one_record_for_each_question_and_each_broken_part():
    encoder = make_encoder(resolved("bert"), kind="qa")
    questions = [{"id": name, "question": "Où?", "answers": []} for name in "abc"]
    paragraphs = [{"context": "one", "qas": questions[:2]}, {"context": "two", "qas": [questions[2], 5]}]
    records = encoder.expand({"version": "2", "data": [{"paragraphs": paragraphs}, {"title": "Nothing"}]})
    encoded = encoder.encode(records)
    values = encoded.documents.document_columns
    assert (values["id"].tolist(), values["context"].tolist()) == (["a", "b", "c"], ["one", "one", "two"])
    assert [index for index, _, _ in encoded.bad] == [3, 4]
    hashes = encoded.documents.hashes
    assert hashes[0] == hashes[1] != hashes[2]
    assert encoder.expand(record(data=[1])) is None
