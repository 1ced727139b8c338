"""Texts on which a fast engine must equal the reference before it is used."""

from collections.abc import Sequence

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
