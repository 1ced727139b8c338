"""`model(**batch)` is right as it stands, with real tiny models."""

import pytest
import torch
import transformers

from support.batches import rank_streams
from support.corpora import VOCABULARY, make_documents, varied_lengths, write_corpus
from tokenfeed.stream import Bucket, CausalLM, Concat, Pack, Pad, TokenStream


def tiny(family, attention="sdpa"):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    extra = {"intermediate_size": 64} if family == "llama" else {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes, **extra)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("small"), make_documents(varied_lengths(23, 40)))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("layout", "flash_keys"),
    [
        (Pack(48, batch_size=3), False),
        (Pack(48, batch_size=3), True),
        (Pack(48, batch_size=3, align=8), False),
        (Concat(48, batch_size=3), False),
        (Bucket(48, batch_size=5), False),
        (Pad(48, batch_size=5, padding_side="left"), False),
    ],
    ids=str,
)
@torch.no_grad()
def test_each_piece_has_the_logits_and_loss_that_it_has_alone(small, family, attention, layout, flash_keys):
    model = tiny(family, attention)
    for batch in TokenStream(small, layout, objective=CausalLM(flash_keys=flash_keys)):
        output, total = model(**batch), 0
        for row, column, _, document, offset, length in batch.pieces.tolist():
            ids = torch.tensor(small[document][offset : offset + length].tolist())
            alone = model(ids[None]).logits[0]
            torch.testing.assert_close(output.logits[row, column : column + length], alone, atol=1e-4, rtol=0)
            total += torch.nn.functional.cross_entropy(alone[:-1], ids[1:], reduction="sum")
        torch.testing.assert_close(output.loss, total / batch.num_labels)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_a_mask_would_let_packed_documents_attend_across(small, family):
    model, batch = tiny(family), next(iter(TokenStream(small, Concat(48, batch_size=3), check_model=False)))
    masked = model(**batch, attention_mask=torch.ones_like(batch["input_ids"]))
    assert (masked.logits - model(**batch).logits).abs().max() > 0.1


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("layout", [Pack(48, batch_size=2), Pad(48, batch_size=2)], ids=str)
def test_a_filler_gives_zero_loss_and_zero_gradients(tmp_path, family, layout):
    [filler] = rank_streams(write_corpus(tmp_path, make_documents([9])), layout, 2)[1]
    model = tiny(family)
    loss = model(**filler).loss
    loss.backward()
    assert (len(filler.pieces), loss.item()) == (0, 0)
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("objective", [CausalLM(), CausalLM(flash_keys=True, flash_pad_to=32)], ids=str)
def test_a_compiled_model_runs_a_pack_epoch_in_one_graph(small, objective):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = tiny("llama")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
    batches = list(TokenStream(small, Pack(48, batch_size=2), objective=objective))
    for batch in batches:
        torch.testing.assert_close(compiled(**batch).loss, model(**batch).loss)
    assert len(graphs) == 1 < len({len(batch.pieces) for batch in batches})
