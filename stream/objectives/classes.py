"""What `Classification` and `TokenClassification` share: the classes of a stream, and a model's."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.format.labels import describe_labels, has_labels, listed
from ...shards.format.manifest import Labels
from .base import IGNORE, Context, Finding

_OTHER_HEADS = ("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForQuestionAnswering", "ForMultipleChoice")
_HEADS = ("ForSequenceClassification", "ForTokenClassification")


def shared_labels(context: Context, kind: str | None) -> Labels:
    """What the labels of the stream's corpora of this kind mean. Refuses corpora that disagree.

    Corpora from before a fork count too, since the run's model has learnt their numbers.
    """
    manifests = [(reader.store.url, reader.manifest) for reader in context.sources.readers]
    known = [(url, each.labels) for url, each in manifests if each.labels and each.kind == kind]
    first, ours = max(known, key=lambda pair: (pair[1].labelled != "none", bool(pair[1].names)))
    for url, theirs in known:
        other_problem = theirs.labelled != "none" and theirs.problem != ours.problem
        if other_problem or (theirs.names and theirs.names != ours.names):
            cure = f"Build both with one {option('label_names')}, which a copy of a corpus takes too"
            raise UsageError(
                f"A record of {first} has {describe_labels(ours)}, and one of {url} has "
                f"{describe_labels(theirs)}, so a label would have two meanings. "
                f"{'Stream them apart' if other_problem else cure}."
            )
    return ours


def no_labels(context: Context) -> str | None:
    """A message if no record in use has a label."""
    sources = context.sources
    if any(has_labels(sources.readers[source], sources.choices[source]) for source in context.used):
        return None
    return (
        f"No record that is streamed from {sources.corpora[context.used[0]].url} has a label, so training "
        f"would learn nothing. Build it with {option('label')} naming the field of the labels."
    )


class Numbering:
    """Turns what blocks hold for each class into the class's number."""

    def __init__(self, stored: list[Any], nothing: Any, dtype: str) -> None:
        """`stored` is in the order of the classes. `nothing` is held where there is no label."""
        keys = np.array([*stored, nothing], dtype)
        order = keys.argsort()
        self._keys, self._numbers = keys[order], np.append(np.arange(len(stored)), IGNORE)[order]

    def __call__(self, values: Array) -> Ints:
        numbers: Ints = self._numbers[self._keys.searchsorted(values)]
        return numbers


def no_bytes(labels: Ints) -> int:
    """`batch.num_bytes` for classes, which stand for no text."""
    return 0


def head_misfits(wanted: str, head: str, config: Any, labels: Labels) -> Iterator[Finding]:
    """Why a model does not predict these labels. `wanted` is the end of the name of a class that does."""
    if head.endswith(_OTHER_HEADS + _HEADS) and not head.endswith(wanted):
        yield Finding(
            True, f"{head} has another head than these labels need. Load it with AutoModel{wanted}."
        )
        return
    if not labels.names and labels.problem != "regression":
        return
    names, theirs = labels.names, [str(name) for _, name in sorted((config.id2label or {}).items())]
    is_named = theirs != [f"LABEL_{number}" for number in range(len(theirs))]
    # A checkpoint that has no such head gets its size only when it is loaded.
    saved = config.architectures or [wanted]
    sure = head.endswith(wanted) if head else is_named or len(theirs) != 2 or saved[0].endswith(wanted)
    ours_folded, theirs_folded = ([name.casefold() for name in each] for each in (names, theirs))
    renumber = f"build the corpus with {option('label_names')} in the model's order"
    count = len(names) or 1
    # A model may know more classes than a corpus has, as long as the numbers agree.
    has_more = bool(names) and labels.problem != "multi" and theirs_folded[:count] == ours_folded
    if len(theirs) != count and not has_more:
        own = f"The corpus has {count:,} classes ({listed(names)})" if names else "A label is one number"
        yield Finding(
            sure,
            f"{own}, and the model's num_labels is {len(theirs):,}. Load it with num_labels={count}, and "
            f"ignore_mismatched_sizes=True to replace a trained head{f', or {renumber}' * bool(names)}.",
        )
    elif is_named and names and theirs_folded[:count] != ours_folded:
        pairs = enumerate(zip(ours_folded, theirs_folded, strict=True))
        unequal = [number for number, (one, other) in pairs if one != other]
        moved = [number for number in unequal if ours_folded[number] in theirs_folded]
        # Classes that are only numbers say nothing against a model's names.
        if moved or names != list(map(str, range(count))):
            at = (moved or unequal)[0]
            yield Finding(
                sure and bool(moved),
                f"Class {at} is {names[at]!r} in the corpus, and {theirs[at]!r} in the model's id2label. "
                f"For a trained head, {renumber}. For a new one, set "
                "id2label=dict(enumerate(corpus.label_names)).",
            )
