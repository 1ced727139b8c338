"""Labelled records are one piece each, and are truncated as the tokenizer does it."""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from support.corpora import make_schema
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.shards.format.columns import FIRST_START, FIRST_STOP
from tokenfeed.shards.format.documents import Documents
from tokenfeed.shards.format.manifest import Counts, Input, Provenance
from tokenfeed.shards.format.writer import ShardWriter, publish
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.stream import Bucket, CausalLM, Mix, Pack, Pad, TokenStream
from tokenfeed.stream.objectives.base import Objective
from tokenfeed.stream.objectives.frame import Frame

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "red"]


@dataclass(frozen=True, kw_only=True)
class Joined(Objective):
    wraps = True

    def cutting(self, layout):
        return self.whole_records(layout)

    def columns(self, context):
        return FIRST_START, FIRST_STOP

    def collator(self, context):
        return partial(with_second_start, Frame(context))


def with_second_start(frame, rows):
    batch = frame.lay_out(rows)[0]
    batch["second_start"] = torch.from_numpy(rows.pieces["prefix"].copy())
    return batch


def text(words, salt):
    return " ".join(WORDS[(salt + at * at) % len(WORDS)] for at in range(words))


def write_pairs(path, tokenizer, pairs):
    encodings = tokenizer.encode_batch(pairs)
    firsts = [[at for at, side in enumerate(each.sequence_ids) if side == 0] for each in encodings]
    count, store = len(pairs), open_store(path)
    documents = Documents(
        ids=np.concatenate([each.ids for each in encodings]),
        lengths=np.array([len(each) for each in encodings]),
        prefix=np.array([each.sequence_ids.index(1) for each in encodings]),
        suffix=np.ones(count, np.int64),
        inputs=np.zeros(count, np.int64),
        lines=np.arange(1, count + 1),
        document_columns={
            "first_start": np.array([each[0] for each in firsts], np.uint32),
            "first_stop": np.array([each[-1] + 1 for each in firsts], np.uint32),
        },
    )
    schema = make_schema([FIRST_START, FIRST_STOP], size=60_000)
    writer = ShardWriter(store, schema)
    writer.add(documents)
    provenance = Provenance(inputs=[Input(name="pairs")], options={}, counts=Counts(read=count, stored=count))
    publish(store, schema, b"{}", writer.close(), provenance)
    return Corpus(path)


@pytest.fixture(scope="module", params=["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def stored(request, tmp_path_factory):
    """Blocks have 64 tokens, so the longest sides span several."""
    tokenizer, sizes = (
        Tokenizer.from_pretrained(request.param),
        [1, 2, 5, 6, 7, 8, 13, 14, 15, 16, 17, 70, 150],
    )
    pairs = [(text(one, two), text(two, one + 1)) for one, two in itertools.product(sizes, sizes)]
    return write_pairs(tmp_path_factory.mktemp("pairs"), tokenizer, pairs), tokenizer, pairs


def rows_of(batches):
    return [
        (int(piece.document), batch["input_ids"][piece.row, : piece.length].tolist(), int(start))
        for batch in batches
        for piece, start in zip(batch.pieces, batch["second_start"], strict=True)
    ]


@pytest.mark.parametrize("width", [15, 16, 17, 139])
def test_pairs_are_truncated_as_the_tokenizer_does(stored, width):
    corpus, tokenizer, pairs = stored
    tokenizer.enable_truncation(width, strategy="longest_first")
    wanted = [
        (at, each.ids, each.sequence_ids.index(1)) for at, each in enumerate(tokenizer.encode_batch(pairs))
    ]
    stream = TokenStream(corpus, Bucket(width, batch_size=7, overflow="truncate"), objective=Joined())
    assert sorted(rows_of(stream)) == wanted

    summary, kept = stream.summary(), sum(len(ids) for _, ids, _ in wanted)
    assert (summary.tokens, summary.tokens_truncated) == (kept, corpus.num_tokens - kept)
    assert summary.documents_cut == sum(len(ids) > width for ids in corpus)
    found = stream.positions_of(range(len(pairs)))
    assert sorted(zip(found.document, found.length, strict=True)) == [(at, len(ids)) for at, ids, _ in wanted]


def test_a_fork_delivers_each_record_that_is_left_once(stored):
    corpus = stored[0]
    first = TokenStream(corpus, Bucket(16, batch_size=5, overflow="truncate"), objective=Joined())
    stream = first.fork(at=9, layout=Pad(90, batch_size=3, overflow="truncate"))
    rows = rows_of(stream)
    assert sorted(document for document, _, _ in rows) == list(range(len(corpus)))
    whole = sorted(
        rows_of(TokenStream(corpus, Pad(90, batch_size=3, overflow="truncate"), objective=Joined()))
    )
    assert rows[45:] == [whole[document] for document, _, _ in rows[45:]]

    mixed = rows_of(first.fork(at=9, source=Mix({corpus: 1}, tokens=5000)))
    assert {document for document, _, _ in mixed} == set(range(len(corpus)))


def test_what_cannot_keep_a_record_whole_is_refused(stored):
    corpus = stored[0]
    with pytest.raises(UsageError, match="Pack puts several in one"):
        TokenStream(corpus, Pack(16, batch_size=2), objective=Joined())
    with pytest.raises(UsageError, match="Leave out `overlap`"):
        TokenStream(corpus, Pad(16, batch_size=2, overlap=2), objective=Joined())
    with pytest.raises(UsageError, match="no room even for a record's special tokens"):
        TokenStream(corpus, Pad(2, batch_size=2, overflow="truncate"), objective=Joined()).batch_at(0)
    with pytest.raises(UsageError, match="parts of some records"):
        TokenStream(corpus, Pad(16, batch_size=2), objective=CausalLM()).fork(
            at=20, layout=Pad(16, batch_size=2, overflow="truncate"), objective=Joined()
        )
