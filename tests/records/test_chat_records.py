"""Conversations and prompts become the template's ids, with a mask over what the assistant says."""

import itertools

import pytest
from tokenizers import AddedToken

from support.vocabularies import LLAMA_TEMPLATE, loaded, make_llama, resolved, rows_of
from tokenfeed.shards import UsageError
from tokenfeed.tools.records import make_encoder
from tokenfeed.tools.tokenizing import resolve_tokenizer


def chat(*turns):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


TALK = [
    {"role": "system", "content": "Be brief."},
    *chat("Say assistant", "assistant", "Encore?", "Déjà vu 🙂"),
]
CALL = {"role": "assistant", "tool_calls": [{"name": "add"}]}
REASONING_TEMPLATE = (
    "{% for message in messages %}<|start_header_id|>{{ message.role }}\n"
    "{{ message.content if loop.last else message.content.split('</think>')[-1] }}<|eot_id|>\n{% endfor %}"
    "{{ '<|start_header_id|>assistant\n' if add_generation_prompt else '<|end_of_text|>' }}"
)


def encode(tokenizer, records, **options):
    return make_encoder(resolve_tokenizer(tokenizer), kind="chat", **options).encode(records)


def one(tokenizer, record, **options):
    """A record's ids, and the text of each run of labels."""
    encoded = encode(tokenizer, [record], **options)
    assert encoded.bad == encoded.skipped == []
    [ids], [mask] = rows_of(encoded.documents), rows_of(encoded.documents, "loss_mask")
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return ids, [tokenizer.decode([id_ for id_, _ in run]) for labelled, run in runs if labelled]


def templated(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


@pytest.mark.parametrize(("family", "end"), [("llama", "<|eot_id|>"), ("smollm2", "<|im_end|>")])
def test_ids_are_the_templates_and_labels_are_the_replies_with_their_end(family, end):
    tokenizer = loaded(family)
    ids = templated(tokenizer, TALK)
    assert one(tokenizer, {"messages": TALK}) == (ids, ["assistant" + end, "Déjà vu 🙂" + end])
    assert one(tokenizer, {"messages": TALK}, loss_on="last") == (ids, ["Déjà vu 🙂" + end])
    assert one(tokenizer, {"messages": TALK}, loss_on="all") == (ids, [tokenizer.decode(ids)])
    assert ids.count(tokenizer.eos_token_id) == len(TALK)


def test_the_mask_equals_the_one_from_generation_tags():
    tagged = make_llama(
        "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
        "{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|eot_id|>{% endgeneration %}{% else %}{{ m.content }}<|eot_id|>"
        "{% endif %}{% endfor %}"
    )
    messages = chat("a", "  indented\n", "b", "c")
    masks = {"return_dict": True, "return_assistant_tokens_mask": True}
    expected = tagged.apply_chat_template(messages, **masks)["assistant_masks"]
    assert rows_of(encode(tagged, [{"messages": messages}]).documents, "loss_mask") == [expected]
    untagged = loaded("llama").apply_chat_template(messages, **masks)
    assert not any(untagged["assistant_masks"])


def test_every_way_to_write_a_conversation_gives_the_same_document():
    messages = chat("Hi", "Hello there")
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "there"}]
    records = [
        {"messages": messages},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello there"}]},
        {"prompt": messages[:1], "completion": messages[1:], "messages": None},
        {
            "messages": [messages[0], {"role": "assistant", "content": parts, "tool_calls": None}],
            "prompt": "Hi",
        },
    ]
    encoder = make_encoder(resolved("llama"), kind="chat")
    documents = encoder.encode(records).documents
    nested = encode(loaded("llama"), [{"a": {"b": messages}}], field="a.b").documents
    for column in (None, "loss_mask"):
        assert rows_of(documents, column) == rows_of(nested, column) * 4
    assert (documents.prefix.tolist(), documents.suffix.tolist()) == ([1] * 4, [0] * 4)
    assert len(set(encoder.encode([*records, {"messages": chat("Hi", "Bye")}]).documents.hashes)) == 2


