"""The steps of one build, from checking what its folder holds to publishing the corpus."""

import dataclasses
import warnings
from collections.abc import Sequence
from importlib.metadata import version

import msgspec

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.format.manifest import Counts, Labels, Manifest, Shard, digest, read_manifest
from ...shards.format.writer import Schema, publish
from ...shards.storage.store import Store
from ..inputs import Source, some_of
from ..progress import show_progress
from ..records.labelled import LabelledEncoder
from ..tokenizing import EngineMismatchError, ResolvedTokenizer
from ..tokenizing.reference import REFERENCE
from . import finishing
from .appending import refuse_conflicts, schema_for_append
from .classes import labels_of_build
from .destination import Destination
from .finishing import FinishedTask
from .holdouts import location_from
from .jobs import Job, plan_jobs
from .journal import FOLDER, PUBLISHING, Command, Journal, Publishing, in_order
from .keeping import refuse_empty, warn_of_unkept
from .options import Options, Part
from .recognising import stop_saving
from .repeating import (
    Manifests,
    Receipts,
    change_of_records,
    changed_inputs,
    evident_change,
    held_inputs,
    stored_parts,
    template_change,
    tokenizer_change,
)
from .running import Runner, Work
from .summary import BuildSummary
from .tasks import BuildRecipe
from .workers import WorkerSet

_LARGE_BYTES = 32 << 20


