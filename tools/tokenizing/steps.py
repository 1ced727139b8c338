"""Reading the pipeline of a tokenizer.json."""

from typing import Any


def steps_of(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, in order."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    parts = part["normalizers" if "normalizers" in part else "pretokenizers"]
    return [step for inner in parts for step in steps_of(inner)]
