"""What readers fetch, stored plans, and what damage does."""

import itertools
import shutil
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import zstandard

from support.batches import plains
from support.corpora import make_documents, repeat_shards, varied_lengths, write_corpus
from tokenfeed.shards import DataError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.format.reader import _one_by_one, decompress, decompress_ahead
from tokenfeed.shards.storage.store import LocalStore
from tokenfeed.stream import Concat, Pack, Pad, TokenStream
from tokenfeed.stream.core.sources import Sources
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.reading import schedule
from tokenfeed.stream.reports import notices

PACK = Pack(16, batch_size=2)
#: For whole epochs of the large corpus, whose time goes with the number of batches.
WIDE = Pack(16, batch_size=10)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """About 100 buffers, of documents that fit in a block."""
    return write_corpus(
        tmp_path_factory.mktemp("large"), make_documents(varied_lengths(6500, 64)), shard_blocks=64
    )


@pytest.fixture
def fetched(monkeypatch):
    counts, fetch = Counter(), Sources.fetch
    monkeypatch.setattr(
        Sources, "fetch", lambda self, blocks: counts.update(blocks.tolist()) or fetch(self, blocks)
    )
    return counts


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """The folders of the whole files that are read, with an empty plan cache."""
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "cache"))
    folders, read = set(), LocalStore.read
    monkeypatch.setattr(
        LocalStore, "read", lambda self, name: folders.add(name.split("/")[0]) or read(self, name)
    )
    return folders


def test_len_reads_no_tokens(large, layout, fetched):
    assert len(TokenStream(large, layout)) and not fetched


def test_one_reader_fetches_each_block_once(large, fetched):
    list(TokenStream(large, PACK, lanes=12))
    assert list(fetched.values()) == [1] * reader_of(large).block_starts[-1]


def test_one_lane_fetches_nothing_again_for_the_short_batch(large, fetched):
    batches = list(TokenStream(large, Pad(64, batch_size=7), lanes=1))
    assert len(batches[-1].pieces) == 6500 % 7
    assert list(fetched.values()) == [1] * reader_of(large).block_starts[-1]


def test_ranks_that_divide_the_lanes_fetch_little_twice(large, fetched):
    for rank in range(4):
        list(TokenStream(large, WIDE, lanes=4, dp_rank=rank, dp_world_size=4, drop_last=True))
    assert fetched.total() < 1.05 * reader_of(large).block_starts[-1]


