"""`TokenStreamMixin`: Hugging Face's `Trainer` on a `TokenStream`."""

import functools
import json
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import DataCollatorWithPadding, Trainer, TrainerState, default_data_collator
from transformers.trainer_utils import PredictionOutput

from ....shards import UsageError
from ...core.batch import Batch
from ...loading.dataset import TokenStream
from ...loading.feed import FedDataset, cursor_of, feed_of, timeline_of
from ...loading.loader import Loader, set_fit
from ...models.fitting import Fit
from ...models.supply import Supply
from ...models.training import check_split_rows, require_labels, require_same_classes
from ...objectives.base import IGNORE
from ..common import check_ranks, refuse_ulysses
from .arguments import find_conflicts, refuse, seed_of
from .evaluation import Evaluation, has_labels
from .outputs import StreamPrediction
from .private import STATE_FILE, PrivateOverrides, check_trainer
from .schedule import count_rows, epoch_of_step, plan_run
from .source_log import SourceLog
from .trl import TrlOverrides, streams_in

check_trainer(Trainer)


class TokenStreamMixin(PrivateOverrides, TrlOverrides):
    """Lets a `Trainer` take streams as its datasets. Name it first: `class Mine(TokenStreamMixin, Trainer)`.

    The layout sets the batch size, and a stream with no seed takes `data_seed` or `seed`. Checkpoints hold
    the loader state, and resume on any number of ranks. The loss of a step or an evaluation is the mean over
    its labels. Datasets that are not streams are left to the other bases. It takes no arguments of its own.
    TRL's `SFTTrainer` and `DPOTrainer` can be the base.

    Raises:
        UsageError: From `train`, `evaluate` or `predict`, if a stream does not fit the model, the training
            arguments or the checkpoint.

    Examples:
        >>> from transformers import Seq2SeqTrainer
        >>> from tokenfeed.stream.adapters import TokenStreamMixin
        >>> class Mine(TokenStreamMixin, Seq2SeqTrainer):
        ...     check_streams = False
    """

    #: Whether `TokenStream.for_model` runs before a stream's first batch.
    check_streams = True
    #: Whether the log has the tokens, passes and loss of each source of a mixture, a union or a fork.
    log_sources = True

    @functools.cached_property
    def _fits(self) -> weakref.WeakKeyDictionary[FedDataset, Fit | None]:
        """The streams that were found to fit the model, and how. A run evaluates many times."""
        return weakref.WeakKeyDictionary()

    def get_train_dataloader(self) -> Any:
        if not _is_stream(self.train_dataset):
            return super().get_train_dataloader()
        refuse_ulysses(self.get_sp_size())
        persistent = self.args.dataloader_persistent_workers
        return self._open(self.train_dataset, "train", persistent_workers=persistent)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return self._open(dataset) if _is_stream(dataset) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        opener = self._open if _is_stream(test_dataset) else super().get_test_dataloader
        return opener(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A stream's loader has loaded its state, so it has no batches to skip."""
        if isinstance(dataloader, Loader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _open(self, stream: TokenStream, use: str = "eval", **options: Any) -> Loader:
        """Check a stream against the arguments, and make its loader. `use` is "train" or "eval"."""
        args, feed = self.args, feed_of(stream)
        check_split_rows(feed.timeline, self.get_cp_size())
        check_ranks(stream, self._replicas(), "the Trainer")
        if args.n_gpu > 1:
            raise UsageError(
                f"This process sees {args.n_gpu} GPUs, so Trainer would cut each batch up with DataParallel, "
                f"and a part with no label has a NaN loss. Launch with torchrun --nproc-per-node "
                f"{args.n_gpu}, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        refuse([*find_conflicts(args, feed, use), *self._unused_collator()])
        feed.take_seed(seed_of(args))
        loader = stream.loader(
            args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            **options,
        )
        # Each evaluation gets the same batches and masks, so that its losses compare.
        loader.set_epoch(feed.chosen_epoch if use == "eval" else 0)
        if self._trl:
            self._fit_to_trl(loader, use)
        return loader

    def _unused_collator(self) -> Iterator[str]:
        """The problem with a collator of the user's own, unless a training set that is no stream uses it."""
        collator = self.data_collator
        usual = collator is default_data_collator or type(collator) is DataCollatorWithPadding
        is_users = self._has_users_collator if self._trl else not usual
        if is_users and isinstance(self.train_dataset, TokenStream | None):
            yield (
                "data_collator gets no records. Leave it out: the layout pads, the objective makes the "
                "labels and masks, and stream.map(function) makes any other change."
            )

    def num_examples(self, dataloader: Any) -> Any:
        """The rows in an epoch."""
        if not isinstance(dataloader, Loader):
            return super().num_examples(dataloader)
        return count_rows(timeline_of(dataloader.dataset).sequence(dataloader.epoch))

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._loader, self._source_log = dataloader if isinstance(dataloader, Loader) else None, None
        if self._loader is None:
            return super().set_initial_training_values(args, dataloader)
        if args.auto_find_batch_size:
            raise UsageError("auto_find_batch_size cannot change a layout's batch size. Turn it off.")
        self._undo_evaluation()
        self._fits.pop(self._loader.dataset, None)
        self._fit_model(self._loader)
        if self._has_stock_loss():
            require_labels(timeline_of(self.train_dataset), bool(feed_of(self.train_dataset).maps))
        for stream in streams_in([self.eval_dataset]):
            refuse(list(find_conflicts(args, feed_of(stream), "eval")))
            self._match_classes(stream)
        # Trainer counts epochs from 0, whatever the stream was last used for.
        self._loader.set_epoch(0)
        cursor_of(self._loader).accumulation = args.gradient_accumulation_steps
        done = self._resume(self._loader, Path(self._checkpoint)) if self._checkpoint else 0
        run = plan_run(
            self._loader, done, args.gradient_accumulation_steps, args.max_steps, args.num_train_epochs
        )
        timeline = timeline_of(self._loader.dataset)
        if self.log_sources and (
            len(timeline.last.corpora) > 1 or timeline.last.blends or timeline.is_forked
        ):
            self._source_log = SourceLog(self._loader)
        rows = self.num_examples(dataloader)
        step_rows = rows / run.epoch_steps
        samples = round(step_rows * run.max_steps)
        return run.epochs, run.epoch_steps, rows, samples, round(step_rows), len(dataloader), run.max_steps

    def _fit_model(self, loader: Loader) -> None:
        """Check the stream, and have the loader give the batches that `stream.for_model` would."""
        model, stream = self.accelerator.unwrap_model(self.model), loader.dataset
        feed, compiled = feed_of(stream), self.args.torch_compile
        if not self.check_streams:
            feed.guard.trust(model)
        gets_labels = self.label_smoother is None and not self.compute_loss_func
        is_checked = self.check_streams and feed.guard.enabled
        self._supply = Supply(model, compiled, gets_labels)
        if is_checked and self._supply.facts.config and stream not in self._fits:
            self._fits[stream] = feed.fit_to(model, fixed_shapes=compiled)
        set_fit(loader, self._fits.get(stream))

    def _has_stock_loss(self) -> bool:
        """Whether the loss is the one that a class of transformers returns, and not the user's or TRL's."""
        owners = [kind for kind in type(self).__mro__ if "compute_loss" in vars(kind)]
        is_usual = all(kind is Trainer or kind.__module__.startswith(f"{__package__}.") for kind in owners)
        return bool(self._supply and self._supply.is_stock) and is_usual and not self.compute_loss_func

    def _match_classes(self, stream: FedDataset) -> None:
        if self.check_streams and isinstance(self.train_dataset, TokenStream):
            require_same_classes(timeline_of(self.train_dataset), timeline_of(stream), repr(stream))

    def _resume(self, loader: Loader, checkpoint: Path) -> int:
        """Move the loader to where the checkpoint was saved, and return the steps taken until then."""
        done = int(TrainerState.load_from_json(str(checkpoint / "trainer_state.json")).global_step)
        if self.args.ignore_data_skip:
            cursor_of(loader).log = None
            loader.set_epoch(epoch_of_step(loader, done, self.args.gradient_accumulation_steps))
            return done
        try:
            state = json.loads((checkpoint / STATE_FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{checkpoint} has no readable {STATE_FILE} ({error}), so the place in the data is unknown. "
                "Resume from another checkpoint, or set ignore_data_skip=True to start the epoch again."
            ) from None
        loader.load_state_dict(state)
        if not loader.remaining and not timeline_of(loader.dataset).is_last(loader.epoch):
            loader.set_epoch(loader.epoch + 1)
        return done

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self._loader is not None:
            self._fetched = self.state.global_step, self._loader.state_dict()
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._source_log and isinstance(inputs, Batch):
            self._source_log.add_tokens(inputs)
        return super().training_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # Only Trainer's entry for a training step has both keys, and every process makes that entry.
        if self._source_log and logs.keys() >= {"loss", "learning_rate"}:
            logs = logs | self._source_log.report()
        super().log(logs, *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The model's mean loss, weighted by this batch's share of the step's labels.

        Many models accept `num_items_in_batch` and ignore it, so they are not asked to divide by it.
        """
        if "targets" in inputs and self._supply and self._supply.is_stock and not self.compute_loss_func:
            raise UsageError(
                "A transformers model computes no loss from shifted targets. Leave out shift=True, or "
                "override compute_loss."
            )
        if num_items_in_batch is None or self.compute_loss_func or not has_labels(inputs):
            return self._logged_loss(model, inputs, return_outputs, num_items_in_batch)
        labels = inputs.num_labels
        if self.get_cp_size() > 1 and "shift_labels" in inputs:
            # This process has one part of each row, and the parts' losses are averaged with equal weights.
            labels = int((inputs["shift_labels"] != IGNORE).sum()) * self.get_cp_size()
        weight = labels / num_items_in_batch
        if self.args.average_tokens_across_devices:
            weight = weight * self._replicas()
        scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if not self._evaluating and not (self.model_accepts_loss_kwargs if scaled is None else scaled):
            # `training_step` is about to divide the loss by the number of accumulated batches.
            weight = weight * self.current_gradient_accumulation_steps
        result = self._logged_loss(model, inputs, return_outputs, None)
        loss = result[0] if return_outputs else result
        # The mean of no labels is NaN, with gradients of zero.
        loss = (loss if labels else loss.nan_to_num()) * weight
        return (loss, result[1]) if return_outputs else loss

    def _logged_loss(self, model: Any, inputs: Any, return_outputs: bool, items: Any) -> Any:
        """The `compute_loss` of the other bases. In training, its logits also give each source's loss."""
        compute = functools.partial(super().compute_loss, model, inputs, num_items_in_batch=items)
        # TRL makes no logits, and would run the model again if it were asked for them.
        has_logits = self.get_cp_size() == 1 and not self._trl
        if not (self._source_log and model.training and has_labels(inputs) and has_logits):
            return compute(return_outputs=return_outputs)
        # Label smoothing takes the labels out of `inputs`.
        batch, result = inputs.copy(), compute(return_outputs=True)
        if not isinstance(result, tuple):
            return result
        self._source_log.add_loss(batch, result[1])
        return result if return_outputs else result[0]

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(*arguments)
        self._fit_model(dataloader)
        self._match_classes(dataloader.dataset)
        evaluation = Evaluation(self, dataloader, description == "Prediction", self._has_stock_loss())
        # Trainer's loop still prepares the model and calls the callbacks, but is given nothing to gather.
        # `prediction_step` is replaced on the instance, so that a subclass's own runs inside `step`.
        usual = {name: getattr(self, name) for name in ("prediction_step", "gather_function", "_evaluating")}
        self.__dict__.update(prediction_step=evaluation.step, gather_function=lambda x: x, _evaluating=True)
        try:
            timings = super().evaluation_loop(*arguments).metrics
        finally:
            self.__dict__.update(usual)
        output = evaluation.finish(metric_key_prefix)
        self._predicted = evaluation.pieces
        return output._replace(metrics=output.metrics | timings)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """For a stream, `in_input_order` and `best_answers` can join the output to the input's lines."""
        output = super().predict(test_dataset, *args, **kwargs)
        if _is_stream(test_dataset) and isinstance(output, PredictionOutput):
            output = StreamPrediction(*output)
            output.pieces = self._predicted
        return output


class TokenStreamTrainer(TokenStreamMixin, Trainer):
    """A `Trainer` whose datasets may be `TokenStream`s.

    Args:
        *args: Those of `transformers.Trainer`.
        **kwargs: Those of `transformers.Trainer`. `train_dataset` and `eval_dataset` take streams.

    Raises:
        UsageError: From `train`, `evaluate` or `predict`, if a stream does not fit the model, the training
            arguments or the checkpoint.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, TrainingArguments
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> from tokenfeed.stream.adapters import TokenStreamTrainer
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> args = TrainingArguments("run/", max_steps=2, save_strategy="no", disable_tqdm=True)
        >>> stream = TokenStream("corpus/", Pack(32, batch_size=2))
        >>> trainer = TokenStreamTrainer(model, args, train_dataset=stream)
        >>> trainer.remove_callback(PrinterCallback)
        >>> trainer.train().global_step
        2
    """


def _is_stream(dataset: Any) -> bool:
    if isinstance(dataset, Loader):
        raise UsageError("Give the Trainer the stream itself. Its dataloader_ arguments make the loader.")
    return isinstance(dataset, TokenStream)
