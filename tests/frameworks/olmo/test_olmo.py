import itertools
import json
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from olmo_core.data.utils import get_document_lengths, get_labels
from olmo_core.nn.attention.backend import TorchAttentionBackend
from olmo_core.nn.attention.recurrent import NemotronMamba2Mixer
from olmo_core.nn.rope import ComplexRotaryEmbedding
from olmo_core.train import Duration
from olmo_core.train.callbacks import BatchSizeSchedulerCallback
from olmo_core.train.train_module import OLMoDDPTrainModule, TransformerPipelineTrainModule

from support import olmo
from support.corpora import EOS
from support.manual import run_docstring, run_page
from support.olmo import GLOBAL_BATCH, fit, train_module
from support.pretraining import PACK, STREAMS, WIDTH, Row, epochs_of, rows_in, rows_of
from support.torchrun import torchrun
from tokenfeed.shards import UsageError
from tokenfeed.stream import Concat, Mix, Pack, TokenStream
from tokenfeed.stream.adapters import olmo as adapter
from tokenfeed.stream.adapters.olmo import OLMoDataLoader

EMPTY = Row([EOS] * WIDTH, [-100] * WIDTH, [WIDTH], [False] * WIDTH)


def stand_in(kind=None, **settings):
    """What the loader reads of a train module. Those with parallelism need CUDA."""
    usual = {"dp_process_group": None, "max_sequence_length": WIDTH, "label_ignore_index": -100}
    usual |= {"model_parts": [torch.nn.Identity()], "rank_microbatch_size": 2 * WIDTH, "cp_enabled": False}
    return mock.Mock(kind, **usual | settings) if kind else SimpleNamespace(**usual | settings)


def loader_of(stream, rank=0, ranks=1, tokens=GLOBAL_BATCH, longest=WIDTH, **options):
    module = stand_in(max_sequence_length=longest)
    with mock.patch.multiple(adapter, get_rank=lambda _: rank, get_world_size=lambda _: ranks):
        return OLMoDataLoader(stream, module, global_batch_size=tokens, **options)


def plain(batch):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


def whole_epoch(loader, epoch=None):
    loader.reshuffle(epoch)
    batches = [plain(batch) for batch in loader]
    assert loader.total_batches == loader.batches_processed
    loader.reset()
    return batches


def trained(steps):
    """The rows of a record that have labels."""
    return [[ids, labels] for step in steps for ids, labels in step if set(labels) != {-100}]


def labelled(rows):
    return trained([[(row.ids, row.labels) for row in rows]])


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize(("ranks", "joined"), [(1, 1), (1, 4), (3, 2)])
def test_each_rank_gets_its_rows_of_the_stream_in_full_batches(corpora, name, ranks, joined):
    for rank in range(ranks):
        loader = loader_of(STREAMS[name](corpora), rank, ranks, ranks * joined * 2 * WIDTH)
        for epoch in epochs_of(name):
            rows = rows_in(STREAMS[name](corpora, dp_rank=rank, dp_world_size=ranks), epoch)
            rows += [EMPTY] * (-len(rows) % (2 * joined))
            assert len(loader) == loader.batches_in_epoch(epoch + 1) == len(rows) // (2 * joined)
            batches = whole_epoch(loader)
            found = {key: [row for batch in batches for row in batch[key]] for key in batches[0]}
            assert found.pop("input_ids") == [row.ids for row in rows]
            assert found.pop("labels") == [row.labels for row in rows]
            assert found.pop("instance_mask") == [any(row.real) for row in rows]
            if name != "across":
                assert [[n for n in row if n] for row in found.pop("doc_lens")] == [r.spans for r in rows]
                assert found.pop("max_doc_lens") == [max(row.spans) for row in rows]
            assert found == {}


def test_labels_and_lengths_are_those_that_olmo_core_would_find(corpora):
    across, apart = (whole_epoch(loader_of(STREAMS[name](corpora)))[0] for name in ("across", "concat"))
    assert across["labels"] == get_labels({"input_ids": torch.tensor(across["input_ids"])}).tolist()
    for ids, lengths in zip(apart["input_ids"], apart["doc_lens"], strict=True):
        assert [n for n in lengths if n] == get_document_lengths(torch.tensor(ids), EOS).tolist()


