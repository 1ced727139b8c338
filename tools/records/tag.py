"""Tagging: a list of words, with one tag for each."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import msgspec
import numpy as np

from ...shards.advice import option
from ...shards.arrays import Ints, owner_of, starts_of
from ...shards.format.columns import TAG, WORD
from ...shards.format.documents import Documents
from ...shards.format.labels import tag_key
from ..inputs import BadRecordError, value_at
from ..tokenizing.tokens import sizes_of, wrap
from .encoder import RecordBatch
from .fields import WRONG_SHAPE, columns_for, missing, require_unicode
from .label_values import Naming, as_list
from .labelled import LabelledEncoder

WRONG_COUNT = "tags do not match words"
NO_TOKENS = "words without tokens"
#: What code for transformers writes for a word that is not to be learnt.
_IGNORED = (-100, "-100")
#: A list without quotes, as Spark prints it. It cannot show whether a comma is a word or parts two.
_UNQUOTED_LIST = re.compile(r"\s*\[(?:\S+, )+\S+\]\s*")


@dataclass(frozen=True, kw_only=True)
class TagEncoder(LabelledEncoder):
    """Each word is tokenized on its own, as with the tokenizer's `is_split_into_words=True`."""

    columns = (WORD, TAG)

    @property
    def problem(self) -> Literal["tags"]:
        return "tags"

    @property
    def fields(self) -> tuple[str, ...]:
        return columns_for(self.field, self.label)

    def _documents(self, batch: RecordBatch) -> Documents:
        indexes, counts = batch.indexes, sizes_of([each[0] for each in batch.values])
        words, word_numbers = _numbered([each[0] for each in batch.values])
        tags, tag_numbers = _numbered([each[1] for each in batch.values])
        if self._marks_spaces:
            words = [word if word[:1] in ("", " ") else f" {word}" for word in words]
        distinct, spelled = self._tokenize(words)

        # From here on, arrays have a value for each word of each record, or for each record.
        sizes, first_words = distinct.lengths[word_numbers], starts_of(counts)
        first_tokens = starts_of(sizes)
        shift = starts_of(distinct.lengths)[word_numbers] - first_tokens[:-1]
        ids = distinct.ids[np.arange(first_tokens[-1]) + np.repeat(shift, sizes)]
        bare = np.diff(first_tokens[first_words])
        filled, wrapping = bare > 0, self.tokenizer.wrapping
        ids, lengths = wrap(ids, bare[filled], wrapping.prefix, wrapping.suffix, once=False)

        # A word's number and tag are stored with its first token. `cells` are those tokens' places in `ids`.
        shown = np.flatnonzero(sizes)
        record = owner_of(first_words, shown)
        wrapped_before = starts_of(filled)[record] * (len(wrapping.prefix) + len(wrapping.suffix))
        cells = first_tokens[shown] + wrapped_before + len(wrapping.prefix)
        word, tag = np.zeros(len(ids), WORD.dtype), np.zeros(len(ids), TAG.dtype)
        word[cells] = shown - first_words[record] + 1
        tag[cells] = np.array([tag_key(name) if name else 0 for name in tags], TAG.dtype)[tag_numbers[shown]]
        documents = Documents(
            ids=ids.astype(self.tokenizer.info.dtype, copy=False),
            lengths=lengths,
            prefix=np.full_like(lengths, len(wrapping.prefix)),
            suffix=np.full_like(lengths, len(wrapping.suffix)),
            inputs=np.zeros_like(lengths),
            lines=indexes[filled],
            token_columns={WORD.name: word, TAG.name: tag},
        )
        first_records = indexes[owner_of(first_words, np.unique(tag_numbers, return_index=True)[1])]
        named = zip(tags, first_records.tolist(), strict=True)
        self._note_labels(batch, documents, {("name", name): index for name, index in named if name})
        self._note_spelled(batch, np.diff(starts_of(spelled[word_numbers])[first_words])[filled])
        batch.noted[NO_TOKENS] = int(counts[filled].sum()) - len(shown)
        return documents

    @functools.cached_property
    def _marks_spaces(self) -> bool:
        """Whether a word needs a space in front to get the tokens that it has inside a sentence.

        That is so for byte-level BPE, where transformers asks for `add_prefix_space=True`.
        """
        if self.tokenizer.library:
            return self.tokenizer.library.name == "tiktoken"
        steps = msgspec.json.decode(self.tokenizer.json, type=dict[str, msgspec.Raw])["pre_tokenizer"]
        return b'"ByteLevel"' in bytes(steps)

    def _words(self, record: dict[str, Any]) -> Sequence[str]:
        if (value := value_at(record, self.field)) is None:
            raise missing(f'"{self.field}" field', record, f"Name the words with {option('field')}")
        words = _items(value)
        if words is None or not all(isinstance(word, str) for word in words):
            raise BadRecordError(WRONG_SHAPE, f'"{self.field}" is not a list of words')
        require_unicode(*words)
        return words

    def _read(self, record: dict[str, Any]) -> tuple[bytes, tuple[Sequence[str], list[str], Naming]]:
        naming, words = self._naming(record), self._words(record)
        return "\0".join(words).encode(), (words, self._tags(record, words, naming), naming)

    def _tags(self, record: dict[str, Any], words: Sequence[str], naming: Naming) -> list[str]:
        """The name of each word's tag, or "" for a word that has none."""
        value = value_at(record, self.label)
        if value is None or (isinstance(value, str) and not value.strip()):
            return [""] * len(words)
        if (tags := _items(value)) is None:
            raise BadRecordError(WRONG_SHAPE, f'"{self.label}" is not a list with a tag for each word')
        if len(tags) != len(words):
            finding = f'the words in "{self.field}" number {len(words):,}, and the tags {len(tags):,}'
            raise BadRecordError(WRONG_COUNT, f"{finding}. Give each word one tag")
        return ["" if type(tag) in (int, str) and tag in _IGNORED else naming(tag) for tag in tags]


def _items(value: Any) -> Sequence[Any] | None:
    """A list, or a text with white space between its items."""
    items = as_list(value)
    if items is not None or not isinstance(value, str):
        return items
    if _UNQUOTED_LIST.fullmatch(value):
        advice = 'Write it as JSON, as in ["a", "b"]'
        raise BadRecordError(
            WRONG_SHAPE, f"{value[:40]!r} is a list without quotes round its items. {advice}"
        )
    return value.split()


def _numbered(lists: list[Sequence[str]]) -> tuple[list[str], Ints]:
    """The distinct items of some lists, and the number of each item among those."""
    items = list(chain.from_iterable(lists))
    numbers = {item: number for number, item in enumerate(dict.fromkeys(items))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, items), np.int64, len(items))
