"""Inputs with targets: what is stored, and batches that equal the tokenizer's and its collator's."""

import csv
import json
import pickle
import re

import pytest
import torch
import transformers

from support.batches import in_step_order, plains, rank_streams
from support.chats import byte_tokenizer
from support.examples import sentence
from support.released import FIXTURES
from support.scripts import run_example
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.stream import Bucket, CausalLM, Mix, Pack, Pad, Seq2Seq, TokenStream
from tokenfeed.tools import build
from tokenfeed.tools.cli import main

T5, BART = "google-t5/t5-small", "facebook/bart-large-cnn"
RECORDS = [
    {"text": sentence(n, 1 + n * 7 % 41), "target": sentence(n + 3, 1 + n * 5 % 23)} for n in range(83)
]
# Each of these sides is longer than a block.
HUGE = [{"text": sentence(1, 34_000), "target": "a b"}, {"text": "c", "target": sentence(2, 34_000)}]


def make(records, folder, tokenizer=T5, **options):
    return build(records, folder, tokenizer=tokenizer, kind="seq2seq", workers=1, **options)


@pytest.fixture(scope="module")
def t5():
    return transformers.AutoTokenizer.from_pretrained(T5)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, t5):
    return make(RECORDS, tmp_path_factory.mktemp("seq2seq"), t5)


def tiny_t5(**settings):
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    torch.manual_seed(0)
    config = transformers.T5Config(**sizes | {"decoder_start_token_id": 0} | settings)
    return transformers.T5ForConditionalGeneration(config)


def documents_of(batches):
    return [int(document) for batch in batches for document in batch.pieces.document]


def encoded(tokenizer, record, max_len, max_target_len):
    target = tokenizer(text_target=record["target"], truncation=True, max_length=max_target_len).input_ids
    return {**tokenizer(record["text"], truncation=True, max_length=max_len), "labels": target}


@pytest.mark.parametrize(("name", "more"), [(T5, []), pytest.param(BART, HUGE, marks=pytest.mark.heavy)])
def test_batches_equal_those_of_the_tokenizer_and_its_collator(name, more, tmp_path):
    tokenizer, records = transformers.AutoTokenizer.from_pretrained(name), RECORDS + more
    stored = make(records, tmp_path, tokenizer)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)
    features = [encoded(tokenizer, record, 32, 16) for record in records]
    for layout in (
        Bucket(32, max_tokens=200, overflow="truncate"),
        Bucket(32, batch_size=6, overflow="truncate"),
        Pad(32, batch_size=6, overflow="truncate"),
    ):
        stream = TokenStream(stored, layout, objective=Seq2Seq(max_target_len=16))
        batches = list(stream)
        assert len(batches) == len(stream) and sorted(documents_of(batches)) == list(range(len(records)))
        for batch in batches:
            wanted = collate([dict(features[number]) for number in batch.pieces.document])
            assert {key: batch[key].tolist() for key in batch} == {
                key: wanted[key].tolist() for key in wanted
            }
            assert batch.num_labels == (wanted["labels"] != -100).sum()
        summary, kept = stream.summary(), [len(each["input_ids"] + each["labels"]) for each in features]
        assert (summary.tokens, summary.tokens_truncated) == (sum(kept), stored.num_tokens - sum(kept))
        assert summary.documents_cut == sum(len(ids) > own for ids, own in zip(stored, kept, strict=True))
        cells = sum(batch["input_ids"].numel() + batch["labels"].numel() for batch in batches)
        assert summary.fill == pytest.approx(sum(kept) / cells)


