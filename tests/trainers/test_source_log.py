"""The tokens, passes and loss that `TokenStreamTrainer` logs for each source."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from support.batches import plains
from support.corpora import write_corpus
from support.families import tiny_model
from support.hf_trainer import make_trainer
from support.training import DOCUMENTS, PACK, causal_model, causal_stream, masked_model
from tokenfeed.stream import ExtractiveQA, MaskedLM, Mix, Pack, Pad, TokenStream
from tokenfeed.stream.adapters.trainer import source_log
from tokenfeed.tools import build

NAMES = ["0-small", "1-hundred", "2-ten"]


def forked(data):
    first = TokenStream(Mix({data / "small": 2, data / "hundred": 1}, tokens=300), PACK)
    mix = Mix({data / "small": 1, data / "ten": 2}, tokens=250)
    return first.fork(3, source=mix, layout=Pack(32, batch_size=2))


def entries(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def losses_alone(model, batches):
    """Each source's mean loss, from its pieces run one at a time."""
    terms = {}
    for batch in batches:
        for row, column, source, _, _, length in batch.pieces.tolist():
            ids = batch["input_ids"][row, column : column + length]
            found = cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            terms.setdefault(f"loss/{NAMES[source]}", []).extend(found.tolist())
    return {name: sum(own) / len(own) for name, own in terms.items() if own}


def having(entry, start):
    return {name: value for name, value in entry.items() if name.startswith(start)}


def test_each_log_has_what_the_plan_says_and_the_loss_of_each_sources_pieces(data, tmp_path, monkeypatch):
    monkeypatch.setattr(source_log, "_LOGITS_AT_ONCE", 7_000)
    stream = forked(data)
    settings = {"learning_rate": 0.0, "logging_steps": 2, "label_smoothing_factor": 0.1}
    trainer = make_trainer(tmp_path, causal_model(), stream, **settings)
    batches = trainer.run().batches
    assert len(entries(trainer)) == len(stream) // 2 > 2
    for entry in entries(trainer):
        step = entry["step"]
        tokens = [
            sum(int(batch.pieces.length[batch.pieces.source == source].sum()) for batch in batches[:step])
            for source in range(3)
        ]
        assert [entry[f"tokens/{name}"] for name in NAMES] == tokens
        assert tokens == [source.tokens for source in stream.consumed(step)]
        passes = [source.passes for source in stream.consumed(step)]
        assert [entry[f"passes/{name}"] for name in NAMES] == pytest.approx(passes)
        assert having(entry, "loss/") == pytest.approx(losses_alone(trainer.model, batches[step - 2 : step]))


def test_a_resume_logs_as_an_unbroken_run_and_the_log_changes_no_training(data, tmp_path):
    def trainer(**settings):
        stream = TokenStream([data / "small", data / "ten"], Pack(16, batch_size=6))
        return make_trainer(tmp_path, causal_model(dropout=0.3), stream, num_train_epochs=2, **settings)

    # A new trainer seeds the dropout, so each runs before the next is made.
    run = (whole := trainer(save_strategy="steps", save_steps=3)).run()
    (silent := trainer()).log_sources = False
    quiet = silent.run()
    assert (run.losses, plains(run.batches)) == (quiet.losses, plains(quiet.batches))
    assert torch.equal(run.weights, quiet.weights)
    assert not having(entries(silent)[-1], "tokens/")
    (resumed := trainer()).run(tmp_path / "checkpoint-3")
    for ours, theirs in zip(entries(resumed), entries(whole), strict=True):
        assert ours == pytest.approx(theirs)
    assert having(entries(whole)[-1], "passes/") == pytest.approx({"passes/0-small": 2, "passes/1-ten": 2})


@pytest.mark.parametrize("overflow", ["split", "truncate"])
def test_masked_pieces_that_are_cut_count_as_in_the_plan(data, tmp_path, overflow):
    layout = Pad(8, batch_size=9, overflow=overflow)
    stream = TokenStream(Mix({data / "wrapped": 1}), layout, objective=MaskedLM(0.3))
    trainer = make_trainer(tmp_path, masked_model(), stream)
    trainer.run()
    for entry in entries(trainer):
        assert entry["tokens/0-wrapped"] == stream.consumed(entry["step"])[0].tokens
        assert entry["loss/0-wrapped"] == pytest.approx(entry["loss"], abs=1e-4)
    assert entry["passes/0-wrapped"] == pytest.approx(1)


def test_passes_are_the_plans_across_a_fork_that_drops_other_documents(tmp_path):
    documents = [list(range(5, 5 + length)) for length in [4, 7, 12, 30] * 4]
    first = TokenStream(write_corpus(tmp_path / "own", documents), Pad(8, batch_size=2, overflow="drop"))
    stream = first.fork(3, layout=Pad(16, batch_size=2, overflow="drop"))
    trainer = make_trainer(tmp_path, causal_model(), stream)
    trainer.run()
    logged = [entry["passes/0-own"] for entry in entries(trainer)]
    assert logged == pytest.approx([stream.consumed(step + 1)[0].passes for step in range(len(stream))])
    assert logged[-1] == pytest.approx(1)


def test_questions_have_the_loss_of_their_rows(tmp_path):
    answers = {"text": ["Paris"], "answer_start": [3]}
    records = [{"question": "Where?" * n, "context": "In Paris.", "answers": answers} for n in (1, 2, 3)]
    corpus = build(records, tmp_path / "qa", tokenizer="google-bert/bert-base-uncased", kind="qa")
    stream = TokenStream(
        Mix({corpus: 1}), Pad(16, batch_size=2, pad_to_multiple_of=16), objective=ExtractiveQA()
    )
    model = tiny_model("bert", "QuestionAnswering", vocab_size=corpus.tokenizer.size, pad_token_id=0)
    trainer = make_trainer(tmp_path, model, stream)
    losses = trainer.run().losses
    assert [entry["loss/0-qa"] for entry in entries(trainer)] == pytest.approx(losses, abs=1e-4)


def test_a_model_that_returns_no_logits_has_tokens_and_one_corpus_has_nothing(data, tmp_path):
    model = causal_model()
    model.register_forward_hook(lambda _, __, outputs: {"loss": outputs.loss})
    other = write_corpus(tmp_path / "a b", DOCUMENTS["ten"])
    trainer = make_trainer(tmp_path, model, TokenStream([data / "ten", other], PACK), max_steps=1)
    trainer.check_streams = False
    trainer.run()
    expected = ["tokens/0-ten", "passes/0-ten", "tokens/1-a_b", "passes/1-a_b"]
    assert [name for name in entries(trainer)[0] if "/" in name] == expected
    trainer = make_trainer(tmp_path, causal_model(), causal_stream(data), max_steps=1)
    trainer.run()
    assert not [name for name in entries(trainer)[0] if "/" in name]
