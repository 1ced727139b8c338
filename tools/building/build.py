"""`build`: from inputs to a corpus."""

import dataclasses
import warnings
from itertools import chain, islice
from typing import Any, overload

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.storage.opening import open_store
from ...shards.storage.store import Location
from ..editing.copying import store_corpora
from ..inputs import File, Kept, Source, find_sources, read_records, some_of
from ..records.ready_ids import keys_beside
from ..records.text import TextEncoder
from ..tokenizing import ResolvedTokenizer, resolve_tokenizer
from .appending import options_for
from .builder import Builder
from .jobs import plan_jobs
from .options import OPTIONS, Options
from .pool import Pool
from .recognising import rewindable
from .summary import BuildSummary
from .workers import open_workers

_RECORDS_LOOKED_AT = 1000
_OPTIONS_OF_A_COPY = ("overwrite", "storage_options", "label_names", "allow_missing_columns")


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
            columns and origins. Only `overwrite`, `storage_options`, `label_names` and
            `allow_missing_columns` go with those.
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

    Examples:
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
    if unused := [name for name in given if name not in _OPTIONS_OF_A_COPY]:
        advice = "To add to a corpus, list it first" if "append" in unused else "Leave it out"
        name = option(unused[0])
        raise UsageError(f"{name} is not for corpora, whose documents are only copied. {advice}.")
    if not all(isinstance(each, Corpus) for each in corpora):
        raise UsageError("The inputs mix corpora with other things. Open each corpus as Corpus(path).")
    return store_corpora(
        corpora,
        out,
        options.overwrite,
        options.storage_options,
        options.values["label_names"],
        allow_missing_columns=options.allow_missing_columns,
    )


def run_build(inputs: Any, out: Location, tokenizer: Any, options: Options) -> BuildSummary:
    """Tokenize inputs into a corpus. Both `build` and the command call this."""
    locations = [out] if options.holdout_out is None else [out, options.holdout_out]
    stores = tuple(open_store(location, options.storage_options) for location in locations)
    urls, reading = [store.url for store in stores], options.reading()
    if len(set(urls)) < len(urls):
        finding = f"{option('holdout_out')} is the same folder as {option('out')}"
        raise UsageError(f"{finding}. Give each corpus its own.")
    sources = find_sources(inputs, reading, options.storage_options, urls)
    if _may_have_masks(options):
        tokenizer = resolve_tokenizer(tokenizer)
        sources[0], options = _choose_kind(sources[0], tokenizer, options)
    # These builds may read an input to compare it with the corpus, and then again to store it.
    if options.append or options.overwrite:
        sources = list(map(rewindable, sources))
    jobs = plan_jobs(sources, reading, {})
    in_memory = any(store.url.startswith("memory:") for store in stores)
    with open_workers(options, in_memory) as workers:
        if isinstance(workers.executor, Pool) and len(jobs) > 1:
            workers.executor.start(len(jobs))
        return Builder(options, sources, jobs, resolve_tokenizer(tokenizer), stores, workers).build()


def _may_have_masks(options: Options) -> bool:
    """Whether the build reads ready ids as plain text. The kind "chat" cannot add a BOS to them."""
    return options.kind == "text" and bool(keys_beside(options.values["field"])) and not options.values["bos"]


def _choose_kind(first: Source, tokenizer: ResolvedTokenizer, options: Options) -> tuple[Source, Options]:
    """Switch to the kind "chat" if the ready ids of the first input come with a loss mask.

    A corpus's columns are fixed before its first record is stored, so the first records have to decide.
    Returns the input, with the records that were looked at put back, and the options.
    """
    sample = first
    if not first.rereadable:
        if isinstance(first, File):
            return first, options
        rest = iter(first.records)
        head = list(islice(rest, _RECORDS_LOOKED_AT))
        sample = dataclasses.replace(first, records=head)
        first = dataclasses.replace(first, records=chain(head, rest))
    encoder = options.encoder(tokenizer)
    assert isinstance(encoder, TextEncoder)
    groups = read_records(dataclasses.replace(sample), options.reading(encoder.fields))
    values = islice(chain.from_iterable(group.values for group in groups), _RECORDS_LOOKED_AT)
    records = (each.content if isinstance(each, Kept) else each for each in values)
    if any(isinstance(each, dict) and encoder.has_mask(each) for each in records):
        options = dataclasses.replace(options, kind="chat", values={**options.values, "kind": "chat"})
    return first, options
