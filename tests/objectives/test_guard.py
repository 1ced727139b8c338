"""A loop that never calls `check` is stopped before `backward` if its batches do not fit the model."""

import copy
import gc
import itertools
import subprocess
import sys

import peft
import pytest
import torch
from torch.nn.modules import module as hooks
from torch.utils.data import DataLoader
from transformers import AutoModelForMaskedLM

from support.corpora import make_documents, write_corpus
from support.families import tiny_model
from support.flash import flash_attention
from support.vocabularies import CODE, loaded
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, MaskedLM, Pack, Pad, TokenStream
from tokenfeed.tools import build

PACK = Pack(24, batch_size=2)
LEAK = "attend to each other"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    documents = [[2 + id_ % 990 for id_ in ids] for ids in make_documents([5, 9, 7] * 60)]
    return write_corpus(tmp_path_factory.mktemp("guarded"), documents, pad_id=1, special_ids=(0, 1))


@pytest.fixture
def stream(corpus):
    return TokenStream(corpus, PACK)


def decoder(family, **settings):
    return tiny_model(family, "CausalLM", **settings)


def t5():
    return tiny_model("t5", "Seq2SeqLM", d_ff=16, d_kv=8, decoder_start_token_id=1)


def train(model, batches, steps=1, **changes):
    """The usual loop, which copies each tensor, as moving it to a GPU does."""
    for batch in itertools.islice(batches, steps):
        copies = {key: each.clone() if torch.is_tensor(each) else each for key, each in batch.items()}
        model(**copies | changes).logits.sum().backward()


def block_mask(batch):
    documents = (batch["position_ids"] == 0).cumsum(1)
    allowed = (documents[:, :, None] == documents[:, None, :]).tril()
    return ~allowed[:, None] * torch.finfo(torch.float32).min


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_that_mixes_documents_is_refused_before_backward_until_the_advice_is_taken(corpus, family):
    model, stream = decoder(family), TokenStream(corpus, PACK)
    for _ in range(6):
        with pytest.raises(UsageError, match=f"{family} lets them {LEAK}(.|\n)*check_model=False"):
            train(model, [stream.batch_at(0)])
    assert all(each.grad is None for each in model.parameters())
    train(model, TokenStream(corpus, Bucket(24, batch_size=2)))
    train(model, TokenStream(corpus, PACK, check_model=False).fork(1, seed=1), 3)


@pytest.mark.parametrize(
    "batches",
    [
        lambda stream: stream,
        lambda stream: stream.loader(),
        lambda stream: stream.loader(1),
        lambda stream: DataLoader(stream, batch_size=None, num_workers=1),
        lambda stream: list(stream.loader()),
        lambda stream: [stream.batch_at(7)],
        lambda stream: stream.map(dict).loader(),
        lambda stream: copy.deepcopy(stream),
        lambda stream: [dict(next(iter(stream.fork(3, seed=1))))],
    ],
    ids=["bare", "loader", "workers", "DataLoader", "list", "batch_at", "map", "copy", "freed stream"],
)
def test_batches_are_known_however_they_come(stream, batches):
    with pytest.raises(UsageError, match=LEAK):
        train(decoder("bloom"), batches(stream))


class Mine(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        return self.model(**batch)


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        Mine,
        lambda model: peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        compiled_in_place,
    ],
    ids=["own module", "LoRA", "torch.compile", "model.compile"],
)
def test_wrapped_and_compiled_models_are_judged(stream, wrap):
    with pytest.raises(UsageError, match="position_ids"):
        train(wrap(decoder("llama", num_hidden_layers=1)), stream, position_ids=None)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning_is_refused_though_its_model_never_sees_the_ids(stream):
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    with pytest.raises(UsageError, match="virtual tokens"):
        train(peft.get_peft_model(decoder("llama"), tuning), stream)


def test_a_compiled_model_is_compiled_once_and_gives_no_warning(stream, recwarn):
    graphs = []
    net = torch.nn.Sequential(torch.nn.Embedding(1000, 4), torch.nn.Linear(4, 4))
    model = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for batch in stream.loader().steps(8):
        model(batch["input_ids"])
    assert len(graphs) == 1
    assert not [each for each in recwarn if "hook" in str(each.message)]


def test_a_model_inside_a_compiled_function_does_not_break_its_graph(stream):
    table = torch.nn.Embedding(1000, 4)
    step = torch.compile(lambda ids: table(ids).sum(), backend="eager", fullgraph=True)
    ids = stream.batch_at(0)["input_ids"]
    assert step(ids) == table.weight[ids].sum()


def test_a_teacher_is_judged_beside_its_student_which_alone_was_checked(stream):
    student, teacher = decoder("llama"), decoder("bloom")
    stream.check(student)
    stream.check(student.config)
    batches = iter(stream)
    train(student, batches, 2)
    with torch.no_grad(), pytest.raises(UsageError, match=f"bloom lets them {LEAK}"):
        teacher(**next(batches))


def test_only_a_check_of_the_same_model_turns_it_off(stream):
    checked, other = decoder("llama"), decoder("llama")
    stream.check(checked)
    stream.check(Mine(other))
    batch = stream.batch_at(0)
    train(checked, [batch], use_cache=True)
    with pytest.raises(UsageError, match="with a cache"):
        train(other, [batch], use_cache=True)


def test_a_use_cache_of_the_users_own_counts(corpus):
    model, stream = decoder("llama"), TokenStream(corpus, PACK, objective=CausalLM(shift=True))
    batch = stream.batch_at(0)
    with pytest.raises(UsageError, match="use_cache=False"):
        model(batch["input_ids"], position_ids=batch["position_ids"])
    model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)


