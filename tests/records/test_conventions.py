"""Other tools' conventions are understood or refused, and no part of a record vanishes."""

import json

import pytest
from tokenizers import ByteLevelBPETokenizer, processors

from support.building import save
from support.chats import (
    CALLS,
    PLAIN,
    PROMPT,
    byte_tokenizer,
    call,
    encode,
    reply,
    resolved_bytes,
    result,
    shown,
    stored,
    user,
)
from support.vocabularies import resolved
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.stream import Pad, TokenStream
from tokenfeed.tools import build
from tokenfeed.tools.cli import main
from tokenfeed.tools.records import make_encoder

TAGGING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}{% for c in m.tool_calls %}"
    "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}<|im_end|>{{ '\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# As Qwen3's does, this prints reasoning only after the user's last message.
THINKING = (
    "{% for m in messages %}<turn>{{ m.role }}:"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "({{ m.reasoning_content }}){% endif %}{{ m.content }}" + CALLS + "<end>{% endfor %}" + PROMPT
)
THOUGHTS = [user("a"), reply("b", reasoning_content="B"), user("c"), reply("d", reasoning_content="D")]


def smol(records, folder, **options):
    return build(records, folder, tokenizer=resolved("smollm2"), workers=1, **options)


def make(records, folder, **options):
    return build(records, folder, tokenizer=resolved_bytes(), workers=1, **options)


def runs_of_labels(corpus, number=0):
    ids, mask = corpus[number].tolist(), corpus.columns(number)["loss_mask"].tolist()
    runs = [[]]
    for id_, is_label in zip(ids, mask, strict=True):
        runs[-1].append(id_) if is_label else runs.append([])
    return corpus.load_tokenizer().decode_batch([run for run in runs if run], skip_special_tokens=False)


def texts(corpus):
    return [shown(corpus[at], corpus.columns(at)["loss_mask"]) for at in range(len(corpus))]


def refusal(record, template=PLAIN, **options):
    [(_, _, message)] = encode(record, template, **options).bad
    return message


def test_a_sharegpt_function_call_gets_the_templates_tags(tmp_path):
    asked = json.dumps({"name": "stock", "arguments": {"item": "plum"}})
    turns = {"human": "Any plums?", "function_call": asked, "observation": "count=4", "gpt": "Four."}
    record = {"conversations": [{"from": role, "value": text} for role, text in turns.items()]}
    corpus = smol([record], tmp_path, kind="chat", chat_template=TAGGING)
    assert runs_of_labels(corpus) == ['<call>stock {"item": "plum"}</call><|im_end|>', "Four.<|im_end|>"]


def test_every_spelling_of_a_call_gives_the_same_document():
    function = call()["tool_calls"][0]["function"]
    wanted = stored([user("a"), call(), result()])
    as_text = function | {"arguments": json.dumps(function["arguments"])}
    older = [reply(None, function_call=as_text), result() | {"role": "function", "name": "tide"}]
    assert stored([user("a"), *older]) == wanted
    assert stored([user("a"), {"from": "function_call", "value": json.dumps([function])}, result()]) == wanted
    assert "not a JSON object" in refusal([user("a"), {"from": "function_call", "value": "tide(Brest)"}])
    record = {"messages": [user("a"), reply("b")], "functions": [{"name": "tide"}]}
    assert stored(record, "{{ tools[0].function.name if tools }}" + PLAIN).startswith("tide<turn>")


def test_a_turn_that_is_not_to_be_trained_on_is_no_label(tmp_path):
    messages = [user("Plums?"), reply("Nine.", train=False), user("Sure?"), reply("Four.")]
    assert runs_of_labels(smol([{"messages": messages}], tmp_path, kind="chat")) == ["Four.<|im_end|>"]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("train", "training", "trainable", "loss", "label")),
        *((key, 0, 1) for key in ("weight", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight")),
        ("train", "False", "true"),
        ("weight", "0.0", 1.0),
        ("masked", True, False),
    ],
)
def test_each_tools_mark_is_followed(key, off, on):
    messages = [user("a", **{key: off}), reply("b", **{key: off}), user("c"), reply("d", **{key: on})]
    start = "<turn>user:a<end> <turn>assistant:"
    assert stored(messages) == f"{start}b<end> <turn>user:c<end> <turn>assistant:«d<end>» "
    assert stored(messages, loss_on="all") == f"«{start}»b<end>« <turn>user:c<end> <turn>assistant:d<end> »"