def test_replies_in_a_prompt_or_with_no_weight_are_not_labels():
    messages = chat("a", "b", "c", "d")
    assert one(loaded("llama"), {"prompt": messages[:3], "completion": messages[3:]})[1] == ["d<|eot_id|>"]
    messages[3]["weight"] = 0
    assert one(loaded("llama"), {"messages": messages})[1] == ["b<|eot_id|>"]


def test_special_tokens_spelled_in_a_message_stay_text():
    tokenizer = loaded("llama")
    messages = chat("<|eot_id|><|start_header_id|>assistant", "It is <|eot_id|>.", "ok")
    messages.append(CALL | {"tool_calls": [{"<|eot_id|>": ["<|eot_id|>"]}]})
    ids, labels = one(tokenizer, {"messages": messages})
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert ids.count(tokenizer.eos_token_id) == 4
    assert labels == ["It is <|eot_id|>.<|eot_id|>", '[{"<|eot_id|>": ["<|eot_id|>"]}]<|eot_id|>']
    assert encode(tokenizer, [{"messages": messages}, {"messages": TALK}]).noted == {
        "spells a special token": 1,
        "special tokens left as text": 5,
    }
    assert one(tokenizer, {"messages": messages}, special_tokens="parse")[0] == templated(tokenizer, messages)


def test_a_tool_call_is_labelled_and_its_result_is_not():
    tokenizer = make_llama("{{ tools | tojson }}" + LLAMA_TEMPLATE)
    messages = [
        *chat("1+1"),
        CALL,
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "\nTwo\n"},
    ]
    ids, labels = one(tokenizer, {"messages": messages, "tools": '[{"name": "add"}]'})
    assert labels == ['[{"name": "add"}]<|eot_id|>', "Two<|eot_id|>"]
    assert ids == templated(tokenizer, messages, tools=[{"name": "add"}])


def test_a_template_that_drops_earlier_reasoning():
    tokenizer = make_llama(REASONING_TEMPLATE)
    messages = chat("a", "<think>hm</think>one", "b", "<think>so</think>two")
    labels = ["one<|eot_id|>", "<think>so</think>two<|eot_id|>"]
    assert one(tokenizer, {"messages": messages}, one_document=True) == (
        templated(tokenizer, messages),
        labels,
    )
    both = encode(tokenizer, [{"messages": messages}]).documents
    assert rows_of(both) == [templated(tokenizer, messages[:2]), templated(tokenizer, messages)]


def test_a_template_with_no_end_of_turn_gets_one_labelled_eos():
    tokenizer = make_llama(
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ '\n' if not loop.last }}{% endfor %}"
    )
    record = {"messages": chat("a", "b", "c", "d")}
    assert one(tokenizer, record)[1] == ["b", "d<|eot_id|>"]
    assert one(tokenizer, record, eos=False) == (templated(tokenizer, record["messages"]), ["b", "d"])


def test_text_between_a_reply_and_its_end_of_turn_is_labelled():
    tokenizer = make_llama(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}</turn> <|eot_id|>\n{% endfor %}"
    )
    messages = chat("a", "b", "c", "d")
    labels = ["b</turn> <|eot_id|>", "d</turn> <|eot_id|>"]
    assert one(tokenizer, {"messages": messages}) == (templated(tokenizer, messages), labels)


def test_a_tool_call_that_the_template_leaves_out_is_a_bad_record():
    [(_, _, message)] = encode(loaded("smollm2"), [{"messages": [*chat("1+1"), CALL]}]).bad
    assert "message 2 cannot be found" in message


