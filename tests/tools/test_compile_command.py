"""`tokenfeed compile` leaves nothing for a real stream to compile."""

import os
import subprocess
import sys

import pytest

STREAMS = """
import sys
from tokenfeed.stream import *

long, short = (f"{sys.argv[1]}/{name}" for name in ("long", "short"))
for source in (long, short, Mix({long: 2, short: 1}, tokens=10**6)):
    for layout in (Pack(2048, batch_size=8), Concat(2048, batch_size=8), Bucket(512, batch_size=32)):
        for workers in (0, 1):
            list(TokenStream(source, layout, objective=CausalLM()).loader(workers).steps(40))
"""


@pytest.mark.heavy
def test_streams_compile_nothing_after_the_command(production, tmp_path):
    def files_after(*words):
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        printed = subprocess.run([sys.executable, *words], env=env, check=True, stdout=subprocess.PIPE).stdout
        return printed.decode(), sorted(path.name for path in tmp_path.rglob("*.nbc"))

    printed, compiled = files_after("-m", "tokenfeed.tools", "compile")
    assert printed == f"The kernels are compiled for this CPU, and kept under {tmp_path}.\n"
    assert compiled and files_after("-c", STREAMS, str(production))[1] == compiled
