"""A stream drops no token, and parts no reply, answer or middle from its context, unless it is told to."""

import dataclasses
import json
import re

import pytest
from transformers import GPT2Config

from support import released_overflow
from support.batches import plains, without_history
from support.chats import PLAIN, byte_tokenizer, reply, user
from support.released import describe_rest
from support.released_overflow import FOLDER, FORMS, OLD_DEFAULTS
from support.vocabularies import resolved
from tokenfeed.shards import Corpus, UsageError
from tokenfeed.shards.storage.store import LocalStore
from tokenfeed.stream import (
    Bucket,
    CausalLM,
    Concat,
    ExtractiveQA,
    Mix,
    Pack,
    Pad,
    Seq2Seq,
    TokenStream,
    length_curriculum,
)
from tokenfeed.tools import build
from tokenfeed.tools.cli import main

SPAN = 32
QA = {"objective": ExtractiveQA()}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overflow")

    def make(name, records, **options):
        return build(records, folder / name, tokenizer=byte_tokenizer(), workers=1, **options)

    texts = ["some text " * (1 + number % 12) + str(number) for number in range(60)]
    chats = [{"messages": [user(text), reply("Yes.")]} for text in texts]
    answers = [
        {"text": [str(number)], "answer_start": [text.rindex(" ") + 1]} for number, text in enumerate(texts)
    ]
    asked = [
        {"question": "N?", "context": text, "answers": one} for text, one in zip(texts, answers, strict=True)
    ]
    chat = {"kind": "chat", "chat_template": PLAIN}
    return {
        "text": make("text", texts),
        "chat": make("chat", chats, **chat),
        "prompts": make("prompts", chats, add_generation_prompt=True, **chat),
        "qa": make("qa", asked, kind="qa"),
        "fim": make("fim", texts, fim=1, fim_span=SPAN, fim_tokens=["<a>", "<b>", "<c>"]),
    } | {kind: Corpus(FOLDER / kind) for kind in OLD_DEFAULTS}


def refusal(make, *arguments, **options):
    with pytest.raises(UsageError) as caught:
        make(*arguments, **options)
    return str(caught.value)


def advised(message, name):
    return int(re.search(rf"{name}=(\d+)", message.partition("To keep everything whole")[2])[1])


def longer_than(corpus, tokens):
    return sum(len(ids) > tokens for ids in corpus)


def is_whole(stream):
    summary = stream.summary()
    return (summary.documents_cut, summary.tokens_truncated, summary.tokens_dropped) == (0, 0, 0)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("chat", Pack, {}),
        ("chat", Bucket, {"objective": None}),
        ("prompts", Pad, {"objective": None}),
        ("qa", Pad, QA),
        ("classify", Bucket, {}),
        ("classify", Pad, {"objective": None}),
    ],
)
def test_a_record_that_does_not_fit_is_refused_with_the_count_and_the_row_that_holds_all(
    corpora, name, kind, options
):
    corpus = corpora[name]
    message = refusal(TokenStream, corpus, kind(50, batch_size=4), **options)
    assert message.startswith(f"{longer_than(corpus, 50)} of the {len(corpus)} ")
    row = advised(message, "seq_len" if kind is Pack else "max_len")
    assert is_whole(TokenStream(corpus, kind(row, batch_size=4), **options))
    assert refusal(TokenStream, corpus, kind(row - 1, batch_size=4), **options)
    choices = re.findall(r'overflow="(\w+)"', message)
    assert choices == ["split"] * (name != "classify") + ["truncate", "drop"]
    for overflow in choices:
        summary = TokenStream(corpus, kind(50, batch_size=4, overflow=overflow), **options).summary()
        assert summary.documents_cut + summary.documents_dropped == longer_than(corpus, 50)


def test_concat_is_refused_for_chats_that_each_fit_a_row(corpora):
    chat = corpora["chat"]
    message = refusal(TokenStream, chat, Concat(256, batch_size=2))
    stream = TokenStream(chat, Concat(256, batch_size=2, overflow="split"))
    cut = {piece.document for batch in stream for piece in batch.pieces if piece.offset}
    assert not longer_than(chat, 256) and 'overflow="split"' in message
    assert abs(int(re.search(r"about (\d+) of the 60 chats", message)[1]) - len(cut)) <= 2
    assert is_whole(TokenStream(chat, Pack(advised(message, "Pack with seq_len"), batch_size=2)))
    assert "use Pack" in refusal(Concat, 256, batch_size=2, overflow="drop")


