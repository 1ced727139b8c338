"""A view from plain settings, as a TOML file or a command's flags give them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..corpus import Corpus
from ..errors import UsageError

#: The arguments of `Corpus.select`, plus `split` (the share to hold out) and `side` (which part is meant).
#: After those come `repeat`, and then `resample`, which is a table of its arguments.
VIEW_SETTINGS = (
    "where",
    "documents",
    "exclude",
    "fraction",
    "split",
    "side",
    "seed",
    "by",
    "repeat",
    "resample",
)
_RESAMPLING = ("by", "weights", "temperature", "tokens", "max_repeats")
_SIDES = ("rest", "held")
_NUMBERS = re.compile(r"[\d\s,]*", re.ASCII)
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")


def view_from(corpus: Corpus, settings: Mapping[str, Any], folder: str = "") -> Corpus:
    """Apply `VIEW_SETTINGS`. `documents` and `exclude` may also be text, which `document_numbers` reads."""
    given = dict(settings)
    split, side, repeat, resample = (
        given.pop(name, None) for name in ("split", "side", "repeat", "resample")
    )
    if side is not None and (side not in _SIDES or split is None):
        raise UsageError(f"The side is {' or '.join(_SIDES)}, and needs a split: the share that is held out.")
    for name in ("documents", "exclude"):
        if isinstance(given.get(name), str):
            given[name] = document_numbers(given[name], folder)
    sampling = {name: given[name] for name in ("seed", "by") if name in given}
    if split is not None and "fraction" not in given:
        given.pop("by", None)
    view = corpus.select(**given)
    view = view if split is None else view.split(split, **sampling)[side == "held"]
    view = view if repeat is None else view.repeat(repeat, seed=given.get("seed", 0))
    if resample is None:
        return view
    if not isinstance(resample, Mapping) or "by" not in resample or resample.keys() - set(_RESAMPLING):
        raise UsageError(f"resample needs the columns to group by, and takes {', '.join(_RESAMPLING)}.")
    return view.resample(**resample, seed=given.get("seed", 0))


def document_numbers(text: str, folder: str = "") -> list[int]:
    """Read numbers with commas between them, or the path of a file that has one number on each line."""
    if not _NUMBERS.fullmatch(text):
        path = Path(folder, os.path.expanduser(text))
        try:
            text = path.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise UsageError(
                f"{path} cannot be read: {error.strerror}. Give document numbers, or a file of them."
            ) from None
        for number, line in enumerate(text.splitlines(), 1):
            if not _NUMBERS.fullmatch(line):
                raise UsageError(
                    f"{path} line {number:,} is not a document number: {line[:40]!r}. "
                    "Save one number on each line, in UTF-8."
                )
    if doubtful := next(filter(_THOUSANDS.fullmatch, text.split()), None):
        raise UsageError(
            f"{doubtful} could be one document or several. Write {doubtful.replace(',', '')}, or put a space "
            "after each comma."
        )
    return list(map(int, text.replace(",", " ").split()))
