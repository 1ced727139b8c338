"""Real `torchrun` jobs on loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

#: Only a hang takes this long, also on a busy machine.
_PATIENCE = 600


def torchrun(*command, nodes=1, processes=1, imports="tokenfeed.stream, transformers.modeling_utils"):
    """Run one `torchrun` for each node. Returns their exit statuses, and all that they printed.

    Importing takes a rank longer than its work. So where a node has several ranks, its launcher imports the
    modules in `imports` once and forks the ranks. A node's only rank is a fresh interpreter, as is usual.
    """
    # The meeting point is opened here, so that no other test can take its port.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    flags = {
        "nnodes": nodes,
        "nproc-per-node": processes,
        "rdzv-backend": "c10d",
        "rdzv-endpoint": f"127.0.0.1:{store.port}",
        "rdzv-conf": f"is_host=0,keep_alive_max_attempt={_PATIENCE}",
        "local-addr": "127.0.0.1",
    }
    launcher = [sys.executable, "-u", "-m", "torch.distributed.run"]
    if processes > 1:
        program = f"import {imports}; from torch.distributed.run import main; main()"
        launcher = [sys.executable, "-u", "-P", "-c", program, "--run-path", "--start-method=fork"]
    launcher += [f"--{name}={value}" for name, value in flags.items()]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        # Python adds a script's folder only when it is started with that script, which a forked rank is not.
        "PYTHONPATH": os.pathsep.join(map(str, [Path(command[0]).parent, Path(__file__).parents[1]])),
    }
    # A pipe would stay open in the workers of a killed rank.
    with tempfile.TemporaryFile("w+") as output:
        agents = [
            subprocess.Popen([*launcher, *map(str, command)], env=environment, stdout=output, stderr=output)
            for _ in range(nodes)
        ]
        try:
            statuses = [agent.wait(_PATIENCE) for agent in agents]
        except subprocess.TimeoutExpired:
            statuses = ["hung"] * nodes
        finally:
            for agent in agents:
                agent.terminate()
                agent.wait()
        output.seek(0)
        return statuses, output.read()