def test_long_preference_pairs_are_dropped_only_on_request(corpora):
    pairs = corpora["preference"]
    message = refusal(TokenStream, pairs, Pad(48, batch_size=4))
    dropped = TokenStream(pairs, Pad(48, batch_size=4, overflow="drop")).summary().documents_dropped
    assert message.startswith(f"{dropped} of the 120 preference pairs") and "truncate" not in message
    row = advised(message, "max_len")
    assert is_whole(TokenStream(pairs, Pad(row, batch_size=4)))
    assert refusal(TokenStream, pairs, Pad(row - 1, batch_size=4))


@pytest.mark.parametrize(("row", "target"), [(48, 64), (64, 16)])
def test_long_inputs_and_targets_are_truncated_only_on_request(corpora, row, target):
    def stream(row, target, **overflow):
        layout = Pad(row, batch_size=4, **overflow)
        return TokenStream(corpora["seq2seq"], layout, objective=Seq2Seq(max_target_len=target))

    message = refusal(stream, row, target)
    assert message.startswith(f"{stream(row, target, overflow='truncate').summary().documents_cut} of the")
    assert is_whole(stream(advised(message, "max_len"), advised(message, "max_target_len")))
    # Neither of these says that tokens may be lost.
    assert (
        refusal(stream, row, target, overflow="split") == refusal(stream, row, target, overlap=0) == message
    )


def test_a_long_target_is_no_reason_to_refuse_inputs_for_generation(tmp_path):
    record = {"text": "Count.", "target": "one two three " * 9}
    corpus = build([record], tmp_path, tokenizer=byte_tokenizer(), kind="seq2seq", workers=1)
    row = advised(refusal(TokenStream, corpus, Pad(4, batch_size=1), objective=None), "max_len")
    assert row < 16 and TokenStream(corpus, Pad(row, batch_size=1), objective=None).batch_at(0)


def test_with_the_advised_overlap_every_question_is_taught_its_answer(corpora):
    assert "`overlap` as long as the longest answer" in refusal(
        TokenStream, corpora["qa"], Pad(24, batch_size=4), **QA
    )
    stream = TokenStream(corpora["qa"], Pad(24, batch_size=4, overlap=2), **QA)
    rows = (zip(batch.pieces.document, batch["start_positions"], strict=True) for batch in stream)
    assert {document for row in rows for document, start in row if start} == set(range(60))


@pytest.mark.parametrize("layout", [Pack(20, batch_size=2), Pad(50, batch_size=2), Concat(64, batch_size=2)])
def test_rows_that_would_cut_a_middle_from_its_prefix_are_refused(corpora, layout):
    message = refusal(TokenStream, corpora["fim"], layout)
    assert f"a stretch of {SPAN} tokens" in message and advised(message, "_len") == SPAN
    assert len(TokenStream(corpora["fim"], Pack(SPAN, batch_size=2)))
    assert len(TokenStream(corpora["fim"], dataclasses.replace(layout, overflow="split")))


def test_an_append_that_is_filled_in_the_middle_counts_too(tmp_path):
    options = {"tokenizer": byte_tokenizer(), "fim_tokens": ["<a>", "<b>", "<c>"], "workers": 1}
    build(["a = 1"], tmp_path, fim=1, **options)
    corpus = build(["some code " * 9], tmp_path, append=True, **options)
    assert "a middle lacks its prefix" in refusal(TokenStream, corpus, Pack(50, batch_size=2))


def test_stages_may_have_a_source_that_is_filled_in_the_middle(corpora):
    stages = [Mix({corpora["text"]: 1}, tokens=500), Mix({corpora["fim"]: 1}, tokens=500)]
    assert "a middle lacks its prefix" in refusal(TokenStream, stages, Pack(50, batch_size=2))
    stream = TokenStream(stages, Pack(50, batch_size=2, overflow="split"))
    assert {source for batch in stream for source in batch.pieces.source} == {0, 1}


