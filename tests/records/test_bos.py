"""`bos`: with a token in front of each document, every byte of the text is scored."""

import pytest
from transformers import PreTrainedTokenizerFast

from support.building import make_texts
from support.vocabularies import CODE, resolved, train_byte_level
from tokenfeed.shards import UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.stream import Bucket, CausalLM, Concat, Pack, Pad, TokenStream
from tokenfeed.tools import build

TEXTS = [*make_texts(40), "x", CODE[:3000]]


def unused_bos():
    tokenizer = train_byte_level(("<eos>", "<bos>"))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<bos>", eos_token="<eos>")


@pytest.mark.parametrize(
    ("family", "first"),
    [
        pytest.param("gpt2", "<|endoftext|>", marks=pytest.mark.heavy),
        ("llama", "<|begin_of_text|>"),
        ("trained", "<|endoftext|>"),
        (None, "<bos>"),
    ],
)
def test_every_byte_is_scored_once(tmp_path, family, first):
    tokenizer = resolved(family) if family else unused_bos()
    corpus = build(TEXTS, tmp_path / "bos", tokenizer=tokenizer, bos=True, workers=1)
    plain = build(TEXTS, tmp_path / "plain", tokenizer=tokenizer, workers=1)
    bos = corpus.load_tokenizer().token_to_id(first)
    assert [ids.tolist() for ids in corpus] == [[bos] * (family != "llama") + ids.tolist() for ids in plain]
    assert reader_of(corpus).manifest.provenance.counts.noted == {}

    def scored(corpus, layout, shift=False):
        return sum(batch.num_bytes for batch in TokenStream(corpus, layout, objective=CausalLM(shift=shift)))

    size, whole = sum(len(text.encode()) for text in TEXTS), Pack(4096, batch_size=1)
    assert scored(corpus, whole) == size
    assert (scored(plain, whole) == size) == (family == "llama")
    for layout in (Pad(32, batch_size=3, overlap=1), Bucket(32, batch_size=3, overlap=16)):
        assert scored(corpus, layout) == scored(corpus, layout, shift=True) == size
    for layout in (Pack(32, batch_size=3), Concat(32, batch_size=3), Concat(32, batch_size=3, isolate=False)):
        assert scored(corpus, layout) < scored(corpus, layout, shift=True) == size


def test_a_bos_that_is_there_is_not_added_again(tmp_path):
    records = [{"text": each} for each in ("<bos>a", "a", [1, 66], [66], [], "")]
    corpus = build(records, tmp_path, tokenizer=unused_bos(), bos=True, special_tokens="parse", workers=1)
    assert [ids.tolist() for ids in corpus] == [[1, 66, 0], [1, 66, 0], [1, 66], [1, 66]]


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(UsageError, match="neither BOS nor EOS"):
        build(TEXTS[:2], tmp_path, tokenizer=train_byte_level(()), bos=True, eos=False)
    build(TEXTS[:2], tmp_path, tokenizer=resolved("trained"), bos=True, workers=1)
    with pytest.raises(UsageError, match="built with other options: `bos`"):
        build(TEXTS[2:], tmp_path, tokenizer=resolved("trained"), append=True, bos=False, workers=1)
