"""What differs on transformers 4.57. also.txt lists tests that must pass there unchanged."""

import pytest
import transformers

from support.checking import leak, pair_for, verdict
from support.flash import flash_attention
from support.manual import run_page
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Pack, TokenStream, adapters


def test_this_is_the_old_version():
    assert transformers.__version__.startswith("4.57.")


@pytest.mark.parametrize("name", ["TokenStreamTrainer", "TokenStreamMixin"])
def test_the_trainer_says_what_to_install(name):
    with pytest.raises(ImportError, match=r"this is 4\.57.*pip install 'transformers>=5\.25'"):
        getattr(adapters, name)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "modernbert", "albert", "mpnet", "opt"])
def test_packing_is_refused_for_models_that_mix_documents_here(tmp_path, family):
    stream, model = pair_for(tmp_path, family, Pack(80, batch_size=1))
    batches = list(stream)
    if family != "opt":
        # These encoders raise on the key. Without it they run, which shows what they attend to.
        for batch in batches:
            del batch["use_cache"]
    assert leak(batches, model)
    for given in model, model.config:
        error, doubts = verdict(stream, given)
        assert f"{family} lets them attend to each other (transformers 4.57" in error
        assert "Use Bucket or Pad" in error
        assert doubts == ""
    padded = pair_for(tmp_path / "padded", family, Bucket(80, batch_size=2))[0]
    assert verdict(padded, model) == ("", "")
    assert all(model(**batch).loss.isfinite() for batch in padded)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packing_is_accepted_for_decoders_that_keep_documents_apart(tmp_path, family):
    stream, model = pair_for(tmp_path, family, Pack(80, batch_size=1))
    assert not leak(stream, model)
    assert verdict(stream, model) == verdict(stream, model.config) == ("", "")


def test_flash_attention_needs_its_keys_for_several_rows(tmp_path):
    stream, model = pair_for(tmp_path, "llama", Pack(24, batch_size=3))
    keyed = TokenStream(tmp_path, stream.layout, objective=CausalLM(flash_keys=True))
    with flash_attention(model):
        assert leak(stream, model)
        with pytest.raises(UsageError, match="flash_keys=True"):
            model(**TokenStream(tmp_path, stream.layout, objective=CausalLM()).batch_at(0))
        assert "flash_keys=True" in verdict(stream, model)[0]
        assert not leak(keyed, model)
        assert verdict(keyed, model) == ("", "")


def test_the_readme_runs(example_folder):
    assert run_page("../README.md")["state"]["position"] == 3
