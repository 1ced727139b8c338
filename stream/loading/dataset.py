"""`TokenStream`: the dataset."""

import copy
import multiprocessing.context
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from ...shards import Corpus, UsageError
from ...shards.storage.block_cache import open_cache
from ...shards.storage.store import Location
from ..core.batch import Batch
from ..core.settings import flag
from ..layouts import Layout
from ..models.guard import Guard
from ..objectives import CausalLM, Objective, default_objective
from ..planning.finding import Locations
from ..planning.opening import Opener, Source
from ..planning.period import Period
from ..planning.plan import PLAN_VERSION, check_version
from ..planning.resuming import restore
from ..planning.timeline import Timeline
from ..reading.reader import read_batch
from ..reports.explain import ExplainedPiece, explain_batch, find_positions
from ..reports.overflow import refuse_overflow
from ..reports.summary import SourceSummary, Summary, find_consumed, find_unseen, summarize_epoch
from .adapter import calling_adapter
from .arguments import DEFAULT_OBJECTIVE, At, check_objective, check_settings, fork_timeline, locate
from .config import make_stream, read_config
from .device import Device
from .feed import FedDataset, Feed, feed_of
from .loader import Loader
from .loop import StreamLoop
from .mapping import BatchFunction
from .ranks import Ranks, in_group

# The default of `fork`'s objective, which cannot be None since that means "no labels".
_SAME_OBJECTIVE = CausalLM()


