"""`show` prints what the loader yielded, and names the lines that it came from."""

import random

import pytest
import torch

from support.batches import rank_streams
from support.vocabularies import loaded
from tokenfeed.shards import Corpus
from tokenfeed.stream import Bucket, CausalLM, Concat, MaskedLM, Pack, Pad, TokenStream
from tokenfeed.stream.planning.stage import Order
from tokenfeed.tools import export_megatron, import_tokens
from tokenfeed.tools.cli.show.spans import decode_spans

STREAMS = {
    "web --seq-len 96 --batch-size 4": lambda: TokenStream("web", Pack(96, batch_size=4)),
    "web --seq-len 96 --batch-size 4 --align 8 --max-pieces 3 --balance 4 --shift": lambda: TokenStream(
        "web", Pack(96, batch_size=4, align=8, max_pieces=3, balance=4), objective=CausalLM(shift=True)
    ),
    "web --layout Concat --seq-len 61 --batch-size 5 --seed 9 --lanes 3": lambda: TokenStream(
        "web", Concat(61, batch_size=5), seed=9, lanes=3
    ),
    "books --layout concat --seq-len 61 --batch-size 3 --no-isolate --shift": lambda: TokenStream(
        "books", Concat(61, batch_size=3, isolate=False), objective=CausalLM(shift=True)
    ),
    "web --layout Bucket --max-len 80 --max-tokens 400 --overlap 7": lambda: TokenStream(
        "web", Bucket(80, max_tokens=400, overlap=7)
    ),
    "web books --layout Bucket --max-len 80 --batch-size 7 --overflow truncate": lambda: TokenStream(
        ["web", "books"], Bucket(80, batch_size=7, overflow="truncate")
    ),
    "web --layout Pad --max-len 80 --batch-size 7 --padding-side left --objective None": lambda: TokenStream(
        "web", Pad(80, batch_size=7, padding_side="left"), objective=None
    ),
    "mix.toml": lambda: TokenStream.from_config("mix.toml"),
    "mix.toml --layout Pad --seed 1": lambda: TokenStream.from_config(
        "mix.toml", layout=Pad(96, batch_size=4), seed=1
    ),
}


def tensors(batch):
    return {key: value.tolist() for key, value in batch.items() if torch.is_tensor(value)}


def pieces_of(shown):
    return [piece for row in shown["rows"] for piece in row["pieces"]]


def spans_of(shown, labelled):
    return [
        span["text"] for piece in pieces_of(shown) for span in piece["spans"] if span["labelled"] is labelled
    ]


@pytest.mark.parametrize("flags", STREAMS)
def test_a_position_shows_the_loaders_batch_and_the_lines_that_hold_its_text(command, records, flags):
    stream, tokenizer = STREAMS[flags](), loaded("trained")
    epoch = 0 if "mix" in flags else 2
    stream.set_epoch(epoch)
    batches = list(stream.loader())
    for position in [0, len(batches) - 1, *random.Random(flags).sample(range(len(batches)), 6)]:
        batch = batches[position]
        [shown] = command(f"show {flags} --position {position} --epoch {epoch} --json")["batches"]
        assert shown["tensors"] == tensors(batch) == tensors(stream.batch_at(position))
        assert shown["num_labels"] == batch.num_labels
        explained = [piece._asdict() for piece in stream.explain(position)]
        assert [{key: piece[key] for key in explained[0]} for piece in pieces_of(shown)] == explained

        for piece, (row, column, *_, length) in zip(pieces_of(shown), batch.pieces.tolist(), strict=True):
            ids = batch["input_ids"][row, column : column + length].tolist()
            line = tokenizer.encode(records[piece["input"], piece["line"]] + tokenizer.eos_token)
            assert ids == line[piece["offset"] :][:length]
            assert piece["text"] == tokenizer.decode(ids) == "".join(span["text"] for span in piece["spans"])
            assert Corpus(piece["corpus"])[piece["document"]].tolist() == line
        for number, row in enumerate(shown["rows"]):
            used = int(batch.pieces.length[batch.pieces.row == number].sum())
            assert row["padding"] == batch["input_ids"].shape[1] - used


def test_every_stored_line_is_named_once_in_an_epoch(records):
    stream = TokenStream(["web", "books"], Pad(2048, batch_size=200))
    found = [piece for position in range(len(stream)) for piece in stream.explain(position)]
    assert sorted(((piece.input, piece.line), piece.text) for piece in found) == sorted(
        (place, f"{text}<|endoftext|>") for place, text in records.items()
    )


def trained_steps(streams, epochs, accumulation):
    """For each optimizer step of a plain training loop, the batches of all ranks."""
    loaders, steps = [stream.loader() for stream in streams], []
    for epoch in range(epochs):
        for loader in loaders:
            loader.set_epoch(epoch)
        turns = list(zip(*map(list, loaders), strict=True))
        steps += [turns[at : at + accumulation] for at in range(0, len(turns), accumulation)]
    return [
        [
            (micro_step, rank, batch.epoch, batch.position, tensors(batch))
            for micro_step, turn in enumerate(step)
            for rank, batch in enumerate(turn)
        ]
        for step in steps
    ]


