"""Every source of a tokenizer, and the facts that a corpus keeps about it."""

import json
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import zstandard
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, processors

from support.vocabularies import (
    CODE,
    HUB,
    LLAMA_SPECIALS,
    loaded,
    make_llama,
    resolved,
    rows_of,
    train_byte_level,
)
from tokenfeed.shards import UsageError
from tokenfeed.tools.records import make_encoder
from tokenfeed.tools.tokenizing import auto, resolve_tokenizer, sources

ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def facts(info):
    return (
        info.size,
        info.pad_id,
        info.bos_id,
        info.eos_id,
        info.mask_id,
        info.first_position,
        info.token_types,
    )


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gpt2", (50257, 50256, 50256, 50256, None, 0, False)),
        ("roberta", (50265, 1, 0, 2, 50264, 2, False)),
        ("xlm-r", (250002, 1, 0, 2, 250001, 2, False)),
        ("bert", (30522, 0, 101, 102, 103, 0, True)),
        ("t5", (32100, 0, None, 1, None, 0, False)),
    ],
)
def test_the_facts_are_the_same_from_the_hub_and_from_a_bare_file(tmp_path, family, expected):
    assert facts(resolved(family).info) == expected
    (tmp_path / "bare.json").write_bytes(resolved(family).json)
    bare = resolve_tokenizer(tmp_path / "bare.json").info
    assert (facts(bare), bare.name) == (expected, "bare.json")


def test_the_models_config_decides_the_first_position(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(resolved("roberta").json)
    (tmp_path / "config.json").write_text('{"model_type": "bart"}')
    assert resolve_tokenizer(tmp_path).info.first_position == 0


def test_a_name_gives_autotokenizers_back_end_and_leaves_the_callers_imports_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "cache"))
    (tmp_path / "tokenizer.json").write_bytes(resolved("trained").json)
    script = (
        "import sys; from tokenfeed.tools.tokenizing import resolve_tokenizer;"
        "print(*(resolve_tokenizer(spec).info for spec in sys.argv[1:]), sep='\\n');"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, HUB["smollm2"], tmp_path], text=True)
    by_name, by_file, imported = output.splitlines()
    assert by_name == repr(resolved("smollm2").info)
    assert resolved("trained").info.digest in by_file
    assert imported == "set()"
    assert json.loads(resolved("smollm2").json) == json.loads(loaded("smollm2").backend_tokenizer.to_str())


def test_a_name_is_resolved_again_only_for_another_commit_or_a_damaged_cache(tmp_path, monkeypatch):
    described, calls = auto.describe(loaded("gpt2")), []
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path))
    monkeypatch.setattr(sources, "sys", types.SimpleNamespace(modules={}))
    monkeypatch.setattr(auto, "load", lambda name, options: calls.append(name) or described)

    def loads_so_far():
        assert resolve_tokenizer(HUB["gpt2"]) == resolved("gpt2")
        return len(calls)

    assert [loads_so_far(), loads_so_far()] == [1, 1]
    [entry] = tmp_path.glob("tokenizers/*")
    commit = Path(described["snapshot_file"]).parent.name.encode()
    entry.write_bytes(zstandard.compress(zstandard.decompress(entry.read_bytes()).replace(commit, b"0" * 40)))
    assert [loads_so_far(), loads_so_far()] == [2, 2]
    entry.write_bytes(entry.read_bytes()[:-9])
    assert loads_so_far() == 3


@pytest.mark.parametrize("name", ["", "tokenizer.json"])
def test_a_saved_tokenizer_keeps_its_roles_and_template(tmp_path, name):
    loaded("llama").save_pretrained(tmp_path)
    saved, original = resolve_tokenizer(str(tmp_path / name)), resolved("llama")
    assert (saved.json, facts(saved.info)) == (original.json, facts(original.info))
    assert saved.chat_template == original.chat_template
    assert str(tmp_path.parent) not in saved.info.name


