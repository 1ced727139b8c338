import contextlib
import io
import itertools
import operator
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as groups
from megatron.core.context_parallel.utils import get_batches_on_this_cp_rank
from megatron.core.utils import flatten_batch_for_packed_sequences, get_batch_on_this_tp_rank
from megatron.training import argument_utils, global_vars, training
from megatron.training.arguments import parse_and_validate_args
from megatron.training.checkpointing import maybe_save_dataloader_state
from megatron.training.losses import language_model_loss

from support.manual import run_docstring, run_page
from support.pretraining import PACK, STREAMS, WIDTH, epochs_of, on_ranks, positions_in, rows_in, rows_of
from tokenfeed.shards import UsageError
from tokenfeed.stream import Concat, Mix, Pack, TokenStream
from tokenfeed.stream.adapters.megatron import MegatronLoader

MODEL = (
    "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --max-position-embeddings 64 --lr 0.001 "
    "--tokenizer-type NullTokenizer --vocab-size 1000 --eval-iters 1 --eval-interval 100 "
    "--transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion "
    f"--no-persist-layer-norm --seq-length {WIDTH} --micro-batch-size 2 --global-batch-size 8"
)
FLAGS = "--dataloader-type external --dataloader-inter-document-masking --train-iters 5"
NO_BOUNDARIES = "--dataloader-type external --no-create-attention-mask-in-dataloader --train-iters 5"


def loader_of(stream, rank=0, ranks=1, group=1, **options):
    with mock.patch.multiple(
        groups,
        get_data_parallel_rank=lambda: rank,
        get_data_parallel_world_size=lambda: ranks,
        get_context_parallel_world_size=lambda: group,
    ):
        usual = {"micro_batch_size": 2, "seq_length": WIDTH, "check_resume": False}
        return MegatronLoader(stream, **usual | options)


@contextlib.contextmanager
def run_with(flags=FLAGS, folder=None, **state):
    """Megatron's globals, as its own parser sets them. `state` is what a checkpoint would restore."""
    with mock.patch.object(sys, "argv", ["pretrain", *f"{MODEL} {flags}".split()]):
        with contextlib.redirect_stdout(io.StringIO()):
            args = parse_and_validate_args()
        args.dataloader_save, data = folder, argument_utils.gpt_data_config_from_args(args)
        global_vars.set_run_config(argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data))
    global_vars._set_train_state()
    vars(global_vars.get_train_state()).update(state)
    try:
        yield
    finally:
        global_vars.unset_global_variables()


def iterators_from(provider):
    """What `pretrain` makes of a provider. Only the exchange of three flags is left out, which needs CUDA."""
    with mock.patch.object(training, "broadcast_data_flags"):
        return training.build_train_valid_test_data_iterators(provider)


def plain(batch):
    return {key: value.tolist() for key, value in batch.items() if value is not None}


def take(loader, count):
    return [plain(batch) for batch in itertools.islice(loader, count)]


def microbatch(rows, isolates=True):
    batch = {
        "tokens": [row.ids for row in rows],
        "labels": [[max(label, 0) for label in row.labels] for row in rows],
        "loss_mask": [[float(label != -100) for label in row.labels] for row in rows],
        "position_ids": [positions_in(row.spans) for row in rows],
    }
    if isolates:
        most = max(len(row.spans) for row in rows)
        spans = [[0, *row.spans] + [0] * (most - len(row.spans)) for row in rows]
        batch["cu_seqlens"] = [list(itertools.accumulate(each)) for each in spans]
        batch["max_seqlen"] = [max(each) for each in spans]
    return batch


def whole_run(stream, epochs):
    rows = [row for epoch in epochs for row in rows_in(stream, epoch)]
    return [microbatch(rows[at : at + 2], stream.layout.isolates) for at in range(0, len(rows), 2)]


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_ranks_take_the_batches_of_one_epoch_after_another_in_turn(corpora, name, ranks):
    whole = whole_run(STREAMS[name](corpora), range(9) if name == "few" else epochs_of(name))
    steps = len(whole) // ranks
    for rank in range(ranks):
        loader = loader_of(STREAMS[name](corpora), rank, ranks)
        assert take(loader, steps) == whole[rank::ranks][:steps]
        assert (next(loader, None) is None) == (name == "mixture")


@pytest.mark.parametrize("name", ["pack", "unshuffled", "dropped", "forked", "mixture", "few"])
def test_consumed_samples_and_the_saved_state_both_go_on_at_the_next_batch_on_any_cluster(corpora, name):
    stream = STREAMS[name](corpora)
    whole, loader = take(loader_of(stream), 80), loader_of(stream, 1, 3)
    for done in range(0, len(whole) - 4, 3):
        counted, loaded = loader_of(stream, 1, 2, consumed_samples=2 * done), loader_of(stream, 1, 2)
        assert counted.save_state() == loader.save_state()
        loaded.load_state_dict(loader.save_state())
        assert take(counted, 2) == take(loaded, 2) == whole[done + 1 : done + 4 : 2]
        next(loader)


