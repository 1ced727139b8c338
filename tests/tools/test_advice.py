"""Errors and warnings advise keywords in Python and flags in a command."""

import shlex

import pytest

from support.building import as_jsonl, make_texts, save
from tokenfeed.shards import DataError, advice
from tokenfeed.tools.cli import main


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
    monkeypatch.setattr(advice, "_command_line", True)
    assert advice.option(*arguments) == command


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
