"""The word cache gives the reference's ids. Most tests leave out the guard, which would hide a fault."""

import functools
import json
import pydoc_data.topics
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.implementations import SentencePieceUnigramTokenizer

from support.vocabularies import CODE, resolved, rows_of
from tokenfeed.tools import build
from tokenfeed.tools.records import make_encoder
from tokenfeed.tools.tokenizing import EngineMismatchError, guard, resolve_tokenizer, word_cache
from tokenfeed.tools.tokenizing.fast import probe_texts
from tokenfeed.tools.tokenizing.reference import Reference
from tokenfeed.tools.tokenizing.seams import NoSeamsError, Seams
from tokenfeed.tools.tokenizing.word_cache import WordCache

PROSE = list(pydoc_data.topics.topics.values())[:12]
SCRIPTS = [
    "Кто рано встаёт, тому весь день хочется спать. «Ёлки-палки!» — сказал он (в 7:30).",
    "Η γρήγορη αλεπού πήδηξε· Ο ΔΡΟΜΟΣ, ΟΔΟΣ.Σ και ΐ.",
    "ذَهَبَ الوَلَدُ إلى المدرسةِ، ثم عاد؟ می‌خواهم ۱۲۳ \u0600 ١ ﷺ. שָׁלוֹם, עולם!",
    "किताबें मेज़ पर हैं। क्\u200dष, ि अकेला. தமிழ் மொழி, ൎ ക. น้ำ ำ ใจดี.",
    "今天天气很好，我们去公园(park)吧。東京タワーは333mです、ｶﾞ ﾞ。 오늘은 날씨가 좋다.",
    "Größe\xa0: « déjà\u202f» ´a ¨ b, Việt, İstanbul'da a=\u0338b <\u0338 1\ufe0f\u20e3, 👍 🏽 🇺 🇳.\r\n",
]
PIECES = [
    *" \t\n\r\v\f\x00\x01\x1c\x7f\x85\xa0\xad\u200b\u200d\u2028\u3000\ufeff\ufffd▁´ΣİßÅ中一。あﾞำ\u0600ൎ🏽",
    *"\u0301\u0323\u0338\u0340\u0344\u093f\u1112\u1161aAe019.,-_=<>{}\\'#",
    *["  ", " ", " ", "\r\n", "the", "ing", "---", "000", "x" * 101, "##", "new york", "Covid-19", "<unk>"],
    *["[MASK]", "[UNK]", "<mask>", "</s>", "<extra_id_1>"],
]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=12).map("".join))


def changed(family, added=(), **parts):
    """A family's tokenizer.json with other parts, or more added tokens."""
    config = json.loads(resolved(family).json)
    tokenizer = Tokenizer.from_str(resolved(family).json.decode())
    tokenizer.add_tokens(list(added))
    for name, part in parts.items():
        setattr(tokenizer, name, part(tokenizer.normalizer) if name == "normalizer" else part)
    # The model is put back, because loading it can change the last bit of a score.
    return json.dumps(json.loads(tokenizer.to_str()) | {"model": config["model"]})


def squeezing(*steps, to):
    squeeze = normalizers.Replace(Regex(" {2,}"), to)
    normalizer = lambda own: normalizers.Sequence([own, *steps, squeeze])  # noqa: E731
    return changed("t5", normalizer=normalizer, pre_tokenizer=pre_tokenizers.Metaspace())


def trained():
    tokenizer = SentencePieceUnigramTokenizer()
    tokenizer.train_from_iterator([CODE, *SCRIPTS], 600, False, ["<unk>", "</s>"], unk_token="<unk>")
    return tokenizer.to_str()


def from_hub(name):
    return resolve_tokenizer(name).json.decode()


ADDED = [
    AddedToken("new york", normalized=False),
    AddedToken("ing", normalized=False, lstrip=True, rstrip=True),
]
LOWER = normalizers.Lowercase()
MAKERS = {
    "bert": lambda: changed("bert"),
    "t5": lambda: changed("t5"),
    "trained": trained,
    "bert, cased": lambda: from_hub("google-bert/bert-base-cased"),
    "bert, multilingual": lambda: from_hub("google-bert/bert-base-multilingual-cased"),
    "xlm-r": lambda: from_hub("FacebookAI/xlm-roberta-base"),
    "bert, composing": lambda: changed("bert", normalizer=lambda _: normalizers.NFKC()),
    "bert, other words": lambda: changed("bert", pre_tokenizer=pre_tokenizers.Whitespace()),
    "bert, added": lambda: changed("bert", [*ADDED, "covid-19", AddedToken("the", single_word=True)]),
    "t5, added": lambda: changed("t5", [*ADDED, AddedToken("a-e", lstrip=True)]),
    "t5, lowercase": lambda: changed("t5", normalizer=lambda own: normalizers.Sequence([own, LOWER])),
    "t5, squeezing": lambda: squeezing(to=" "),
    "t5, stripping": lambda: squeezing(normalizers.Strip(left=False), to="▁"),
}
ALL = [*list(MAKERS)[:3], *(pytest.param(name, marks=pytest.mark.heavy) for name in list(MAKERS)[3:])]


def cache_of(text):
    reference = Reference(text)
    return WordCache(reference, Seams(reference.tokenizer, json.loads(text), ())), reference


@functools.lru_cache(1)
def engines(name):
    return cache_of(MAKERS[name]())


