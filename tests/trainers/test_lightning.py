"""Lightning, in one process."""

import itertools
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.strategies import DeepSpeedStrategy

from support.batches import plains, rejoin
from support.families import tiny_model
from support.lightning_module import Module, fit, saver
from support.training import (
    DOCUMENTS,
    PACK,
    assert_same_training,
    causal_model,
    causal_stream,
    plain_loop,
)
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.stream import Mix, Pack, Pad, TokenStream, adapters


def short_loader(data, **options):
    """Four batches an epoch."""
    return TokenStream(data / "ten", Pad(16, batch_size=3), **options).loader()


@pytest.mark.parametrize(
    ("workers", "settings"), [(0, {}), (2, {}), (0, {"reload_dataloaders_every_n_epochs": 1})]
)
def test_fit_over_epochs_trains_as_the_plain_loop(data, workers, settings):
    run = fit(causal_stream(data).loader(workers), max_epochs=3, **settings)
    expected = plain_loop(causal_model(), causal_stream(data), 3)
    assert plains(run.batches) == plains(expected.batches)
    assert_same_training(run, expected)


@pytest.mark.parametrize(
    ("end", "shuffle"),
    [({"max_epochs": 3}, True), ({"max_steps": 12}, True), ({"max_steps": 12}, False)],
    ids=str,
)
@pytest.mark.parametrize(
    ("when", "settings", "steps"),
    [
        ({"every_n_train_steps": 1}, {}, [1, 3, 4, 5, 8, 11, 12]),
        ({"every_n_train_steps": 1}, {"val_check_interval": 2}, [1, 2, 4, 6, 8]),
        ({}, {}, [4, 8, 12]),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 2}, [2, 4, 6, 8, 12]),
    ],
    ids=["after_a_batch", "before_a_validation", "after_an_epoch", "after_a_validation"],
)
def test_a_resume_has_the_batches_and_losses_of_an_unbroken_run(
    data, tmp_path, when, settings, steps, end, shuffle
):
    def run(**options):
        validation = short_loader(data) if settings else None
        return fit(short_loader(data, shuffle=shuffle), validation, **end, **settings, **options)

    whole = run(save=saver(tmp_path, **when))
    assert len(whole.batches) == 12
    for step in steps:
        resumed = run(checkpoint=tmp_path / f"step={step}.ckpt")
        assert (step, plains(resumed.batches)) == (step, plains(whole.batches[step:]))
        assert resumed.losses == whole.losses[step:]
        assert torch.equal(resumed.weights, whole.weights)


def test_a_resume_keeps_the_groups_of_accumulation(data, tmp_path):
    settings = {"max_epochs": 2, "accumulate_grad_batches": 3}
    whole = fit(causal_stream(data).loader(), save=saver(tmp_path, every_n_train_steps=1), **settings)
    for step, before in {2: 6, 4: 10, 5: 13}.items():
        resumed = fit(causal_stream(data).loader(), checkpoint=tmp_path / f"step={step}.ckpt", **settings)
        assert resumed.losses == whole.losses[before:]
        assert torch.equal(resumed.weights, whole.weights)


@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 12}], ids=str)
@pytest.mark.parametrize("stop", [2, 4, 7])
def test_a_run_that_was_stopped_early_goes_on_in_the_same_epoch(data, tmp_path, stop, end):
    """Lightning counts that epoch as done."""
    fit(short_loader(data), short_loader(data), max_steps=stop, save=saver(tmp_path))
    resumed = fit(short_loader(data), short_loader(data), checkpoint=tmp_path / f"step={stop}.ckpt", **end)
    assert plains(resumed.batches) == plains(short_loader(data).steps(12))[stop:]
    assert len(resumed.validated) == 4 * (3 - stop // 4)


@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 12}], ids=str)
@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}], ids=str)
def test_the_checkpoints_of_a_resumed_run_resume_too(data, tmp_path, when, end):
    expected = plains(short_loader(data).steps(12))
    fit(short_loader(data), max_steps=4, save=saver(tmp_path, **when))
    save = saver(tmp_path, every_n_train_steps=1)
    fit(short_loader(data), checkpoint=tmp_path / "step=4.ckpt", save=save, **end)
    for step in (6, 8):
        resumed = fit(short_loader(data), checkpoint=tmp_path / f"step={step}.ckpt", **end)
        assert plains(resumed.batches) == expected[step:]