class Builder:
    """One build, in the two steps that `write_once` takes: `finished`, and if there is work to do, `run`."""

    def __init__(
        self,
        options: Options,
        sources: Sequence[Source],
        jobs: Sequence[Job],
        tokenizer: ResolvedTokenizer,
        stores: tuple[Store, ...],
    ) -> None:
        self.options, self.sources, self.jobs = options, sources, jobs
        self._given = sources, jobs
        self.part = None if options.part is None else Part.parse(options.part)
        if self.part and (local := [job.sources[0].label for job in jobs if job.local]):
            raise UsageError(f"{option('part')} cannot divide {some_of(local)}. Save it to a file first.")
        self.destinations = [Destination(store) for store in stores]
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
        #: Equal for the ranks of a job, even where each has its own copy of the files.
        self.work = digest(msgspec.json.encode([settings, [(each.name, each.size) for each in sources]]))
        is_templated = hasattr(encoder, "chat_template") and options.values["chat_template"] is None
        self._template = digest(msgspec.json.encode(tokenizer.chat_template)) if is_templated else None
        #: The manifests that an append adds to, or None for each.
        self._bases: list[Manifest | None] = []
        #: The inputs that were taken out of `sources`, because the corpus holds their documents.
        self.held: list[Source] = []
        #: For the inputs that have grown since the corpus stored them, by their `id`, the last line stored.
        self._stored_lines: dict[int, int] = {}

    def finished(self, workers: WorkerSet, waited: bool) -> BuildSummary | None:
        """The summary, if the corpus is already what this build would make it. None if there is work to do.

        It writes nothing to the corpus. A process that has `waited` for another does not overwrite its work.
        """
        (self.sources, self.jobs), self.held, self._stored_lines = self._given, [], {}
        publishing = self.journal.publishing()
        if publishing and publishing.command == self.command:
            self._bases = publishing.bases
        elif self.options.append:
            self._bases = [each.existing() for each in self.destinations]
        else:
            self._bases = [None] * len(self.destinations)
            if (waited or not self.options.overwrite) and (summary := self._repeat(workers)):
                return summary
            for destination in () if self.options.overwrite else self.destinations:
                destination.refuse_existing()
        self._continue_bases()
        if self._bases[0]:
            self._leave_out_stored(workers, self._bases[0])
        return None if self.sources else self._append_nothing(quietly=waited)

    def run(self, workers: WorkerSet) -> BuildSummary:
        bases = self._bases
        stop_saving(self.sources)
        if bases[0]:
            warn_of_unkept(self.journal.store.url, bases[0], self.recipe.reading.kept)
        parts = self._begin()
        tasks, reused = self._work(workers, parts)
        if self.recipe.tally and not self.part and tasks:
            tallies = finishing.tally(tasks, len(self.sources))
            if held := held_inputs(self.recipe.stores, bases, tallies):
                # A shard can hold several small files, so the tasks are planned again without the held ones.
                self._leave_out(held)
                if self.sources and (parts or not all(each.rereadable for each in self.sources)):
                    raise UsageError(f"{self._holds_already()}. Append the other inputs without these.")
                tasks, reused = self._work(workers, None)
        if self.held and not any(shards for task in tasks for shards in task.done.shards):
            for destination in reversed(self.destinations):
                destination.confirm()
                destination.sweep(destination.existing(), appended=True)
            return self._append_nothing()
        shards = [written.shard for task in tasks for written in task.done.shards[0]]
        summary = self._summarize(finishing.count(tasks), shards, tasks, reused)
        if self.part is None:
            self._publish(tasks, bases, summary)
        return summary

    def _repeat(self, workers: WorkerSet) -> BuildSummary | None:
        """The summary, if this build has made the corpus before. Refuses one that it may not overwrite."""
        if (manifest := self.destinations[0].existing()) is None:
            return None
        if change := self._change_since(manifest, workers):
            if self.options.overwrite:
                return None
            raise self._occupied(change)
        if later := [each.name for each in manifest.provenance.inputs[len(self.sources) :]]:
            url = self.journal.store.url
            warnings.warn(f"{url} also holds {some_of(later)}, appended later.", stacklevel=2)
        self.held = list(self.sources)
        return self._summarize(manifest.provenance.counts, manifest.shards)

    def _change_since(self, manifest: Manifest, workers: WorkerSet) -> str | None:
        """How this build differs from the one that began the corpus."""
        if change := self._tokenizer_change(self.journal.store, manifest):
            return f"it {change}"
        if change := evident_change(manifest, self.options.content(), self.sources):
            return change
        try:
            manifests = [manifest, *map(read_manifest, self.recipe.stores[1:])]
            for destination, each in zip(self.destinations, manifests, strict=True):
                destination.require(each.shards)
        except DataError:
            return "it lacks some of its files, or its holdout does"
        receipt = self.receipts.of_build(self.sources)
        # A part sees only some of the documents, so it leaves the rest to the build's last step.
        if self.part or receipt in self.receipts.load(manifests):
            return None
        stored = [[each.records for each in own.provenance.inputs[: len(self.sources)]] for own in manifests]
        if None in stored[0]:
            change = self._change_of_documents(manifests, workers)
        elif stored[-1] != stored[0]:
            change = "its holdout was made from other inputs"
        else:
            change = change_of_records(self.sources, stored[0], self.recipe, workers)
        if change is None:
            self.receipts.save(manifests, [receipt, *map(self.receipts.of, self.sources)])
        return change

    def _tokenizer_change(self, store: Store, manifest: Manifest) -> str | None:
        return tokenizer_change(store, manifest, self.tokenizer) or template_change(manifest, self._template)

    def _change_of_documents(self, manifests: Sequence[Manifest], workers: WorkerSet) -> str | None:
        """A corpus from before version 0.3.0 has no hashes of records, so this tokenizes the inputs."""
        recipe = self.recipe
        self.recipe = dataclasses.replace(recipe, tally=True, write=False)
        tasks, _ = self._work(workers, None)
        self.recipe = recipe
        by_corpus = finishing.tally(tasks, len(self.sources))
        for store, manifest, tallies in zip(recipe.stores, manifests, by_corpus, strict=True):
            if changed := changed_inputs(store, manifest, tallies):
                return f"it has other documents than {some_of([self.sources[at].label for at in changed])}"
        is_appended = "appended" in manifests[0].provenance.options
        if not is_appended and self._labels(tasks, [None] * len(manifests))[0] != manifests[0].labels:
            return "it has other classes"
        if finishing.kept_digest(tasks) != manifests[0].provenance.kept:
            return f"it has other values for {option('keep')}"
        return None

    def _occupied(self, change: str) -> UsageError:
        return UsageError(
            f"{self.journal.store.url} already holds a corpus from another build ({change}). "
            f"Pass {option('overwrite', True)} to replace it or {option('append', True)} to add to it, "
            "or choose another folder."
        )

    def _leave_out_stored(self, workers: WorkerSet, base: Manifest) -> None:
        """Leave out of an append the inputs that the corpus holds, and the old lines of grown ones."""
        # All parts must find the same inputs, and each machine has its own receipts.
        known = set() if self.part or self.journal.parts() else self.receipts.load(self._bases)
        held = {at for at, each in enumerate(self.sources) if self.receipts.of(each) in known}
        unknown = [at for at in range(len(self.sources)) if at not in held]
        matches = stored_parts([self.sources[at] for at in unknown], base, self.recipe, workers)
        for at, match in zip(unknown, matches, strict=True):
            if match.whole:
                held.add(at)
            elif match.line:
                self._stored_lines[id(self.sources[at])] = match.line
        self._leave_out(held)

    def _leave_out(self, held: set[int]) -> None:
        """Go on without these inputs of an append, whose documents the corpus holds already."""
        if held or self._stored_lines:
            self.held += [self.sources[at] for at in sorted(held)]
            self.sources = [each for at, each in enumerate(self.sources) if at not in held]
            lines = {
                at: line for at, each in enumerate(self.sources) if (line := self._stored_lines.get(id(each)))
            }
            self.jobs = plan_jobs(self.sources, self.options.reading(), lines)

    def _holds_already(self) -> str:
        labels = some_of([each.label for each in self.held])
        return f"{self.journal.store.url} already holds the documents of {labels}"

    def _append_nothing(self, quietly: bool = False) -> BuildSummary:
        if not quietly:
            warnings.warn(f"{self._holds_already()}, so nothing is added.", stacklevel=2)
        bases = self._bases
        self.receipts.save(bases, map(self.receipts.of, self.held))
        summary = self._summarize(Counts(read=0, stored=0), [])
        summary.documents = bases[0].provenance.counts.stored if bases[0] else 0
        return summary

    def _continue_bases(self) -> None:
        """Fit the recipe to the corpora that an append adds to, or refuse to add to them."""
        for store, base in reversed(list(zip(self.recipe.stores, self._bases, strict=True))):
            if base is None:
                continue
            if change := self._tokenizer_change(store, base):
                advice = "Append with the tokenizer that built it, or build a new corpus."
                raise UsageError(f"{store.url} {change}. {advice}")
            # A holdout records the share that it is, and holds nothing out itself.
            values = dict(self.options.values)
            if store is not self.journal.store:
                del values["holdout"]
            refuse_conflicts(store.url, base, values)
            schema = schema_for_append(store.url, base, self.recipe.schema)
            tally = self.recipe.tally or any(each.records is None for each in base.provenance.inputs)
            self.recipe = dataclasses.replace(self.recipe, schema=schema, tally=tally)
        encoder, labels = self.recipe.encoder, self._bases[0].labels if self._bases[0] else None
        if isinstance(encoder, LabelledEncoder) and labels and labels.declared and not encoder.label_names:
            encoder = dataclasses.replace(encoder, label_names=labels.names)
            self.recipe = dataclasses.replace(self.recipe, encoder=encoder)

    def _begin(self) -> int | None:
        """Record the command in the journal. Returns the number of parts, if this run has to join them."""
        if (publishing := self.journal.publishing()) and publishing.command != self.command:
            self.journal.store.delete(PUBLISHING)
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
        return None if self.journal.publishing() else self.journal.parts()

    def _work(self, workers: WorkerSet, parts: int | None) -> tuple[list[FinishedTask], int]:
        """The finished tasks, and how many of them an earlier run had finished."""
        try:
            works, reused = self._run_jobs(workers, parts)
        except EngineMismatchError as error:
            self.recipe = dataclasses.replace(self.recipe, encoder=self.recipe.encoder.with_reference())
            if self.recipe.write:
                self.journal.distrust(self.tokenizer.info.digest)
            if not all(source.rereadable for source in self.sources):
                if not self.recipe.write:
                    raise self._occupied("these inputs cannot be read twice, to compare them") from None
                raise DataError(f"{error} Run the same build again: it will use the reference.") from None
            again = " The other parts must be run again too." if self.part else ""
            warnings.warn(f"{error} Its work is being done again with the reference.{again}", stacklevel=2)
            works, reused = self._run_jobs(workers, None)
        return finishing.finished_tasks(works), reused

    def _run_jobs(self, workers: WorkerSet, parts: int | None) -> tuple[list[Work], int]:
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
            runner = Runner(recipe, workers, advance)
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
                f"{self.journal.store.url} lacks the work of part {names}. Run what is missing with the "
                "same inputs and options, then this step again. To start afresh, delete "
                f"{self.journal.store.path(FOLDER)}."
            )

    def _summarize(
        self, counts: Counts, shards: Sequence[Shard], tasks: Sequence[FinishedTask] = (), reused: int = 0
    ) -> BuildSummary:
        tokens, size = sum(shard.tokens for shard in shards), sum(shard.size for shard in shards)
        engines = sorted({task.done.engine for task in tasks if task.done.engine})
        return BuildSummary(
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
            already_held=[source.label for source in self.held],
            unchanged=bool(self.held) and not tasks,
            documents=None if self.part else counts.stored,
        )

    def _publish(
        self, tasks: Sequence[FinishedTask], bases: list[Manifest | None], summary: BuildSummary
    ) -> None:
        stores = self.recipe.stores
        contents = []
        is_any_stored = any(shards for task in tasks for shards in task.done.shards)
        for corpus, base in enumerate(bases):
            content = finishing.content_of(tasks, corpus, self.sources, self.options.content(), base)
            if not content.shards and not (base and is_any_stored):
                raise self._nothing_stored(tasks, corpus, summary)
            holdout = location_from(stores[0], stores[1].url) if stores[1:] and corpus == 0 else None
            provenance = msgspec.structs.replace(content.provenance, template=self._template, holdout=holdout)
            content = content._replace(provenance=provenance)
            contents.append(finishing.appended(stores[corpus], base, content) if base else content)
        refuse_empty(
            self.recipe.reading.kept, [facts for task in tasks for facts in task.done.kept], any(bases)
        )
        contents = [
            each._replace(labels=own) for each, own in zip(contents, self._labels(tasks, bases), strict=True)
        ]
        for destination, content in zip(self.destinations, contents, strict=True):
            destination.confirm()
            destination.require(written.shard for written in content.shards)
        self.journal.begin_publishing(Publishing(self.command, bases))
        skipped = finishing.skipped_records(self.journal, tasks, self.sources)
        first_input = len(bases[0].provenance.inputs) if bases[0] else 0
        listed = finishing.write_skipped(stores[0], skipped, first_input)
        # The holdout goes first, so a finished corpus always has its holdout.
        backwards, schema = range(len(stores))[::-1], self.recipe.schema
        manifests = {at: publish(stores[at], schema, self.tokenizer.json, *contents[at]) for at in backwards}
        for at in backwards:
            self.destinations[at].sweep(manifests[at], appended=bool(bases[at]), keep=() if at else listed)
        receipts = [*map(self.receipts.of, [*self.sources, *self.held])]
        receipts += self.receipts.load(bases) if any(bases) else [self.receipts.of_build(self.sources)]
        self.receipts.save([manifests[at] for at in range(len(stores))], receipts)
        if self.held:
            warnings.warn(f"{self._holds_already()}, so they are not added again.", stacklevel=2)
        if isinstance(self.recipe.encoder, LabelledEncoder) and (labels := manifests[0].labels):
            summary.label_names = labels.names or None
        summary.documents = manifests[0].provenance.counts.stored
        summary.holdout_out = stores[1].url if stores[1:] else None
        summary.skipped_files = [stores[0].path(name) for name in listed]

    def _labels(self, tasks: Sequence[FinishedTask], bases: Manifests) -> Sequence[Labels | None]:
        """For the corpus and any holdout."""
        if not isinstance(self.recipe.encoder, LabelledEncoder):
            return [None] * len(bases)
        named = [(store.url, base) for store, base in zip(self.recipe.stores, bases, strict=True)]
        return labels_of_build(self.recipe.encoder, tasks, self.sources, named)

    def _nothing_stored(self, tasks: Sequence[FinishedTask], corpus: int, summary: BuildSummary) -> DataError:
        if corpus:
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
