"""Every part of a record is stored, or else it is refused until `leave_out` names it, and then counted."""

import json

import pyarrow.parquet
import pytest

from support.chats import CALLS, PLAIN, call, encode, reply, resolved_bytes, result, shown, stored, user
from support.vocabularies import resolved
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.tools import build
from tokenfeed.tools.cli import main
from tokenfeed.tools.records import make_encoder

TALK = [user("Hi"), reply("Hello")]
ASKED = "<turn>user:Hi<end> <turn>assistant:"
TEXT = ASKED + "«Hello<end>» "
SYSTEM = {"role": "system", "content": "Be kind"}


@pytest.fixture(params=["jsonl", "parquet"])
def built(request, tmp_path):
    """Builds a corpus from a file of these records."""

    def make(records, **options):
        path = tmp_path / f"records.{request.param}"
        if request.param == "jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path)
        return build(path, tmp_path / "out", tokenizer=resolved_bytes(), workers=1, overwrite=True, **options)

    return make


def texts(corpus):
    return [shown(corpus[at], corpus.columns(at)["loss_mask"]) for at in range(len(corpus))]


def test_system_columns_and_alpaca_records(built):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    records = [
        {"system": "Be kind", "conversations": turns},
        {"instruction": "Hi", "input": "", "output": "Hello", "system": ""},
        {"instruction": "Sum", "input": "1, 2", "output": "3", "history": [["Hi", "Hello"]]},
    ]
    assert texts(built(records, kind="chat", chat_template=PLAIN)) == [
        "<turn>system:Be kind<end> " + TEXT,
        TEXT,
        TEXT + "<turn>user:Sum\n\n1, 2<end> <turn>assistant:«3<end>» ",
    ]


@pytest.mark.parametrize("prompt", ["Hi", TALK[:1]])
@pytest.mark.parametrize("chosen", ["Hello", TALK[1:], TALK])
def test_the_prompt_beside_a_field_is_stored_once(prompt, chosen):
    assert stored({"prompt": prompt, "chosen": chosen}, field="chosen") == TEXT


def test_replies_in_the_prompt_beside_a_field_are_no_labels(built):
    record = {"prompt": [user("a"), reply("b"), user("Hi")], "chosen": TALK[1:]}
    corpus = built([record], kind="chat", chat_template=PLAIN, field="chosen")
    assert texts(corpus) == ["<turn>user:a<end> <turn>assistant:b<end> " + TEXT]


def test_two_texts_go_through_no_template_unless_one_is_given():
    assert stored({"prompt": "Hi", "chosen": "Hello"}, None, field="chosen") == "Hi«Hello<eos>»"
    pair = {"prompt": "Hi", "completion": "Hello", "system": "Be kind"}
    assert stored(pair, None, ['"system" left out'], leave_out="system") == "Hi«Hello<eos>»"
    assert stored(pair) == "<turn>system:Be kind<end> " + TEXT


STRIPPING = PLAIN.replace("m.content", "m.content.split('</think>') | last")


@pytest.mark.parametrize(
    ("record", "template", "lost"),
    [
        ([user("Hi"), reply("<think>Hm</think>Hello")], STRIPPING, "reasoning"),
        ([user("Hi"), reply("Hello", reasoning_content="Hm")], PLAIN, "reasoning"),
        ([user("Hi"), call(content="Hello")], PLAIN.replace(CALLS, ""), "tool_calls"),
        ([SYSTEM, *TALK], PLAIN.replace("in messages", "in messages if m.role != 'system'"), "content"),
        ([*TALK, result()], PLAIN.replace("in messages", "in messages if m.role != 'tool'"), "content"),
        ([user("Hi", name="Guest"), TALK[1]], PLAIN.replace(CALLS, ""), "name"),
        ({"messages": TALK, "tools": [{"name": "tide"}]}, PLAIN, "tools"),
        ({"messages": TALK, "documents": [{"text": "Tides"}]}, PLAIN, "documents"),
        ({"messages": TALK, "images": ["sea.png"], "videos": []}, PLAIN, "images"),
        ({"messages": TALK, "prompt": "Another"}, PLAIN, "prompt"),
    ],
)
def test_what_would_be_left_out_is_refused_until_it_is_named(record, template, lost):
    [(_, _, message)] = encode(record, template).bad
    assert f'would lack "{lost}"' in message and f"leave_out={[lost]}" in message
    assert stored(record, template, [f'"{lost}" left out'], leave_out=[lost]) == TEXT


@pytest.mark.parametrize("key", ["prompt", "completion", "system", "documents"])
def test_a_column_that_only_has_a_standard_name_does_not_stop_the_build(key):
    assert stored({"messages": TALK, key: 7}) == TEXT
    assert stored({"messages": TALK, key: float("nan")}) == TEXT


def test_columns_that_repeat_the_conversation_change_nothing():
    assert stored({"messages": TALK, "prompt": "Hi", "completion": TALK[1:]}) == TEXT
    assert stored({"prompt": "a", "completion": "b", "instruction": "a", "output": "b"}, None) == "a«b<eos>»"


def test_an_image_with_an_empty_text_is_a_bad_record():
    [(_, _, message)] = encode([user([{"type": "image", "text": ""}]), TALK[1]]).bad
    assert "only text" in message


