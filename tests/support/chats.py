"""Conversations, and a tokenizer with one token a byte, so that labels can be compared to the character."""

import functools
import itertools

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenfeed.tools.records import make_encoder
from tokenfeed.tools.tokenizing import resolve_tokenizer

SPECIALS = ["<pad>", "<eos>", "<turn>", "<end>", "<ask>", "</ask>", "<got>", "</got>"]
SPECIALS += ["<user>", "<assistant>", "<tool>", "<channel>", "<say>", "<over>"]

CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}" + CALLS + "<end> {% endfor %}" + PROMPT


@functools.cache
def byte_tokenizer():
    letters = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


@functools.cache
def resolved_bytes():
    return resolve_tokenizer(byte_tokenizer())


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments=None, content="", **more):
    function = {"name": "tide", "arguments": {"port": "Brest"} if arguments is None else arguments}
    return reply(content, tool_calls=[{"type": "function", "function": function}], **more)


def result(content="high at 6"):
    return {"role": "tool", "content": content}


def shown(ids, mask):
    """A document's text, with «these marks» round each run of labels."""
    runs = itertools.groupby(zip(ids.tolist(), mask.tolist(), strict=True), key=lambda pair: pair[1])
    texts = [(on, byte_tokenizer().decode([id_ for id_, _ in run], False)) for on, run in runs]
    return "".join(f"«{text}»" if on else text for on, text in texts)


def encode(record, template=PLAIN, **options):
    record = record if isinstance(record, dict) else {"messages": record}
    return make_encoder(resolved_bytes(), kind="chat", chat_template=template, **options).encode([record])


def stored(record, template=PLAIN, noted=(), **options):
    """The record's document as `shown`. It must be counted under just the reasons in `noted`."""
    encoded = encode(record, template, **options)
    assert (encoded.bad, encoded.skipped, encoded.noted) == ([], [], dict.fromkeys(noted, 1))
    return shown(encoded.documents.ids, encoded.documents.token_columns["loss_mask"])
