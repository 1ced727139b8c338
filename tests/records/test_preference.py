"""Preference pairs: what is stored, and batches in which the two sides stay together."""

import csv
import json
import re

import pytest
import torch
import transformers

from support.batches import in_step_order, plains, rank_streams
from support.chats import PLAIN, byte_tokenizer, reply, resolved_bytes, shown, user
from support.released import FIXTURES
from support.scripts import run_example
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, Mix, Pack, Pad, Preference, TokenStream
from tokenfeed.tools import build
from tokenfeed.tools.cli import main
from tokenfeed.tools.records import make_encoder

RECORDS = [
    {"prompt": f"{n}?", "chosen": "y" * (1 + n * 7 % 31), "rejected": "n" * (1 + n * 11 % 37)}
    for n in range(61)
]
ASKED, SYSTEM = [user("Hi")], {"role": "system", "content": "Be kind"}
EARLIER = [user("1"), reply("2"), user("Hi")]
TEMPLATED = [
    "<turn>user:Hi<end> <turn>assistant:«Yes<end>» ",
    "<turn>user:Hi<end> <turn>assistant:«No<end>» ",
]


def encode(record, **options):
    return make_encoder(resolved_bytes(), kind="preference", **options).encode([record])


def sides(record, **options):
    encoded = encode(record, **options)
    assert (encoded.bad, encoded.skipped, encoded.noted) == ([], [], {})
    documents = encoded.documents
    ids, mask, at = documents.ids, documents.token_columns["loss_mask"], documents.prefix[0]
    return [shown(ids[:at], mask[:at]), shown(ids[at:], mask[at:])]


def make(records, folder, **options):
    return build(records, folder, tokenizer=byte_tokenizer(), kind="preference", workers=1, **options)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    huge = {"prompt": "long?", "chosen": "y", "rejected": "n" * 70_000}
    return make([*RECORDS, huge], tmp_path_factory.mktemp("pairs"))


def pairs_of(batch):
    """Each pair's number, after a check that its two rows hold its record and lie half a batch apart."""
    half, found = len(batch["input_ids"]) // 2, batch.pieces[: batch.num_labels]
    assert len(batch["input_ids"]) == 2 * half and len(batch.pieces) == 2 * batch.num_labels
    assert batch.pieces.row.tolist() == [*range(len(found)), *range(half, half + len(found))]
    for piece, side in zip(batch.pieces, ["chosen"] * len(found) + ["rejected"] * len(found), strict=True):
        ids, labels, mask = (batch[key][piece.row] for key in ("input_ids", "labels", "attention_mask"))
        record = RECORDS[found.document[piece.row % half]]
        assert (
            shown(ids[mask == 1], (labels != -100)[mask == 1]) == f"{record['prompt']}«{record[side]}<eos>»"
        )
        assert labels[labels != -100].equal(ids[labels != -100]) and piece.length == mask.sum()
        assert (piece.document, piece.offset > 0) == (found.document[piece.row % half], side == "rejected")
    assert (batch["labels"] != -100).any(dim=1).sum() == 2 * batch.num_labels
    return found.document.tolist()


def documents_of(batches):
    return [number for batch in batches for number in pairs_of(batch)]


def fitting(width):
    lengths = [len(each["prompt"]) + max(len(each["chosen"]), len(each["rejected"])) + 1 for each in RECORDS]
    return [number for number, length in enumerate(lengths) if length <= width]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": [reply("Yes")], "rejected": [reply("No")]},
        {"prompt": ASKED, "chosen": "Yes", "rejected": "No"},
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
        {"prompt": "Hi", "chosen": reply("Yes"), "rejected": [{"from": "gpt", "value": "No"}]},
        {"chosen": [*ASKED, reply("Yes")], "rejected": [*ASKED, reply("No")]},
        {"prompt": "Hi", "chosen": [*ASKED, reply("Yes")], "rejected": [*ASKED, reply("No")]},
        {"prompt": json.dumps(ASKED), "chosen": json.dumps([reply("Yes")]), "rejected": "No"},
        {"prompt": float("nan"), "chosen": [*ASKED, reply("Yes")], "rejected": [*ASKED, reply("No")]},
    ],
)
def test_each_shape_of_record_gives_the_same_sides(record):
    assert sides(record, chat_template=PLAIN) == TEMPLATED


