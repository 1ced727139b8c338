"""`accelerate`, in one process."""

import sys
from types import SimpleNamespace

import pytest
import torch
from accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    DeepSpeedPlugin,
    DistributedType,
    ParallelismConfig,
)
from accelerate.state import GradientState
from accelerate.utils import deepspeed
from torch.utils.data import DataLoader

from support.batches import plains
from support.families import tiny_model
from support.training import causal_stream
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, Concat, Pack, Pad, TokenStream, adapters


def test_a_prepared_loader_yields_its_epochs_with_their_attributes(data):
    loader = Accelerator(cpu=True).prepare(causal_stream(data).loader())
    assert plains([*loader, *loader]) == plains(causal_stream(data).loader().steps(20))


@pytest.mark.parametrize(("placement", "device"), [(True, "meta"), (False, "cpu")])
def test_batches_arrive_on_the_accelerators_device(data, monkeypatch, placement, device):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    loader = Accelerator(device_placement=placement).prepare(causal_stream(data).loader())
    batch = next(iter(loader))
    assert [batch[key].device.type for key in ("input_ids", "position_ids", "labels")] == [device] * 3


def test_accumulate_takes_a_step_at_the_end_of_each_epoch(data):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), causal_stream(data).loader())
    updates = []
    for epoch in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                if accelerator.sync_gradients:
                    updates.append((epoch, batch.position))
    assert updates == [(0, 3), (0, 7), (0, 9), (1, 3), (1, 7), (1, 9)]


@pytest.mark.parametrize("way", ["default", "stateful", "registered"])
@pytest.mark.parametrize("stop", [4, 10, 13])
def test_load_state_goes_on_at_the_next_batch(data, tmp_path, way, stop):
    def prepare():
        config = DataLoaderConfiguration(use_stateful_dataloader=way == "stateful")
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        loader = accelerator.prepare(causal_stream(data).loader())
        if way == "registered":
            accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = prepare()
    seen = list(loader.steps(stop))
    accelerator.save_state(tmp_path)
    accelerator, loader = prepare()
    accelerator.load_state(tmp_path)
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        seen += loader
    assert plains(seen) == plains(causal_stream(data).loader().steps(20))


def test_a_checkpoint_without_the_loaders_place_does_not_start_it_again(data, tmp_path):
    accelerator = Accelerator(cpu=True)
    accelerator.save_state(tmp_path)
    loader = accelerator.prepare(causal_stream(data).loader())
    accelerator.load_state(tmp_path)
    loader.set_epoch(loader.epoch)
    with pytest.raises(UsageError, match=r"place in the data is unknown.*loader\.seek"):
        list(loader)
    loader.seek(4)
    assert plains(loader) == plains(causal_stream(data))[4:]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dispatch", [None, False])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_plain_dataloader_says_what_to_write(data, batch_size, dispatch, workers):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
    with pytest.raises(UsageError, match=r"accelerator\.prepare\(stream\.loader\(\)\)"):
        list(accelerator.prepare(DataLoader(causal_stream(data), batch_size, num_workers=workers)))


def test_skip_first_batches_says_what_to_write(data):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(causal_stream(data).loader())
    with pytest.raises(UsageError, match="load_state puts a prepared loader"):
        list(accelerator.skip_first_batches(loader, 3))


def test_a_stream_that_finds_more_ranks_than_the_accelerator_is_refused(data, monkeypatch):
    accelerator = Accelerator(cpu=True)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="split among 2 ranks, but the Accelerator has 1"):
        accelerator.prepare(causal_stream(data).loader())


@pytest.fixture(params=["explicit", "accelerator"])
def prepare(request):
    """Both ways in."""
    return adapters.prepare if request.param == "explicit" else Accelerator.prepare_data_loader