def shown_step(command, line):
    keys = ("micro_step", "dp_rank", "epoch", "position", "tensors")
    return [tuple(batch[key] for key in keys) for batch in command(f"{line} --json")["batches"]]


@pytest.mark.parametrize(
    ("ranks", "accumulation", "drop_last"), [(1, 5, False), (3, 2, False), (7, 1, False), (4, 3, True)]
)
def test_steps_are_those_of_a_training_loop_through_the_tail_and_the_next_epoch(
    command, records, ranks, accumulation, drop_last
):
    streams = rank_streams("books", Pack(128, batch_size=3), ranks, drop_last=drop_last)
    assert ranks == 1 or len(TokenStream("books", Pack(128, batch_size=3))) % ranks
    line = f"show books --seq-len 128 --batch-size 3 --dp-world-size {ranks} --accumulation {accumulation}"
    line += " --drop-last" * drop_last
    steps = trained_steps(streams, 2, accumulation)
    assert [shown_step(command, f"{line} --step {step}") for step in range(len(steps))] == steps
    last = [turn for turn in steps[-1] if turn[1] == ranks - 1]
    assert shown_step(command, f"{line} --step {len(steps) - 1} --dp-rank {ranks - 1}") == last


def test_steps_of_a_run_that_resumed_on_other_ranks_count_from_its_position(command, records):
    before = rank_streams("books", Pack(128, batch_size=3), 2)[0].loader()
    before.set_epoch(1)
    batches = iter(before)
    for _ in range(4):
        next(batches)
    state, by_rank = before.state_dict(), []
    for stream in rank_streams("books", Pack(128, batch_size=3), 5):
        loader = stream.loader()
        loader.load_state_dict(state)
        by_rank.append([tensors(batch) for batch in loader])
    line = "show books --seq-len 128 --batch-size 3 --dp-world-size 5"
    line += f" --epoch {state['epoch']} --position {state['position']}"
    for step, expected in enumerate(zip(*by_rank, strict=True)):
        assert [turn[-1] for turn in shown_step(command, f"{line} --step {step}")] == list(expected)


def test_a_mixtures_steps_cross_its_stages_and_then_end(command, records):
    streams = [TokenStream.from_config("mix.toml", dp_rank=rank, dp_world_size=6) for rank in range(6)]
    steps, line = trained_steps(streams, 1, 4), "show mix.toml --dp-world-size 6 --accumulation 4 --step"
    assert [shown_step(command, f"{line} {step}") for step in range(len(steps))] == steps
    assert f"the mixture ends after {len(steps)} steps" in command(f"{line} {len(steps)}", status=2)


def test_a_late_step_reads_no_more_than_an_early_one(command, records, monkeypatch):
    reads, select = [], Order.select
    monkeypatch.setattr(Order, "select", lambda *given: reads.append(given) or select(*given))
    in_epoch = len(TokenStream("web", Pack(96, batch_size=1)))
    [shown] = command(f"show web --seq-len 96 --batch-size 1 --json --step {10**9 * in_epoch + 7:,}")[
        "batches"
    ]
    assert (shown["epoch"], shown["position"], len(reads)) == (10**9, 7, 1)


def test_the_padding_of_aligned_pieces_is_shown_where_it_lies(command, make):
    make([{"ids": [5, 6, 7, 8, 9]}, {"ids": [5, 6]}], "in.jsonl", field="ids", eos=False)
    lines = command("show c --seq-len 16 --batch-size 1 --align 4 --no-shuffle --position 0").splitlines()
    marks = [line.split()[:2] for line in lines if "┌" in line or "░" in line]
    assert marks == [["┌", "in.jsonl:1"], ["░░░", "3"], ["┌", "in.jsonl:2"], ["░░░", "6"]]


def test_the_text_marks_boundaries_labels_and_padding(command, make):
    make(["Hello world", "", "One two three four five six seven"], family="gpt2")
    assert command("show c --seq-len 6 --batch-size 5 --no-shuffle --position 0") == (
        "Pack(6, batch_size=5), CausalLM(), seed 0, no shuffle, lanes 1\n"
        "⟦ ⟧ enclose tokens that are not labels.\n"
        "\n"
        "Position 0 of epoch 0 (5 × 6, 8 labels)\n"
        "  Row 0\n"
        "    ┌ in.txt:1  document 0, 3 tokens\n"
        "    │ ⟦Hello⟧ world<|endoftext|>\n"
        "    ┌ in.txt:3  document 1, 2 tokens from token 6\n"
        "    │ ⟦ seven⟧<|endoftext|>\n"
        "    ░░░ 1 of padding\n"
        "  Row 1\n"
        "    ┌ in.txt:3  document 1, 6 tokens\n"
        "    │ ⟦One⟧ two three four five six\n"
        "  Rows 2 to 4\n"
        "    ░░░ only padding\n"
    )