def test_a_translation_tokenizer_names_the_targets_own_language(tmp_path):
    vocabulary = {token: at for at, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcd"])}
    tokenizer = transformers.NllbTokenizer(vocab=vocabulary, src_lang="eng_Latn", tgt_lang="deu_Latn")
    record = {"text": "ab ab ab", "target": "cd cd"}
    batch = TokenStream(
        make([record], tmp_path, tokenizer), Pad(5, batch_size=1, overflow="truncate")
    ).batch_at(0)
    wanted = encoded(tokenizer, record, 5, 5)
    assert wanted["input_ids"][0] != wanted["labels"][0]
    assert {key: value[0].tolist() for key, value in batch.items()} == wanted


def test_max_tokens_counts_targets_and_padding_and_batches_are_full(corpus):
    stream = TokenStream(corpus, Bucket(48, max_tokens=240, overflow="truncate"))
    found = [(batch["input_ids"].shape, batch["labels"].shape[1]) for batch in stream]
    widths = [tuple(-(-each // 8) * 8 for each in lengths) for lengths in side_lengths(corpus)]
    wanted = []
    for first, second in sorted(((min(one, 48), two) for one, two in widths), reverse=True):
        if wanted and (wanted[-1][0] + 1) * (wanted[-1][1] + max(wanted[-1][2], second)) <= 240:
            wanted[-1] = wanted[-1][0] + 1, wanted[-1][1], max(wanted[-1][2], second)
        else:
            wanted.append((1, first, second))
    assert sorted((*shape, second) for shape, second in found) == sorted(wanted)
    assert documents_of([stream.batch_at(0), stream.batch_at(1)])[:6] == [4, 68, 45, 82, 53, 41]


def side_lengths(corpus):
    firsts = [int(corpus.columns(number)["first_stop"]) + 1 for number in range(len(corpus))]
    return [(first, len(ids) - first) for first, ids in zip(firsts, corpus, strict=True)]


def test_one_shape_holds_for_short_batches_and_fillers(corpus):
    layout, objective = (
        Bucket(48, max_tokens=210, pad_to_multiple_of=48, overflow="truncate"),
        Seq2Seq(max_target_len=20),
    )
    streams = rank_streams(corpus.select(documents=range(4)), layout, 5, objective=objective)
    batches = in_step_order(map(list, streams))
    assert [(batch["input_ids"].shape, batch["labels"].shape) for batch in batches] == [
        ((3, 48), (3, 20))
    ] * 5
    assert sorted(documents_of(batches)) == [0, 1, 2, 3]
    model = tiny_t5()
    loss = model(**next(batch for batch in batches if not batch.num_labels)).loss
    loss.backward()
    assert loss == 0 and not any(each.grad.any() for each in model.parameters())


def test_drop_leaves_out_a_record_if_either_side_is_too_long(corpus):
    stream = TokenStream(corpus, Pad(32, batch_size=4, overflow="drop"), objective=Seq2Seq(max_target_len=16))
    fits = [number for number, (one, two) in enumerate(side_lengths(corpus)) if one <= 32 and two <= 16]
    assert sorted(documents_of(stream)) == fits
    assert (stream.summary().documents_dropped, stream.summary().documents_cut) == (
        len(corpus) - len(fits),
        0,
    )


def test_views_mixtures_forks_and_resume(corpus, tmp_path):
    layout, view = Bucket(48, max_tokens=200, overflow="truncate"), corpus.select(documents=range(0, 83, 3))
    stored = build(view, tmp_path / "stored")
    both = [
        TokenStream(each, Pad(48, batch_size=5, overflow="truncate"), shuffle=False)
        for each in (view, stored)
    ]
    assert [batch["labels"].tolist() for batch in both[0]] == [batch["labels"].tolist() for batch in both[1]]

    mixed = TokenStream(Mix({stored: 1, corpus: 2}, tokens=6000), layout)
    batches = list(mixed)
    assert max(batch["input_ids"].numel() + batch["labels"].numel() for batch in batches) <= 200
    tokens = [0, 0]
    for batch in batches:
        for piece in batch.pieces:
            labels = batch["labels"][piece.row] != -100
            assert batch.source_ids[piece.row][labels].tolist() == [piece.source] * int(labels.sum())
            tokens[piece.source] += int(piece.length + labels.sum())
    assert tokens == [source.tokens for source in mixed.summary().sources]
    assert tokens == pytest.approx([2000, 4000], abs=96)

    forked = TokenStream(corpus, layout).fork(at=5, objective=Seq2Seq(max_target_len=8))
    batches, loader = list(forked), forked.loader()
    loader.set_epoch(0)
    assert sorted(documents_of(batches)) == list(range(83))
    assert {batch["labels"].shape[1] for batch in batches[5:]} == {8}
    list(loader.steps(7))
    resumed = pickle.loads(pickle.dumps(forked)).loader(num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert plains(resumed) == plains(batches[7:])


def test_a_fork_moves_from_text_to_targets(corpus, t5, tmp_path):
    text = build([each["text"] for each in RECORDS], tmp_path, tokenizer=t5, workers=1)
    layout = Pad(48, batch_size=4, overflow="truncate")
    stream = TokenStream(text, layout).fork(at=2, source=corpus, objective=Seq2Seq())
    assert sorted(documents_of(list(stream)[2:])) == list(range(83))


def test_odd_records_are_counted_or_named(t5, tmp_path):
    records = [
        {"text": "kept", "target": "yes"},
        {"text": "for inference"},
        {"text": "also", "target": float("nan")},
        {"text": "nothing", "target": " \n"},
        {"text": "", "target": "no input"},
        {"text": "spells </s>", "target": "</s>"},
    ]
    stored = make(records, tmp_path / "odd", t5)
    assert [stored.origin(number).line for number in range(len(stored))] == [1, 2, 3, 6]
    counts = json.loads((tmp_path / "odd" / "manifest.json").read_text())["provenance"]["counts"]
    assert counts["skipped"] == {"empty target": 1, "empty": 1}
    assert (counts["noted"]["has no target"], counts["noted"]["spells a special token"]) == (2, 1)
    batch = TokenStream(stored, Pad(16, batch_size=4), shuffle=False).batch_at(0)
    assert (batch["labels"] != -100).any(dim=1).tolist() == [True, False, False, True]
    assert (batch["labels"] == 1).sum() == 2

    (tmp_path / "bad.jsonl").write_text('{"text": "a", "target": "b"}\n{"text": "a", "target": 7}\n')
    with pytest.raises(DataError, match=r'bad\.jsonl line 2: "target" is not text'):
        make(tmp_path / "bad.jsonl", tmp_path / "bad", t5)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet"])
def test_every_format_gives_the_same_corpus(corpus, t5, tmp_path, suffix):
    rows, path = [{"de": each["target"], "en": each["text"]} for each in RECORDS], tmp_path / f"a.{suffix}"
    fields = {"field": "en", "target": "de"}
    if suffix in ("csv", "tsv"):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, ["de", "en"], delimiter="," if suffix == "csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    else:
        rows, fields = [{"pair": each} for each in rows], {"field": "pair.en", "target": "pair.de"}
        if suffix == "parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        else:
            path.write_text(json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    assert plains(TokenStream(make(path, tmp_path / "out", t5, **fields), Pad(64, batch_size=9))) == plains(
        TokenStream(corpus, Pad(64, batch_size=9))
    )


def test_without_targets_or_objective_the_encoder_gets_the_same_inputs(corpus, t5, tmp_path):
    layout = Pad(16, batch_size=7, overflow="truncate")
    wanted = [batch["input_ids"].tolist() for batch in TokenStream(corpus, layout, shuffle=False)]
    bare = make(RECORDS, tmp_path, t5, target="misspelled")
    for stream in (
        TokenStream(bare, layout, shuffle=False),
        TokenStream(corpus, layout, objective=None, shuffle=False),
    ):
        batches = list(stream)
        assert [batch["input_ids"].tolist() for batch in batches] == wanted
        assert {(*batch, batch.num_labels) for batch in batches} == {("input_ids", "attention_mask", 0)}
    with pytest.raises(UsageError, match="has a target"):
        TokenStream(bare, layout)
    assert len(TokenStream(bare, layout, objective=None)) == len(wanted)


def test_reports_show_each_side(t5, tmp_path, capsys):
    stored = make([{"text": "The cat sat.", "target": "A cat."}], tmp_path / "cat", t5)
    stream = TokenStream(stored, Pad(16, batch_size=1))
    assert [(piece.text, piece.line) for piece in stream.explain(0)] == [("The cat sat.</s>", 1)]
    assert stream.batch_at(0).num_bytes == len(" A cat.")
    flags = [stored.url, "--layout", "Pad", "--max-len", "16", "--batch-size", "1"]
    assert main(["show", *flags, "--position", "0", "--max-target-len", "8"]) == 0
    assert re.search(r"⟦The cat sat\.</s>⟧\n(.*\n)*.*│ A cat\.</s>", capsys.readouterr().out)
    assert main(["show", stored.url, "--doc", "0"]) == 0
    assert "⟦The cat sat.</s>⟧ A cat.</s>" in capsys.readouterr().out
    assert main(["plan", *flags, "--html", str(tmp_path / "plan.html")]) == 0


def texts_in(grid, padding):
    return [byte_tokenizer().decode(row[row != padding].tolist(), False) for row in grid]


def test_a_stored_corpus_of_this_kind_opens():
    stored = Corpus(FIXTURES / "version-2" / "seq2seq")
    stored.verify()
    batch = TokenStream(stored, Pad(5, batch_size=3, overflow="truncate"), shuffle=False).batch_at(0)
    assert texts_in(batch["input_ids"], stored.tokenizer.pad_id) == ["one<eos>", "seve<eos>", "ten<eos>"]
    assert texts_in(batch["labels"], -100) == ["eins<eos>", "sieb<eos>", ""]


@pytest.mark.heavy
def test_many_buffers_on_several_ranks_with_a_fork_in_the_middle(tmp_path):
    records = [
        {"text": f"{n} " * (1 + n * 7 % 41), "target": f"{n}," * (1 + n * n % 19)} for n in range(20_000)
    ]
    stored, layout = (
        make(records, tmp_path, byte_tokenizer()),
        Bucket(200, max_tokens=8192, overflow="truncate"),
    )
    assert stored.num_tokens > 3 << 20
    firsts = rank_streams(stored, layout, 3, objective=Seq2Seq(max_target_len=64), lanes=2)
    streams = [each.fork(at=150, layout=Bucket(256, max_tokens=6000, overflow="truncate")) for each in firsts]
    epochs = [list(stream) for stream in streams]
    assert [len(epoch) for epoch in epochs] == [len(streams[0])] * 3
    assert sorted(documents_of(in_step_order(epochs))) == list(range(len(records)))
    for batch in in_step_order(epochs):
        width, tokens = (200, 8192) if batch.position < 150 else (256, 6000)
        own = [records[number] for number in batch.pieces.document]
        assert batch["input_ids"].numel() + batch["labels"].numel() <= tokens
        assert texts_in(batch["labels"], -100) == [each["target"][:63] + "<eos>" for each in own]
        assert batch.pieces.length.tolist() == [min(len(each["text"]) + 1, width) for each in own]


def test_what_cannot_work_is_refused(corpus, t5, tmp_path):
    layout = Pad(16, batch_size=2)
    text = build([{"text": "plain"}], tmp_path, tokenizer=t5, workers=1)
    for source, own, objective, message in [
        (corpus, Pack(16, batch_size=2), Seq2Seq(), "Pack puts several in one"),
        (corpus, Bucket(16, max_tokens=31), Seq2Seq(), "Raise it to 32"),
        (corpus, Pad(16, batch_size=2, padding_side="left"), Seq2Seq(), "pads on the right"),
        (corpus, layout, CausalLM(), r"two sides, which CausalLM\(\) would join"),
        ([corpus, text], layout, Seq2Seq(), "holds no inputs with targets"),
    ]:
        with pytest.raises(UsageError, match=message):
            TokenStream(source, own, objective=objective)


@pytest.mark.filterwarnings("ignore:Rows have up to")
def test_the_check_knows_encoder_decoders(corpus):
    stream = TokenStream(
        corpus, Pad(32, batch_size=2, overflow="truncate"), objective=Seq2Seq(max_target_len=64)
    )
    stream.check(tiny_t5())
    sizes = {"vocab_size": 32128, "pad_token_id": 0, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    stream.check(transformers.BartConfig(max_position_embeddings=64, **sizes))
    for model, message in [
        (transformers.BartConfig(max_position_embeddings=63, **sizes), "the decoder has 63 positions"),
        (transformers.BartConfig(max_position_embeddings=31, **sizes), "the encoder has 31 positions"),
        (tiny_t5(decoder_start_token_id=None), "decoder_start_token_id is not set"),
        (transformers.GPT2Config(vocab_size=32128), "no encoder-decoder"),
    ]:
        with pytest.raises(UsageError, match=message):
            stream.check(model)


@pytest.mark.heavy
def test_the_example_teaches_a_tiny_t5_to_name_the_colour_in_its_input(t5, tmp_path):
    names = {"red": "rot", "green": "grün", "blue": "blau", "black": "schwarz"}
    rows = [
        {"text": f"{sentence(n, n % 9)} {one}", "target": two}
        for n in range(60)
        for one, two in names.items()
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for part in (tiny_t5(), t5):
        part.save_pretrained(tmp_path / "model")
    sizes = "--max-len=16", "--max-target-len=4", "--max-tokens=240", "--epochs=10", "--learning-rate=0.01"
    printed = run_example("seq2seq", tmp_path / "data.jsonl", "--model", tmp_path / "model", *sizes)
    pairs = re.findall(r"target '(.*)', generated '(.*)'", printed)
    assert len({target for target, _ in pairs}) > 1 and all(target == own for target, own in pairs), printed
    # A model that ignored its input could get no lower than log(4) / 2, which is 0.69.
    assert float(re.search(r"held-out loss: (\S+)", printed)[1]) < 0.3