class TokenStream(FedDataset):
    """Ready batches from a corpus, a list of corpora, a `Mix` or a list of `Mix`es.

    The batches of an epoch form one global sequence, fixed by the source, `layout`, `objective`, `seed`,
    `shuffle`, the epoch and `lanes`. Ranks and workers only divide it among them. `len` is this rank's exact
    number of batches, and is the same on all ranks.

    A shuffled stream gives no batch again unless `set_epoch`, `seek` or a loaded state tells it to. In one
    process, each loop or new loader goes on where the last loop ended. On several ranks, call `set_epoch`
    before each loop, or keep one `loader()`. With `shuffle=False`, each loop starts again.

    Args:
        source: A corpus or its path or URL, a list of those, a `Mix`, or a list of `Mix`es to run in turn.
        layout: How documents become rows and batches: `Pack`, `Concat`, `Bucket` or `Pad`.
        objective: How rows become inputs and labels. None gives no labels. The default is `CausalLM()`, or
            the objective of the corpus's kind, such as `Classification()` for `kind="classify"`.
        seed: Decides the order, and an objective's random masks. With none, the stream takes the seed of
            a state that it loads or forks at, or the one that a `Trainer` was given, or else 0.
        shuffle: Whether each epoch has a new random order.
        drop_last: Whether to leave out the short batch, and the last batches that do not go round all ranks.
        dp_rank: This process's data-parallel rank. The default is from `torch.distributed`, torch_xla or the
            environment. Give it under tensor or pipeline parallelism.
        dp_world_size: The number of data-parallel ranks. Give it with `dp_rank`.
        lanes: The stretches of an epoch from which batches come in turn, up to a million. The default goes by
            the size of the corpus. A new run on more than 128 ranks takes one for each rank.
        storage_options: fsspec's options for a corpus in a bucket.
        cache_dir: A local folder that keeps what is downloaded from a URL. Processes may share it.
        cache_limit: The most that it holds, in bytes or as "1.5TB". The default is "100GB".
        plan_version: 1 or 2 repeats an earlier release's run from its start. A loaded state brings its own.
        check_model: Whether `check` runs on each transformers model that is given one of the first batches.
        on_change: What a loader does with a state of other settings. "fork" changes the run from there on,
            and logs what changed. A mixture's `tokens`, stages and ramps then count from the start of the
            run.

    Raises:
        UsageError: If the settings cannot work together, or with these corpora. That includes a layout with
            no `overflow` or `overlap` that would drop tokens, or cut a chat, a question or a middle.
        DataError: If a corpus is damaged or cannot be reached.

    Examples:
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
        >>> batch = next(iter(stream))  # for model(**batch)
        >>> batch["input_ids"].shape
        torch.Size([2, 64])
    """

    def __init__(
        self,
        source: Source,
        layout: Layout,
        *,
        objective: Objective | None = DEFAULT_OBJECTIVE,
        seed: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        lanes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Location | None = None,
        cache_limit: int | str | None = None,
        plan_version: int = PLAN_VERSION,
        check_model: bool = True,
        on_change: Literal["refuse", "fork"] = "refuse",
    ) -> None:
        given = {"layout": layout, "objective": objective, "seed": 0 if seed is None else seed}
        settings = check_settings(given | {"lanes": lanes}, shuffle := flag("shuffle", shuffle))
        ranks = Ranks(dp_rank, dp_world_size)
        if on_change not in ("refuse", "fork"):
            raise UsageError(f'on_change must be "refuse" or "fork", not {on_change!r}.')
        opener = Opener(storage_options, open_cache(cache_dir, cache_limit))
        corpora, members, blends = opener.open(source)
        if objective is DEFAULT_OBJECTIVE:
            settings["objective"] = default_objective(corpora) or objective
        period = Period(
            corpora=corpora,
            members=members,
            blends=blends,
            has_own_seed=seed is not None,
            has_own_lanes=lanes is not None,
            shuffle=shuffle,
            drop_last=flag("drop_last", drop_last),
            version=check_version(plan_version),
            **settings,
        )
        timeline = Timeline([period], fork_version=period.version).for_cluster(ranks.likely_count())
        check_objective(period)
        self._feed = Feed(
            timeline, ranks, opener, Guard(timeline, flag("check_model", check_model)), on_change == "fork"
        )
        self._admit(timeline)

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        *,
        locations: Locations | None = None,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Location | None = None,
        cache_limit: int | str | None = None,
    ) -> "TokenStream":
        """The stream of a whole run, from one of its states alone. Functions of `map` are not recorded.

        Args:
            state: What `loader.state_dict()` returned.
            locations: For a corpus that has moved, or a folder above it, the new path, URL or `Corpus`.
            dp_rank: As for `TokenStream`, and so are `dp_world_size`, `cache_dir` and `cache_limit`.
            storage_options: For the sources in a bucket, which must all lie in one.

        Returns:
            A new stream with every batch that the run has had. Its loops and loaders begin at the state.

        Raises:
            UsageError: If the state is damaged or has no history, or a source is missing or differs.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> loader = TokenStream("corpus/", Pack(64, batch_size=2), seed=7).loader()
            >>> *_, batch = loader.steps(3)
            >>> TokenStream.from_state(loader.state_dict()).batch_at(2)["input_ids"].equal(batch["input_ids"])
            True
        """
        opener = Opener(storage_options, open_cache(cache_dir, cache_limit))
        start, stream = restore(state, opener, locations or {}), cls.__new__(cls)
        ranks, guard = Ranks(dp_rank, dp_world_size), Guard(start.timeline, enabled=True)
        vars(stream)["_feed"] = Feed(
            start.timeline, ranks, opener, guard, chosen_epoch=start.epoch, start=start
        )
        return stream

    @classmethod
    def from_config(cls, path: Location, **overrides: Any) -> "TokenStream":
        """The stream that a TOML file describes.

        Args:
            path: The file. Relative paths inside it start from its folder.
            **overrides: Arguments of `TokenStream`, which add to or replace those before any `[[fork]]`.

        Returns:
            A new stream.

        Raises:
            UsageError: If the file cannot be read, or has a wrong setting.

        Examples:
            >>> from pathlib import Path
            >>> from tokenfeed.stream import TokenStream
            >>> text = 'source = "corpus/"\\nlayout = { type = "Pack", seq_len = 64, batch_size = 2 }'
            >>> _ = Path("stream.toml").write_text(text)
            >>> TokenStream.from_config("stream.toml", seed=1).layout.seq_len
            64
        """
        return make_stream(cls, read_config(path, overrides.get("storage_options")) | overrides)

    @property
    def layout(self) -> Layout:
        """The layout that the stream was given. After forks, it is that of the last."""
        return self._feed.timeline.last.layout

    @property
    def objective(self) -> Objective | None:
        """The objective that the stream was given, or the default one."""
        return self._feed.timeline.last.objective

    @property
    def pad_id(self) -> int:
        """The id that fills rows. It is already in the vocabulary, and may equal EOS."""
        return self._feed.timeline.last.sources.tokenizer.pad_id

    @property
    def epoch(self) -> int:
        """The epoch of the latest loop or `set_epoch`. After a whole pass, it moves when the next begins."""
        return self._feed.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop, over this stream or over its loaders.

        Args:
            epoch: The epoch, counted from 0.

        Raises:
            UsageError: If a mixture has no such epoch, or a loader has just loaded a state of a later one.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
            >>> stream.set_epoch(1)
            >>> next(iter(stream)).epoch
            1
        """
        self._before_use()
        self._feed.set_epoch(epoch)

    def __len__(self) -> int:
        if adapter := calling_adapter():
            adapter.before_length(self)
        ranks = self._feed.rank().world_size
        return self._feed.timeline.steps(self.epoch, 0, ranks).count

    def __iter__(self) -> StreamLoop:
        self._before_use()
        return StreamLoop(self._feed)

    def loader(self, num_workers: int = 0, *, device: Device | None = None, **options: Any) -> Loader:
        """A `DataLoader` of this stream that can resume. A thread makes its batches ahead of the loop.

        Args:
            num_workers: The worker processes. With a local corpus, none is the fastest.
            device: Where the batches arrive, such as "cuda". They are pinned, and copied ahead on a stream
                of their own. After `map`, whose function gets them on the CPU, the copy starts later.
            **options: `DataLoader`'s `pin_memory`, `persistent_workers`, `prefetch_factor`,
                `multiprocessing_context`, `worker_init_fn` and `timeout`.

        Returns:
            A `Loader` that starts where the stream's next loop would, and from there counts by itself.

        Raises:
            UsageError: For any other option, such as `batch_size` or `shuffle`.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
            >>> [batch.position for batch in stream.loader().steps(3)]
            [0, 1, 2]
        """
        return Loader(self, num_workers, device=device, **options)

    def summary(self) -> Summary:
        """What the epoch in use delivers, leaves out and repeats, over all ranks.

        Returns:
            The counts. Print them for a report.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
            >>> stream.summary().batches == len(stream)
            True
        """
        ranks = self._feed.rank().world_size
        return summarize_epoch(self._feed.timeline, self._feed.epoch_in_use, ranks)

    def batch_at(self, position: int, *, epoch: int | None = None) -> Batch:
        """One batch, with no loop. It is whole, also where an epoch's last steps split it among ranks.

        Args:
            position: The batch's number in the global sequence, as in `batch.position`.
            epoch: The default is the epoch in use: that of the latest batch, `set_epoch` or loaded state, of
                this stream or any of its loaders.

        Returns:
            The batch.

        Raises:
            UsageError: If there is no such epoch or position.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
            >>> batch = stream.batch_at(7, epoch=2)
            >>> batch.epoch, batch.position
            (2, 7)
        """
        timeline = self._feed.timeline
        rows = read_batch(timeline, self._feed.epoch_in_use if epoch is None else epoch, position)
        return self._feed.make(timeline, rows)

    def explain(self, position: int, *, epoch: int | None = None) -> list[ExplainedPiece]:
        """Where the tokens of `batch_at(position)` came from.

        Args:
            position: The batch's number in the global sequence, as in `batch.position`.
            epoch: The default is the epoch in use: that of the latest batch, `set_epoch` or loaded state, of
                this stream or any of its loaders.

        Returns:
            Each piece of the batch, with its text and its input file and line.

        Raises:
            UsageError: If there is no such epoch or position.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
            >>> stream.explain(7)[0].input.endswith("part-0.jsonl")
            True
        """
        timeline = self._feed.timeline
        rows = read_batch(timeline, self._feed.epoch_in_use if epoch is None else epoch, position)
        return explain_batch(rows, timeline.collate(rows), timeline.last.sources)

    def positions_of(
        self, documents: Iterable[int], source: int = 0, *, epoch: int | None = None
    ) -> np.recarray[Any, Any]:
        """Where in an epoch some documents come. It reads the index, and no tokens.

        Args:
            documents: Their numbers in the stored corpus, as `batch.pieces.document` gives them.
            source: A number as in `batch.pieces.source`. All of the stream's views of that corpus count.
            epoch: By default, the one that `batch_at` answers for.

        Returns:
            A record for each of their pieces, in order of position, with `document`, `offset`, `length` and
            `position`. A document that the stream leaves out has none, and one that it repeats has several.

        Raises:
            UsageError: There is no such source, document or epoch.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(256, batch_size=4))
            >>> (found,) = stream.positions_of([17])
            >>> 17 in stream.batch_at(found.position).pieces.document
            True
        """
        timeline = self._feed.timeline
        epoch = timeline.check_epoch(self._feed.epoch_in_use if epoch is None else epoch)
        return find_positions(timeline, epoch, documents, source)

    def fork(
        self,
        at: At,
        *,
        epoch: int | None = None,
        source: Source | None = None,
        layout: Layout | None = None,
        objective: Objective | None = _SAME_OBJECTIVE,
        lanes: int | None = None,
        seed: int | None = None,
    ) -> "TokenStream":
        """A stream that has this one's batches before `at`, and other settings from there on.

        From `at` on, each source gives its least-seen tokens first. What is not given stays.

        Args:
            at: A position, or a loader state. If the state's run has made this change already, there is no
                second fork.
            epoch: The epoch of a position. The default is 0.
            source: As for `TokenStream`. A corpus or view gives what the epoch has not had yet, and then
                whole epochs. The `tokens` of a `Mix` count from the fork. With none, the rest of the stages
                stays.
            layout: As for `TokenStream`, and so are `objective`, `lanes` and `seed`.

        Returns:
            A new stream, which can fork again. Its loaders take this stream's states up to `at`.

        Raises:
            UsageError: If `at` is not in this stream, a source has another tokenizer, or nothing is left.

        Examples:
            >>> from tokenfeed.shards import Corpus
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
            >>> stream = stream.fork(40, layout=Pack(256, batch_size=2))
            >>> [stream.batch_at(position)["input_ids"].shape[1] for position in (39, 40)]
            [64, 256]
            >>> int(sum(batch.pieces.length.sum() for batch in stream)) == Corpus("corpus/").num_tokens
            True
        """
        optional = {"layout": layout, "lanes": lanes, "seed": seed}
        given: dict[str, Any] = {name: value for name, value in optional.items() if value is not None}
        given |= {} if objective is _SAME_OBJECTIVE else {"objective": objective}
        changes = check_settings(given, self._feed.timeline.shuffle)
        timeline = fork_timeline(self._feed, at, epoch, source, changes)
        check_objective(timeline.last)
        self._admit(timeline)
        start = self._feed.derive().start
        start = start if start and start[1:3] <= timeline.last.start else None
        fork = self._derive(script=timeline, chosen_epoch=0, start=start)
        # This raises if the model that the stream was fitted to takes no batch of the new layout.
        feed_of(fork).making(timeline)
        return fork

    def map(self, function: BatchFunction) -> "TokenStream":
        """A stream whose batches have passed through a function. It has this one's `len` and states.

        Batches keep their attributes, and `num_labels` is counted again. A loader calls the function in the
        training process, also with workers. Draw any random numbers from `batch.generator()`.

        Args:
            function: Takes a `Batch`. It returns any dict, or changes the batch in place and returns None.

        Returns:
            A new stream, at this one's `epoch`. Its forks keep the function.

        Raises:
            UsageError: If `function` cannot be called.

        Examples:
            >>> from tokenfeed.stream import Pad, TokenStream
            >>> stream = TokenStream("corpus/", Pad(64, batch_size=2))
            >>> def learn_only_eos(batch):
            ...     batch["labels"][batch["labels"] != 50256] = -100
            >>> mapped = stream.map(learn_only_eos)
            >>> len(mapped) == len(stream), sum(batch.num_labels for batch in mapped) <= 300
            (True, True)
        """
        if not callable(function):
            raise UsageError(f"stream.map takes a function of one batch, not {function!r}.")
        return self._derive(maps=(*self._feed.maps, function))

    def consumed(self, at: At, *, epoch: int | None = None) -> tuple[SourceSummary, ...]:
        """What the run has had of each source before `at`, earlier epochs included. It reads no tokens.

        Args:
            at: A loader state, or a position.
            epoch: The epoch of a position. The default is 0.

        Returns:
            For each source, its `name`, `url`, `tokens`, `share` of all tokens, and `passes`.

        Raises:
            UsageError: If `at` is not in this stream.

        Examples:
            >>> from tokenfeed.stream import Concat, TokenStream
            >>> TokenStream("corpus/", Concat(64, batch_size=2)).consumed(10)[0].tokens
            1280
        """
        return find_consumed(*locate(self._feed, at, epoch))

    def unseen(self, at: At, *, epoch: int | None = None) -> tuple[Corpus, ...]:
        """The documents of which the run has had no token before `at`. It reads no tokens.

        Args:
            at: A loader state, or a position.
            epoch: The epoch of a position. The default is 0.

        Returns:
            For each source, a view of those documents.

        Raises:
            UsageError: If `at` is not in this stream.

        Examples:
            >>> from tokenfeed.stream import Pad, TokenStream
            >>> (rest,) = TokenStream("corpus/", Pad(512, batch_size=4)).unseen(10)
            >>> len(rest)
            260
        """
        return find_unseen(*locate(self._feed, at, epoch))

    def check(self, model: Any) -> None:
        """Find out before training whether these batches work with a model.

        Args:
            model: A Hugging Face model, its config, or its name or folder.

        Raises:
            UsageError: With each reason why they would not, and its cure.

        Examples:
            >>> from transformers import GPT2Config
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
            >>> stream.check(GPT2Config(n_positions=32))
            Traceback (most recent call last):
            UsageError: ...
        """
        self._feed.check(model)

    def for_model(self, model: Any) -> "TokenStream":
        """A stream whose packed batches are proven to keep this model's documents apart.

        It runs `check`, and tries batches on a miniature with the model's own attention and kernels. It takes
        the first of these under which each document has the logits that it has alone: restarting positions;
        those and the flash keys; those and `seq_idx`; the same as one flat row, also with `cu_seqlens`; an
        additive mask of 4 dimensions. The keys are added after any function of `map`.

        Args:
            model: A Hugging Face model, its config, or its name or folder. No reference to it is kept.

        Returns:
            A new stream at this one's `epoch`, with the same order, `len` and states. Its forks are fitted
            too.

        Raises:
            UsageError: If the batches cannot fit. It names a package of kernels to install, or other layouts.

        Examples:
            >>> from transformers import MptConfig
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2)).for_model(MptConfig(n_layers=2))
            >>> stream.batch_at(0)["attention_mask"].shape
            torch.Size([2, 1, 64, 64])
        """
        fitted = self._derive()
        feed_of(fitted).fit = feed_of(fitted).fit_to(model)
        return fitted

    def _admit(self, timeline: Timeline) -> None:
        """Plan a new stream or fork, or raise. `tokenfeed plan` overrides this, to report any overflow."""
        # The order matters. An objective that cannot work at all raises first, since its advice is better
        # than that for overflow. Planning comes last, since it can be slow.
        _ = timeline.last.collate
        refuse_overflow(timeline)
        # A script that is to fork a run may never need the plan of its own settings from their start.
        if timeline.is_forked or not self._feed.forks_on_change:
            timeline.prepare()

    def _derive(self, **changes: Any) -> "TokenStream":
        """A fork, or a mapped or fitted stream. It has had no loops, and has checked no model."""
        stream, feed = copy.copy(self), self._feed.derive(**changes)
        feed.guard = Guard(feed.script, feed.guard.enabled)
        vars(stream)["_feed"] = feed
        return stream

    def _before_use(self) -> None:
        if adapter := calling_adapter():
            adapter.before_stream_use(self)

    def __getstate__(self) -> dict[str, Any]:
        self._before_use()
        # A spawned DataLoader worker has no process group to ask for its rank, so find the rank now. With no
        # group, this process may be spawning the ranks themselves, and each must find its own later.
        if multiprocessing.context.get_spawning_popen() and in_group():
            self._feed.rank()
        return vars(self)

    def __repr__(self) -> str:
        urls = ", ".join(repr(corpus.url) for corpus in self._feed.timeline.last.corpora)
        return f"<TokenStream of {urls}: {self.layout.describe()}>"
