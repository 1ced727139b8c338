"""`for_model` finds batches under which each document has the logits that it has alone."""

import contextlib
import gc
import weakref

import pytest
import torch
import transformers

from support.batches import plains
from support.families import tiny_config, tiny_model
from support.fitted import HYBRIDS, largest_error, tiny_hybrid, write_short_documents
from support.flash import flash_attention
from support.hf_trainer import make_trainer
from support.stand_ins import hybrid_kernels
from support.training import assert_same_training, plain_loop
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, MaskedLM, Pack, TokenStream, in_input_order

PACK = Pack(48, batch_size=3)
PLAIN = {"input_ids", "position_ids", "labels", "use_cache"}
FLASH = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_short_documents(tmp_path_factory.mktemp("short"))


def stream_of(corpus, layout=PACK, objective=None, **options):
    return TokenStream(corpus, layout, objective=objective or CausalLM(), **options)


def shapes(batches):
    return {tuple((key, getattr(each, "shape", each)) for key, each in batch.items()) for batch in batches}


@pytest.mark.parametrize(
    ("family", "flash", "layout", "objective", "added", "rows"),
    [
        ("llama", False, PACK, CausalLM(), set(), 3),
        ("llama", False, PACK, CausalLM(shift=True), {"targets"}, 3),
        ("llama", True, PACK, CausalLM(), FLASH, 3),
        ("llama", True, Pack(48, batch_size=3, align=8), CausalLM(), FLASH, 3),
        ("llama", True, Concat(48, batch_size=3), CausalLM(), FLASH, 3),
        ("llama", True, Pack(48, batch_size=1), CausalLM(), set(), 1),
        ("falcon", True, PACK, CausalLM(), FLASH | {"seq_idx"}, 1),
        ("modernbert", True, PACK, MaskedLM(), FLASH, 3),
        ("mpt", False, PACK, CausalLM(), {"attention_mask"}, 3),
        ("distilbert", False, PACK, MaskedLM(), {"attention_mask"}, 3),
        ("lfm2", False, PACK, CausalLM(), FLASH | {"seq_idx"}, 3),
        ("granitemoehybrid", False, PACK, CausalLM(), FLASH | {"seq_idx"}, 3),
        ("qwen3_5_text", False, PACK, CausalLM(), FLASH | {"seq_idx"}, 1),
        ("kimi_linear", False, PACK, CausalLM(), FLASH | {"seq_idx", "cu_seqlens"}, 1),
    ],
    ids=lambda value: (
        value.describe() if hasattr(value, "describe") else value if type(value) is not set else ""
    ),
)
def test_each_document_has_the_logits_that_it_has_alone(
    corpus, family, flash, layout, objective, added, rows
):
    head = "CausalLM" if objective.causal else "MaskedLM"
    model = tiny_hybrid(family) if family in HYBRIDS else tiny_model(family, head)
    stream = stream_of(corpus, layout, objective)
    with hybrid_kernels(), flash_attention(model) if flash else contextlib.nullcontext():
        fitted = stream.for_model(model)
        batches = list(fitted)
        assert (batches[0].keys() - PLAIN, len(batches[0]["input_ids"])) == (added, rows)
        assert max(largest_error(model, batch) for batch in (batches[0], batches[-1])) < 1e-4
    assert len(shapes(batches)) == 1 and len(batches) == len(fitted) == len(stream)
    assert [each["input_ids"].flatten().tolist() for each in batches] == [
        each["input_ids"].flatten().tolist() for each in stream
    ]


def test_a_flat_rows_attributes_describe_that_row(corpus):
    model = tiny_hybrid("qwen3_5_text")
    halves = corpus.split(0.5)
    with hybrid_kernels():
        flat, usual = stream_of(halves).for_model(model).batch_at(2), stream_of(halves).batch_at(2)
        assert model(**flat).loss.item() == pytest.approx(
            torch.nn.functional.cross_entropy(model(**flat).logits[0, :-1], flat["labels"][0, 1:]).item()
        )
    assert not flat.pieces.row.any()
    assert flat.pieces.column.tolist() == (usual.pieces.row * 48 + usual.pieces.column).tolist()
    assert flat.source_ids.equal(usual.source_ids.view(1, -1))
    assert flat.num_labels == usual.num_labels == (flat["labels"][0, 1:] != -100).sum()


def test_forks_workers_maps_and_states_keep_the_form_without_the_model(corpus, forkserver):
    model = tiny_model("mpt", "CausalLM")
    fitted, alive = stream_of(corpus).for_model(model), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None

    def forked(stream):
        return stream.fork(2, layout=Bucket(48, batch_size=3)).fork(4, layout=Pack(64, batch_size=2))

    seen = []
    stream = forked(fitted.map(lambda batch: seen.append(set(batch))))
    loader, plain = stream.loader(2, multiprocessing_context=forkserver), forked(stream_of(corpus)).loader()
    batches = list(loader.steps(6))
    assert [each["attention_mask"].ndim for each in batches] == [4, 4, 2, 2, 4, 4] and seen[0] == PLAIN
    assert largest_error(tiny_model("mpt", "CausalLM"), batches[5]) < 1e-4
    assert plains(plain.steps(6))[2:4] == plains(batches[2:4]) and plain.state_dict() == loader.state_dict()


