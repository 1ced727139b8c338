"""Megatron's .bin and .idx files, in and out."""

import itertools
import struct

import numpy as np
import pytest

from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.tools import export_megatron, import_tokens
from tokenfeed.tools.cli import main
from tokenfeed.tools.editing.megatron import IndexWriter

DOCUMENTS = make_documents([*varied_lengths(23, 40), 16, 17, 5000, 1])
CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def write_megatron(prefix, documents, dtype="uint16", **wrong):
    """Each document is a list of sequences. `wrong` replaces parts of the index."""
    sequences = [ids for document in documents for ids in document]
    data = [np.array(ids, dtype).tobytes() for ids in sequences]
    parts = {
        "version": 1,
        "code": CODES[dtype],
        "lengths": [len(ids) for ids in sequences],
        "pointers": [0, *itertools.accumulate(map(len, data))][:-1],
        "boundaries": [0, *itertools.accumulate(map(len, documents))],
    } | wrong
    version, code, lengths, pointers, boundaries = parts.values()
    n, d = len(lengths), len(boundaries)
    index = struct.pack(f"<QBQQ{n}i{n}q{d}q", version, code, n, d, *lengths, *pointers, *boundaries)
    prefix.with_name(f"{prefix.name}.bin").write_bytes(b"".join(data))
    prefix.with_name(f"{prefix.name}.idx").write_bytes(b"MMIDIDX\0\0" + index)
    return prefix


def as_lists(corpus):
    return [ids.tolist() for ids in corpus]


def test_export_writes_the_bytes_of_megatrons_layout(tmp_path):
    prefix = export_megatron(write_corpus(tmp_path / "corpus", [[1, 258, 0], [0]]), tmp_path / "new/web")
    assert prefix == tmp_path / "new/web"
    assert {path.name: path.read_bytes() for path in prefix.parent.iterdir()} == {
        "web.bin": bytes.fromhex("0100 0201 0000 0000"),
        "web.idx": b"MMIDIDX\0\0"
        + bytes.fromhex(
            """0100000000000000 08 0200000000000000 0300000000000000
            03000000 01000000
            0000000000000000 0600000000000000
            0000000000000000 0100000000000000 0200000000000000"""
        ),
    }


def test_import_then_export_gives_the_same_files(tmp_path, tokenizer):
    source = write_megatron(tmp_path / "v1.2", [[ids] for ids in DOCUMENTS])
    corpus = import_tokens(source, tmp_path / "corpus", tokenizer=tokenizer)
    corpus.verify()
    assert as_lists(corpus) == DOCUMENTS
    export_megatron(tmp_path / "corpus", tmp_path / "v1.3")
    for extension in ("bin", "idx"):
        assert (tmp_path / f"v1.3.{extension}").read_bytes() == (tmp_path / f"v1.2.{extension}").read_bytes()


@pytest.mark.parametrize(("size", "dtype"), [(65_499, "uint16"), (65_500, "int32"), (200_000, "int32")])
def test_export_of_many_shards_picks_megatrons_id_type(tmp_path, size, dtype):
    documents = [*DOCUMENTS, [size - 1]]
    export_megatron(write_corpus(tmp_path / "corpus", documents, size=size), tmp_path / "ours.bin")
    write_megatron(tmp_path / "theirs", [[ids] for ids in documents], dtype)
    for extension in ("bin", "idx"):
        assert (tmp_path / f"ours.{extension}").read_bytes() == (
            tmp_path / f"theirs.{extension}"
        ).read_bytes()


@pytest.mark.parametrize("dtype", CODES)
def test_sequences_are_joined_and_empty_documents_are_counted(tmp_path, tokenizer, dtype):
    documents = [[], [[1, 2], [], [3, 0]], [[]], [[127]], [], [], [], [], [], [], [[4], [5]], []]
    corpus = import_tokens(
        write_megatron(tmp_path / "a", documents, dtype), tmp_path / "c", tokenizer=tokenizer
    )
    assert as_lists(corpus) == [[1, 2, 3, 0], [127], [4, 5]]
    assert [corpus.origin(number) for number in range(3)] == [("a.bin", 2), ("a.bin", 4), ("a.bin", 11)]
    counts = reader_of(corpus).manifest.provenance.counts
    assert (counts.read, counts.stored, counts.skipped) == (12, 3, {"empty": 9})
    assert counts.noted == {"joined from several sequences": 2}


@pytest.mark.parametrize("name", ["data/a", "data/a.bin", "data/a.idx", "data", "data/*", "**/a.*"])
def test_a_pair_is_read_once_however_it_is_named(tmp_path, tokenizer, name):
    (tmp_path / "data").mkdir()
    write_megatron(tmp_path / "data/a", [[[5, 0]], [[6]]])
    assert as_lists(import_tokens(tmp_path / name, tmp_path / "corpus", tokenizer=tokenizer)) == [[5, 0], [6]]


def assert_refused(prefix, tokenizer, message):
    with pytest.raises(DataError, match=message):
        import_tokens(prefix, prefix.parent / "corpus", tokenizer=tokenizer)
    assert not (prefix.parent / "corpus").exists()


