"""What is written is what is read, at every size."""

import dataclasses
import itertools
import pickle
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.corpora import as_documents, make_documents, make_schema, varied_lengths, write_corpus
from tokenfeed.shards import Corpus
from tokenfeed.shards.arrays import dump_arrays, load_arrays, starts_of
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.format import writer
from tokenfeed.shards.format.block import BLOCK_TOKENS, label, parse_blocks
from tokenfeed.shards.format.index import ShardIndex
from tokenfeed.shards.format.manifest import (
    LOSS_MASK,
    Column,
    Counts,
    Input,
    Provenance,
    digest,
    write_manifest,
)
from tokenfeed.shards.format.reader import decompress
from tokenfeed.shards.format.tokenizer import choose_pad_id
from tokenfeed.shards.format.writer import ShardWriter, publish
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.shards.storage.store import LocalStore


def assert_holds(corpus, documents):
    assert (len(corpus), corpus.num_tokens) == (len(documents), sum(map(len, documents)))
    assert [ids.tolist() for ids in corpus] == documents
    assert [corpus[number].tolist() for number in range(len(corpus))] == documents
    corpus.verify()


@pytest.mark.parametrize(
    "lengths",
    [
        [1],
        [63],
        [64],
        [65],
        [128],
        [129, 1],
        [1] * 513,
        [63, 1, 1, 64, 65, 63, 127, 1, 128, 64],
        # Longer than a shard, and than the blocks that one read takes.
        [5, 64 * 200 + 1, 5, 64 * 64, 64 * 64],
        varied_lengths(211, 150),
    ],
    ids=lambda lengths: f"{len(lengths)}-{sum(lengths)}",
)
def test_documents_come_back_at_awkward_sizes(tmp_path, lengths):
    documents = make_documents(lengths)
    assert_holds(write_corpus(tmp_path, documents), documents)


def test_documents_come_back_around_the_real_block_size(tmp_path):
    documents = make_documents([BLOCK_TOKENS - 1, 1, BLOCK_TOKENS + 1, BLOCK_TOKENS, 2 * BLOCK_TOKENS + 7])
    corpus = write_corpus(tmp_path, documents, block_tokens=BLOCK_TOKENS)
    assert_holds(corpus, documents)
    assert reader_of(corpus).index(0).block_offset.tolist() == [0, 0, 32768, 0, 0, 32768, 65536]


@pytest.mark.parametrize(("size", "dtype"), [(65536, "uint16"), (65537, "uint32"), (2**32, "uint32")])
def test_the_largest_id_decides_the_type_and_survives(tmp_path, size, dtype):
    documents = [[size - 1, 0], [size - 2] * 70]
    corpus = write_corpus(tmp_path, documents, size=size)
    assert_holds(corpus, documents)
    assert corpus[0].dtype == dtype


def test_indexing_is_that_of_a_list(tmp_path):
    documents = make_documents([3, 70, 5])
    corpus = pickle.loads(pickle.dumps(write_corpus(tmp_path, documents)))
    assert [corpus[number].tolist() for number in (-1, -3, np.uint8(1))] == [documents[n] for n in (2, 0, 1)]
    corpus[0][:] = 9
    assert corpus[0].tolist() == documents[0]
    for number in (3, -4):
        with pytest.raises(IndexError, match="has 3"):
            corpus[number]
    with pytest.raises(TypeError):
        corpus[1.0]


def test_columns_follow_their_documents_across_cuts(tmp_path):
    documents = make_documents([3, 200, 1, 64, 65])
    offsets = [np.arange(len(ids), dtype=np.int32) - 2 for ids in documents]
    names = ["", "a long one ☃", "x" * 1000, "\0", "last"]
    corpus = write_corpus(
        tmp_path,
        documents,
        token_columns={"offset": offsets},
        document_columns={"name": np.array(names, object), "start": np.array([2**40, -1, 0, 1, 2])},
    )
    found = [corpus.columns(number) for number in range(5)]
    assert [each["offset"].tolist() for each in found] == [values.tolist() for values in offsets]
    assert [(each["name"], each["start"]) for each in found] == list(
        zip(names, [2**40, -1, 0, 1, 2], strict=True)
    )


