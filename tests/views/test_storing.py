"""A stored view or a merge has the documents, columns, origins and lineage of its sources."""

import numpy as np
import pytest

from support.building import snapshot, texts_of
from support.corpora import make_documents, varied_lengths, write_corpus
from support.scored import KEEP, columns_of, make_records
from tokenfeed import tools
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.views.lineage import Lineage
from tokenfeed.tools import annotate

DOCUMENTS = make_documents([*varied_lengths(100, 40), 64 * 9 + 1, *varied_lengths(99, 150)])


@pytest.fixture
def corpus(tmp_path):
    columns = {
        "token_columns": {"loss_mask": [(np.array(ids) % 2).astype(np.uint8) for ids in DOCUMENTS]},
        "document_columns": {"note": np.array([f"note {at}" for at in range(200)], object)},
    }
    return annotate(write_corpus(tmp_path / "corpus", DOCUMENTS, **columns), {"n": range(200)})


def rows(corpus):
    table = corpus.table().drop_columns("document").to_pylist()
    return [
        (ids.tolist(), str(corpus.columns(at)), corpus.origin(at), table[at]) for at, ids in enumerate(corpus)
    ]


def ancestry(corpus, kind):
    """Each document's parent or root, as its fingerprint and the document's number there."""
    lineage = Lineage(reader_of(corpus))
    names = lineage.roots if kind == "root" else lineage.parents
    shards = range(len(reader_of(corpus).manifest.shards))
    return [
        (names[at], number)
        for shard in shards
        for at, number in zip(*lineage.of_shard(shard, kind), strict=True)
    ]


@pytest.mark.parametrize("where", ["n % 3 = 1", "n <> 70", "n > 150", "n = 100", "true"])
def test_a_stored_view_is_the_view(corpus, tmp_path, where):
    view = corpus.select(where)
    stored = tools.build(view, tmp_path / "stored")
    stored.verify()
    assert rows(stored) == rows(view)
    assert ancestry(stored, "parent") == [(corpus.fingerprint, number) for number in view.documents]
    counts = reader_of(stored).manifest.provenance.counts
    assert (counts.read, counts.stored + sum(counts.skipped.values())) == (200, 200)


def test_roots_last_through_stored_views_and_merges(corpus, tmp_path):
    odd = tools.build(corpus.select("n % 2 = 1"), tmp_path / "odd")
    merged = tools.build([odd.select("n > 100"), corpus.select("n < 3")], tmp_path / "merged")
    assert rows(merged) == rows(corpus.select("n % 2 = 1 AND n > 100")) + rows(corpus.select("n < 3"))
    assert ancestry(merged, "root") == [(corpus.fingerprint, at) for at in [*range(101, 200, 2), 0, 1, 2]]
    assert ancestry(merged, "parent")[0] == (odd.fingerprint, 50)


def test_a_merge_joins_columns_and_can_be_appended_to(build, tmp_path):
    records = make_records(300)
    first = build(records[:50], tmp_path / "first", keep=KEEP)
    second = build(records[50:299], tmp_path / "second", keep=KEEP[1:])
    with pytest.raises(UsageError, match=r"second has no column id.*allow_missing_columns=True"):
        tools.build([first, second], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
    tools.build([first, second], tmp_path / "merged", allow_missing_columns=True)
    merged = build(records[299:], tmp_path / "merged", keep=KEEP, append=True)
    assert texts_of(merged) == [each["text"] for each in records]
    ids = [each["id"] if not 50 <= at < 299 else None for at, each in enumerate(records)]
    assert merged.table(["id", "lang", "quality"]).to_pydict() == columns_of(records) | {"id": ids}
    assert ancestry(merged, "root")[298:] == [(second.fingerprint, 248), (merged.fingerprint, 299)]


def test_text_merged_with_chats_is_all_labels(tmp_path):
    text = write_corpus(tmp_path / "text", [[5, 6, 0]])
    chat = write_corpus(
        tmp_path / "chat", [[7, 0]], token_columns={"loss_mask": [np.array([0, 1], np.uint8)]}
    )
    merged = tools.build([text, chat], tmp_path / "merged")
    assert [merged.columns(at)["loss_mask"].tolist() for at in range(2)] == [[1, 1, 1], [0, 1]]


def test_a_takedown_in_place_rewrites_one_shard_and_keeps_no_old_tokens(corpus):
    expected, before = rows(corpus.select(exclude=[70])), reader_of(corpus).manifest
    after = tools.build(corpus.select(exclude=[70]), corpus.url, overwrite=True)
    manifest = reader_of(after).manifest
    assert rows(after) == expected
    assert len({each.file for each in before.shards} - manifest.files()) == 1
    earlier = before.files() - {each.file for each in before.shards} | {f"past/{before.fingerprint}.json"}
    assert {name for name, data in snapshot(after.url).items() if data} == manifest.files() | earlier


def test_storing_again_gives_the_same_bytes_and_another_view_is_refused(corpus, tmp_path):
    for name in ("a", "a", "b"):
        tools.build(corpus.select(fraction=0.5), tmp_path / name)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    with pytest.raises(UsageError, match="already holds a corpus"):
        tools.build(corpus.select(fraction=0.4), tmp_path / "a")
    next((tmp_path / "a/lineage").iterdir()).write_bytes(b"")
    with pytest.raises(DataError, match=r"lineage/.* is damaged"):
        Corpus(tmp_path / "a").verify()


def test_what_cannot_be_stored_is_refused(corpus, tmp_path):
    plain, out = write_corpus(tmp_path / "plain", [[1, 0]]), tmp_path / "out"
    texts = annotate(write_corpus(tmp_path / "texts", [[2, 0]]), {"n": ["a"]})
    for inputs, options, message in [
        (corpus.select("n < 0"), {}, "No document is chosen"),
        (corpus, {"min_tokens": 3}, "`min_tokens` is not for corpora"),
        (corpus.select("n > 0"), {"tokenizer": "any"}, "`tokenizer` is not for corpora"),
        ([corpus, plain.url], {}, r"Corpus\(path\)"),
        ([corpus, plain], {}, "different kinds of record"),
        ([plain, write_corpus(tmp_path / "other", [[1, 0]], pad_id=1)], {}, "different tokenizers: pad_id"),
        ([annotate(plain, {"n": [1]}), texts], {}, "n is string in .*texts, and int64"),
        (["some text"], {}, "needs a tokenizer"),
    ]:
        with pytest.raises(UsageError, match=message):
            tools.build(inputs, out, **options)
    with pytest.raises(UsageError, match=r"2 documents of .* would be stored more than once"):
        tools.build([corpus.select("n < 5"), corpus.select("n > 2")], out)
