"""`build`: from inputs to a corpus."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, overload

import msgspec

from ...shards import Corpus, DataError, UsageError
from ...shards.manifest import Manifest, digest
from ...shards.opening import open_store
from ...shards.store import Location, Store
from ...shards.writer import Schema, publish
from ..inputs import Source, find_sources
from ..inputs.finding import some_of
from ..tokenizing import EngineMismatchError, ResolvedTokenizer, resolve_tokenizer
from ..tokenizing.reference import REFERENCE
from . import finishing
from .appending import schema_for_append
from .destination import Destination
from .executors import Workers, open_workers
from .jobs import Job, plan_jobs
from .journal import FOLDER, PUBLISHING, Command, Journal, Publishing, in_order
from .options import Options, Part
from .pool import Pool
from .progress import show_progress
from .running import Runner, Work
from .summary import Summary
from .tasks import Recipe

_LARGE_BYTES = 32 << 20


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
        raise UsageError("--holdout-out is the same place as --out. Give each corpus its own.")
    sources = find_sources(
        inputs, options.reading(), options.storage_options, [store.url for store in stores]
    )
    jobs = plan_jobs(sources, options.reading())
    in_memory = any(store.url.startswith("memory:") for store in stores)
    with contextlib.ExitStack() as claims, open_workers(options, in_memory) as workers:
        if isinstance(workers.executor, Pool) and len(jobs) > 1:
            workers.executor.start(len(jobs))
        run = _Build(options, sources, jobs, resolve_tokenizer(tokenizer), stores)
        for destination in run.destinations:
            claims.enter_context(destination.claim(shared=options.part is not None))
        return run.run(workers)


class _Build:
    def __init__(
        self,
        options: Options,
        sources: Sequence[Source],
        jobs: Sequence[Job],
        tokenizer: ResolvedTokenizer,
        stores: tuple[Store, ...],
    ) -> None:
        self.options, self.sources, self.jobs, self.tokenizer = options, sources, jobs, tokenizer
        self.part = None if options.part is None else Part.parse(options.part)
        if self.part and (unshared := [job.sources[0].label for job in jobs if job.local]):
            raise UsageError(f"--part cannot share out {some_of(unshared)}. Save it to a file first.")
        self.destinations = [Destination(store) for store in stores]
        self.journal = Journal(stores[0])
        encoder = options.encoder(tokenizer)
        self.recipe = Recipe(
            reading=options.reading(() if options.kind == "text" else encoder.fields),
            encoder=encoder,
            schema=Schema(tokenizer.info, encoder.columns),
            stores=stores,
            min_tokens=options.min_tokens,
            holdout=options.holdout,
        )
        facts = digest(msgspec.json.encode([tokenizer.info, tokenizer.chat_template, version("tokenfeed")]))
        settings = {**options.content(), "tokenizer": f"{tokenizer.info.name} {facts[:12]}"}
        self.command = Command(settings, [(source.name, source.stamp) for source in sources])

    def run(self, workers: Workers) -> Summary:
        bases = self._find_bases()
        parts = self._begin()
        try:
            works, reused = self._work(workers, parts)
        except EngineMismatchError as error:
            self.journal.distrust(self.tokenizer.info.digest)
            if not all(source.rereadable for source in self.sources):
                raise DataError(f"{error} Run the same command again: it will use the reference.") from None
            again = " The other parts must be run again too." if self.part else ""
            warnings.warn(f"{error} Its work is being done again with the reference.{again}", stacklevel=2)
            works, reused = self._work(workers, None)
        tasks = finishing.place_tasks(works)
        summary = self._summarize(tasks, reused)
        if self.part is None:
            self._publish(tasks, bases, summary)
        return summary

    def _find_bases(self) -> list[Manifest | None]:
        """The corpora to add to. This is where an existing corpus is protected."""
        publishing = self.journal.publishing()
        if publishing and publishing.command == self.command:
            bases = publishing.bases
        else:
            if not (self.options.overwrite or self.options.append):
                for destination in self.destinations:
                    destination.refuse_existing("--overwrite to replace it or --append to add to it")
            bases = [each.existing() if self.options.append else None for each in self.destinations]
        for store, base in reversed(list(zip(self.recipe.stores, bases, strict=True))):
            if base is not None:
                schema = schema_for_append(
                    store.url, base, self.recipe.schema, self.options.content(), self.sources
                )
                self.recipe = dataclasses.replace(self.recipe, schema=schema)
        if publishing and publishing.command != self.command:
            self.journal.store.delete(PUBLISHING)
        return bases

    def _begin(self) -> int | None:
        """Note the command. Returns the number of parts, if this is the last step of a build in parts."""
        earlier = self.journal.command()
        if earlier and (changes := self.command.changes_since(earlier)) and self.journal.has_work():
            warnings.warn(
                f"The unfinished build in {self.journal.store.url} was different ({'; '.join(changes)}). "
                "The work that this affects has to be done again.",
                stacklevel=2,
            )
        if earlier != self.command:
            self.journal.begin(self.command)
        if self.part:
            self.journal.begin_part(self.part)
            return None
        for destination in self.destinations:
            destination.begin()
        return None if self.journal.publishing() else self.journal.parts()

    def _work(self, workers: Workers, parts: int | None) -> tuple[list[Work], int]:
        recipe = self.recipe
        if self.journal.distrusts(self.tokenizer.info.digest):
            recipe = dataclasses.replace(recipe, encoder=recipe.encoder.with_reference())
        self.recipe = recipe
        settings = digest(msgspec.json.encode([self.command.settings, recipe.encoder.fast, recipe.schema]))
        jobs = [job for number, job in enumerate(self.jobs) if self.part is None or self.part.has(number)]
        keys = [job.key(settings) for job in jobs]
        works = list(map(Work, jobs, keys, self.journal.finished(keys, recipe.reading, recipe.stores)))
        if parts:
            self._refuse_missing_parts(works, parts)
        self._warn_if_slow(jobs)
        known = all(source.size is not None for source in self.sources)
        with show_progress("Tokenizing", sum(job.stored_bytes for job in jobs) if known else None) as advance:
            runner = Runner(recipe, workers, advance)
            runner.run(works)
        return works, runner.reused

    def _warn_if_slow(self, jobs: Sequence[Job]) -> None:
        """The summary says so too, but after hours that is too late."""
        encoder = self.recipe.encoder
        large = sum(job.text_bytes for job in jobs) > _LARGE_BYTES
        if large and (advice := encoder.advice(REFERENCE)) and encoder.engine == REFERENCE:
            warnings.warn(advice, stacklevel=2)

    def _refuse_missing_parts(self, works: Sequence[Work], total: int) -> None:
        missing = sorted({at % total + 1 for at, work in enumerate(works) if in_order(work.done) is None})
        if missing:
            names = ", ".join(
                f"{number}/{total}" + " (also called 0)" * (number == total) for number in missing
            )
            raise DataError(
                f"{self.journal.store.url} lacks the work of --part {names}. Run what is missing with the "
                "same inputs and options, then this command again. To start afresh, delete "
                f"{self.journal.store.path(FOLDER)}."
            )

    def _summarize(self, tasks: Sequence[finishing.Placed], reused: int) -> Summary:
        counts = finishing.count(tasks)
        shards = [written.shard for task in tasks for written in task.done.shards[0]]
        tokens, size = sum(shard.tokens for shard in shards), sum(shard.size for shard in shards)
        engines = sorted({task.done.engine for task in tasks if task.done.engine})
        return Summary(
            out=self.journal.store.url,
            **msgspec.structs.asdict(counts),
            tokens=tokens,
            bytes=size,
            bytes_per_token=size / tokens if tokens else None,
            engine=", ".join(engines) or None,
            advice=self.recipe.encoder.advice(engines[-1]) if engines else None,
            tasks=len(tasks),
            reused_tasks=reused,
            part=str(self.part) if self.part else None,
        )

    def _publish(
        self, tasks: Sequence[finishing.Placed], bases: list[Manifest | None], summary: Summary
    ) -> None:
        stores = self.recipe.stores
        contents = []
        for corpus, base in enumerate(bases):
            content = finishing.content_of(tasks, corpus, self.sources, self.options.content())
            if not content.shards and (corpus == 0 or base is None):
                raise self._nothing_stored(tasks, corpus, summary)
            contents.append(finishing.appended(stores[corpus], base, content) if base else content)
        for destination, content in zip(self.destinations, contents, strict=True):
            destination.confirm()
            destination.require(written.shard for written in content.shards)
        self.journal.begin_publishing(Publishing(self.command, bases))
        skipped = finishing.skipped_records(self.journal, tasks, self.sources)
        listed = finishing.write_skipped(
            stores[0], skipped, len(bases[0].provenance.inputs) if bases[0] else 0
        )
        # The holdout goes first, so a finished corpus always has its holdout.
        backwards = range(len(stores))[::-1]
        manifests = {
            at: publish(stores[at], self.recipe.schema, self.tokenizer.json, *contents[at])
            for at in backwards
        }
        for at in backwards:
            self.destinations[at].sweep(manifests[at], appended=bool(bases[at]), keep=() if at else listed)
        summary.documents = manifests[0].provenance.counts.stored
        summary.holdout_out = stores[1].url if stores[1:] else None
        summary.skipped_files = [stores[0].path(name) for name in listed]

    def _nothing_stored(self, tasks: Sequence[finishing.Placed], corpus: int, summary: Summary) -> DataError:
        if corpus:
            return DataError(
                f"--holdout {self.options.holdout} chose none of the {summary.stored:,} documents, and a "
                "corpus cannot be empty. Give a larger share."
            )
        labels = some_of([source.label for source in self.sources])
        if not summary.read:
            return DataError(f"There are no records in {labels}, so there is no corpus. Check the inputs.")
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary.skipped.items())
        first = next(finishing.skipped_records(self.journal, tasks, self.sources), None)
        advice = "First, {input} line {line:,}: {message}.".format(**first) if first else "Check the inputs."
        return DataError(f"Every record in {labels} was skipped ({reasons}), so there is no corpus. {advice}")