def test_the_loss_of_a_packed_batch_is_that_of_its_documents_alone(corpora):
    stream, module = STREAMS["aligned"](corpora), train_module()
    loader = loader_of(stream)
    loader.reshuffle(1)
    alone = 0
    for batch in stream.loader().steps(4):
        for piece in batch.pieces:
            ids = batch["input_ids"][None, piece.row, piece.column : piece.column + piece.length]
            alone += module.model(ids, labels=get_labels({"input_ids": ids}), loss_reduction="sum").loss
    packed = module.model(**next(iter(loader)), loss_reduction="sum").loss
    assert packed.item() == pytest.approx(alone.item(), rel=2e-6)


def test_a_filler_gives_zero_gradients_and_not_nan(corpora):
    loaders = [loader_of(STREAMS["few"](corpora), rank, 3, 6 * WIDTH) for rank in range(3)]
    for loader in loaders:
        loader.reshuffle(1)
    (filler,) = [batch for loader in loaders for batch in loader if (batch["labels"] == -100).all()]
    module = train_module()
    with mock.patch.object(module, "record_metric"):
        module.train_batch(filler, dry_run=True)
    assert all((each.grad == 0).all() for each in module.model.parameters())


@pytest.mark.parametrize("name", ["pack", "unshuffled", "dropped", "forked", "mixture"])
def test_a_state_from_any_step_goes_on_as_the_trainer_would(corpora, name):
    """The trainer saves after a step, or after it has closed an epoch."""
    loader, run, saved, last = loader_of(STREAMS[name](corpora)), [], [], len(epochs_of(name))
    saved.append((0, 1, loader.state_dict(), len(loader)))
    for epoch in range(1, last + 1):
        loader.reshuffle(epoch)
        for batch in loader:
            run.append(plain(batch))
            saved.append((len(run), epoch, loader.state_dict(), len(loader)))
        loader.reset()
        saved.append((len(run), epoch + 1, loader.state_dict(), len(loader)))
    for step, epoch, state, length in saved:
        resumed = loader_of(STREAMS[name](corpora))
        resumed.load_state_dict(json.loads(json.dumps(state)))
        resumed.get_mock_batch()
        assert len(resumed) == length
        assert [each for e in range(epoch, last + 1) for each in whole_epoch(resumed, e)] == run[step:]


def test_workers_change_no_batch(corpora):
    stream = STREAMS["pack"](corpora)
    assert whole_epoch(loader_of(stream, num_workers=2)) == whole_epoch(loader_of(stream))


@pytest.fixture(scope="module")
def unbroken(corpora, tmp_path_factory):
    return fit(STREAMS["pack"](corpora), tmp_path_factory.mktemp("unbroken"), Duration.epochs(2))


def test_the_trainer_trains_on_every_row_of_each_epoch_in_order(corpora, unbroken):
    (trainer, record), stream = unbroken, STREAMS["pack"](corpora)
    assert len(stream) % 4, "The last step is meant to be short."
    assert trained(record.steps) == labelled(rows_in(stream, 0) + rows_in(stream, 1))
    assert trainer.global_step == trainer.max_steps == 2 * math.ceil(len(stream) / 4)
    assert len(record.losses) == trainer.global_step and all(map(math.isfinite, record.losses))


def test_a_run_that_is_stopped_and_resumed_ends_with_the_same_weights(corpora, unbroken, tmp_path):
    (expected, whole), steps = unbroken, []
    for stop in (3, len(whole.steps) // 2, None):
        trainer, record = fit(STREAMS["pack"](corpora), tmp_path, Duration.epochs(2), stop=stop)
        steps += record.steps
    assert steps == whole.steps
    models = (each.train_module.model.state_dict() for each in (trainer, expected))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_a_run_goes_from_one_rank_to_two_and_back(corpora, unbroken, tmp_path):
    whole, stream = unbroken[1], STREAMS["pack"](corpora)
    end = len(whole.steps) // 2
    _, first = fit(stream, tmp_path, Duration.epochs(2), stop=3)
    statuses, output = torchrun(olmo.__file__, corpora, tmp_path, end + 2, processes=2)
    assert statuses == [0], output
    _, last = fit(stream, tmp_path, Duration.epochs(2))

    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]
    # A step's four batches of two rows went to the ranks in turn.
    middle = [[*a[:2], *b[:2], *a[2:], *b[2:]] for a, b in zip(ranks[0][0], ranks[1][0], strict=True)]
    steps = first.steps + middle + last.steps
    assert steps[: end - 2] == whole.steps[: end - 2] and steps[end:] == whole.steps[end:]
    # Two ranks split the epoch's last batches between them.
    assert sorted(trained(steps[end - 2 : end])) == sorted(trained(whole.steps[end - 2 : end]))
    assert len(ranks[0][1]) == len(middle) and all(map(math.isfinite, ranks[0][1]))


