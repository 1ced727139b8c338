"""What the commands share: flags, exit statuses, a quick start, and text that stays text."""

import base64
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest

from tokenfeed.stream import TokenStream
from tokenfeed.stream.layouts import LAYOUTS
from tokenfeed.stream.objectives import OBJECTIVES
from tokenfeed.tools.cli.printing import counted

ROWS = "--seq-len 96 --batch-size 4"
CODES = "\x1b[2J\x1b]0;title\x07\x9b31m\x08\u202e\u2028[bold]x[/] :smile:"
SPELLED = r"\x1b[2J\x1b]0;title\x07\x9b31m\x08\u202e\u2028[bold]x[/] :smile:"
MARKUP = "\"'><img src=x onerror=alert(1)>&amp;{{7*7}}$x^$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"show web {ROWS}", "Say what to show"),
        (f"show web {ROWS} --epoch 1", "Say what to show"),
        (f"show web {ROWS} --position 1 --accumulation 2", "--accumulation does not go with --position"),
        (f"show web {ROWS} --position 9999", "There is no position 9,999"),
        (f"show web {ROWS} --step 0 --position 9999", "There is no position 9,999"),
        (f"show web {ROWS} --step -1", "not a whole number of at least 0"),
        (f"show web {ROWS} --step 0 --dp-rank 2 --dp-world-size 2", "must be below --dp-world-size"),
        (f"show web {ROWS} --step 0 --dp-world-size 9999 --drop-last", "leaves no step"),
        ("show web --doc 803", "has 0 to 802"),
        ("show web books --doc 0", "give --doc one corpus"),
        ("show mix.toml --doc 0", "give --doc one corpus"),
        ("show mix.toml --position 0 --epoch 1", "A mixture is one epoch"),
        ("plan web", "needs --seq-len and --batch-size"),
        (f"plan web {ROWS} --layout Heap", "--layout is one of Pack, Concat, Bucket, Pad"),
        (f"plan web {ROWS} --overlap 3", "Pack has no --overlap"),
        (f"plan web {ROWS} --objective MaskedLM", "needs a mask token"),
        (f"plan web {ROWS} --dp-world-size 0", "at least 1"),
        (f"plan web {ROWS} --dp-world-size 9999 --drop-last", "leaves no step"),
        (f"plan web {ROWS} --html books", "books is a folder"),
        ("plan web --seq-len 0 --batch-size 1", "seq_len"),
        ("show web --position 0 --seq-len 1000000000 --batch-size 1", "has 1,000,000,000 tokens"),
        ("show web --position 0 --seq-len 8 --batch-size 1000000000", "has 8,000,000,000 tokens"),
        ("plan web --html a.html --seq-len 1000000000 --batch-size 1", "has 1,000,000,000 tokens"),
        (f"plan web --seq-len {2**64} --batch-size 1", "at most 9,007,199,254,740,992"),
        (f"show web {ROWS} --step 0 --dp-world-size 1000000000", "at most 1,048,576"),
        (f"show web {ROWS} --step 0 --flash-keys --flash-pad-to 1000000000", "at most 1,048,576"),
        ("plan mix.toml web", "Give it alone"),
        ("plan absent.toml", "absent.toml cannot be read"),
        ("info", "CORPUS"),
        ("info web --jsno", "tokenfeed info: error: unrecognized arguments: --jsno"),
    ],
)
def test_a_bad_call_exits_with_2_and_says_why(command, records, line, message):
    assert message in command(line, status=2)


@pytest.mark.parametrize("line", ["info", f"plan {ROWS}", f"show {ROWS} --position 0", "show --doc 0"])
def test_bad_data_exits_with_1_and_names_the_file(command, records, tmp_path, line):
    assert f"{tmp_path} is not a corpus" in command(line, tmp_path, status=1)
    copy = shutil.copytree("books", tmp_path / "books")
    for path in copy.glob("index/*" if line == "info" else "shards/*"):
        path.write_bytes(path.read_bytes()[:20])
    assert f"{copy}/{'index' if line == 'info' else 'shards'}/" in command(line, copy, status=1)


@pytest.mark.parametrize("line", ["--help", "--version", "info web", "verify web --json", "show web --doc 0"])
@pytest.mark.parametrize("buffer", [1, 1 << 16])
def test_a_full_disk_under_stdout_is_one_line(command, records, monkeypatch, line, buffer):
    with open("/dev/full", "w", buffering=buffer) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        told = command(line, status=1)
    assert told == "Printing to stdout failed: No space left on device. Redirect it somewhere else.\n"


def test_a_reader_that_has_seen_enough_is_no_error(command, records, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert command("info web", status=141) == ""


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "ran out of memory"),
        (OSError(28, "No space", "a.tmp"), "a.tmp cannot be used: No space"),
    ],
)
def test_a_failure_of_the_machine_is_one_line(command, records, monkeypatch, error, message):
    monkeypatch.setattr("tokenfeed.tools.cli.info.measure_lengths", Mock(side_effect=error))
    assert message in command("info web", status=1)


def test_compare_needs_no_layout(command, records):
    assert command("plan web --compare --json")["layout"] == "Pack(2048, batch_size=8)"


def test_info_and_check_go_by_the_kind_of_record(command, make):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    make([{"messages": turns}], "chat.jsonl", family="llama", out="chat", kind="chat")
    assert 'options kind="chat", loss_on="assistant" fingerprint' in " ".join(command("info chat").split())
    assert command("info chat --json")["options"]["field"] is None

    answers = [{"text": "Rome", "answer_start": 0}]
    record = {"id": "1", "question": "Where?", "context": "Rome is old.", "answers": answers}
    corpus = make([record], "qa.jsonl", family="bert", out="qa", kind="qa")
    from transformers import BertConfig

    BertConfig(vocab_size=corpus.tokenizer.size, max_position_embeddings=64).save_pretrained("model")
    checked = command("check qa --model model --json")
    assert (checked["layout"], checked["objective"]) == (
        "Pad(64, batch_size=1, overlap=16)",
        "ExtractiveQA()",
    )