def test_consumed_samples_count_through_forks_to_other_shapes_in_later_epochs(corpora):
    first = TokenStream(corpora / "code", Pack(WIDTH, batch_size=3))
    stream = first.fork(2, epoch=2, layout=Pack(2 * WIDTH, batch_size=1)).fork(3, epoch=4, layout=PACK)
    samples = 0
    for epoch in range(7):
        stream.set_epoch(epoch)
        for batch in stream:
            if (epoch, batch.position) >= (4, 3):
                assert take(loader_of(stream, consumed_samples=samples), 1) == [microbatch(rows_of(batch))]
            else:
                with pytest.raises(UsageError, match="lasts until the fork"):
                    loader_of(stream, consumed_samples=samples)
            samples += len(batch["input_ids"])


def test_a_mixture_that_has_ended_goes_on_with_a_fork(corpora):
    first = STREAMS["mixture"](corpora)
    loader = loader_of(first, 0, 7)
    done = 7 * len(list(loader))
    assert done < len(first), "The last batches are meant not to go round."
    stream = first.fork(loader.save_state(), source=Mix({corpora / "code": 1}, tokens=500))
    assert take(loader_of(stream, consumed_samples=2 * done), 100) == whole_run(stream, [0])[done:]


def test_an_edited_script_resumes_from_its_samples_and_its_state(corpora):
    first = TokenStream(corpora / "code", Pack(WIDTH, batch_size=3))
    take(loader := MegatronLoader(first, micro_batch_size=3, seq_length=WIDTH), 2)
    resumed = loader_of(
        TokenStream(corpora / "code", PACK, on_change="fork"), consumed_samples=6, check_resume=True
    )
    resumed.load_state_dict(loader.save_state())
    # The 6 rows before the fork are the first 3 pairs of rows.
    expected = whole_run(first.fork(2, layout=PACK), [0, 1])[3:]
    assert take(resumed, len(expected)) == expected


def test_workers_change_no_batch(corpora):
    stream = STREAMS["pack"](corpora)
    assert take(loader_of(stream, 1, 3, num_workers=2), 15) == take(loader_of(stream, 1, 3), 15)


@pytest.mark.parametrize("name", ["aligned", "masked", "few"])
def test_megatron_flattens_the_boundaries_and_counts_the_labels(corpora, name):
    stream = STREAMS[name](corpora)
    for batch, ours in zip(stream, loader_of(stream), strict=False):
        spans = [span for row in rows_of(batch) for span in row.spans]
        flat = flatten_batch_for_packed_sequences(ours)
        assert flat["cu_seqlens"].dtype == flat["max_seqlen"].dtype == torch.int32
        assert flat["cu_seqlens"].tolist() == [[0, *itertools.accumulate(spans)]]
        assert flat["max_seqlen"].tolist() == [max(spans)]
        total, count, _ = language_model_loss(flat["loss_mask"], flat["labels"])
        assert (total, count) == (batch["labels"].clamp(min=0).sum(), batch.num_labels)


def test_megatrons_own_mesh_broadcast_and_context_split_give_each_rank_its_shard(corpora):
    """8 ranks, as 2 of data, 2 of context and 2 of tensor parallelism."""
    stream = STREAMS["aligned"](corpora)

    def shards():
        groups.initialize_model_parallel(tensor_model_parallel_size=2, context_parallel_size=2)
        found, first = [], not groups.get_tensor_model_parallel_rank()
        sizes = {"micro_batch_size": 2, "seq_length": WIDTH, "consumed_samples": 6}
        loader = first and MegatronLoader(stream, **sizes, check_resume=False)
        for _ in range(5):
            with mock.patch("torch.cuda.current_device", lambda: "cpu"):
                batch = get_batch_on_this_tp_rank(
                    next(loader) if loader else {},
                    has_cu_seqlens=True,
                    dynamic_cp=False,
                    create_attention_mask_in_dataloader=False,
                    broadcast_src_rank=groups.get_tensor_model_parallel_src_rank(),
                    broadcast_group=groups.get_tensor_model_parallel_group(),
                    cp_size=2,
                    tp_rank=groups.get_tensor_model_parallel_rank(),
                    micro_batch_size=2,
                    seq_length=WIDTH,
                    mtp_on_this_rank=False,
                )
            flat, group = flatten_batch_for_packed_sequences(batch), groups.get_context_parallel_group()
            split = get_batches_on_this_cp_rank(flat, "zigzag", False, group, use_per_sequence_balancing=True)
            found.append(plain(split.batches_by_layout["zigzag"]))
        return groups.get_data_parallel_rank(), groups.get_context_parallel_rank(), found

    results = on_ranks(8, shards)
    assert sorted(result[:2] for result in results) == sorted(2 * [(0, 0), (0, 1), (1, 0), (1, 1)])
    for data_rank, context_rank, found in results:
        for step, theirs in enumerate(found):
            ours = stream.batch_at(3 + 2 * step + data_rank).context_shard(context_rank, 2)
            labels = ours["shift_labels"].view(1, -1)
            assert theirs["tokens"] == ours["input_ids"].view(1, -1).tolist()
            assert theirs["labels"] == labels.clamp(min=0).tolist()
            assert theirs["loss_mask"] == (labels != -100).float().tolist()
            assert theirs["cu_seqlens_padded"] == [ours["cu_seq_lens_padded"].tolist()]


