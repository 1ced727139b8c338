"""The steps of one build, from checking what its folder holds to publishing the corpus."""

import dataclasses
import warnings
from collections.abc import Sequence
from importlib.metadata import version

import msgspec

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.format.manifest import Counts, Manifest, Provenance, Shard, digest
from ...shards.format.reader import ShardReader
from ...shards.format.writer import Schema
from ...shards.storage.store import Store
from ..inputs import Source, some_of
from ..progress import show_progress
from ..tokenizing import EngineMismatchError, ResolvedTokenizer
from ..tokenizing.reference import REFERENCE
from . import finishing
from .appending import refuse_conflicts, schema_for_append
from .claims import PUBLISHING, UNFINISHED
from .classes import labels_of_build
from .comparing import Comparison, Receipts
from .destination import Content, Destination, publish, write_once
from .finishing import FinishedTask
from .jobs import Job, plan_jobs
from .journal import Command, Journal, Publishing, in_order
from .keeping import refuse_empty, refuse_unfilled
from .options import Options, Part
from .outputs import Output, location_from
from .recognising import stop_saving
from .running import Runner, Work
from .summary import BuildSummary
from .tasks import BuildRecipe
from .workers import WorkerSet

# Inputs of this size take long enough for a faster engine to matter.
_LARGE_BYTES = 32 << 20


