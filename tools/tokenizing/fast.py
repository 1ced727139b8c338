"""The fast engines, the texts on which they are tried, and the offsets that they do not give.

Each engine is optional, takes only some tokenizers, and is trusted only behind the guard.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...shards.arrays import Array, Ints, starts_of
from .reference import steps_of
from .tokens import Engine, Tokens, from_arrays

# Up to this many texts are encoded one by one. gigatoken's batch call imports the slow `awkward` package.
_FEW = 512


def _gigatoken(json: str) -> Engine:
    import gigatoken

    tokenizer = gigatoken.Tokenizer.from_json(json)

    def encode(texts: list[str]) -> Tokens:
        if len(texts) <= _FEW:
            return from_arrays(list(map(tokenizer.encode, texts)))
        rows = tokenizer.encode_batch(texts, parallel=False).layout
        return Tokens(np.asarray(rows.content.data), np.diff(rows.offsets.data))

    return encode


def _fastokens(json: str) -> Engine:
    # The build has a process for each core, and a pool of threads would not survive a fork.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens  # type: ignore[import-untyped]

    tokenizer = fastokens.Tokenizer.from_json_str(json)

    def encode(texts: list[str]) -> Tokens:
        ids, starts = tokenizer.encode_batch_flat(texts)
        return Tokens(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(starts, "<i8")))

    return encode


#: By module name, in order of preference. Each makes an engine from a tokenizer.json, or raises.
FAST_ENGINES: dict[str, Callable[[str], Engine]] = {"gigatoken": _gigatoken, "fastokens": _fastokens}


# A fast engine is used only if it gives the reference's ids for all of these.
_TEXTS = (
    "",
    "a",
    " ",
    "The quick brown fox isn't 3.5 times faster; they'd say I'M SURE IT'S 1234567890, we'Ve 1,000,000.",
    "static int probe(struct device *dev)\n{\n\tif (!dev)\r\n\t\treturn -ENODEV;  /* 0xDEADBEEF */\n}\n",
    "def f(x):\n    if x:\n        return {'camelCase': [1e-9], \"snake_case\": XMLHttpRequest}\n\n\n",
    "https://example.org/a/b?c=d&e=%20#f user@example.org <a href='x'>&amp;</a> C:\\dir\\file //\n/",
    " leading, trailing and  double   spaces ",
    "\n\nlines\n \n\t\n\r\r\n end\n",
    "\u00a0a\u00a0 b\u2003\u2003c\u3000\u2028d\u2029 \u0085e",
    " \u200b\u200d\ufeff\u180e \u00ad\ufffd\ue000 \u2581a",
    "Fa\u00e7ade, de\u0301ja\u0300 vu, Stra\u00dfe, \u0130stanbul, \u01c5, \ufb01n, \u212b, it'\u017f",
    "Tiếng Việt có dấu",
    "a\u0323\u0307\u0301 q\u0307\u0323 \u0301 \u1112\u1161\u11ab \u0958",
    "Съешь ещё этих булок. ΟΔΟΣ προς τη θάλασσα. Բարեւ გამარჯობა ሰላም",
    "مَرْحَبًا بالعالم ١٢٣٤ שָׁלוֹם עולם",
    "नमस्ते दुनिया १२३४ বাংলা தமிழ் สวัสดีครับ བོད་ ខ្មែរ မြန်မာ",
    "你好，世界。日本語のテキスト、ｶﾀｶﾅ１２３４ＡＢ。한국어 문장 𠮷𪚲",
    "x² ½ Ⅷ ① ∑∞≠ €5 £6 “quoted” — it’s… 𝔘𝕟𝒊 𝟘𝟙",
    "😀 👍🏽 👨‍👩‍👧‍👦 🇺🇳 ❤️ 1️⃣ a🫠 🥲b",
    # Letters, digits, marks and emoji from Unicode 12 to 17, and a noncharacter.
    "a\U0001e290b \U00016ac0\U00016ac1 \u0870 e\u1ac1\u0301 \U00030000",
    "a \U0001fae8 \U0001fae9 \U0001faea b\U00011f04 \u1c89a \ua7cea 1\U00011de0 \U000323b0 \uffff",
    *(f"a{chr(code)}b {chr(code) * 2} " for code in (*range(32), 127)),
    "".join(map(chr, range(32, 127))),
    *(f"a{run * count}b" for run in (" ", "\n", "\t", "=", "7", "z") for count in (2, 3, 17, 67, 260)),
)


def probe_texts(added: Sequence[str]) -> list[str]:
    """`added` are the spellings of the tokenizer's added tokens. If there are many, a sample is tried."""
    sample = added[:: len(added) // 256 + 1]
    return [*_TEXTS, *(f"{token}a {token} b{token}{token}\n c  {token}" for token in sample)]


_CHANGES_TOKENS = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")


def token_sizes(config: dict[str, Any]) -> Ints | None:
    """The bytes of text in each id of a tokenizer.json, if it is a byte-level BPE that adds none.

    Such a tokenizer may still drop bytes, and its NFC may change a text. The caller checks each for both.
    """
    model, splits = config["model"], steps_of(config["pre_tokenizer"])
    kinds = [step["type"] for step in splits if step["type"] not in ("Split", "Digits", "Punctuation")]
    if kinds != ["ByteLevel"] or any(step.get("add_prefix_space") for step in splits):
        return None
    if model["type"] != "BPE" or any(map(model.get, _CHANGES_TOKENS)):
        return None
    if steps_of(config["normalizer"]) not in ([], [{"type": "NFC"}]):
        return None
    # Byte-level BPE spells each byte as one character.
    sizes = {id_: len(token) for token, id_ in model["vocab"].items()}
    for token in config["added_tokens"]:
        size = len(token["content"].encode())
        if sizes.setdefault(token["id"], size) != size:
            return None
    table = np.zeros(max(sizes) + 1, np.int64)
    table[list(sizes)] = list(sizes.values())
    return table


def offsets_of(text: str, sizes: Ints) -> Array | None:
    """(t, 2) the characters that tokens of these sizes touch, or None if they do not add up to the text."""
    edges = starts_of(sizes)
    if text.isascii():
        return np.stack([edges[:-1], edges[1:]], axis=1) if edges[-1] == len(text) else None
    codes = np.frombuffer(text.encode(), np.uint8)
    if edges[-1] != len(codes):
        return None
    # For each byte, how many characters have begun.
    begun = np.cumsum(codes & 0xC0 != 0x80)
    return np.stack([begun[edges[:-1]] - 1, begun[edges[1:] - 1]], axis=1)
