"""`build`: from inputs to a corpus."""

import warnings
from typing import Any, overload

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.storage.opening import open_store
from ...shards.storage.store import Location
from ..editing.copying import store_corpora
from ..inputs import find_sources, some_of
from ..tokenizing import resolve_tokenizer
from .appending import options_for
from .builder import Builder
from .destination import write_once
from .jobs import plan_jobs
from .options import OPTIONS, Options
from .pool import Pool
from .ready_masks import for_masks, may_have_masks
from .recognising import rewindable
from .summary import BuildSummary
from .workers import open_workers


@overload
def build(
    inputs: Any, out: Location, *, tokenizer: Any = None, part: None = None, **options: Any
) -> Corpus: ...
@overload
def build(
    inputs: Any, out: Location, *, tokenizer: Any, part: str | tuple[int, int], **options: Any
) -> None: ...
def build(
    inputs: Any, out: Location, *, tokenizer: Any = None, part: Any = None, **options: Any
) -> Corpus | None:
    """Tokenize records into a corpus, or store a view or several corpora as one.

    A build that was stopped goes on when it is called again. One that was finished returns its corpus. Of
    several processes that make the same call at once, one builds, and the others wait and return its corpus.

    Args:
        inputs: A path, folder, pattern or URL, a list of those, an iterable of texts or dicts, or a Hugging
            Face dataset. Or a `Corpus`, a view or a list of them, whose documents are copied with their
            columns and origins. Only `overwrite`, `storage_options` and `label_names` go with those.
        out: The folder or URL of the corpus.
        tokenizer: A hub name, a path, or an object of `transformers`, `tokenizers`, `sentencepiece` or
            `tiktoken`. A copy takes none.
        part: As in "3/8" or (3, 8), to do only the third of eight parts of the work. A last call without
            `part` makes the corpus.
        **options: Every flag of `tokenfeed build --help`, with `_` for `-`, as in `field="content"`,
            `kind="chat"`, `eos=False`, `append=True` or `workers=4`. Python also has `executor`, any
            `concurrent.futures.Executor` to run the tasks on, and `storage_options`, which go to fsspec.

    Returns:
        The corpus, or None with `part`.

    Raises:
        DataError: An input is missing, or has a bad record and `on_error` is "fail", or `out` cannot be
            written.
        UsageError: The options cannot work, or `out` holds a corpus from other inputs or options and neither
            `overwrite` nor `append` is set.

    Example:
        >>> from tokenfeed.tools import build
        >>> records = [{"content": "Hello world"}, {"content": "Goodbye"}]
        >>> corpus = build(records, "greetings/", tokenizer="openai-community/gpt2", field="content")
        >>> len(corpus), corpus[0].tolist()
        (2, [15496, 995, 50256])
    """
    keywords = {**options, "part": part}
    corpora = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if any(isinstance(each, Corpus) for each in corpora):
        return _copy(corpora, out, tokenizer, Options.of(keywords))
    chosen = options_for(out, keywords)
    if tokenizer is None:
        raise UsageError(f"build() needs a tokenizer, as in {option('tokenizer', 'openai-community/gpt2')}.")
    summary = run_build(inputs, out, tokenizer, chosen)
    if summary.skipped_files:
        warnings.warn(f"Some records were skipped. See {some_of(summary.skipped_files)}.", stacklevel=2)
    return None if part is not None else Corpus(out, storage_options=chosen.storage_options)


def _copy(corpora: list[Any], out: Location, tokenizer: Any, options: Options) -> Corpus:
    given = [name for name, value in options.values.items() if value != OPTIONS[name].default]
    given += ["tokenizer"] * (tokenizer is not None)
    if unused := [name for name in given if name not in ("overwrite", "storage_options", "label_names")]:
        advice = "To add to a corpus, list it first" if "append" in unused else "Leave it out"
        name = option(unused[0])
        raise UsageError(f"{name} is not for corpora, whose documents are only copied. {advice}.")
    if not all(isinstance(each, Corpus) for each in corpora):
        raise UsageError("The inputs mix corpora with other things. Open each corpus as Corpus(path).")
    return store_corpora(
        corpora, out, options.overwrite, options.storage_options, options.values["label_names"]
    )


def run_build(inputs: Any, out: Location, tokenizer: Any, options: Options) -> BuildSummary:
    locations = [out] if options.holdout_out is None else [out, options.holdout_out]
    stores = tuple(open_store(location, options.storage_options) for location in locations)
    urls, reading = [store.url for store in stores], options.reading()
    if len(set(urls)) < len(urls):
        finding = f"{option('holdout_out')} is the same folder as {option('out')}"
        raise UsageError(f"{finding}. Give each corpus its own.")
    sources = find_sources(inputs, reading, options.storage_options, urls)
    if may_have_masks(options):
        tokenizer = resolve_tokenizer(tokenizer)
        sources[0], options = for_masks(sources[0], tokenizer, options)
    if options.append or options.overwrite:
        sources = list(map(rewindable, sources))
    jobs = plan_jobs(sources, reading, {})
    in_memory = any(store.url.startswith("memory:") for store in stores)
    with open_workers(options, in_memory) as workers:
        if isinstance(workers.executor, Pool) and len(jobs) > 1:
            workers.executor.start(len(jobs))
        builder = Builder(options, sources, jobs, resolve_tokenizer(tokenizer), stores)
        return write_once(
            builder.destinations,
            builder.work,
            lambda waited: builder.finished(workers, waited),
            lambda: builder.run(workers),
            shared=options.part is not None,
            rereadable=all(source.rereadable for source in sources),
        )