def test_the_help_lists_no_flag_that_every_layout_and_objective_lacks(command):
    text = command("plan --help")
    listed = set(re.findall(r"(?m)^  --([\w-]+)", text[text.index("\nlayout:") : text.index("\norder:")]))
    kinds = [*LAYOUTS.values(), *OBJECTIVES.values()]
    fields = {field.name.replace("_", "-") for kind in kinds for field in dataclasses.fields(kind)}
    assert listed - fields == {"layout", "objective"}


def test_the_fields_of_a_new_layout_and_objective_are_flags(command, records, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Sorted(LAYOUTS["Pad"]):
        rising: bool = True
        tag: str = ""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Guess(OBJECTIVES["CausalLM"]):
        tries: int | None = None
        share: float = 0.5

    monkeypatch.setitem(LAYOUTS, "Sorted", Sorted)
    monkeypatch.setitem(OBJECTIVES, "Guess", Guess)
    layout = "--layout Sorted --max-len 32 --batch-size 2 --no-rising --tag a"
    shown = command(f"show --tries 3 web --position 0 {layout} --objective Guess --share 0.25")
    assert Sorted(32, batch_size=2, rising=False, tag="a").describe() in shown
    assert Guess(tries=3, share=0.25).describe() in shown
    assert "needs --layout Sorted" in command(f"plan web {ROWS} --rising", status=2)
    assert "unrecognized arguments: --falling" in command(f"plan web {ROWS} --falling", status=2)


def test_help_info_and_verify_load_neither_torch_nor_transformers(records):
    script = """
import contextlib, json, sys
from tokenfeed.tools.cli import COMMANDS, main
for words in [["--help"], *([name, "--help"] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main(words)
statuses = [main(["info", "web"]), main(["verify", "web"]), main(["show", "web", "--doc", "0"])]
print(json.dumps([statuses, sorted({"torch", "transformers", "numba"} & set(sys.modules))]))
"""
    # A terminal that has no bars or Chinese gets escapes in their place, and no error.
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.stdout.reconfigure(encoding='ascii'){script}"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[0, 0, 0], []]


@pytest.mark.parametrize("terminal", [False, True])
def test_control_codes_in_text_and_names_are_spelled_out(command, make, monkeypatch, terminal):
    name = "\x1b[31m[red]\n.jsonl"
    make([{"text": f"a{CODES}\r\n  Row 7 ⟧"}], name, out="c\x1b[1A")
    make(["b"], out="d")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    lines = ["show --doc 0", f"show {ROWS} --position 0 d", "info", f"plan {ROWS} --compare"]
    document, batch, info, plan = outputs = [command(line, "c\x1b[1A") for line in lines]
    assert ("\x1b[36m" in batch) == terminal
    for output in [*outputs, command("info", "absent\x1b[2J", status=1)]:
        for own in ("0", "1", "2", "36") if terminal else ():
            output = output.replace(f"\x1b[{own}m", "")
        assert output.replace("\n", "").isprintable()
    for output in (document, batch):
        assert SPELLED + r"\r" in output
        assert r"  Row 7 \u27e7" in output and "\n  Row 7" not in output
    assert all(r"\x1b[31m[red]\n.jsonl" in output for output in (document, batch, info))
    assert all(r"c\x1b[1A" in output for output in (batch, info, plan))
    assert command("show --doc 0 --json", "c\x1b[1A")["text"].startswith(f"a{CODES}")


def test_markup_in_names_stays_text_in_the_page(command, make):
    make([MARKUP], f"{MARKUP}.txt", out=f"{MARKUP}\x1b")
    make(["plain"], out="d")
    command(f"plan {ROWS} --html plan.html d", f"{MARKUP}\x1b")
    page = Page("plan.html")
    assert MARKUP + r"\x1b" in page.text
    assert sum(hint.startswith(f"{MARKUP}.txt:1,") for hint in page.values("title")) == 1
    assert not page.values("onerror") and "x" not in page.values("src")


def test_the_page_is_self_contained_and_pictures_the_first_batches(command, records, tmp_path):
    plan = command("plan mix.toml --json --html", tmp_path / "new" / "plan.html")
    page = Page(tmp_path / "new" / "plan.html")
    assert not {"script", "link", "iframe", "a"} & {tag for tag, _ in page.tags}
    plots = [
        source.removeprefix("data:image/svg+xml;base64,")
        for source in page.values("src") + page.values("srcset")
    ]
    assert len(plots) == 3
    assert all(ElementTree.fromstring(base64.b64decode(plot)).tag.endswith("svg") for plot in plots)
    assert f"{plan['tokens']:,}" in page.text

    stream = TokenStream.from_config("mix.toml")
    assert page.values("title") == [
        f"{piece.input}:{piece.line}, document {piece.document}, {counted(piece.length, 'token')}"
        for position in range(8)
        for piece in stream.explain(position)
    ]


def test_a_page_without_matplotlib_says_what_to_install(command, records, monkeypatch):
    for name in ("page", "plots"):
        monkeypatch.delitem(sys.modules, f"tokenfeed.tools.cli.plan.{name}", raising=False)
        monkeypatch.delattr(f"tokenfeed.tools.cli.plan.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "tokenfeed[plots]" in command("plan mix.toml --html plan.html", status=2)