@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}], ids=str)
def test_a_limit_on_batches_resumes_too(data, tmp_path, when):
    settings = {"max_epochs": 3, "limit_train_batches": 2}
    whole = fit(short_loader(data), save=saver(tmp_path, **when), **settings)
    assert [(batch.epoch, batch.position) for batch in whole.batches] == [divmod(i, 2) for i in range(6)]
    for step in [1, 2, 3, 4] if when else [2, 4]:
        resumed = fit(short_loader(data), checkpoint=tmp_path / f"step={step}.ckpt", **settings)
        assert (step, plains(resumed.batches)) == (step, plains(whole.batches[step:]))


def test_each_validation_gets_the_same_batches_after_a_sanity_check(data):
    run = fit(short_loader(data), short_loader(data), max_epochs=2, num_sanity_val_steps=2)
    epoch = plains(short_loader(data))
    assert plains(run.validated) == epoch[:2] + epoch + epoch
    assert rejoin(run.validated[-4:]) == DOCUMENTS["ten"]


def test_batches_keep_their_attributes_through_a_precision_plugin(data):
    run = fit(short_loader(data), max_epochs=1, precision="64-true")
    assert plains(run.batches) == plains(short_loader(data))


def test_a_loader_can_be_handed_to_a_spawned_process_as_ddp_spawn_does(data, forkserver):
    process = forkserver.Process(target=list, args=[short_loader(data)])
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_mixture_is_one_epoch_and_resumes(data, tmp_path):
    def loader():
        return TokenStream(Mix({data / "small": 2, data / "hundred": 1}, tokens=200), PACK).loader()

    whole = fit(loader(), max_epochs=1, save=saver(tmp_path, every_n_train_steps=1))
    assert plains(whole.batches) == plains(loader())
    for step in (3, whole.steps):
        resumed = fit(loader(), max_epochs=1, checkpoint=tmp_path / f"step={step}.ckpt")
        assert resumed.losses == whole.losses[step:]
    with pytest.raises(UsageError, match="A mixture is one epoch"):
        fit(loader(), max_epochs=2)


@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}], ids=["inside", "after_an_epoch"])
def test_the_checkpoint_is_read_before_lightning_takes_the_length(data, tmp_path, monkeypatch, when):
    """Lightning measures the loader before it restores it, and the length depends on the plan version."""

    def make(**version):
        ten = Corpus(data / "ten")
        return TokenStream([ten, ten.select(fraction=0.7)], Pad(16, batch_size=2), **version).loader()

    def configure_optimizers(module):
        estimates.append(module.trainer.estimated_stepping_batches)
        return usual(module)

    estimates, usual = [], Module.configure_optimizers
    monkeypatch.setattr(Module, "configure_optimizers", configure_optimizers)
    steps = len(make(plan_version=2))
    assert steps != len(make())
    whole = fit(make(plan_version=2), max_epochs=2, save=saver(tmp_path, **when))
    step = 3 if when else steps
    resumed = fit(make(), max_epochs=2, checkpoint=tmp_path / f"step={step}.ckpt")
    assert plains(resumed.batches) == plains(whole.batches[step:])
    assert estimates == [2 * steps] * 2


def test_a_bare_stream_has_new_epochs_and_is_refused_on_a_resume(data, tmp_path):
    run = fit(short_loader(data).dataset, max_epochs=2, save=saver(tmp_path))
    assert plains(run.batches) == plains(short_loader(data).steps(8))
    with pytest.raises(UsageError, match=r"Give fit stream\.loader\(\)"):
        fit(short_loader(data).dataset, max_epochs=2, checkpoint=tmp_path / "step=4.ckpt")


@pytest.mark.parametrize("way", ["data module", "new loader"])
def test_each_call_of_validate_gets_the_same_batches(data, way):
    stream, module = short_loader(data).dataset, Module()
    trainer = lightning.Trainer(accelerator="cpu", devices=1, logger=False, enable_progress_bar=False)
    for _ in range(2):
        given = adapters.TokenStreamDataModule(val=stream) if way == "data module" else stream.loader()
        trainer.validate(module, given, verbose=False)
    assert plains(module.validated) == plains(short_loader(data)) * 2


def test_several_training_loaders_are_refused(data):
    with pytest.raises(UsageError, match="a list of corpora or a Mix"):
        fit([short_loader(data), causal_stream(data).loader()], max_epochs=1)