def test_a_late_start_fetches_one_buffer(large, fetched):
    loader = TokenStream(large, PACK).loader()
    loader.seek(len(loader) * 99 // 100)
    next(iter(loader))
    assert fetched.total() < 2.5 * reader_of(large).block_starts[-1] / 100


def test_a_reader_short_of_memory_reads_again_warns_and_stays_right(corpus, layout, monkeypatch, fetched):
    expected = plains(TokenStream(corpus, layout, lanes=5))
    before = fetched.total()
    monkeypatch.setattr(schedule, "MEMORY", 10_000)
    with pytest.warns(UserWarning, match="reads blocks several times"):
        assert plains(TokenStream(corpus, layout, lanes=5)) == expected
    assert fetched.total() > 3 * before


def test_reading_ahead_gives_the_same_batches(corpus, layout, monkeypatch):
    expected = plains(TokenStream(corpus, layout, lanes=5))
    monkeypatch.setattr(LocalStore, "remote", True)
    assert plains(TokenStream(corpus, layout, lanes=5)) == expected


def test_a_zstd_build_that_cannot_decompress_many_frames_at_once_gives_the_same_batches(corpus, monkeypatch):
    expected = plains(TokenStream(corpus, WIDE, lanes=5))
    monkeypatch.setattr(zstandard, "backend_features", set())
    assert plains(TokenStream(corpus, WIDE, lanes=5)) == expected


def test_decompressing_ahead_treats_every_flipped_bit_as_decompressing_does(corpus):
    def outcome(read):
        try:
            return [bytes(payload) for payload in read()]
        except DataError as error:
            return str(error)

    *before, member = reader_of(corpus).fetch(np.arange(3))
    outcomes = set()
    with ThreadPoolExecutor(1) as pool:
        for bit in range(8 * len(member.data)):
            data = bytearray(member.data)
            data[bit // 8] ^= 1 << bit % 8
            members = [*before, member._replace(data=bytes(data))]
            expected = outcome(partial(_one_by_one, members))
            assert outcome(partial(decompress, members)) == expected
            assert outcome(decompress_ahead(members, pool)) == expected
            outcomes.add(str(expected))
    assert any("block 2 does not decompress" in each for each in outcomes)


def test_too_few_lanes_for_the_readers_names_the_cure(large, monkeypatch):
    monkeypatch.setattr(notices, "_LARGE_CORPUS_BUFFERS", 50)
    with pytest.warns(UserWarning, match="lanes=64 to read it once"):
        next(iter(TokenStream(large, PACK, dp_rank=0, dp_world_size=64).loader()))
    with warnings.catch_warnings(action="error"):
        next(iter(TokenStream(large, PACK, dp_rank=0, dp_world_size=64, lanes=64).loader()))


def test_a_cached_plan_is_used_for_the_same_settings_only(large, opened):
    expected = plains(TokenStream(large, WIDE))
    opened.clear()
    assert plains(TokenStream(large, WIDE)) == expected
    assert "index" not in opened
    for change in ({"seed": 1}, {"layout": Pack(15, batch_size=10)}, {"objective": None}):
        opened.clear()
        TokenStream(**{"source": large, "layout": WIDE} | change)
        assert "index" in opened


def test_a_plan_saved_with_the_corpus_needs_no_index(corpus, tmp_path):
    copy = shutil.copytree(corpus.url, tmp_path / "copy")
    timeline_of(TokenStream(copy, WIDE)).save_plans()
    shutil.rmtree(copy / "index")
    assert plains(TokenStream(copy, WIDE)) == plains(TokenStream(corpus, WIDE))


def test_a_damaged_or_unwritable_cache_changes_nothing(large, opened, tmp_path, monkeypatch):
    expected = len(TokenStream(large, PACK))
    [plan] = (tmp_path / "cache" / "plans").iterdir()
    plan.write_bytes(plan.read_bytes()[:-3])
    with pytest.warns(UserWarning, match="is damaged"):
        assert len(TokenStream(large, PACK)) == expected
    monkeypatch.setenv("TOKENFEED_CACHE", str(plan))
    assert len(TokenStream(large, PACK)) == expected


def test_a_plan_that_the_blocks_contradict_is_an_error(corpus, opened, tmp_path):
    corpus = shutil.copytree(corpus.url, tmp_path / "copy")
    [stage] = timeline_of(TokenStream(corpus, PACK)).sequence(0).stages
    stage.plan.counts[3] -= 1
    stage.save()
    with pytest.raises(DataError, match="do not hold what the plan says"):
        list(TokenStream(corpus, PACK))


def flip(shard, other):
    data = bytearray(shard.read_bytes())
    data[540] ^= 1
    shard.write_bytes(data)


def swap(shard, other):
    first, second = shard.read_bytes(), other.read_bytes()
    shard.write_bytes(second)
    other.write_bytes(first)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "damage",
    [
        flip,
        swap,
        lambda shard, _: shard.write_bytes(shard.read_bytes()[:2048]),
        lambda shard, _: shard.unlink(),
    ],
    ids=["flipped", "swapped", "cut", "missing"],
)
def test_damage_names_the_shard_after_only_right_batches(corpus, tmp_path, damage, workers):
    copy = shutil.copytree(corpus.url, tmp_path / "copy")
    shard, other = (Path(copy, reader_of(corpus).manifest.shards[number].file) for number in (30, 50))
    damage(shard, other)
    loader, seen = TokenStream(copy, PACK, shuffle=False).loader(num_workers=workers), []
    with pytest.raises(DataError, match=shard.name):
        seen.extend(loader)
    assert len(seen) == loader.position > 100
    assert plains(seen) == plains(itertools.islice(TokenStream(corpus, PACK, shuffle=False), len(seen)))


def test_an_iterator_that_has_failed_does_not_pass_for_finished(corpus, tmp_path):
    copy = shutil.copytree(corpus.url, tmp_path / "copy")
    batches = iter(TokenStream(copy, PACK))
    shutil.rmtree(copy / "shards")
    for _ in range(2):
        with pytest.raises(DataError, match="is missing"):
            next(batches)


@pytest.mark.parametrize("copies", [2100, 4200])
def test_lengths_past_two_to_the_31_and_32(tmp_path, copies):
    length = 2**20 + 1
    one = write_corpus(tmp_path, [np.arange(length) % 1000], block_tokens=32_768, shard_blocks=1024)
    huge = repeat_shards(one, copies)
    total = copies * length
    assert huge.num_tokens == total > 2**31
    assert len(TokenStream(huge, Pad(4096, batch_size=3))) == -(-copies * 257 // 3)
    stream = TokenStream(huge, Concat(4096, batch_size=1), shuffle=False)
    assert (len(stream), stream.summary().tokens) == (-(-total // 4096), total)
    [piece] = stream.batch_at(len(stream) - 1).pieces
    assert (piece.document, piece.offset, piece.length) == (copies - 1, length - total % 4096, total % 4096)