def test_ready_ids_may_be_bare_lists_or_nested(tmp_path):
    options = {"tokenizer": resolved_bytes(), "workers": 1}
    nested = {"sides": [{"input_ids": [20, 21, 0], "attention_mask": [1, 1, 0]}]}
    assert build([[20, 21]], tmp_path / "a", field="input_ids", **options)[0].tolist() == [20, 21]
    assert build([nested], tmp_path / "b", field="sides.0.input_ids", **options)[0].tolist() == [20, 21]


def test_what_the_template_prints_is_not_counted():
    record = {"messages": [SYSTEM, *TALK], "system": "Be kind", "tools": [{"a": 1}], "documents": [{"b": 2}]}
    assert stored(record, "{{ tools }}{{ documents }}" + PLAIN).startswith("[{'a': 1}][{'b': 2}]<turn>system")
    assert stored([user("Hi"), reply("<think>Hm</think>Hello")]) == ASKED + "«<think>Hm</think>Hello<end>» "
    assert (
        '"system"' in encode(record | {"system": "Be cruel"}, "{{ tools }}{{ documents }}" + PLAIN).bad[0][2]
    )


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_the_padding_of_ready_ids_is_not_stored(built, kind):
    records = [
        {"input_ids": [20, 0, 22, 0], "attention_mask": [1, 1, 1, 0], "labels": [20, 0, 22, -100]},
        {"input_ids": [0, 0, 30, 31], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [40, 41]},
    ]
    corpus = built(records, field="input_ids", kind=kind)
    assert [ids.tolist() for ids in corpus] == [[20, 0, 22], [30, 31], [40, 41]]
    with pytest.raises(DataError, match='"attention_mask" does not have a number for each of the 2 ids'):
        built([{"input_ids": [40, 41], "attention_mask": [1]}], field="input_ids", kind=kind)


@pytest.mark.parametrize(
    ("name", "mask"),
    [("labels", [-100, -100, 22, 23]), ("assistant_masks", [0, 0, 1, 1]), ("completion_mask", [0, 0, 1, 1])],
)
def test_the_labels_of_ready_ids_are_stored_unless_they_are_left_out(built, name, mask):
    records = [{"input_ids": [20, 21, 22, 23], name: mask}]
    assert not built(records, field="input_ids", leave_out=name).columns(0)
    [row] = built(records, field="input_ids").to_hf_dataset()
    assert row["labels"] == [-100, -100, 22, 23]


def test_shifted_labels_are_a_bad_record():
    [(_, _, message)] = encode({"input_ids": [20, 21], "labels": [21, -100]}, None, field="input_ids").bad
    assert '"labels" does not fit the ids' in message


@pytest.mark.parametrize(
    ("record", "noted"),
    [
        (TALK[:1], []),
        ({"prompt": TALK[:1]}, []),
        ({"prompt": "Hi"}, []),
        ({"instruction": "Hi"}, []),
        (TALK, ["last reply cut off"]),
        ({"prompt": TALK[:1], "completion": TALK[1:]}, ["last reply cut off"]),
    ],
)
def test_a_prompt_for_generation_ends_where_the_model_goes_on(record, noted):
    assert stored(record, noted=noted, add_generation_prompt=True) == ASKED


def test_a_plain_prompt_for_generation_has_no_eos():
    record = {"prompt": "Hi", "completion": "Hello"}
    assert stored(record, None, ["last reply cut off"], add_generation_prompt=True) == "Hi"


def test_the_flags_and_a_change_to_the_templates_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes(resolved_bytes().json)
    (tmp_path / "a.json").write_text(json.dumps([{"instruction": "Hi", "images": ["sea.png"]}]))
    (tmp_path / "own.jinja").write_text("{{ first }}\r\n" + PLAIN, encoding="utf-8-sig")
    words = ["build", "a.json", "--out", "out", "--tokenizer", "tokenizer.json", "--kind", "chat"]
    words += ["--workers", "1", "--chat-template", "own.jinja", "--add-generation-prompt"]
    words += ["--chat-template-kwargs", '{"first": "Go"}']
    words += ["--leave-out", "images"]
    assert main(words) == main(words) == 0
    assert '"images" left out' in capsys.readouterr().out
    assert texts(Corpus("out")) == ["Go\n" + ASKED]
    (tmp_path / "own.jinja").write_text(PLAIN)
    assert main(words) == 2
    assert "--chat-template was" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "chatml"}, "No such file"),
        ({"chat_template": 3}, "cannot be '3'"),
        ({"chat_template_kwargs": "think=no"}, "names with JSON values"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"add_generation_prompt": True, "loss_on": "last"}, "Leave out `loss_on`"),
        ({"field": "input_ids", "loss_on": "last"}, "no effect on ready token ids"),
        ({"kind": "text", "chat_template": PLAIN}, 'Pass kind="chat"'),
    ],
)
def test_an_option_that_cannot_work_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        make_encoder(resolved_bytes(), **{"kind": "chat", **options})


def test_unknown_tokens_inner_terminators_and_special_tokens_left_as_text_are_counted():
    def noted(family, records, **options):
        return make_encoder(resolved(family), **options).encode(records).noted

    spelled = ["a<|endoftext|>b<|endoftext|>c<|endoftext|>", "d"]
    assert noted("trained", spelled) == {"spells a special token": 1, "special tokens left as text": 3}
    assert noted("trained", spelled, special_tokens="parse") == {
        "spells a special token": 1,
        "terminators inside documents": 2,
    }
    assert noted("trained", [[5, 0, 6, 0], [7]]) == {"terminators inside documents": 1}
    assert noted("bert", ["a 🙂 b 🙂", "c", "🙂"]) == {"unknown tokens": 3}
