"""Each trainer resumes a checkpoint from before a fork into the forked stream, or into an edited one."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator

from support.batches import plains
from support.hf_trainer import make_trainer
from support.lightning_module import fit, saver
from support.training import PACK, causal_model, causal_stream, ordered_stream
from tokenfeed.shards import UsageError
from tokenfeed.stream import Concat, Mix, Pack, Pad, TokenStream, adapters
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.models.training import check_split_rows

#: The parent's source, the step of its checkpoint, the fork's epoch and position, and the epochs of the run.
CASES = {
    "shorter_epochs": ("corpus", 3, 0, 4, 2),
    "longer_epochs": ("corpus", 4, 0, 4, 2),
    "in_the_next_epoch": ("corpus", 10, 1, 2, 3),
    "corpus_to_mixture": ("corpus", 12, 1, 2, 2),
    "mixture_to_corpus": ("mixture", 3, 0, 3, 2),
    "past_a_mixtures_end": ("mixture", 5, 0, 5, 1),
}


def parent(data, kind):
    mix = Mix({data / "small": 2, data / "hundred": 1}, tokens=140)
    return causal_stream(data) if kind == "corpus" else TokenStream(mix, PACK)


def forked(data, case):
    kind, _, epoch, position, _ = CASES[case]
    mix = Mix({data / "small": 1, data / "ten": 1}, tokens=100)
    changes = {
        "shorter_epochs": {"layout": Pack(32, batch_size=3)},
        "longer_epochs": {"layout": Pad(16, batch_size=2)},
        "in_the_next_epoch": {"layout": Pack(32, batch_size=2)},
        "corpus_to_mixture": {"source": mix},
        "mixture_to_corpus": {"source": data / "ten"},
        "past_a_mixtures_end": {"source": mix},
    }
    return parent(data, kind).fork(position, epoch=epoch, **changes[case])


def marked(batches):
    batches = list(batches)
    return list(zip([(batch.epoch, batch.position) for batch in batches], plains(batches), strict=True))


def whole_run(data, case):
    loader = forked(data, case).loader()
    return marked(batch for _ in range(CASES[case][-1]) for batch in loader)


@pytest.fixture(scope="module")
def checkpoints(data, tmp_path_factory):
    """Those of each step of both parents, from Trainer and from Lightning."""
    folder = tmp_path_factory.mktemp("checkpoints")
    assert len(parent(data, "mixture")) == 5
    for kind, steps in (("corpus", 12), ("mixture", 5)):
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": steps}
        make_trainer(folder / kind, causal_model(), parent(data, kind), **saving).run()
        savers = [saver(folder / kind, every_n_train_steps=1), saver(folder / kind / "ends")]
        fit(parent(data, kind).loader(), max_steps=steps, save=savers)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_trainer_goes_on_with_the_batches_of_the_fork(data, checkpoints, tmp_path, case):
    kind, step, _, _, epochs = CASES[case]
    expected = whole_run(data, case)
    for end in ({"num_train_epochs": epochs}, {"max_steps": len(expected)}):
        trainer = make_trainer(tmp_path, causal_model(), forked(data, case), **end)
        assert marked(trainer.run(checkpoints / kind / f"checkpoint-{step}").batches) == expected[step:]
        assert trainer.state.global_step == trainer.state.max_steps == len(expected)


def test_trainer_counts_updates_and_rows_in_each_epoch(data, checkpoints, tmp_path):
    expected, stream = whole_run(data, "longer_epochs"), forked(data, "longer_epochs")
    first = len(stream)
    assert len(expected) - first == 18 != first
    trainer = make_trainer(
        tmp_path, causal_model(), stream, num_train_epochs=1.5, gradient_accumulation_steps=4
    )
    assert marked(trainer.run().batches) == expected[: first + 12]
    stream.set_epoch(0)
    assert trainer.num_examples(stream.loader()) == sum(len(batch["input_ids"]) for batch in stream)
    with pytest.raises(UsageError, match="Set num_train_epochs=2"):
        make_trainer(tmp_path, causal_model(), forked(data, "corpus_to_mixture"), num_train_epochs=3).run()


def test_trainer_that_ignores_the_state_starts_the_epoch_of_its_step(data, checkpoints, tmp_path):
    stream = forked(data, "shorter_epochs")
    epoch = 1 + (12 - len(stream)) // len(TokenStream(data / "small", stream.layout))
    trainer = make_trainer(tmp_path, causal_model(), stream, max_steps=13, ignore_data_skip=True)
    (batch,) = trainer.run(checkpoints / "corpus" / "checkpoint-12").batches
    assert (batch.epoch, batch.position) == (epoch, 0)


def test_trainer_refuses_a_checkpoint_from_past_the_fork(data, checkpoints, tmp_path):
    assert json.loads((checkpoints / "corpus/checkpoint-5/loader_state.json").read_text())["position"] == 5
    with pytest.raises(UsageError, match="fork"):
        trainer = make_trainer(tmp_path, causal_model(), forked(data, "shorter_epochs"))
        trainer.run(checkpoints / "corpus" / "checkpoint-5")


@pytest.mark.parametrize("case", CASES)
def test_lightning_goes_on_with_the_batches_of_the_fork(data, checkpoints, case):
    kind, step, _, _, epochs = CASES[case]
    expected, validation = whole_run(data, case), ordered_stream(data, batch_size=10).loader()
    checkpoint = checkpoints / kind / f"step={step}.ckpt"
    end = {"max_steps": len(expected)} if case == "past_a_mixtures_end" else {"max_epochs": epochs}
    run = fit(forked(data, case).loader(), validation, checkpoint, **end)
    assert marked(run.batches) == expected[step:]
    assert len(run.validated) == epochs - expected[step][0][0]


@pytest.mark.parametrize("case", ["in_the_next_epoch", "corpus_to_mixture", "past_a_mixtures_end"])
def test_lightning_goes_on_from_an_epoch_that_it_has_closed(data, checkpoints, case):
    kind, step, *_ = CASES[case]
    expected, checkpoint = whole_run(data, case), checkpoints / kind / "ends" / f"step={step}.ckpt"
    module = adapters.TokenStreamDataModule(forked(data, case))
    assert marked(fit(module, checkpoint=checkpoint, max_steps=len(expected)).batches) == expected[step:]


def test_lightning_resumes_in_each_epoch_of_a_forked_run(data, tmp_path):
    case = "longer_epochs"
    whole = fit(forked(data, case).loader(), max_epochs=2, save=saver(tmp_path, every_n_train_steps=1))
    assert marked(whole.batches) == whole_run(data, case)
    first = len(forked(data, case))
    for step in (first - 1, first, first + 17):
        resumed = fit(forked(data, case).loader(), checkpoint=tmp_path / f"step={step}.ckpt", max_epochs=2)
        assert marked(resumed.batches) == marked(whole.batches[step:])
        assert torch.equal(resumed.weights, whole.weights)


@pytest.mark.parametrize("case", CASES)
def test_accelerate_goes_on_with_the_batches_of_the_fork(data, tmp_path, case):
    kind, step, _, _, epochs = CASES[case]
    before = Accelerator(cpu=True)
    list(adapters.prepare(before, parent(data, kind).loader()).steps(step))
    before.save_state(tmp_path)
    after = Accelerator(cpu=True)
    loader, batches = adapters.prepare(after, forked(data, case).loader()), []
    after.load_state(tmp_path)
    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        batches += loader
    assert marked(batches) == whole_run(data, case)[step:]


EDITS = {"rows": ("corpus", Pad(16, batch_size=2)), "budget": ("mixture", Pack(32, batch_size=1))}


def edited(data, edit):
    """A script with only the new settings, and its run's batches from step 3 to the epoch's end."""
    kind, layout = EDITS[edit]
    source = data / "small" if kind == "corpus" else Mix({data / "small": 1, data / "hundred": 3}, tokens=400)
    first, second = parent(data, kind).loader(), TokenStream(source, layout, on_change="fork").loader()
    list(first.steps(3))
    second.load_state_dict(first.state_dict())
    return TokenStream(source, layout, on_change="fork"), marked(second)


@pytest.mark.parametrize("edit", EDITS)
def test_trainer_resumes_an_edited_run_with_the_steps_that_are_left(data, checkpoints, tmp_path, edit):
    stream, expected = edited(data, edit)
    trainer = make_trainer(tmp_path, causal_model(), stream, num_train_epochs=1)
    assert marked(trainer.run(checkpoints / EDITS[edit][0] / "checkpoint-3").batches) == expected
    assert trainer.state.global_step == trainer.state.max_steps == 3 + len(expected)


@pytest.mark.parametrize("edit", EDITS)
def test_lightning_resumes_an_edited_run_with_the_steps_that_are_left(data, checkpoints, edit):
    stream, expected = edited(data, edit)
    run = fit(stream.loader(), checkpoint=checkpoints / EDITS[edit][0] / "step=3.ckpt", max_epochs=1)
    assert marked(run.batches) == expected


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("edit", EDITS)
def test_accelerate_and_distributed_checkpoints_resume_an_edited_run(data, tmp_path, edit):
    before, after = Accelerator(cpu=True), Accelerator(cpu=True)
    list((loader := adapters.prepare(before, parent(data, EDITS[edit][0]).loader())).steps(3))
    before.save_state(tmp_path / "accelerate")
    dcp.save({"loader": loader}, checkpoint_id=tmp_path / "dcp")
    stream, expected = edited(data, edit)
    prepared, plain = adapters.prepare(after, stream.loader()), edited(data, edit)[0].loader()
    after.load_state(tmp_path / "accelerate")
    dcp.load({"loader": plain}, checkpoint_id=tmp_path / "dcp")
    for loader in (prepared, plain):
        assert (loader.remaining, marked(loader)) == (len(expected), expected)


def test_context_parallelism_is_checked_against_the_layouts_before_a_fork(data):
    fitting = Concat(16, batch_size=2, isolate=False)
    check_split_rows(
        timeline_of(TokenStream(data / "small", fitting).fork(3, layout=Pad(16, batch_size=2))), 2
    )
    with pytest.raises(UsageError, match="attend to each other"):
        check_split_rows(timeline_of(causal_stream(data).fork(3, layout=fitting)), 2)
