"""Stored ids equal the Hugging Face tokenizer's, and end in exactly one terminator."""

import pickle
import pydoc_data.topics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from support.vocabularies import CODE, FAMILIES, loaded, resolved, rows_of, train_byte_level
from tokenfeed.shards import UsageError
from tokenfeed.tools.records import make_encoder, suggest_kind
from tokenfeed.tools.tokenizing import resolve_tokenizer

TEXTS = [
    pydoc_data.topics.topics["assignment"],
    CODE,
    "Größenwahn à côté, mañana: Ελληνικά, українська, עברית, العربية, हिन्दी, ไทย, ქართული",
    "漢字とカタカナ、ひらがな。中文没有空格。한글도 있다",
    "emoji 🧑🏾‍🚀🏳️‍🌈 🇧🇷 ☃︎ #️⃣",
    "recent \U0001fae8\U0001fadf x\U00011f12y \U00031350 \U000105c0a 1\U00010d41 \U00010940z \U0001f6d8",
    "marks a\u1ac1\u0323 \u0d3b\u0334 e\u08d3\u0301\u07fd \U00011935\U00011930",
    "  spaces\t\tand \r\n\n lines \x00\x04\x1d\x85\u2028 end  ",
    "x",
]
ADDS_NO_TERMINATOR = {"gpt2", "smollm2", "trained", "llama", "nfc", "sentencepiece"}


def expected(family, texts, **options):
    tokenizer = loaded(family)
    eos = [tokenizer.eos_token_id] * (family in ADDS_NO_TERMINATOR)
    return [ids + eos for ids in tokenizer(texts, verbose=False, **options).input_ids]


def stored(family, records, **options):
    return rows_of(make_encoder(resolved(family), **options).encode(records).documents)


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_equal_the_reference_with_one_terminator(family):
    encoder = make_encoder(resolved(family))
    documents = encoder.encode(TEXTS).documents
    rows = rows_of(documents)
    assert rows == expected(family, TEXTS, split_special_tokens=True)
    assert rows == rows_of(encoder.with_reference().encode(TEXTS).documents)
    assert rows == [row for text in TEXTS for row in rows_of(encoder.encode([text]).documents)]
    eos = resolved(family).info.eos_id
    assert [(row.count(eos), row[-1]) for row in rows] == [(1, eos)] * len(TEXTS)
    wraps = {"roberta": (1, 1), "xlm-r": (1, 1), "bert": (1, 1), "t5": (0, 1), "llama": (1, 0)}
    assert set(zip(documents.prefix, documents.suffix, strict=True)) == {wraps.get(family, (0, 0))}


@pytest.mark.parametrize("family", ["gpt2", "smollm2", "llama", "nfc", "sentencepiece"])
@settings(max_examples=60)
@given(st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from(" \n\t'sa1")), min_size=1))
def test_any_text_gets_the_reference_ids(family, texts):
    texts = [f"a{text}" for text in texts]
    assert stored(family, texts) == expected(family, texts, split_special_tokens=True)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_no_eos_leaves_only_what_the_tokenizer_adds(family):
    assert stored(family, ["one two"], eos=False) == [loaded(family)("one two").input_ids]


@pytest.mark.parametrize("family", FAMILIES)
def test_text_that_spells_a_special_token_stays_text_and_is_counted(family):
    tokenizer, info = loaded(family), resolved(family).info
    spellings = list(resolved(family).specials)[:8]
    texts = [*(f"{token} a{token}b {token}" for token in spellings), "plain"]
    encoded = make_encoder(resolved(family)).encode(texts)
    assert encoded.noted["spells a special token"] == len(spellings)
    assert encoded.noted["special tokens left as text"] == 3 * len(spellings)
    rows = rows_of(encoded.documents)
    inner = {id_ for row, start in zip(rows, encoded.documents.prefix, strict=True) for id_ in row[start:-1]}
    # T5 has no piece for "<".
    assert inner & set(info.special_ids) == ({tokenizer.unk_token_id} if family == "t5" else set())
    if family == "xlm-r":
        assert [tokenizer.decode(row[1:-1]) for row in rows] == texts
    elif family not in ("t5", "sentencepiece"):
        assert rows == expected(family, texts, split_special_tokens=True)


@pytest.mark.parametrize("family", ["t5", "xlm-r"])
def test_split_special_tokens_alone_would_not_keep_them_text(family):
    tokenizer = loaded(family)
    assert tokenizer("a</s>b", split_special_tokens=True).input_ids.count(tokenizer.eos_token_id) == 2


@pytest.mark.parametrize(
    "texts", [[CODE, "a", CODE[9:]], CODE.split() * 2], ids=["few and long", "many and short"]
)
def test_texts_of_any_size_get_the_same_wrapping(texts):
    assert stored("llama", texts) == expected("llama", texts)


def test_an_eos_that_is_only_in_the_vocabulary_stays_text_too():
    tokenizer = Tokenizer(models.Unigram([("</s>", 0.0), *((sign, -5.0) for sign in "</s>")]))
    encoded = make_encoder(resolve_tokenizer(tokenizer)).encode(["</s>"])
    assert (rows_of(encoded.documents), encoded.noted["spells a special token"]) == ([[1, 2, 3, 4, 0]], 1)


