"""Damage raises an error that names the file. It never gives wrong tokens, or too few."""

import json

import msgspec
import pytest
import zstandard

from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import Corpus, DataError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.format import writer
from tokenfeed.shards.format.manifest import write_manifest
from tokenfeed.shards.format.reader import Member, decompress
from tokenfeed.shards.format.tar import wrap_member
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.shards.storage.store import LocalStore

DOCUMENTS = make_documents(varied_lengths(40, 90))


@pytest.fixture
def manifest(tmp_path):
    return reader_of(write_corpus(tmp_path, DOCUMENTS)).manifest


def flipped(data, place, bits=1):
    return data[:place] + bytes([data[place] ^ bits]) + data[place + 1 :]


def assert_noticed(folder, name, read=list):
    """Both reading and `verify` name the file, and `verify` names no other."""
    for action in (read, Corpus.verify):
        with pytest.raises(DataError) as caught:
            action(Corpus(folder))
        assert [line.split()[0] for line in str(caught.value).splitlines()] == [f"{folder}/{name}"]


def test_no_flipped_bit_in_a_member_changes_what_is_read(tmp_path, manifest):
    store, shard = open_store(tmp_path), manifest.shards[0]
    member = store.read(shard.file)[:1024]
    right = decompress([Member(store, shard, 0, member)])
    harmless = 0
    for place in range(len(member)):
        for bit in range(8):
            try:
                found = decompress([Member(store, shard, 0, flipped(member, place, 1 << bit))])
            except DataError as error:
                assert f"{shard.file} is damaged: block 0" in str(error)
            else:
                assert found == right
                harmless += 1
    # zstd leaves a few bits of a frame unused.
    assert harmless < 32


SPOILERS = {
    "flipped": lambda data: flipped(data, len(data) // 2 if len(data) < 2048 else 1024 + 512 + 40),
    "cut": lambda data: data[: len(data) // 2 - 1],
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "missing": None,
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("kind", ["shard", "index", "table", "tokenizer"])
def test_a_spoiled_file_is_named(tmp_path, manifest, kind, spoiler):
    name, read = {
        "shard": (manifest.shards[1].file, list),
        "index": (manifest.shards[1].index_file, lambda corpus: corpus[manifest.shards[0].documents]),
        "table": (manifest.table_file, list),
        "tokenizer": (manifest.tokenizer.file, Corpus.load_tokenizer),
    }[kind]
    path = tmp_path / name
    if SPOILERS[spoiler]:
        path.write_bytes(SPOILERS[spoiler](path.read_bytes()))
    else:
        path.unlink()
    assert_noticed(tmp_path, name, read)


@pytest.mark.parametrize("ending", [b"", bytes(1024)], ids=["bare", "closed-like-a-whole-tar"])
def test_a_shard_cut_at_a_member_boundary_is_named(tmp_path, manifest, ending):
    path = tmp_path / manifest.shards[0].file
    path.write_bytes(path.read_bytes()[: 7 * 1024] + ending)
    assert_noticed(tmp_path, manifest.shards[0].file)


def test_two_swapped_shards_are_both_named(tmp_path, manifest):
    first, second = (tmp_path / shard.file for shard in manifest.shards[:2])
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    with pytest.raises(DataError, match=f"{first.name} is damaged: block 0"):
        Corpus(tmp_path)[0]
    with pytest.raises(DataError, match=f"{first.name} is damaged.*\n.*{second.name} is damaged"):
        Corpus(tmp_path).verify()


@pytest.mark.parametrize("rewrapped", [False, True])
def test_two_swapped_blocks_are_noticed_even_under_the_right_tar_headers(tmp_path, manifest, rewrapped):
    shard = manifest.shards[0]
    data = (tmp_path / shard.file).read_bytes()
    members = [data[1024:2048], data[:1024]]
    if rewrapped:
        frames = [member[512:][: int(member[124:135], 8)] for member in members]
        members = [wrap_member(shard.id, number, frame) for number, frame in enumerate(frames)]
    (tmp_path / shard.file).write_bytes(b"".join(members) + data[2048:])
    assert_noticed(tmp_path, shard.file)


@pytest.mark.parametrize("spoil", [lambda data: flipped(data, len(data) - 1), lambda data: data + bytes(512)])
def test_verify_also_sees_damage_that_reading_passes_by(tmp_path, manifest, spoil):
    path = tmp_path / manifest.shards[-1].file
    path.write_bytes(spoil(path.read_bytes()))
    assert [ids.tolist() for ids in Corpus(tmp_path)] == DOCUMENTS
    with pytest.raises(DataError, match=path.name):
        Corpus(tmp_path).verify()


def test_verify_compares_the_index_with_its_shard(tmp_path, manifest):
    first, second, *rest = manifest.shards
    shards = [msgspec.structs.replace(first, index=second.index), second, *rest]
    write_manifest(open_store(tmp_path), msgspec.structs.replace(manifest, shards=shards))
    with pytest.raises(DataError, match=f"its lengths are not those in {first.file}"):
        Corpus(tmp_path).verify()


def test_any_changed_or_missing_byte_of_the_manifest_is_noticed(tmp_path, monkeypatch):
    write_corpus(tmp_path, DOCUMENTS[:2])
    data = (tmp_path / "manifest.json").read_bytes()
    for place in range(len(data)):
        for spoiled in (flipped(data, place), flipped(data, place, 0x80), data[:place]):
            monkeypatch.setattr(LocalStore, "read", lambda *_, found=spoiled: found)
            with pytest.raises(DataError, match=r"manifest\.json is damaged"):
                Corpus(tmp_path)


@pytest.mark.parametrize("text", ["[]", "{}", '{"format_version": "1"}', '{"name": "a web app"}'])
def test_another_programs_manifest_is_refused(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(DataError, match="tokenfeed did not write it"):
        Corpus(tmp_path)


def test_a_manifest_cannot_name_a_file_outside_the_corpus(tmp_path, manifest):
    write_manifest(open_store(tmp_path), msgspec.structs.replace(manifest, table="../../other"))
    with pytest.raises(DataError, match=r"manifest\.json is damaged.*table"):
        Corpus(tmp_path)


def test_a_newer_format_version_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 2, "anything": "else"}))
    with pytest.raises(DataError, match=r"has format version 2, .* reads up to version 1\. Upgrade"):
        Corpus(tmp_path)


def test_a_rebuild_with_another_zstd_changes_no_file_of_the_old_corpus(tmp_path, manifest, monkeypatch):
    before = Corpus(tmp_path)
    other = zstandard.ZstdCompressor(level=-50, write_checksum=True)
    monkeypatch.setattr(writer, "compressor", lambda: other)
    after = write_corpus(tmp_path, DOCUMENTS)
    assert reader_of(after).manifest.shards[0].checksum != manifest.shards[0].checksum
    assert after.fingerprint == before.fingerprint
    before.verify()


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(DataError, match="taken cannot be written"):
        open_store(tmp_path).write("taken", b"data")
    with pytest.raises(DataError, match="taken cannot be read"):
        open_store(tmp_path).read("taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
