"""Finding, before any training, why a stream's batches would not work with a model."""

import itertools
import os
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import transformers

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.corpus import query_of
from ...shards.scan import scan
from ..layouts.base import PackedLayout
from ..objectives import CausalLM, MaskedLM
from ..objectives.base import Finding
from ..objectives.unlabelled import Unlabelled
from ..reading.pipeline import Pipeline
from .facts import ModelFacts, inspect_model
from .packing import find_leaks

#: How much of each corpus is searched for a special token: about 16 million tokens.
_STRETCHES_SEARCHED = 8
#: Embeddings are often padded to a round size, with up to about this many rows.
_SPARE_ROWS = 2048
_KINDS_OF_HEADS = {"SequenceClassification": "classify", "TokenClassification": "tag"}


def check_model(pipeline: Pipeline, model: Any, added_keys: Collection[str] = ()) -> None:
    """Warn of each doubt, then raise one `UsageError` that lists all that is sure to be wrong.

    `added_keys` are keys that a trainer adds to each batch.
    """
    findings = find_problems(pipeline, inspect_model(model), added_keys)
    for finding in findings:
        if not finding.sure:
            warnings.warn(finding.text, stacklevel=3)
    if problems := [finding.text for finding in findings if finding.sure]:
        raise UsageError("\n- ".join(["These batches do not fit the model:", *problems]))


def find_problems(pipeline: Pipeline, facts: ModelFacts, added_keys: Collection[str] = ()) -> list[Finding]:
    """The findings for each layout and objective of the run. One that only a fork brings says so."""
    findings: dict[str, Finding] = {}
    checked: set[tuple[object, ...]] = set()
    for own in pipeline.chain():
        # A model takes any number of rows, so the forks of a batch-size ramp are checked once.
        kind = (type(own.layout), own.layout.width, own.layout.isolates, own.objective, len(own.corpora))
        if kind in checked:
            continue
        where = f"From position {own.start[1]:,} of epoch {own.start[0]}: " if own.fork else ""
        try:
            found = _Checks(own, facts, added_keys).findings()
            checked.add(kind)
        except DataError as error:
            # The shards of a source that a fork has dropped may be gone.
            if own is pipeline:
                raise
            if (own.layout, own.objective) == (pipeline.layout, pipeline.objective):
                continue
            found = [Finding(False, f"{own.layout.describe()}, before a fork, was not checked: {error}")]
        for sure, text in found:
            findings.setdefault(text, Finding(sure and facts.direct, where + text))
    return list(findings.values())


