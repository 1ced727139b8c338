"""`objective=None`: inputs alone, for inference."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from ...shards.advice import option
from ..core.batch import Batch
from ..core.rows import Rows
from .base import Context, Objective, Widen
from .frame import Frame


@dataclass(frozen=True, kw_only=True)
class Unlabelled(Objective):
    """What a stream uses in place of `objective=None`. Users never see it."""

    wraps: ClassVar[bool] = True

    @property
    def flash_cure(self) -> str:
        return f"Use {option('batch_size', 1)}, or Bucket or Pad."

    def describe(self) -> str:
        return "None"

    def widener(self, context: Context) -> Widen:
        return partial(_widen, Frame(context))


def _widen(frame: Frame, rows: Rows) -> Batch:
    return frame.lay_out(rows)[0]