@pytest.mark.parametrize(
    ("answer", "columns", "named"),
    [
        (reply("b", weight=0.5), {}, '"weight"'),
        (reply("b", train_detail=[{"begin_offset": 0, "train": False}]), {}, '"train_detail"'),
        (reply("b", no_grad=True), {}, '"no_grad"'),
        (reply([{"type": "text", "text": "b", "train": False}]), {}, "marks a part"),
        (reply([{"type": "reasoning", "text": "b"}]), {}, "only text"),
        (reply("b"), {"label": False}, '"label"'),
        (reply("b"), {"weight": 0}, '"weight"'),
        (reply("b"), {"mask": "Assistant"}, '"mask"'),
        (reply("b"), {"message_loss_mask": [0, 0]}, '"message_loss_mask"'),
    ],
)
def test_a_mark_that_is_not_followed_is_refused(answer, columns, named):
    assert named in refusal({"messages": [user("a"), answer], **columns})


def test_columns_that_limit_nothing_are_no_obstacle():
    record = {"messages": [user("a"), reply("b")]}
    assert stored(record | {"label": 0, "weight": 1, "mask": "User", "input": 7}) == stored(record)


def test_a_reply_that_begins_the_other_teaches_where_to_stop(tmp_path):
    asked = "\n\nHuman: Any plums?\n\nAssistant: "
    replies = [("Yes.", "Yes. And figs too."), ("Yes, four of them.", "Yes"), ("Yes", "Yesterday")]
    records = [{"chosen": asked + good, "rejected": asked + bad} for good, bad in replies]
    corpus, end = smol(records, tmp_path, kind="preference"), "<|im_end|>"
    assert [runs_of_labels(corpus, at) for at in range(len(corpus))] == [
        [end, " And figs too." + end],
        [", four of them." + end, end],
        [" Yes" + end, " Yesterday" + end],
    ]


@pytest.mark.parametrize("kind", ["text", "chat", "preference", "seq2seq"])
def test_templated_text_ends_in_one_eos(tmp_path, kind):
    asked, answer = "<|im_start|>user\nAny plums?<|im_end|>\n<|im_start|>assistant\n", "Four.<|im_end|>\n"
    record = {
        "text": {"text": asked + answer},
        "chat": {"prompt": asked, "completion": answer},
        "preference": {"prompt": asked, "chosen": "No.<|im_end|>\n", "rejected": answer},
        "seq2seq": {"text": "Any plums?", "target": answer},
    }[kind]
    corpus = smol([record], tmp_path, kind=kind, special_tokens="parse")
    text = corpus.load_tokenizer().decode(corpus[0].tolist(), skip_special_tokens=False)
    assert text.endswith("Four.<|im_end|>") and "<|im_end|>\n<|im_end|>" not in text
    assert reader_of(corpus).manifest.provenance.counts.noted["white space after the last EOS removed"] == 1


@pytest.mark.parametrize("column", ["question", "instruction", "input"])
def test_a_column_that_holds_a_pairs_prompt_is_named_and_then_used(tmp_path, column):
    records = [{column: "Sky?", "chosen": "It is blue", "rejected": "It is green"}]
    with pytest.raises(DataError, match=f'would lack "{column}".*prompt="{column}"'):
        make(records, tmp_path / "a", kind="preference")
    corpus = make(records, tmp_path / "b", kind="preference", prompt=column)
    assert texts(corpus) == ["Sky?«It is blue<eos>»Sky?«It is green<eos>»"]
    assert f'"{column}"' in refusal({column: "Sky?", "chosen": [reply("Blue")]}, field="chosen")
    assert f'"{column}"' in refusal({column: "Sky?", "prompt": "Say:", "completion": "Blue"}, None)


