"""Real `torchrun` jobs. Starting a rank costs more than its work, so each job of job.py serves many tests."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from support.batches import in_step_order, plains, rank_streams, rejoin, stretches
from support.hf_trainer import make_trainer
from support.lightning_module import fit
from support.torchrun import torchrun
from support.training import (
    DOCUMENTS,
    PACK,
    RATE,
    assert_same_training,
    causal_model,
    causal_stream,
    forked_union,
    masked_model,
    masked_stream,
    mean_loss,
    ordered_stream,
    plain_loop,
)
from tokenfeed.stream import Pack, TokenStream

# Each test needs the jobs, which start ten ranks between them.
pytestmark = pytest.mark.heavy

#: Nodes, ranks on each, and what they do.
JOBS = [
    (1, 4, "mesh trainer_saves trainer_fillers trainer_evaluates"),
    (
        2,
        1,
        "trainer_saves trainer_resumes trainer_repeats trainer_accumulates stock_trainer accelerator "
        "trainer_logs_sources lightning_saves first_stretch killed",
    ),
    (1, 3, "second_stretch last_stretch trainer_resumes lightning_resumes"),
    (1, 1, "last_stretch"),
]


@pytest.fixture(scope="module")
def results(data):
    """`results(name, ranks)` lists what each rank got from that function of job.py."""
    folder, record = data / "jobs", data / "jobs.json"
    with FileLock(data / "jobs.lock"):
        if not record.exists():
            folder.mkdir(exist_ok=True)
            script = Path(__file__).with_name("job.py")
            imports = "support.hf_trainer, support.lightning_module"
            ends = [
                torchrun(script, data, *names.split(), nodes=n, processes=p, imports=imports)
                for n, p, names in JOBS
            ]
            record.write_text(json.dumps(ends))
    for (nodes, _, names), (statuses, output) in zip(JOBS, json.loads(record.read_text()), strict=True):
        killed = names.endswith("killed")
        assert statuses == [int(killed)] * nodes, output
        assert ("SIGKILL" in output) == killed, output

    def load(name, ranks):
        paths = (folder / f"{name}-{rank}-of-{ranks}.pickle" for rank in range(ranks))
        return [pickle.loads(path.read_bytes()) for path in paths]

    return load


def batches_of(runs):
    """In step order. It fails unless all ranks took the same number."""
    return in_step_order([run.batches for run in runs])


def assert_two_epochs(batches):
    for epoch in (0, 1):
        assert rejoin([batch for batch in batches if batch.epoch == epoch]) == DOCUMENTS["small"]
    assert {batch.epoch for batch in batches} == {0, 1}


@pytest.mark.parametrize("last_ranks", [1, 3])
def test_two_killed_nodes_resume_on_three_ranks_and_see_every_token_once(data, results, last_ranks):
    first, states = zip(*results("first_stretch", 2), strict=True)
    assert states[0] == states[1]
    remaining, last = zip(*results("last_stretch", last_ranks), strict=True)
    assert list(remaining) == [len(batches) for batches in last]
    seen = in_step_order(first) + in_step_order(results("second_stretch", 3)) + in_step_order(last)
    assert rejoin(seen) == DOCUMENTS["large"]
    assert stretches(seen) == stretches(TokenStream(data / "large", Pack(64, batch_size=3), lanes=4))


def test_the_log_of_each_source_sums_the_ranks_after_a_resume_too(data, results, tmp_path):
    settings = {"learning_rate": 0.0, "logging_steps": 4}
    alone = make_trainer(tmp_path, causal_model(), forked_union(data), **settings)
    alone.run()
    # Two ranks split the last batches between their last two steps, so only the logs before those compare.
    expected = [
        pytest.approx({name: value for name, value in entry.items() if "/" in name})
        for entry in alone.state.log_history[:3]
    ]
    for logs in results("trainer_logs_sources", 2):
        for log in logs:
            found = [{name: value for name, value in entry.items() if "/" in name} for entry in log[:3]]
            assert found == expected
            assert found[2]["tokens/1-ten"] > 0


def test_ranks_of_a_mesh_with_one_dp_rank_get_the_same_batches(data, results):
    first, second = (plains(stream) for stream in rank_streams(data / "small", PACK, 2))
    assert [plains(batches) for batches in results("mesh", 4)] == [first, first, second, second]


@pytest.mark.parametrize("ranks", [2, 4])
def test_trainer_sees_every_token_once_an_epoch(results, ranks):
    assert_two_epochs(batches_of(results("trainer_saves", ranks)))


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 3)])
def test_trainer_resumes_on_another_world_size(results, before, after):
    first_step = batches_of(results("trainer_saves", before))[:before]
    assert_two_epochs(first_step + batches_of(results("trainer_resumes", after)))


def test_trainer_resumes_in_one_process(data, results, tmp_path):
    trainer = make_trainer(tmp_path, causal_model(), causal_stream(data), num_train_epochs=2)
    run = trainer.run(data / "jobs" / "trainer-2" / "checkpoint-4")
    assert plains(run.batches) == plains(causal_stream(data).loader().steps(20))[8:]


def test_trainer_on_two_nodes_has_the_losses_of_an_unbroken_run_after_a_resume(results):
    for whole, resumed in results("trainer_repeats", 2):
        assert plains(resumed.batches) == plains(whole.batches[4:])
        assert resumed.losses == whole.losses
        assert torch.equal(resumed.weights, whole.weights)


@pytest.mark.parametrize(
    ("name", "model", "stream"),
    [("causal", causal_model, causal_stream), ("masked", masked_model, masked_stream)],
    ids=["causal", "masked"],
)
def test_trainer_on_two_ranks_with_two_batches_each_trains_as_one_with_four(
    data, results, name, model, stream
):
    for runs in results("trainer_accumulates", 2):
        assert_same_training(runs[name], plain_loop(model(), stream(data), accumulation=4))


def test_fillers_leave_the_trainers_losses_right(results):
    runs, model = results("trainer_fillers", 4), causal_model()
    assert [batch.num_labels for batch in batches_of(runs)].count(0) == 2
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step, batches in enumerate(zip(*(run.batches for run in runs), strict=True)):
        loss = mean_loss(model, [batch for batch in batches if batch.num_labels])
        assert runs[0].losses[step] == pytest.approx(loss.item(), abs=2e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_ten_rows_on_four_ranks_are_evaluated_once_each(data, results):
    model = causal_model()
    loss = mean_loss(model, list(ordered_stream(data))).item()
    for metrics, prediction in results("trainer_evaluates", 4):
        found = [(each["eval_rows"], each["eval_labels"], each["eval_loss"]) for each in metrics]
        assert found == [(10, 73, pytest.approx(loss))] * 6
        for logits, ids in zip(prediction.predictions, DOCUMENTS["ten"], strict=True):
            np.testing.assert_allclose(
                logits[: len(ids)], model(torch.tensor([ids])).logits[0].detach(), atol=1e-4
            )


def test_the_stock_trainer_says_what_to_write_on_every_rank(results):
    for messages in results("stock_trainer", 2):
        assert ["TokenStreamTrainer" in message for message in messages] == [True, True], messages


def test_a_prepared_loader_gives_each_of_two_processes_its_share_once(results):
    lengths, batches, gathered, refusals = zip(*results("accelerator", 2), strict=True)
    assert list(lengths) == [len(each) for each in batches] == [7, 7]
    assert rejoin(in_step_order(batches)) == DOCUMENTS["hundred"]
    assert list(gathered) == [list(range(100))] * 2
    for split, plain in refusals:
        assert "split_batches=False" in split
        assert "accelerator.prepare(stream.loader())" in plain


def test_lightning_on_two_nodes_has_the_losses_of_an_unbroken_run_after_a_resume(results):
    pairs = results("lightning_saves", 2)
    assert_two_epochs(batches_of([whole for whole, _ in pairs]))
    for whole, resumed in pairs:
        assert resumed.losses == whole.losses[3:]
        assert torch.equal(resumed.weights, whole.weights)


@pytest.mark.parametrize("ranks", [1, 3])
def test_lightning_resumes_on_another_world_size_and_validates_after_each_epoch(data, results, ranks):
    before = batches_of([whole for whole, _ in results("lightning_saves", 2)])[:6]
    if ranks == 1:
        checkpoint = data / "jobs" / "lightning" / "step=3.ckpt"
        runs = [fit(causal_stream(data).loader(), ordered_stream(data).loader(), checkpoint, max_epochs=2)]
    else:
        runs = results("lightning_resumes", ranks)
    assert_two_epochs(before + batches_of(runs))
    validated = in_step_order([run.validated for run in runs])
    assert [document for batch in validated for document in batch.pieces.document] == [*range(10)] * 2
    model = causal_model()
    torch.nn.utils.vector_to_parameters(runs[0].weights, model.parameters())
    assert runs[0].logged.item() == pytest.approx(mean_loss(model, list(ordered_stream(data))).item())
