"""`fim`: every document decodes back to its text, and a row holds the prefix and suffix of each middle."""

import collections
import json
import random
import warnings

import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers
from transformers import PreTrainedTokenizerFast, pipeline

from support.building import SMALL_TASKS, as_jsonl, make_texts, snapshot
from support.scripts import run_example
from support.vocabularies import CODE, loaded, resolved, train_byte_level
from tokenfeed.shards import DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.format.records import fim_span_of
from tokenfeed.stream import Bucket, Pack, TokenStream
from tokenfeed.tools import build
from tokenfeed.tools.cli import main
from tokenfeed.tools.records import make_encoder

NAMES = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
SPAN = 64
TEXTS = [
    *make_texts(60),
    *(CODE[at : at + size] for at, size in zip(range(0, 9000, 150), range(1, 600, 10), strict=True)),
    CODE,
    "🙂数据" * 150,
    " " * 700 + "x",
    "a" * 3000,
    "Text can spell <fim_middle>, <|fim_middle|> or <|endoftext|> and stay text. " * 20,
]


def filled(texts, folder, tokenizer="trained", **options):
    tokenizer = resolved(tokenizer) if isinstance(tokenizer, str) else tokenizer
    usual = {"fim": 0.5, "fim_span": SPAN, "fim_tokens": NAMES, "workers": 1}
    return build([{"text": text} for text in texts], folder, tokenizer=tokenizer, **usual | options)


def sentinels_of(corpus, names=NAMES):
    """Those of the prefix, suffix and middle, and the id that ends a middle."""
    return [*map(corpus.load_tokenizer().token_to_id, names), corpus.tokenizer.eos_id][:4]


def take_apart(ids, sentinels):
    """The ids in reading order, and the (prefix, suffix, middle) of each stretch. A cut stretch fails."""
    text, stretches = [], []
    while sentinels[0] in ids:
        a = ids.index(sentinels[0])
        b, c, d = (ids.index(each, a) for each in sentinels[1:])
        assert a < b < c < d
        stretches.append((ids[a + 1 : b], ids[b + 1 : c], ids[c + 1 : d]))
        text += ids[:a] + ids[a + 1 : b] + ids[c + 1 : d] + ids[b + 1 : c]
        ids = ids[d + 1 :]
    assert not set(sentinels[:3]) & set(text + ids)
    return text + ids, stretches


def decoded(corpus, names=NAMES):
    tokenizer, sentinels = corpus.load_tokenizer(), sentinels_of(corpus, names)
    if tokenizer.decoder is None:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer.decode_batch([take_apart(ids.tolist(), sentinels)[0] for ids in corpus])


def noted(corpus):
    return reader_of(corpus).manifest.provenance.counts.noted


@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.heavy), "llama", "sentencepiece"])
@pytest.mark.parametrize("share", [0.5, 1])
def test_every_document_decodes_back_to_its_text(tmp_path, family, share):
    corpus = filled(TEXTS, tmp_path, family, fim=share)
    assert decoded(corpus) == TEXTS
    assert all(ids[-1] == corpus.tokenizer.eos_id != ids[-2] for ids in corpus)
    long = corpus[TEXTS.index(CODE)].tolist()
    stretches = take_apart(long, sentinels_of(corpus))[1]
    assert len(stretches) == pytest.approx(share * len(long) / SPAN, rel=0.2 if share < 1 else 0.02)


def test_a_tokenizer_that_puts_a_space_before_a_text_puts_none_at_a_cut(tmp_path):
    spm = Tokenizer.from_str(loaded("sentencepiece").backend_tokenizer.to_str())
    spm.normalizer, spm.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    texts = make_texts(40)
    assert decoded(filled(texts, tmp_path / "spm", spm, fim=1)) == texts
    bpe = train_byte_level()
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    assert decoded(filled(texts, tmp_path / "bpe", bpe, fim=1)) == [f" {text}" for text in texts]


def test_cuts_fall_evenly_on_characters_and_each_part_has_the_tokenizers_own_ids(tmp_path):
    texts = [f"{number:04} international" for number in range(1900)]
    corpus = filled(texts, tmp_path, fim=1, fim_suffix_first=0)
    tokenizer, sentinels, cuts = corpus.load_tokenizer(), sentinels_of(corpus), collections.Counter()
    for ids in corpus:
        (parts,) = take_apart(ids.tolist(), sentinels)[1]
        prefix, _, middle = strings = tokenizer.decode_batch(parts)
        assert [tokenizer.encode(each).ids for each in strings] == list(parts)
        cuts.update([len(prefix), len(prefix + middle)])
    assert sorted(cuts) == list(range(19)) and 150 < min(cuts.values()) <= max(cuts.values()) < 250


