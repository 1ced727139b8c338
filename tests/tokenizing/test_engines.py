"""The guard round the fast engines, and the reference on very long texts."""

import itertools
import multiprocessing
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.vocabularies import CODE, FAMILIES, loaded, resolved, rows_of
from tokenfeed.tools import build
from tokenfeed.tools.records import make_encoder
from tokenfeed.tools.tokenizing import EngineMismatchError, guard
from tokenfeed.tools.tokenizing.reference import Reference, cuts

LINES = [f"zebra {number} crossing" for number in range(3000)]


@pytest.fixture
def with_engine(monkeypatch):
    """Gives an encoder whose only fast engine is the reference applied to `change(text)`."""

    def install(change):
        def make(json):
            reference = Reference(json)
            return lambda texts: reference.one_by_one(list(map(change, texts)))

        monkeypatch.setattr(guard, "FAST_ENGINES", {"test": make})
        monkeypatch.setattr(guard, "_loaded", {})
        return make_encoder(resolved("trained"), eos=False)

    return install


def right(texts):
    return loaded("trained")(texts, split_special_tokens=True).input_ids


def test_each_family_gets_the_fastest_engine_that_takes_it():
    families = ["gpt2", "roberta", "llama", "nfc", "smollm2", "bert", "t5"]
    engines = [make_encoder(resolved(family)).encode(["a"]).engine for family in families]
    assert engines == ["gigatoken"] * 4 + ["fastokens"] + ["word cache"] * 2


@pytest.mark.parametrize(
    ("old", "new"), [("fox", "dog"), ("   ", " "), ("\r", ""), ("e\u0301", "é"), ("<|endoftext|>", "")]
)
def test_an_engine_that_fails_a_probe_is_never_used(with_engine, old, new):
    encoded = with_engine(lambda text: text.replace(old, new)).encode([f"a{old}b"])
    assert (encoded.engine, rows_of(encoded.documents)) == ("tokenizers", right([f"a{old}b"]))


@pytest.mark.parametrize("texts", [LINES, ["\n".join(LINES)], LINES[:1]], ids=["short", "long", "one"])
def test_an_engine_that_passes_the_probes_is_caught_as_it_runs(with_engine, texts):
    encoder = with_engine(lambda text: text.replace("zebra", "horse"))
    assert encoder.engine == "test"
    with pytest.raises(EngineMismatchError, match="test gave other ids"):
        encoder.encode(texts)
    assert rows_of(encoder.with_reference().encode(texts).documents) == right(texts)


def test_a_build_does_the_work_of_a_wrong_engine_again(tmp_path, with_engine):
    with_engine(lambda text: text.replace("zebra", "horse"))
    (tmp_path / "a.txt").write_text("right\n" * 9)
    (tmp_path / "b.txt").write_text("\n".join(LINES))
    with pytest.warns(UserWarning, match="test gave other ids"):
        corpus = build(tmp_path, tmp_path / "out", tokenizer=loaded("trained"), eos=False, workers=1)
    assert [ids.tolist() for ids in corpus] == right(["right"] * 9 + LINES)


def test_the_sample_moves_through_the_text_and_is_the_same_each_time(with_engine):
    encoder = with_engine(lambda text: text.replace("zebra 1", "horse 1"))

    def caught(count):
        try:
            encoder.encode(LINES[:count])
        except EngineMismatchError:
            return True
        return False

    outcomes = list(map(caught, range(400, 420)))
    assert set(outcomes) == {True, False}
    assert outcomes == list(map(caught, range(400, 420)))


def test_recent_characters_never_reach_a_fast_engine(with_engine):
    seen = []
    encoder = with_engine(lambda text: seen.append(text) or text)
    texts = ["old é", "new \U00010940", "plain", "\U000323b0"]
    assert encoder.engine == "test"
    seen.clear()
    assert rows_of(encoder.encode(texts).documents) == right(texts)
    assert seen == ["old é", "plain"]


