"""`stream.map` and `batch.generator`: changed batches keep every promise."""

import copy
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from support.batches import drop_labels, plain, plains, rank_streams
from support.hf_trainer import make_trainer
from support.training import (
    PACK,
    assert_same_training,
    causal_model,
    causal_stream,
    masked_model,
    masked_stream,
    plain_loop,
    write_corpora,
)
from support.vocabularies import resolved
from tokenfeed.shards import UsageError
from tokenfeed.stream import Batch, CausalLM, ExtractiveQA, Mix, Pack, Pad, TokenStream, batch_size_ramp
from tokenfeed.tools import build


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_corpora(folder := tmp_path_factory.mktemp("map"))
    return folder


def by_hand(batches):
    for batch in batches:
        drop_labels(batch)
        batch.num_labels = int((batch["labels"][:, 1:] != -100).sum())
        yield batch


def test_a_generator_depends_on_the_seed_the_epoch_and_the_position_alone(data):
    def seeds(stream, epoch=0):
        stream.set_epoch(epoch)
        return [batch.to("cpu").generator().initial_seed() for batch in stream]

    found = seeds(causal_stream(data))
    assert found[:2] == [4524695833935243220, 1991108270457080183]
    assert len({*found, *seeds(causal_stream(data), 1), *seeds(causal_stream(data, seed=1))}) == 30
    assert seeds(causal_stream(data, dp_rank=1, dp_world_size=2)) == found[1::2]
    assert seeds(causal_stream(data).fork(4, objective=CausalLM(shift=True))) == found
    batch = pickle.loads(pickle.dumps(causal_stream(data).batch_at(3)))
    assert [batch.generator().initial_seed() for _ in range(2)] == [found[3]] * 2


def test_every_way_to_get_a_batch_passes_it_through_the_function(data):
    stream = causal_stream(data)
    before, mapped = plains(stream.loader()), stream.map(drop_labels)
    expected = plains(by_hand(causal_stream(data).loader()))
    assert expected != before == plains(stream)
    assert len(mapped) == len(mapped.loader()) == len(stream)
    assert plains(mapped.loader()) == expected
    assert plains(mapped.batch_at(at, epoch=0) for at in range(len(stream))) == expected
    mapped.set_epoch(0)
    assert plains(mapped) == expected
    assert plains(copy.deepcopy(mapped)) == plains(pickle.loads(pickle.dumps(mapped))) == expected
    assert plains(DataLoader(stream.map(lambda batch: drop_labels(batch)), None, num_workers=2)) == expected


@pytest.mark.parametrize("start", ["fork", "forkserver"])
@pytest.mark.usefixtures("forkserver")
def test_a_loader_with_workers_takes_a_lambda_and_resumes_from_the_unmapped_state(data, start):
    stream, seen = causal_stream(data), []
    first = stream.loader()
    list(first.steps(7))
    mapped = stream.map(lambda batch: seen.append(batch.position)).map(drop_labels)
    loader = mapped.loader(1, multiprocessing_context=start, persistent_workers=True)
    loader.load_state_dict(first.state_dict())
    assert plains(loader.steps(5)) == plains(by_hand(first.steps(5)))
    assert seen == [7, 8, 9, 0, 1] and loader.state_dict() == first.state_dict()


def test_the_spawned_workers_of_a_plain_dataloader_run_a_named_function(data, forkserver):
    mapped = causal_stream(data).map(Batch.copy).map(drop_labels)
    loader = DataLoader(mapped, None, num_workers=1, multiprocessing_context=forkserver)
    assert plains(loader) == plains(by_hand(causal_stream(data)))


def test_maps_run_in_order_and_a_plain_dict_gets_the_attributes(data):
    counts = []

    def only_two_columns(batch):
        return {key: batch[key][:, :2] for key in ("input_ids", "labels")}

    mapped = causal_stream(data).map(only_two_columns).map(lambda batch: counts.append(batch.num_labels))
    batch, whole = mapped.batch_at(4, epoch=3), causal_stream(data).batch_at(4, epoch=3)
    assert type(batch) is Batch and list(batch) == ["input_ids", "labels"]
    assert counts == [batch.num_labels] == [int((whole["labels"][:, 1] != -100).sum())]
    assert (batch.epoch, batch.position, batch.pieces.tolist()) == (3, 4, whole.pieces.tolist())
    assert batch.to("cpu").source_ids.equal(whole.source_ids)
    renamed = causal_stream(data).map(lambda batch: {"x": batch["input_ids"], "y": batch["labels"]})
    assert renamed.batch_at(4, epoch=3).num_labels == whole.num_labels


