"""TRL's real `SFTTrainer` and `DPOTrainer` on streams, against plain loops and TRL on its own data."""

import json
import pickle

import datasets
import peft
import pytest
import torch
import trl

from support import trl_runs
from support.manual import run_page
from support.torchrun import torchrun
from support.training import assert_same_training, mean_loss, plain_loop
from support.trl_runs import (
    CHATS,
    JOBS,
    PAIRS,
    SFT,
    TEXT_PAIRS,
    dpo,
    dpo_loss,
    margins,
    model,
    run,
    sft,
    tokenizer,
)
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, Mix, Pack, Pad, TokenStream
from tokenfeed.stream.adapters import TokenStreamMixin

PACK, PAD = Pack(96, batch_size=2), Pad(96, batch_size=4)


def whole(corpus):
    """All records in one batch, in order, as wide as TRL's collator would make it."""
    return TokenStream(corpus, Pad(96, batch_size=13, pad_to_multiple_of=1), shuffle=False)


@pytest.mark.parametrize("layout", [PACK, Bucket(96, max_tokens=150)], ids=str)
def test_sft_takes_the_steps_of_a_plain_loop(data, tmp_path, layout):
    stream = TokenStream(data / "chats", layout)
    settings = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "activation_checkpointing": True}
    assert_same_training(run(sft(tmp_path, stream, **settings)), plain_loop(model(), stream, 2, 2))


def test_sft_gets_the_batch_and_loss_that_trl_makes_of_the_same_records(data, tmp_path):
    theirs = sft(
        tmp_path, datasets.Dataset.from_list(CHATS), kind=trl.SFTTrainer, per_device_train_batch_size=13
    )
    ours = sft(tmp_path, whole(data / "chats"))
    expected = theirs.data_collator(list(theirs.train_dataset))
    torch.testing.assert_close(dict(next(iter(ours.get_train_dataloader()))), expected)
    assert_same_training(run(ours), run(theirs))
    assert ours.model.generation_config.eos_token_id == theirs.model.generation_config.eos_token_id


def test_sft_logs_a_mixtures_sources_and_evaluates_named_streams(data, tmp_path):
    stream = TokenStream(Mix({data / "chats": 2, data / "texts": 1}, tokens=900), PACK)
    held_out = {"chats": TokenStream(data / "chats", PAD)}
    parts = {"eval_dataset": held_out, "compute_metrics": lambda found: {"rows": len(found.predictions)}}
    trainer = sft(
        tmp_path, stream, parts, eval_strategy="epoch", dataset_kwargs={"skip_prepare_dataset": True}
    )
    last = run(trainer).logs[-1]
    assert [last["tokens/0-chats"], last["tokens/1-texts"]] == [
        s.tokens for s in stream.consumed(len(stream))
    ]
    [metrics] = [entry for entry in trainer.state.log_history if "eval_chats_loss" in entry]
    assert metrics["eval_chats_rows"] == 13
    assert metrics["eval_chats_loss"] == pytest.approx(
        mean_loss(trainer.model, list(held_out["chats"])).item()
    )


