"""A URL's password and signature are never printed, wherever the URL is given."""

import contextlib
import pickle
from pathlib import Path

import pytest

from support.corpora import make_documents, write_corpus
from support.servers import serve_folder
from tokenfeed.shards import DataError, UsageError
from tokenfeed.stream import Mix, TokenStream
from tokenfeed.tools import export_megatron
from tokenfeed.tools.cli import main

LAYOUT = "--seq-len 8 --batch-size 1"


def assert_hidden(text):
    assert "127.0.0.1:" in text
    assert "PASSWORD" not in text and "SIGNATURE" not in text


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serve_folder(tmp_path_factory.mktemp("empty")) as address:
        yield address.replace("://", "://me:PASSWORD@") + "/data?sv=1&sig=SIGNATURE"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "corpus", make_documents([5, 9]))
    (tmp_path / "a.txt").write_text("Hello\n")


@pytest.mark.parametrize(
    "command",
    [
        "select corpus --exclude URL",
        "select corpus --documents URL",
        "select corpus --fraction URL",
        "info corpus URL",
        "URL",
        f"show corpus {LAYOUT} --step 0 --state URL",
        f"plan URL.toml {LAYOUT}",
        "export corpus --out URL",
        "build a.txt --out new --tokenizer URL",
        "build a.txt --out new --tokenizer openai-community/gpt2 --kind chat --chat-template URL",
    ],
)
def test_a_command_prints_no_credentials(command, url, capsys):
    with contextlib.suppress(SystemExit):
        assert main(command.replace("URL", url).split()) != 0
    assert_hidden("".join(capsys.readouterr()))


@pytest.mark.parametrize(
    "text",
    ['source = "corpus"\n[views.a]\ncorpus = "corpus"\nexclude = "URL"', 'source = [["URL"]]', '"URL" = 1'],
)
def test_a_fault_in_the_config_file_shows_no_credentials(text, url, tmp_path):
    layout = '\n[layout]\ntype = "Pack"\nseq_len = 8\nbatch_size = 1'
    (tmp_path / "run.toml").write_text(text.replace("URL", url) + layout)
    with pytest.raises(UsageError) as caught:
        TokenStream.from_config("run.toml")
    assert_hidden(str(caught.value))


def test_a_url_that_has_been_through_path_does_not_become_a_folder_named_for_its_password(url, tmp_path):
    with pytest.raises(UsageError, match="is a URL") as caught:
        export_megatron("corpus", Path(url))
    assert_hidden(str(caught.value))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "corpus"]


def test_a_mix_shows_no_credentials():
    mix = Mix({Mix({"http://me:pw@host/data?sig=1": 1, "b/": 2}): 1}, tokens=5)
    inner = "Mix(weights={'http://host/data': 1, 'b/': 2}, tokens=None)"
    assert repr(mix) == f"Mix(weights={{{inner}: 1}}, tokens=5)"


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Not s3://key:se/cr'et@bucket/a.", "Not s3://bucket/a."),
        ("Not ('https://h/a?sig=1').", "Not ('https://h/a')."),
        ("/home/https:/me:pw@h/a?sig=1: no", "/home/https://h/a: no"),
        ("http://h/a,http://me:pw@h/b", "http://h/a,http://h/b"),
        ("zip://a::ftp://me:pw@h/b", "zip://a::ftp://h/b"),
        ("s3://b/part-?.txt, az://box@account/a and gs:/b start with s3:/ or s3://.", None),
    ],
)
def test_an_error_loses_credentials_and_nothing_else(message, shown):
    assert str(pickle.loads(pickle.dumps(DataError(message)))) == (shown or message)