def test_the_two_orders_are_these_and_the_summary_counts_them(tmp_path, capsys):
    text = ["def double(number): return 2 * number"]
    found = []
    for order in (0, 1):
        corpus = filled(text, tmp_path / str(order), fim=1, fim_suffix_first=order)
        found.append(corpus.load_tokenizer().decode(corpus[0].tolist(), skip_special_tokens=False))
    assert found == [
        "<fim_prefix>def do<fim_suffix>n 2 * number<fim_middle>uble(number): retur<|endoftext|>",
        "<fim_prefix><fim_suffix>n 2 * number<fim_middle>def double(number): retur<|endoftext|>",
    ]

    texts = make_texts(1000)
    (tmp_path / "in.jsonl").write_bytes(as_jsonl(texts))
    train_byte_level().save(str(tmp_path / "bpe.json"))
    flags = [
        "--fim",
        "0.4",
        "--fim-suffix-first",
        "0.25",
        "--fim-span",
        "64",
        "--fim-tokens",
        *NAMES,
        "--json",
    ]
    paths = [tmp_path / "in.jsonl", "--out", tmp_path / "c", "--tokenizer", tmp_path / "bpe.json"]
    assert main(["build", *map(str, paths), *flags, "--workers", "1"]) == 0
    counts = json.loads(capsys.readouterr().out)["noted"]
    corpus = filled(texts, tmp_path / "d", fim=0.4, fim_suffix_first=0.25)
    by_document = [take_apart(ids.tolist(), sentinels_of(corpus))[1] for ids in corpus]
    first, second = counts.pop("stretches, prefix first"), counts.pop("stretches, suffix first")
    assert counts == {"filled in the middle": sum(map(bool, by_document))}
    assert first + second == sum(map(len, by_document)) and second / first == pytest.approx(1 / 3, abs=0.08)
    plain = build(texts, tmp_path / "e", tokenizer=resolved("trained"), workers=1)
    assert all(corpus[at].tolist() == plain[at].tolist() for at, own in enumerate(by_document) if not own)


@pytest.mark.parametrize("family", ["trained", "llama"])
def test_rows_of_a_multiple_of_the_span_hold_whole_stretches(tmp_path, family):
    corpus = filled(TEXTS, tmp_path, family, fim=0.7)
    sentinels, counts = sentinels_of(corpus), noted(corpus)
    for layout in (Pack(SPAN, batch_size=4), Pack(3 * SPAN, batch_size=4), Bucket(SPAN, batch_size=4)):
        with warnings.catch_warnings(action="error"):
            stream = TokenStream(corpus, layout).fork(9, layout=Pack(2 * layout.width, batch_size=3))
        pieces = [b["input_ids"][p.row, p.column : p.column + p.length] for b in stream for p in b.pieces]
        whole = sum(len(take_apart(piece.tolist(), sentinels)[1]) for piece in pieces)
        assert whole == counts["stretches, prefix first"] + counts["stretches, suffix first"]


@pytest.mark.heavy
def test_a_file_of_several_blocks_has_stretches_of_the_default_span(tmp_path):
    corpus = build([CODE * 15], tmp_path, tokenizer=resolved("gpt2"), fim=1, fim_tokens=NAMES, workers=1)
    ids, sentinels = corpus[0], sentinels_of(corpus)
    assert len(ids) > 3 * 32_768 and decoded(corpus) == [CODE * 15]
    assert (ids == sentinels[0]).nonzero()[0].tolist() == list(range(0, len(ids), 2048))


def test_any_number_of_processes_and_either_engine_give_the_same_bytes(tmp_path, monkeypatch):
    for name, value in SMALL_TASKS.items():
        monkeypatch.setattr(name, value)
    (tmp_path / "in.jsonl").write_bytes(as_jsonl(TEXTS))
    options = {"tokenizer": resolved("trained"), "fim": 0.5, "fim_span": SPAN, "fim_tokens": NAMES}
    one, _ = (build(tmp_path / "in.jsonl", tmp_path / str(n), workers=n, **options) for n in (1, 2))
    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "2")
    assert build(tmp_path / "in.jsonl", tmp_path / "1", **options).fingerprint == one.fingerprint
    slow = make_encoder(options.pop("tokenizer"), **options).with_reference().encode(TEXTS[::-1]).documents
    assert slow.ids.tolist() == [id_ for at in reversed(range(len(one))) for id_ in one[at].tolist()]
    other = filled(TEXTS, tmp_path / "other", fim_seed=1)
    assert decoded(other) == TEXTS and [ids.tolist() for ids in other] != [ids.tolist() for ids in one]