@pytest.mark.parametrize(("corpus", "records"), [("pairs", PAIRS), ("text-pairs", TEXT_PAIRS)])
def test_dpo_gets_the_ids_and_masks_that_trl_makes_of_the_same_records(data, tmp_path, corpus, records):
    theirs = dpo(tmp_path, datasets.Dataset.from_list(records), kind=trl.DPOTrainer)
    [batch] = dpo(tmp_path, whole(data / corpus)).get_train_dataloader()
    torch.testing.assert_close(dict(batch), theirs.data_collator(list(theirs.train_dataset)))


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo", ["hinge", "sft"]], ids=str)
def test_the_dpo_loss_equals_trls_on_the_same_ids_and_masks(data, tmp_path, loss_type):
    stream = whole(data / "pairs")
    [batch] = stream
    rows = [
        ids[real.bool()].tolist()
        for ids, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    prompts = (batch["labels"][:13] != -100).int().argmax(1).tolist()
    records = [
        {"prompt_ids": chosen[:cut], "chosen_ids": chosen[cut:], "rejected_ids": rejected[cut:]}
        for chosen, rejected, cut in zip(rows[:13], rows[13:], prompts, strict=True)
    ]
    theirs = dpo(tmp_path, datasets.Dataset.from_list(PAIRS), kind=trl.DPOTrainer, loss_type=loss_type)
    expected = theirs.compute_loss(theirs.model, theirs.data_collator(records)).item()
    assert run(dpo(tmp_path, stream, loss_type=loss_type)).losses == pytest.approx([expected], rel=1e-4)
    if loss_type == "sigmoid":
        assert dpo_loss(model(), [batch]).item() == pytest.approx(expected)


def test_dpo_weighs_accumulated_batches_by_their_pairs(data, tmp_path):
    stream = TokenStream(data / "pairs", Bucket(96, max_tokens=330))
    assert len({len(batch["input_ids"]) for batch in stream}) > 1
    found = run(dpo(tmp_path, stream, gradient_accumulation_steps=2))
    assert_same_training(found, plain_loop(model(), stream, 1, 2, dpo_loss))


def test_dpo_with_lora_needs_no_reference_and_predicts_each_side_in_order(data, tmp_path):
    stream = TokenStream(data / "pairs", Pad(96, batch_size=4, pad_to_multiple_of=96))
    trainer = dpo(
        tmp_path, stream, {"ref_model": None, "peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    )
    assert run(trainer).losses[0] == pytest.approx(0.6931, abs=1e-4)
    [batch] = whole(data / "pairs")
    ids = trainer.predict(stream).label_ids[:, : batch["input_ids"].shape[1]]
    assert ids.tolist() == batch["input_ids"].tolist()


@pytest.fixture(scope="module")
def two_ranks(data):
    statuses, output = torchrun(trl_runs.__file__, data, processes=2)
    assert statuses == [0], output
    return [pickle.loads((data / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_evaluate_train_and_resume_on_one_like_a_plain_loop(data, tmp_path, two_ranks, name):
    make, corpus, layout = JOBS[name]
    stream, loss = TokenStream(data / corpus, layout), mean_loss if make is sft else dpo_loss
    ranks = [TokenStream(data / corpus, layout, dp_rank=rank, dp_world_size=2) for rank in range(2)]
    steps = list(zip(*ranks, strict=True))
    assert "filler" not in name or not len(steps[-1][1].pieces)
    expected, batches = plain_loop(model(), steps, loss=loss), list(stream)
    for metrics, found in (results[name] for results in two_ranks):
        assert metrics["eval_loss"] == pytest.approx(loss(model(), batches).item(), abs=1e-5)
        if make is dpo:
            own = torch.cat([margins(model(), batch) for batch in batches])
            assert metrics["eval_rewards/margins"] == pytest.approx(own.mean().item(), abs=1e-4)
            assert metrics["eval_rewards/accuracies"] == pytest.approx((own > 0).float().mean().item())
        assert_same_training(found, expected)

    checkpoint = data / name / "checkpoint-1"
    assert json.loads((checkpoint / "loader_state.json").read_text())["position"] == 2
    rest = [steps[0], *([batch] for batch in batches[2:])]
    assert_same_training(run(make(tmp_path, stream), checkpoint), plain_loop(model(), rest, loss=loss))


@pytest.mark.parametrize(
    ("make", "corpus", "layout", "wrong", "advice", "right"),
    [
        (sft, "chats", PACK, {"max_length": 64}, "max_length=96", {"max_length": 96}),
        (sft, "chats", Pack(2048, batch_size=1), {}, "max_length=2048", {"max_length": None}),
        (dpo, "pairs", PAD, {"max_length": 512}, "max_length=96", {"max_length": 96}),
        (sft, "chats", PAD, {"packing": True}, "packing=False", {}),
        (sft, "chats", PACK, {"packing_strategy": "wrapped"}, "use Concat", {"packing": True}),
        (sft, "texts", Concat(8, batch_size=1), {"packing_strategy": "bfd_split"}, "use Pack", {}),
        (sft, "chats", PAD, {"padding_free": True}, "padding_free=False, or use Pack", {}),
        (dpo, "pairs", PAD, {"padding_free": True}, r"padding_free=False\.", {}),
        (sft, "chats", PAD, {"pad_to_multiple_of": 16}, "pad_to_multiple_of=16", {"pad_to_multiple_of": 8}),
        (dpo, "pairs", PAD, {"precompute_ref_log_probs": True}, "Set it to False", {}),
        (dpo, "pairs", PAD, {"per_device_train_batch_size": 2}, "size=4", {"per_device_train_batch_size": 4}),
        (sft, "chats", Bucket(96, max_tokens=200), {"per_device_train_batch_size": 2}, "Leave it out", {}),
        (sft, "chats", PACK, {"truncation_mode": "keep_end"}, "overflow", {"padding_free": True}),
        (sft, "texts", PAD, {"completion_only_loss": True}, 'kind="chat"', {"completion_only_loss": False}),
        (sft, "chats", PAD, {"completion_only_loss": False}, 'loss_on="all"', {"completion_only_loss": True}),
        (sft, "texts", PAD, {"dataset_text_field": "body"}, "field='body'", {"shuffle_dataset": True}),
        (sft, "texts", PAD, {"assistant_only_loss": True}, 'kind="chat"', {}),
        (sft, "chats", PAD, {"max_length": 95}, "max_length=96", {"assistant_only_loss": True}),
        (sft, "texts", PAD, {"data_seed": 3}, "seed=3", {"data_seed": 0}),
        (sft, "texts", PAD, {"dataloader_drop_last": True}, "drop_last=True", {"eos_token": "<|eot_id|>"}),
        (sft, "texts", PAD, {"train_sampling_strategy": "group_by_length"}, "Bucket", {}),
    ],
)
def test_a_setting_that_disagrees_is_refused_at_once_with_a_value_that_works(
    data, tmp_path, make, corpus, layout, wrong, advice, right
):
    stream = TokenStream(data / corpus, layout, seed=0)
    with pytest.raises(UsageError, match=advice):
        make(tmp_path, stream, **wrong)
    assert len(run(make(tmp_path, stream, max_steps=1, **right)).losses) == 1


def test_streams_for_evaluation_are_held_to_their_own_settings(data, tmp_path):
    stream, held_out = TokenStream(data / "chats", PACK), TokenStream(data / "chats", PAD)
    for wrong, advice in [
        ({"eval_packing": True}, "packing=False"),
        ({"per_device_eval_batch_size": 2}, "size=4"),
    ]:
        with pytest.raises(UsageError, match=advice):
            sft(tmp_path, stream, {"eval_dataset": {"named": held_out}}, **wrong)
        with pytest.raises(UsageError, match=advice):
            sft(tmp_path, stream, **wrong).evaluate(held_out)


def test_other_objectives_trainers_and_ways_to_prepare_are_refused(data, tmp_path):
    for objective in None, CausalLM(shift=True):
        with pytest.raises(UsageError, match=r"needs objective=CausalLM\(\)"):
            sft(tmp_path, TokenStream(data / "chats", PAD, objective=objective))
    stream = TokenStream(data / "chats", PAD)
    with pytest.raises(UsageError, match='kind="preference"'):
        dpo(tmp_path, stream)
    with pytest.raises(UsageError, match="formatting_func"):
        sft(tmp_path, stream, {"formatting_func": str})
    with pytest.raises(UsageError, match="Give RewardTrainer a dataset"):
        type("Reward", (TokenStreamMixin, trl.RewardTrainer), {})(model(), train_dataset=stream)
    with pytest.raises(UsageError, match="data_collator gets no records"):
        SFT(model(), sft(tmp_path, stream).args, list, stream, None, tokenizer()).get_train_dataloader()


@pytest.mark.parametrize(
    ("make", "kind", "records"), [(sft, trl.SFTTrainer, CHATS), (dpo, trl.DPOTrainer, PAIRS)]
)
def test_a_dataset_trains_as_it_does_without_the_mixin(tmp_path, make, kind, records):
    dataset = datasets.Dataset.from_list(records)
    assert run(make(tmp_path, dataset)).logs == run(make(tmp_path, dataset, kind=kind)).logs


def test_the_pages_script_runs(example_folder):
    assert run_page("trainers.md", "trl")["trainer"].state.global_step == 2