def test_a_word_that_is_marked_special_is_still_spelled_as_usual():
    tokenizer = train_byte_level()
    before = tokenizer.encode("text! more text!").ids
    tokenizer.add_special_tokens(["!", "text"])
    encoded = make_encoder(resolve_tokenizer(tokenizer), eos=False).encode(["text! more text!"])
    assert rows_of(encoded.documents) == [before]


@pytest.mark.parametrize("family", ["gpt2", "llama", "roberta", "bert", "t5"])
def test_parsed_special_tokens_become_ids_and_are_not_doubled(family):
    tokenizer = loaded(family)
    head = "".join(tokenizer.convert_ids_to_tokens(resolved(family).wrapping.prefix))
    end = tokenizer.eos_token or tokenizer.sep_token
    [row] = expected(family, [f"a{end}b"])
    assert row.count(row[-1]) == 2
    assert (
        stored(family, [f"a{end}b", f"a{end}b{end}", f"{head}a{end}b"], special_tokens="parse") == [row] * 3
    )


def test_templated_text_stops_the_build_until_the_user_chooses():
    templated = ["<|im_start|>user\nhi<|im_end|>"] * 3
    with pytest.raises(UsageError, match=r"3 of the first 5 .*'<\|im_start\|>'.*special_tokens=.parse"):
        make_encoder(resolved("smollm2")).refuse_templated([*templated, "a", "b", "", [1]])
    make_encoder(resolved("smollm2")).refuse_templated([*templated, "a", "b", "c"])
    for choice in ("text", "parse"):
        make_encoder(resolved("smollm2"), special_tokens=choice).refuse_templated(templated)


def test_every_record_is_stored_bad_or_skipped():
    records = [
        "",
        "a",
        "b\ud83d",
        [101, 7, 102],
        " \n",
        [],
        [30522],
        "\udc00",
        np.array([7, 8], np.int16),
        [-1],
    ]
    encoded = make_encoder(resolved("bert")).encode(records)
    documents = encoded.documents
    assert rows_of(documents) == [[101, 1037, 102], [101, 7, 102], [7, 8]]
    assert documents.lines.tolist() == [1, 3, 8]
    assert documents.prefix.tolist() == documents.suffix.tolist() == [1, 1, 0]
    assert encoded.skipped == [(0, "empty"), (4, "empty"), (5, "empty")]
    reasons = [(2, "lone surrogate"), (6, "id out of range"), (7, "lone surrogate"), (9, "id out of range")]
    assert [each[:2] for each in encoded.bad] == reasons
    assert "30522 is not in google-bert/bert-base-uncased, whose ids are 0 to 30,521" in encoded.bad[1][2]


@pytest.mark.parametrize(
    "record",
    [[1.0], [True], ["1"], [1, None], [[1]], [2**70], np.ones(2), np.ones((1, 2), int), None, 12, {}],
)
def test_only_whole_numbers_in_range_are_ready_ids(record):
    encoded = make_encoder(resolved("trained")).encode([record, [5]])
    assert [index for index, _, _ in encoded.bad] == [0]
    assert rows_of(encoded.documents) == [[5]]


@pytest.mark.parametrize("family", ["trained", "bert"])
@pytest.mark.parametrize("records", [[], [""], ["\ud800"], ["\U0001fae9"], [[1]]])
def test_calls_with_nothing_for_the_fast_engine(family, records):
    encoded = make_encoder(resolved(family)).encode(records)
    assert len(encoded.documents) + len(encoded.bad) + len(encoded.skipped) == len(records)


def test_a_tokenizer_without_eos_needs_no_eos():
    tokenizer = resolve_tokenizer(train_byte_level(specials=()))
    with pytest.raises(UsageError, match="eos=False"):
        make_encoder(tokenizer).encode(["a"])
    assert make_encoder(tokenizer, eos=False).encode(["a"]).documents.lengths.tolist() == [1]


def test_an_encoder_pickles_without_its_engine():
    encoder = make_encoder(resolved("gpt2"))
    rows = rows_of(encoder.encode(["<|endoftext|>"]).documents)
    data = pickle.dumps(encoder)
    assert len(data) < len(resolved("gpt2").json) / 2
    assert rows_of(pickle.loads(data).encode(["<|endoftext|>"]).documents) == rows


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "sft"},
        {"special_tokens": "keep"},
        {"loss_on": "last"},
        {"kind": "chat", "loss_on": "user"},
        {"kind": "qa", "field": "body"},
    ],
)
def test_an_option_that_cannot_work_is_named(options):
    with pytest.raises(UsageError, match=f"`{list(options)[-1]}`"):
        make_encoder(resolved("trained"), **options)


def test_keys_suggest_a_kind():
    keys = [
        ["id", "messages"],
        ["conversations"],
        ["completion", "prompt"],
        ["context", "question"],
        ["prompt"],
    ]
    assert list(map(suggest_kind, keys)) == ["chat", "chat", "chat", "qa", None]
