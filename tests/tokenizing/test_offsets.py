"""Offsets that are told from a fast engine's ids are the reference's, and so are a chat's labels."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chats import PLAIN, reply, user
from support.vocabularies import CODE, LLAMA_TEMPLATE, resolved, rows_of
from tokenfeed.tools.records import make_encoder
from tokenfeed.tools.tokenizing.fast import probe_texts, token_sizes
from tokenfeed.tools.tokenizing.guard import load_engine

PIECES = [
    *" \n\r\x04\xa0aé中🙂\u0301\u0323ệ\u212b\u1112\u1161한1,",
    "  ",
    "the",
    "<think>",
    "<mask>",
    "<|eot_id|>",
]


@pytest.mark.parametrize("family", ["llama", "nfc", "smollm2", "roberta"])
def test_each_token_gets_the_references_offsets(family):
    engine = load_engine(resolved(family), parse=True, fast=True, offsets=True)
    assert engine.name != "tokenizers"

    @settings(max_examples=50)
    @given(st.lists(st.lists(st.sampled_from(PIECES), max_size=9).map("".join), min_size=9))
    def agree(texts):
        check(texts)

    def check(texts):
        ours, theirs = engine.locate(texts), map(engine.reference.with_offsets, texts)
        assert [[each.tolist() for each in pair] for pair in ours] == [
            [each.tolist() for each in pair] for pair in theirs
        ]

    check([CODE, *probe_texts([])])
    agree()


@pytest.mark.parametrize("family", ["sentencepiece", "bert", "t5"])
def test_a_tokenizer_that_changes_its_text_locates_with_the_reference(family):
    assert make_encoder(resolved(family), kind="chat", chat_template=PLAIN).engine == "tokenizers"


def test_a_space_that_the_tokenizer_adds_rules_out_offsets_from_sizes():
    config = json.loads(resolved("trained").json)
    assert token_sizes(config) is not None
    config["pre_tokenizer"]["add_prefix_space"] = True
    assert token_sizes(config) is None


@pytest.mark.parametrize("kind", ["chat", "preference"])
@pytest.mark.parametrize(("family", "template"), [("smollm2", None), ("llama", LLAMA_TEMPLATE)])
def test_a_fast_engine_changes_no_id_label_or_count(kind, family, template):
    texts = [*probe_texts([]), "it spells <|im_end|> and <|eot_id|>"]
    sides = [([user(a), reply(b)], [user(a), reply(a)]) for a, b in zip(texts, texts[::-1], strict=True)]
    records = [
        {"messages": one} if kind == "chat" else {"chosen": one, "rejected": two} for one, two in sides
    ]
    records[3:3] = ["no object", {}]
    encoder = make_encoder(resolved(family), kind=kind, chat_template=template)
    fast, slow = encoder.encode(records), encoder.with_reference().encode(records)
    assert (fast.engine != "tokenizers", slow.engine) == (True, "tokenizers")
    assert (fast.bad, fast.skipped, fast.noted) == (slow.bad, slow.skipped, slow.noted)
    assert len(fast.documents) > 70
    for column in (None, "loss_mask"):
        assert rows_of(fast.documents, column) == rows_of(slow.documents, column)