@pytest.mark.parametrize("extension", ["bin", "idx"])
def test_a_file_cut_at_any_byte_or_with_bytes_added_is_refused(tmp_path, tokenizer, extension):
    prefix = write_megatron(tmp_path / "a", [[[1, 2, 0]], [[3, 0]]])
    path = tmp_path / f"a.{extension}"
    data = path.read_bytes()
    for spoiled in [*(data[:size] for size in range(len(data))), data + bytes(1), data + bytes(8)]:
        path.write_bytes(spoiled)
        assert_refused(prefix, tokenizer, f"a.{extension} is cut or inconsistent")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"lengths": [2] * 6 + [3]}, r"a\.bin .* it has 28 bytes, and a\.idx says 30"),
        ({"lengths": [2] * 5 + [1, 3]}, "offset of sequence 6"),
        ({"lengths": [-2, 6] + [2] * 5, "pointers": [0, -4, 8, 12, 16, 20, 24]}, "offset of sequence 0"),
        ({"pointers": list(range(0, 14, 2))}, "offset of sequence 1"),
        ({"boundaries": [0, 1, 2, 3, 4, 6, 5, 7]}, "do not run in order"),
        ({"boundaries": [0, 6]}, "do not run in order"),
        ({"boundaries": [1, 7]}, "do not run in order"),
        ({"boundaries": [0, 2**62, 7]}, "do not run in order"),
        ({"boundaries": []}, "no document boundaries"),
        ({"version": 2}, "has version 2"),
        ({"code": 7}, "type code 7"),
        ({"code": 4}, "offset of sequence 1"),
    ],
)
def test_an_inconsistent_index_is_refused(tmp_path, tokenizer, wrong, message):
    assert_refused(write_megatron(tmp_path / "a", [[[1, 0]]] * 7, **wrong), tokenizer, message)


def test_other_kinds_of_index_and_a_lost_half_are_refused(tmp_path, tokenizer):
    prefix, index = write_megatron(tmp_path / "a", [[[1, 0]]] * 3), tmp_path / "a.idx"
    data = index.read_bytes()
    index.write_bytes(data + bytes(3))
    assert_refused(prefix, tokenizer, "multimodal")
    index.write_bytes(b"TNTIDX\0\0" + data[8:])
    assert_refused(prefix, tokenizer, "not a Megatron index")
    index.write_bytes(data)
    (tmp_path / "a.bin").unlink()
    assert_refused(prefix, tokenizer, r"a\.bin cannot be read: No such file")


@pytest.mark.parametrize("id_", [1000, -1, 2**16 + 5])
def test_an_id_outside_the_vocabulary_is_refused_with_its_place(tmp_path, tokenizer, id_):
    prefix = write_megatron(tmp_path / "a", [[[1, 0]]] * 11 + [[], [[id_, 2]]], "int32")
    with pytest.raises(DataError, match=f"a.bin document 13: the id {id_} is not in .* 0 to 999"):
        import_tokens(prefix, tmp_path / "corpus", tokenizer=tokenizer)


def test_offsets_past_32_bits_are_written_exactly_and_a_longer_document_is_refused(tmp_path):
    with (tmp_path / "a.idx").open("wb") as file:
        index = IndexWriter(file, np.dtype("<i4"), 3)
        index.add(np.array([0, 2**31 - 1, 2**32 - 2]))
        with pytest.raises(DataError, match="Document 2 has 2,147,483,648 tokens"):
            index.add(np.array([0, 2**31]))
        index.add(np.array([0, 1]))
    found = struct.unpack("<3i3q4q", (tmp_path / "a.idx").read_bytes()[34:])
    assert found == (2**31 - 1, 2**31 - 1, 1, 0, 4 * (2**31 - 1), 8 * (2**31 - 1), 0, 1, 2, 3)


def test_export_replaces_files_only_when_told_and_only_with_whole_ones(tmp_path):
    out = tmp_path / "out/web"
    export_megatron(write_corpus(tmp_path / "old", [[1, 0]]), out)
    before = {path: path.read_bytes() for path in out.parent.iterdir()}
    new = write_corpus(tmp_path / "new", DOCUMENTS)
    with pytest.raises(UsageError, match=r"web\.bin exists already\. Pass overwrite=True"):
        export_megatron(new, out)
    last = tmp_path / "new" / reader_of(new).manifest.shards[-1].file
    last.rename(tmp_path / "aside")
    with pytest.raises(DataError, match=last.name):
        export_megatron(new, out, overwrite=True)
    assert {path: path.read_bytes() for path in out.parent.iterdir()} == before
    (tmp_path / "aside").rename(last)
    export_megatron(new, out, overwrite=True)
    assert (tmp_path / "out/web.bin").stat().st_size == 2 * Corpus(tmp_path / "new").num_tokens


def test_an_export_loses_a_mask_only_when_asked_to(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", [[1, 0]], token_columns={"loss_mask": [np.uint8([0, 1])]})
    with pytest.raises(UsageError, match=r"has loss_mask, .* ids_only=True"):
        export_megatron(corpus, tmp_path / "web")
    assert not list(tmp_path.glob("web*"))
    assert main(["export", corpus.url, "--out", str(tmp_path / "web"), "--ids-only"]) == 0
    assert np.fromfile(tmp_path / "web.bin", np.uint16).tolist() == [1, 0]


@pytest.mark.parametrize(("out", "message"), [("folder/", "not a folder"), ("memory://web", "is a URL")])
def test_export_needs_a_local_prefix(tmp_path, out, message):
    with pytest.raises(UsageError, match=message):
        export_megatron(write_corpus(tmp_path, [[1, 0]]), out)
