"""`TokenStreamTrainer` gives a model what it needs to keep documents apart, or refuses the set-up."""

import json

import numpy as np
import pytest
import torch
from accelerate import ParallelismConfig

from support.batches import plains
from support.families import tiny_model
from support.flash import flash_attention
from support.hf_trainer import arguments, make_trainer
from support.training import (
    PACK,
    assert_same_training,
    causal_model,
    causal_stream,
    masked_model,
    mean_loss,
    plain_loop,
)
from tokenfeed.shards import UsageError
from tokenfeed.stream import CausalLM, Concat, MaskedLM, Pad, TokenStream
from tokenfeed.stream.adapters import TokenStreamTrainer


@pytest.mark.parametrize(
    ("make_model", "corpus", "objective"),
    [(causal_model, "small", CausalLM()), (masked_model, "wrapped", MaskedLM(0.3))],
)
def test_flash_attention_trains_and_evaluates_like_plain_attention(
    data, tmp_path, make_model, corpus, objective
):
    stream, reference = TokenStream(data / corpus, PACK, objective=objective), make_model()
    expected = plain_loop(reference, stream, 1, 2)
    loss = mean_loss(reference, list(stream)).item()
    with flash_attention(make_model()) as model:
        trainer = make_trainer(tmp_path, model, stream, gradient_accumulation_steps=2)
        assert_same_training(trainer.run(), expected)
        assert trainer.evaluate(stream)["eval_loss"] == pytest.approx(loss, abs=1e-4)


def test_flash_keys_come_with_the_packed_batches_between_two_forks(data, tmp_path):
    padded = Pad(16, batch_size=2)
    stream = TokenStream(data / "small", padded).fork(3, layout=PACK).fork(7, layout=padded)
    with flash_attention(causal_model()) as model:
        run = make_trainer(tmp_path, model, stream, gradient_accumulation_steps=2).run()
    assert_same_training(run, plain_loop(causal_model(), stream, 1, 2))


def test_the_objective_before_a_fork_is_checked_too(data, tmp_path):
    stream = TokenStream(data / "wrapped", PACK, objective=MaskedLM()).fork(2, objective=CausalLM())
    with pytest.raises(UsageError, match="predicts the next token, not a masked one"):
        make_trainer(tmp_path, causal_model(pad_token_id=1), stream, max_steps=1).run()


def test_flash_attention_predicts_like_plain_attention_without_an_objective(data, tmp_path):
    stream = causal_stream(data, objective=None)
    expected = make_trainer(tmp_path, causal_model()).predict(stream).predictions
    with flash_attention(causal_model()) as model:
        found = make_trainer(tmp_path, model).predict(stream).predictions
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_model_that_takes_no_flash_keys_is_given_none(data, tmp_path):
    class Fixed(type(causal_model())):
        def forward(self, input_ids, position_ids, labels, use_cache):
            return super().forward(input_ids, position_ids=position_ids, labels=labels, use_cache=use_cache)

    with flash_attention(Fixed(causal_model().config)) as model:
        with pytest.raises(UsageError, match="use batch_size=1"):
            make_trainer(tmp_path, model, causal_stream(data), max_steps=2).run()
        one_row = TokenStream(data / "small", Concat(16, batch_size=1))
        assert len(make_trainer(tmp_path, model, one_row, max_steps=2).run().losses) == 2


@pytest.mark.parametrize("turned_off", ["check_model", "check_streams"])
def test_a_model_inside_a_users_module_is_refused_unless_checks_are_turned_off(data, tmp_path, turned_off):
    class Mine(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny_model("bloom", "CausalLM", pad_token_id=0)

        def forward(self, input_ids, labels, **others):
            return self.inner(input_ids, labels=labels, **others)

    with pytest.warns(match="bloom lets them"), pytest.raises(UsageError, match="bloom lets them"):
        make_trainer(tmp_path, Mine(), causal_stream(data), max_steps=1).run()
    stream = causal_stream(data, check_model=turned_off != "check_model")
    trainer = make_trainer(tmp_path, Mine(), stream, max_steps=1)
    trainer.check_streams = turned_off != "check_streams"
    assert len(trainer.run().losses) == 1


def test_shifted_targets_turn_the_cache_off_and_need_a_loss_of_ones_own(data, tmp_path):
    class Shifted(TokenStreamTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            targets = inputs.pop("targets")
            return torch.nn.functional.cross_entropy(model(**inputs).logits.transpose(1, 2), targets)

    stream = causal_stream(data, objective=CausalLM(shift=True))
    trainer = Shifted(causal_model(), arguments(tmp_path, max_steps=1, use_cache=True), train_dataset=stream)
    expected = trainer.compute_loss(causal_model(use_cache=False), stream.batch_at(0)).item()
    assert trainer.train().training_loss == pytest.approx(expected)
    with pytest.raises(UsageError, match="Leave out shift=True"):
        make_trainer(tmp_path, causal_model(), stream).run()


def test_a_run_resumes_with_flash_keys_turned_on(data, tmp_path):
    whole = make_trainer(
        tmp_path, causal_model(), causal_stream(data), save_strategy="steps", save_steps=7
    ).run()
    assert json.loads((tmp_path / "checkpoint-7/loader_state.json").read_text())["objective"] == "CausalLM()"
    keyed = causal_stream(data, objective=CausalLM(flash_keys=True))
    resumed = make_trainer(tmp_path, causal_model(), keyed).run(tmp_path / "checkpoint-7")
    assert plains(resumed.batches) == plains(keyed)[7:]
    assert_same_training(resumed, whole)


def parallel(trainer, **sizes):
    """The Trainer as the first process of a group sees it."""
    trainer.accelerator.state.parallelism_config = ParallelismConfig(**sizes)
    return trainer


@pytest.mark.parametrize("layout", [PACK, Concat(16, batch_size=2)], ids=str)
def test_context_parallelism_is_refused_where_documents_must_stay_apart(data, tmp_path, layout):
    stream = TokenStream(data / "small", layout)
    trainer = parallel(make_trainer(tmp_path, causal_model(), stream), cp_size=2)
    for action in trainer.run, lambda: trainer.evaluate(stream):
        with pytest.raises(UsageError, match="isolate=False"):
            action()


def test_context_parallelism_weighs_each_part_of_a_row_by_its_labels(data, tmp_path, monkeypatch):
    # With no layers, half a row gives the same logits as it does within the whole row.
    model = causal_model(num_hidden_layers=0)
    stream = TokenStream(data / "ten", Pad(32, batch_size=4, pad_to_multiple_of=32))
    trainer = parallel(make_trainer(tmp_path, model, stream), cp_size=4)
    monkeypatch.setattr(type(trainer.args), "world_size", 4)
    trainer.current_gradient_accumulation_steps = 1
    batch = stream.batch_at(0)
    _, shifted = trainer._prepare_context_parallel_inputs(model, batch.copy())
    losses = []
    for start in range(0, 32, 8):
        part = shifted.copy()
        part.update({key: grid[:, start : start + 8].contiguous() for key, grid in shifted.items()})
        losses.append(trainer.compute_loss(model, part, num_items_in_batch=batch.num_labels).item())
    assert losses[2:] == [0, 0]
    assert np.mean(losses) == pytest.approx(model(**batch).loss.item())


def test_ulysses_is_refused(data, tmp_path):
    trainer = parallel(make_trainer(tmp_path, causal_model(), causal_stream(data)), sp_size=2)
    with pytest.raises(UsageError, match="sp_size=1"):
        trainer.run()
