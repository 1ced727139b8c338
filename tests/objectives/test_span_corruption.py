"""`SpanCorruption`: inputs and labels splice back to the text, with T5's counts, on any cluster."""

import collections
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, GPT2Config, PreTrainedTokenizerFast, T5Config

from support.batches import plains, rank_streams
from support.hf_trainer import make_trainer
from support.scripts import run_example
from support.training import mean_loss
from support.vocabularies import resolved, train_byte_level
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, Concat, Pack, Pad, SpanCorruption, TokenStream
from tokenfeed.stream.core.randomness import Use, derive_key, draw
from tokenfeed.tools import build
from tokenfeed.tools.cli import main

EOS, UNKNOWN, SENTINELS = 1, 2, range(32_099, 31_999, -1)
JOINED = Concat(64, batch_size=3, isolate=False)
LAYOUTS = [
    Pad(64, batch_size=5),
    Pad(64, batch_size=5, pad_to_multiple_of=64),
    Pad(40, batch_size=4, overlap=7, padding_side="left"),
    Bucket(64, max_tokens=256),
    JOINED,
]


def make_corpus(folder, lengths, unknown_every=0):
    """Ready ids that end in EOS. No ordinary id occurs twice in a document."""
    documents = [
        [3 + (97 * number + at) % 31_000 for at in range(size)] for number, size in enumerate(lengths)
    ]
    for ids in documents if unknown_every else ():
        ids[4::unknown_every] = [UNKNOWN] * len(ids[4::unknown_every])
    records = [{"text": [*ids, EOS]} for ids in documents]
    return build(records, folder, tokenizer=resolved("t5"), workers=1)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("t5"), [0, 1, 2, 3, 62, 63, 64, 200, *range(4, 130, 3)], 11)


def stream_of(corpus, layout, *arguments, **options):
    return TokenStream(corpus, layout, objective=SpanCorruption(*arguments, **options))


def rows_of(batch):
    """The inputs and labels of each row that has a piece, without padding."""
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    found = [(ids[mask == 1].tolist(), labels[labels != -100].tolist()) for ids, mask, labels in rows]
    return found[: len(set(batch.pieces.row))]


def spans_of(labels):
    spans = collections.defaultdict(list)
    for id_ in labels[: -1 if labels[-1] == EOS else None]:
        if id_ in SENTINELS:
            assert id_ == SENTINELS[len(spans)]
            span = spans[id_]
        else:
            span.append(id_)
    return spans


def spliced(inputs, labels):
    spans = spans_of(labels)
    assert [id_ for id_ in inputs if id_ in SENTINELS] == list(spans)
    assert all(spans.values()) and not {EOS, UNKNOWN} & {id_ for span in spans.values() for id_ in span}
    return [each for id_ in inputs for each in spans.get(id_, [id_])]


def t5_counts(tokens, density=0.15, length=3):
    noise = min(max(round(tokens * density), 1), tokens - 1)
    return noise, max(round(noise / length), 1)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.describe())
@pytest.mark.parametrize(("density", "length"), [(0.15, 3), (0.5, 1), (0.95, 20)])
def test_inputs_and_labels_splice_back_to_the_text(corpus, layout, density, length):
    stream = stream_of(corpus, layout, density, mean_span_length=length)
    batches, whole = (
        list(stream),
        list(TokenStream(corpus, layout, **{} if layout.packed else {"objective": None})),
    )
    assert len(batches) == len(stream) == len(whole)
    assert sum(batch.pieces.length.sum() for batch in batches) == sum(b.pieces.length.sum() for b in whole)
    for batch, text in zip(batches, whole, strict=True):
        assert list(batch) == ["input_ids", "attention_mask", "labels"]
        assert max(batch["input_ids"].shape[1], batch["labels"].shape[1]) <= layout.width
        assert batch.num_labels == (batch["labels"] != -100).sum()
        assert (batch.source_ids == 0).equal(batch["labels"] != -100)
        for name in ("row", "document", "offset", "length"):
            assert batch.pieces[name].tolist() == text.pieces[name].tolist()
        for (inputs, labels), ids in zip(rows_of(batch), text["input_ids"], strict=False):
            ids = ids[ids != 0].tolist()
            assert spliced(inputs, labels) in (ids, [*ids, EOS] if ids[-1] != EOS else ids)
            assert labels[-1] == EOS or len(labels) == layout.width
            assert inputs[-1] == EOS or len(inputs) == len(ids)