def test_a_rank_with_nothing_left_is_shown_its_filler(command, make):
    make(["only"])
    assert "(2 × 8, 0 labels, a filler)" in command(
        "show c --seq-len 8 --batch-size 2 --step 0 --dp-world-size 2 --dp-rank 1"
    )


@pytest.mark.parametrize("flags", ["", "--shift", "--layout Concat --overflow split --no-isolate --shift"])
def test_only_a_chats_replies_are_shown_as_labels(command, make, flags):
    replies = ["größer 🙂", "数据"]
    turns = [
        [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": each}] for each in replies
    ]
    make([{"messages": each} for each in turns], "chat.jsonl", "llama", kind="chat")
    [shown] = command(f"show c --seq-len 128 --batch-size 1 --position 0 --json {flags}")["batches"]
    assert sorted(spans_of(shown, True)) == [f"{reply}<|eot_id|>" for reply in replies]
    assert "⟧数据<|eot_id|>" in command("show c --doc 1")


@pytest.mark.parametrize("family", ["roberta", "bert"])
def test_masked_tokens_are_shown_with_what_they_replaced(command, make, family):
    make(
        [f"The {number} wrappers indent unbelievably long lines of prose." * 3 for number in range(6)],
        family=family,
    )
    [batch] = TokenStream("c", Pad(24, batch_size=32), objective=MaskedLM(0.3))
    line = (
        "show c --layout Pad --max-len 24 --batch-size 32 --objective MaskedLM --probability 0.3 --position 0"
    )
    [shown], tokenizer = command(f"{line} --json")["batches"], Corpus("c").load_tokenizer()
    assert shown["tensors"] == tensors(batch)
    for piece, ids, labels, mask in zip(
        pieces_of(shown), batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True
    ):
        marks = [span["labelled"] for span in piece["spans"] for _ in range(span["length"])]
        assert marks == (labels[mask] != -100).tolist()
        fed = tokenizer.decode(ids[mask].tolist(), skip_special_tokens=False)
        assert "".join(span["text"] for span in piece["spans"]) == fed
        stored = tokenizer.decode(
            torch.where(labels == -100, ids, labels)[mask].tolist(), skip_special_tokens=False
        )
        restored = "".join(span["original"] or span["text"] for span in piece["spans"])
        assert restored.replace(" ", "").replace("#", "") == stored.replace(" ", "")
    assert f"{loaded(family).mask_token}⇐" in command(line)


def test_a_qa_window_shows_its_question_and_its_answer(command, make):
    context = "It rained all day. " * 4 + "The cafe opened in 1923."
    answers = [{"text": "1923", "answer_start": context.index("1923")}]
    make(
        [{"id": "q", "question": "When?", "context": context, "answers": answers}],
        "qa.jsonl",
        "bert",
        kind="qa",
    )
    line = (
        "show c --layout Pad --max-len 20 --batch-size 4 --overlap 0 --objective ExtractiveQA --no-shuffle "
        "--position 0"
    )
    [shown] = command(f"{line} --json")["batches"]
    assert spans_of(shown, True) == ["[CLS]", " 1923"]
    assert "⟦[CLS] when? [SEP] it rained all day. the cafe opened in⟧ 1923⟦. [SEP]⟧" in command(line)


def test_a_document_is_shown_with_its_line(command, records):
    corpus, places = Corpus("web"), list(records)
    for document in [0, len(corpus) - 1, *random.Random(0).sample(range(len(corpus)), 10)]:
        shown = command(f"show web --doc {document} --json")
        assert (shown["input"], shown["line"]) == places[document]
        assert shown["text"] == records[places[document]] + "<|endoftext|>"
        assert shown["ids"] == corpus[document].tolist()


def test_an_imported_document_is_named_by_its_number_in_the_token_file(command, make):
    prefix = export_megatron(make(["first", "", "second"]), "tokens/web")
    import_tokens(prefix, "again", tokenizer=loaded("trained"))
    [shown] = command("show again --layout Pad --max-len 16 --batch-size 2 --no-shuffle --position 0 --json")[
        "batches"
    ]
    assert [(piece["input"], piece["line"], piece["text"]) for piece in pieces_of(shown)] == [
        ("web.bin", 1, "first<|endoftext|>"),
        ("web.bin", 2, "second<|endoftext|>"),
    ]


@pytest.mark.parametrize("family", ["trained", "gpt2", "bert", "t5"])
def test_text_cut_after_every_token_loses_no_character_or_space(family):
    tokenizer = loaded(family).backend_tokenizer
    ids = tokenizer.encode("Unbelievable größer 数据🙂 wrap, end").ids
    parts = decode_spans(tokenizer, ids, range(len(ids) + 1))
    assert "".join(parts) == tokenizer.decode(ids, skip_special_tokens=False)
    assert len(parts) == len(ids)
    for count in range(len(ids)):
        assert "".join(parts[:count]) == tokenizer.decode(ids[:count], skip_special_tokens=False).rstrip(
            "\ufffd"
        )
