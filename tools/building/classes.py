"""Settling a corpus's classes and their numbers, once every task has said which it met."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from ...shards import Corpus, DataError, UsageError
from ...shards.advice import option
from ...shards.corpus import choice_of, reader_of
from ...shards.format.labels import describe_labels, has_labels, listed
from ...shards.format.manifest import Labels
from ..inputs import Source
from ..records import Encoder
from ..records.encoder import list_option
from ..records.label_values import MOST_CLASSES, NO_LABEL_MARKS, in_order, is_number
from ..records.labelled import LabelledEncoder, Seen
from .filtering import too_many_classes
from .finishing import FinishedTask, stores_any
from .outputs import Output

_SHAPES: dict[Literal["single", "multi"], str] = {"single": "one label", "multi": "a list of labels"}
# Advice spells out a list of classes up to this length.
_NAMES_ADVISED = 20


class Classes(NamedTuple):
    names: list[str]
    #: Whether the caller or an input listed the classes. Otherwise they are those found in the records.
    declared: bool


def labels_of_build(
    encoder: Encoder,
    tasks: Sequence[FinishedTask],
    sources: Sequence[Source],
    outputs: Sequence[Output],
    output: Output,
) -> Labels | None:
    """The labels of one of a build's `outputs`. A corpus and its holdout get the same classes."""
    if not isinstance(encoder, LabelledEncoder):
        return None
    earlier = [(each.store.url, each.base.labels) for each in outputs if each.base and each.base.labels]
    seen = _seen_in(earlier)
    for task in tasks:
        for what, source, line in task.done.seen:
            if what not in seen:
                seen[what] = f"{sources[task.input_base + source].label} line {task.line_base + line:,}"
    is_list = _is_list(seen)
    problem: Literal["single", "multi", "regression", "tags"] = "multi" if is_list else encoder.problem
    names, declared = _settle(seen, encoder.label_names)
    if earlier and earlier[0][1].names:
        _require_same_numbers(*earlier[0], Classes(names, declared), seen)
    elif not declared:
        _refuse_doubts(names, problem, seen)
    # If no record is stored at all, the build reports that instead, with the reason.
    if stores_any(tasks) and not earlier and not names and problem in ("single", "tags"):
        raise DataError(
            f'No record has a label at "{encoder.label}". Name the field of the labels with '
            f"{option('label')}. To predict only, give {option('label_names')} the training corpus."
        )
    given = [task.given_to(output) for task in tasks]
    stored = sum(each.documents for each in given)
    share = _share(sum(each.labelled for each in given), stored)
    if output.base and output.base.labels:
        share = _joined([output.base.labels.labelled, *[share] * bool(stored)])
    return Labels(problem, names, declared, share)


def _require_same_numbers(url: str, old: Labels, new: Classes, seen: dict[Seen, str]) -> None:
    """Refuse an append that moves a class, or that brings one which the caller has not listed."""
    added = [name for name in new.names if name not in old.names]
    if new.names[: len(old.names)] == old.names and (new.declared or not added):
        return
    finding = (
        f"{url} has the classes {listed(old.names)}, and this append would make them {listed(new.names)}"
    )
    if added and (where := seen.get(("name", added[0]))):
        finding = f"{where} has the label {added[0]!r}. {finding}"
    # Once the classes are listed, a mark such as -1 that is not among them means no label.
    advised = [*old.names, *(name for name in added if name not in NO_LABEL_MARKS)]
    raise DataError(
        f"{finding}. Each class must keep its number, so list those first, and any new ones after them, with "
        f"{_naming(advised)}."
    )


def _naming(names: list[str]) -> str:
    """The option that lists these classes. After the flag, one word alone would be taken for a corpus."""
    return list_option("label_names", names) if 1 < len(names) <= _NAMES_ADVISED else option("label_names")


def labels_of_copy(corpora: Sequence[Corpus], label_names: list[str] | None) -> Labels | None:
    """The labels of a stored view or a merge. A view keeps even the classes that it does not use."""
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
        seen = _seen_in((corpus.url, labels) for corpus, labels in known)
        names, declared = _settle(seen, label_names)
        if not declared and all(names != labels.names for _, labels in known):
            _refuse_doubts(names, ours.problem, seen)
    except DataError as error:
        raise UsageError(str(error)) from None
    shares = [
        labels.labelled if has_labels(reader_of(each), choice_of(each)) else "none" for each, labels in known
    ]
    return Labels(ours.problem, names, declared, _joined(shares))


