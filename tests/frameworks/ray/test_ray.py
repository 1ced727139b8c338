"""examples/ray_train.py on real Ray workers, with no network but loopback."""

import itertools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch

from support.corpora import make_documents, varied_lengths, write_corpus
from support.scripts import EXAMPLES
from support.training import mean_loss
from tokenfeed.stream import Pack, TokenStream

EXAMPLE = EXAMPLES / "ray_train.py"
ENVIRONMENT = {
    # By default the workers would starve beside other tests.
    "RAY_worker_niceness": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(Path(__file__).parents[2]),
}


def test_two_workers_save_and_one_goes_on_to_the_weights_of_a_plain_loop(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", make_documents(varied_lengths(80, 100)))
    stream = TokenStream(corpus, Pack(128, batch_size=4))
    # The second run crosses the end of the epoch.
    assert 6 < len(stream) < 11
    isolated = [sys.executable, Path(__file__).with_name("isolated.py"), corpus.url, tmp_path / "runs"]
    job = subprocess.run(
        ["unshare", "--map-root-user", "--net", *isolated, "2:3", "1:8"],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    folders = re.findall(r"(?m)^step \d+: loss [\d.]+, (.*)$", job.stdout)
    states = [torch.load(f"{folder}/state.pt") for folder in folders]
    places = [(each["step"], each["loader"]["epoch"], each["loader"]["position"]) for each in states]
    assert places == [(3, 0, 6), (8, 1, 11 - len(stream))]

    model = runpy.run_path(str(EXAMPLE))["make_model"](corpus.url)
    optimizer, batches = torch.optim.AdamW(model.parameters(), lr=1e-3), stream.loader().steps(11)
    for workers in [2] * 3 + [1] * 5:
        mean_loss(model, list(itertools.islice(batches, workers))).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(states[1]["model"], model.state_dict(), atol=1e-4, rtol=0)