@pytest.mark.parametrize("family", ["mpt", "llama"])
def test_a_mask_of_the_users_own_counts_if_it_keeps_documents_apart(stream, family):
    model, batch = decoder(family), stream.batch_at(0)
    causal = block_mask({"position_ids": torch.arange(24).expand(2, -1)})
    for useless in torch.ones(2, 24, dtype=torch.long), causal:
        with pytest.raises(UsageError, match="under the attention_mask that it got"):
            model(**batch, attention_mask=useless)
    logits = model(**batch, attention_mask=block_mask(batch)).logits
    row, column, _, _, _, length = batch.pieces[1]
    alone = model(batch["input_ids"][None, row, column : column + length]).logits
    torch.testing.assert_close(logits[row, column : column + length], alone[0], atol=1e-4, rtol=0)


def test_a_mask_that_a_map_adds_counts_in_check_too(stream):
    masked = stream.map(lambda batch: batch | {"attention_mask": block_mask(batch)})
    masked.fork(3, layout=Pack(24, batch_size=1)).check(decoder("mpt"))
    with pytest.raises(UsageError, match="position_ids"):
        stream.map(lambda batch: {"input_ids": batch["input_ids"]}).check(decoder("llama"))


def test_flash_attention_is_refused_without_its_keys_also_for_a_later_fork(corpus, stream):
    one_row = TokenStream(corpus, Pack(24, batch_size=1))
    with flash_attention(decoder("llama")) as model:
        for leaky in stream, one_row.fork(20, layout=PACK):
            with pytest.raises(UsageError, match="flash_keys=True"):
                train(model, leaky)
        train(model, one_row)
        train(model, TokenStream(corpus, PACK, objective=CausalLM(flash_keys=True)))
    with flash_attention(decoder("llama")) as model:
        batch = stream.batch_at(0)
        model(**{key: batch[key].view(1, -1) for key in ("input_ids", "position_ids")}, use_cache=False)


def test_t5_is_not_trained_to_copy_but_may_be_run(corpus):
    model, batch = t5(), TokenStream(corpus, Pad(24, batch_size=2)).batch_at(0)
    with torch.no_grad():
        model(**batch)
    with pytest.raises(UsageError, match="learns to copy"):
        train(model, [batch])


def test_another_tokenizers_ids_are_refused_even_without_gradients(tmp_path):
    lines = [line for line in CODE.splitlines()[:20] if line]
    corpus = build(lines, tmp_path / "corpus", tokenizer=loaded("bert"))
    tiny_model("bert", "MaskedLM", vocab_size=50265, pad_token_id=0).save_pretrained(tmp_path / "model")
    loaded("roberta").save_pretrained(tmp_path / "model")
    model = AutoModelForMaskedLM.from_pretrained(tmp_path / "model")
    batch = TokenStream(corpus, Pad(64, batch_size=2), objective=MaskedLM()).batch_at(0)
    with torch.no_grad(), pytest.raises(UsageError, match="has another"):
        model(**batch)


def test_a_models_own_loss_is_refused_for_preference_pairs(tmp_path):
    pair = {"prompt": "Two and two?", "chosen": " Four.", "rejected": " Five."}
    corpus = build([pair], tmp_path, tokenizer=loaded("gpt2"), kind="preference")
    model = decoder("gpt2", vocab_size=50257, pad_token_id=None)
    batch = TokenStream(corpus, Pad(16, batch_size=1)).batch_at(0)
    with pytest.raises(UsageError, match="rejected replies too"):
        model(**batch).loss.backward()
    assert all(each.grad is None for each in model.parameters())
    train(model, [batch])


def test_a_model_that_gets_other_inputs_is_left_alone(stream):
    batch = stream.batch_at(0)
    decoder("bloom")(batch["input_ids"].flip(1))
    decoder("bloom").generate(batch["input_ids"][:1, :5], max_new_tokens=1)


def test_a_model_that_raises_leaves_the_guard_in_place(stream):
    batch = stream.batch_at(0)
    with pytest.raises(IndexError):
        decoder("llama", vocab_size=5)(**batch)
    with pytest.raises(UsageError, match=LEAK):
        decoder("bloom")(**batch)


@pytest.mark.parametrize(
    ("batches", "steps"),
    [
        (lambda stream: stream.loader(), 6),
        (lambda stream: DataLoader(stream, batch_size=None, num_workers=1), 6),
        (lambda stream: [stream.batch_at(0)] * 40, 40),
    ],
    ids=["loader", "DataLoader", "one batch"],
)
def test_the_guard_runs_no_extra_pass_draws_no_random_number_and_is_then_gone(stream, batches, steps):
    gc.collect()
    model, passes = decoder("llama"), []
    model.model.register_forward_pre_hook(lambda *_: passes.append(torch.get_rng_state()))
    found = iter(batches(stream))
    train(model, found, steps)
    assert len(passes) == steps and all(each.equal(passes[0]) for each in passes)
    assert not model._forward_hooks
    # The guards of other tests' streams end after so many calls too.
    for _ in range(40 if hooks._global_forward_pre_hooks else 0):
        model(torch.ones(1, 1, dtype=torch.long))
    assert not hooks._has_any_global_hook()
    train(decoder("bloom"), [stream.batch_at(0)])
    assert not hooks._has_any_global_hook()


def test_a_loop_without_transformers_gets_no_hook_and_no_import(corpus):
    program = f"""
import sys, torch
from tokenfeed.stream import Pack, TokenStream
for batch in TokenStream({corpus.url!r}, Pack(24, batch_size=2)).loader().steps(2):
    assert not torch.nn.modules.module._has_any_global_hook()
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
