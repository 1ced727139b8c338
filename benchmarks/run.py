"""`make bench`: tokenfeed against its baselines, on real text. `ONLY="read build"` picks parts."""

from . import building, forks, planning, reading, resuming, s3, views
from .suite import main

PARTS = {
    "read": reading.reading,
    "fill": reading.fill,
    "mlm": reading.masking,
    "mix": reading.mixing,
    "resume": resuming.resuming,
    "s3": s3.remote,
    "build": building.building,
    "growth": building.growth,
    "views": views.views,
    "forks": forks.forks,
    "plan": planning.planning,
    "start": planning.starting,
}

if __name__ == "__main__":
    main("bench", PARTS)