def test_a_function_that_changes_nothing_changes_no_count_also_of_fillers(data, tmp_path):
    def made(kind, record, **options):
        corpus = build([record] * 2, tmp_path / kind, tokenizer=resolved("trained"), kind=kind, workers=1)
        return rank_streams(corpus, Pad(32, batch_size=2), 3, **options)

    answers = {"text": ["text"], "answer_start": [4]}
    streams = [
        *rank_streams(data / "ten", PACK, 12),
        *rank_streams(data / "ten", Pad(16, batch_size=2), 12, objective=CausalLM(shift=True)),
        TokenStream(data / "ten", PACK, objective=None),
        *made("qa", {"question": "Of?", "context": "the text", "answers": answers}, objective=ExtractiveQA()),
        *made("classify", {"text": "the text", "label": "a"}),
        *made("tag", {"text": ["the", "text"], "label": ["a", "b"]}),
        *made("seq2seq", {"text": "the text", "target": "its width"}),
        *made("preference", {"prompt": "the text", "chosen": " is wide", "rejected": " is not"}),
        masked_stream(data),
    ]
    for stream in streams:
        assert plain(next(iter(stream.map(dict)))) == plain(next(iter(stream)))


@pytest.mark.parametrize(("stream", "model"), [(causal_stream, causal_model), (masked_stream, masked_model)])
def test_a_batch_that_loses_its_labels_has_a_loss_of_zero(data, stream, model):
    batch = stream(data).map(lambda batch: batch | {"labels": batch["labels"].fill_(-100)}).batch_at(0)
    assert batch.num_labels == 0 and model()(**batch).loss.item() == 0


def test_a_batch_that_gains_labels_has_their_mean_loss(data):
    *_, filler = rank_streams(data / "ten", PACK, 12)
    assert "num_items_in_batch" in next(iter(filler))
    batch = next(iter(filler.map(lambda batch: batch | {"labels": batch["input_ids"]})))
    assert batch.num_labels == 2 * 15 and "num_items_in_batch" not in batch


def test_a_context_shard_keeps_its_own_pieces_and_count(data):
    stream = TokenStream(data / "small", Pack(16, batch_size=2, align=4))
    mapped = stream.map(lambda batch: batch.context_shard(1, 2))
    assert plains(mapped) == plains(batch.context_shard(1, 2) for batch in stream)


def test_forks_and_schedules_keep_the_function(data):
    def forked(stream):
        return stream.fork(6, layout=Pad(16, batch_size=3)).fork(2, source=Mix({data / "ten": 1}, tokens=300))

    stream = causal_stream(data)
    expected = plains(by_hand(forked(stream)))
    assert plains(forked(stream.map(drop_labels))) == plains(forked(stream).map(drop_labels)) == expected
    assert plains(forked(stream.fork(4, seed=1).map(drop_labels))) == expected
    ramped = batch_size_ramp(stream.map(drop_labels), {100: 3})
    assert plains(ramped) == plains(by_hand(batch_size_ramp(stream, {100: 3})))


def test_a_mapped_stream_starts_at_its_parents_epoch_and_then_has_its_own(data):
    stream = causal_stream(data)
    stream.set_epoch(2)
    mapped = stream.map(dict)
    stream.set_epoch(5)
    assert next(iter(mapped)).epoch == 2


def test_a_function_that_fails_ends_no_epoch_and_loses_no_batch(data):
    with pytest.raises(UsageError, match="takes a function of one batch"):
        causal_stream(data).map(None)
    with pytest.raises(UsageError, match="returned a tuple"):
        causal_stream(data).map(lambda batch: (batch["input_ids"], batch["labels"])).batch_at(0)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(causal_stream(data).map(lambda batch: next(iter(()))))
    divisors = iter([1, 0, 1, 1])
    loop = causal_stream(data).map(lambda batch: {"x": 1 / next(divisors)}).loader().steps(3)
    assert next(loop).position == 0
    with pytest.raises(ZeroDivisionError):
        next(loop)
    assert [batch.position for batch in loop] == [1, 2]


def test_trainer_weighs_the_loss_by_the_new_labels_and_resumes(data, tmp_path):
    def stream():
        return TokenStream([data / "small", data / "ten"], PACK).map(lambda batch: drop_labels(batch))

    expected = plain_loop(causal_model(), stream(), accumulation=2)
    settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 4}
    assert_same_training(make_trainer(tmp_path, causal_model(), stream(), **settings).run(), expected)
    resumed = make_trainer(tmp_path, causal_model(), stream(), **settings).run(tmp_path / "checkpoint-4")
    assert_same_training(resumed, expected)


@pytest.mark.heavy
def test_accelerate_and_lightning_get_the_changed_batches(data, tmp_path):
    import lightning
    from accelerate import Accelerator

    from tokenfeed.stream.adapters import TokenStreamDataModule, prepare

    def stream():
        return causal_stream(data).map(lambda batch: drop_labels(batch))

    expected, seen = plains(by_hand(causal_stream(data))), []
    assert plains(prepare(Accelerator(cpu=True), stream().loader())) == expected

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            seen.append(batch)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(Module(), TokenStreamDataModule(stream()))
    assert plains(seen) == expected
