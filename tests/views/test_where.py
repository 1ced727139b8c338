"""A filter in SQL means what it says, and its cost does not grow with the number of shards."""

import duckdb
import pytest

from support.corpora import make_documents, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.views import choice
from tokenfeed.tools import annotate


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path, make_documents([70] * 100))


@pytest.mark.parametrize(
    "where", ["user <> 'bot'", '"user" IS NOT NULL', "User.lower() <> 'bot'", "session_user <> 'bot'"]
)
def test_a_missing_column_with_the_name_of_a_macro_is_refused(corpus, where):
    with pytest.raises(UsageError, match=r"has no column '(session_)?user'"):
        corpus.select(where)


def test_a_column_named_user_is_filtered(corpus):
    corpus = annotate(corpus, {"user": ["bot", "ann"] * 50})
    assert corpus.select("user <> 'bot'").documents.tolist() == list(range(1, 100, 2))


@pytest.mark.parametrize(("group", "parses"), [(1 << 21, 2), (50, 3)])
def test_a_long_list_is_not_parsed_again_for_each_shard(corpus, monkeypatch, group, parses):
    assert len(reader_of(corpus).manifest.shards) > 5
    parsed, parse = [], duckdb.SQLExpression
    monkeypatch.setattr(duckdb, "SQLExpression", lambda text: parsed.append(text) or parse(text))
    monkeypatch.setattr(choice, "_GROUP_DOCUMENTS", group, raising=False)
    view = corpus.select(f"document IN {tuple(range(0, 3000, 3))}", exclude=[3])
    assert view.documents.tolist() == [0, *range(6, 100, 3)]
    assert view.num_tokens == 70 * 33
    assert len(parsed) == parses


@pytest.mark.parametrize(
    "where",
    [
        "(" * 100_000 + "tokens > 1",
        "abs(" * 400 + "tokens" + ")" * 400 + " > 1",
        "CASE WHEN true THEN " * 400 + "true" + " END" * 400,
        "tokens" + " + 1" * 900 + " > 1",
        "tokens" + " + 1" * 5000 + " > 1",
        "NOT " * 5000 + "true",
    ],
    ids=["brackets", "calls", "cases", "sum", "longer sum", "nots"],
)
def test_a_very_deep_filter_gets_a_short_refusal(corpus, where):
    with pytest.raises(UsageError, match="nested too deeply") as caught:
        corpus.select(where)
    assert len(str(caught.value)) < 500


def test_a_filter_at_the_limit_of_depth_runs_and_brackets_in_text_do_not_count(corpus):
    where = "(" * 100 + f"document < 2 AND input <> '{'(' * 200}'" + ")" * 100
    assert corpus.select(where).documents.tolist() == [0, 1]