@pytest.mark.parametrize(
    ("names", "special"),
    [
        (NAMES, True),
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], False),
        (["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"], True),
        (["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], False),
    ],
)
def test_a_tokenizers_own_sentinels_are_found_and_text_that_spells_one_stays_text(tmp_path, names, special):
    tokenizer = train_byte_level()
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(names[::-1])
    texts = [*make_texts(9), *(f"{at} {' '.join(names)}" for at in range(8)), CODE[:2000]]
    corpus = filled(texts, tmp_path, tokenizer, fim_tokens=None)
    assert corpus.tokenizer.size == tokenizer.get_vocab_size() and decoded(corpus, names) == texts
    assert noted(corpus)["spells a special token"] == 8 and "terminators inside documents" not in noted(
        corpus
    )
    assert all(ids[-1] == corpus.tokenizer.eos_id for ids in corpus)


def test_named_sentinels_get_the_ids_that_the_library_would_give_them(tmp_path):
    corpus, tokenizer = filled(TEXTS[:9], tmp_path), train_byte_level()
    tokenizer.add_special_tokens(NAMES)
    assert corpus.tokenizer.size == 703 and sentinels_of(corpus)[:3] == [*map(tokenizer.token_to_id, NAMES)]
    assert corpus.tokenizer.special_ids == (0, 700, 701, 702)


def test_an_append_goes_on_with_the_same_stretches_only(tmp_path):
    filled(TEXTS[:50], tmp_path)
    with pytest.raises(UsageError, match="fim_span` was 64 and is now 32"):
        filled(TEXTS[50:], tmp_path, append=True, fim_span=32)
    assert decoded(filled(TEXTS[50:], tmp_path, append=True)) == TEXTS


def test_a_merge_remembers_the_stretches_and_refuses_two_sizes(tmp_path):
    half, whole = filled(TEXTS[:5], tmp_path / "a"), filled(TEXTS[5:9], tmp_path / "b", fim=1)
    assert fim_span_of(reader_of(build([half, whole], tmp_path / "merged")).manifest) == SPAN
    with pytest.raises(UsageError, match=r"stretches of 64 tokens.* stretches of 32"):
        build([half, filled(TEXTS[9:12], tmp_path / "c", fim_span=32)], tmp_path / "refused")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fim": 1.5}, "share from 0 to 1"),
        ({"fim": True}, "share from 0 to 1"),
        ({"fim": None}, "has no use alone"),
        ({"fim_span": 3}, "at least 16"),
        ({"fim_tokens": None}, "has no sentinels.*fim_tokens="),
        ({"fim_tokens": ["<a>", "<b>", "<a>"]}, "three different tokens"),
        ({"fim_tokens": ["<a>", "<b>", "text"]}, "'text' has another use"),
        ({"fim_tokens": ["<a>", "<b>", "<|endoftext|>"]}, "has another use"),
        ({"eos": False}, "ends each middle with EOS"),
        ({"special_tokens": "parse"}, "cuts at any character"),
        ({"kind": "chat"}, "has no use with"),
        ({"tokenizer": "bert"}, "does not keep white space"),
        ({"tokenizer": "t5"}, "does not keep white space"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        filled(["Some text."], tmp_path, **options)


def test_ready_ids_have_no_characters_to_cut_at(tmp_path):
    with pytest.raises(DataError, match=r"2: the record holds token ids"):
        filled(["Some text.", [5, 6, 7]], tmp_path)


@pytest.mark.heavy
def test_a_tiny_model_learns_a_middle_that_only_the_suffix_tells_through_the_example(tmp_path):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=train_byte_level(), eos_token="<|endoftext|>")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    # The cuts depend on the text, so the files have to differ.
    chance = random.Random(0)
    for number in range(1500):
        start, sign = "".join(chance.choices("0123456789", k=3)), chance.choice("XYZ")
        (tmp_path / f"{number}.py").write_text(f"{start}{sign}{sign.lower()}")
    options = ["--tokenizer", tmp_path / "tokenizer", "--layers", 1, "--heads", 1, "--seq-len", 16]
    options += [
        "--batch-size",
        32,
        "--steps",
        400,
        "--learning-rate",
        0.005,
        "--prefix",
        "123",
        "--suffix",
        "y",
    ]
    assert "middle: 'Y'" in run_example("infill", tmp_path / "*.py", "--out", tmp_path / "run", *options)
    write = pipeline("text-generation", str(tmp_path / "run" / "model"), return_full_text=False)
    prompts = [f"<fim_prefix>907<fim_suffix>{sign}<fim_middle>" for sign in "xyz"]
    prompts += [f"<fim_prefix><fim_suffix>{sign}<fim_middle>907" for sign in "xyz"]
    written = [write(prompt, max_new_tokens=4, do_sample=False)[0]["generated_text"] for prompt in prompts]
    assert written == list("XYZXYZ")