def test_the_advised_row_holds_every_source(corpora):
    sources = [corpora[name] for name in ("text", "fim")] + [corpora["chat"].select(where="tokens < 80")]
    message = refusal(TokenStream, sources, Pack(SPAN, batch_size=2))
    assert advised(message, "seq_len") == 3 * SPAN and corpora["fim"].url not in message
    assert len(TokenStream(sources, Pack(3 * SPAN, batch_size=2)))


def test_only_the_documents_that_a_stream_draws_on_count(corpora):
    text, chat, layout = corpora["text"], corpora["chat"], Pack(64, batch_size=2)
    some = chat.select(fraction=0.5)
    for source in ([text, some], Mix({text: 9, some: 1}), [Mix({text: 1}), Mix({some: 1})]):
        assert refusal(TokenStream, source, layout).startswith(f"{longer_than(some, 64)} of the {len(some)} ")
    for source in (chat.select(where="tokens <= 64"), Mix({text: 1, chat: 0})):
        assert len(TokenStream(source, layout))


def test_a_fork_is_refused_for_what_follows_it(corpora):
    text, chat, short, long = (
        corpora["text"],
        corpora["chat"],
        Pack(64, batch_size=2),
        Pack(256, batch_size=2),
    )
    chats = TokenStream(chat, long)
    assert "60 chats" in refusal(chats.fork, 2, layout=short)
    assert "60 chats" in refusal(length_curriculum, chats, {1000: 64})
    assert "60 chats" in refusal(TokenStream(text, short).fork, 2, source=chat)
    assert len(chats.fork(2, source=text, layout=short))
    staged = TokenStream([Mix({chat: 1}, tokens=1500), Mix({text: 1}, tokens=3000)], long)
    assert "60 chats" in refusal(staged.fork, 1, layout=short)
    assert len(staged.fork(len(staged) - 2, layout=short))


def test_questions_without_labels_have_the_same_inputs(tmp_path):
    records = [{"question": "Where?" * size, "context": "In Paris. " * size} for size in (1, 4)]
    corpus = build(records, tmp_path, tokenizer=resolved("bert"), kind="qa", workers=1)
    layout = Pad(20, batch_size=3, overlap=2)
    labelled, bare = (TokenStream(corpus, layout, objective=each) for each in (ExtractiveQA(), None))
    assert bare.batch_at(0)["token_type_ids"].tolist() == labelled.batch_at(0)["token_type_ids"].tolist()


def test_a_run_forks_from_text_to_questions(corpora):
    first = TokenStream(corpora["text"], Pack(64, batch_size=2))
    stream = first.fork(3, source=corpora["qa"], layout=Pad(256, batch_size=4), **QA)
    batches = list(stream)
    assert plains(batches[:3]) == plains(first)[:3]
    assert sum(int((batch["start_positions"] > 0).sum()) for batch in batches[3:]) == 60


@pytest.mark.parametrize(
    ("layout", "spelled"),
    [
        (Pack(40, batch_size=2), {"overflow": "split"}),
        (Concat(40, batch_size=2), {"overflow": "split"}),
        (Bucket(40, batch_size=2), {"overflow": "split", "overlap": 0, "padding_side": "right"}),
    ],
)
def test_plain_text_is_split_and_saying_so_changes_no_batch_or_state(corpora, layout, spelled):
    def run(first, second):
        stream = TokenStream(Mix({corpora["text"]: 1}, tokens=3000), first).fork(3, layout=second)
        loader = stream.fork(6, seed=1).loader()
        return plains(loader.steps(12)), without_history(loader.state_dict())

    other = dataclasses.replace(layout, **spelled)
    assert run(layout, layout) == run(other, other) == run(layout, other)


def test_plain_text_is_planned_with_one_read_of_its_index(corpora, monkeypatch):
    names, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda store, name: names.append(name) or read(store, name))
    TokenStream(corpora["text"].url, Pack(41, batch_size=2))
    assert sum(name.startswith("index/") for name in names) == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", OLD_DEFAULTS)