def test_replies_that_both_sides_share_are_prompt():
    before = "<turn>system:Be kind<end> <turn>user:1<end> <turn>assistant:2<end> "
    for record in [
        {"prompt": [SYSTEM, *EARLIER], "chosen": "Yes", "rejected": "No"},
        {"system": "Be kind", "chosen": [*EARLIER, reply("Yes")], "rejected": [*EARLIER, reply("No")]},
        {
            "prompt": "1",
            "chosen": [SYSTEM, *EARLIER, reply("Yes")],
            "rejected": [SYSTEM, *EARLIER, reply("No")],
        },
    ]:
        assert sides(record, chat_template=PLAIN) == [before + each for each in TEMPLATED]


def test_texts_go_through_no_template():
    wanted = ["Sky:« blue<eos>»", "Sky:« green<eos>»"]
    assert sides({"prompt": "Sky:", "chosen": " blue", "rejected": " green"}) == wanted
    assert sides({"chosen": "Sky: blue", "rejected": "Sky: green"}) == wanted
    renamed = {"q": "Sky:", "a": {"good": " blue", "bad": " green"}}
    assert sides(renamed, prompt="q", chosen="a.good", rejected="a.bad") == wanted


@pytest.mark.heavy
def test_a_real_chat_model_gets_the_ids_of_its_template(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    record = {"prompt": EARLIER, "chosen": [reply("Hello there!")], "rejected": [reply("Go away.")]}
    stored = build([record], tmp_path, tokenizer=tokenizer, kind="preference", workers=1)
    batch = TokenStream(stored, Pad(128, batch_size=1)).batch_at(0)
    for row, side in enumerate(("chosen", "rejected")):
        wanted = tokenizer.apply_chat_template(EARLIER + record[side], return_dict=True)["input_ids"]
        labels = batch["labels"][row]
        assert batch["input_ids"][row, : batch.pieces.length[row]].tolist() == wanted
        assert tokenizer.decode(labels[labels != -100]) == record[side][0]["content"] + "<|im_end|>"


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "Yes"}, "chosen equals rejected"),
        ({"chosen": "Hi. Yes", "rejected": "Hi. Yes"}, "chosen equals rejected"),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": " "}, "no label"),
        ({"chosen": [*ASKED, reply("Yes")], "rejected": [*ASKED, reply("Yes")]}, "chosen equals rejected"),
        ({"chosen": [*ASKED, reply("Yes")], "rejected": ASKED}, "no label"),
    ],
)
def test_a_pair_with_nothing_to_compare_is_counted(record, reason):
    template = PLAIN if isinstance(record["chosen"], list) else None
    assert encode(record, chat_template=template).skipped == [(0, reason)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Hi", "chosen": "Yes"}, 'no "rejected" field'),
        ({"question": "Hi", "chosen": "Yes", "rejected": "No"}, r'no prompt in "prompt" \(it has "q'),
        ({"prompt": "", "chosen": "Yes", "rejected": "No"}, 'no prompt in "prompt"'),
        (
            {"chosen": [user("A"), reply("B")], "rejected": [user("C"), reply("D")]},
            "the two sides differ in message 1",
        ),
        ({"chosen": [reply("Yes")], "rejected": [reply("No")]}, 'no prompt in "prompt"'),
        ({"prompt": "Hi", "chosen": 1, "rejected": "No"}, '"chosen" is not text'),
        ({"prompt": "Hi", "chosen": str([reply("Yes")]), "rejected": "No"}, '"chosen" looks like messages'),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(record, message, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(f"{json.dumps(RECORDS[0])}\n{json.dumps(record)}\n")
    with pytest.raises(DataError, match=rf"pairs\.jsonl line 2: {message}"):
        make(tmp_path / "pairs.jsonl", tmp_path / "out")


def test_tables_give_the_same_corpus(tmp_path):
    import pyarrow.parquet

    rows = [
        {"prompt": ASKED, "chosen": [reply('Yes, "so"\nit is')], "rejected": [reply(f"{n}")]}
        for n in range(3)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(rows[0]), *(map(json.dumps, each.values()) for each in rows)])
    inputs = [rows, tmp_path / "a.parquet", tmp_path / "a.csv"]
    made = [make(each, tmp_path / str(at), chat_template=PLAIN) for at, each in enumerate(inputs)]
    found = [[ids.tolist() for ids in each] for each in made]
    assert len(found[0]) == 3 and found[0] == found[1] == found[2]


def test_a_holdout_keeps_the_pairs_of_a_prompt_together(tmp_path):
    rows = [each | {"prompt": f"{at % 12}?"} for at, each in enumerate(RECORDS)]
    train = make(rows, tmp_path / "train", holdout=0.5, holdout_out=tmp_path / "valid")
    lines = [train.origin(number).line for number in range(len(train))]
    prompts = {(line - 1) % 12 for line in lines}
    assert 0 < len(prompts) < 12 and lines == [at + 1 for at in range(61) if at % 12 in prompts]


@pytest.mark.parametrize("ranks", [1, 4, pytest.param(50, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    "layout",
    [
        Bucket(32, batch_size=5, overflow="drop"),
        Bucket(32, max_tokens=200, pad_to_multiple_of=1, overflow="drop"),
        Bucket(32, max_tokens=200, pad_to_multiple_of=32, overflow="drop"),
        Pad(32, batch_size=3, padding_side="left", overflow="drop"),
    ],
    ids=lambda layout: layout.describe(),
)
def test_every_pair_that_fits_comes_once_with_both_its_sides(corpus, layout, ranks):
    streams = rank_streams(corpus, layout, ranks)
    epochs = [list(stream) for stream in streams]
    assert [len(epoch) for epoch in epochs] == [len(streams[0])] * ranks
    batches = in_step_order(epochs)
    assert sorted(documents_of(batches)) == fitting(32)
    assert streams[0].summary().documents_dropped == len(corpus) - len(fitting(32))
    if layout.pad_to_multiple_of == 32:
        assert {batch["input_ids"].shape for batch in batches} == {(6, 32)}
    elif ranks == 1 and layout.batch_size:
        assert {batch.num_labels for batch in batches[:-1]} == {layout.batch_size}
    elif ranks == 1:
        shapes = sorted(tuple(batch["input_ids"].shape)[::-1] for batch in batches)
        assert all(width * rows <= 200 < width * (rows + 2) for width, rows in shapes[1:])


def test_the_order_is_pinned(corpus):
    assert documents_of(TokenStream(corpus, Bucket(16, max_tokens=64, overflow="drop")))[:6] == [
        37,
        14,
        1,
        41,
        54,
        58,
    ]


def test_views_mixtures_forks_and_resume(corpus, tmp_path):
    first = TokenStream(corpus.select(exclude=[61]), Bucket(24, max_tokens=100, overflow="drop"))
    forked = first.fork(at=3, layout=Bucket(64, batch_size=4))
    batches, loader = list(forked), forked.loader()
    assert sorted(documents_of(batches)) == list(range(61))
    loader.set_epoch(0)
    list(loader.steps(5))
    resumed = forked.loader(num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert plains(resumed) == plains(batches[5:])
    assert forked.positions_of([7]).position.tolist() == [
        each.position for each in batches if 7 in pairs_of(each)
    ]

    stored = build(corpus.select(documents=range(20)), tmp_path)
    mixed = TokenStream(Mix({stored: 1, corpus: 1}, tokens=4000), Bucket(32, max_tokens=128, overflow="drop"))
    batches = list(mixed)
    assert set(documents_of(batches)) == set(fitting(32))
    sources = torch.cat([batch.source_ids[batch["attention_mask"] == 1] for batch in batches])
    assert sources.bincount().tolist() == pytest.approx([2000, 2000], abs=64)


def test_reports_show_each_side(tmp_path, capsys):
    stored = make([{"prompt": "Sky:", "chosen": " blue", "rejected": " green"}], tmp_path / "sky")
    stream = TokenStream(stored, Pad(16, batch_size=2, pad_to_multiple_of=16))
    assert [(piece.row, piece.text) for piece in stream.explain(0)] == [
        (0, "Sky: blue<eos>"),
        (2, "Sky: green<eos>"),
    ]
    assert stream.batch_at(0).num_bytes == len(" blue green")
    flags = [
        stored.url,
        "--layout",
        "Pad",
        "--max-len",
        "16",
        "--batch-size",
        "2",
        "--pad-to-multiple-of",
        "16",
    ]
    assert main(["show", *flags, "--position", "0"]) == 0
    rows = re.findall(r"Row \d|⟦.*>|only padding", capsys.readouterr().out.partition("Position")[2])
    assert rows == [
        "Row 0",
        "⟦Sky:⟧ blue<eos>",
        "Row 1",
        "only padding",
        "Row 2",
        "⟦Sky:⟧ green<eos>",
        "Row 3",
        "only padding",
    ]
    assert main(["plan", *flags, "--html", str(tmp_path / "plan.html")]) == 0


def test_a_stored_corpus_of_this_kind_opens():
    stored = Corpus(FIXTURES / "version-2" / "preference")
    stored.verify()
    assert documents_of(TokenStream(stored, Pad(32, batch_size=2), shuffle=False)) == [0, 1, 2]


def test_the_sides_are_never_taken_for_one_text(corpus, tmp_path):
    chat = build(
        [{"prompt": "a", "completion": "b"}], tmp_path / "chat", tokenizer=byte_tokenizer(), kind="chat"
    )
    with pytest.raises(UsageError, match="different kinds of record"):
        build([chat, corpus], tmp_path / "merged")
    with pytest.raises(UsageError, match="have two sides"):
        corpus.to_hf_dataset()
    # Fine-tuning can go on with preferences, though.
    stream = TokenStream(chat, Pad(32, batch_size=2, overflow="drop")).fork(
        at=1, source=corpus, objective=Preference()
    )
    assert sorted(documents_of(list(stream)[1:])) == fitting(32)


def test_what_cannot_work_is_refused(corpus):
    for layout, objective, message in [
        (Pack(32, batch_size=2), Preference(), "Pack puts several in one"),
        (Concat(32, batch_size=2), Preference(), "Concat puts several in one"),
        (Bucket(32, max_tokens=63, overflow="drop"), Preference(), "Raise it to 64"),
        (
            Pad(32, batch_size=2, overflow="truncate"),
            Preference(),
            "cannot be compared once they are cut off",
        ),
        (Pad(3, batch_size=2, overflow="drop"), Preference(), "all would be dropped. Make the rows longer.$"),
        (Pad(32, batch_size=2, overflow="drop"), CausalLM(), r"Use Preference\(\)"),
    ]:
        with pytest.raises(UsageError, match=message):
            TokenStream(corpus, layout, objective=objective)
    with pytest.raises(UsageError, match="Train a decoder-only model"):
        TokenStream(corpus, Pad(32, batch_size=2, overflow="drop")).check(
            transformers.T5Config(vocab_size=300)
        )


@pytest.mark.heavy
def test_the_example_teaches_a_tiny_model_the_preference(tmp_path):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token="<eos>", pad_token="<pad>", chat_template=PLAIN
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    # Each reply is chosen as often as rejected, so only its prompt tells.
    turns = [(f"{n} {asked}", good, bad) for n in range(80) for asked, good, bad in ("+yn", "-ny")]
    rows = [{"prompt": [user(asked)], "chosen": good, "rejected": bad} for asked, good, bad in turns]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sizes = ["--max-len", 32, "--max-tokens", 512, "--epochs", 6, "--learning-rate", 0.01]
    printed = run_example("preference", tmp_path / "data.jsonl", "--model", tmp_path / "model", *sizes)
    right, pairs = map(int, re.search(r"held out: (\d+) of (\d+)", printed).groups())
    assert right == pairs > 10 and float(re.search(r"mean margin: (\S+)", printed)[1]) > 5, printed
