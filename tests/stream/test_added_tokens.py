"""Corpora whose tokenizers differ only in added tokens stream together."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, PreTrainedTokenizerFast

from support.batches import rejoin
from support.building import make_texts
from support.vocabularies import CODE, resolved, train_byte_level
from tokenfeed.shards import UsageError
from tokenfeed.stream import CausalLM, Concat, MaskedLM, Mix, Pack, Pad, TokenStream
from tokenfeed.tools import build

NAMES = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
PACK = Pack(64, batch_size=4)
TEXTS = make_texts(80)


def with_added(*tokens, **roles):
    tokenizer = train_byte_level()
    tokenizer.add_tokens(list(tokens))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>", **roles)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("added"), {"tokenizer": with_added(), "bos": True, "workers": 1}
    filled = build(TEXTS[40:], folder / "filled", fim=1, fim_span=64, fim_tokens=NAMES, **options)
    return build(TEXTS[:40], folder / "plain", **options), filled


def stored(*corpora):
    return [ids.tolist() for corpus in corpora for ids in corpus]


@pytest.mark.parametrize("step", [1, -1])
def test_a_union_a_mixture_and_a_fork_give_the_tokens_of_both(corpora, step):
    one, other = corpora[::step]
    tokens = {corpus: corpus.num_tokens for corpus in (one, other)}
    assert rejoin(TokenStream([one, other], PACK)) == stored(one, other)
    assert rejoin(TokenStream(Mix(tokens, tokens=sum(tokens.values())), PACK)) == stored(one, other)
    first = TokenStream(one, PACK).loader()
    batches = list(first.steps(3))
    second = first.dataset.fork(first.state_dict(), source=[one, other]).loader()
    second.load_state_dict(first.state_dict())
    assert rejoin([*batches, *second]) == stored(one, other)


@pytest.mark.parametrize("step", [1, -1])
def test_bytes_texts_and_the_check_go_by_the_larger_tokenizer(corpora, step):
    stream = TokenStream(corpora[::step], PACK, objective=CausalLM(shift=True))
    assert sum(batch.num_bytes for batch in stream) == len("".join(TEXTS).encode())
    assert any(NAMES[2] in piece.text for piece in stream.explain(0))
    stream.check(GPT2Config(vocab_size=703, n_layer=1, n_embd=8, n_head=2, use_cache=False))
    with pytest.raises(UsageError, match=r"resize_token_embeddings\(703\)"):
        stream.check(GPT2Config(vocab_size=700, n_layer=1, n_embd=8, n_head=2, use_cache=False))


def test_a_token_that_only_one_marks_as_special_is_no_difference(tmp_path):
    options = {"tokenizer": with_added(*NAMES), "workers": 1}
    corpora = build(TEXTS, tmp_path / "a", **options), build(TEXTS, tmp_path / "b", fim=1, **options)
    assert rejoin(TokenStream(corpora, Pack(2048, batch_size=1))) == stored(*corpora)


def test_an_added_pad_or_mask_token_serves_both(corpora, tmp_path):
    padded = build(
        [CODE[:99]], tmp_path, tokenizer=with_added(pad_token="<pad>", mask_token="<mask>"), workers=1
    )
    stream = TokenStream([corpora[0], padded], Pad(256, batch_size=8), objective=MaskedLM(whole_words=True))
    batch = stream.batch_at(0)
    assert stream.pad_id == padded.tokenizer.pad_id >= 700
    assert batch["input_ids"][batch["attention_mask"] == 0].unique().tolist() == [stream.pad_id]
    assert padded.tokenizer.mask_id in batch["input_ids"]


@pytest.mark.heavy
def test_sentinels_past_16_bits_widen_the_ids_and_both_widths_share_a_buffer(tmp_path):
    words = ["<eos>", "<unk>", *" abc", *(f"<{number}>" for number in range(65_529))]
    tokenizer = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "isolated")
    texts = ["abc " * size for size in (1, 30, 20_000, 5)]
    narrow = build(texts, tmp_path / "narrow", tokenizer=tokenizer, workers=1)
    wide = build(texts, tmp_path / "wide", tokenizer=tokenizer, fim=1, fim_tokens=NAMES, workers=1)
    assert (narrow.tokenizer.dtype, wide.tokenizer.dtype, wide[0].max()) == ("uint16", "uint32", 65_537)
    for corpora in ([narrow, wide], [wide, narrow]):
        assert rejoin(TokenStream(corpora, Pack(6144, batch_size=2))) == stored(*corpora)
    assert rejoin(TokenStream([narrow, wide], Concat(512, batch_size=8, overflow="split"))) == stored(
        narrow, wide
    )


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (["<think>"], "id 700 is '<fim_prefix>' in the first and '<think>' in the second"),
        (["<think>", *NAMES], "the id of '<fim_prefix>' is 700 in the first and 701 in the second"),
        (NAMES[::-1], "the id of '<fim_middle>' is 702 in the first and 700 in the second"),
    ],
)
def test_ids_that_collide_are_refused(corpora, tmp_path, added, message):
    other = build(["Some text."], tmp_path, tokenizer=with_added(*added), workers=1)
    with pytest.raises(UsageError, match=message):
        TokenStream([*corpora, other], PACK)
    with pytest.raises(UsageError, match=message):
        TokenStream(corpora[1], PACK).fork(2, source=other)


def test_another_vocabulary_or_another_eos_is_still_refused(corpora, tmp_path):
    other = with_added("<end>")
    other.eos_token = "<end>"
    for number, (tokenizer, message) in enumerate([(other, "eos_id is 0"), (resolved("llama"), "the id of")]):
        corpus = build(["Some text."], tmp_path / str(number), tokenizer=tokenizer, workers=1)
        with pytest.raises(UsageError, match=f"different tokenizers .*: {message}"):
            TokenStream([corpora[0], corpus], PACK)
