"""`isolated.py CORPUS OUT WORKERS:STEPS...` runs the example on one local Ray, once for each pair.

By default Ray reports its use, asks cloud metadata servers for its provider, and finds its own address by the
route to a public one. This turns those off. It also insists on a new network namespace, where only loopback
exists, since Ray's servers take commands from anyone who reaches them.
"""

import fcntl
import os
import socket
import struct
import sys
import tempfile
from pathlib import Path

from support.scripts import run_example

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this makes Ray take the loopback address on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}

if __name__ == "__main__":
    assert Path("/proc/self/net/route").read_text().splitlines()[1:] == [], "The network is not isolated."
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

    corpus, out, *runs = sys.argv[1:]
    # Ray's sockets lie in this folder, and their paths may have only 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Even with usage statistics off, Ray asks the metadata servers unless its home has this file.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(SETTINGS, HOME=folder)
        import ray

        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8, _temp_dir=folder)
        try:
            for workers, steps in (run.split(":") for run in runs):
                print(run_example("ray_train", corpus, "--out", out, "--workers", workers, "--steps", steps))
        finally:
            ray.shutdown()
