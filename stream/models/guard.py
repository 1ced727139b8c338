"""`Guard`: checks the models that a stream's first batches are given to."""

from typing import Any

from ..objectives.base import Widen
from ..reading.pipeline import Pipeline


class Guard:
    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled

    def widener(self, pipeline: Pipeline, widen: Widen) -> Widen:
        return widen

    def check(self, pipeline: Pipeline, widen: Widen, model: Any, added_keys: Any = ()) -> None:
        from .check import check_model

        check_model(pipeline, model, added_keys)
