"""Each verdict of the check is compared with what the real model does with the batches."""

import copy
import json

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM, LlavaConfig, LlavaForConditionalGeneration

from support.checking import make_stream, pair_for, verdict
from support.families import tiny_config, tiny_model
from support.vocabularies import CODE, HUB, loaded
from tokenfeed.stream import Bucket, CausalLM, Concat, ExtractiveQA, MaskedLM, Pack, Pad, TokenStream
from tokenfeed.tools import build
from tokenfeed.tools.cli import main

LINES = [{"text": line} for line in CODE.splitlines()[:60] if line]


def crashes(stream, model):
    try:
        for batch in stream:
            model(**batch)
    except (IndexError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize(
    ("family", "isolates"),
    [(family, True) for family in ("gpt2", "llama", "bert", "roberta", "xlm-roberta")]
    + [(family, False) for family in ("modernbert", "distilbert", "albert", "deberta-v2", "mpnet")]
    + [(family, False) for family in ("bloom", "mpt", "mamba")],
)
def test_packing_is_refused_for_exactly_the_models_that_mix_documents(tmp_path, family, isolates):
    stream, model = pair_for(tmp_path, family, Pack(80, batch_size=1))
    batch = next(batch for batch in stream if len(batch.pieces) > 1)
    _, column, _, _, _, length = batch.pieces[-1]
    alone = model(batch["input_ids"][:, column : column + length]).logits
    assert torch.allclose(model(**batch).logits[:, column : column + length], alone, atol=1e-4) == isolates

    for given in model, model.config:
        error, doubts = verdict(stream, given)
        assert (f"{family} lets them attend to each other" in error, doubts) == (not isolates, "")
        assert error.count("\n") == (not isolates)
    assert verdict(pair_for(tmp_path / "padded", family, Bucket(80, batch_size=2))[0], model) == ("", "")


def test_concat_needs_isolation_only_when_it_promises_it(tmp_path):
    stream, model = pair_for(tmp_path, "bloom", Concat(16, batch_size=2))
    assert "Concat with isolate=False" in verdict(stream, model)[0]
    assert verdict(pair_for(tmp_path / "b", "bloom", Concat(16, batch_size=2, isolate=False))[0], model) == (
        "",
        "",
    )


def test_a_leak_in_a_class_of_ones_own_is_refused(tmp_path):
    stream, model = pair_for(tmp_path, "modernbert", Pack(80, batch_size=1))

    class Mine(type(model)):
        pass

    assert "lets them attend to each other" in verdict(stream, Mine(model.config))[0]


@pytest.mark.parametrize(("family", "room"), [("roberta", 32), ("bert", 34), ("gpt2", 34), ("opt", 34)])
@pytest.mark.parametrize("kind", [Pad, Pack])
def test_rows_are_refused_from_the_length_at_which_the_model_crashes(tmp_path, family, room, kind):
    for width in room, room + 1:
        layout = kind(width, batch_size=2)
        stream, model = pair_for(tmp_path / str(width), family, layout, max_position_embeddings=34)
        assert crashes(stream, model) == (width > room)
        for given in model, model.config:
            error, _ = verdict(stream, given)
            assert f"_len={room}," in error if width > room else not error


def test_rotary_positions_past_the_stated_length_are_only_a_warning(tmp_path):
    stream, model = pair_for(tmp_path, "llama", Pad(64, batch_size=2), max_position_embeddings=32)
    assert not crashes(stream, model)
    error, doubts = verdict(stream, model)
    assert not error
    assert "was made for 32" in doubts


def test_the_positions_of_a_vision_tower_do_not_limit_the_text(tmp_path):
    stream, model = pair_for(tmp_path, "llama", Pack(80, batch_size=1))
    vision = {"model_type": "clip_vision_model", "hidden_size": 24, "num_hidden_layers": 1, "image_size": 32}
    config = LlavaConfig(text_config=model.config, vision_config=vision)
    with torch.device("meta"):
        llava = LlavaForConditionalGeneration(config)
    assert verdict(stream, llava) == verdict(stream, config) == ("", "")


def test_an_id_past_the_embedding_names_the_size_that_cures_it(tmp_path):
    stream, model = pair_for(tmp_path, "roberta", Pad(80, batch_size=2), vocab_size=500)
    assert crashes(stream, model)
    for given in model, model.config:
        assert "resize_token_embeddings(1000)" in verdict(stream, given)[0]
    model.resize_token_embeddings(1000, mean_resizing=False)
    assert not crashes(stream, model)
    assert verdict(stream, model) == ("", "")


@pytest.mark.parametrize(
    ("facts", "fatal"), [({}, False), ({"pad_id": 999}, True), ({"documents": [[5, 999, 6]]}, True)]
)
def test_a_special_token_past_the_embedding_is_an_error_only_if_batches_hold_it(tmp_path, facts, fatal):
    stream = make_stream(tmp_path, Pad(80, batch_size=2), CausalLM(), **facts)
    model = tiny_model("gpt2", "CausalLM", vocab_size=999, pad_token_id=None)
    assert crashes(stream, model) == fatal
    assert ["only 999 rows" in text for text in verdict(stream, model)] == [fatal, not fatal]


@pytest.mark.parametrize(("family", "wrong", "right"), [("roberta", 0, 2), ("bert", 2, 0)])
def test_another_first_position_matters_only_where_batches_have_positions(tmp_path, family, wrong, right):
    model = tiny_model(family, "MaskedLM")
    packed = make_stream(tmp_path / "a", Pack(80, batch_size=1), first_position=wrong)
    assert f"first_position={right}" in verdict(packed, model)[0]
    cured = make_stream(tmp_path / "b", packed.layout, MaskedLM(first_position=right), first_position=wrong)
    padded = make_stream(tmp_path / "c", Pad(80, batch_size=1), first_position=wrong)
    assert verdict(cured, model) == verdict(padded, model) == ("", "")


@pytest.mark.parametrize(
    ("family", "fatal"), [("roberta", True), ("bert", True), ("llama", True), ("gpt2", False)]
)
def test_another_pad_id_stops_a_model_that_would_never_learn_that_token(tmp_path, family, fatal):
    found = verdict(*pair_for(tmp_path, family, Pad(80, batch_size=2), pad_token_id=7))
    assert ["Set pad_token_id=1" in text for text in found] == [fatal, not fatal]


def test_all_problems_are_listed_at_once(tmp_path):
    config = tiny_config("roberta", vocab_size=500, max_position_embeddings=34, mask_token_id=4)
    problems = verdict(make_stream(tmp_path, Pack(80, batch_size=1)), config)[0].split("\n- ")[1:]
    wanted = ["mask id is 4", "only 500 rows", "first_position=2", "34 positions hold 32"]
    assert [words in problem for words, problem in zip(wanted, problems, strict=True)] == [True] * 4


def test_the_wrong_objective_for_a_head_is_refused(tmp_path):
    causal, decoder = pair_for(tmp_path / "a", "llama", Pad(80, batch_size=2))
    masked, encoder = pair_for(tmp_path / "b", "bert", Pad(80, batch_size=2))
    assert "learns to copy" in verdict(causal, encoder)[0]
    assert "Use CausalLM()" in verdict(masked, decoder)[0]
    assert "is_decoder=True" in verdict(causal, tiny_model("bert", "CausalLM"))[0]
    assert verdict(causal, tiny_model("bert", "CausalLM", is_decoder=True)) == ("", "")


def test_token_types_need_their_table(tmp_path):
    record = {"question": "Who?", "context": "Nobody.", "answers": {"text": ["Nobody"], "answer_start": [0]}}
    corpus = build([record], tmp_path, tokenizer=loaded("bert"), kind="qa")
    stream = TokenStream(corpus, Pad(32, batch_size=1), objective=ExtractiveQA())
    for types in 1, 2:
        model = tiny_model(
            "bert", "QuestionAnswering", vocab_size=30522, pad_token_id=0, type_vocab_size=types
        )
        assert crashes(stream, model) == ("type_vocab_size=2" in verdict(stream, model)[0]) == (types == 1)


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_wrapped_models_are_checked_like_bare_ones(tmp_path, process_group):
    stream, model = pair_for(tmp_path / "a", "gpt2", Pack(80, batch_size=1), vocab_size=500, n_positions=34)
    bare = verdict(stream, model)
    assert bare[0].count("\n") == 2
    lora = peft.get_peft_model(model, peft.LoraConfig(target_modules=["wte", "wpe"], task_type="CAUSAL_LM"))
    parallel = torch.nn.parallel.DistributedDataParallel(lora)
    for wrapped in lora, parallel, torch.compile(parallel, backend="eager"):
        assert verdict(stream, wrapped) == bare


def test_modules_of_ones_own_get_warnings_only(tmp_path):
    stream, model = pair_for(tmp_path, "gpt2", Pack(80, batch_size=1), vocab_size=500)

    class Mine(torch.nn.Module):
        def __init__(self, *parts):
            super().__init__()
            self.parts = torch.nn.ModuleList(parts)

    for part in model, torch.nn.Embedding(500, 4):
        error, doubts = verdict(stream, Mine(torch.nn.Embedding(80, 4), part))
        assert not error
        assert "only 500 rows" in doubts
    assert verdict(stream, Mine(torch.nn.Embedding(1000, 4))) == verdict(stream, Mine()) == ("", "")
    assert "not a dict" in verdict(stream, {})[0]


def test_what_cannot_be_checked_is_not_passed_in_silence(tmp_path):
    stream = make_stream(tmp_path, Pad(80, batch_size=9))
    error, doubts = verdict(stream, AutoConfig.for_model("vit"))
    assert not error
    assert "shows no embedding of tokens" in doubts
    empty = TokenStream(tmp_path, stream.layout, objective=None, drop_last=True)
    assert "drop_last=True leaves no step" in verdict(empty, tiny_config("bert"))[0]


def test_a_check_changes_neither_the_model_nor_the_random_state(tmp_path):
    stream, model = pair_for(tmp_path, "roberta", Pack(80, batch_size=1))
    before = copy.deepcopy(model.train()), torch.get_rng_state()
    stream.check(model)
    assert torch.equal(torch.get_rng_state(), before[1])
    torch.testing.assert_close(model.state_dict(), before[0].state_dict(), atol=0, rtol=0)
    assert (model.training, model.config) == (True, before[0].config)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Corpora of real tokenizers."""
    folder = tmp_path_factory.mktemp("real")
    return {name: build(LINES, folder / name, tokenizer=loaded(name)).url for name in ("roberta", "bert")}


def test_another_tokenizer_stops_only_a_model_that_was_trained_with_it(real, tmp_path):
    tiny_model("bert", "MaskedLM", vocab_size=50265, pad_token_id=0).save_pretrained(tmp_path)
    stream = TokenStream(real["bert"], Pad(64, batch_size=2), objective=MaskedLM())
    error, doubts = verdict(stream, tmp_path)
    assert not error
    assert "may not be the model's" in doubts
    assert "save its tokenizer" in verdict(stream, AutoModelForMaskedLM.from_pretrained(tmp_path))[0]

    loaded("roberta").save_pretrained(tmp_path)
    trained = AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert (
        "has another: id 4 is '[unused3]' in the corpus and '.' in the model" in verdict(stream, trained)[0]
    )
    trained.resize_token_embeddings(30522)
    assert "has another" in verdict(stream, copy.deepcopy(trained))[0]
    new = AutoModelForMaskedLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert ["has another" in text for text in verdict(stream, new)] == [False, True]


def test_added_tokens_do_not_make_another_tokenizer_but_another_mask_token_is_found(tmp_path):
    tiny_config("bert", vocab_size=30523, pad_token_id=0).save_pretrained(tmp_path / "model")
    loaded("bert").save_pretrained(tmp_path / "model")
    tokenizer = copy.deepcopy(loaded("bert"))
    tokenizer.add_special_tokens({"mask_token": "<hidden>"})
    corpus = build(LINES, tmp_path / "corpus", tokenizer=tokenizer)
    unlabelled, masked = (
        TokenStream(corpus, Pad(64, batch_size=2), objective=each) for each in (None, MaskedLM())
    )
    assert verdict(unlabelled, tmp_path / "model") == ("", "")
    assert "mask with id 30522, and the model's mask id is 103" in verdict(masked, tmp_path / "model")[0]


def test_the_command_needs_only_a_corpus_and_a_model(real, capsys):
    assert main(["check", real["roberta"], "--model", HUB["roberta"]]) == 0
    assert capsys.readouterr().out == f"Pad(512, batch_size=1) with MaskedLM() fits {HUB['roberta']}.\n"
    assert main(["check", real["roberta"], "--model", HUB["roberta"], "--max-len", "514"]) == 1
    assert (
        "Problem: Rows have up to 514 tokens, and the model's 514 positions hold 512"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("flags", "objective"),
    [
        (["--whole-words"], "MaskedLM(whole_words=True)"),
        (["--first-position", "2"], "MaskedLM(first_position=2)"),
        (["--objective", "None"], "None"),
    ],
)
def test_flags_adjust_the_objective_that_the_tokenizer_implies(real, capsys, flags, objective):
    assert main(["check", real["roberta"], "--model", HUB["roberta"], "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["objective"] == objective


def test_the_command_gives_json_and_takes_a_streams_file(real, tmp_path, capsys):
    config = tmp_path / "stream.toml"
    config.write_text(f'source = "{real["bert"]}"\nlayout = {{type = "Pack", seq_len = 128, batch_size = 4}}')
    assert main(["check", str(config), "--model", "distilbert/distilbert-base-uncased", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    (problem,) = result.pop("problems")
    assert "distilbert lets them attend to each other" in problem
    assert result == {
        "fits": False,
        "warnings": [],
        "model": "distilbert/distilbert-base-uncased",
        "layout": "Pack(128, batch_size=4)",
        "objective": "MaskedLM()",
    }


def test_the_command_names_a_model_that_it_cannot_load(real, tmp_path, capsys):
    assert main(["check", real["bert"], "--model", str(tmp_path)]) == 2
    assert "a folder with a config.json" in capsys.readouterr().err
    assert main(["check", real["bert"], "--model", str(tmp_path / "absent")]) == 2
    assert "There is no model at" in capsys.readouterr().err
