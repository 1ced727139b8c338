"""`make bench-peers`: tokenfeed beside its peers, on real text. `ONLY="read help"` picks parts."""

import sys

from ..host import PEERS_PYTHON
from ..suite import main
from . import building, packing, reading

PARTS = {
    "read": reading.in_process,
    "workers": reading.through_workers,
    "pack": packing.same_work,
    "bucket": reading.bucketing,
    "build": building.byte_level,
    "fill": packing.fill,
    "help": building.start_up,
}

if __name__ == "__main__":
    if not PEERS_PYTHON.exists():
        sys.exit("The peers are not installed. Run `make bench-peers`, which installs them first.")
    main("bench-peers", PARTS)
