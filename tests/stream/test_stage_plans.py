"""Planning a mixture: how the sources are held changes no batch, and no work is done twice."""

import dataclasses

import pytest

from support.batches import plains
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.stream import Mix, Pack, TokenStream
from tokenfeed.stream.core import sources
from tokenfeed.stream.planning.mixtures import loops

pytestmark = pytest.mark.filterwarnings("ignore:.*Past 4")


@pytest.fixture(scope="module")
def stages(tmp_path_factory, corpus):
    """The last source has more shards than a region holds, and documents that leave blocks idle."""
    short = write_corpus(tmp_path_factory.mktemp("short"), make_documents([3] * 2000, 1))
    few = write_corpus(tmp_path_factory.mktemp("few"), make_documents(varied_lengths(5, 9), 2))
    return [Mix({short: 3 + number, few: 1, corpus: 9}, tokens=15_000) for number in range(6)]


@pytest.fixture
def indexes_read(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "cache"))
    read, index = [], sources.Sources.index
    monkeypatch.setattr(
        sources.Sources, "index", lambda self, shard: read.append(shard) or index(self, shard)
    )
    return read


def test_batches_do_not_depend_on_how_much_is_unpacked_at_once(stages, layout, monkeypatch, tmp_path):
    size = "batch_size" if layout.batch_size else "max_tokens"
    layout = dataclasses.replace(layout, **{size: 8 * getattr(layout, size)})
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "first"))
    expected = plains(TokenStream(stages, layout))
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "second"))
    monkeypatch.setattr(loops, "_PIECES_A_CHUNK", 7)
    monkeypatch.setattr(loops, "_BYTES_KEPT", 0)
    monkeypatch.setattr(sources, "_DOCUMENTS_AT_ONCE", 5)
    assert plains(TokenStream(stages, layout)) == expected


def test_stages_read_each_index_once_and_the_next_start_reads_none(stages, indexes_read):
    length = len(TokenStream(stages, Pack(16, batch_size=4)))
    assert sorted(indexes_read) == list(range(max(indexes_read) + 1))
    indexes_read.clear()
    assert len(TokenStream(stages, Pack(16, batch_size=4))) == length
    assert indexes_read == []
