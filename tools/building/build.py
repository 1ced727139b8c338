"""`build`: from inputs to a corpus."""

import contextlib
import warnings
from typing import Any, overload

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.opening import open_store
from ...shards.store import Location
from ..inputs import find_sources
from ..inputs.folders import some_of
from ..tokenizing import resolve_tokenizer
from .builder import Builder
from .executors import open_workers
from .jobs import plan_jobs
from .options import Options
from .pool import Pool
from .summary import Summary


@overload
def build(inputs: Any, out: Location, *, tokenizer: Any, part: None = None, **options: Any) -> Corpus: ...
@overload
def build(
    inputs: Any, out: Location, *, tokenizer: Any, part: str | tuple[int, int], **options: Any
) -> None: ...
def build(inputs: Any, out: Location, *, tokenizer: Any, part: Any = None, **options: Any) -> Corpus | None:
    """Tokenize `inputs` into a corpus at `out`, a folder or URL, and return it.

    `inputs` is a path, folder, pattern or URL, a list of those, an iterable of texts or dicts, or a Hugging
    Face dataset. `tokenizer` is a hub name, a path or a loaded tokenizer. The options are the flags of
    `tokenfeed build`, with `_` for `-`:

    - reading: `format`, `field`, `unit`, `separator`, `encoding`, `on_error`, `max_record_bytes`;
    - storing: `kind`, `eos`, `special_tokens`, `loss_on`, `min_tokens`, `holdout`, `holdout_out`;
    - writing: `overwrite`, `append`, `storage_options`;
    - running: `workers`, `scheduler`, `executor` (any `concurrent.futures.Executor`), `part`.

    A build that was stopped goes on when it is called again. With `part="3/8"` it does one share of the work
    and returns None. Bad data raises a `DataError`, and a bad call a `UsageError`.
    """
    chosen = Options.of({**options, "part": part})
    summary = run_build(inputs, out, tokenizer, chosen)
    if summary.skipped_files:
        warnings.warn(f"Some records were skipped. See {some_of(summary.skipped_files)}.", stacklevel=2)
    return None if part is not None else Corpus(out, storage_options=chosen.storage_options)


def run_build(inputs: Any, out: Location, tokenizer: Any, options: Options) -> Summary:
    places = [out] if options.holdout_out is None else [out, options.holdout_out]
    stores = tuple(open_store(place, options.storage_options) for place in places)
    if len({store.url for store in stores}) < len(stores):
        raise UsageError(
            f"{option('holdout_out')} is the same folder as {option('out')}. Give each corpus its own."
        )
    sources = find_sources(
        inputs, options.reading(), options.storage_options, [store.url for store in stores]
    )
    jobs = plan_jobs(sources, options.reading())
    in_memory = any(store.url.startswith("memory:") for store in stores)
    with contextlib.ExitStack() as claims, open_workers(options, in_memory) as workers:
        if isinstance(workers.executor, Pool) and len(jobs) > 1:
            workers.executor.start(len(jobs))
        builder = Builder(options, sources, jobs, resolve_tokenizer(tokenizer), stores)
        if summary := builder.repeat(workers):
            return summary
        for destination in builder.destinations:
            claims.enter_context(destination.claim(shared=options.part is not None))
        return builder.run(workers)
