"""`stream.check` knows what the heads for classes and tags need."""

import pytest
import torch
import transformers

from support.checking import verdict
from support.families import tiny_config, tiny_model
from support.labelled import make, with_labels
from tokenfeed.stream import Pack, Pad, TokenStream

HEAD = "SequenceClassification"


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    corpora = {
        "single": make(with_labels("neg", "mid", "pos"), folder / "single"),
        "numbered": make(with_labels(0, 1, 2), folder / "numbered"),
        "multi": make(with_labels(["a"], ["b", "c"]), folder / "multi"),
        "regression": make(with_labels(0.5), folder / "regression", regression=True),
        "tags": make(with_labels("O B", "I O"), folder / "tags", kind="tag"),
    }
    layouts = {
        "left": Pad(16, batch_size=3, padding_side="left"),
        "fixed": Pad(16, batch_size=4, pad_to_multiple_of=16),
    }
    found = {name: TokenStream(corpus, Pad(16, batch_size=3)) for name, corpus in corpora.items()}
    found |= {name: TokenStream(corpora["single"], layout) for name, layout in layouts.items()}
    return found | {"packed": TokenStream(corpora["tags"], Pack(16, batch_size=1))}


def named(*names):
    return {"id2label": dict(enumerate(names))}


@pytest.mark.parametrize(
    ("stream", "family", "head", "settings", "error", "warning"),
    [
        ("single", "bert", HEAD, {}, "", ""),
        ("single", "bert", HEAD, named("MID", "NEG", "POS"), "", ""),
        ("single", "bert", HEAD, named("mid", "neg", "pos", "rare"), "", ""),
        ("numbered", "bert", HEAD, named("neg", "mid", "pos"), "", ""),
        ("single", "bert", HEAD, {"num_labels": 2}, "num_labels=3", ""),
        ("single", "bert", HEAD, {"num_labels": 4}, "num_labels=3", ""),
        ("single", "bert", HEAD, named("neg", "mid", "pos"), "Class 0 is 'mid' in the corpus, and 'neg'", ""),
        ("single", "bert", HEAD, named("x", "y", "z"), "", "Class 0 is 'mid' in the corpus, and 'x'"),
        ("single", "bert", HEAD, {"problem_type": "regression"}, "'single_label_classification'", ""),
        ("multi", "bert", HEAD, {}, "", ""),
        ("multi", "bert", HEAD, {"problem_type": "single_label_classification"}, "'multi_label_", ""),
        ("regression", "bert", HEAD, {"num_labels": 1}, "", ""),
        ("regression", "bert", HEAD, {}, "num_labels=1", ""),
        ("single", "bert", "MaskedLM", {}, "AutoModelForSequenceClassification", ""),
        ("single", "gpt2", HEAD, {}, "", ""),
        ("single", "gpt2", HEAD, {"pad_token_id": None}, "Load it with pad_token_id=0", ""),
        ("left", "gpt2", HEAD, {}, "", ""),
        ("left", "bert", HEAD, {}, "Leave out `padding_side`", ""),
        ("fixed", "bert", HEAD, {}, "", ""),
        ("tags", "bert", "TokenClassification", {}, "", ""),
        ("packed", "bert", "TokenClassification", {}, "", ""),
        ("packed", "distilbert", "TokenClassification", {}, "attend to each other", ""),
        ("tags", "bert", "TokenClassification", named("O", "B", "I"), "Class 0 is 'B'", ""),
        ("tags", "bert", HEAD, {}, "AutoModelForTokenClassification", ""),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_its_cure(
    streams, stream, family, head, settings, error, warning
):
    usual = {"pad_token_id": 0} | ({} if "id2label" in settings else {"num_labels": 3})
    model = tiny_model(family, head, **usual | settings)
    for found, wanted in zip(verdict(streams[stream], model), (error, warning), strict=True):
        assert wanted in found if wanted else not found
    if not error:
        assert torch.isfinite(model(**streams[stream].batch_at(0)).loss)


def test_a_checkpoint_without_a_head_gets_only_advice_on_its_size(streams):
    error, warning = verdict(
        streams["single"], tiny_config("bert", pad_token_id=0, architectures=["BertForMaskedLM"])
    )
    assert not error and "num_labels=3" in warning
    assert "num_labels=3" in verdict(streams["single"], tiny_config("bert", pad_token_id=0))[0]


@pytest.mark.parametrize(("head", "kind"), [(HEAD, "classify"), ("TokenClassification", "tag")])
def test_a_corpus_that_was_built_as_plain_text_is_told_its_kind(tmp_path, head, kind):
    stream = TokenStream(make(with_labels("a"), tmp_path / "out", kind="text"), Pad(16, batch_size=1))
    error, warning = verdict(stream, tiny_model("bert", head, pad_token_id=0))
    assert f'Build with kind="{kind}"' in error and not warning


def test_xlnet_needs_padding_on_the_left_and_a_third_token_type(streams):
    config = transformers.XLNetConfig(d_model=8, n_layer=1, n_head=2, d_inner=8, pad_token_id=0, num_labels=3)
    assert "reads a row at its last cell" in verdict(streams["single"], config)[0]
    assert "token type 2" in verdict(streams["left"], config)[0]

    def mark_cls(batch):
        batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
        batch["token_type_ids"][:, -1] = 2

    assert verdict(streams["left"].map(mark_cls), config)[0] == ""


def test_a_head_that_reads_the_eos_takes_a_filler_and_is_refused_for_one_shape(tmp_path, streams):
    corpus = make(with_labels("a", "b"), tmp_path / "out", "bert").select(documents=[0])
    sizes = {
        "d_model": 8,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = transformers.BartConfig(**sizes, **heads, num_labels=2, pad_token_id=0, eos_token_id=102)
    batches = [
        next(iter(TokenStream(corpus, Pad(16, batch_size=2), dp_rank=at, dp_world_size=2))) for at in (0, 1)
    ]
    (filler,) = (batch for batch in batches if not len(batch.pieces))
    del filler["token_type_ids"]
    assert transformers.BartForSequenceClassification(config)(**filler).loss == 0
    assert "Leave out `pad_to_multiple_of`" in verdict(streams["fixed"], config)[0]
