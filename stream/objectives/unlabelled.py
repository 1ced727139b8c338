"""`objective=None`: inputs alone, for inference."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from ...shards.advice import option
from ...shards.format.manifest import Column
from ...shards.format.records import holds_questions
from ..core.batch import Batch, facts_of
from ..core.cutting import Cutting
from ..core.rows import Rows
from ..layouts import Layout
from .base import Collate, Context, Objective
from .extractive_qa import add_token_types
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

    def collator(self, context: Context) -> Collate:
        sources = context.sources
        asks = all(holds_questions(sources.readers[source].manifest) for source in context.used)
        # Without token types, a model such as BERT would take the context for a part of the question.
        token_types = asks and sources.tokenizer.token_types and not context.layout.packed
        return partial(_collate, Frame(context), token_types)


@dataclass(frozen=True, kw_only=True)
class InputsOf(Unlabelled):
    """`objective=None` for labelled records: the batches of their default objective, without the labels."""

    objective: Objective

    def cutting(self, layout: Layout) -> Cutting:
        return self.objective.cutting(layout)

    def columns(self, context: Context) -> tuple[Column, ...]:
        return self.objective.columns(context)

    def collator(self, context: Context) -> Collate:
        return partial(_without_labels, self.objective.collator(context))


def _without_labels(collate: Collate, rows: Rows) -> Batch:
    batch = collate(rows)
    batch.num_labels = 0
    batch.pop("labels", None)
    facts = facts_of(batch)
    facts.labels_per_row, facts.targets = False, None
    return batch


def _collate(frame: Frame, token_types: bool, rows: Rows) -> Batch:
    batch, _, cells = frame.lay_out(rows)
    if token_types:
        add_token_types(batch, rows, cells)
    return batch