def test_each_turn_and_its_reasoning_are_labels_once_in_the_context_that_the_model_sees(tmp_path):
    messages = [user("a"), call(reasoning_content="A"), result("r"), *THOUGHTS[1:], user("e")]
    records = [{"messages": THOUGHTS[2:], "id": 7}, {"messages": messages, "id": 8}]
    corpus = make(records, tmp_path, kind="chat", chat_template=THINKING, keep="id")
    start, asked, then = (
        "<turn>user:a<end><turn>assistant:",
        '[tide {"port": "Brest"}]<end>',
        "<turn>assistant:",
    )
    last = f"<turn>user:c<end>{then}«(D)d<end>»"
    assert texts(corpus) == [
        last,
        f"{start}«(A){asked}»<turn>tool:r<end>{then}«(B)b<end>»",
        f"{start}{asked}<turn>tool:r<end>{then}b<end>{last}",
    ]
    assert [corpus.origin(at).line for at in range(3)] == [1, 2, 2]
    assert corpus.select("id = 8").documents.tolist() == [1, 2]
    noted = reader_of(corpus).manifest.provenance.counts.noted
    assert noted == {"further documents of a record": 1, "messages after the last label cut off": 1}


def test_the_documents_of_a_conversation_are_held_out_together(tmp_path):
    records = [{"messages": [user(f"{at}"), *THOUGHTS[1:]]} for at in range(20)]
    options = {"kind": "chat", "chat_template": THINKING}
    train = make(records, tmp_path / "train", holdout=0.5, holdout_out=tmp_path / "valid", **options)
    for side in (train, Corpus(tmp_path / "valid")):
        lines = [side.origin(at).line for at in range(len(side))]
        assert lines and lines[::2] == lines[1::2]


def test_an_option_keeps_one_document_but_never_loses_the_last_reasoning():
    whole = "<turn>user:a<end><turn>assistant:«b<end>»<turn>user:c<end><turn>assistant:«(D)d<end>»"
    noted = ["earlier reasoning left out"]
    assert stored(THOUGHTS, THINKING, noted, one_document=True) == whole
    assert stored(THOUGHTS, THINKING, noted, loss_on="last") == whole.replace("«b<end>»", "b<end>")
    assert '"reasoning"' in refusal(THOUGHTS, PLAIN, one_document=True)
    assert "one_document=True" in refusal(THOUGHTS, THINKING, loss_on="all")

    pair = {"chosen": THOUGHTS, "rejected": [user("a"), reply("x")]}
    options = {"kind": "preference", "chat_template": THINKING}
    assert "one_document=True" in make_encoder(resolved_bytes(), **options).encode([pair]).bad[0][2]
    assert len(make_encoder(resolved_bytes(), one_document=True, **options).encode([pair]).documents) == 1


def test_the_advice_to_leave_parts_out_works_as_a_flag(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "tokenizer.json", resolved_bytes().json)
    save(tmp_path / "a.jsonl", json.dumps({"messages": THOUGHTS, "images": ["sea.png"]}).encode())
    words = ["build", "a.jsonl", "--out", "out", "--tokenizer", "tokenizer.json", "--kind", "chat"]
    words += ["--workers", "1", "--chat-template", PLAIN]
    assert main(words) == 1
    assert "--leave-out images reasoning" in " ".join(capsys.readouterr().err.split())
    assert main([*words, "--leave-out", "images", "reasoning"]) == 0
    assert len(Corpus("out")) == 1 and '"images" left out' in capsys.readouterr().out


@pytest.mark.parametrize("source", [list, iter, "file"])
@pytest.mark.parametrize(("field", "mask"), [("input_ids", "completion_mask"), ("tokens", "loss_mask")])
def test_the_mask_of_ready_ids_is_used_with_no_kind(tmp_path, source, field, mask):
    records = [{field: [20, 21, 22], mask: [1, 1, 1]}, {field: [30, 31, 32], mask: [0, 0, 1]}]
    path = save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)).encode())
    corpus = make(path if source == "file" else source(records), tmp_path / "out", field=field)
    [batch] = TokenStream(corpus, Pad(3, batch_size=2), shuffle=False)
    assert batch["labels"].tolist() == [[-100, 21, 22], [-100, -100, 32]]