@pytest.mark.parametrize("every", [1000, 1], ids=["saved after the epoch", "saved after its last step"])
def test_a_finished_mixture_goes_on_with_a_fork_to_longer_rows(corpora, tmp_path, every):
    first = TokenStream(Mix({corpora / "web": 1}, tokens=400), PACK)
    trainer, _ = fit(first, tmp_path, Duration.epochs(1), every=every)
    state, longer = trainer.data_loader.state_dict()["stream"], Pack(2 * WIDTH, batch_size=1)
    stream = first.fork(state, source=Mix({corpora / "code": 1}, tokens=600), layout=longer)
    rest = [row for at in range(len(first), len(stream)) for row in rows_of(stream.batch_at(at))]
    steps = Duration.steps(trainer.global_step + math.ceil(len(rest) / 4))
    _, one = fit(stream, tmp_path, steps, width=2 * WIDTH, stop=trainer.global_step + 1)
    _, others = fit(stream, tmp_path, steps, width=2 * WIDTH)
    assert trained(one.steps + others.steps) == labelled(rest)


def test_an_edited_script_resumes_with_the_steps_that_are_left(corpora, tmp_path):
    first, longer = TokenStream(corpora / "web", PACK), Pack(2 * WIDTH, batch_size=1)
    trainer, _ = fit(first, tmp_path, Duration.epochs(1), stop=2)
    state = trainer.data_loader.state_dict()["stream"]
    forked = first.fork(state, layout=longer)
    rest = [row for at in range(state["position"], len(forked)) for row in rows_of(forked.batch_at(at))]
    edited = TokenStream(corpora / "web", longer, on_change="fork")
    trainer, record = fit(edited, tmp_path, Duration.epochs(1), width=2 * WIDTH)
    assert trained(record.steps) == labelled(rest)
    assert trainer.global_step == trainer.data_loader.batches_in_epoch(1)


def test_a_fork_changes_the_shape_between_two_steps_of_a_run(corpora, tmp_path):
    stream = STREAMS["pack"](corpora).fork(8, layout=Pack(2 * WIDTH, batch_size=2))
    trainer, record = fit(stream, tmp_path, Duration.epochs(1), width=2 * WIDTH)
    assert trained(record.steps) == labelled(rows_in(stream))
    assert trainer.data_loader.batches_in_epoch(1) == len(record.steps)


def test_the_trainers_own_batch_size_schedule_repeats_and_loses_nothing(corpora, tmp_path):
    stream, sizes = STREAMS["pack"](corpora), [GLOBAL_BATCH // 2, GLOBAL_BATCH]
    steps = []
    for stop in (6, None):
        ramp = BatchSizeSchedulerCallback(batch_sizes=sizes, schedule=[Duration.steps(0), Duration.steps(4)])
        steps += fit(stream, tmp_path, Duration.epochs(1), tokens=sizes[0], stop=stop, ramp=ramp)[1].steps
    assert [len(step) for step in steps] == [4] * 4 + [8] * (len(steps) - 4)
    assert trained(steps) == labelled(rows_in(stream))


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ({"tokens": 300}, r"Use global_batch_size=256\.", {"tokens": 256}),
        ({"tokens": 96, "ranks": 3}, "global_batch_size=192, or batch_size=1 ", {"tokens": 192, "ranks": 3}),
        ({"longest": 16}, "Use max_sequence_length=32, or seq_len=16", {"longest": 32}),
    ],
)
def test_a_size_that_disagrees_is_refused_with_one_that_works(corpora, wrong, advice, right):
    with pytest.raises(UsageError, match=advice):
        loader_of(STREAMS["pack"](corpora), **wrong)
    assert whole_epoch(loader_of(STREAMS["pack"](corpora), **right))


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"at": 9, "layout": Pack(WIDTH // 2, batch_size=4)}, "Fork at position 8 or 12"),
        ({"at": 9, "epoch": 1, "layout": Concat(WIDTH, batch_size=2, isolate=False)}, "position 8 or 12"),
    ],
)
def test_a_fork_to_another_kind_of_batch_inside_a_step_is_refused_at_once(corpora, change, advice):
    with pytest.raises(UsageError, match=advice):
        loader_of(STREAMS["pack"](corpora).fork(**change)).get_mock_batch()


