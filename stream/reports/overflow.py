"""The rule for documents that do not fit in a row.

A stream drops no token, and parts no reply, answer or middle from its context, unless its layout was given an
`overflow` or an `overlap`. Plain text is split without that choice, and no index is read for it here.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.corpus import query_of, reader_of
from ...shards.format.records import fim_span_of, holds_prompts, holds_questions, holds_replies, row_lengths
from ...shards.views.choice import map_shards
from ..core.cutting import Cutting
from ..layouts import Layout
from ..layouts.base import PackedLayout, PaddedLayout
from ..planning.dropping import fitting
from ..planning.mixtures.mix import Blend
from ..planning.period import Period
from ..planning.timeline import Timeline

#: By `Cutting.sides`: what the records are called, and what would become of one that is too long.
_RECORDS = {
    "joined": ("records", "would lose their ends"),
    "target": ("records", "would lose the end of their input or target"),
    "rows": ("preference pairs", "would be dropped"),
}
_ANY_LENGTH = 1 << 32


class Overflow(NamedTuple):
    """The documents that a layout would cut or drop without having been told to."""

    #: Their number. For `Concat`, whose cuts depend on the order, it is the expected number.
    documents: int
    #: The length of a row in which none would be. With `Seq2Seq`, that is for the inputs.
    row_length: int
    #: All of that in words, with the choices.
    message: str


class _Measured(NamedTuple):
    """A source whose documents must not be cut just anywhere."""

    corpus: Corpus
    #: How many of them the layout would cut or drop.
    harmed: int
    #: The longest document, or the longest first side, and the longest second side.
    longest: int
    longest_second: int


def refuse_overflow(timeline: Timeline) -> None:
    if found := find_overflow(timeline, timeline.last):
        raise UsageError(found.message)


def find_overflow(timeline: Timeline, period: Period) -> Overflow | None:
    """What a period's layout would cut or drop unasked, or None. Sources that are over do not count."""
    layout, cutting = period.layout, period.cutting
    if _has_chosen(layout, cutting):
        return None
    if cutting.sides == "target" and period.objective is None:
        # These batches have only the inputs, so a target may have any length.
        cutting = cutting._replace(sides="joined", second=_ANY_LENGTH)
    corpora = [corpus for corpus in _drawn_on(timeline, period) if cutting.sides or _has_context(corpus)]
    if not any(_is_harmed(corpus, cutting) for corpus in corpora):
        return None
    measured = [_measure(corpus, layout, cutting) for corpus in corpora]
    row_length = _row_length(measured, layout, cutting)
    findings = [_finding(each, layout, cutting) for each in measured if each.harmed]
    advice = _cure(measured, row_length, layout, cutting), _choices(measured, layout, cutting)
    return Overflow(sum(each.harmed for each in measured), row_length, " ".join([*findings, *advice]))


def _has_chosen(layout: Layout, cutting: Cutting) -> bool:
    """Whether the user has said what should become of a document that does not fit."""
    overflow = getattr(layout, "overflow", None)
    if cutting.sides:
        # A labelled record cannot be split, so "split" does not say what should become of it.
        return overflow in ("truncate", "drop")
    return overflow is not None or getattr(layout, "overlap", None) is not None


def _drawn_on(timeline: Timeline, period: Period) -> list[Corpus]:
    """The sources that give batches from the period's start on."""
    blends: Sequence[Blend] = period.blends
    if blends and period.keeps_source:
        # The stages that were over before the fork never meet its layout.
        blends = timeline.plan_of(timeline.periods.index(period), period.start.epoch).sequence.blends
    numbers = {*period.members, *(source for shares, *_ in blends for source in shares)}
    return [period.corpora[source] for source in sorted(numbers)]


def _span(corpus: Corpus) -> int:
    return fim_span_of(reader_of(corpus).manifest)


def _has_context(corpus: Corpus) -> bool:
    """Whether a cut would part a reply, an answer or a middle from the text that it depends on."""
    manifest = reader_of(corpus).manifest
    return bool(holds_replies(manifest) or holds_questions(manifest) or fim_span_of(manifest))


def _cuts_between_stretches(corpus: Corpus, cutting: Cutting) -> bool:
    """Whether rows end only between the stretches that were reordered for fill in the middle.

    Such a stretch starts every `fim_span` tokens of a document, so rows of a multiple of that leave it whole.
    """
    return bool(cutting.width and _span(corpus) and not cutting.width % _span(corpus))


