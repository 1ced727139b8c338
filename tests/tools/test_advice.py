"""Errors and warnings advise keywords in Python and flags in a command."""

import ast
import re
import shlex
from pathlib import Path

import pytest

from support.building import as_jsonl, make_texts, save
from support.corpora import make_documents, write_corpus
from tokenfeed.shards import DataError, advice
from tokenfeed.tools.cli import main
from tokenfeed.tools.terminal import as_flag


@pytest.mark.parametrize(
    ("arguments", "python", "command"),
    [
        (("on_error",), "`on_error`", "--on-error"),
        (("field", "content"), 'field="content"', "--field content"),
        (("field", 'my "größe"'), r'field="my \"größe\""', """--field 'my "größe"'"""),
        (("separator", "---"), 'separator="---"', "--separator=---"),
        (("min_tokens", 1), "min_tokens=1", "--min-tokens 1"),
        (("append", True), "append=True", "--append"),
        (("eos", False), "eos=False", "--no-eos"),
    ],
)
def test_an_option_is_spelled_as_the_caller_would_write_it(arguments, python, command, monkeypatch):
    assert advice.option(*arguments) == python
    monkeypatch.setattr(advice, "_spelling", as_flag)
    assert advice.option(*arguments) == command


def flags_in(source):
    """The flags that a module's strings spell out, docstrings aside."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    strings = [
        node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings
    ]
    # These take their flags in a shell, whoever is told to run them.
    texts = [re.sub(r"(torchrun|zstd|`tokenfeed) .*", "", each) for each in strings if isinstance(each, str)]
    return [flag for text in texts for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)]


def test_no_code_that_python_can_call_spells_out_a_flag():
    assert flags_in('"""Like --kind."""\nraise UsageError(f"Pass --field {name}.")') == ["--field"]
    root = Path(__file__).parents[2]
    commands_only = ("tools/cli/", "tools/terminal.py")
    # These flags are Megatron's own.
    commands_only += ("stream/adapters/megatron.py",)
    paths = [path for name in ("shards", "stream", "tools") for path in (root / name).rglob("*.py")]
    found = {path.relative_to(root).as_posix(): flags_in(path.read_text()) for path in paths}
    assert {
        name: flags for name, flags in found.items() if flags and not name.startswith(commands_only)
    } == {}


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--layout Pad --max-len 8 --batch-size 1 --overlap 8", "--overlap 8 is as large as the room"),
        ("--layout Bucket --max-len 8 --max-tokens 4", "--max-tokens 4 cannot hold one row of --max-len 8"),
        ("--seq-len 8 --batch-size 1 --no-shuffle --lanes 2", "--no-shuffle keeps the corpus order"),
        ("--seq-len 8 --batch-size 1", "--objective MaskedLM, --objective None for no labels"),
    ],
)
def test_a_stream_advises_flags_to_a_command(flags, told, tmp_path, capsys):
    write_corpus(tmp_path, make_documents([5]), mask_id=999)
    assert main(["plan", str(tmp_path), *flags.split()]) == 2
    assert told in capsys.readouterr().err


def test_a_worker_advises_in_its_callers_spelling_and_leaves_file_names_alone(
    build, tokenizer_file, tmp_path, capsys
):
    path = save(tmp_path / "--on-error on_error=1.jsonl", as_jsonl(make_texts(900)) + b"oops")
    words = shlex.split(f"--out {tmp_path}/out --tokenizer {tokenizer_file} --workers 2")
    assert main(["build", str(path), *words]) == 1
    told = capsys.readouterr().err
    with pytest.raises(DataError) as raised:
        build(path, tmp_path / "out", workers=2)
    assert told.startswith(f"{path} line 901") and "with --on-error skip:" in told
    assert str(raised.value) == told.strip().replace("--on-error skip", 'on_error="skip"')
