"""`MegatronLoader`: a stream as Megatron's external data loader. Importing this file imports Megatron."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from megatron.core import parallel_state

from ...shards import UsageError
from ...shards.storage.urls import is_url
from ..core.batch import IGNORE, Batch
from ..core.settings import flag, whole_number
from ..loading.dataset import TokenStream
from ..loading.feed import cursor_of, timeline_of
from ..loading.ranks import Ranks
from ..planning.period import Period
from ..planning.state import Skips, write_state
from ..planning.timeline import Timeline
from .pretraining import Shifted, check_rest, on_rank, packing_of, steps_until

__all__ = ["MegatronLoader"]

_NAME = "Megatron"
_UNCHECKED = (
    "To go on from the consumed samples alone, pass check_resume=False, and give the stream the settings "
    "and the plan_version that the run began with."
)


class MegatronLoader(Iterator[dict[str, Any]]):
    """An iterator of Megatron's microbatches. Make it after `initialize_model_parallel`, which has the ranks.

    A microbatch has `tokens`, shifted `labels`, `loss_mask` and `position_ids` and, if the layout keeps
    documents apart, `cu_seqlens` and `max_seqlen`. Its rows are whole. For context parallelism, split
    them with Megatron's `get_batches_on_this_cp_rank`, which cuts each piece and not the whole row.

    Each epoch follows on the last batch of the one before, with no split batch or filler. So Megatron's
    count of samples gives the position, on whatever clusters the run has been.

    Args:
        stream: A stream with `Pack` or `Concat`, and `CausalLM`.
        micro_batch_size: Megatron's rows in a microbatch.
        seq_length: Megatron's tokens in a row.
        consumed_samples: The rows that all ranks together have had.
        num_workers: The worker processes. With a local corpus, none is the fastest.
        check_resume: Whether a run that has consumed samples must `load_state_dict` before its next batch.
            The count alone cannot tell that the stream has changed.

    Raises:
        UsageError: If the layout does not fit these sizes or the context group. It names what would.

    Examples:
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> from tokenfeed.stream.adapters.megatron import MegatronLoader
        >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
        >>> loader = MegatronLoader(stream, micro_batch_size=2, seq_length=64)
        >>> next(loader)["tokens"].equal(stream.batch_at(0)["input_ids"])
        True
    """

    #: Tells Megatron to save one state for all ranks.
    is_save_state_rank_independent = True

    def __init__(
        self,
        stream: TokenStream,
        *,
        micro_batch_size: int,
        seq_length: int,
        consumed_samples: int = 0,
        num_workers: int = 0,
        check_resume: bool = True,
    ) -> None:
        if not torch.distributed.is_initialized() and (count := Ranks(None, None).resolve().world_size) > 1:
            raise UsageError(
                f"Megatron has no groups yet, so all {count:,} processes would get the same batches. Make "
                "the loader after initialize_model_parallel."
            )
        # In a process with no groups, Megatron reports sizes of 0.
        self._rank = parallel_state.get_data_parallel_rank()
        self._ranks = parallel_state.get_data_parallel_world_size() or 1
        self._group = parallel_state.get_context_parallel_world_size() or 1
        self._shape = (
            whole_number("micro_batch_size", micro_batch_size),
            whole_number("seq_length", seq_length),
        )
        self._stream = on_rank(stream, self._rank, self._ranks, _NAME)
        self._loader = self._stream.loader(num_workers)
        self._pins = torch.cuda.is_available()
        self._check(self._timeline.last)
        consumed = whole_number("consumed_samples", consumed_samples, least=0)
        self._needs_state = flag("check_resume", check_resume) and consumed > 0
        # The state will tell the place. The samples may have been consumed under other settings than these.
        self._go_to(*self._timeline.last.start if self._needs_state else _locate(self._timeline, consumed))

    @classmethod
    def from_run(
        cls,
        stream: TokenStream,
        split: Literal["train", "valid", "test"] = "train",
        *,
        num_workers: int = 0,
        check_resume: bool = True,
    ) -> Self:
        """The loader for the data set provider of `megatron.training.pretrain`, with the run's own settings.

        Megatron saves the training loader's state in each checkpoint, or else under its argument
        `dataloader_save`. A resumed run goes on from that state, and is refused if the stream has changed.

        Args:
            stream: As for the constructor, and so is `num_workers`.
            split: Which of the provider's three results this is.
            check_resume: False resumes a checkpoint that has no loader state, from its consumed samples.

        Returns:
            A new loader.

        Raises:
            UsageError: If a flag or the checkpoint disagrees with the stream. It names what would work.

        Examples:
            >>> from tokenfeed.stream import TokenStream
            >>> from tokenfeed.stream.adapters.megatron import MegatronLoader
            >>> def provider(sizes, vp_stage=None):
            ...     return MegatronLoader.from_run(TokenStream.from_config("train.toml")), None, None
        """
        from megatron.training.global_vars import get_args, get_run_config, get_train_state

        config, state = get_run_config(), get_train_state()
        consumed = {"train": state.consumed_train_samples, "valid": state.consumed_valid_samples, "test": 0}
        if split not in consumed:
            raise UsageError(f'split must be "train", "valid" or "test", not {split!r}.')
        trains, rows = split == "train", config.train.micro_batch_size
        if not trains:
            rows = config.validation.eval_micro_batch_size or rows
            if (ours := packing_of(timeline_of(stream).last, _NAME).shape[0]) != rows:
                raise UsageError(
                    f"Megatron evaluates microbatches of {rows:,} rows, and the layout's batch_size is "
                    f"{ours:,}. Use --eval-micro-batch-size {ours}, or batch_size={rows}."
                )
        saved = _saved_state(get_args(), config, state.iteration, check_resume) if trains else None
        loader = cls(
            stream,
            micro_batch_size=rows,
            seq_length=config.model.transformer.max_seq_length_per_sample,
            consumed_samples=consumed[split],
            num_workers=num_workers,
            check_resume=bool(saved),
        )
        if saved:
            loader.load_state_dict(saved)
        if trains:
            _save_states(get_args(), config, check_resume)
        for period in loader._timeline.since(*loader._next):
            _check_flags(config, period.layout.isolates, trains)
        if trains:
            loader._check_length(config.train, state)
        return loader

    @property
    def _timeline(self) -> Timeline:
        return cursor_of(self._loader).timeline

    def _check(self, period: Period) -> None:
        packing = packing_of(period, _NAME)
        names = ("micro_batch_size", "batch_size"), ("seq_length", "seq_len")
        for (name, field), theirs, ours in zip(names, self._shape, packing.shape, strict=True):
            if theirs != ours:
                raise UsageError(
                    f"Megatron's {name} is {theirs:,}, and the layout's {field} is {ours:,}. Use "
                    f"--{name.replace('_', '-')} {ours}, or {field}={theirs}."
                )
        if self._group > 1 and packing.isolates and packing.align is None:
            raise UsageError(
                f"A context group of {self._group:,} cuts each piece into {2 * self._group:,} equal chunks, "
                f"and Concat's pieces have any length. Use Pack with align={2 * self._group}."
            )
        packing.check_group(self._group, "zigzag")

    def _check_length(self, train: Any, state: Any) -> None:
        """Raise if the batches end before the run does. Megatron would fail there and save no checkpoint."""
        timeline, (epoch, position) = self._timeline, self._next
        if not timeline.last.blends:
            return
        rows = steps_until(timeline, epoch, position, timeline.last.start.epoch, ranks=1) * self._shape[0]
        steps = rows // train.global_batch_size
        if train.train_samples:
            name, wanted = "--train-samples", train.train_samples
            most = state.consumed_train_samples + steps * train.global_batch_size
        else:
            name, wanted, most = "--train-iters", train.train_iters, state.iteration + steps
        if wanted > most:
            raise UsageError(
                f"The mixture ends after {steps:,} more iterations, too soon for {name} {wanted}. Use "
                f"{name} {most}, or raise the mixture's tokens."
            )

    def _go_to(self, epoch: int, position: int) -> None:
        check_rest(self._timeline, epoch, position, self._check)
        #: The epoch and position of the first rank's next batch.
        self._next = epoch, position
        #: The batches that `_loader` has been asked for, and how many of them are still due. The loader would
        #: split batches in an epoch's last two steps, so those come from `batch_at` instead.
        self._batches: Iterator[Batch] = iter(())
        self._due = 0

    def _after(self, batches: int) -> tuple[int, int]:
        """The epoch and position so many batches on. Past a mixture's end, there is no such batch."""
        timeline, (epoch, position) = self._timeline, self._next
        return timeline.pass_epochs(epoch, position + batches, partial(timeline.count_steps, ranks=1))

    def __next__(self) -> dict[str, Any]:
        if self._needs_state:
            raise UsageError(
                "The run has consumed samples, and their count cannot tell whether the stream has changed "
                f"since. Call load_state_dict with what save_state gave. {_UNCHECKED}"
            )
        if not self._due:
            epoch, position = self._after(0)
            if even := self._timeline.steps(epoch, position, self._ranks).even:
                cursor_of(self._loader).go_to(epoch, position, None)
                self._batches, self._due = self._loader.steps(even), even
        if self._due:
            batch = next(self._batches)
            self._due -= 1
        else:
            epoch, position = self._after(self._ranks - 1)
            if position >= len(self._timeline.sequence(epoch)):
                raise StopIteration
            epoch, position = self._after(self._rank)
            batch = self._stream.batch_at(position, epoch=epoch)
        self._next = self._after(self._ranks)
        return self._microbatch(batch)

    def _microbatch(self, batch: Batch) -> dict[str, Any]:
        shifted = Shifted.of(batch)
        arrays = {
            "tokens": shifted.ids,
            # Megatron looks up every label before it applies the mask.
            "labels": np.maximum(shifted.labels, 0),
            "loss_mask": (shifted.labels != IGNORE).astype(np.float32),
            "position_ids": shifted.positions(),
        }
        if self._timeline.at(batch.epoch, batch.position).layout.isolates:
            # As in Megatron's own data sets, these count the padding. It merges the rows of a microbatch by
            # finding `seq_length` in each, which a sum of real lengths does not reach.
            arrays["cu_seqlens"] = np.pad(shifted.spans, [(0, 0), (1, 0)]).cumsum(1, np.int32)
            arrays["max_seqlen"] = shifted.spans.max(1)
        tensors = {key: torch.from_numpy(each) for key, each in arrays.items()}
        absent = dict.fromkeys(["attention_mask", "cu_seqlens", "cu_seqlens_padded", "max_seqlen"])
        return absent | {key: each.pin_memory() if self._pins else each for key, each in tensors.items()}

    def save_state(self) -> dict[str, Any]:
        """What Megatron saves: a loader state, the same on all ranks. `TokenStream.fork` takes it."""
        return write_state(self._timeline, *self._next, Skips(), steps=None)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `save_state` gave, with any number of ranks. A state of other data is refused."""
        self._loader.load_state_dict(state)
        self._go_to(self._loader.epoch, self._loader.position)
        self._needs_state = False


def _locate(timeline: Timeline, samples: int) -> tuple[int, int]:
    """The epoch and position that follow so many rows, through forks that change the rows of a batch."""
    (epoch, position), excess = timeline.point_after(samples, lambda each: packing_of(each, _NAME).shape[0])
    if excess < 0:
        raise UsageError(
            f"The mixture ends {-excess:,} samples before the {samples:,} that were consumed. Make the "
            "stream with the run's own stages and forks."
        )
    if excess:
        rows = packing_of(timeline.at(epoch, max(position - 1, 0)), _NAME).shape[0]
        raise UsageError(
            f"{samples:,} consumed samples end inside a batch of {rows:,} rows, so the run had another "
            "layout. Make the stream with that one, and change it with stream.fork."
        )
    return epoch, position


def _check_flags(config: Any, isolates: bool, trains: bool) -> None:
    """Raise if a flag disagrees with the batches. Ranks that get a broadcast batch go by the flags alone."""
    data, model = config.data, config.model.transformer
    if data.dataloader.dataloader_type != "external":
        raise UsageError("Megatron would sample from this loader. Add --dataloader-type external.")
    if model.dynamic_context_parallel or model.sequence_packing_scheduler is not None:
        raise UsageError(
            "Megatron's packing scheduler takes single documents, and a stream's rows are already packed. "
            "Leave out --dynamic-context-parallel and --sequence-packing-scheduler."
        )
    if not trains and config.validation.full_validation:
        raise UsageError("This loader has no last batch. Use --eval-iters in place of --full-validation.")
    if data.dataset is None:
        # The run's own `get_batch` decides which keys there are.
        return
    if hasattr(data.dataset, "fim_rate"):
        raise UsageError("--fim-data changes no stored token. Leave it out, and build the corpus with --fim.")
    for name in "reset_position_ids", "reset_attention_mask", "eod_mask_loss":
        if getattr(data.dataset, name) and not isolates:
            raise UsageError(
                f"--{name.replace('_', '-')} needs the boundaries of documents, and Concat with "
                "isolate=False has none. Leave it out, or use Pack with --dataloader-inter-document-masking."
            )
    if isolates and not data.has_cu_seqlens():
        raise UsageError(
            "The layout keeps documents apart, and this run passes no boundaries to attention. Add "
            "--dataloader-inter-document-masking, or use Concat with isolate=False."
        )
    if data.has_cu_seqlens() and not isolates:
        raise UsageError(
            "This run expects the boundaries of documents, and Concat with isolate=False has none. Use Pack, "
            "or leave out --dataloader-inter-document-masking and --sft."
        )
    if data.creates_attention_mask():
        raise UsageError("This loader makes no dense mask. Add --no-create-attention-mask-in-dataloader.")


def _save_states(args: Any, config: Any, check_resume: bool) -> None:
    """Have Megatron save the loader's state with each checkpoint, or raise now if it cannot."""
    chosen, checkpoints = getattr(args, "dataloader_save", None), config.checkpoint.save
    if config.model.transformer.virtual_pipeline_model_parallel_size is not None:
        # Megatron then has a list of iterators, on which its saving of the state fails.
        if chosen or (checkpoints and check_resume):
            raise UsageError(
                "Megatron cannot save a loader's state with virtual pipeline stages, so a resume cannot be "
                f"checked. Leave out {'dataloader_save, or ' * bool(chosen)}the virtual stages. {_UNCHECKED}"
            )
    elif checkpoints and not chosen and not is_url(checkpoints):
        args.dataloader_save = checkpoints
    elif checkpoints and not chosen and check_resume:
        raise UsageError(
            f"Megatron cannot save a loader's state in {checkpoints}, so a resume cannot be checked. Set "
            f"args.dataloader_save to a shared folder. {_UNCHECKED}"
        )


def _saved_state(args: Any, config: Any, iteration: int, required: bool) -> Any:
    """The loader state of a checkpoint. Megatron writes it, and leaves reading it to the loader.

    The name of its folder depends on the parallelism of the cluster that saved it, so a pattern finds it.
    """
    if not iteration:
        return None
    places = config.checkpoint.load, getattr(args, "dataloader_save", None), config.checkpoint.save
    folders = [str(place) for place in dict.fromkeys(places) if place]
    pattern = f"iter_{iteration:07d}/mp_rank_00*/train_dataloader_dprank000.pt"
    if found := [file for folder in folders for file in sorted(Path(folder).glob(pattern))]:
        return torch.load(found[0], weights_only=True)["dataloader_state_dict"]
    if required:
        raise UsageError(
            f"There is no loader state for iteration {iteration} in {' or '.join(folders) or 'any folder'}, "
            "so it is unknown whether the stream has changed. If the run had a dataloader_save folder, give "
            f"it again. {_UNCHECKED}"
        )
    return None
