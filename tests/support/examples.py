"""The files that the examples in the docs and the docstrings read."""

import json
from pathlib import Path

from tokenfeed.tools import build

TEXT = "the a loader reads each token once and every rank takes equal steps from one plan"


def sentence(number, length):
    words = TEXT.split()
    return " ".join(words[(number * 7 + place * place) % len(words)] for place in range(length)) + "."


def write_example_files():
    """Write data/part-0.jsonl, lines.txt and corpus/ into the current folder."""
    records = [{"text": sentence(number, 5 + number * 37 % 211)} for number in range(300)]
    Path("data").mkdir()
    Path("data/part-0.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    Path("lines.txt").write_text("".join(f"{sentence(n, 3 + n * 5 % 23)}\n" for n in range(200)))
    build("data/part-0.jsonl", "corpus/", tokenizer="openai-community/gpt2", workers=1)
