"""`tokenfeed compile`: fills numba's cache by streaming two small corpora in every usual way."""

import argparse
import itertools
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

#: Kernels are compiled for each type of id, and the vocabulary decides between 16 and 32 bits.
_VOCABULARIES = (1_000, 70_000)
_SPECIALS = ("<unk>", "<pad>", "</s>", "<mask>", "<extra_id_0>")
#: The lengths of the documents. The last is longer than a block, which takes other kernels.
_LENGTHS = (*range(1, 40), 40_000)
_ROW = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(arguments: argparse.Namespace) -> None:
    from ...shards import UsageError
    from ...stream.core.compiling import cache_folder
    from .printing import print_lines

    if (kept := cache_folder()) is None:
        raise UsageError("numba can write to no folder. Name one in NUMBA_CACHE_DIR, here and in training.")
    # Warnings about these temporary corpora would only confuse the user.
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            for size in _VOCABULARIES:
                _stream(_corpus(size, Path(folder, str(size))))
    finally:
        logging.disable(logging.NOTSET)
    print_lines([f"The kernels are compiled for this CPU, and kept under {kept}."])


def _corpus(size: int, out: Path) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers

    from ..building.build import build

    words = [*_SPECIALS, *(f"w{number}" for number in range(size))]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(_SPECIALS))
    return build((" w1" * length for length in _LENGTHS), out, tokenizer=tokenizer, workers=1)


def _stream(corpus: Any) -> None:
    from ... import stream as feed
    from ...shards import UsageError

    layouts = [
        feed.Pack(_ROW, batch_size=4),
        feed.Pack(_ROW, batch_size=4, align=4, max_pieces=2, balance=2),
        feed.Concat(_ROW, batch_size=4, balance=2),
        feed.Bucket(_ROW, max_tokens=4 * _ROW),
        feed.Pad(_ROW, batch_size=4, padding_side="left"),
    ]
    objectives = [feed.CausalLM(), feed.CausalLM(shift=True), feed.MaskedLM(), feed.SpanCorruption()]
    mix = feed.Mix({corpus: 1, corpus.select(fraction=0.5): 1}, tokens=corpus.num_tokens)
    for layout, objective, source in itertools.product(layouts, objectives, (corpus, mix)):
        try:
            stream = feed.TokenStream(source, layout, objective=objective, dp_rank=0, dp_world_size=1)
        except UsageError:
            continue  # Not every objective takes every layout.
        list(stream.fork(2, seed=1))
