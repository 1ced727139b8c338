"""`TokenStream`: the dataset."""

import multiprocessing.context
import weakref
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ...shards import UsageError
from ...shards.store import Location
from ..adapters.accelerate import refuse_wrapping
from ..core.batch import Batch
from ..core.rows import Rows
from ..core.settings import flag, whole_number
from ..core.sources import Sources
from ..layouts import Concat, Layout
from ..objectives import CausalLM, Objective
from ..objectives.base import Context
from ..objectives.unlabelled import Unlabelled
from ..planning.sequence import GlobalSequence, Source, open_sources
from ..planning.state import States
from ..reading.buffer import Recipe
from ..reports.explain import ExplainedPiece, explain_batch
from ..reports.summary import Summary, report_plan, summarize, warn_of_rereading
from .iterator import StreamIterator
from .loader import Loader
from .ranks import Rank, Ranks, in_group
from .shared_epoch import SharedEpoch

#: Told from a `CausalLM()` that the user wrote by identity.
_DEFAULT_OBJECTIVE = CausalLM()


class TokenStream(IterableDataset[Batch]):
    """Ready batches from a corpus, a list of corpora, a `Mix` or a list of `Mix`es.

    The batches of an epoch form one global sequence, fixed by the source, `layout`, `objective`, `seed`,
    `shuffle`, the epoch and `lanes`. Ranks and workers only share it out. `len` is this rank's exact number
    of batches, and is the same on all ranks.

    `dp_rank` and `dp_world_size` default to those of `torch.distributed`, torch_xla or the environment. Give
    them under tensor or pipeline parallelism. With more than 128 readers (ranks times workers), set `lanes`
    to the readers of the largest cluster that the run will use. `objective=None` gives no labels.
    """

    def __init__(
        self,
        source: Source,
        layout: Layout,
        *,
        objective: Objective | None = _DEFAULT_OBJECTIVE,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        dp_rank: int | None = None,
        dp_world_size: int | None = None,
        lanes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(layout, Layout):
            raise UsageError(f"layout must be a layout, such as Pack(2048, batch_size=8), not {layout!r}.")
        if not isinstance(objective, Objective | None):
            raise UsageError(
                f"objective must be None or an objective, such as CausalLM(), not {objective!r}."
            )
        seed, shuffle = whole_number("seed", seed, least=0), flag("shuffle", shuffle)
        lanes = None if lanes is None else whole_number("lanes", lanes)
        if not shuffle and lanes not in (None, 1):
            raise UsageError("shuffle=False keeps the corpus order, which takes one lane. Leave out lanes.")
        self._ranks = Ranks(dp_rank, dp_world_size)
        sources, blends = open_sources(source, storage_options)
        _check_objective(objective, layout, sources)
        self._objective = objective
        used = objective or Unlabelled()
        first = sources.tokenizer.first_position if used.first_position is None else used.first_position
        self._context = context = Context(sources, layout, seed, first)
        self._widen = used.bind(context)
        recipe = Recipe(sources, layout, layout.cutting(used.wraps), used.columns(context), used.lookahead)
        self._sequence = GlobalSequence(
            recipe, blends, seed if shuffle else None, lanes, flag("drop_last", drop_last)
        )
        self._states = States(self._sequence, used.describe(), seed, shuffle)
        self._shuffle = shuffle
        self._epoch = SharedEpoch()
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()

    @classmethod
    def from_config(cls, path: Location, **overrides: Any) -> "TokenStream":
        """The stream that a TOML file describes. Keyword arguments add to the file's, or replace them."""
        from .config import read_config

        return cls(**read_config(path) | overrides)

    @property
    def layout(self) -> Layout:
        return self._context.layout

    @property
    def objective(self) -> Objective | None:
        return self._objective

    @property
    def pad_id(self) -> int:
        """The id that fills rows. It is already in the vocabulary, and may equal EOS."""
        return self._context.sources.tokenizer.pad_id

    @property
    def epoch(self) -> int:
        return self._epoch.value

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop, over this stream or over its loaders."""
        refuse_wrapping(self)
        epoch = self._check_epoch(epoch)
        if get_worker_info() is None:
            for loader in self._loaders:
                loader.set_epoch(epoch)
        self._epoch.set(epoch)

    def __len__(self) -> int:
        return self._sequence.steps(0, self._rank().world_size).count

    def __iter__(self) -> StreamIterator:
        refuse_wrapping(self)
        rank, worker = self._rank(), get_worker_info()
        if rank.number == 0 and not (worker and worker.id):
            warn_of_rereading(self._sequence, rank.world_size * (worker.num_workers if worker else 1))
        return StreamIterator(self, self._epoch.for_iterator(), rank)

    def loader(self, num_workers: int = 0, **options: Any) -> Loader:
        """A `DataLoader` of this stream that can resume, and moves batches from workers in compact form.

        `options` are `DataLoader`'s: `pin_memory`, `persistent_workers`, `prefetch_factor`,
        `multiprocessing_context`, `worker_init_fn` and `timeout`.
        """
        return Loader(self, num_workers, **options)

    def summary(self) -> Summary:
        """What an epoch delivers, leaves out and repeats, over all ranks."""
        return summarize(self._sequence, self.epoch, self._rank().world_size)

    def batch_at(self, position: int, *, epoch: int | None = None) -> Batch:
        """The batch at a position of the global sequence, in `epoch` or the stream's current one."""
        return self._widen(self._rows_at(position, epoch))

    def _rows_at(self, position: int, epoch: int | None) -> Rows:
        position, count = whole_number("position", position, least=0), len(self._sequence)
        if not count:
            self._rank()  # It raises, and says why there is no batch.
        if position >= count:
            raise UsageError(f"There is no position {position:,}: an epoch has positions 0 to {count - 1:,}.")
        epoch = self.epoch if epoch is None else self._check_epoch(epoch)
        return next(self._sequence.read(epoch, range(position, position + 1)))

    def explain(self, position: int, *, epoch: int | None = None) -> list[ExplainedPiece]:
        """Each piece of `batch_at(position)`, with its text and the file and line that it came from."""
        rows = self._rows_at(position, epoch)
        return explain_batch(rows, self._widen(rows), self._context.sources)

    def check(self, model: Any) -> None:
        """Raise a `UsageError` that lists why these batches would not work with a model, config or name."""
        from ..reports.check import check_model

        check_model(self, model)

    def _check_epoch(self, epoch: int) -> int:
        epoch = whole_number("epoch", epoch, least=0)
        if epoch and self._sequence.mixed:
            raise UsageError("A mixture is one epoch. To train for longer, raise its tokens or add a stage.")
        return epoch

    def _rank(self) -> Rank:
        first_use = self._ranks.resolved is None
        rank = self._ranks.resolve()
        self._epoch.adopt()
        if not self._sequence.steps(0, rank.world_size).count:
            raise UsageError(
                f"drop_last=True leaves no step: there are {len(self._sequence)} full batches for "
                f"{rank.world_size} ranks. Use drop_last=False, or a smaller batch."
            )
        worker = get_worker_info()
        if first_use and rank.number == 0 and not (worker and (worker.id or self._epoch.value)):
            report_plan(self._sequence, rank)
        return rank

    def __getstate__(self) -> dict[str, Any]:
        refuse_wrapping(self)
        # A spawned worker has no process group to ask. A spawned rank has none yet, and must ask later.
        if multiprocessing.context.get_spawning_popen() and in_group():
            self._rank()
        return {name: value for name, value in self.__dict__.items() if name != "_loaders"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loaders=weakref.WeakSet())

    def __repr__(self) -> str:
        urls = ", ".join(repr(corpus.url) for corpus in self._context.sources.corpora)
        return f"<TokenStream of {urls}: {self.layout.describe()}>"


def _check_objective(objective: Objective | None, layout: Layout, sources: Sources) -> None:
    if objective is _DEFAULT_OBJECTIVE and sources.tokenizer.mask_id is not None:
        raise UsageError(
            f"The tokenizer {sources.tokenizer.name} has a mask token, so the model may be an encoder, which "
            "learns only to copy from causal labels. Pass objective=MaskedLM(), objective=None for no "
            "labels, or objective=CausalLM() if the model is a decoder."
        )
    if objective is not None and objective.wraps and isinstance(layout, Concat):
        raise UsageError(
            f"{type(objective).__name__} needs special tokens around every piece, and Concat cuts anywhere. "
            "Use Pack, Bucket or Pad."
        )