def _share(labelled: int, stored: int) -> Literal["all", "some", "none"]:
    return "none" if not labelled else "all" if labelled == stored else "some"


def _joined(shares: Sequence[Literal["all", "some", "none"]]) -> Literal["all", "some", "none"]:
    return shares[0] if len(set(shares)) == 1 else "some"


def _seen_in(corpora: Iterable[tuple[str, Labels]]) -> dict[Seen, str]:
    """What finished corpora show about their classes, each fact with the first corpus that shows it."""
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
    """Choose the classes and their order. `seen` says where each class or list of classes first came."""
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
    real = [name for name in found if name not in NO_LABEL_MARKS]
    number, word = (next((name for name in real if is_number(name) == kind), None) for kind in (True, False))
    if number and word:
        raise DataError(
            f"Labels have mixed types: {found[number]} has the number {number}, and {found[word]} has the "
            f"name {word!r}. Correct one of them, leave a missing label empty, or {cure}."
        )
    return Classes(in_order(found), False)


def _normalized(name: str) -> str:
    """A name without what people vary by accident: case, the width of letters, spaces and a last period."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def _refuse_doubts(names: list[str], problem: str, seen: dict[Seen, str]) -> None:
    """Refuse classes that nobody listed, if they look like a slip or their numbers would move."""
    for name, finding in _doubts(names, problem):
        raise DataError(f"{seen['name', name]} has the label {name!r}. {finding}")


def _doubts(names: list[str], problem: str) -> Iterable[tuple[str, str]]:
    """Yield each class that looks like a mistake, with what is odd about it and what to do."""
    known = set(names)
    meant = f"If it is meant as a class, list the classes with {_naming(names)}."
    by_normalized = {_normalized(name): name for name in names}
    if twin := next((name for name in names if by_normalized[_normalized(name)] != name), None):
        other = by_normalized[_normalized(twin)]
        yield twin, f"That and {other!r} would be two classes, so spell them alike. {meant}"
    # These usually mean "no label". But a scale that has -2 has -1 too, and punctuation is a usual tag.
    usual = {"-1"} if "-2" in known else set()
    usual |= {"-", "?"} if problem == "tags" else set()
    if marks := sorted(known & NO_LABEL_MARKS - usual):
        others = _naming([name for name in names if name not in marks])
        yield marks[0], f"If that stands for no label, list the other classes with {others}. {meant}"
    if written := next((name for name in names if _is_list_as_text(name, problem)), None):
        yield written, f'That would be one class. Write a list as JSON, as in ["a", "b"]. {meant}'
    if fraction := next((name for name in names if is_number(name) and "." in name), None):
        yield fraction, f"To predict one number a text, pass {option('regression', True)}. {meant}"
    parts = (
        (name, [part.strip() for part in re.split("[,;|]", name)]) for name in names if problem == "single"
    )
    if both := next((name for name, words in parts if len(words) > 1 and known.intersection(words)), None):
        yield both, f'That would be one class. Write several as a list, as in ["a", "b"]. {meant}'
    # Codes such as "007" are names.
    if names and all(re.fullmatch("0|-?[1-9][0-9]*", name) for name in names):
        numbers = list(map(int, names))
        if gap := next(((low, high) for low, high in pairwise(numbers) if high > low + 1), None):
            filled = range(numbers[0], min(numbers[-1] + 1, numbers[0] + _NAMES_ADVISED + 1))
            finding = f"None has {gap[0] + 1}, so the classes after that would get lower numbers"
            cure = f"To keep their places, list all classes with {_naming(list(map(str, filled)))}"
            yield str(gap[1]), f"{finding}. {cure}. If there are no others, list them with {_naming(names)}."


def _is_list_as_text(name: str, problem: str) -> bool:
    """Whether a name looks like a list that was written as text, such as `[a, b]`.

    Tags are split at white space, so there it shows as `[a,` or `a,b`. A comma alone is a usual tag.
    """
    if problem == "tags":
        return "," in name and any(map(str.isalnum, name))
    return problem == "single" and "," in name and name[0] + name[-1] in ("[]", "()", "{}")