@pytest.mark.parametrize(("density", "length"), [(0.15, 3), (0.5, 32), (0.25, 2.5)])
def test_the_counts_are_those_of_t5s_formula(tmp_path, density, length):
    sizes = [*range(2, 140), 511, 567]
    layout, objective = Pad(568, batch_size=16), SpanCorruption(density, mean_span_length=length)
    stream = TokenStream(make_corpus(tmp_path, sizes), layout, objective=objective, shuffle=False)
    found = [(len(inputs), len(labels)) for batch in stream for inputs, labels in rows_of(batch)]
    counts = [t5_counts(size, density, length) for size in sizes]
    assert found == [
        (size - n + spans + 1, n + spans + 1) for size, (n, spans) in zip(sizes, counts, strict=True)
    ]


def test_a_row_of_568_tokens_gives_t5s_512_inputs_and_114_labels(tmp_path):
    corpus = make_corpus(tmp_path, [70_000])
    stream = stream_of(corpus, Concat(568, batch_size=8, isolate=False))
    found = collections.Counter((len(one), len(other)) for batch in stream for one, other in rows_of(batch))
    assert found.most_common(1) == [((512, 114), 70_001 // 568)]


def plain_choice(key, size, count):
    chosen = set()
    for last in range(size - count, size):
        pick = draw(key, last) % (last + 1)
        chosen.add(last if pick in chosen else pick)
    return sorted(chosen)


def test_the_kernel_agrees_with_plain_python_and_its_spans_are_pinned(tmp_path):
    corpus = make_corpus(tmp_path, [40, 9, 63])
    stream = TokenStream(corpus, Pad(64, batch_size=3), objective=SpanCorruption(0.3), shuffle=False, seed=5)
    found = [list(spans_of(labels).values()) for _, labels in rows_of(stream.batch_at(0, epoch=2))]
    expected = []
    for document, ids in enumerate(each[:-1].tolist() for each in corpus):
        key = draw(draw(draw(draw(derive_key(5, Use.OBJECTIVE), 2), 0), document), 0)
        noise, count = t5_counts(len(ids), 0.3)
        kept = plain_choice(draw(key, 0), len(ids) - noise + 1, count)
        ends = [0, *(end + 1 for end in plain_choice(draw(key, 1), noise - 1, count - 1)), noise]
        expected.append(
            [ids[at + a : at + b] for at, (a, b) in zip(kept, itertools.pairwise(ends), strict=True)]
        )
    assert found == expected
    assert found[0] == [[6], [19], [27, 28, 29, 30], [32, 33, 34, 35, 36, 37]]


def test_every_token_of_a_short_line_gets_its_turn_in_some_epoch(tmp_path):
    stream = stream_of(make_corpus(tmp_path, [7]), Pad(8, batch_size=1))
    hidden = collections.Counter(
        stream.batch_at(0, epoch=epoch)["labels"][0, 1].item() for epoch in range(350)
    )
    assert sorted(hidden) == list(range(3, 10)) and 25 < min(hidden.values()) <= max(hidden.values()) < 75


@pytest.mark.parametrize("layout", [Pad(4096, batch_size=2), Concat(4096, batch_size=2, isolate=False)])
def test_no_row_has_more_spans_than_there_are_sentinels(tmp_path, layout):
    corpus = make_corpus(tmp_path, [4095, 3000, *[3] * 3000])
    rows = [row for batch in stream_of(corpus, layout) for row in rows_of(batch)]
    assert max(len(spans_of(labels)) for _, labels in rows) == 100
    ordinary = [id_ for row in rows for id_ in spliced(*row) if id_ != EOS]
    assert len(ordinary) == corpus.num_tokens - len(corpus)


def test_overlap_is_only_context(tmp_path):
    stream = stream_of(make_corpus(tmp_path, [300]), Pad(32, batch_size=4, overlap=20), 0.9)
    hidden = [
        id_ for b in stream for _, labels in rows_of(b) for span in spans_of(labels).values() for id_ in span
    ]
    assert len(hidden) == len(set(hidden)) > 250


def hidden_by_piece(batches):
    found = {}
    for batch in batches:
        rows = rows_of(batch)
        for piece, after in itertools.zip_longest(batch.pieces, batch.pieces[1:]):
            inputs, labels = rows[piece.row]
            own = inputs[
                piece.column : after.column if after is not None and after.row == piece.row else None
            ]
            found[piece.document, piece.offset] = [spans_of(labels)[id_] for id_ in own if id_ in SENTINELS]
    return found


@pytest.mark.parametrize(
    "layout",
    [Pad(64, batch_size=30), Concat(1024, batch_size=1, isolate=False)],
    ids=lambda layout: layout.describe(),
)
def test_a_piece_has_the_same_spans_on_any_cluster_and_other_ones_in_another_epoch(corpus, layout):
    stream = stream_of(corpus, layout)
    expected = hidden_by_piece(stream)
    for ranks in (5, 7):
        streams = rank_streams(corpus, layout, ranks, objective=SpanCorruption())
        batches = [batch for each in streams for batch in each]
        assert len(batches) > len(stream), "No batch was split."
        assert hidden_by_piece(batches) == expected
    assert hidden_by_piece(stream.batch_at(at, epoch=1) for at in range(len(stream))) != expected


def test_a_resume_with_workers_and_a_pickle_have_the_same_batches(corpus):
    stream = stream_of(corpus, JOINED)
    first, second = stream.loader(), stream.loader(2)
    list(first.steps(5))
    second.load_state_dict(first.state_dict())
    expected = plains(first.steps(len(stream)))
    batches = list(second.steps(len(stream)))
    assert plains(batches) == expected
    assert plains(pickle.loads(pickle.dumps(batches))) == expected


def tiny_t5(**settings):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 32_100}
    return T5Config(**sizes | {"decoder_start_token_id": 0} | settings)


def test_one_shape_holds_for_labels_and_fillers_and_a_fillers_loss_is_zero(tmp_path):
    corpus, layout = make_corpus(tmp_path, [5, 63]), Pad(64, batch_size=3, pad_to_multiple_of=64)
    batches = [next(iter(each)) for each in rank_streams(corpus, layout, 3, objective=SpanCorruption())]
    assert {(b["input_ids"].shape, b["labels"].shape) for b in batches} == {((3, 64), (3, 14))}
    model = AutoModelForSeq2SeqLM.from_config(tiny_t5())
    losses = [model(**batch).loss for batch in batches]
    sum(losses).backward()
    assert [loss.item() > 0 for loss in losses] == [True, True, False] and losses[2] == 0
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert batches[2].source_ids.unique().tolist() == [-1]


def test_source_ids_name_the_source_of_each_label(tmp_path):
    low, high = [{"text": [id_] * 20 + [EOS]} for id_ in (10, 11)]
    corpora = [
        build([each] * 9, tmp_path / str(at), tokenizer=resolved("t5")) for at, each in enumerate((low, high))
    ]
    for batch in stream_of(corpora, JOINED):
        labels, sources = batch["labels"], batch.source_ids
        text = (labels == 10) | (labels == 11)
        assert text.any() and (labels[text] - 10).equal(sources[text])


def test_the_check_knows_the_head_the_start_token_and_the_sentinels(corpus):
    stream = stream_of(corpus, JOINED)
    stream.check(tiny_t5())
    for config, message in [
        (GPT2Config(n_layer=1), "is no encoder-decoder"),
        (tiny_t5(decoder_start_token_id=None), "decoder_start_token_id is not set"),
        (tiny_t5(decoder_start_token_id=40_000), "which its embedding lacks"),
        (tiny_t5(pad_token_id=None), "has no pad_token_id"),
        (tiny_t5(vocab_size=32_050), r"sentinels have ids up to 32,099.*resize_token_embeddings\(32100\)"),
    ]:
        with pytest.raises(UsageError, match=message):
            stream.check(config)


def test_what_cannot_work_is_refused_with_the_reason(corpus, tmp_path):
    for layout in (Pack(64, batch_size=2), Concat(64, batch_size=2)):
        with pytest.raises(UsageError, match=r"decoder attends to the whole row.*isolate=False"):
            stream_of(corpus, layout)
    with pytest.raises(UsageError, match="has no <extra_id_0>"):
        stream_of(build(["Some text."], tmp_path, tokenizer=resolved("trained")), JOINED)
    for name, values in {
        "noise_density": (0, 1, "0.1", True),
        "mean_span_length": (0.5, np.inf, None),
    }.items():
        for value in values:
            with pytest.raises(UsageError, match=name):
                SpanCorruption(**{name: value})
    for settings in ({"flash_keys": True}, {"first_position": 0}):
        with pytest.raises(UsageError, match="no positions"):
            SpanCorruption(**settings)


@pytest.mark.heavy
def test_the_commands_and_the_config_file_take_it(corpus, tmp_path, capsys):
    flags = [corpus.url, "--layout=Concat", "--no-isolate", "--seq-len=64", "--batch-size=3"]
    flags += ["--objective=SpanCorruption", "--noise-density=0.3", "--mean-span-length=2"]
    batch = stream_of(corpus, JOINED, 0.3, mean_span_length=2).batch_at(0)
    assert main(["show", *flags, "--step=0", "--json"]) == 0
    (shown,) = json.loads(capsys.readouterr().out)["batches"]
    assert shown["tensors"]["labels"] == batch["labels"].tolist()
    sizes = [
        sum(span["length"] for piece in row["pieces"] for span in piece["spans"]) for row in shown["rows"]
    ]
    assert sizes == batch["attention_mask"].sum(dim=1).tolist()
    assert main(["show", *flags, "--step=0"]) == 0
    assert capsys.readouterr().out.count("│ <extra_id_0>") == 3
    assert main(["plan", *flags, "--html", str(tmp_path / "plan.html")]) == 0
    (tmp_path / "t5.toml").write_text(
        f'source = "{corpus.url}"\n'
        'layout = { type = "Concat", seq_len = 64, batch_size = 3, isolate = false }\n'
        'objective = { type = "SpanCorruption", noise_density = 0.3, mean_span_length = 2 }'
    )
    assert plains([TokenStream.from_config(tmp_path / "t5.toml").batch_at(0)]) == plains([batch])


@pytest.mark.heavy
def test_a_tiny_t5_learns_to_write_out_a_span_through_the_example(tmp_path):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=train_byte_level(("<pad>", "</s>")), pad_token="<pad>", eos_token="</s>"
    )
    tokenizer.add_tokens([f"<extra_id_{n}>" for n in range(10)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    # Seven tokens and EOS, so that each row is one line.
    lines = [letter * 7 for letter in "JKQVZ"]
    (tmp_path / "lines.txt").write_text("\n".join(lines * 200))
    options = ["--tokenizer", tmp_path / "tokenizer", "--layers", 1, "--heads", 1, "--seq-len", 8]
    options += ["--batch-size", 16, "--steps", 150, "--learning-rate", 0.01]
    assert "after step 150 " in run_example("t5", tmp_path / "lines.txt", "--out", tmp_path, *options)
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    written = []
    for text in (f"{letter * at}<extra_id_0>{letter * (6 - at)}</s>" for at, letter in enumerate("JKQVZ")):
        ids = model.generate(torch.tensor([tokenizer(text).input_ids]), max_new_tokens=5)
        written.append(tokenizer.decode(ids[0, 1:]))
    assert written == [f"<extra_id_0>{hidden}</s>" for hidden in "JKQVZ"]


@pytest.mark.heavy
def test_trainer_logs_each_source_and_evaluates_the_mean_over_all_labels(tmp_path):
    corpora = [make_corpus(tmp_path / str(count), [20] * count) for count in (5, 6)]
    stream = TokenStream(corpora, JOINED, objective=SpanCorruption(), shuffle=False)
    model = AutoModelForSeq2SeqLM.from_config(tiny_t5(dropout_rate=0))
    trainer = make_trainer(tmp_path / "run", model, stream)
    assert trainer.evaluate(stream)["eval_loss"] == pytest.approx(mean_loss(model, list(stream)).item())
    trainer.run()
    logged = {key: value for entry in trainer.state.log_history for key, value in entry.items()}
    assert [logged[f"tokens/{name}"] for name in ("0-5", "1-6")] == [corpus.num_tokens for corpus in corpora]
    assert min(logged["loss/0-5"], logged["loss/1-6"]) > 0
