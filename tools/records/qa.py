"""Extractive question answering: SQuAD's records, flat or nested."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.format import columns
from ..inputs import BadRecordError
from .encoder import EMPTY, skip
from .fields import WRONG_SHAPE, missing, require_unicode, text_at
from .structured import Document, StructuredEncoder

WRONG_OFFSET = "answer offset"
NO_ANSWER = "has no answer"

#: The lists inside one another in which SQuAD's own files hold their questions.
_NESTS = ("data", "paragraphs", "qas")


@dataclass(frozen=True, kw_only=True)
class QAEncoder(StructuredEncoder):
    """A document is the tokenizer's pair of question and context. All before the context is its prefix."""

    columns = columns.QA_COLUMNS
    telling_keys = ({"question", "context"}, {"data", "version"}, {"paragraphs"})

    def __post_init__(self) -> None:
        if self.field != "text":
            finding = f'{option("kind", "qa")} reads "question", "context" and "answers"'
            raise UsageError(f"{finding}. Leave out {option('field')}.")

    @property
    def fields(self) -> tuple[str, ...]:
        return ("question", "context", "answers", "answer", "id", *_NESTS)

    def expand(self, value: Any) -> list[dict[str, Any]] | None:
        return _unnest(value, {}, _NESTS) if _nest_of(value, _NESTS) else None

    def _read(self, record: dict[str, Any]) -> tuple[bytes, Document]:
        question, context = text_at(record, "question"), text_at(record, "context")
        record_id = "" if record.get("id") is None else str(record["id"])
        require_unicode(record_id)
        answers = _answers(record, context)
        reference = self._load().reference
        question_ids = reference.with_offsets(question)[0]
        context_ids, offsets = reference.with_offsets(context)
        if not len(question_ids) or not len(context_ids):
            raise skip(EMPTY)

        before, between, after = (np.array(ids, np.uint32) for ids in self.tokenizer.wrapping.pair)
        prefix = len(before) + len(question_ids) + len(between)
        start = stop = 0
        if answers:
            text, at = answers[0]
            first, last = at + len(text) - len(text.lstrip()), at + len(text.rstrip())
            held = np.flatnonzero((offsets[:, 1] > first) & (offsets[:, 0] < last))
            if not len(held):
                finding = f"the tokenizer makes no token of the answer {_brief(text)}"
                raise BadRecordError(WRONG_OFFSET, finding)
            start, stop = prefix + held[0], prefix + held[-1] + 1
        characters = np.zeros((prefix + len(context_ids) + len(after), 2), np.uint32)
        characters[prefix : prefix + len(context_ids)] = offsets
        values = {
            columns.RECORD_ID: record_id,
            columns.CONTEXT: context,
            columns.ANSWERS: msgspec.json.encode([text for text, _ in answers]).decode(),
            columns.ANSWER_START: start,
            columns.ANSWER_STOP: stop,
            columns.CHAR_START: characters[:, 0],
            columns.CHAR_STOP: characters[:, 1],
        }
        ids = np.concatenate([before, question_ids, between, context_ids, after])
        notes = self._notes(question, context) + (() if answers else (NO_ANSWER,))
        by_name = {each.name: value for each, value in values.items()}
        # The context is the identity, so that questions about one passage stay on one side of a holdout.
        return context.encode(), Document(ids, prefix, len(after), by_name, notes)


def _answers(record: dict[str, Any], context: str) -> list[tuple[str, int]]:
    """Each answer's text and offset, from a list of objects or from an object of lists."""
    given = record.get("answers")
    if given is None:
        # A test set has no answers, but a misspelled key must not make every question unanswerable.
        if record.get("answer") is not None:
            raise missing('"answers" field', record)
        return []
    answers: list[tuple[Any, Any]]
    try:
        if isinstance(given, dict):
            texts, starts = (given["text"], given["answer_start"]) if given else ([], [])
            answers = [(texts, starts)] if isinstance(texts, str) else list(zip(texts, starts, strict=True))
        else:
            answers = [(each["text"], each["answer_start"]) for each in given]
        answers = [(text, _whole(at)) for text, at in answers]
        if not all(isinstance(text, str) and type(at) is int for text, at in answers):
            raise TypeError
    except (KeyError, TypeError, ValueError):
        finding = '"answers" must give a "text" and a whole number "answer_start" for each answer'
        raise BadRecordError(WRONG_SHAPE, finding) from None
    answers = [(text, at) for text, at in answers if text.strip()]
    for text, at in answers:
        if not 0 <= at <= len(context) or not context.startswith(text, at):
            there = f"has {_brief(context[at : at + len(text)])} there" if at >= 0 else "starts at 0"
            elsewhere = f"it is at {context.find(text)}" if text in context else "does not hold it"
            finding = f"the answer {_brief(text)} is not at its answer_start {at}"
            raise BadRecordError(WRONG_OFFSET, f"{finding}: the context {there}, and {elsewhere}")
    return answers


def _whole(value: Any) -> Any:
    """Data frames turn 19 into 19.0, and spreadsheets into "19". The context confirms it either way."""
    if isinstance(value, str):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _brief(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")


def _nest_of(value: Any, nests: tuple[str, ...]) -> str | None:
    """The key under which a value holds a list of further records, or None if it is a question itself."""
    if not isinstance(value, dict) or value.get("question") is not None:
        return None
    return next((key for key in nests if isinstance(value.get(key), list)), None)


def _unnest(value: Any, inherited: dict[str, Any], nests: tuple[str, ...]) -> list[Any]:
    """A nested value that has the wrong shape comes out as one record, so that it is counted as bad."""
    key = _nest_of(value, nests)
    if key is None:
        return [inherited | value if isinstance(value, dict) else value]
    if "context" in value:
        inherited = {"context": value["context"]}
    deeper = nests[nests.index(key) + 1 :]
    return [record for inner in value[key] for record in _unnest(inner, inherited, deeper)]
