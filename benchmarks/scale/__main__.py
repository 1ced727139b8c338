"""`python -m benchmarks.scale [PART...]`"""

import os
import tempfile

from ..suite import main
from . import forks, history, planning, ranks, recipes, shares, shuffle, soak, views

PARTS = {
    "plan": planning.planning,
    "views": views.views,
    "forks": forks.forks,
    "history": history.history,
    "cells": recipes.cells,
    "resample": recipes.resampling,
    "ramp": recipes.ramp,
    "ranks": ranks.clusters,
    "shuffle": shuffle.shuffling,
    "shares": shares.shares,
    "soak": soak.soak,
}

if __name__ == "__main__":
    # No plan comes from the user's cache folder, and none is left there.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TOKENFEED_CACHE"] = cache
        main("bench-scale", PARTS)