def test_a_released_run_goes_on_once_its_old_default_is_spelled(kind, form):
    pins = json.loads((FOLDER / "runs.json").read_text())

    def rest(state=None):
        loader = released_overflow.make_stream(kind, form, overflow=OLD_DEFAULTS[kind]).loader()
        if state:
            loader.load_state_dict(state)
            assert without_history(loader.state_dict()) == state
        return json.loads(json.dumps(describe_rest(loader)))

    assert rest() == pins[f"{kind} {form} implied"]["whole"]
    for pin in (pins[f"{kind} {form} implied"], pins[f"{kind} {form} spelled"]):
        assert rest(pin["state"]) == pin["rest"]


def test_generation_prompts_are_padded_on_the_left(corpora):
    def batches(name, **side):
        return TokenStream(corpora[name], Pad(256, batch_size=4, **side), objective=None)

    assert all(batch["attention_mask"][:, -1].all() for batch in batches("prompts"))
    assert plains(batches("prompts")) == plains(batches("prompts", padding_side="left"))
    for stream in (batches("prompts", padding_side="right"), batches("chat")):
        assert all(batch["attention_mask"][:, 0].all() for batch in stream)


def test_generation_prompts_are_not_trained_on(corpora):
    config, layout = GPT2Config(n_layer=1, n_head=2, n_embd=8), Pad(256, batch_size=4)
    stream = TokenStream(corpora["prompts"], layout, objective=CausalLM())
    assert "objective=None" in refusal(stream.check, config)
    TokenStream(corpora["prompts"], layout, objective=None).check(config)


def test_a_file_and_its_forks_follow_the_rule_and_plan_only_reports(corpora, tmp_path, capsys):
    def write(more):
        layout = 'layout = {{ type = "{}", seq_len = 256, batch_size = 2{} }}\n'.format
        source = f'source = "{corpora["chat"].url}"\n'
        (tmp_path / "run.toml").write_text(
            f"{source}{layout('Pack', '')}[[fork]]\nat = 2\n{layout('Concat', more)}"
        )
        return str(tmp_path / "run.toml")

    assert "[[fork]] number 1: Concat(256" in refusal(TokenStream.from_config, write(""))
    assert (
        main(["plan", write("")]) == 0
        and "TokenStream would refuse this. Concat(256" in capsys.readouterr().out
    )
    assert len(TokenStream.from_config(write(', overflow = "split"')))


def test_plan_and_info_report_the_overflow_that_other_commands_refuse(corpora, capsys):
    def run(*words, status=0):
        assert main(list(words)) == status
        out, error = capsys.readouterr()
        return error if status else json.loads(out) if "--json" in words else out

    chat, flags = corpora["chat"], ["--seq-len", "128", "--batch-size", "2"]
    count, longest = longer_than(chat, 128), max(map(len, chat))
    report = run("plan", chat.url, *flags, "--compare", "--json")
    assert [(each["documents"], each["row_length"]) for each in report["overflow"]] == [(count, longest)]
    assert [len(plan["overflow"]) for plan in report["compare"].values()] == [1, 1, 1, 1]
    assert f"--seq-len {longest}" in run("plan", chat.url, *flags)
    report = run("plan", chat.url, *flags, "--overflow", "drop", "--compare", "--json")
    assert [len(plan["overflow"]) for plan in report["compare"].values()] == [0, 1, 0, 0]

    assert "--overflow split" in run("show", chat.url, *flags, "--position", "0", status=2)
    run("show", chat.url, *flags, "--position", "0", "--layout", "Concat", "--overflow", "split")

    overflow = run("info", chat.url, "--json")["overflow"]
    assert (overflow["row_length"], overflow["documents"]) == (longest, {"128": count})
    assert f"Rows of {longest} tokens hold everything" in run("info", chat.url)
    assert run("info", corpora["text"].url, "--json")["overflow"] is None
    row = run("plan", corpora["preference"].url, "--layout", "Pad", "--max-len", "48", *flags[2:], "--json")
    assert (
        run("info", corpora["preference"].url, "--json")["overflow"]["row_length"]
        == row["overflow"][0]["row_length"]
    )
