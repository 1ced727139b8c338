"""Hugging Face's `Trainer`, in one process."""

import numpy as np
import pytest
import torch
from transformers import Trainer, TrainerCallback
from transformers.modeling_outputs import CausalLMOutput

from support.batches import plains, rejoin
from support.corpora import make_documents, write_corpus
from support.hf_trainer import CountByBatch, arguments, count_labels, make_trainer
from support.training import (
    DOCUMENTS,
    PACK,
    assert_same_training,
    causal_model,
    causal_stream,
    masked_model,
    masked_stream,
    mean_loss,
    ordered_stream,
    plain_loop,
    weights,
)
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Mix, Pack, Pad, TokenStream
from tokenfeed.stream.adapters import TokenStreamMixin, TokenStreamTrainer

SAVING = {"save_strategy": "steps", "save_steps": 1}
#: All that a resume must restore: the optimizer's moments, the schedule and the random state.
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear"}


def mixture(data):
    return TokenStream(Mix({data / "small": 2, data / "hundred": 1}, tokens=300), PACK)


@pytest.mark.parametrize(("accumulation", "workers"), [(1, 0), (3, 2)])
def test_epochs_without_max_steps_train_as_the_plain_loop(data, tmp_path, accumulation, workers):
    settings = {"gradient_accumulation_steps": accumulation, "dataloader_num_workers": workers}
    run = make_trainer(tmp_path, causal_model(), causal_stream(data), num_train_epochs=2, **settings).run()
    expected = plain_loop(causal_model(), causal_stream(data), 2, accumulation)
    assert plains(run.batches) == plains(expected.batches)
    assert rejoin(run.batches[:10]) == rejoin(run.batches[10:]) == DOCUMENTS["small"]
    assert_same_training(run, expected)


@pytest.mark.parametrize("accepts", [True, False])
def test_a_masked_loss_is_not_multiplied_by_the_accumulation(data, tmp_path, accepts):
    trainer = make_trainer(tmp_path, masked_model(), masked_stream(data), gradient_accumulation_steps=4)
    trainer.model_accepts_loss_kwargs = accepts
    assert_same_training(trainer.run(), plain_loop(masked_model(), masked_stream(data), 1, 4))