def _is_harmed(corpus: Corpus, cutting: Cutting) -> bool:
    if _cuts_between_stretches(corpus, cutting):
        return False
    # The view of the documents that fit is cached, so a large corpus's indexes are read only once for this.
    return not cutting.width or len(fitting(corpus, cutting._replace(drop=True))) < len(corpus)


def _measure(corpus: Corpus, layout: Layout, cutting: Cutting) -> _Measured:
    query = query_of(corpus)

    def measure(shard: int) -> tuple[float, int, int]:
        first, second = row_lengths(query.reader.index(shard), bool(cutting.second))[:, query.numbers(shard)]
        if cutting.width:
            harmed = np.sum((first > cutting.width) | (second > cutting.second))
        else:
            # In Concat, a row is equally likely to end after any token.
            harmed = np.minimum((first - 1) / layout.width, 1).sum()
        return float(harmed), int(first.max()), int(second.max())

    harmed, first, second = zip(*map_shards(query.reader, measure, query.shards()), strict=True)
    count = 0 if _cuts_between_stretches(corpus, cutting) else max(round(sum(harmed)), not cutting.width)
    return _Measured(corpus, int(count), max(first), max(second))


def _row_length(measured: Sequence[_Measured], layout: Layout, cutting: Cutting) -> int:
    """The shortest row that holds each document, or else each stretch of one that is filled in the middle."""
    if cutting.sides == "rows":
        return max(max(each.longest, each.longest_second) for each in measured)
    align = getattr(layout, "align", 1)
    step = math.lcm(align, *filter(None, (_span(each.corpus) for each in measured)))
    whole = max([1, *(each.longest for each in measured if not _span(each.corpus))])
    longest = max(each.longest for each in measured)
    return int(min(whole + -whole % step, longest + -longest % align))


def _finding(measured: _Measured, layout: Layout, cutting: Cutting) -> str:
    corpus, manifest = measured.corpus, reader_of(measured.corpus).manifest
    if cutting.sides:
        noun, harm = _RECORDS[cutting.sides]
    elif span := _span(corpus):
        noun = "texts"
        harm = (
            f"would be cut inside a stretch of {span:,} tokens, so that a middle lacks its prefix or suffix"
        )
    elif holds_questions(manifest):
        noun, harm = "questions", 'would be split, so that an answer at a cut is taught as "no answer"'
    elif holds_prompts(manifest):
        noun, harm = "prompts", "would be split, so that a model would go on from a part of one"
    else:
        noun, harm = "chats", "would be split, so that a reply lacks its prompt"
    some = f"{measured.harmed:,} of the {len(corpus):,} {noun} of {corpus.url}"
    if not cutting.width:
        return f"{layout.describe()} cuts wherever a row ends: about {some} {harm}."
    target = f" with targets of {cutting.second:,} tokens" * (cutting.sides == "target")
    return f"{some} do not fit in {layout.describe()}{target}, and {harm}."


def _cure(measured: Sequence[_Measured], row_length: int, layout: Layout, cutting: Cutting) -> str:
    rows = option("seq_len" if isinstance(layout, PackedLayout) else "max_len", row_length)
    if cutting.sides == "target":
        rows += f" with {option('max_target_len', max(1, *(each.longest_second for each in measured)))}"
    elif not cutting.width:
        rows = f"Pack with {rows}"
    return f"To keep everything whole, use {rows}."


def _choices(measured: Sequence[_Measured], layout: Layout, cutting: Cutting) -> str:
    split, truncate, drop = (option("overflow", each) for each in ("split", "truncate", "drop"))
    if not cutting.width:
        return f"Or give the layout {split} to cut them all the same."
    choices = [f"{drop} to leave them out"]
    if cutting.sides != "rows":
        choices.insert(0, f"{truncate} to keep their starts")
    if not cutting.sides:
        choices.insert(0, f"{split} to cut them into pieces")
        if isinstance(layout, PaddedLayout):
            asks = any(holds_questions(reader_of(each.corpus).manifest) for each in measured)
            overlap = "as long as the longest answer" if asks else "that gives each piece some context"
            choices.insert(0, f"an {option('overlap')} {overlap}")
    return f"Or give the layout {', or '.join(choices)}."