def test_without_a_loss_mask_every_token_is_a_label(tmp_path):
    reader = reader_of(write_corpus(tmp_path, make_documents([3, 70])))
    blocks = parse_blocks(decompress(reader.fetch(np.array([2, 0]))), [LOSS_MASK])
    assert blocks.token_columns["loss_mask"].tolist() == [1] * 9


def written(store, parts):
    shard_writer = ShardWriter(store, make_schema([LOSS_MASK], block_tokens=8, shard_blocks=3))
    for part in parts:
        shard_writer.add(part)
    return shard_writer.close()


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 26), st.booleans()), min_size=1, max_size=20))
def test_the_bytes_do_not_depend_on_how_add_calls_divide_the_documents(spec):
    documents = make_documents([length for length, _ in spec])
    whole = as_documents(documents, token_columns={"loss_mask": [np.array(ids) % 2 for ids in documents]})
    call = np.cumsum([starts_call for _, starts_call in spec])
    parts = [whole.select(call == number) for number in range(call[-1] + 2)]
    store = open_store("memory://divided")
    assert written(store, parts) == written(store, [whole])


def test_very_short_documents_end_a_shard_early(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_SHARD_DOCUMENTS", 100)
    documents = [[number] for number in range(300)]
    corpus = write_corpus(tmp_path, documents)
    assert [shard.documents for shard in reader_of(corpus).manifest.shards] == [128, 128, 44]
    assert_holds(corpus, documents)


def test_origins_add_each_shards_bases(tmp_path):
    store, schema = open_store(tmp_path), make_schema(shard_blocks=2)
    inputs, lines = [0, 0, 0, 1, 1, 3, 3], [1, 2, 2**33, 7, 7, 1, 300]
    content = as_documents(make_documents([30] * 7))
    shard_writer = ShardWriter(store, schema)
    shard_writer.add(dataclasses.replace(content, inputs=np.array(inputs), lines=np.array(lines)))
    shards = [
        msgspec.structs.replace(each, shard=msgspec.structs.replace(each.shard, input_base=1, line_base=10))
        for each in shard_writer.close()
    ]
    provenance = Provenance(
        inputs=[Input(name=name) for name in "abcde"], options={}, counts=Counts(read=7, stored=7)
    )
    publish(store, schema, b"{}", shards, provenance)
    assert [Corpus(tmp_path).origin(number) for number in range(7)] == [
        ("bcde"[source], line + 10) for source, line in zip(inputs, lines, strict=True)
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.array([1, 2, 1000])}, "from 0 to 999"),
        ({"ids": np.array([1, -1, 2])}, "from 0 to 999"),
        ({"lengths": np.array([3, 0])}, "positive"),
        ({"lengths": np.array([1, 1])}, "add up"),
        ({"prefix": np.array([0, 2])}, "must fit"),
        ({"suffix": np.array([-1, 0])}, "must fit"),
        ({"document_columns": {}}, "columns of the schema"),
        ({"token_columns": {"loss_mask": np.ones(3)}}, "columns of the schema"),
        ({"document_columns": {"n": np.array([1])}}, "one value for each document"),
        ({"document_columns": {"n": np.array([1, 256])}}, "uint8 cannot hold"),
        ({"lines": np.array([2, 1])}, "backwards"),
    ],
)
def test_the_writer_refuses_what_it_would_store_wrongly(tmp_path, change, message):
    good = as_documents([[1, 2], [3]], document_columns={"n": np.array([1, 255])})
    shard_writer = ShardWriter(open_store(tmp_path), make_schema([Column("n", "document", "uint8")]))
    with pytest.raises(ValueError, match=message):
        shard_writer.add(dataclasses.replace(good, **change))
        shard_writer.close()
    assert list(tmp_path.iterdir()) == []


