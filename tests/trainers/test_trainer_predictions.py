"""What `predict` returns joins to the lines of the input."""

import pickle

import numpy as np
import pytest
import torch

from support.families import tiny_model
from support.hf_trainer import make_trainer
from support.training import DOCUMENTS, causal_model, causal_stream
from support.vocabularies import loaded
from tokenfeed.shards import UsageError
from tokenfeed.stream import (
    Bucket,
    Concat,
    ExtractiveQA,
    Pack,
    Pad,
    TokenStream,
    best_answers,
    in_input_order,
)
from tokenfeed.tools import build


@pytest.mark.parametrize("concat", [True, False])
@pytest.mark.parametrize(
    "layout",
    [Bucket(16, max_tokens=40), Pad(16, batch_size=4, pad_to_multiple_of=16), Pack(16, batch_size=4)],
    ids=str,
)
def test_each_line_gets_the_logits_that_it_has_alone(data, tmp_path, layout, concat):
    model, stream = causal_model(), TokenStream(data / "ten", layout, objective=None)
    output = make_trainer(tmp_path, model, eval_do_concat_batches=concat).predict(stream)
    results = in_input_order(stream, pickle.loads(pickle.dumps(output)))
    for result, ids in zip(results, DOCUMENTS["ten"], strict=True):
        alone = model(torch.tensor([ids])).logits[0].detach()
        np.testing.assert_allclose(result.value[: result.length], alone, atol=1e-4)


def test_other_arrays_by_row_join_in_place_of_the_predictions(data, tmp_path):
    stream = TokenStream(data / "ten", Concat(16, batch_size=2, isolate=False))
    predictions, label_ids, _ = output = make_trainer(tmp_path, causal_model()).predict(stream)
    results = in_input_order(stream, output._replace(predictions=(predictions.argmax(-1), label_ids)))
    assert [id_ for result in results for id_ in result.value[1]] == sum(DOCUMENTS["ten"], [])  # noqa: RUF017


def test_an_output_of_something_else_is_refused(data, tmp_path):
    stream, trainer = causal_stream(data), make_trainer(tmp_path, causal_model())
    with pytest.raises(UsageError, match=r"trainer\.predict\(stream\)"):
        in_input_order(stream, trainer.predict([{"input_ids": [5, 6]}]))
    with pytest.raises(UsageError, match="results for 10 pieces, and the stream has 36"):
        in_input_order(stream, trainer.predict(TokenStream(data / "ten", stream.layout)))


@pytest.mark.parametrize("view", [False, True])
def test_a_trainers_answers_are_those_of_a_plain_loop(tmp_path, view):
    words = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
    records = [
        {"id": str(n), "question": "Which?", "context": " ".join((words * 4)[n : 2 + 4 * n])}
        | {"answers": {"text": [words[n]], "answer_start": [0]}}
        for n in range(9)
    ]
    corpus = build(records, tmp_path / "qa", tokenizer=loaded("bert"), kind="qa", workers=1)
    chosen = [1, 4, 5, 8] if view else range(9)
    layout = Bucket(24, batch_size=3, overlap=4)
    stream = TokenStream(corpus.select(documents=chosen), layout, objective=ExtractiveQA())
    model = tiny_model("bert", "QuestionAnswering", vocab_size=30522, pad_token_id=0)
    output = make_trainer(tmp_path, model).predict(stream)
    expected = best_answers(stream, [(batch, *model(**batch)[1:]) for batch in stream])
    assert [answer.id for answer in expected] == list(map(str, chosen))
    assert best_answers(stream, output) == expected
    with pytest.raises(UsageError, match="the start and the end logits"):
        best_answers(stream, output._replace(predictions=output.predictions[0]))
