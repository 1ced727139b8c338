"""From conversations to batches that teach a real model to reply and to stop."""

import json

import pyarrow.parquet
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from support.scripts import run_example
from support.vocabularies import loaded
from tokenfeed.shards import DataError
from tokenfeed.stream import Bucket, Pack, Pad, TokenStream
from tokenfeed.tools import build

REPLIES = {
    "Who are you?": "A text wrapper.",
    "Width?": "Seventy.",
    "Indent " * 9: "None, or a string.",
    "?": "No",
}
RECORDS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]}
    for question, reply in REPLIES.items()
]


def make_corpus(path, records, **options):
    return build(records, path, tokenizer=loaded("llama"), kind="chat", workers=1, **options)


def tiny_llama():
    torch.manual_seed(0)
    tokenizer = loaded("llama")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes, **ends))


@pytest.mark.parametrize(
    "layout", [Pack(128, batch_size=2), Bucket(128, batch_size=3)], ids=["packed", "bucketed"]
)
def test_labels_are_the_replies_with_their_end_of_turn_and_the_vocabulary_stays(tmp_path, layout):
    tokenizer, model = loaded("llama"), tiny_llama()
    corpus = make_corpus(tmp_path, RECORDS)
    stream = TokenStream(corpus, layout)
    assert stream.pad_id == tokenizer.convert_tokens_to_ids("<|finetune_right_pad_id|>")
    assert corpus.tokenizer.size == len(tokenizer)

    replies, loss = {}, 0
    for batch in stream:
        loss += model(**batch).loss * batch.num_labels
        for piece in batch.pieces:
            labels = batch["labels"][piece.row, piece.column : piece.column + piece.length]
            replies[piece.document] = tokenizer.decode(labels[labels != -100])
    assert replies == {number: reply + "<|eot_id|>" for number, reply in enumerate(REPLIES.values())}

    alone = 0
    for row in corpus.to_hf_dataset():
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        alone += model(ids, labels=labels).loss * sum(row["assistant_masks"])
    torch.testing.assert_close(loss, alone)


@pytest.mark.parametrize(("overflow", "labels"), [("split", [0, 0, 5]), ("truncate", [0])])
def test_a_prompt_longer_than_a_row_is_reported_and_gives_zero_loss(tmp_path, overflow, labels):
    corpus = make_corpus(tmp_path, [{"prompt": "\x01" * 39, "completion": "\x02" * 4}])
    assert corpus.columns(0)["loss_mask"].tolist() == [0] * 40 + [1] * 5
    stream = TokenStream(corpus, Pad(16, batch_size=1, overflow=overflow), shuffle=False)
    with pytest.warns(UserWarning, match="nothing to learn"):
        batches = list(stream)
    assert [batch.num_labels for batch in batches] == labels
    assert [tiny_llama()(**batch).loss.item() == 0 for batch in batches] == [not count for count in labels]
    summary = stream.summary()
    assert (summary.documents_cut, summary.tokens_truncated) == (1, 29 * (overflow == "truncate"))


def test_without_a_kind_the_error_suggests_it(tmp_path):
    (tmp_path / "talk.jsonl").write_text(json.dumps(RECORDS[0]))
    with pytest.raises(DataError, match='kind="chat"'):
        build(tmp_path / "talk.jsonl", tmp_path / "out", tokenizer=loaded("llama"), workers=1)


def test_jsonl_and_parquet_give_the_same_corpus_and_count_what_has_no_label(tmp_path):
    records = [*RECORDS, {"messages": RECORDS[0]["messages"][:1]}]
    (tmp_path / "talk.jsonl").write_text("\n".join(map(json.dumps, records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "talk.parquet")
    with pytest.warns(UserWarning, match="skipped"):
        one, other = (
            make_corpus(tmp_path / kind, tmp_path / f"talk.{kind}") for kind in ("jsonl", "parquet")
        )
    assert one.fingerprint == other.fingerprint
    counts = json.loads((tmp_path / "jsonl" / "manifest.json").read_text())["provenance"]["counts"]
    assert (counts["read"], counts["stored"], counts["skipped"]) == (5, 4, {"no label": 1})


def test_the_example_learns_to_reply_and_to_stop(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model")
    loaded("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "talk.jsonl").write_text(json.dumps(RECORDS[0]))
    options = ["--model", tmp_path / "model", "--seq-len", 64, "--epochs", 60, "--learning-rate", 0.01]
    assert run_example("chat", tmp_path / "talk.jsonl", *options).endswith("'A text wrapper.<|eot_id|>'\n")