@pytest.mark.parametrize("name", ["", "vocab.json"])
@pytest.mark.parametrize(
    ("specials", "head", "tail", "first_position"),
    [(ROBERTA_SPECIALS, [0], [2], 2), (["<s>", "</s>"], [0], [1], 0), (["<|endoftext|>"], [], [0], 0)],
)
def test_vocab_and_merges_load_whole_and_do_not_grow(tmp_path, name, specials, head, tail, first_position):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([CODE], vocab_size=500, special_tokens=specials, show_progress=False)
    trained.save_model(str(tmp_path))
    tokenizer = resolve_tokenizer(tmp_path / name)
    assert (tokenizer.info.size, tokenizer.info.first_position) == (500, first_position)
    rows = rows_of(make_encoder(tokenizer).encode([CODE]).documents)
    assert rows == [head + trained.encode(CODE).ids + tail]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_tokenizer_that_was_just_trained_says_how_to_agree_with_its_folder(tmp_path):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([CODE], vocab_size=500, special_tokens=ROBERTA_SPECIALS, show_progress=False)
    trained.save_model(str(tmp_path))
    trained.save(str(tmp_path / "saved.json"))
    folder = resolve_tokenizer(tmp_path)
    for bare in (trained, tmp_path / "saved.json"):
        with pytest.raises(UsageError, match="has <s> but does not add it") as told:
            make_encoder(resolve_tokenizer(bare))
    advice = re.search(r"set (tokenizer.post_processor = .*\))\. To do", str(told.value))[1]
    exec(f"import tokenizers; {advice}", {"tokenizer": trained})
    mended = resolve_tokenizer(trained)
    assert (mended.wrapping, facts(mended.info)) == (folder.wrapping, facts(folder.info))
    trained.post_processor = processors.TemplateProcessing("$A")
    assert resolve_tokenizer(trained).wrapping.prefix == ()
    assert resolve_tokenizer(train_byte_level()).wrapping.prefix == ()


def test_truncation_padding_and_dropout_are_dropped_from_a_copy():
    tokenizer = train_byte_level()
    whole = tokenizer.encode(CODE).ids
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=len(whole) + 9)
    tokenizer.model.dropout = 0.5
    assert rows_of(make_encoder(resolve_tokenizer(tokenizer), eos=False).encode([CODE]).documents) == [whole]
    assert tokenizer.truncation["max_length"] == 8


def test_the_dtype_follows_the_largest_id_with_added_tokens():
    tokenizer = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(65536)}, "w0"))
    assert resolve_tokenizer(tokenizer).info.dtype == "uint16"
    tokenizer.add_special_tokens(["</s>"])
    documents = make_encoder(resolve_tokenizer(tokenizer)).encode(["w65535"]).documents
    assert rows_of(documents) == [[65535, 65536]]


@pytest.mark.parametrize(
    ("specials", "pad"),
    [
        ([*LLAMA_SPECIALS, "<pad>"], "<pad>"),
        (LLAMA_SPECIALS, "<|finetune_right_pad_id|>"),
        (LLAMA_SPECIALS[:3], "<|reserved_special_token_0|>"),
        (LLAMA_SPECIALS[:2], "<|end_of_text|>"),
    ],
)
def test_the_pad_id_is_already_in_the_vocabulary(specials, pad):
    tokenizer = train_byte_level(specials)
    info = resolve_tokenizer(tokenizer).info
    assert (info.pad_id, info.size) == (tokenizer.token_to_id(pad), tokenizer.get_vocab_size())


def test_a_pad_token_that_the_user_set_is_kept():
    tokenizer = make_llama()
    tokenizer.pad_token = "<|end_of_text|>"
    assert resolve_tokenizer(tokenizer).info.pad_id == tokenizer.pad_token_id


def test_a_source_that_is_no_tokenizer_is_named(tmp_path):
    (tmp_path / "broken.json").write_text('{"model": ')
    (tmp_path / "half").mkdir()
    (tmp_path / "half" / "vocab.json").write_text("{}")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "roberta"}')
    for spec, message in [
        (str(tmp_path / "absent"), "no tokenizer at .*absent"),
        (tmp_path / "broken.json", "broken.json is not a tokenizer.json"),
        (tmp_path / "half", "no merges.txt"),
        (tmp_path / "model", "'model' has no vocabulary"),
        ("not a/hub/name", "'not a/hub/name' cannot be loaded"),
        (None, "NoneType"),
    ]:
        with pytest.raises(UsageError, match=message):
            resolve_tokenizer(spec)
