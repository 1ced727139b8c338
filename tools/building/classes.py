"""Settling a corpus's classes and their numbers, once every task has said which it met."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ...shards import Corpus, DataError, UsageError
from ...shards.advice import option
from ...shards.corpus import choice_of, reader_of
from ...shards.labels import describe_labels, has_labels, listed
from ...shards.manifest import Labels, Manifest
from ...shards.views.table import MISSING_CELLS
from ..inputs import Source
from ..records.label_values import MOST_CLASSES, in_order, is_number
from ..records.labelled import LabelledEncoder, Seen
from .finishing import FinishedTask
from .sorting import too_many_classes

_SHAPES: dict[Literal["single", "multi"], str] = {"single": "one label", "multi": "a list of labels"}


class Classes(NamedTuple):
    names: list[str]
    declared: bool


def labels_of_build(
    encoder: LabelledEncoder,
    tasks: Sequence[FinishedTask],
    sources: Sequence[Source],
    bases: Sequence[tuple[str, Manifest | None]],
) -> list[Labels]:
    """For the corpus and any holdout, which get the same classes. `bases` has what an append adds to."""
    earlier = [(url, base.labels) for url, base in bases if base and base.labels]
    seen = _seen_in(earlier)
    for task in tasks:
        for what, source, line in task.done.seen:
            if what not in seen:
                seen[what] = f"{sources[task.input_base + source].label} line {task.line_base + line:,}"
    is_list = _is_list(seen)
    names, declared = _settle(seen, encoder.label_names)
    found = []
    for corpus, (_, base) in enumerate(bases):
        labelled, stored = (sum(task.done.labelled[corpus][at] for task in tasks) for at in (0, 1))
        share = _share(labelled, stored)
        if base and base.labels:
            share = _joined([base.labels.labelled, *[share] * bool(stored)])
        found.append(Labels("multi" if is_list else encoder.problem, names, declared, share))
    return found


def warn_of_labels(encoder: LabelledEncoder, labels: Labels, url: str, base: Manifest | None) -> None:
    """Warn of what is allowed, but is more often a slip."""
    old = base.labels.names if base and base.labels else []
    doubts = [] if labels.declared else list(_doubts(labels))
    if old and labels.names != old:
        doubts.append(
            f"The classes of {url} were {listed(old)}, and are now {listed(labels.names)}. A model or "
            "another corpus that was made for the earlier ones does not fit it."
        )
    if labels.labelled == "none" and not labels.names:
        doubts.append(
            f'No record has a label at "{encoder.label}", so {url} serves only for inference. To train on '
            f"it, name the field of the labels with {option('label')}."
        )
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)


def labels_of_copy(corpora: Sequence[Corpus], label_names: list[str] | None) -> Labels | None:
    """For a stored view or a merge of corpora of one kind. A view keeps the classes that it does not use."""
    known = [(corpus, labels) for corpus in corpora if (labels := reader_of(corpus).manifest.labels)]
    if label_names and (not known or known[0][1].problem == "regression"):
        raise UsageError(f"{corpora[0].url} has no classes. Leave out {option('label_names')}.")
    if not known:
        return None
    first, ours = max(known, key=lambda pair: pair[1].labelled != "none")
    for corpus, theirs in known:
        if theirs.labelled != "none" and theirs.problem != ours.problem:
            raise UsageError(
                f"A record of {first.url} has {describe_labels(ours)}, and one of {corpus.url} has "
                f"{describe_labels(theirs)}, so they cannot be merged."
            )
    try:
        names, declared = _settle(_seen_in((corpus.url, labels) for corpus, labels in known), label_names)
    except DataError as error:
        raise UsageError(str(error)) from None
    shares = [own.labelled if has_labels(reader_of(each), choice_of(each)) else "none" for each, own in known]
    return Labels(ours.problem, names, declared, _joined(shares))


def _share(labelled: int, stored: int) -> Literal["all", "some", "none"]:
    return "none" if not labelled else "all" if labelled == stored else "some"


def _joined(shares: Sequence[Literal["all", "some", "none"]]) -> Literal["all", "some", "none"]:
    return shares[0] if len(set(shares)) == 1 else "some"


def _seen_in(corpora: Iterable[tuple[str, Labels]]) -> dict[Seen, str]:
    """What some finished corpora show, and which shows it first."""
    seen: dict[Seen, str] = {}
    for url, labels in corpora:
        shown: list[Seen] = [("name", name) for name in labels.names]
        if labels.declared:
            shown.append(("order", "\n".join(labels.names)))
        shown += [(shape, "") for shape in _SHAPES if labels.labelled != "none" and labels.problem == shape]
        seen = dict.fromkeys(shown, url) | seen
    return seen


def _is_list(seen: dict[Seen, str]) -> bool:
    shapes = [f"{seen[shape, '']} has {words}" for shape, words in _SHAPES.items() if (shape, "") in seen]
    if len(shapes) > 1:
        raise DataError(
            f"Labels have mixed types: {', and '.join(shapes)}. Write every label as a list, or none."
        )
    if {("list", "01"), ("list", "10")} <= seen.keys() and ("list", "") not in seen:
        finding = f"{seen['list', '01']} has [0, 1], and {seen['list', '10']} has [1, 0]"
        raise DataError(
            f"The labels are rows of 0s and 1s: {finding}. A list names the classes that apply, so every "
            "record would have both. Write each label as the one number or name of its class."
        )
    return ("multi", "") in seen


def _settle(seen: dict[Seen, str], given: list[str] | None) -> Classes:
    """`seen` says where each thing was first seen."""
    found = {text: where for (what, text), where in seen.items() if what == "name"}
    orders = [(text.split("\n"), where) for (what, text), where in seen.items() if what == "order"]
    cure = f"list all classes with {option('label_names')}"
    if len(found) > MOST_CLASSES:
        raise too_many_classes(list(found.values())[MOST_CLASSES])
    if not given and len(orders) > 1:
        (ours, here), (theirs, there) = orders[:2]
        finding = f"{here} numbers the classes {listed(ours)}, and {there} numbers them {listed(theirs)}"
        raise DataError(f"{finding}. To choose one order, {cure}.")
    if names := given or (orders[0][0] if orders else None):
        allowed, origin = set(names), option("label_names") if given else orders[0][1]
        for name in (name for name in found if name not in allowed):
            finding = f"{found[name]} has the label {name!r}, and {origin} has only {listed(names)}"
            raise DataError(f"{finding}. Correct it, or {cure}.")
        return Classes(names, True)
    number, word = (next((name for name in found if is_number(name) == kind), None) for kind in (True, False))
    if number and word:
        raise DataError(
            f"Labels have mixed types: {found[number]} has the number {number}, and {found[word]} has the "
            f"name {word!r}. Correct one of them, leave a missing label empty, or {cure}."
        )
    return Classes(in_order(found), False)


def _look(name: str) -> str:
    """A name without what people vary by accident: case, the width of letters, spaces and a last period."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def _doubts(labels: Labels) -> Iterable[str]:
    names, known = labels.names, set(labels.names)
    meant = f"If that is meant, list the classes with {option('label_names')}."
    by_look = {_look(name): name for name in names}
    if twin := next((name for name in names if by_look[_look(name)] != name), None):
        yield f"{twin!r} and {by_look[_look(twin)]!r} are two classes. {meant}"
    if gap := next((name for name in names if name in MISSING_CELLS), None):
        yield f"{gap!r} is a class, and not a missing label, which is empty. {meant}"
    if written := next((name for name in names if _is_list_as_text(name, labels.problem)), None):
        yield f'{written!r} is one class. Write a list as JSON, as in ["a", "b"]. {meant}'
    # -1, 0 and 1 are a usual scale, and so is any with -2.
    if mark := "-100" if "-100" in known else "-1" if _has_stray_minus_one(known) else None:
        yield f"{mark} is a class, and moves the numbers of the rest. Leave a missing label empty. {meant}"
    if fraction := next((name for name in names if is_number(name) and "." in name), None):
        cure = f"To predict one number a text, pass {option('regression', True)}"
        yield f"{fraction} is a class. {cure}. {meant}"
    if labels.problem != "single":
        return
    parts = ((name, [part.strip() for part in re.split("[,;|]", name)]) for name in names)
    if both := next((name for name, own in parts if len(own) > 1 and known.intersection(own)), None):
        yield f'{both!r} is one class. Write several as a list, as in ["a", "b"]. {meant}'


def _is_list_as_text(name: str, problem: str) -> bool:
    """As in `[a, b]`, or for tags, which white space parts, `[a,` and `a,b`. A comma alone is a usual tag."""
    if problem == "tags":
        return "," in name and any(map(str.isalnum, name))
    return problem == "single" and "," in name and name[0] + name[-1] in ("[]", "()", "{}")


def _has_stray_minus_one(names: set[str]) -> bool:
    """Data sets such as SNLI and GLUE's tests write -1 for no label."""
    return "-1" in names and "-2" not in names and ("2" in names or len(names) == 1)