def test_a_layout_that_does_not_fit_is_refused_until_the_run_has_left_it(corpora):
    first = TokenStream(corpora / "web", Pack(WIDTH, batch_size=3))
    stream, before = first.fork(4, layout=PACK), loader_of(first, tokens=6 * WIDTH)
    with pytest.raises(UsageError, match="lasts until the fork at position 4 of epoch 0"):
        loader_of(stream).get_mock_batch()
    before.reshuffle(1)
    steps = [plain(batch) for batch in itertools.islice(before, 2)]
    after = loader_of(stream)
    after.load_state_dict(before.state_dict())
    rows = [ids for batch in steps + whole_epoch(after, 1) for ids in batch["input_ids"]]
    assert [ids for ids in rows if ids != EMPTY.ids] == [r.ids for r in rows_in(stream) if r.ids != EMPTY.ids]


def test_a_second_epoch_of_a_mixture_is_refused_before_the_first_step(corpora, tmp_path):
    with pytest.raises(UsageError, match="A mixture is one epoch"):
        fit(STREAMS["mixture"](corpora), tmp_path, Duration.epochs(2))
    assert not list(tmp_path.glob("step*"))


def test_a_state_of_other_data_or_of_another_loader_is_refused(corpora):
    loader = loader_of(STREAMS["pack"](corpora, seed=0))
    with pytest.raises(UsageError, match="seed was 1"):
        loader.load_state_dict(loader_of(STREAMS["pack"](corpora, seed=1)).state_dict())
    with pytest.raises(UsageError, match="load_trainer_state=False"):
        loader.load_state_dict({"dataset_fingerprint": "", "tokens_processed": 0, "epoch": 1})


def test_the_pipeline_train_module_needs_drop_last(corpora):
    module = stand_in(TransformerPipelineTrainModule)
    with pytest.raises(UsageError, match="drop_last=True"):
        OLMoDataLoader(STREAMS["pack"](corpora), module, global_batch_size=GLOBAL_BATCH)
    batches = whole_epoch(OLMoDataLoader(STREAMS["dropped"](corpora), module, global_batch_size=GLOBAL_BATCH))
    assert all(any(batch["instance_mask"]) for batch in batches)
    unlabelled = STREAMS["dropped"](corpora).map(lambda batch: batch | {"labels": batch["labels"] * 0 - 100})
    with pytest.raises(UsageError, match="gives this rank none"):
        whole_epoch(OLMoDataLoader(unlabelled, module, global_batch_size=GLOBAL_BATCH))


def with_mamba():
    mixer = NemotronMamba2Mixer.__new__(NemotronMamba2Mixer)
    torch.nn.Module.__init__(mixer)
    return stand_in(model_parts=[torch.nn.Sequential(mixer)])


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        (lambda: train_module(backend=TorchAttentionBackend), "Use a flash attention back end", train_module),
        (lambda: stand_in(model_parts=[ComplexRotaryEmbedding(head_size=8)]), "the default RoPE", stand_in),
        (with_mamba, "NemotronMamba2Mixer does not take them", stand_in),
        (
            lambda: stand_in(OLMoDDPTrainModule, pp_enabled=True),
            "Use no pipeline parallelism",
            lambda: stand_in(OLMoDDPTrainModule, pp_enabled=False),
        ),
        (
            lambda: stand_in(cp_enabled=True),
            f"Use rank_microbatch_size={WIDTH},",
            lambda: stand_in(cp_enabled=True, rank_microbatch_size=WIDTH),
        ),
    ],
)
def test_a_set_up_that_cannot_keep_documents_apart_is_refused_with_its_cures(corpora, wrong, advice, right):
    with pytest.raises(UsageError, match=f"{advice}.*isolate=False"):
        OLMoDataLoader(STREAMS["pack"](corpora), wrong(), global_batch_size=GLOBAL_BATCH)
    for name, module in ("pack", right()), ("across", wrong()):
        assert OLMoDataLoader(STREAMS[name](corpora), module, global_batch_size=GLOBAL_BATCH).get_mock_batch()


def test_a_state_has_these_keys_in_every_release(corpora):
    assert list(loader_of(STREAMS["pack"](corpora)).state_dict()) == [
        "stream",
        "epoch",
        "lead",
        "tokens_processed",
    ]


def test_the_examples_run(example_folder):
    run_docstring(OLMoDataLoader)
    with mock.patch("gc.collect"):
        run_page("frameworks.md", "olmo")
