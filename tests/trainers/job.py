"""One rank of a `torchrun` job. `job.py FOLDER NAME...` runs those functions and saves their results.

The jobs run in turn on 4, 2, 3 and 1 ranks, and later ones resume from the checkpoints of earlier ones.
"""

import gc
import itertools
import os
import pickle
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from support.training import (
    causal_model,
    causal_stream,
    forked_union,
    masked_model,
    masked_stream,
    ordered_stream,
)
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, Pack, TokenStream

DATA = Path(sys.argv[1])
OUT = DATA / "jobs"


def refusal(action):
    try:
        action()
    except UsageError as error:
        return str(error)
    return "nothing was refused"


def large_loader(workers):
    return TokenStream(DATA / "large", Pack(64, batch_size=3), lanes=4).loader(workers)


def in_step(batches):
    """A collective at each step, so that a rank with a batch too many or too few would wait for ever."""
    for batch in batches:
        dist.barrier()
        yield batch


def first_stretch():
    """Goes on past its checkpoint, and the job then kills it."""
    loader = large_loader(2)
    rest = in_step(loader)
    saved = list(itertools.islice(rest, 7))
    dcp.save({"loader": loader}, checkpoint_id=OUT / "first")
    state = loader.state_dict()
    next(rest), next(rest)
    RUNNING.append(rest)
    return saved, state


def second_stretch():
    loader = large_loader(1)
    dcp.load({"loader": loader}, checkpoint_id=OUT / "first")
    batches = list(itertools.islice(in_step(loader), 5))
    dcp.save({"loader": loader}, checkpoint_id=OUT / "second")
    return batches


def last_stretch():
    loader = large_loader(1 if dist.get_world_size() > 1 else 0)
    dcp.load({"loader": loader}, checkpoint_id=OUT / "second")
    return loader.remaining, list(in_step(loader))


def mesh():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    stream = causal_stream(DATA, dp_rank=grid["dp"].get_local_rank(), dp_world_size=grid["dp"].size())
    return list(in_step(stream.loader()))


def trainer(name, model, stream=None, parts=(), **settings):
    from support.hf_trainer import make_trainer

    return make_trainer(OUT / name, model, stream, parts, **settings)


def trainer_saves():
    settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
    return trainer(f"trainer-{dist.get_world_size()}", causal_model(), causal_stream(DATA), **settings).run()


def trainer_resumes():
    saved_by = {2: 4, 3: 2}[dist.get_world_size()]
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "dataloader_num_workers": 1}
    resumed = trainer("resumed", causal_model(), causal_stream(DATA), **settings)
    return resumed.run(OUT / f"trainer-{saved_by}" / "checkpoint-1")


def trainer_repeats():
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_steps": 2}
    runs = (({"save_strategy": "steps"}, None), ({}, OUT / "repeats" / "checkpoint-2"))
    return [
        trainer("repeats", causal_model(dropout=0.3), causal_stream(DATA), **settings, **more).run(checkpoint)
        for more, checkpoint in runs
    ]


def trainer_accumulates():
    return {
        name: trainer(name, model(), stream(DATA), gradient_accumulation_steps=2).run()
        for name, model, stream in (
            ("causal", causal_model, causal_stream),
            ("masked", masked_model, masked_stream),
        )
    }


def trainer_logs_sources():
    """A fork, unbroken and from a checkpoint. It learns nothing."""
    logs, settings = [], {"learning_rate": 0.0, "logging_steps": 2, "save_steps": 2}
    for more, checkpoint in (({"save_strategy": "steps"}, None), ({}, OUT / "sources" / "checkpoint-2")):
        run = trainer("sources", causal_model(), forked_union(DATA), **settings, **more)
        run.run(checkpoint)
        logs.append([entry for entry in run.state.log_history if "loss" in entry])
    return logs


def trainer_fillers():
    """Ten rows in batches of one leave the two last steps of four ranks with a filler each."""
    return trainer("fillers", causal_model(), ordered_stream(DATA, batch_size=1)).run()


def trainer_evaluates():
    from support.hf_trainer import CountByBatch, count_labels

    whole = trainer("eval", causal_model(), parts={"compute_metrics": count_labels})
    by_batch = trainer(
        "eval", causal_model(), parts={"compute_metrics": CountByBatch()}, batch_eval_metrics=True
    )
    streams = [ordered_stream(DATA, batch_size=size) for size in (1, 2, 16)]
    metrics = [each.evaluate(stream) for each in (whole, by_batch) for stream in streams]
    return metrics, whole.predict(TokenStream(DATA / "ten", Bucket(16, batch_size=1)))


def stock_trainer():
    from transformers import Trainer

    from support.hf_trainer import arguments

    # By default only the first process would read, and the others would wait for it.
    args = arguments(OUT / "stock", accelerator_config={"dispatch_batches": False})
    sharding = Trainer(causal_model(), args, train_dataset=causal_stream(DATA))
    default = Trainer(causal_model(), arguments(OUT / "stock"), train_dataset=causal_stream(DATA))
    return [refusal(sharding.train), refusal(default.train)]


def accelerator():
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(ordered_stream(DATA, "hundred", batch_size=8).loader())
    batches, gathered = [], []
    for batch in loader:
        batches.append(batch)
        gathered += accelerator.gather_for_metrics(batch.pieces.document.tolist(), use_gather_object=True)
    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    refusals = [
        refusal(lambda: splitting.prepare(causal_stream(DATA).loader())),
        refusal(lambda: list(accelerator.prepare(DataLoader(causal_stream(DATA), batch_size=None)))),
    ]
    return len(loader), batches, gathered, refusals


def lightning_fit(**options):
    from support.lightning_module import fit

    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    cluster = {"strategy": "ddp", "devices": devices, "num_nodes": dist.get_world_size() // devices}
    return fit(
        causal_stream(DATA).loader(), ordered_stream(DATA).loader(), max_epochs=2, **cluster, **options
    )


def lightning_saves():
    from support.lightning_module import saver

    whole = lightning_fit(save=saver(OUT / "lightning", every_n_train_steps=1))
    return whole, lightning_fit(checkpoint=OUT / "lightning" / "step=3.ckpt")


def lightning_resumes():
    return lightning_fit(checkpoint=OUT / "lightning" / "step=3.ckpt")


def killed():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


#: Loops whose workers must still be reading when the rank is killed.
RUNNING = []

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    for name in sys.argv[2:]:
        result = globals()[name]()
        (OUT / f"{name}-{dist.get_rank()}-of-{dist.get_world_size()}.pickle").write_bytes(
            pickle.dumps(result)
        )
        # Trainer collects garbage before each run, and need not look at all that was imported.
        gc.freeze()
    dist.barrier()
    dist.destroy_process_group()
