"""A view is a corpus with exactly the documents chosen."""

import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.corpora import make_documents, repeat_shards, varied_lengths, write_corpus
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import choice_of, reader_of, save_view, view_of, whole_of
from tokenfeed.shards.views import bitmaps, choice, where
from tokenfeed.tools import export_megatron, import_tokens

DOCUMENTS = make_documents([*varied_lengths(150, 40), 64 * 70 + 1, 3, 64, 65, *varied_lengths(146, 150)])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    masks = [(np.array(ids) % 2).astype(np.uint8) for ids in DOCUMENTS]
    return write_corpus(tmp_path_factory.mktemp("views"), DOCUMENTS, token_columns={"loss_mask": masks})


@pytest.fixture
def copy(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "cache"))
    return Corpus(shutil.copytree(corpus.url, tmp_path / "copy"))


@settings(max_examples=25)
@given(st.sets(st.integers(0, 299), max_size=80), st.booleans())
def test_a_view_has_the_chosen_documents_and_no_others(corpus, numbers, inside):
    view = corpus.select(documents=numbers) if inside else corpus.select(exclude=numbers)
    chosen = [number for number in range(300) if (number in numbers) == inside]
    expected = [DOCUMENTS[number] for number in chosen]
    for each in (view, pickle.loads(pickle.dumps(view))):
        assert each.documents.tolist() == chosen
        assert (len(each), each.num_tokens) == (len(chosen), sum(map(len, expected)))
    assert [ids.tolist() for ids in view] == expected
    for at in range(0, len(chosen), 17):
        assert view[at].tolist() == view[at - len(chosen)].tolist() == expected[at]
        assert view.origin(at) == ("test.txt", chosen[at] + 1)
        assert view.columns(at)["loss_mask"].tolist() == [id_ % 2 for id_ in expected[at]]
    assert view.table().to_pydict() == {
        "document": chosen,
        "tokens": list(map(len, expected)),
        "input": ["test.txt"] * len(chosen),
        "line": [number + 1 for number in chosen],
    }
    with pytest.raises(IndexError):
        view[len(chosen)]


def test_masks_are_right_for_every_range_of_a_shard(corpus):
    view = corpus.select(fraction=0.5)
    found, starts = choice_of(view), reader_of(view).document_starts
    whole = np.isin(np.arange(300), view.documents)[starts[0] : starts[1]].tolist()
    assert len(whole) > 16
    for first in range(len(whole)):
        for stop in range(first, len(whole) + 1):
            assert found.mask(0, first, stop).tolist() == whole[first:stop]


def test_the_fingerprint_is_of_the_documents_and_not_of_the_words(corpus):
    long = [number for number, ids in enumerate(DOCUMENTS) if len(ids) >= 30]
    starts = reader_of(corpus).document_starts
    same = [
        corpus.select(where="tokens >= 30"),
        corpus.select(where="NOT Tokens < 30 -- a comment"),
        corpus.select(documents=long[::-1]),
        corpus.select(where="tokens > 9").select(exclude=np.setdiff1d(np.arange(300), long)),
        view_of(corpus, lambda shard: np.isin(np.arange(*starts[shard : shard + 2]), long)),
    ]
    assert {view.fingerprint for view in same} == {same[0].fingerprint}
    others = [corpus, same[0], corpus.select(documents=long[1:]), corpus.select(documents=[0, *long[1:]])]
    assert len({view.fingerprint for view in others}) == 4
    everything = corpus.select(where="tokens > 0", fraction=1)
    assert (everything.fingerprint, choice_of(everything)) == (corpus.fingerprint, None)
    assert (len(whole_of(same[0])), reader_of(same[0]).manifest.ancestors) == (300, None)


def test_samples_nest_and_do_not_favour_one_side_of_a_split(copy):
    large = repeat_shards(copy, 20)
    small, big = (set(large.select(fraction=share, seed=3).documents) for share in (0.1, 0.3))
    train, valid = large.split(0.1, seed=3)
    assert small < big and len(small) == pytest.approx(600, abs=80)
    assert sorted([*train.documents, *valid.documents]) == list(range(6000))
    assert len(small & set(valid.documents)) == pytest.approx(60, abs=25)
    assert small != set(large.select(fraction=0.1, seed=4).documents)
    # A second split or sample with the same seed takes its share of what the first one left.
    assert len(train.split(0.1, seed=3)[1]) == pytest.approx(540, abs=80)
    assert len(large.select(fraction=0.5).select(fraction=0.5)) == pytest.approx(1500, abs=120)


def test_samples_are_the_same_in_every_release(corpus):
    assert corpus.select(fraction=0.02).documents.tolist() == [4, 84, 229, 262, 263, 271, 282]
    assert corpus.split(0.02, seed=7)[1].documents.tolist() == [21, 46, 68, 110, 114, 123, 222, 232, 241, 255]
    assert corpus.split(0.02, by="line")[1].documents.tolist() == [69, 94, 167, 256, 283]


