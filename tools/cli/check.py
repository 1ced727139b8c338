"""`tokenfeed check`: whether a stream's batches fit a model."""

import argparse
import json
from typing import TYPE_CHECKING

from ..terminal import printable
from .states import state_file
from .stream_flags import add_stream_arguments, source_arguments

if TYPE_CHECKING:
    from ...stream import TokenStream

#: The length of row to check for a model that states no limit.
_USUAL_LENGTH = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME", help="a hub name, or a model's folder")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_stream_arguments(parser)
    parser.epilog = (
        "Without layout flags, this checks Pad with the longest rows that the model takes. "
        "A corpus of a supervised kind is checked with its own objective. "
        "A QA corpus is checked with ExtractiveQA, and text whose tokenizer has a mask token with MaskedLM."
    )


def run(arguments: argparse.Namespace) -> None:
    from ...shards import DataError
    from ...stream.loading.feed import timeline_of
    from ...stream.models.check import find_problems
    from ...stream.models.facts import inspect_model
    from .streams import refuse_huge_batches

    facts = inspect_model(arguments.model)
    room = facts.positions and facts.positions - (facts.first_position or 0)
    stream = _open(arguments, room or facts.stated_length or _USUAL_LENGTH)
    refuse_huge_batches(stream)
    findings = find_problems(timeline_of(stream), facts)
    problems = [finding.text for finding in findings if finding.sure]
    doubts = [finding.text for finding in findings if not finding.sure]
    pairs = [
        (period.layout.describe(), period.objective.describe() if period.objective else "None")
        for period in timeline_of(stream).since()
    ]
    layout, objective = (", then ".join(dict.fromkeys(each)) for each in zip(*pairs, strict=True))
    if arguments.json:
        checked = {"model": arguments.model, "layout": layout, "objective": objective}
        print(json.dumps({"fits": not problems, "problems": problems, "warnings": doubts, **checked}))
    else:
        for line in [f"Problem: {text}" for text in problems] + [f"Warning: {text}" for text in doubts]:
            print(printable(line))
    checked_text = ", then ".join(" with ".join(pair) for pair in dict.fromkeys(pairs))
    if problems:
        raise DataError(f"{checked_text} does not fit {arguments.model}.")
    if not arguments.json:
        print(printable(f"{checked_text} fits {arguments.model}."))


def _open(arguments: argparse.Namespace, length: int) -> "TokenStream":
    """The stream to check. By default its objective suits the corpus, and its rows have `length` tokens."""
    from ...shards.corpus import reader_of
    from ...shards.format.columns import ANSWER_START
    from ...shards.format.manifest import LOSS_MASK
    from ...stream import Bucket, Pack, Pad
    from ...stream.objectives import default_objective
    from ...stream.planning.opening import open_sources
    from .streams import has_layout_flags, open_stream

    if any(map(state_file, arguments.source)):
        return open_stream(arguments)
    given, found = vars(arguments), source_arguments(arguments)
    corpus, *others = open_sources(found["source"], None)[0]
    columns = reader_of(corpus).manifest.columns
    masks = corpus.tokenizer.mask_id is not None and LOSS_MASK not in columns
    objective = "ExtractiveQA" if ANSWER_START in columns else "MaskedLM" if masks else "CausalLM"
    if "objective" not in found and not default_objective([corpus, *others]):
        arguments = argparse.Namespace(**{"objective": objective} | given)
    kind = Pack if "seq_len" in given else Bucket if "max_tokens" in given else Pad
    if objective == "ExtractiveQA" and not has_layout_flags(arguments):
        return open_stream(arguments, Pad(length, batch_size=1, overlap=length // 4))
    return open_stream(arguments, kind(length, batch_size=1))