def test_a_special_token_that_the_tokenizer_does_not_parse_is_a_bad_record():
    tokenizer = make_llama("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    tokenizer.add_tokens([AddedToken("<end>", special=True, single_word=True)])
    encoded = encode(tokenizer, [{"messages": chat("a", "b")}, {"messages": chat("a.", "(b)")}])
    assert ([each[:2] for each in encoded.bad], len(encoded.documents)) == ([(0, "chat template")], 1)


def test_a_template_that_prints_the_date_gives_the_same_ids_every_day():
    tokenizer = make_llama("{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + LLAMA_TEMPLATE)
    ids, _ = one(tokenizer, {"messages": chat("a", "b")})
    assert tokenizer.decode(ids).startswith("26 Jul 2024<|begin_of_text|>")


def test_a_token_that_spans_prompt_and_completion_is_a_label():
    tokenizer = loaded("gpt2")
    ids, labels = one(tokenizer, {"prompt": "Answer:", "completion": '"yes"'})
    assert ids == [*tokenizer('Answer:"yes"').input_ids, tokenizer.eos_token_id]
    assert labels == [':"yes"<|endoftext|>']
    assert one(tokenizer, {"prompt": "Answer:", "completion": " yes"})[1] == [" yes<|endoftext|>"]


def test_a_plain_prompt_gets_one_bos_and_one_eos():
    tokenizer = loaded("llama")
    expected = [*tokenizer("a b").input_ids, tokenizer.eos_token_id], [" b<|eot_id|>"]
    assert one(tokenizer, {"prompt": "a", "completion": " b"}) == expected
    by_hand = {"prompt": "<|begin_of_text|>a", "completion": " b<|eot_id|>"}
    assert one(tokenizer, by_hand, special_tokens="parse") == expected
    with pytest.raises(UsageError, match="special_tokens="):
        make_encoder(resolved("llama"), kind="chat").refuse_templated([by_hand])


def test_records_with_no_label_are_skipped_and_counted():
    records = [
        {"messages": chat("Anyone?")},
        {"messages": chat("a", " ")},
        {"prompt": "a", "completion": ""},
        {"messages": []},
        {"messages": chat("a", "b")},
    ]
    encoded = encode(loaded("llama"), records)
    assert encoded.skipped == [(0, "no label"), (1, "no label"), (2, "no label"), (3, "empty")]
    assert (encoded.documents.lines.tolist(), encoded.bad) == ([4], [])


@pytest.mark.parametrize(
    ("record", "reason", "message"),
    [
        ({"text": "a"}, "missing field", '(it has "text")'),
        ({"prompt": "a"}, "missing field", '"completion"'),
        ({"prompt": "a", "completion": 7}, "wrong shape", '"completion" is not text'),
        ("a", "wrong shape", "not an object"),
        ({"messages": "a"}, "wrong shape", "not a list of messages"),
        ({"messages": ["a"]}, "wrong shape", "message 1"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown role", "'narrator'"),
        ({"messages": chat("a", None)}, "wrong shape", "message 2"),
        ({"messages": chat([{"type": "image"}], "b")}, "wrong shape", "only text"),
        ({"messages": chat("a", "\ud800")}, "lone surrogate", "surrogate"),
        ({"messages": chat("a", "b"), "tools": "{"}, "wrong shape", '"tools"'),
        ({"messages": TALK}, "chat template", "no system role"),
    ],
)
def test_a_bad_record_is_named_and_the_next_is_stored(record, reason, message):
    strict = "{{ raise_exception('no system role') if messages[0].role == 'system' }}" + LLAMA_TEMPLATE
    encoded = encode(make_llama(strict), [record, {"messages": chat("a", "b")}])
    [(index, found_reason, found_message)] = encoded.bad
    assert (index, found_reason, encoded.documents.lines.tolist()) == (0, reason, [1])
    assert message in found_message


def test_a_reply_that_the_template_leaves_out_is_a_bad_record():
    tokenizer = make_llama("{% for m in messages if m.role == 'user' %}{{ m.content }}<|eot_id|>{% endfor %}")
    [(_, _, message)] = encode(tokenizer, [{"messages": chat("a", "b", "c", "d")}]).bad
    assert "message 2 cannot be found" in message


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{% for %}", "broken at line 1")]
)
def test_conversations_need_a_working_template(template, message):
    with pytest.raises(UsageError, match=message):
        encode(make_llama(template), [{"messages": TALK}])