def test_lengths_past_32_bits_are_stored_and_summed_exactly():
    for lengths in ([2**31 - 1, 1, 1], [2**32 - 1, 2**32 - 1, 3], [2**32, 1], [255] * 300):
        stored = load_arrays(dump_arrays({"length": np.array(lengths)}))["length"]
        assert starts_of(stored).tolist() == [0, *itertools.accumulate(lengths)]


def test_a_cut_far_into_a_huge_document_keeps_its_place():
    numbers = np.array([2**33, 2**32 + 64, 2**32 + 66], "<u8").tobytes()
    arrays = np.array([1, 2, 2, 0, 2, 0, 0], "<u4").tobytes() + bytes(4)
    blocks = parse_blocks([label("0" * 32, 0) + numbers + arrays])
    found = [values.tolist() for values in (blocks.document, blocks.offset, blocks.stop, blocks.length)]
    assert found == [[2**33], [2**32 + 64], [2**32 + 66], [2**32 + 66]]


def test_totals_and_byte_offsets_past_32_bits_equal_those_from_python_integers(tmp_path, monkeypatch):
    """Only the manifest, index and table are this large: the tokens are never read."""
    store, small = open_store(tmp_path), reader_of(write_corpus(tmp_path, [[1]])).manifest
    zeros, ones = np.zeros(3, int), np.ones(3, int)
    index = ShardIndex(
        np.array([2**31, 2**32, 5]), zeros, zeros, zeros, ones, np.arange(3), ones, zeros
    ).dump()
    table = dump_arrays({"sectors": np.full(2 * 70_000, 255)})
    sizes = {"blocks": 70_000, "documents": 2**32 + 1, "tokens": 2**63 - 1}
    shard = msgspec.structs.replace(small.shards[0], index=digest(index), **sizes)
    manifest = msgspec.structs.replace(small, shards=[shard, shard], table=digest(table))
    store.write(shard.index_file, index)
    store.write(manifest.table_file, table)
    write_manifest(store, manifest)

    corpus = Corpus(tmp_path)
    assert (len(corpus), corpus.num_tokens) == (2**33 + 2, 2**64 - 2)
    assert corpus.origin(2**32 + 3).line == 3
    assert starts_of(reader_of(corpus).index(1).length)[-1] == 2**31 + 2**32 + 5
    monkeypatch.setattr(LocalStore, "read_ranges", lambda _, ranges: ranges)
    [member] = reader_of(corpus).fetch(np.array([139_999]))
    assert member.data == (shard.file, 69_999 * 255 * 512, 255 * 512)


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    documents = make_documents([3, 70])
    variants = [
        write_corpus(tmp_path / "a", documents),
        write_corpus(tmp_path / "b", documents[::-1]),
        write_corpus(tmp_path / "c", documents, wrap=(0, 1)),
        write_corpus(tmp_path / "d", documents, pad_id=5),
        write_corpus(tmp_path / "e", documents, token_columns={"loss_mask": [np.uint8([1] * 73)]}),
    ]
    assert len({corpus.fingerprint for corpus in variants}) == 5
    assert Corpus((tmp_path / "a").rename(tmp_path / "moved")).fingerprint == variants[0].fingerprint


@pytest.mark.parametrize(
    ("own", "added", "eos", "expected"),
    [
        (0, {"<|finetune_right_pad_id|>": 4}, 2, 0),
        (None, {"<|reserved_0|>": 3, "<|finetune_right_pad_id|>": 4}, 2, 4),
        (None, {"<|reserved_1|>": 5, "<|reserved_0|>": 3}, 2, 3),
        (None, {"<tool>": 3}, 2, 2),
        (None, {}, None, 0),
    ],
)
def test_the_pad_id_is_chosen_in_the_documented_order(own, added, eos, expected):
    assert choose_pad_id(own, added, eos) == expected


def test_reading_a_folder_loads_no_heavy_library(tmp_path):
    write_corpus(tmp_path, [[1, 2]])
    code = (
        "import sys; from tokenfeed.shards import Corpus; c = Corpus(sys.argv[1]); c.verify(); print(c[0], "
        "{'torch', 'transformers', 'fsspec', 'pyarrow', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "[1 2] set()\n"
