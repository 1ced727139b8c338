"""The labels in a corpus's blocks.

Blocks hold a class by its name, and only the manifest numbers the classes. So a task can store its records
before all classes are known, and an append or a merge rewrites no block.
"""

from collections.abc import Sequence

import numpy as np
import xxhash

from ..arrays import Array
from ..scan import read_chosen
from ..views.choice import Choice
from ..views.table import ShardTable
from .columns import LABEL, TAG
from .documents import Documents
from .manifest import Labels
from .reader import ShardReader

_NAMES_SHOWN = 8


def tag_key(name: str) -> int:
    """What the column `tag` holds for a class."""
    return xxhash.xxh3_64_intdigest(name.encode())


def count_labelled(documents: Documents) -> int:
    """How many of the documents have a label, or at least one tag."""
    if TAG.name in documents.token_columns and len(documents):
        tagged: Array = documents.token_columns[TAG.name] != 0
        return int(np.logical_or.reduceat(tagged, documents.starts[:-1]).sum())
    return int(np.count_nonzero(documents.document_columns.get(LABEL.name, ())))


def has_labels(reader: ShardReader, choice: Choice | None) -> bool:
    """Whether any chosen document has a label.

    Only a view of a partly labelled corpus reads blocks, up to its first label.
    """
    labels = reader.manifest.labels
    if labels is None or labels.labelled != "some" or choice is None:
        return labels is not None and labels.labelled != "none"
    column = TAG if labels.problem == "tags" else LABEL
    shards = np.flatnonzero(choice.documents).tolist()
    groups = (read_chosen(ShardTable(reader, shard), choice.mask(shard), [column]) for shard in shards)
    return any(count_labelled(documents) for group in groups for documents in group)


def listed(names: Sequence[str]) -> str:
    """Some classes, for a message."""
    more = f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def describe_labels(labels: Labels) -> str:
    """What a record's label is, as in "one of 'no', 'yes'"."""
    if labels.problem == "regression":
        return "a number"
    amount = {"single": "one", "multi": "any", "tags": "for each word, one"}[labels.problem]
    return f"{amount} of {listed(labels.names)}" if labels.names else "no label"