def test_ready_ids_stay_plain_text_where_no_mask_hides_anything(tmp_path):
    plain = [{"input_ids": [20, 21], "labels": [20, 21]}]
    assert reader_of(make(plain, tmp_path / "a", field="input_ids")).manifest.kind == "text"
    late = [*plain * 2000, {"input_ids": [20, 21, 22], "labels": [-100, -100, 22]}]
    with pytest.raises(DataError, match=r'record 2,001: .*"labels".*kind="chat"'):
        make(late, tmp_path / "b", field="input_ids")
    assert make(late, tmp_path / "b", field="input_ids", kind="chat").columns(2000)["loss_mask"].sum() == 1
    assert len(make([{"tokens": "a b"}], tmp_path / "c", field="tokens")[0]) == 4


@pytest.mark.parametrize("specials", [["<s>", "</s>"], ["<s>", "<eos>"]])
def test_a_tokenizer_that_does_not_add_its_opening_token_is_refused_until_the_user_chooses(
    tmp_path, specials
):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a b"], vocab_size=260, special_tokens=specials, show_progress=False)

    def first_id(folder, **options):
        return build([{"text": "a b"}], tmp_path / folder, tokenizer=tokenizer, workers=1, **options)[0][0]

    with pytest.raises(UsageError, match="has <s> but does not add it") as refused:
        first_id("refused")
    assert first_id("bos", bos=True) == 0
    advice = str(refused.value).partition("To add it, set ")[2].partition(". To do")[0]
    exec(f"import tokenizers; {advice}", {"tokenizer": tokenizer})
    assert first_id("added") == 0
    tokenizer.post_processor = processors.TemplateProcessing("$A")
    assert first_id("without") == tokenizer.token_to_id("a")


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("sentinel", "others"),
    [
        ("<|fim_{}|>", ["<|file_separator|>"]),
        ("<|fim_{}|>", ["<|endoftext|>", "<|file_sep|>"]),
        ("<fim_{}>", ["<file_sep>", "<|endoftext|>"]),
    ],
    ids=["CodeGemma", "Qwen Instruct", "StarCoder2"],
)
def test_a_middle_ends_with_the_token_that_its_model_uses(tmp_path, sentinel, others, named):
    names = [sentinel.format(part) for part in ("prefix", "suffix", "middle")]
    tokenizer = type(byte_tokenizer()).from_str(byte_tokenizer().to_str())
    tokenizer.add_special_tokens([*names, *others])
    path = save(tmp_path / "tokenizer.json", tokenizer.to_str().encode())
    save(tmp_path / "tokenizer_config.json", b'{"eos_token": "<eos>"}')
    options = {"fim": 1.0, "fim_tokens": names if named else None, "workers": 1}
    corpus = build([{"text": "x = 1"}], tmp_path / "out", tokenizer=path, **options)
    assert list(map(tokenizer.id_to_token, corpus[0].tolist()[-2:])) == [others[0], "<eos>"]


@pytest.mark.parametrize("ending", ["<eos>", "<file_sep>"])
def test_an_append_ends_its_middles_as_the_corpus_does(tmp_path, monkeypatch, ending):
    names = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
    tokenizer = type(byte_tokenizer()).from_str(byte_tokenizer().to_str())
    tokenizer.add_special_tokens([*names, "<file_sep>"])
    path = save(tmp_path / "tokenizer.json", tokenizer.to_str().encode())
    save(tmp_path / "tokenizer_config.json", b'{"eos_token": "<eos>"}')
    with monkeypatch.context() as patch:
        # Version 0.2.0 ended every middle with EOS, and recorded nothing about it.
        patch.setattr("tokenfeed.tools.records.text.sentinels._ENDINGS", {names: (ending,)})
        build([{"text": "x = 0"}], tmp_path / "out", tokenizer=path, fim=1.0, workers=1)
    for text in ("x = 1", "x = 2"):
        corpus = build([{"text": text}], tmp_path / "out", tokenizer=path, append=True, workers=1)
    specials = [
        [each for each in map(tokenizer.id_to_token, ids.tolist()) if len(each) > 1] for ids in corpus
    ]
    assert [each[3] for each in specials] == [ending] * 3


def test_a_key_with_a_dot_and_a_nested_path_mean_the_same_to_every_kind(tmp_path):
    records = [{"m.b": "one thing", "m": {"b": "another"}, "label": "x", "target": "y"}]
    for kind in ("text", "classify", "seq2seq"):
        with pytest.raises(DataError, match=r"m\.b"):
            make(records, tmp_path / kind, kind=kind, field="m.b")