def test_a_compiled_model_is_compiled_once(corpus):
    model, graphs = tiny_model("mpt", "CausalLM"), []
    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False
    )
    losses = [compiled(**batch).loss for batch in stream_of(corpus).for_model(compiled).loader().steps(6)]
    assert len(graphs) == 1 and all(loss.isfinite() for loss in losses)


def test_a_mask_is_not_taken_where_it_would_undo_a_sliding_window(corpus):
    config = tiny_config("modernbert", local_attention=16)
    with pytest.raises(UsageError, match="Use Bucket or Pad"):
        stream_of(corpus, objective=MaskedLM()).for_model(config)
    model = tiny_model("modernbert", "MaskedLM", local_attention=128)
    assert largest_error(model, stream_of(corpus, objective=MaskedLM()).for_model(model).batch_at(0)) < 1e-4


def test_a_model_for_which_nothing_works_is_refused_with_a_layout_that_does(corpus):
    model = tiny_model("bloom", "CausalLM")
    with pytest.raises(UsageError, match="Use Bucket or Pad") as raised:
        stream_of(corpus).for_model(model)
    assert "for_model" not in str(raised.value)
    assert (
        largest_error(model, stream_of(corpus, Bucket(48, batch_size=3)).for_model(model).batch_at(0)) < 1e-4
    )
    padded = stream_of(corpus, Bucket(48, batch_size=3)).for_model(model)
    with pytest.raises(UsageError, match="No packed batch was found"):
        padded.fork(2, layout=PACK)


@pytest.mark.parametrize(
    ("family", "package"), [("lfm2", "causal-conv1d"), ("qwen3_5_text", "causal-conv1d")]
)
def test_a_missing_kernel_package_is_named(corpus, family, package):
    with pytest.raises(UsageError, match=f"pip install .*{package}"):
        stream_of(corpus).for_model(tiny_hybrid(family))


def test_missing_flash_attention_is_named(corpus):
    config = tiny_config("llama")
    config._attn_implementation = "flash_attention_2"
    with pytest.raises(UsageError, match="pip install flash-attn"):
        stream_of(corpus).for_model(config)


def test_a_mask_that_is_too_large_for_memory_is_refused(corpus):
    config = transformers.MptConfig(n_layers=1, max_seq_len=1 << 19)
    with pytest.raises(UsageError, match=r"takes 1,099\.5 GB .* Use shorter rows, or Bucket"):
        stream_of(corpus, Pack(1 << 19, batch_size=1)).for_model(config)


def test_a_function_that_reshapes_the_batch_is_refused_where_keys_must_follow_it(corpus):
    fitted = stream_of(corpus).for_model(tiny_model("mpt", "CausalLM"))
    with pytest.raises(UsageError, match="Do that in your loop"):
        fitted.map(lambda batch: {"input_ids": batch["input_ids"][:1]}).batch_at(0)


@pytest.mark.parametrize("family", ["mpt", "lfm2"])
def test_the_check_and_the_guard_name_for_model_and_pass_its_batches(corpus, family):
    def make():
        return tiny_hybrid(family) if family in HYBRIDS else tiny_model(family, "CausalLM")

    model = make()
    with hybrid_kernels():
        for use in (lambda stream: stream.check(model), lambda stream: model(**stream.batch_at(0))):
            with pytest.raises(UsageError, match=r"stream\.for_model\(model\)"):
                use(stream_of(corpus))
        fitted = stream_of(corpus).for_model(model.config)
        assert model(**fitted.batch_at(0)).loss.isfinite()
        fitted.check(make())


@pytest.mark.parametrize("family", ["mpt", "qwen3_5_text"])
def test_the_trainer_trains_and_predicts_on_the_batches_of_for_model(corpus, tmp_path, family):
    def make():
        return tiny_hybrid(family) if family in HYBRIDS else tiny_model(family, "CausalLM")

    few, reference = corpus.select(documents=range(24)), make()
    with hybrid_kernels():
        expected = plain_loop(reference, stream_of(few).for_model(reference), 1, 2)
        trainer = make_trainer(tmp_path, make(), stream_of(few), gradient_accumulation_steps=2)
        assert_same_training(trainer.run(), expected)
        stream = stream_of(few, shuffle=False)
        results = in_input_order(stream, trainer.predict(stream))
        for result, ids in zip(results, few, strict=True):
            alone = trainer.model(torch.tensor(ids.tolist())[None]).logits[0].detach()
            torch.testing.assert_close(torch.as_tensor(result.value), alone, atol=1e-3, rtol=0)