def rows(tokens):
    ids = iter(tokens.ids.tolist())
    return [[next(ids) for _ in range(length)] for length in tokens.lengths]


@pytest.mark.parametrize("name", ALL)
def test_any_text_gets_the_reference_ids(name):
    cache, reference = engines(name)
    pairs = [
        f"{edge}{one}{other}{edge}" for one in PIECES[:48] for other in " \n\u0301-" for edge in ("", "a")
    ]
    pairs += [text[::-1] for text in pairs]
    texts = [*PROSE, CODE, *CODE.splitlines(True), *SCRIPTS, *probe_texts([]), *pairs]
    wanted = rows(reference(texts))
    assert rows(cache(texts)) == wanted
    assert rows(cache(texts[::-1])) == wanted[::-1]

    @settings(max_examples=50)
    @given(TEXTS)
    def agree(texts):
        assert rows(cache(texts)) == rows(reference.one_by_one(texts))

    agree()


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_the_reference_sees_each_word_once_and_no_whole_text(family, monkeypatch):
    cache, reference = cache_of(changed(family))
    seen, encode, divider = [], reference._encode, f" {cache._divider[0]}"
    monkeypatch.setattr(reference, "_encode", lambda texts: seen.extend(texts) or encode(texts))
    cache(["öne twö(öne) три\n", "twö\töne plain"])
    words = "".join(seen).replace(divider, "").split()
    assert len(words) == len(set(words)) >= 3
    assert "plain" not in words
    seen.clear()
    cache(["три twö(öne)"])
    assert seen == []


def test_the_cache_is_bounded_and_keeps_no_text_without_spaces(monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 200)
    cache, reference = cache_of(changed("t5"))
    sentences = ["あいうえおかきくけこ" * (3 + number) for number in range(9)]
    assert rows(cache(sentences * 2)) == rows(reference(sentences * 2))
    assert len(cache._numbers) == 0
    for line in CODE.splitlines():
        assert rows(cache([line, *sentences[:1]])) == rows(reference([line, *sentences[:1]]))
        assert len(cache._numbers) < 250


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_the_word_that_divides_new_words_may_be_one_of_them(name):
    cache, reference = cache_of(changed(name))
    texts = [f"beföre {cache._divider[0]}、 äfter"]
    assert rows(cache(texts)) == rows(reference(texts))


def test_words_that_share_a_row_of_the_table_keep_their_own_numbers(monkeypatch):
    monkeypatch.setattr(word_cache, "_TABLE_BITS", 2)
    numbers, plain, generator = word_cache.WordNumbers(first=0), {}, random.Random(0)
    spellings = [
        b"a" * size + end for size in (0, 6, 7, 8, 13, 14, 15, 16, 40) for end in (b"a", b"b", b"\0")
    ]
    for _ in range(50):
        words = [(generator.choice(spellings), generator.random() < 0.5) for _ in range(9)]
        edges = np.cumsum([0, *(len(word) for word, _ in words)])
        text, flags = b"".join(word for word, _ in words) + b"a" * 16, np.array([flag for _, flag in words])
        found, _ = numbers.number(text, edges[:-1], edges[1:], flags)
        assert found.tolist() == [plain.setdefault(word, len(plain)) for word in words]


def test_an_interrupted_call_leaves_no_word_without_ids(monkeypatch):
    cache, reference = cache_of(changed("bert"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(reference, "_encode", lambda texts: 1 / 0)
        cache(["söme new words"])
    assert rows(cache(["other new words"])) == rows(reference(["other new words"]))


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": lambda _: normalizers.Replace("a b", "c")},
        {"normalizer": lambda _: normalizers.Prepend("a")},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {"pre_tokenizer": pre_tokenizers.Punctuation()},
        {
            "pre_tokenizer": pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="first")]
            )
        },
        {"added": ["new york"]},
    ],
)
def test_a_tokenizer_that_acts_across_spaces_gets_no_cache(change):
    with pytest.raises(NoSeamsError):
        cache_of(changed("bert", **change))


@pytest.mark.parametrize(("name", "starts"), [("t5", [1, 7]), ("trained", [1])])
def test_unigram_is_cut_inside_a_word_only_if_its_sums_are_never_rounded(name, starts):
    assert engines(name)[0]._seams.words(b" dedent( ")[0].tolist() == starts


@pytest.mark.parametrize("special_tokens", ["text", "parse"])
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_a_build_stores_the_reference_ids(tmp_path, family, special_tokens, monkeypatch):
    monkeypatch.setattr(guard, "LONGEST_TEXT", 4000)
    monkeypatch.setattr(guard, "_loaded", {})
    texts = [CODE, *SCRIPTS, "a [MASK] b </s> c<extra_id_3>"]
    encoder = make_encoder(resolved(family), special_tokens=special_tokens)
    corpus = build(texts, tmp_path, tokenizer=resolved(family), special_tokens=special_tokens, workers=1)
    assert encoder.engine == "word cache"
    assert [ids.tolist() for ids in corpus] == rows_of(encoder.with_reference().encode(texts).documents)


def test_the_guard_catches_a_wrong_word_in_the_cache(monkeypatch):
    monkeypatch.setattr(guard, "_loaded", {})
    encoder = make_encoder(resolved("bert"))
    encoder.encode(["zebra"])
    encoder._load()._fast._ids[-1] += 1
    with pytest.raises(EngineMismatchError, match="word cache gave other ids"):
        encoder.encode(["zebra crossing"] * 99)