class _Checks:
    """A stream and a model. Each method looks at one thing that they must agree on."""

    def __init__(self, pipeline: Pipeline, facts: ModelFacts, added_keys: Collection[str]) -> None:
        self._facts, self._config = facts, facts.config
        self._context, self._sources = pipeline.context, pipeline.sources
        self._layout, self._objective = pipeline.layout, pipeline.objective or Unlabelled()
        self._tokenizer, self._masks = self._sources.tokenizer, self._objective.masks
        self._used = pipeline.members or {source for shares, _ in pipeline.blends for source in shares}
        # Until a fork, every batch has the same keys, so the first one serves.
        self._keys = {*pipeline.widen(pipeline.rows_at(*pipeline.start)), *added_keys}

    def findings(self) -> list[Finding]:
        checks = (self.vocabulary, self.ids, self.positions, self.padding, self.isolation, self.labels)
        return [finding for check in checks for finding in check()]

    def vocabulary(self) -> Iterator[Finding]:
        facts, ours = self._facts, self._tokenizer
        same_name = facts.origin == ours.name and not os.path.exists(facts.origin)
        theirs = None if same_name else _load_tokenizer(facts.origin)
        mask_id = getattr(self._config, "mask_token_id", None)
        if theirs is not None:
            own = self._sources.widest.load_tokenizer()
            if example := _disagreement(own, theirs.backend_tokenizer):
                # Whoever gave the model a vocabulary of another size meant to change its tokenizer.
                untouched = facts.pretrained and facts.tokens == _saved_size(facts.origin)
                yield Finding(
                    untouched,
                    f"The corpus was built with the tokenizer {ours.name}, and {facts.origin} has another: "
                    f"{example}. Build the corpus with {option('tokenizer', facts.origin)}, unless the model "
                    "is to learn the new vocabulary.",
                )
                return
            mask_id = mask_id if theirs.mask_token_id is None else theirs.mask_token_id
        elif not same_name and self._config and (facts.tokens or 0) > 1.1 * ours.size + _SPARE_ROWS:
            yield Finding(
                False,
                f"The model has {facts.tokens:,} tokens, and the tokenizer {ours.name} only {ours.size:,}, "
                f"so it may not be the model's. For a new model, set vocab_size={ours.size}.",
            )
        if self._masks and mask_id not in (None, ours.mask_id):
            yield Finding(
                True,
                f"The batches mask with id {ours.mask_id}, and the model's mask id is {mask_id}. Build the "
                f"corpus with the model's tokenizer, or set mask_token_id={ours.mask_id} for a new model.",
            )

    def ids(self) -> Iterator[Finding]:
        rows, ours = self._facts.tokens, self._tokenizer
        if rows is None and self._config:
            yield Finding(
                False,
                f"The model ({self._config.model_type or 'of no type'}) shows no embedding of tokens, so the "
                "ids were not checked. Make sure that it is a model of text.",
            )
        elif rows is not None and rows < ours.size:
            # Some published tokenizers list a special token that their model lacks, and that no text holds.
            used = {ours.pad_id, ours.mask_id if self._masks else None}
            only_unused = set(range(rows, ours.size)) <= set(ours.special_ids) - used
            cure = f"Call resize_token_embeddings({ours.size}), or set vocab_size={ours.size} in a new model."
            yield Finding(
                not only_unused or self._holds_id_from(rows),
                f"The tokenizer {ours.name} has ids up to {ours.size - 1:,}, and the model's embedding has "
                f"only {rows:,} rows. {cure if self._config else f'It needs {ours.size:,}.'}",
            )
        if "token_type_ids" in self._keys and self._facts.token_types == 1:
            yield Finding(
                True,
                "The batches have token_type_ids of 0 and 1, and the model has only one token type. Build "
                "the corpus with the model's tokenizer, or set type_vocab_size=2 for a new model.",
            )

    def _holds_id_from(self, least: int) -> bool:
        queries = (query_of(self._sources.corpora[source]) for source in self._used)
        starts = (itertools.islice(scan(query), _STRETCHES_SEARCHED) for query in queries)
        return any(stretch.ids.max() >= least for stretch in itertools.chain.from_iterable(starts))

    def positions(self) -> Iterator[Finding]:
        facts, width = self._facts, self._layout.width
        first, ours = facts.first_position or 0, self._context.first_position
        if "position_ids" in self._keys and self._config and ours != first:
            yield Finding(
                facts.first_position is not None,
                f"The batches number positions from {ours}, and the model from {first}. "
                f"Give the objective {option('first_position', first)}.",
            )
        setting = "seq_len" if self._layout.packed else "max_len"
        taken = first + facts.virtual_tokens
        if facts.positions is not None and width > (room := facts.positions - taken):
            table = f"{facts.positions:,} positions hold {room:,}, since a row starts at {taken}"
            table = table if taken else f"position table holds {room:,}"
            yield Finding(
                True,
                f"Rows have up to {width:,} tokens, and the model's {table}. "
                f"Set {option(setting, room)}, or max_position_embeddings={width + taken} for a new model.",
            )
        elif facts.positions is None and facts.stated_length and width > facts.stated_length:
            yield Finding(
                False,
                f"Rows have up to {width:,} tokens, and the model was made for {facts.stated_length:,}. "
                f"Set {option(setting, facts.stated_length)}, unless you mean to extend its context.",
            )

    def padding(self) -> Iterator[Finding]:
        ours, skipped = self._tokenizer.pad_id, self._facts.skipped_id
        theirs = getattr(self._config, "pad_token_id", None) if skipped is None else skipped
        if isinstance(theirs, int) and theirs >= 0 and theirs != ours:
            # An encoder never trains the embedding of its pad id, and RoBERTa gives that id no position.
            yield Finding(
                skipped is not None or self._masks,
                f"The batches pad with id {ours}, and the model's pad id is {theirs}. Set "
                f"pad_token_id={ours} in the config before making the model, or build the corpus with the "
                "model's tokenizer.",
            )

    def isolation(self) -> Iterator[Finding]:
        if self._config and isinstance(self._layout, PackedLayout) and self._layout.isolates:
            yield from find_leaks(self._layout, self._objective, self._keys, self._facts)

    def labels(self) -> Iterator[Finding]:
        head = "" if self._facts.model is None else type(self._facts.model).__name__
        if self._config:
            yield from self._objective.misfits(head, self._facts.whole_config, self._context)
        kind = _KINDS_OF_HEADS.get(head.rpartition("For")[2])
        if kind and isinstance(self._objective, CausalLM | MaskedLM):
            finding = f"{head} predicts classes, and the labels of {self._objective.describe()} are tokens"
            yield Finding(
                False, f"{finding}. Build with {option('kind', kind)}, and leave out the objective."
            )


def _load_tokenizer(origin: str) -> Any:
    """The tokenizer that is stored with a model, if it has one."""
    # Try the cache first, then the hub: a model may have been downloaded without its tokenizer.
    for local in (True, False) if origin else ():
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                origin, local_files_only=local, trust_remote_code=False
            )
            # Without its files, transformers makes a tokenizer of special tokens alone.
            if tokenizer.backend_tokenizer.get_vocab_size(False) > len(tokenizer.added_tokens_decoder) + 1:
                return tokenizer
        except Exception:  # Hub, file and Rust errors have no narrower common base.
            continue
    return None


def _saved_size(origin: str) -> int | None:
    try:
        load = transformers.AutoConfig.from_pretrained
        config = load(origin, local_files_only=True, trust_remote_code=False)
        return int(config.get_text_config().vocab_size)
    except Exception:  # Hub, file and validation errors have no narrower common base.
        return None


def _disagreement(ours: Any, theirs: Any) -> str | None:
    """An id that has two meanings. Added tokens do not count, since fine-tunes add and rename them."""
    added = ours.get_added_tokens_decoder().keys() | theirs.get_added_tokens_decoder().keys()
    for id_ in range(min(ours.get_vocab_size(), theirs.get_vocab_size())):
        if id_ not in added and (own := ours.id_to_token(id_)) != (other := theirs.id_to_token(id_)):
            return f"id {id_:,} is {own!r} in the corpus and {other!r} in the model"
    return None