class Builder:
    """One build. Start reading at `build`, which takes two steps: `_finished`, and if need be `_write`."""

    def __init__(
        self,
        options: Options,
        sources: Sequence[Source],
        jobs: Sequence[Job],
        tokenizer: ResolvedTokenizer,
        stores: tuple[Store, ...],
        workers: WorkerSet,
    ) -> None:
        self.options, self.sources, self.jobs, self.workers = options, sources, jobs, workers
        self._given = sources, jobs
        self.part = None if options.part is None else Part.parse(options.part)
        if self.part and (local := [job.sources[0].label for job in jobs if job.local]):
            raise UsageError(f"{option('part')} cannot divide {some_of(local)}. Save it to a file first.")
        self.outputs = [Output(Destination(store), number) for number, store in enumerate(stores)]
        self.corpus = self.outputs[0]
        self.journal = Journal(stores[0])
        encoder = options.encoder(tokenizer)
        # An encoder may add tokens of its own, which the corpus has to record.
        self.tokenizer = tokenizer = encoder.tokenizer
        self.recipe = BuildRecipe(
            reading=options.reading(encoder.fields),
            encoder=encoder,
            schema=Schema(tokenizer.info, encoder.columns),
            stores=stores,
            min_tokens=options.min_tokens,
            holdout=options.holdout,
        )
        facts = digest(msgspec.json.encode([tokenizer.info, tokenizer.chat_template, version("tokenfeed")]))
        settings = {**options.content(), "tokenizer": f"{tokenizer.info.name} {facts[:12]}"}
        self.command = Command(settings, [(source.name, source.stamp) for source in sources])
        self.receipts = Receipts(settings, self.recipe.reading)
        # The ranks of a job must agree on this, even where each has its own copy of the files.
        self._work_name = digest(
            msgspec.json.encode([settings, [(each.name, each.size) for each in sources]])
        )
        is_templated = hasattr(encoder, "chat_template") and options.values["chat_template"] is None
        self._template = digest(msgspec.json.encode(tokenizer.chat_template)) if is_templated else None
        #: The inputs that were taken out of `sources`, because the corpus holds their documents.
        self.held: list[Source] = []
        #: For each of `sources`, the last line that the corpus holds if the input has grown since, or 0.
        self._stored_lines = [0] * len(sources)

    def build(self) -> BuildSummary:
        return write_once(
            [each.destination for each in self.outputs],
            self._work_name,
            self._finished,
            self._write,
            shared=self.part is not None,
            rereadable=all(source.rereadable for source in self.sources),
        )

    @property
    def _comparison(self) -> Comparison:
        return Comparison(
            self.options, self.recipe, self.outputs, self.receipts, self.workers, self._template
        )

    @property
    def _bases(self) -> list[Manifest | None]:
        return [each.base for each in self.outputs]

    def _finished(self, waited: bool) -> BuildSummary | None:
        """The summary, if the corpus is already what this build would make it. None if there is work to do.

        It writes nothing to the corpus, and is called again whenever another process has written there.
        """
        (self.sources, self.jobs), self.held = self._given, []
        self._stored_lines = [0] * len(self.sources)
        publishing = self.journal.publishing()
        # A build that was stopped while it published may find its own manifests, which it must not refuse.
        resumed = publishing if publishing and publishing.command == self.command else None
        for output in self.outputs:
            if resumed:
                output.base = resumed.bases[output.number]
            else:
                output.base = output.destination.existing() if self.options.append else None
        if not (resumed or self.options.append) and (summary := self._built_before(waited)):
            return summary
        self._continue_bases()
        if self.corpus.base:
            # All parts must leave out the same inputs, and each machine has its own receipts.
            in_parts = bool(self.part or self.journal.parts())
            matches = self._comparison.stored_parts(self.sources, self.corpus.base, use_receipts=not in_parts)
            self._stored_lines = [match.line for match in matches]
            self._leave_out({at for at, match in enumerate(matches) if match.whole})
        return None if self.sources else self._append_nothing(quietly=waited)

    def _write(self) -> BuildSummary:
        stop_saving(self.sources)
        for output in self.outputs:
            if output.base and not self.options.allow_missing_columns:
                refuse_unfilled(output.store.url, output.base, self.recipe.reading.kept)
        parts = self._begin()
        tasks, reused = self._work(parts)
        if (
            self.recipe.tally
            and not self.part
            and (held := self._comparison.held_by_documents(tasks, len(self.sources)))
        ):
            # A shard can hold several small files, so the tasks are planned again without the held ones.
            self._leave_out(held)
            if self.sources and (parts or not all(each.rereadable for each in self.sources)):
                raise UsageError(f"{self._holds_already()}. Append the other inputs without these.")
            tasks, reused = self._work(None)
        if self.held and not finishing.stores_any(tasks):
            for output in reversed(self.outputs):
                output.destination.confirm()
                output.destination.sweep(output.destination.existing(), appended=True)
            return self._append_nothing()
        shards = [written.shard for task in tasks for written in task.given_to(self.corpus).shards]
        summary = self._summarize(finishing.count(tasks, self.corpus), shards, tasks, reused)
        if self.part is None:
            self._publish(tasks, summary)
        return summary

    def _built_before(self, waited: bool) -> BuildSummary | None:
        """The summary, if this build has made the corpus before. Refuses one that it may not overwrite."""
        manifest = self.corpus.destination.already_built(
            lambda old: self._comparison.difference(old, self.sources, self._tokenize_only),
            overwrite=self.options.overwrite,
            waited=waited,
            can_append=True,
        )
        if manifest is None:
            for output in self.outputs:
                if output.is_holdout and not self.options.overwrite and output.destination.existing():
                    raise output.destination.occupied(f"it is not the holdout of {self.corpus.store.url}")
            return None
        if later := [each.name for each in manifest.provenance.inputs[len(self.sources) :]]:
            warnings.warn(
                f"{self.corpus.store.url} also holds {some_of(later)}, appended later.", stacklevel=2
            )
        self.held = list(self.sources)
        return self._summarize(manifest.provenance.counts, manifest.shards)

    def _tokenize_only(self) -> list[FinishedTask]:
        """Run all tasks for the tallies of their documents, and store nothing."""
        recipe = self.recipe
        self.recipe = dataclasses.replace(recipe, tally=True, write=False)
        tasks, _ = self._work(None)
        self.recipe = recipe
        return tasks

    def _leave_out(self, held: set[int]) -> None:
        """Plan an append again, without the inputs of these numbers and the stored lines of grown inputs."""
        if held or any(self._stored_lines):
            self.held += [self.sources[at] for at in sorted(held)]
            self.sources = [each for at, each in enumerate(self.sources) if at not in held]
            self._stored_lines = [line for at, line in enumerate(self._stored_lines) if at not in held]
            lines = {at: line for at, line in enumerate(self._stored_lines) if line}
            self.jobs = plan_jobs(self.sources, self.options.reading(), lines)

    def _holds_already(self) -> str:
        labels = some_of([each.label for each in self.held])
        return f"{self.corpus.store.url} already holds the documents of {labels}"

    def _append_nothing(self, quietly: bool = False) -> BuildSummary:
        if not quietly:
            warnings.warn(f"{self._holds_already()}, so nothing is added.", stacklevel=2)
        self.receipts.save(self._bases, map(self.receipts.of, self.held))
        summary = self._summarize(Counts(read=0, stored=0), [])
        summary.documents = self.corpus.base.provenance.counts.stored if self.corpus.base else 0
        return summary

    def _continue_bases(self) -> None:
        """Fit the recipe to the corpora that an append adds to, or refuse to add to them."""
        for output in reversed(self.outputs):
            store, base = output.store, output.base
            if base is None:
                continue
            if change := self._comparison.tokenizer_change(store, base):
                advice = "Append with the tokenizer that built it, or build a new corpus."
                raise UsageError(f"{store.url} {change}. {advice}")
            # A holdout records the share that it is, and holds nothing out itself.
            values = dict(self.options.values)
            if output.is_holdout:
                del values["holdout"]
            refuse_conflicts(store.url, base, values)
            schema = schema_for_append(store.url, base, self.recipe.schema)
            # An input that has no hashes of its records can be recognised only by its documents.
            tally = self.recipe.tally or any(each.records is None for each in base.provenance.inputs)
            self.recipe = dataclasses.replace(self.recipe, schema=schema, tally=tally)
        if self.corpus.base:
            encoder = self.recipe.encoder.for_append(ShardReader(self.corpus.store, self.corpus.base, None))
            self.recipe = dataclasses.replace(self.recipe, encoder=encoder)

    def _begin(self) -> int | None:
        """Record the command in the journal. Returns the number of parts, if this run has to join them."""
        if (publishing := self.journal.publishing()) and publishing.command != self.command:
            self.journal.store.delete(PUBLISHING)
        earlier = self.journal.command()
        if earlier and (changes := self.command.changes_since(earlier)) and self.journal.has_work():
            warnings.warn(
                f"The unfinished build in {self.corpus.store.url} was different ({'; '.join(changes)}). "
                "The work that this affects has to be done again.",
                stacklevel=2,
            )
        if earlier != self.command:
            self.journal.begin(self.command)
        if self.part:
            self.journal.begin_part(self.part)
            return None
        return None if self.journal.publishing() else self.journal.parts()

    def _work(self, parts: int | None) -> tuple[list[FinishedTask], int]:
        """Run the tasks. Returns them all, and how many of them an earlier run had finished.

        If a fast engine is caught giving other ids than the reference, all are run again with the reference.
        """
        try:
            works, reused = self._run_jobs(parts)
        except EngineMismatchError as error:
            self.recipe = dataclasses.replace(self.recipe, encoder=self.recipe.encoder.with_reference())
            if self.recipe.write:
                self.journal.distrust(self.tokenizer.info.digest)
            if not all(source.rereadable for source in self.sources):
                if not self.recipe.write:
                    change = "these inputs cannot be read twice, to compare them"
                    raise self.corpus.destination.occupied(change, can_append=True) from None
                raise DataError(f"{error} Run the same build again: it will use the reference.") from None
            again = " The other parts must be run again too." if self.part else ""
            warnings.warn(f"{error} Its work is being done again with the reference.{again}", stacklevel=2)
            works, reused = self._run_jobs(None)
        return finishing.finished_tasks(works), reused

    def _run_jobs(self, parts: int | None) -> tuple[list[Work], int]:
        recipe = self.recipe
        if self.journal.distrusts(self.tokenizer.info.digest):
            recipe = self.recipe = dataclasses.replace(recipe, encoder=recipe.encoder.with_reference())
        facts = [self.command.settings, recipe.encoder.fast, recipe.schema]
        settings = digest(msgspec.json.encode(facts + ["tally"] * recipe.tally))
        jobs = [job for number, job in enumerate(self.jobs) if self.part is None or self.part.has(number)]
        keys = [job.key(settings) for job in jobs]
        works = list(map(Work, jobs, keys, self.journal.finished(keys, recipe.reading, recipe.stores)))
        if parts:
            self._refuse_missing_parts(works, parts)
        self._warn_if_slow(jobs)
        known = all(source.size is not None for source in self.sources)
        title = "Tokenizing" if recipe.write else "Comparing with the corpus"
        with show_progress(title, sum(job.stored_bytes for job in jobs) if known else None) as advance:
            runner = Runner(recipe, self.workers, advance)
            runner.run(works)
        return works, runner.reused

    def _warn_if_slow(self, jobs: Sequence[Job]) -> None:
        """Warn now that a faster engine exists. The summary repeats it, but may come hours later."""
        encoder = self.recipe.encoder
        large = sum(job.text_bytes for job in jobs) > _LARGE_BYTES
        if large and (advice := encoder.advice(REFERENCE)) and encoder.engine == REFERENCE:
            warnings.warn(advice, stacklevel=2)

    def _refuse_missing_parts(self, works: Sequence[Work], total: int) -> None:
        missing = sorted({at % total + 1 for at, work in enumerate(works) if in_order(work.done) is None})
        if missing:
            names = ", ".join(f"{each}/{total}" + " (also called 0)" * (each == total) for each in missing)
            raise DataError(
                f"{self.corpus.store.url} lacks the work of part {names}. Run what is missing with the "
                "same inputs and options, then this step again. To start afresh, delete "
                f"{self.journal.store.path(UNFINISHED)}."
            )

    def _summarize(
        self, counts: Counts, shards: Sequence[Shard], tasks: Sequence[FinishedTask] = (), reused: int = 0
    ) -> BuildSummary:
        tokens, size = sum(shard.tokens for shard in shards), sum(shard.size for shard in shards)
        engines = sorted({task.done.engine for task in tasks if task.done.engine})
        return BuildSummary(
            out=self.corpus.store.url,
            **msgspec.structs.asdict(counts),
            tokens=tokens,
            bytes=size,
            bytes_per_token=size / tokens if tokens else None,
            engine=", ".join(engines) or None,
            advice=self.recipe.encoder.advice(engines[-1]) if engines else None,
            tasks=len(tasks),
            reused_tasks=reused,
            part=str(self.part) if self.part else None,
            already_held=[source.label for source in self.held],
            unchanged=bool(self.held) and not tasks,
            documents=None if self.part else counts.stored,
        )

    def _publish(self, tasks: Sequence[FinishedTask], summary: BuildSummary) -> None:
        for output in self.outputs:
            has_new = any(task.given_to(output).shards for task in tasks)
            if not has_new and not (output.base and finishing.stores_any(tasks)):
                raise self._nothing_stored(tasks, output, summary)
        bases = self._bases
        refuse_empty(self.recipe.reading.kept, finishing.kept_facts(tasks), appending=any(bases))
        contents = {each.destination: self._content(tasks, each) for each in self.outputs}
        published = publish(contents, resume_note=msgspec.json.encode(Publishing(self.command, bases)))
        receipts = [*map(self.receipts.of, [*self.sources, *self.held])]
        receipts += self.receipts.load(bases) if any(bases) else [self.receipts.of_build(self.sources)]
        self.receipts.save([each.manifest for each in published], receipts)
        if self.held:
            warnings.warn(f"{self._holds_already()}, so they are not added again.", stacklevel=2)
        manifest, skipped_files = published[0]
        summary.label_names = (manifest.labels.names or None) if manifest.labels else None
        summary.documents = manifest.provenance.counts.stored
        summary.holdout_out = self._holdout_url
        summary.skipped_files = [self.corpus.store.path(name) for name in skipped_files]

    @property
    def _holdout_url(self) -> str | None:
        return next((each.store.url for each in self.outputs if each.is_holdout), None)

    def _content(self, tasks: Sequence[FinishedTask], output: Output) -> Content:
        shards, annotations = finishing.shards_and_columns(
            tasks, output, self.sources, self.recipe.reading.kept
        )
        # Only the corpus lists the skipped records, and says where the holdout is.
        holdout = None if output.is_holdout else self._holdout_url
        skipped = finishing.skipped_records(self.journal, () if output.is_holdout else tasks, self.sources)
        content = Content(
            schema=self.recipe.schema,
            tokenizer_json=self.tokenizer.json,
            shards=shards,
            provenance=Provenance(
                inputs=finishing.recorded_inputs(tasks, self.sources),
                options=self.options.content(),
                counts=finishing.count(tasks, output),
                template=self._template,
                holdout=holdout and location_from(output.store, holdout),
            ),
            annotations=annotations,
            labels=labels_of_build(self.recipe.encoder, tasks, self.sources, self.outputs, output),
            extra_files=finishing.skipped_files(skipped, output.base),
        )
        return finishing.appended(output.store, output.base, content) if output.base else content

    def _nothing_stored(
        self, tasks: Sequence[FinishedTask], output: Output, summary: BuildSummary
    ) -> DataError:
        if output.is_holdout:
            return DataError(
                f"{option('holdout', self.options.holdout)} chose none of the {summary.stored:,} documents, "
                "and a corpus cannot be empty. Give a larger fraction."
            )
        labels = some_of([source.label for source in self.sources])
        if not summary.read:
            return DataError(f"There are no records in {labels}, so there is no corpus. Check the inputs.")
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary.skipped.items())
        first = next(finishing.skipped_records(self.journal, tasks, self.sources), None)
        advice = "First, {input} line {line:,}: {message}.".format(**first) if first else "Check the inputs."
        return DataError(f"Every record in {labels} was skipped ({reasons}), so there is no corpus. {advice}")
