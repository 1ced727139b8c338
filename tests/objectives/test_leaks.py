"""Set-ups in which packed documents can see each other. Each verdict is compared with the real model."""

import peft
import pytest
import torch
import transformers

from support.checking import DOCUMENTS, leak, make_stream, pair_for, verdict
from support.families import tiny_model
from support.flash import flash_attention
from tokenfeed.stream import Bucket, CausalLM, Concat, MaskedLM, Pack, Pad, TokenStream

FINE = ("", "")


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, Pack(24, batch_size=rows)) for family in ("llama", "roberta") for rows in (1, 3)]
    + [("llama", Concat(24, batch_size=3))],
    ids=str,
)
def test_flash_attention_needs_its_keys_for_several_rows(tmp_path, family, layout):
    stream, model = pair_for(tmp_path, family, layout)
    keyed = TokenStream(tmp_path, layout, objective=type(stream.objective)(flash_keys=True, flash_pad_to=8))
    with flash_attention(model):
        assert leak(stream, model) == (layout.batch_size > 1)
        error, doubts = verdict(stream, model)
        assert ("flash_keys=True" in error, bool(error), doubts) == (*[layout.batch_size > 1] * 2, "")
        assert not leak(keyed, model)
        assert verdict(keyed, model) == FINE


def test_flash_keys_change_no_mask(tmp_path):
    plain = make_stream(tmp_path, Pack(24, batch_size=3))
    keyed = TokenStream(tmp_path, plain.layout, objective=MaskedLM(flash_keys=True), shuffle=False)
    for old, new in zip(plain, keyed, strict=True):
        assert all(torch.equal(old[key], new[key]) for key in ("input_ids", "position_ids", "labels"))


def test_flash_attention_is_refused_after_a_ramp_that_starts_at_one_row(tmp_path):
    stream, model = pair_for(tmp_path, "llama", Pack(24, batch_size=1))
    ramped = stream.fork(1, layout=Pack(24, batch_size=2))
    with flash_attention(model):
        assert (leak(stream, model), verdict(stream, model)) == (False, FINE)
        assert "From position 1 of epoch 0: With flash attention" in verdict(ramped, model)[0]


def test_flash_attention_with_keys_cures_an_encoder_that_mixes_documents_without_it(tmp_path):
    _, model = pair_for(tmp_path, "modernbert", Pack(24, batch_size=3))
    stream = TokenStream(
        tmp_path, Pack(24, batch_size=3), objective=MaskedLM(flash_keys=True), check_model=False
    )
    assert leak(stream, model)
    assert "flash attention" in verdict(stream, model)[0]
    with flash_attention(model):
        assert not leak(stream, model)
        assert verdict(stream, model) == FINE


def test_a_model_that_drops_the_flash_keys_is_refused(tmp_path):
    stream = make_stream(tmp_path, Pack(24, batch_size=3), CausalLM(flash_keys=True))
    model = tiny_model("falcon", "CausalLM")
    assert verdict(stream, model) == FINE
    with flash_attention(model):
        assert leak(stream, model)
        assert "without flash attention" in verdict(stream, model)[0]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_shifted_targets_need_a_model_without_a_cache(tmp_path, family):
    stream = make_stream(tmp_path, Pack(24, batch_size=3), CausalLM(shift=True))
    model = tiny_model(family, "CausalLM")
    assert leak(stream, model)
    assert "config.use_cache = False" in verdict(stream, model)[0]
    model.config.use_cache = False
    assert not leak(stream, model)
    assert verdict(stream, model) == FINE


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig, peft.PromptEncoderConfig])
def test_virtual_tokens_are_refused_with_packing_and_take_up_positions(tmp_path, kind):
    stream, model = pair_for(tmp_path, "gpt2", Pack(24, batch_size=3), n_positions=36)
    model = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    assert leak(stream, model)
    assert "virtual tokens" in verdict(stream, model)[0]
    fits, too_long = (TokenStream(tmp_path, Pad(n, batch_size=4), objective=CausalLM()) for n in (32, 33))
    assert not leak(fits, model)
    assert verdict(fits, model) == FINE
    with pytest.raises(IndexError):
        leak(too_long, model)
    assert "max_len=32" in verdict(too_long, model)[0]


@pytest.mark.parametrize("last", ["conv", "full_attention"])
def test_a_convolution_is_found_in_the_last_of_many_layers(tmp_path, last):
    stream = make_stream(tmp_path, Pack(24, batch_size=3), CausalLM())
    layers = {"num_hidden_layers": 9, "layer_types": ["full_attention"] * 8 + [last]}
    model = tiny_model("lfm2", "CausalLM", **layers)
    assert leak(stream, model) == bool(verdict(stream, model)[0]) == (last == "conv")
    keyed = TokenStream(tmp_path, stream.layout, objective=CausalLM(flash_keys=True), check_model=False)
    with flash_attention(model):
        assert leak(keyed, model) == bool(verdict(keyed, model)[0]) == (last == "conv")


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["granitemoehybrid", "bamba", "zamba2", "qwen2_5_vl"])
def test_full_size_configs_of_hybrids_and_vision_models_are_refused(tmp_path, family):
    stream = make_stream(tmp_path, Pack(24, batch_size=3), CausalLM())
    assert "lets them attend to each other" in verdict(stream, transformers.AutoConfig.for_model(family))[0]


def test_a_vision_language_model_keeps_documents_apart_only_with_flash_keys(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    text = sizes | {"num_key_value_heads": 1, "vocab_size": 1000, "rope_parameters": rope, "pad_token_id": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text["initializer_range"] = 0.3
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
    stream = make_stream(tmp_path, Pack(24, batch_size=1), CausalLM())
    keyed = TokenStream(tmp_path, stream.layout, objective=CausalLM(flash_keys=True))
    assert leak(stream, model)
    assert "flash attention" in verdict(stream, model)[0]
    with flash_attention(model):
        assert (leak(stream, model), leak(keyed, model)) == (True, False)
        assert "flash_keys=True" in verdict(stream, model)[0]
        assert verdict(keyed, model) == FINE


def test_causal_labels_are_refused_for_an_encoder_decoder_but_not_for_its_decoder(tmp_path):
    stream = make_stream(tmp_path, Bucket(80, batch_size=1), CausalLM())
    t5 = tiny_model("t5", "Seq2SeqLM", d_ff=16, d_kv=8, decoder_start_token_id=1)
    batch = stream.batch_at(0)
    other = batch | {"input_ids": batch["input_ids"].clone()}
    other["input_ids"][0, len(DOCUMENTS[0]) - 1] += 1
    # The first prediction already depends on a later token.
    assert not torch.allclose(t5(**batch).logits[0, 0], t5(**other).logits[0, 0])
    for given in t5, t5.config, peft.get_peft_model(t5, peft.LoraConfig(task_type="SEQ_2_SEQ_LM")):
        assert "encoder sees the tokens" in verdict(stream, given)[0]
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    assert verdict(stream, tiny_model("bart", "CausalLM", **sizes)) == FINE


def test_an_unknown_attention_function_is_refused(tmp_path):
    stream, model = pair_for(tmp_path, "llama", Pack(24, batch_size=3))
    transformers.AttentionInterface.register("mine", transformers.AttentionInterface()["sdpa"])
    model.set_attn_implementation("mine")
    assert leak(stream, model)
    assert "could not be confirmed" in verdict(stream, model)[0]
