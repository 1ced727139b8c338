"""Classes, tags, targets, spans and preferences in a `Trainer`: on three ranks, and without labels."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch.utils._pytree import tree_leaves

from support import trainer_jobs
from support.chats import user
from support.hf_trainer import CountByBatch, count_labels
from support.hf_trainer import make_trainer as plain_trainer
from support.torchrun import torchrun
from support.trainer_jobs import JOBS, LAYOUTS, LINES, generate, make_model, make_trainer, pair_loss, small
from support.training import assert_same_training, causal_model, causal_stream, mean_loss, plain_loop
from support.vocabularies import loaded
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import Concat, Pad, SpanCorruption, TokenStream, in_input_order
from tokenfeed.tools import build

PAD = Pad(32, batch_size=2, overflow="truncate")


@pytest.fixture(scope="module")
def folder(data):
    with FileLock(data / "supervised.lock"):
        if not (data / "supervised").exists():
            trainer_jobs.write_corpora(data / "supervised")
    return data / "supervised"


@pytest.fixture(scope="module")
def ranks(folder):
    """What each of three ranks got. One launch serves all test processes."""
    with FileLock(folder / "job.lock"):
        if not (record := folder / "job.pickle").exists():
            end = torchrun(trainer_jobs.__file__, folder, processes=3, imports="support.trainer_jobs")
            record.write_bytes(pickle.dumps(end))
    statuses, output = pickle.loads(record.read_bytes())
    assert statuses == [0], output
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(3)]


def logits_of(model, batch):
    return model(**batch).logits.detach()


def loss_of(job):
    def over_pairs(model, batches):
        total = sum(pair_loss(model(**batch).logits, batch) * batch.num_labels for batch in batches)
        return total / sum(batch.num_labels for batch in batches)

    return over_pairs if job.corpus == "pairs" else mean_loss


def numbers(value):
    return [np.asarray(leaf)[np.asarray(leaf) != -100] for leaf in tree_leaves(value)]


@pytest.mark.heavy
@pytest.mark.parametrize("name", JOBS)
def test_three_ranks_evaluate_and_predict_what_one_plain_loop_does(folder, ranks, name):
    job = JOBS[name]
    stream, model = job.stream(folder), make_model(job.corpus).eval()
    batches = list(stream)
    outputs = [small(logits_of(model, batch), batch["labels"]) for batch in batches]
    expected = in_input_order(stream, zip(batches, outputs, strict=True))
    assert [result.line for result in expected] == LINES
    rows = [np.unique(batch.pieces.row) for batch in batches]
    counts = [
        trainer_jobs.metrics(
            type("Found", (), {"predictions": output.numpy()[own], "label_ids": batch["labels"].numpy()[own]})
        )
        for batch, output, own in zip(batches, outputs, rows, strict=True)
    ]
    for metrics, predicted, _, _ in (rank[name] for rank in ranks):
        assert metrics["eval_loss"] == pytest.approx(loss_of(job)(model, batches).item(), rel=1e-4)
        # The last steps can split a packed row among ranks.
        for key in ["labels", "products"] + ["rows"] * (not job.layout.packed):
            assert metrics[f"eval_{key}"] == pytest.approx(sum(each[key] for each in counts), rel=1e-3)
        assert [result[1:] for result in predicted] == [result[1:] for result in expected]
        for found, wanted in zip(predicted, expected, strict=True):
            torch.testing.assert_close(numbers(found.value), numbers(wanted.value), atol=1e-4, rtol=0)


@pytest.mark.heavy
@pytest.mark.parametrize("name", JOBS)
def test_three_ranks_accumulate_like_one_plain_loop_and_log_each_source(folder, ranks, name):
    job = JOBS[name]
    streams = [job.stream(folder, dp_rank=rank, dp_world_size=3) for rank in range(3)]
    batches = list(itertools.chain(*zip(*streams, strict=True)))
    assert "fillers" not in name or not len(batches[-1].pieces)
    updates = [
        [each for each in batches[at : at + 6] if len(each.pieces)] for at in range(0, len(batches), 6)
    ]
    expected = plain_loop(make_model(job.corpus), updates, loss=loss_of(job))
    for _, _, run, history in (rank[name] for rank in ranks):
        assert_same_training(run, expected)
        first, *_, last = [entry for entry in history if "loss" in entry] * 2
        names = [f"{source}-{job.corpus}" for source in range(2)]
        consumed = streams[0].consumed(streams[0].summary().batches, epoch=0)
        assert [last[f"tokens/{name}"] for name in names] == [source.tokens for source in consumed]
        losses = [first.get(f"loss/{name}") for name in names]
        if job.corpus in ("numbers", "several", "pairs"):
            assert losses == [None, None]
        else:
            sources = torch.cat([batch.source_ids[batch["labels"] != -100] for batch in updates[0]])
            assert np.mean([losses[source] for source in sources]) == pytest.approx(first["loss"], abs=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("layout", LAYOUTS)
def test_three_ranks_generate_what_each_line_does_alone(folder, ranks, layout):
    model, corpus = make_model("targets").eval(), Corpus(folder / "targets")
    alone = TokenStream(corpus, LAYOUTS["fillers"], shuffle=False)
    options = {"max_new_tokens": 3, "no_repeat_ngram_size": 1}
    expected = [
        model.generate(batch["input_ids"][:, : batch["attention_mask"].sum()], **options) for batch in alone
    ]
    assert len({str(ids) for ids in expected}) > 1
    for metrics, generated in (rank[f"generated-targets-{layout}"] for rank in ranks):
        assert [line for line, _ in generated] == LINES
        assert [ids.tolist() for _, ids in generated] == [ids[0].tolist() for ids in expected]
        assert metrics["test_rows"] == len(LINES)
        assert metrics["test_loss"] == pytest.approx(mean_loss(model, list(alone)).item(), rel=1e-4)


def test_a_preferences_predictions_are_all_chosen_rows_and_then_all_rejected(folder, tmp_path):
    stream = TokenStream(folder / "pairs", LAYOUTS["one-shape"])
    layout = Pad(32, batch_size=13, pad_to_multiple_of=32, overflow="drop")
    [whole] = TokenStream(folder / "pairs", layout, shuffle=False)
    trainer = plain_trainer(tmp_path, model := make_model("pairs"), stream)
    output = trainer.predict(stream)
    assert output.label_ids.tolist() == whole["labels"].tolist()
    assert output.metrics["test_loss"] == pytest.approx(model(**whole).loss.item())
    with pytest.raises(UsageError, match="would learn the rejected replies too"):
        trainer.run()


def test_spans_of_joined_texts_train_and_evaluate_but_belong_to_no_one_line(folder, tmp_path):
    layout = Concat(32, batch_size=2, isolate=False)
    stream, model = TokenStream(folder / "texts", layout, objective=SpanCorruption()), make_model("texts")
    trainer = plain_trainer(tmp_path, make_model("texts"), stream, gradient_accumulation_steps=2)
    assert_same_training(trainer.run(), plain_loop(model, stream, 1, 2))
    output = trainer.predict(stream)
    stream.set_epoch(0)
    assert output.metrics["test_loss"] == pytest.approx(mean_loss(model, list(stream)).item(), rel=1e-4)
    with pytest.raises(UsageError, match="share one target"):
        in_input_order(stream, output)


@pytest.mark.parametrize("name", ["targets-uneven", "pairs-uneven"])
def test_an_epoch_is_one_pass_over_the_records_that_are_not_dropped(folder, name):
    stream = JOBS[name].stream(folder)
    trainer = make_trainer(folder, JOBS[name], stream)
    trainer.run()
    last = [entry for entry in trainer.state.log_history if "loss" in entry][-1]
    logged = [value for key, value in last.items() if key.startswith("passes/")]
    assert logged == pytest.approx([1, 1]) == [each.passes for each in stream.consumed(len(stream), epoch=0)]


def test_the_log_counts_targets_whose_labels_a_map_hides(folder):
    def hide_first(batch):
        batch["labels"][:, 0] = -100

    job = JOBS["targets-uneven"]
    trainer = make_trainer(folder, job, stream := job.stream(folder).map(hide_first))
    trainer.run()
    last = [entry for entry in trainer.state.log_history if "loss" in entry][-1]
    logged = [value for key, value in last.items() if key.startswith("tokens/")]
    assert logged == [each.tokens for each in stream.consumed(len(stream), epoch=0)]


def some_unlabelled(tmp_path, folder, name, labelled):
    """The first five records of a corpus, of which only those lines keep their label or target."""
    tokenizer, options, record = trainer_jobs.CORPORA[name]
    keys = ["text", "words"]
    records = [{k: v for k, v in record(n).items() if k in keys or n in labelled} for n in range(1, 6)]
    if name in ("classes", "several", "tags"):
        options = options | {"label_names": Corpus(folder / name).label_names}
    corpus = build(records, tmp_path / "corpus", tokenizer=loaded(tokenizer), workers=1, **options)
    return TokenStream(corpus, PAD, shuffle=False)


@pytest.mark.parametrize("name", ["classes", "numbers", "tags", "targets"])
def test_records_without_labels_are_predicted_and_not_trained_on(folder, tmp_path, name):
    stream, model = some_unlabelled(tmp_path, folder, name, ()), make_model(name)
    trainer = plain_trainer(tmp_path, model, stream, {"compute_metrics": count_labels})
    with pytest.raises(UsageError, match=r"no labels to train on.*No record"):
        trainer.run()
    if name == "targets":
        metrics, results = generate(tmp_path, stream)
    else:
        output = trainer.predict(stream)
        metrics, results = (
            output.metrics,
            [(each.line, each.value) for each in in_input_order(stream, output)],
        )
    assert [line for line, _ in results] == [1, 2, 4, 5]
    assert metrics.keys().isdisjoint({"test_loss", "test_rows"})


@pytest.mark.parametrize("by_batch", [False, True])
@pytest.mark.parametrize("name", ["classes", "numbers", "several", "targets"])
def test_a_record_without_a_label_is_predicted_and_not_scored(folder, tmp_path, name, by_batch):
    stream = some_unlabelled(tmp_path, folder, name, (1, 2, 3, 5))
    parts = {"compute_metrics": CountByBatch() if by_batch else count_labels}
    output = plain_trainer(tmp_path, make_model(name), parts=parts, batch_eval_metrics=by_batch).predict(
        stream
    )
    assert (len(output.label_ids), output.metrics["test_rows"]) == (4, 3)
    assert np.isfinite(output.metrics["test_loss"])


def test_no_objective_and_bare_prompts_are_not_trained_on(data, tmp_path):
    with pytest.raises(UsageError, match="It has objective=None"):
        plain_trainer(tmp_path, causal_model(), causal_stream(data, objective=None)).run()
    options = {"tokenizer": loaded("llama"), "kind": "chat", "add_generation_prompt": True, "workers": 1}
    prompts = TokenStream(build([{"messages": [user("Hi")]}], tmp_path / "prompts", **options), PAD)
    with pytest.raises(UsageError, match="without add_generation_prompt=True"):
        plain_trainer(tmp_path, causal_model(pad_token_id=prompts.pad_id), prompts).run()


def test_labels_that_a_map_adds_are_trained_on(data, tmp_path):
    stream = TokenStream(data / "ten", PAD, objective=None).map(
        lambda batch: batch | {"labels": batch["input_ids"]}
    )
    assert len(plain_trainer(tmp_path, causal_model(), stream).run().losses) == 5


def test_other_classes_for_evaluation_are_refused_before_the_first_step(folder, tmp_path):
    records = [{"text": "fox", "label": label} for label in "acd"]
    other = TokenStream(
        build(records, tmp_path / "other", tokenizer=loaded("bert"), kind="classify", workers=1), PAD
    )
    stream = TokenStream(folder / "classes", PAD)
    trainer = plain_trainer(tmp_path, make_model("classes"), stream, {"eval_dataset": {"named": other}})
    for action in trainer.run, lambda: trainer.predict(other):
        with pytest.raises(UsageError, match=r"\['a', 'c', 'd'\].*label_names=train.label_names"):
            action()
    assert trainer.batches == []


def test_label_smoothing_gives_an_encoder_decoder_its_decoders_inputs(folder):
    job = JOBS["targets-one-shape"]
    stream, model = job.stream(folder), make_model("targets")
    batch = stream.batch_at(0)
    logits = logits_of(model, batch).transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, batch["labels"], label_smoothing=0.2).item()
    run = make_trainer(folder, job, stream, label_smoothing_factor=0.2, max_steps=1).run()
    assert run.losses == pytest.approx([expected], abs=1e-3)
