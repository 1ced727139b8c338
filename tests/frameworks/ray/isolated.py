"""`isolated.py CORPUS OUT WORKERS:STEPS...` runs the example on one local Ray, once for each pair.

At its start Ray asks cloud metadata servers for its provider and TPUs, and finds its own address by the
route to a public one. So this must run in a new network namespace, where only loopback exists.
"""

import fcntl
import socket
import struct
import sys
import tempfile
from pathlib import Path

from support.scripts import run_example

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

if __name__ == "__main__":
    assert Path("/proc/self/net/route").read_text().splitlines()[1:] == [], "The network is not isolated."
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

    import ray

    corpus, out, *runs = sys.argv[1:]
    # Ray's sockets lie in this folder, and their paths may have only 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8, _temp_dir=folder)
        try:
            for workers, steps in (run.split(":") for run in runs):
                print(run_example("ray_train", corpus, "--out", out, "--workers", workers, "--steps", steps))
        finally:
            ray.shutdown()
