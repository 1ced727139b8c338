"""SentencePiece models and tiktoken encodings get the ids of their own library."""

import functools
import io
import json
import sys

import pytest
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download

from support.building import SMALL_TASKS, as_jsonl, make_texts, save, snapshot, texts_of
from support.chats import reply, user
from support.vocabularies import CODE, loaded, resolved, rows_of
from tokenfeed.shards import DataError, UsageError
from tokenfeed.stream import MaskedLM, Mix, Pack, Pad, TokenStream
from tokenfeed.tools import build
from tokenfeed.tools.cli import main
from tokenfeed.tools.records import make_encoder
from tokenfeed.tools.records.text import TextEncoder
from tokenfeed.tools.tokenizing import resolve_tokenizer
from tokenfeed.tools.tokenizing.fast import probe_texts

USUAL = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
# `tokenizers` reads {1,3}+ as a repeat of the whole group, so it would keep all digits together.
POSSESSIVE = (
    r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"""
    r"""|\s++$|\s*[\r\n]|\s+(?!\S)|\s"""
)
TEXTS = [CODE, *probe_texts([]), *make_texts(50), "In 20240726 he wrote <|endoftext|>, </s> and <unk>."]


@functools.cache
def ranks():
    bytes_of = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 256))
    vocabulary = json.loads(resolved("gpt2").json)["model"]["vocab"]
    return {
        token.translate(bytes_of).encode("latin-1"): id_ for token, id_ in vocabulary.items() if id_ < 50256
    }


@functools.cache
def encoding(pattern=USUAL, size=50256, **more):
    specials = {"<|endoftext|>": 50256} | {f"<|{name}|>": id_ for name, id_ in more.items()}
    kept = {token: id_ for token, id_ in ranks().items() if id_ < size}
    return tiktoken.Encoding("made", pat_str=pattern, mergeable_ranks=kept, special_tokens=specials)


def small_encoding():
    """Its special tokens leave gaps among the ids, and two of them share one."""
    return encoding(POSSESSIVE, 2000, mask=70000, unused=70000)


@functools.cache
def trained(**options):
    """Llama's shape: BPE with byte fallback, which keeps white space as it is."""
    model = io.BytesIO()
    settings = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    settings |= {"model_type": "bpe", "byte_fallback": True, "user_defined_symbols": ["<mask>", "<td>"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CODE.splitlines()), model_writer=model, vocab_size=700, **settings | options
    )
    return model.getvalue()


def processor(**options):
    return sentencepiece.SentencePieceProcessor(model_proto=trained(), **options)


def plain_ids(tokenizer, text):
    return getattr(tokenizer, "encode_ordinary", tokenizer.encode)(text)


def rows(corpus):
    return [ids.tolist() for ids in corpus]


both = pytest.mark.parametrize("make", [processor, small_encoding])


@pytest.mark.parametrize("pattern", [USUAL, POSSESSIVE], ids=["usual", "possessive"])
def test_an_encoding_gets_tiktokens_ids(tmp_path, pattern):
    corpus = build([{"text": text} for text in TEXTS], tmp_path, tokenizer=encoding(pattern), workers=1)
    stored = [text for text in TEXTS if text]
    assert rows(corpus) == [[*encoding(pattern).encode_ordinary(text), 50256] for text in stored]
    assert texts_of(corpus) == stored
    assert rows(corpus)[-1][1:4] == {USUAL: [48609, 2998, 2075], POSSESSIVE: [220, 19004, 30120]}[pattern]


@pytest.mark.parametrize(
    "file",
    [
        None,
        ("google-t5/t5-small", "spiece.model"),
        pytest.param(("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"), marks=pytest.mark.heavy),
    ],
)
def test_a_model_file_gets_sentencepieces_ids(tmp_path, file):
    path = hf_hub_download(*file) if file else str(save(tmp_path / "llama.model", trained()))
    own = sentencepiece.SentencePieceProcessor(model_file=path)
    encoded = make_encoder(resolve_tokenizer(path)).encode(TEXTS)
    wanted = [[*ids, own.eos_id()] for ids in own.encode(TEXTS) if ids]
    assert (encoded.engine, rows_of(encoded.documents)) == ("sentencepiece", wanted)
    assert encoded.noted.get("unknown tokens", 0) == sum(ids.count(own.unk_id()) for ids in wanted)


def test_the_command_takes_a_model_or_its_folder_and_shows_the_text(tmp_path, capsys):
    model, text = save(tmp_path / "own" / "tokenizer.model", trained()), "Größe  of 数据"
    given = save(tmp_path / "a.jsonl", as_jsonl([text]))
    for name in (model, model.parent):
        assert not main(["build", str(given), "--out", str(tmp_path / "out"), "--tokenizer", str(name)])
    assert not main(["show", str(tmp_path / "out"), "--doc", "0"])
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(("options", "head"), [({}, []), ({"add_bos": True, "add_eos": True}, [1])])
def test_a_processor_wraps_a_text_as_it_was_told_to(options, head):
    encoded = make_encoder(resolve_tokenizer(processor(**options))).encode(["the text"])
    assert rows_of(encoded.documents) == [[*head, *processor().encode("the text"), 2]]
    assert encoded.documents.prefix.tolist() == [len(head)]


def test_a_processor_that_reverses_is_refused():
    with pytest.raises(UsageError, match="Leave out reverse=True"):
        resolve_tokenizer(processor(reverse=True))


def test_text_that_spells_a_special_token_stays_text_unless_it_is_parsed():
    own, text = processor(), "a <mask> b<td></s>c"
    tokenizer = resolve_tokenizer(own)
    encoded = make_encoder(tokenizer, special_tokens="text").encode([text])
    (ids,) = rows_of(encoded.documents)
    assert (own.decode(ids), encoded.noted["special tokens left as text"]) == (text, 2)
    assert [id_ for id_ in ids if id_ < 5] == [own.piece_to_id("<td>"), 2]
    parsed = make_encoder(tokenizer, special_tokens="parse").encode(["b", text, "</s>"])
    wanted = [[*own.encode("b"), 2], [*own.encode("a <mask> b<td>"), 2, *own.encode("c"), 2], [2]]
    assert rows_of(parsed.documents) == wanted

    texts = ["plain", "<|mask|><|unused|> a <|endoftext|>  b"]
    parsed = make_encoder(resolve_tokenizer(small_encoding()), special_tokens="parse", eos=False).encode(
        texts
    )
    assert rows_of(parsed.documents) == [
        small_encoding().encode(text, allowed_special="all") for text in texts
    ]


@both
def test_bytes_and_whole_words_are_told_from_the_stored_copy(tmp_path, make):
    text = "the zyxxy größer"
    corpus = build([{"text": text}] * 99, tmp_path, tokenizer=make(), workers=1)
    (batch,) = TokenStream(corpus, Pad(64, batch_size=99), objective=MaskedLM(1e-9, whole_words=True))
    decode = corpus.load_tokenizer().decode
    words = [decode(row[row != -100].tolist()).strip() for row in batch["labels"]]
    assert set(words) == set(text.split())
    spaces = sum(word != "the" or make is processor for word in words)
    assert batch.num_bytes == len("".join(words).encode()) + spaces


@both
def test_the_stored_copy_refuses_to_encode_and_to_build(tmp_path, make):
    corpus = build([{"text": "a b"}], tmp_path / "a", tokenizer=make(), workers=1)
    with pytest.raises(Exception, match=r"only decodes, so encode with (sentencepiece|tiktoken)"):
        corpus.load_tokenizer().encode("a")
    for copy in (corpus.load_tokenizer(), tmp_path / "a" / corpus.tokenizer.file):
        with pytest.raises(UsageError, match=r"only decodes. Give the original, which belongs to \w+ \("):
            build([{"text": "c"}], tmp_path / "b", tokenizer=copy)


@pytest.mark.parametrize(
    ("make", "other"),
    [
        (
            processor,
            lambda: sentencepiece.SentencePieceProcessor(model_proto=trained(add_dummy_prefix=False)),
        ),
        (small_encoding, lambda: encoding(USUAL, 2000, mask=70000, unused=70000)),
    ],
)
def test_only_the_same_tokenizer_appends(tmp_path, make, other):
    build([{"text": "one"}], tmp_path, tokenizer=make(), workers=1)
    corpus = build([{"text": "two"}], tmp_path, tokenizer=make(), append=True, workers=1)
    assert texts_of(corpus) == ["one", "two"]
    with pytest.raises(UsageError, match="is another"):
        build([{"text": "three"}], tmp_path, tokenizer=other(), append=True, workers=1)


def test_an_encoding_mixes_with_a_corpus_of_the_same_vocabulary(tmp_path):
    texts = [{"text": text} for text in make_texts(40)]
    ours = build(texts, tmp_path / "a", tokenizer=encoding(), workers=1)
    theirs = build(texts, tmp_path / "b", tokenizer=loaded("gpt2"), workers=1)
    assert rows(ours) == rows(theirs)
    stream = TokenStream(Mix({ours: 1, theirs: 1}, tokens=1000), Pack(64, batch_size=2))
    assert {source for batch in stream for source in batch.pieces.source.tolist()} == {0, 1}


@pytest.mark.heavy
@both
def test_workers_finish_a_stopped_build_with_the_bytes_of_a_clean_one(tmp_path, make, monkeypatch):
    for name, value in SMALL_TASKS.items():
        monkeypatch.setattr(name, value)
    given, calls, encode = (
        save(tmp_path / "a.jsonl", as_jsonl(make_texts(600))),
        iter(range(2)),
        TextEncoder.encode,
    )
    build(given, tmp_path / "clean", tokenizer=make(), workers=1)

    def stopping(self, texts):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return encode(self, texts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TextEncoder, "encode", stopping)
        build(given, tmp_path / "stopped", tokenizer=make(), workers=1)
    corpus = build(given, tmp_path / "stopped", tokenizer=make(), workers=2)
    assert snapshot(tmp_path / "stopped") == snapshot(tmp_path / "clean")
    assert [ids[:-1] for ids in rows(corpus)] == [plain_ids(make(), text) for text in make_texts(600)]


@both
def test_a_chat_labels_the_reply_and_its_end(make):
    tokenizer = resolve_tokenizer(make())
    end = tokenizer.named["eos_token"]
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    record = {"messages": [user("数 one"), reply(f"据 spells {end} größer")]}
    documents = make_encoder(tokenizer, kind="chat", chat_template=template).encode([record]).documents
    turns = ["user:\n数 one", f"assistant:\n据 spells {end} größer"]
    wanted = [id_ for turn in turns for id_ in (*plain_ids(make(), turn), tokenizer.info.eos_id)]
    assert documents.ids.tolist() == wanted
    labels = documents.ids[documents.token_columns["loss_mask"].astype(bool)].tolist()
    assert (make().decode(labels[:-1]), labels[-1]) == (f"据 spells {end} größer", tokenizer.info.eos_id)


@both
def test_an_answer_is_found_among_characters_of_several_tokens(make):
    record = {"question": "?", "context": "größer,数据,🙂", "answers": [{"text": "数据", "answer_start": 7}]}
    documents = make_encoder(resolve_tokenizer(make()), kind="qa").encode([record]).documents
    start, stop = (documents.document_columns[f"answer_{edge}"][0] for edge in ("start", "stop"))
    assert make().decode(documents.ids[start:stop].tolist()) == "数据"


@both
def test_tagged_words_get_the_tokens_that_they_have_in_a_sentence(make):
    record = {"text": ["the", "größer"], "label": ["A", "B"]}
    documents = make_encoder(resolve_tokenizer(make()), kind="tag").encode([record]).documents
    assert documents.ids.tolist() == plain_ids(make(), "the größer" if make is processor else " the größer")


@both
def test_a_text_that_is_filled_in_the_middle_joins_up_again(tmp_path, make):
    texts, names = [f"{text} <a>" for text in make_texts(20)], ["<a>", "<b>", "<c>"]
    options = {"fim": 1, "fim_tokens": names, "fim_suffix_first": 0, "special_tokens": "text"}
    corpus = build([{"text": text} for text in texts], tmp_path, tokenizer=make(), workers=1, **options)
    first, second, third = map(corpus.load_tokenizer().token_to_id, names)
    joined = []
    for ids in rows(corpus):
        suffix, middle = ids.index(second), ids.index(third)
        assert (ids[0], ids.count(first)) == (first, 1)
        joined.append(make().decode(ids[1:suffix] + ids[middle + 1 : -1] + ids[suffix + 1 : middle]))
    assert joined == texts


def test_a_model_that_squeezes_spaces_cannot_fill_in_the_middle():
    tokenizer = resolve_tokenizer(hf_hub_download("google-t5/t5-small", "spiece.model"))
    with pytest.raises(UsageError, match="does not keep white space"):
        make_encoder(tokenizer, fim=0.5, fim_tokens=["<a>", "<b>", "<c>"])


@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n", b"{}"])
def test_a_file_that_is_no_model_is_refused(tmp_path, content):
    with pytest.raises(UsageError, match=r"tokenizer\.model holds no SentencePiece model"):
        resolve_tokenizer(save(tmp_path / "tokenizer.model", content))


def test_without_the_library_the_error_names_the_extra(tmp_path, monkeypatch):
    path = save(tmp_path / "a.model", trained())
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(UsageError, match=r"pip install 'tokenfeed\[sentencepiece\]'"):
        resolve_tokenizer(path)


def test_what_tiktoken_cannot_do_is_refused_with_the_reason():
    with pytest.raises(UsageError, match="no token for the byte"):
        resolve_tokenizer(encoding(USUAL, 200))
    with pytest.raises(UsageError, match="has the id or the spelling of an ordinary token"):
        resolve_tokenizer(encoding(USUAL, 300, low=7))
    with pytest.raises(DataError, match="cannot encode the text that starts 'a "):
        make_encoder(resolve_tokenizer(encoding(USUAL, 300))).encode(["a" + " " * 2_000_000 + "b"])
    with pytest.raises(UsageError, match="pattern skips"):
        make_encoder(resolve_tokenizer(encoding(r"\w+", 300)), kind="qa").encode(
            [{"question": "a b", "context": "c"}]
        )