def test_equal_values_stay_on_one_side(corpus):
    train, valid = (
        set(side.table(["tokens"])["tokens"].to_pylist()) for side in corpus.split(0.3, by="tokens")
    )
    assert train and valid and not train & valid


def test_a_view_goes_to_datasets_and_megatron(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    assert len(corpus.to_hf_dataset()) == 300
    view = corpus.select(fraction=0.3)
    expected = [DOCUMENTS[number] for number in view.documents]
    assert list(view.to_hf_dataset()["input_ids"]) == expected
    prefix = export_megatron(view, tmp_path / "out", ids_only=True)
    again = import_tokens(prefix, tmp_path / "again", tokenizer="openai-community/gpt2")
    assert [ids.tolist() for ids in again] == expected


def test_a_block_with_nothing_chosen_is_not_read(corpus, monkeypatch):
    view, fetched, fetch = corpus.select(documents=[0, 151]), [], reader_of(corpus).fetch
    monkeypatch.setattr(reader_of(corpus), "fetch", lambda blocks: fetched.extend(blocks) or fetch(blocks))
    assert [ids.tolist() for ids in view] == [DOCUMENTS[0], DOCUMENTS[151]]
    assert len(fetched) == 2


def test_a_saved_view_opens_without_duckdb_or_an_index(copy, monkeypatch):
    def make():
        return Corpus(copy.url).select(where="tokens > 20").split(0.5)[0]

    view = make()
    (name,) = save_view(view)
    assert name.startswith(f"{copy.url}/plans/view-")
    shutil.rmtree(f"{copy.url}/index")
    monkeypatch.setattr(where.Where, "passes", None)
    again = make()
    assert (again.fingerprint, again.num_tokens) == (view.fingerprint, view.num_tokens)
    assert again.documents.tolist() == view.documents.tolist()


def test_a_large_view_is_pickled_through_the_cache_and_survives_its_loss(copy, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "_WORTH_CACHING", 0)
    monkeypatch.setattr(bitmaps, "_PICKLED_BYTES", 0)
    monkeypatch.setattr(bitmaps, "_FETCHED_WHOLE_BYTES", 0)
    view, listed = copy.select(where="tokens > 20"), copy.select(documents=range(0, 300, 2))
    expected, _ = view.documents.tolist(), len(listed)
    pickled, pickled_list = pickle.dumps(view), pickle.dumps(listed)
    assert pickle.loads(pickled).documents.tolist() == expected
    for path in (tmp_path / "cache/plans").glob("*.bits"):
        assert path.read_bytes() not in pickled
        path.write_bytes(path.read_bytes()[::-1])
    assert pickle.loads(pickled).documents.tolist() == expected
    shutil.rmtree(tmp_path / "cache")
    assert pickle.loads(pickled).documents.tolist() == expected
    with pytest.raises(DataError, match="select the documents again"):
        list(pickle.loads(pickled_list))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"where": "token > 3"}, "no column 'token'. Its columns are document, tokens, input, line. Did you"),
        ({"where": 'input = "a"'}, "no column 'a'.*single quotes"),
        ({"where": "tokens"}, "gives BIGINT, not true or false"),
        ({"where": "random() < 0.5"}, "uses random, which can differ.*fraction"),
        ({"where": "year(now()) > 2000"}, "uses now"),
        ({"where": "current_date > DATE '2020-01-01'"}, "uses current_date"),
        ({"where": "age(TIMESTAMP '2020-01-01') > INTERVAL 1 DAY"}, "uses age"),
        ({"where": "tokens IN (SELECT 1)"}, "subquery"),
        ({"where": "row_number() OVER () < 5"}, "window"),
        ({"where": "avg(tokens) > 5"}, "cannot be run.*aggregate"),
        ({"where": "tokens >"}, "cannot be run: Parser Error"),
        ({"where": "true, false"}, "cannot be run"),
        ({"where": "input > 5"}, r"cannot be run.*input \(string\)"),
        ({"where": "input::INT = 5"}, "cannot be run: Conversion Error"),
        ({"where": " "}, "Give a condition"),
        ({"documents": [300]}, "numbered from 0 to 299"),
        ({"exclude": [-1]}, "has -1"),
        ({"documents": np.ones(300, bool)}, "flatnonzero"),
        ({"documents": 5}, "list of document numbers"),
        ({"fraction": 10}, "from 0 to 1"),
        ({"fraction": 0.5, "seed": 0.5}, "whole number"),
        ({"fraction": 0.5, "by": "site"}, "no column 'site'"),
        ({"by": "input"}, "Give `fraction` too"),
    ],
)
def test_a_bad_choice_is_refused(corpus, arguments, message):
    with pytest.raises(UsageError, match=message):
        len(corpus.select(**arguments))


def test_calendar_functions_of_fixed_times_are_allowed(corpus):
    later = "TIMESTAMP '2020-01-01' + to_days(document::INT)"
    view = corpus.select(f"month({later}) = 1 AND age({later}, TIMESTAMP '2020-01-01') > INTERVAL 28 DAY")
    assert view.documents.tolist() == [29, 30]
