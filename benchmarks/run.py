"""`make bench`: tokenfeed against its baselines, on real text. `ONLY="read build"` picks parts."""

from . import (
    building,
    classifying,
    forks,
    long_context,
    many_forks,
    olmo,
    packing_forms,
    planning,
    reading,
    resuming,
    s3,
    spans,
    tokenizing,
    views,
    waiting,
)
from .suite import main

PARTS = {
    "read": reading.reading,
    "wait": waiting.waiting,
    "fill": reading.fill,
    "forms": packing_forms.forms,
    "mlm": reading.masking,
    "spans": spans.corrupting,
    "classify": classifying.streaming,
    "olmo": olmo.feeding,
    "mix": reading.mixing,
    "resume": resuming.resuming,
    "s3": s3.remote,
    "build": building.building,
    "classify-build": classifying.building,
    "words": tokenizing.words,
    "chat": tokenizing.chat,
    "growth": building.growth,
    "views": views.views,
    "forks": forks.forks,
    "many-forks": many_forks.scaling,
    "idle": long_context.idle,
    "aligned": long_context.streaming,
    "balance-loss": long_context.training,
    "plan": planning.planning,
    "start": planning.starting,
}

if __name__ == "__main__":
    main("bench", PARTS)
