"""Choosing the kind "chat" for ready ids that come with a loss mask.

A corpus's columns are fixed before its first record is stored, so the first records have to decide.
"""

import dataclasses
from itertools import chain, islice

from ..inputs import File, Kept, Source, read_records
from ..records.ready_ids import keys_beside
from ..records.text import TextEncoder
from ..tokenizing import ResolvedTokenizer
from .options import Options

_RECORDS_LOOKED_AT = 1000


def may_have_masks(options: Options) -> bool:
    """Whether the build reads ready ids as plain text. The kind "chat" cannot add a BOS to them."""
    return options.kind == "text" and bool(keys_beside(options.values["field"])) and not options.values["bos"]


def for_masks(first: Source, tokenizer: ResolvedTokenizer, options: Options) -> tuple[Source, Options]:
    """The first input, none of which is used up, and the options with the kind that its records need."""
    sample = first
    if not first.rereadable:
        if isinstance(first, File):
            return first, options
        rest = iter(first.records)
        head = list(islice(rest, _RECORDS_LOOKED_AT))
        sample = dataclasses.replace(first, records=head)
        first = dataclasses.replace(first, records=chain(head, rest))
    encoder = options.encoder(tokenizer)
    assert isinstance(encoder, TextEncoder)
    groups = read_records(dataclasses.replace(sample), options.reading(encoder.fields))
    values = islice(chain.from_iterable(group.values for group in groups), _RECORDS_LOOKED_AT)
    records = (each.content if isinstance(each, Kept) else each for each in values)
    if any(isinstance(each, dict) and encoder.has_mask(each) for each in records):
        options = dataclasses.replace(options, kind="chat", values={**options.values, "kind": "chat"})
    return first, options
