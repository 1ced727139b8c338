"""`make test-gpu`: what only a GPU can show. It downloads nothing, and skips what lacks its package."""

import importlib.util
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

from support.batches import plains
from support.families import tiny_model
from support.fitted import largest_error, tiny_hybrid, write_short_documents
from support.flash import flash_attention, torch_varlen
from support.scripts import run_example
from support.training import gradients_of_updates
from tokenfeed.stream import CausalLM, Pack, TokenStream

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} is not installed")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_short_documents(tmp_path_factory.mktemp("short"))


@pytest.fixture
def stream(corpus):
    return TokenStream(corpus, Pack(128, batch_size=2), objective=CausalLM())


def assert_packs(stream, model, key, most_error):
    """The batches of `for_model` have `key`, give each document its own logits, and can be trained on."""
    batch = next(iter(stream.for_model(model).loader(device="cuda")))
    assert key in batch
    assert largest_error(model.train(), batch) < most_error
    model(**batch).loss.backward()
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.grad is not None)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("mapped", [False, True])
def test_batches_arrive_on_the_device_and_outlive_the_work_that_is_queued_on_them(corpus, workers, mapped):
    stream = TokenStream(corpus, Pack(16, batch_size=2), objective=CausalLM())
    expected, busy, copies = plains(stream), torch.randn(4096, 4096, device="cuda"), []
    stream = stream.map(lambda batch: None) if mapped else stream
    for batch in stream.loader(workers, device="cuda"):
        # The copy below runs long after the loop has let go of the batch.
        busy @ busy
        copies.append(batch["input_ids"].clone())
        assert batch["labels"].is_cuda and batch.piece_ids.is_cuda
        time.sleep(0.001)
    assert [each.tolist() for each in copies] == [each["input_ids"] for each in expected]


def test_pinned_batches(stream):
    assert all(batch["input_ids"].is_pinned() for batch in stream.loader(pin_memory=True))


@needs("flash_attn")
def test_flash_attention(stream):
    model = tiny_model("llama", "CausalLM", hidden_size=64).to("cuda", torch.float16)
    model.set_attn_implementation("flash_attention_2")
    assert_packs(stream, model, "cu_seq_lens_q", 1e-2)


@needs("torch.nn.attention.varlen")
def test_the_flash_kernel_of_torch_inside_transformers(stream):
    with flash_attention(
        tiny_model("llama", "CausalLM", hidden_size=64).to("cuda", torch.float16), torch_varlen
    ) as model:
        assert_packs(stream, model, "cu_seq_lens_q", 1e-2)


def test_a_mask_of_four_dimensions(stream):
    assert_packs(stream, tiny_model("mpt", "CausalLM").cuda(), "attention_mask", 1e-4)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("lfm2", marks=needs("causal_conv1d")),
        pytest.param("granitemoehybrid", marks=needs("causal_conv1d", "mamba_ssm")),
        pytest.param("qwen3_5_text", marks=needs("causal_conv1d", "fla")),
    ],
)
def test_a_hybrid_with_its_own_kernels(stream, family):
    assert_packs(stream, tiny_hybrid(family).cuda(), "seq_idx", 2e-2)


def test_flex_attention_gives_the_outputs_and_gradients_of_the_dense_mask(corpus):
    attend = torch.compile(flex_attention, dynamic=False)
    for batch in TokenStream(corpus, Pack(600, batch_size=2), objective=CausalLM()).loader(device="cuda"):
        inputs = torch.randn(3, 2, 2, 600, 32, device="cuda", requires_grad=True)
        outputs = (
            attend(*inputs, block_mask=batch.block_mask()),
            scaled_dot_product_attention(*inputs, batch.attention_mask()),
        )
        gradients = [torch.autograd.grad(each.square().sum(), inputs)[0] for each in outputs]
        torch.testing.assert_close(*outputs, atol=1e-2, rtol=0)
        torch.testing.assert_close(*gradients, atol=5e-2, rtol=0)


def test_the_example_learns_alike_with_each_mask(corpus):
    flags = corpus.url, "--seq-len=256", "--batch-size=2", "--width=64", "--layers=1", "--steps=30"
    outputs = (run_example("own_attention", *flags, f"--mask={mask}") for mask in ("sdpa", "flex"))
    dense, flex = ([float(line.split()[-1]) for line in output.splitlines()] for output in outputs)
    assert flex == pytest.approx(dense, abs=0.02) and flex[-1] < flex[0] - 0.5


def test_updates_count_their_labels_over_nccl(stream):
    model = tiny_model("llama", "CausalLM").cuda()
    expected = gradients_of_updates(model, stream.loader(device="cuda").updates(3))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        stream.set_epoch(0)
        updates = stream.loader(device="cuda").updates(3, group=dist.group.WORLD)
        torch.testing.assert_close(gradients_of_updates(DistributedDataParallel(model), updates), expected)
    finally:
        dist.destroy_process_group()