def test_a_stream_that_finds_more_ranks_than_lightning_is_refused(data, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="split among 2 ranks, but Lightning's strategy has 1"):
        fit(causal_stream(data).loader(), max_epochs=1)


def test_the_data_module_trains_validates_and_resumes_with_no_call_stack(data, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenfeed.stream.loading.adapter.callers", lambda *modules: iter(()))

    def run(**options):
        streams = adapters.TokenStreamDataModule(short_loader(data).dataset, short_loader(data).dataset)
        return fit(streams, precision="64-true", **options)

    first = run(max_steps=6, save=saver(tmp_path))
    second = run(max_epochs=3, checkpoint=tmp_path / "step=6.ckpt")
    assert plains(first.batches + second.batches) == plains(short_loader(data).steps(12))
    assert plains(second.validated) == plains(short_loader(data)) * 2


def test_a_lightning_whose_insides_have_changed_is_named(data, monkeypatch):
    monkeypatch.delattr(_FitLoop, "restarted_mid_epoch")
    with pytest.raises(UsageError, match=r"does not work with lightning 2\.\d+.*restarted_mid_epoch"):
        fit(short_loader(data), max_epochs=1)


@pytest.mark.parametrize("made_on_demand", [False, True])
def test_deepspeed_gets_its_micro_batch_size_from_the_layout(data, made_on_demand):
    """The strategy's constructor needs DeepSpeed. The method that fills in its default config does not."""
    module, loader = Module(), short_loader(data)
    if made_on_demand:
        module.train_dataloader = lambda: short_loader(data)
    trainer = lightning.Trainer(accelerator="cpu", devices=1, logger=False, enable_checkpointing=False)
    trainer._data_connector.attach_data(module, None if made_on_demand else loader)
    strategy = DeepSpeedStrategy.__new__(DeepSpeedStrategy)
    strategy.config, strategy._lightning_module = {}, module
    trainer.strategy.connect(module)
    strategy._format_batch_size_and_grad_accum_config()
    assert strategy.config["train_micro_batch_size_per_gpu"] == 3
    assert loader.batch_sampler is None


class Bare(lightning.LightningModule):
    def __init__(self, family):
        super().__init__()
        self.model = tiny_model(family, "CausalLM", pad_token_id=None)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def four_steps():
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    return lightning.Trainer(accelerator="cpu", devices=1, max_steps=4, **quiet)


def test_deepspeed_is_told_each_batch_size_of_a_ramp(data):
    stream = TokenStream(data / "small", Pad(16, batch_size=1)).fork(2, layout=Pad(16, batch_size=3))
    trainer, told = four_steps(), []
    trainer.strategy.deepspeed_engine = SimpleNamespace(set_train_micro_batch_size=told.append)
    trainer.fit(Bare("gpt2"), stream.loader())
    assert told == [1, 1, 3, 3]


def test_a_model_that_mixes_documents_is_refused_before_the_first_step(data):
    trainer = four_steps()
    with pytest.raises(UsageError, match="bloom lets them attend to each other"):
        trainer.fit(Bare("bloom"), TokenStream(data / "small", Pack(16, batch_size=2)).loader())
    assert trainer.global_step == 0


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("stop", [2, 4, 6, 9])
def test_fabric_goes_on_in_the_saved_epoch(data, tmp_path, stop, shuffle):
    def run(steps, resume):
        fabric = lightning.Fabric(accelerator="cpu", devices=1)
        state = {"loader": fabric.setup_dataloaders(short_loader(data, shuffle=shuffle))}
        if resume:
            fabric.load(tmp_path / "run.ckpt", state)
        loops = [iter(state["loader"]) for _ in range(4)]
        # A loop that came out empty would cost a run that counts its loops an epoch.
        batches = list(itertools.islice(itertools.chain(*loops[: 4 - stop // 4 * resume]), steps))
        fabric.save(tmp_path / "run.ckpt", state)
        return batches

    seen = run(stop, resume=False) + run(None, resume=True)
    assert plains(seen) == plains(short_loader(data, shuffle=shuffle).steps(16))


def test_fabric_keeps_an_epoch_that_was_set_and_starts_the_next_after_a_break(data):
    loader = short_loader(data)
    wrapped = lightning.Fabric(accelerator="cpu", devices=1).setup_dataloaders(loader)
    loader.set_epoch(5)
    assert [next(iter(wrapped)).epoch for _ in range(2)] == [5, 6]