def test_prepare_needs_no_call_stack_and_registers_the_loader(data, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenfeed.stream.loading.adapter.callers", lambda *modules: iter(()))
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    accelerator = Accelerator()
    loader = adapters.prepare(accelerator, causal_stream(data).loader())
    ends = [
        (batch["labels"].device.type, accelerator.gradient_state.end_of_dataloader)
        for batch in loader.steps(13)
    ]
    assert ends == [("meta", False)] * 12 + [("meta", True)]
    assert not accelerator.gradient_state.in_dataloader
    accelerator.save_state(tmp_path)
    loader.set_epoch(5)
    accelerator.load_state(tmp_path, map_location="cpu")
    assert (loader.epoch, loader.position) == (1, 3)


def test_an_accelerate_whose_insides_have_changed_is_named(data, monkeypatch, prepare):
    monkeypatch.delattr(GradientState, "_add_dataloader")
    with pytest.raises(UsageError, match=r"does not work with accelerate 1\.\d+.*_add_dataloader"):
        prepare(Accelerator(cpu=True), causal_stream(data).loader())


def with_deepspeed(monkeypatch, plugin):
    """An accelerator that takes its DeepSpeed path. With no model, that path calls nothing of DeepSpeed."""
    accelerator = Accelerator(cpu=True)
    runtime = SimpleNamespace(lr_schedules=SimpleNamespace(VALID_LR_SCHEDULES=[]))
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(initialize=None, runtime=runtime))
    for name in ("DummyOptim", "DummyScheduler"):
        monkeypatch.setattr(f"accelerate.accelerator.{name}", getattr(deepspeed, name), raising=False)
    monkeypatch.setattr(Accelerator, "distributed_type", DistributedType.DEEPSPEED)
    monkeypatch.setattr(Accelerator, "deepspeed_plugin", plugin)
    return accelerator


@pytest.mark.parametrize(
    ("layout", "given", "expected"),
    [
        (Pack(16, batch_size=3), "auto", 3),
        (Bucket(16, max_tokens=64), "auto", 1),
        (Pack(16, batch_size=3), 8, 8),
    ],
)
def test_deepspeed_gets_its_micro_batch_size_from_the_layout(data, monkeypatch, layout, given, expected):
    plugin, loader = DeepSpeedPlugin(), TokenStream(data / "small", layout).loader()
    assert plugin.is_auto("train_micro_batch_size_per_gpu")
    plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = given
    assert with_deepspeed(monkeypatch, plugin).prepare(loader) is loader
    assert plugin.get_value("train_micro_batch_size_per_gpu") == expected


def test_deepspeed_is_told_each_batch_size_of_a_ramp(data, monkeypatch):
    stream = TokenStream(data / "small", Pack(16, batch_size=1)).fork(2, layout=Pack(16, batch_size=3))
    plugin, told = DeepSpeedPlugin(), []
    accelerator = with_deepspeed(monkeypatch, plugin)
    loader = accelerator.prepare(stream.loader())
    assert plugin.get_value("train_micro_batch_size_per_gpu") == 1
    engine = SimpleNamespace(set_train_micro_batch_size=told.append)
    accelerator.deepspeed_engine_wrapped = SimpleNamespace(engine=engine)
    assert [len(batch["input_ids"]) for batch in loader.steps(4)] == told == [1, 1, 3, 3]


def test_a_prepared_model_that_mixes_documents_is_refused_with_no_check(data):
    accelerator, stream = Accelerator(cpu=True), TokenStream(data / "small", Pack(16, batch_size=2))
    model, loader = accelerator.prepare(tiny_model("bloom", "CausalLM"), stream.loader())
    with pytest.raises(UsageError, match="bloom lets them attend to each other"):
        model(**next(iter(loader)))


def test_deepspeeds_tensor_parallelism_needs_a_dp_rank(data, monkeypatch):
    plugin = DeepSpeedPlugin()
    plugin.deepspeed_config["tensor_parallel"] = {"autotp_size": 2}
    accelerator = with_deepspeed(monkeypatch, plugin)
    monkeypatch.setattr(Accelerator, "num_processes", 4)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(UsageError, match="split among 4 ranks, but the Accelerator has 2"):
        accelerator.prepare_data_loader(causal_stream(data).loader())


@pytest.mark.parametrize(
    ("layout", "sizes", "cure"),
    [
        (Pad(16, batch_size=2), {"sp_size": 2, "sp_backend": "deepspeed"}, "Set sp_size=1"),
        (Pack(16, batch_size=2), {"cp_size": 2}, "isolate=False"),
        (Concat(16, batch_size=2), {"cp_size": 2}, "isolate=False"),
        (Pad(16, batch_size=2, padding_side="left"), {"cp_size": 2}, 'padding_side="right"'),
        (Concat(16, batch_size=2, isolate=False), {"cp_size": 2}, None),
        (Pad(16, batch_size=2), {"cp_size": 2}, None),
    ],
)
def test_splitting_rows_is_refused_where_it_would_be_wrong(data, monkeypatch, prepare, layout, sizes, cure):
    accelerator = Accelerator(cpu=True)
    monkeypatch.setattr(Accelerator, "parallelism_config", ParallelismConfig(**sizes))
    loader = TokenStream(data / "small", layout, dp_rank=0, dp_world_size=1).loader()
    if cure is None:
        assert prepare(accelerator, loader) is loader
    else:
        with pytest.raises(UsageError, match=cure):
            prepare(accelerator, loader)