@pytest.mark.parametrize("family", ["llama", "nfc"])
def test_every_character_of_every_alphabet_gets_the_reference_ids(family):
    codes = itertools.chain(
        range(0x3400), range(0xA000, 0xAC00), range(0xF900, 0x14000), range(0x16A00, 0x1FC00)
    )
    texts = [f"e{each}\u0323 {each}s 1{each}." for each in map(chr, codes) if each.isprintable()]
    encoder = make_encoder(resolved(family))
    assert rows_of(encoder.encode(texts).documents) == rows_of(
        encoder.with_reference().encode(texts).documents
    )


def test_a_text_that_the_engine_refuses_goes_to_the_reference(with_engine):
    texts = [*LINES[:50], "größer", *LINES[:7]]
    encoded = with_engine(lambda text: text.encode("ascii").decode()).encode(texts)
    assert (encoded.engine, rows_of(encoded.documents)) == ("test", right(texts))


def test_without_the_fast_engines_it_works_and_says_that_it_is_slower(monkeypatch):
    encoder = make_encoder(resolved("trained"), eos=False)
    assert encoder.advice(encoder.engine) is None
    monkeypatch.setattr(guard, "_loaded", {})
    for name in guard.FAST_ENGINES:
        monkeypatch.setitem(sys.modules, name, None)
    encoded = encoder.encode(LINES[:9])
    assert (encoded.engine, rows_of(encoded.documents)) == ("tokenizers", right(LINES[:9]))
    assert "slower" in encoder.advice(encoded.engine)
    assert make_encoder(resolved("bert")).advice("tokenizers") is None


@pytest.mark.parametrize("family", ["trained", "smollm2", "bert"])
def test_an_engine_that_the_parent_has_used_works_after_a_fork(family):
    encoder = make_encoder(resolved(family))
    rows = rows_of(encoder.encode([CODE] * 9).documents)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert rows_of(pool.apply_async(encoder.encode, [[CODE] * 9]).get(120).documents) == rows


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_text_encoded_in_stretches_gets_the_ids_of_the_whole(family):
    texts = [
        "a",
        CODE,
        "中文没有空格，只有标点。" * 300,
        "b",
        "x" * 2000 + "1234567" * 400 + "-" * 999 + CODE[:3000],
    ]
    reference = Reference(resolved(family).json.decode(), stretch=301)
    assert len(list(cuts(reference.tokenizer, CODE, 301))) > 50
    ids, lengths = reference(texts)
    wanted = loaded(family)(texts, add_special_tokens=False, verbose=False).input_ids
    assert lengths.tolist() == list(map(len, wanted))
    assert ids.tolist() == [id_ for row in wanted for id_ in row]


@pytest.mark.parametrize(("megabytes", "fast"), [(64, True), (8, False)])
def test_a_very_long_line_takes_little_memory(tmp_path, megabytes, fast):
    (tmp_path / "tokenizer.json").write_bytes(resolved("gpt2").json)
    script = f"""
        from tokenfeed.tools.records import make_encoder
        from tokenfeed.tools.tokenizing import resolve_tokenizer
        encoder = make_encoder(resolve_tokenizer({str(tmp_path)!r}))
        encoder = encoder if {fast} else encoder.with_reference()
        print(*encoder.encode([" one two, three." * ({megabytes} << 16)]).documents.lengths)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    tokens, peak_kb = map(int, output.split())
    assert tokens == 5 * (megabytes << 16) + 1
    assert peak_kb < 600_000


@pytest.mark.parametrize(
    ("system", "with_wheels", "without"),
    [
        ("linux", "x86_64 aarch64", "ppc64le s390x"),
        ("darwin", "x86_64 arm64", ""),
        ("win32", "AMD64 ARM64", "x86"),
    ],
)
def test_a_plain_install_has_gigatoken_just_where_it_has_wheels(system, with_wheels, without):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    plain = [each for each in map(Requirement, project["dependencies"]) if each.name == "gigatoken"]
    extra = Requirement(project["optional-dependencies"]["fast"][0])
    for machine in f"{with_wheels} {without}".split():
        platform = {"sys_platform": system, "platform_machine": machine}
        found = [each.specifier for each in plain if each.marker.evaluate(platform)]
        assert found == [extra.specifier] * (machine in with_wheels.split())
