"""`batch.source_ids` and `batch.num_bytes`."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, ExtractiveQA, MaskedLM, Pack, Pad, TokenStream
from tokenfeed.stream.core.batch import trace
from tokenfeed.stream.objectives import vocabulary
from tokenfeed.tools import build

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
TEXTS = ["A naïve café in 東京 🙂 sells\ttea.\n\n  Then it shuts.", "A b", "A " + "größer " * 40]


@pytest.fixture(scope="module")
def parted(tmp_path_factory):
    """Three corpora. An ordinary id of number `n` leaves `n` when divided by 3."""
    folder, special = tmp_path_factory.mktemp("parted"), {"mask_id": 3, "special_ids": (0, 1, 2, 3)}
    documents = make_documents(varied_lengths(20, 70))
    return [
        write_corpus(
            folder / str(n),
            [[1, *(6 + id_ % 300 * 3 + n for id_ in ids), 2] for ids in documents],
            wrap=(1, 1),
            **special,
        )
        for n in range(3)
    ]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return build(TEXTS, tmp_path_factory.mktemp("texts") / "corpus", tokenizer=GPT2)


@pytest.mark.parametrize(
    ("layout", "objective"),
    [
        (Pack(32, batch_size=3), CausalLM()),
        (Concat(32, batch_size=3), CausalLM(shift=True)),
        (Concat(32, batch_size=3, isolate=False), CausalLM()),
        (Pad(32, batch_size=7, padding_side="left", overlap=5), CausalLM()),
        (Bucket(32, batch_size=7, overlap=5), MaskedLM(1.0)),
        (Pack(32, batch_size=3), MaskedLM(1.0)),
    ],
    ids=str,
)
def test_each_label_has_its_source_and_padding_has_none(parted, layout, objective):
    first = TokenStream(parted[:2], layout, objective=objective)
    found = set()
    for batch in first.fork(7, source=parted[1:]):
        labels, sources = batch.get("labels", batch.get("targets")), batch.source_ids
        assert (sources.shape, sources.dtype) == (labels.shape, torch.int64)
        assert torch.equal(sources[labels > 3], labels[labels > 3] % 3)
        assert (sources[labels != -100] >= 0).all()
        assert (sources[batch["input_ids"] == 0] == -1).all()
        found |= set(sources[labels > 3].tolist())
    assert found == {0, 1, 2}


def test_questions_have_a_source_a_row_and_no_bytes(tmp_path):
    record = {
        "question": "Where?",
        "context": "In Paris.",
        "answers": {"text": ["Paris"], "answer_start": [3]},
    }
    corpora = [build([record] * n, tmp_path / str(n), tokenizer=BERT, kind="qa") for n in (1, 2)]
    layout = Pad(16, batch_size=4, pad_to_multiple_of=16)
    (batch,) = TokenStream(corpora, layout, objective=ExtractiveQA(), shuffle=False)
    assert (batch.source_ids.tolist(), batch.num_bytes) == ([0, 1, 1, -1], 0)


@pytest.mark.parametrize(
    ("layout", "shift", "unlabelled"),
    [
        (Pack(512, batch_size=1), False, 3),
        (Pack(8, batch_size=2), True, 3),
        (Pad(8, batch_size=2, overlap=3), False, 3),
        (Concat(512, batch_size=1, isolate=False), False, 1),
    ],
    ids=str,
)
def test_byte_level_bytes_are_those_of_the_text(texts, layout, shift, unlabelled):
    """Each text starts with the token "A", which is no label where nothing comes before it."""
    stream = TokenStream(texts, layout, objective=CausalLM(shift=shift))
    assert sum(batch.num_bytes for batch in stream) == len("".join(TEXTS).encode()) - unlabelled


@pytest.mark.parametrize(
    ("tokenizer", "objective", "text", "counted"),
    [
        ("FacebookAI/roberta-base", MaskedLM(1.0), TEXTS[0], TEXTS[0]),
        ("google-t5/t5-small", CausalLM(), "A café sells tea.", " café sells tea."),
        (BERT, MaskedLM(1.0), "Unbelievably  naïve,\nno?", " unbelievably naive , no ?"),
    ],
)
def test_other_tokenizers_count_the_text_as_they_spell_it(tmp_path, tokenizer, objective, text, counted):
    corpus = build([text], tmp_path / "corpus", tokenizer=tokenizer)
    (batch,) = TokenStream(corpus, Pad(64, batch_size=1), objective=objective)
    assert batch.num_bytes == len(counted.encode())


def test_both_are_no_keys_and_survive_workers_pickles_moves_and_rebuilding(texts, monkeypatch):
    def facts(batches):
        return [(batch.source_ids.tolist(), batch.num_bytes) for batch in batches]

    stream = TokenStream([texts.select(documents=[0]), texts.select(exclude=[0])], Pack(16, batch_size=2))
    batches = list(stream)
    expected = facts(batches)
    assert sorted(batches[0]) == ["input_ids", "labels", "position_ids", "use_cache"]
    for loader in (stream.loader(1), DataLoader(stream, batch_size=None, num_workers=1)):
        stream.set_epoch(0)
        assert facts(loader) == expected
    assert facts(type(batch)(trace(batch).items()) for batch in batches) == expected
    assert facts(batch.to("cpu") for batch in batches) == expected
    assert batches[0].to("meta").source_ids.is_meta
    stored = pickle.dumps(batches)
    assert b"Store" not in stored
    monkeypatch.setattr(vocabulary, "_STORES", {})
    vocabulary._bytes_by_id.cache_clear()
    assert facts(pickle.loads(stored)) == expected
    del batches[0]["labels"]
    with pytest.raises(UsageError, match="Read it before"):
        _ = batches[0].num_bytes