def test_a_loss_function_gets_the_labels_of_the_whole_step(data, tmp_path):
    def summed(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch

    parts = {"compute_loss_func": summed}
    trainer = make_trainer(
        tmp_path, causal_model(), causal_stream(data), parts, gradient_accumulation_steps=3
    )
    assert_same_training(trainer.run(), plain_loop(causal_model(), causal_stream(data), 1, 3))
    expected = mean_loss(trainer.model, list(ordered_stream(data))).item()
    assert trainer.evaluate(ordered_stream(data))["eval_loss"] == pytest.approx(expected)


def test_a_stream_that_was_left_in_a_later_epoch_still_trains(data, tmp_path):
    stream = causal_stream(data)
    stream.set_epoch(2)
    assert plains(make_trainer(tmp_path, causal_model(), stream).run().batches) == plains(causal_stream(data))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_batch_with_no_label_has_no_loss_and_changes_no_weight(tmp_path, smoothing):
    corpus = write_corpus(tmp_path / "corpus", make_documents([1, 1, 5, 6]))
    stream = TokenStream(corpus, Pad(16, batch_size=2), shuffle=False)
    trainer = make_trainer(tmp_path, causal_model(), stream, max_steps=1, label_smoothing_factor=smoothing)
    run = trainer.run()
    assert run.losses == [0]
    assert torch.equal(run.weights, weights(causal_model()))
    rest = TokenStream(write_corpus(tmp_path / "rest", make_documents([1, 1, 5, 6])[2:]), stream.layout)
    assert trainer.evaluate(stream)["eval_loss"] == pytest.approx(trainer.evaluate(rest)["eval_loss"])


def test_a_plain_module_with_shifted_targets_trains_and_evaluates(data, tmp_path):
    class Bigrams(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table = torch.nn.Sequential(torch.nn.Embedding(1000, 4), torch.nn.Linear(4, 1000))

        def forward(self, input_ids, position_ids, targets):
            logits = self.table(input_ids)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            return CausalLMOutput(loss=loss, logits=logits)

    stream = causal_stream(data, objective=CausalLM(shift=True))
    trainer = make_trainer(
        tmp_path, Bigrams(), stream, gradient_accumulation_steps=3, label_names=["targets"]
    )
    assert_same_training(trainer.run(), plain_loop(Bigrams(), stream, 1, 3))
    assert trainer.evaluate(stream)["eval_loss"] == pytest.approx(
        mean_loss(trainer.model, list(stream)).item()
    )


@pytest.mark.parametrize(("epochs", "batches"), [(0.5, 5), (1.25, 13)])
def test_a_part_of_an_epoch(data, tmp_path, epochs, batches):
    run = make_trainer(tmp_path, causal_model(), causal_stream(data), num_train_epochs=epochs).run()
    assert plains(run.batches) == plains(causal_stream(data).loader().steps(batches))


@pytest.mark.parametrize(
    ("settings", "shuffle", "batches_before"),
    [
        ({"max_steps": 20}, True, {1: 1, 9: 9, 10: 10, 13: 13, 20: 20}),
        ({"num_train_epochs": 2, "gradient_accumulation_steps": 3}, True, {2: 6, 3: 9, 4: 10, 7: 19, 8: 20}),
        ({"num_train_epochs": 2}, False, {4: 4, 10: 10}),
    ],
)
def test_a_resume_has_the_batches_and_losses_of_an_unbroken_run(
    data, tmp_path, settings, shuffle, batches_before
):
    def run(checkpoint=None, **more):
        model, stream = causal_model(dropout=0.3), causal_stream(data, shuffle=shuffle)
        return make_trainer(tmp_path, model, stream, **ADAM, **settings, **more).run(checkpoint)

    whole = run(**SAVING)
    assert len(whole.batches) == 20
    for step, before in batches_before.items():
        resumed = run(tmp_path / f"checkpoint-{step}")
        assert plains(resumed.batches) == plains(whole.batches[before:])
        assert resumed.losses == whole.losses
        assert torch.equal(resumed.weights, whole.weights)


def test_a_resume_reads_no_earlier_batch(data, tmp_path, monkeypatch):
    make_trainer(tmp_path, causal_model(), causal_stream(data), save_strategy="steps", save_steps=7).run()
    made = []
    stream = causal_stream(data).map(lambda batch: made.append(batch.position))
    monkeypatch.setattr(TokenStreamTrainer, "check_streams", False)
    make_trainer(tmp_path, causal_model(), stream).run(tmp_path / "checkpoint-7")
    assert made == [7, 8, 9]


def test_a_checkpoint_between_the_fetch_and_the_update_loses_no_batch(data, tmp_path):
    class SaveEarly(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                trainer._save_checkpoint(trainer.model, None)

    settings = {"gradient_accumulation_steps": 2}
    parts = {"callbacks": [SaveEarly()]}
    trainer = make_trainer(tmp_path, causal_model(), causal_stream(data), parts, **settings)
    whole = trainer.run()
    trainer = make_trainer(tmp_path, causal_model(), causal_stream(data), **settings)
    assert_same_training(trainer.run(tmp_path / "checkpoint-2"), whole)


def test_a_checkpoint_of_another_stream_or_without_a_place_is_refused(data, tmp_path):
    whole = make_trainer(tmp_path, causal_model(), causal_stream(data), max_steps=3, **SAVING).run()
    checkpoint = tmp_path / "checkpoint-3"
    with pytest.raises(UsageError, match="seed was 0 and is now 1"):
        make_trainer(tmp_path, causal_model(), causal_stream(data, seed=1)).run(checkpoint)
    (checkpoint / "loader_state.json").unlink()
    with pytest.raises(UsageError, match="ignore_data_skip=True"):
        make_trainer(tmp_path, causal_model(), causal_stream(data)).run(checkpoint)
    again = make_trainer(tmp_path, causal_model(), causal_stream(data), max_steps=6, ignore_data_skip=True)
    assert plains(again.run(checkpoint).batches) == plains(whole.batches)


def test_a_mixture_trains_resumes_and_ends(data, tmp_path):
    whole = make_trainer(tmp_path, causal_model(), mixture(data), **SAVING).run()
    assert plains(whole.batches) == plains(mixture(data))
    for step in (4, len(whole.batches)):
        resumed = make_trainer(tmp_path, causal_model(), mixture(data)).run(tmp_path / f"checkpoint-{step}")
        assert plains(resumed.batches) == plains(whole.batches[step:])
        assert resumed.losses == whole.losses
    for longer in ({"num_train_epochs": 3}, {"max_steps": len(whole.batches) + 1}):
        with pytest.raises(UsageError, match="Set num_train_epochs=1"):
            make_trainer(tmp_path, causal_model(), mixture(data), **longer).run()


@pytest.mark.parametrize(
    "layout", [Pad(16, batch_size=3), Bucket(16, max_tokens=32), Pack(16, batch_size=4)], ids=str
)
def test_the_evaluation_loss_is_the_mean_over_tokens(data, tmp_path, layout):
    model, documents = causal_model(), [torch.tensor([ids]) for ids in DOCUMENTS["ten"]]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    trainer = make_trainer(tmp_path, model, parts={"compute_metrics": count_labels})
    metrics = trainer.evaluate(TokenStream(data / "ten", layout))
    assert metrics["eval_loss"] == pytest.approx(total / 73)
    assert (metrics["eval_labels"], metrics["eval_rows"]) == (73, 6 if layout.packed else 10)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("labelled", [True, False])
def test_predictions_come_in_corpus_order(data, tmp_path, side, labelled):
    model, layout = causal_model(), Bucket(16, batch_size=3, padding_side=side)
    stream = TokenStream(data / "ten", layout, **{} if labelled else {"objective": None})
    output = make_trainer(tmp_path, model).predict(stream)
    assert (output.label_ids is not None) == ("test_loss" in output.metrics) == labelled
    for logits, ids in zip(output.predictions, DOCUMENTS["ten"], strict=True):
        own = logits[: len(ids)] if side == "right" else logits[-len(ids) :]
        np.testing.assert_allclose(own, model(torch.tensor([ids])).logits[0].detach(), atol=1e-4)


def test_metrics_by_batch_are_finished(data, tmp_path):
    parts = {"compute_metrics": CountByBatch()}
    trainer = make_trainer(tmp_path, causal_model(), parts=parts, batch_eval_metrics=True)
    metrics = trainer.evaluate(ordered_stream(data, batch_size=3))
    assert (metrics["eval_rows"], metrics["eval_labels"]) == (10, 73)


def test_metrics_get_inputs_losses_and_preprocessed_logits(data, tmp_path):
    seen = []
    parts = {
        "compute_metrics": lambda prediction: seen.append(prediction) or {},
        "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
    }
    trainer = make_trainer(tmp_path, causal_model(), parts=parts, include_for_metrics=["inputs", "loss"])
    trainer.evaluate(ordered_stream(data, batch_size=3))
    [prediction] = seen
    assert (prediction.predictions.shape, prediction.losses.shape) == ((10, 16), (10,))
    documents = DOCUMENTS["ten"]
    assert [
        row[: len(ids)].tolist() for row, ids in zip(prediction.inputs, documents, strict=True)
    ] == documents


def test_evaluations_during_training_repeat_their_masks_and_disturb_nothing(data, tmp_path):
    stream = masked_stream(data)
    parts = {"eval_dataset": {"same": stream, "other": masked_stream(data)}}
    settings = {"eval_strategy": "steps", "eval_steps": 11, "num_train_epochs": 2}
    trainer = make_trainer(tmp_path, masked_model(), stream, parts, **settings)
    assert_same_training(trainer.run(), plain_loop(masked_model(), masked_stream(data), 2))
    last = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    expected = mean_loss(trainer.model, list(masked_stream(data))).item()
    assert last["eval_same_loss"] == last["eval_other_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("action", ["train", "evaluate", "predict"])
def test_the_stream_is_checked_against_the_model(data, tmp_path, action):
    stream = causal_stream(data)
    trainer = make_trainer(tmp_path, causal_model(vocab_size=500), stream)
    with pytest.raises(UsageError, match=r"resize_token_embeddings\(1000\)"):
        trainer.run() if action == "train" else getattr(trainer, action)(stream)


def test_the_check_can_be_turned_off(data, tmp_path):
    trainer = make_trainer(tmp_path, causal_model(vocab_size=500), causal_stream(data))
    trainer.check_streams = False
    with pytest.raises(IndexError, match="index out of range in self"):
        trainer.run()


def test_the_mixin_goes_before_another_trainer_and_leaves_other_datasets_alone(data, tmp_path):
    class Mixed(TokenStreamMixin, Trainer):
        pass

    rows = [{"input_ids": ids[:2], "labels": ids[:2]} for ids in DOCUMENTS["ten"]]
    results = []
    for kind in (Mixed, Trainer):
        args = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
        trainer = kind(causal_model(), args, train_dataset=rows)
        results.append((trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]))
    assert results[0] == results[1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("action", ["train", "evaluate"])
def test_the_stock_trainer_says_what_to_write(data, tmp_path, action, workers):
    stream, args = causal_stream(data), arguments(tmp_path, dataloader_num_workers=workers)
    trainer = Trainer(causal_model(), args, train_dataset=stream, eval_dataset=stream)
    with pytest.raises(UsageError, match="TokenStreamTrainer"):
        getattr(trainer, action)()


def test_the_mixin_named_last_says_what_to_write(data, tmp_path):
    class Backwards(Trainer, TokenStreamMixin):
        pass

    with pytest.raises(UsageError, match="name TokenStreamMixin first"):
        Backwards(causal_model(), arguments(tmp_path), train_dataset=causal_stream(data)).train()


def test_settings_that_cannot_hold_are_refused(data, tmp_path):
    with pytest.raises(UsageError, match="the stream itself"):
        make_trainer(tmp_path, causal_model(), causal_stream(data).loader()).run()
    with pytest.raises(UsageError, match="auto_find_batch_size"):
        make_trainer(tmp_path, causal_model(), causal_stream(data), auto_find_batch_size=True).run()
    with pytest.raises(UsageError, match="split among 2 ranks, but the Trainer has 1"):
        make_trainer(tmp_path, causal_model(), causal_stream(data, dp_rank=0, dp_world_size=2)).run()
    trainer = make_trainer(tmp_path, causal_model(), causal_stream(data))
    trainer.args._n_gpu = 2
    with pytest.raises(UsageError, match="torchrun --nproc-per-node 2"):
        trainer.get_train_dataloader()


def test_a_collator_that_would_be_ignored_is_refused(data, tmp_path):
    trainer = TokenStreamTrainer(causal_model(), arguments(tmp_path), data_collator=lambda rows: rows)
    with pytest.raises(UsageError, match=r"data_collator gets no records.*stream\.map"):
        trainer.evaluate(ordered_stream(data))


@pytest.mark.parametrize(
    ("own", "settings", "seed"),
    [(None, {}, 0), (None, {"seed": 7}, 7), (None, {"seed": 7, "data_seed": 42}, 42), (0, {"seed": 7}, 0)],
)
def test_a_stream_with_no_seed_takes_the_trainers(data, tmp_path, own, settings, seed):
    def make(seed):
        return causal_stream(data, seed=seed).fork(2, layout=Pad(16, batch_size=2))

    stream = make(own)
    run = make_trainer(tmp_path, causal_model(), stream, max_steps=4, **settings).run()
    assert plains(run.batches) == plains(make(seed))[:4] == plains(map(stream.batch_at, range(4)))


def test_a_resume_keeps_the_seed_of_its_checkpoint(data, tmp_path):
    whole = make_trainer(tmp_path, causal_model(), causal_stream(data), max_steps=3, seed=7, **SAVING).run()
    resumed = make_trainer(tmp_path, causal_model(), causal_stream(data), max_steps=3, seed=8)
    assert plains(resumed.run(tmp_path / "checkpoint-1").batches) == plains(whole.batches[1:])


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "options"),
    [
        ({"per_device_train_batch_size": 4}, "batch_size=2", {"per_device_train_batch_size": 2}, {}),
        ({"per_device_eval_batch_size": 4}, "batch_size=2", {"per_device_eval_batch_size": 2}, {}),
        ({"dataloader_drop_last": True}, "drop_last=True", {}, {"drop_last": True}),
        ({"data_seed": 3}, "seed=3", {}, {"seed": 3}),
    ],
)
def test_a_setting_that_the_stream_would_ignore_is_refused_before_the_first_step(
    data, tmp_path, wrong, advice, right, options
):
    def make(settings, **options):
        stream = causal_stream(data, **{"seed": 0} | options)
        return make_trainer(
            tmp_path, causal_model(), stream, {"eval_dataset": stream}, max_steps=1, **settings
        )

    with pytest.raises(UsageError, match=advice):
        make(wrong).run()
    assert len(make(wrong | right, **options).run().losses) == 1


def test_each_evaluation_of_a_shuffled_stream_has_the_same_masks(data, tmp_path):
    trainer, stream = make_trainer(tmp_path, masked_model()), masked_stream(data)
    assert trainer.evaluate(stream)["eval_loss"] == trainer.evaluate(stream)["eval_loss"]
