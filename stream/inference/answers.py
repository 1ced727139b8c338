"""From the logits of `ExtractiveQA` windows back to one answer for each record."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ...shards import UsageError
from ...shards.arrays import Array
from ...shards.format.columns import CHAR_START, CHAR_STOP, CONTEXT, RECORD_ID
from ..core.batch import Batch
from ..core.settings import whole_number
from ..loading.dataset import TokenStream
from ..loading.feed import timeline_of
from ..objectives.extractive_qa import require_qa
from .predicted import Predicted, pieces_with_predictions
from .results import from_all_ranks


class Answer(NamedTuple):
    """A record's best span: `text` is `context[start : start + len(text)]`, and "" for no answer."""

    id: str
    text: str
    start: int
    #: The sum of the span's two logits, and the least such sum for "no answer" over the record's windows.
    score: float
    null_score: float


class _Window(NamedTuple):
    offset: int
    #: Two rows: the start and the end logits of the document's tokens from `offset` on.
    logits: Array
    null_score: float


#: Windows, each paired with the source and the document that it came from.
_Windows = list[tuple[tuple[int, int], _Window]]


def best_answers(
    stream: TokenStream,
    predictions: Iterable[tuple[Batch, Any, Any]] | Predicted,
    *,
    max_answer_tokens: int = 30,
    null_threshold: float | None = None,
) -> list[Answer]:
    """Turn the logits of an `ExtractiveQA` stream's windows into one answer for each record.

    With several ranks, each must call this with its own batches, and each gets all answers.

    Args:
        stream: The stream that the batches came from.
        predictions: `(batch, start_logits, end_logits)` for every batch of an epoch, in any order. Or
            what `trainer.predict(stream)` returned.
        max_answer_tokens: The longest span that may be an answer.
        null_threshold: If given, the text is "" where `null_score` is more than this above `score`, as in
            SQuAD 2.

    Returns:
        An `Answer` for each record, in the order of the corpus.

    Raises:
        UsageError: If a window is missing, logits have another shape, or the corpus holds no questions.

    Examples:
        >>> from torch.nn.functional import one_hot
        >>> from tokenfeed.stream import ExtractiveQA, Pad, TokenStream, best_answers
        >>> from tokenfeed.tools import build
        >>> answers = {"text": ["blue"], "answer_start": [11]}
        >>> records = [{"id": "1", "question": "Colour?", "context": "The sky is blue.", "answers": answers}]
        >>> corpus = build(records, "qa/", tokenizer="FacebookAI/roberta-base", kind="qa", workers=1)
        >>> stream = TokenStream(corpus, Pad(32, batch_size=1), objective=ExtractiveQA())
        >>> batch = stream.batch_at(0)
        >>> logits = [one_hot(batch[key], 32) for key in ("start_positions", "end_positions")]  # a model's
        >>> best_answers(stream, [(batch, *logits)])[0].text
        'blue'
    """
    context = timeline_of(stream).last.context
    require_qa(context)
    longest = whole_number("max_answer_tokens", max_answer_tokens)
    windows: dict[tuple[int, int], list[_Window]] = {}
    if isinstance(predictions, Predicted):
        found = [each for given in pieces_with_predictions(predictions) for each in _predicted(*given)]
    else:
        found = from_all_ranks(stream, [each for given in predictions for each in _of_batch(*given)])
    for key, window in found:
        windows.setdefault(key, []).append(window)

    answers, truncates = [], context.layout.cutting(True).truncate
    for source in context.used:
        corpus = context.sources.corpora[source]
        # A batch numbers its documents as the stored corpus does, and a view numbers its own from 0.
        for number, document in enumerate(corpus.documents.tolist()):
            columns = corpus.columns(number)
            in_order = sorted(windows.get((source, document), []), key=lambda window: window.offset)
            if not in_order or not (truncates or _cover(in_order, len(columns[CHAR_STOP.name]))):
                raise UsageError(
                    f"Some windows of document {document:,} of {corpus.url} have no logits. Pass every "
                    "batch of an epoch, without drop_last. With several ranks, start the process group."
                )
            answer = _best_answer(in_order, columns, longest)
            no_answer = null_threshold is not None and answer.null_score - answer.score > null_threshold
            answers.append(answer._replace(text="", start=0) if no_answer else answer)
    return answers


def _predicted(pieces: Array, outputs: Any) -> _Windows:
    if not isinstance(outputs, tuple | list) or len(outputs) < 2:
        raise UsageError(
            "The predictions must begin with the start and the end logits. Predict with a model for question "
            "answering, and without preprocess_logits_for_metrics."
        )
    width = int((pieces["column"] + pieces["length"]).max())
    return _windows(pieces, (len(pieces), width), *outputs[:2])


def _of_batch(batch: Batch, start_logits: Any, end_logits: Any) -> _Windows:
    return _windows(batch.pieces, batch["input_ids"].shape, start_logits, end_logits)


def _windows(pieces: Array, shape: tuple[int, int], start_logits: Any, end_logits: Any) -> _Windows:
    rows, width = shape
    grids = [torch.as_tensor(each).detach().float().cpu() for each in (start_logits, end_logits)]
    # Logits that were padded to join other batches may be wider.
    if any(grid.ndim != 2 or len(grid) != rows or grid.shape[1] < width for grid in grids):
        shapes = " and ".join(str(tuple(grid.shape)) for grid in grids)
        raise UsageError(f"A batch of shape {(rows, width)} needs logits of that shape, not {shapes}.")
    logits = torch.stack([grid[:, :width] for grid in grids], dim=1).numpy()
    null_scores = logits[:, :, 0].sum(axis=1).tolist()
    return [
        ((source, document), _Window(offset, logits[row, :, at : at + length], null_scores[row]))
        for row, at, source, document, offset, length in pieces.tolist()
    ]


def _cover(windows: list[_Window], length: int) -> bool:
    seen = np.zeros(length, bool)
    for window in windows:
        seen[window.offset : window.offset + window.logits.shape[1]] = True
    return bool(seen.all())


def _best_answer(windows: list[_Window], columns: dict[str, Any], longest: int) -> Answer:
    starts, stops = columns[CHAR_START.name], columns[CHAR_STOP.name]
    score, first, stop = -np.inf, 0, 0
    for offset, logits, _ in windows:
        count = logits.shape[1]
        begins, ends = np.where(stops[offset : offset + count] > 0, logits, -np.inf)
        # Row i has the scores of the spans that begin at token i, from the shortest to the longest.
        reach = min(longest, count)
        scores = begins[:, None] + sliding_window_view(np.append(ends, np.full(reach - 1, -np.inf)), reach)
        token, more = divmod(int(scores.argmax()), reach)
        if scores[token, more] > score:
            score = scores[token, more]
            first, stop = int(starts[offset + token]), stops[offset + token + more]
    text = columns[CONTEXT.name][first:stop]
    start = first + len(text) - len(text.lstrip())
    null_score = min(window.null_score for window in windows)
    return Answer(columns[RECORD_ID.name], text.strip(), start, float(score), null_score)