def test_a_run_saves_on_two_ranks_and_goes_on_with_four(corpora, tmp_path):
    def run(stream, steps, iteration):
        groups.initialize_model_parallel()
        flags = f"{FLAGS} --save {tmp_path} --load {tmp_path} --save-interval 3"
        with run_with(flags, iteration=iteration, consumed_train_samples=8 * iteration):
            train, _, _ = iterators_from(lambda sizes: (MegatronLoader.from_run(stream), None, None))
            found = [plain(next(train)) for _ in range(steps * 4 // dist.get_world_size())]
            maybe_save_dataloader_state(train, iteration + steps, global_vars.get_args().dataloader_save)
        return found

    stream = STREAMS["pack"](corpora)
    by_rank = on_ranks(2, lambda: run(stream, 9, 0)), on_ranks(4, lambda: run(stream, 3, 9))
    found = [batch for ranks in by_rank for step in zip(*ranks, strict=True) for batch in step]
    assert len(stream) < 36 and found == whole_run(stream, range(2))[:48]
    for where in {"folder": tmp_path}, {"flags": f"{FLAGS} --load {tmp_path}"}:
        with run_with(**where, iteration=12), pytest.raises(UsageError, match="seed was 0"):
            MegatronLoader.from_run(STREAMS["pack"](corpora, seed=1))
    with run_with(folder=tmp_path, iteration=13), pytest.raises(UsageError, match="no loader state"):
        MegatronLoader.from_run(stream)


def test_a_resume_without_a_state_is_refused_unless_it_is_asked_for(corpora):
    stream = STREAMS["pack"](corpora)
    with run_with(iteration=2, consumed_train_samples=16):
        with pytest.raises(UsageError, match=r"no loader state.*check_resume=False"):
            MegatronLoader.from_run(stream)
        state = MegatronLoader.from_run(stream, check_resume=False).save_state()
    loader = MegatronLoader(stream, micro_batch_size=2, seq_length=WIDTH, consumed_samples=16)
    with pytest.raises(UsageError, match="Call load_state_dict"):
        next(loader)
    loader.load_state_dict(state)
    assert take(loader, 1) == whole_run(stream, [0])[8:9]


@pytest.mark.parametrize("folder", [None, "states"])
def test_saving_states_is_refused_with_virtual_stages(corpora, tmp_path, folder):
    stream = STREAMS["pack"](corpora)
    with run_with(f"{FLAGS} --save {tmp_path} --save-interval 3", folder):
        vars(global_vars.get_run_config().model.transformer)["virtual_pipeline_model_parallel_size"] = 2
        with pytest.raises(UsageError, match=r"virtual pipeline stages.*check_resume=False"):
            MegatronLoader.from_run(stream, check_resume=not folder)
        global_vars.get_args().dataloader_save = None
        assert next(MegatronLoader.from_run(stream, check_resume=False))
        assert global_vars.get_args().dataloader_save is None


def test_each_split_starts_after_its_own_consumed_samples(corpora):
    stream = STREAMS["pack"](corpora)
    with run_with(iteration=2, consumed_train_samples=16, consumed_valid_samples=8):
        splits = [("train", False), ("valid", True), ("test", True)]
        firsts = [plain(next(MegatronLoader.from_run(stream, name, check_resume=on))) for name, on in splits]
    assert firsts == [whole_run(stream, [0])[at] for at in (8, 4, 0)]


@pytest.mark.parametrize(
    ("name", "flags", "advice"),
    [
        ("pack", f"{FLAGS} --micro-batch-size 4", "Use --micro-batch-size 2, or batch_size=4"),
        ("pack", f"{FLAGS} --seq-length 64", "Use --seq-length 32, or seq_len=64"),
        ("pack", f"{FLAGS} --dataloader-type single", "Add --dataloader-type external"),
        ("pack", "--dataloader-type external --train-iters 5", "Add --dataloader-inter-document-masking"),
        ("across", FLAGS, "leave out --dataloader-inter-document-masking"),
        ("across", "--dataloader-type external --train-iters 5", "Add --no-create-attention-mask-in-data"),
        ("across", f"{NO_BOUNDARIES} --reset-position-ids", "--reset-position-ids needs the boundaries"),
        ("across", f"{NO_BOUNDARIES} --reset-attention-mask", "--reset-attention-mask needs the boundaries"),
        ("across", f"{NO_BOUNDARIES} --eod-mask-loss", "--eod-mask-loss needs the boundaries"),
        ("pack", f"{FLAGS} --fim-data", "build the corpus with --fim"),
    ],
)
def test_flags_that_disagree_with_the_stream_are_refused(corpora, name, flags, advice):
    with run_with(flags), pytest.raises(UsageError, match=advice):
        MegatronLoader.from_run(STREAMS[name](corpora))


def test_rows_without_boundaries_need_only_the_flag_that_is_named(corpora):
    with run_with(NO_BOUNDARIES):
        assert next(MegatronLoader.from_run(STREAMS["across"](corpora)))["cu_seqlens"] is None


@pytest.mark.parametrize(("flag", "unit"), [("--train-iters", 1), ("--train-samples", 8)])
def test_a_run_that_outlasts_its_mixture_is_refused_with_the_length_that_works(corpora, flag, unit):
    stream, flags = STREAMS["mixture"](corpora), FLAGS.replace("--train-iters 5", flag)
    most, state = len(stream) // 4 * unit, {"iteration": 2, "consumed_train_samples": 16}
    with run_with(f"{flags} {most + unit}", **state), pytest.raises(UsageError, match=f"Use {flag} {most},"):
        MegatronLoader.from_run(stream, check_resume=False)
    with run_with(f"{flags} {most}", **state):
        assert len(list(MegatronLoader.from_run(stream, check_resume=False))) == len(stream) - 8


@pytest.mark.parametrize(
    ("layout", "advice"),
    [
        (Pack(WIDTH, batch_size=2, align=4), "Give Pack align=8"),
        (Concat(WIDTH, batch_size=2), "Use Pack with align=8"),
    ],
)
def test_a_context_group_that_does_not_fit_align_is_refused(corpora, layout, advice):
    with pytest.raises(UsageError, match=advice):
        loader_of(TokenStream(corpora / "web", layout), group=4)
    (batch,) = take(loader_of(TokenStream(corpora / "web", Pack(WIDTH, batch_size=2, align=8)), group=4), 1)
    assert {bound % 8 for row in batch["cu_seqlens"] for bound in row} == {0}


def test_consumed_samples_that_the_stream_cannot_have_had_are_refused(corpora):
    with pytest.raises(UsageError, match="end inside a batch of 2 rows"):
        loader_of(STREAMS["pack"](corpora), consumed_samples=7)
    with pytest.raises(UsageError, match="The mixture ends"):
        loader_of(STREAMS["mixture"](corpora), consumed_samples=1000)


def test_a_loader_that_is_made_before_the_groups_is_refused_on_a_cluster(corpora, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="after initialize_model_parallel"):
        MegatronLoader(STREAMS["pack"](corpora), micro_batch_size=2, seq_length=WIDTH)


@pytest.mark.parametrize(
    ("section", "setting", "split", "advice"),
    [
        ("validation", {"full_validation": True}, "valid", "Use --eval-iters"),
        (
            "validation",
            {"eval_micro_batch_size": 4},
            "test",
            "Use --eval-micro-batch-size 2, or batch_size=4",
        ),
        ("validation", {}, "validation", "split must be"),
        ("model.transformer", {"dynamic_context_parallel": True}, "train", "already packed"),
    ],
)
def test_settings_that_the_loader_cannot_serve_are_refused(corpora, section, setting, split, advice):
    with run_with():
        vars(operator.attrgetter(section)(global_vars.get_run_config())).update(setting)
        with pytest.raises(UsageError, match=advice):
            MegatronLoader.from_run(STREAMS["pack"](corpora), split)


def test_the_examples_run(example_folder):
    run_docstring(MegatronLoader)
    provider = run_page("frameworks.md", "megatron")["provider"]
    with run_with(), mock.patch.object(groups, "get_tensor_model_parallel_rank", lambda: 0):
        train, valid, test = iterators_from(provider)
    assert next(train)["tokens"].equal(TokenStream.from_config("config.toml").batch_at(0)["input_ids"])
    assert next(valid)["tokens"].shape == (2, WIDTH) and test is None
