"""Finding, before any training, why a stream's batches would not work with a model."""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.arrays import Array
from ...shards.corpus import query_of
from ...shards.scan import scan
from ..core.batch import Step
from ..layouts.base import PackedLayout
from ..objectives import CausalLM, Classification, MaskedLM, TokenClassification
from ..objectives.base import Finding
from ..objectives.unlabelled import Unlabelled
from ..planning.period import Period
from ..planning.timeline import Timeline
from ..reading.reader import read_batch
from .facts import ModelFacts, inspect_model
from .fitting import Fit, MaskTooLargeError, can_take_form, needs_form
from .packing import find_leaks

#: How much of each corpus is searched for a special token: about 16 million tokens.
_STRETCHES_SEARCHED = 8
#: Embeddings are often padded to a round size, with up to about this many rows.
_SPARE_ROWS = 2048
_KINDS_OF_HEADS = {"SequenceClassification": "classify", "TokenClassification": "tag"}
#: The tokenizers of these families give the CLS token a token type of its own.
_THREE_TYPES = ("xlnet", "funnel")


class Call(NamedTuple):
    """What a model gets for one batch. A function of `stream.map` or the loop may have changed its keys."""

    epoch: int
    position: int
    pieces: Array
    arguments: Mapping[str, Any]
    trains: bool = True
    #: Whether the documents are known to be kept apart: by a trial, or since the model got only one.
    apart: bool = False


def check_model(
    timeline: Timeline, change: Step, facts: ModelFacts, is_proven: bool = False, stacklevel: int = 5
) -> None:
    """Warn of each possible problem, and then raise one `UsageError` that lists the certain ones.

    `change` is what the stream does to a batch once it is collated. If `is_proven`, a trial has shown that
    this keeps packed documents apart. `stacklevel` leads a warning to the user's line.
    """
    rows = read_batch(timeline, *timeline.last.start)
    batch = change(timeline.collate(rows))
    # If a function of `stream.map` has renamed the keys, the loop must name them back for the model. So the
    # batch is checked as it was before that function.
    batch = batch if "input_ids" in batch else timeline.collate(rows)
    _report(
        find_problems(timeline, facts, Call(rows.epoch, rows.position, batch.pieces, batch, apart=is_proven)),
        stacklevel,
    )


def fit_model(timeline: Timeline, change: Step, facts: ModelFacts, fixed_shapes: bool) -> Fit | None:
    """`check_model` for batches that are to be given the model's form. None if they cannot take one."""
    fit, packed = None, [period.start for period in timeline.since() if needs_form(period)]
    # A stream with no packed rows gets a `Fit` too, for its forks.
    if facts.config and all(
        can_take_form(change(timeline.collate(read_batch(timeline, *at)))) for at in packed[-1:]
    ):
        fit = Fit(facts, fixed_shapes)
        try:
            fit.steps(timeline)
        except UsageError as error:
            # The check may know of more problems, and has more to say about a leak.
            if not isinstance(error, MaskTooLargeError):
                check_model(timeline, change, facts, stacklevel=6)
            # A module of the user's own may keep documents apart itself. The guard will see what it does.
            if not facts.direct:
                return None
            raise
    check_model(timeline, change, facts, is_proven=fit is not None, stacklevel=6)
    return fit


def check_call(timeline: Timeline, model: Any, call: Call) -> None:
    """`check_model` for the guard, which has seen what the model got. Past layouts are not checked."""
    facts = dataclasses.replace(inspect_model(model), direct=True)
    now = timeline.at(call.epoch, call.position)
    findings = find_problems(timeline, facts, call, since=now.start)
    way_out = "If this is what you want, give TokenStream check_model=False."
    _report([finding for finding in findings if finding.sure or call.trains], 5, way_out)


def _report(findings: list[Finding], stacklevel: int, *last_lines: str) -> None:
    for finding in findings:
        if not finding.sure:
            warnings.warn(finding.text, stacklevel=stacklevel)
    if problems := [f"- {finding.text}" for finding in findings if finding.sure]:
        raise UsageError("\n".join(["These batches do not fit the model:", *problems, *last_lines]))


def find_problems(
    timeline: Timeline,
    facts: ModelFacts,
    call: Call | None = None,
    since: tuple[int, int] = (0, 0),
) -> list[Finding]:
    """The findings for each layout and objective of the run. One that only a fork brings says so."""
    findings: dict[str, Finding] = {}
    checked: set[tuple[object, ...]] = set()
    called = call and timeline.at(call.epoch, call.position)
    for period in timeline.since():
        if period.start < since or (kind := _kind_of(period)) in checked:
            continue
        where = (
            f"From position {period.start.position:,} of epoch {period.start.epoch}: "
            if period is not timeline.first
            else ""
        )
        try:
            arguments, pieces = _arguments_under(timeline, period, call, called)
            checks = _Checks(period, facts, arguments, pieces)
            found = checks.findings(call is None or call.trains, bool(call and call.apart))
            checked.add(kind)
        except DataError as error:
            # The shards of a source that a fork has dropped may be gone.
            if period is timeline.last:
                raise
            if (period.layout, period.objective) == (timeline.last.layout, timeline.last.objective):
                continue
            found = [Finding(False, f"{period.layout.describe()}, before a fork, was not checked: {error}")]
        for sure, text in found:
            findings.setdefault(text, Finding(sure and facts.direct, where + text))
    return list(findings.values())


def _kind_of(period: Period) -> tuple[object, ...]:
    """All that a check depends on, so that the many forks of a batch-size ramp are not each checked."""
    settings = dataclasses.asdict(period.layout) | {"max_tokens": None}  # type: ignore[call-overload]
    # Flash attention finds the documents of one row by itself, and those of several rows only with its keys.
    settings["batch_size"] = settings.get("batch_size") == 1
    return type(period.layout), *settings.values(), period.objective, period.context.used


def _arguments_under(
    timeline: Timeline, period: Period, call: Call | None, called: Period | None
) -> tuple[dict[str, Any], Array]:
    """A model's arguments under the settings of `period`, and their pieces. `called` made the `call`."""
    if call and period is called:
        return dict(call.arguments), call.pieces
    # Until a fork, every batch has the same keys, so the first one serves.
    batch = period.collate(read_batch(timeline, *period.start))
    if not (call and called):
        return dict(batch), batch.pieces
    # The keys that were taken out of the call's batch, or added to it, will be in this one too.
    made = called.collate(read_batch(timeline, *called.start))
    kept = {key: value for key, value in batch.items() if key in call.arguments or key not in made}
    return kept | {key: value for key, value in call.arguments.items() if key not in made}, call.pieces


class _Checks:
    """A stream and a model. Each method looks at one thing that they must agree on."""

    def __init__(
        self, period: Period, facts: ModelFacts, arguments: Mapping[str, Any], pieces: Array
    ) -> None:
        """`arguments` are those that the model gets for a batch of these `pieces`."""
        self._facts, self._config, self._arguments, self._pieces = facts, facts.config, arguments, pieces
        self._context, self._sources = period.context, period.sources
        self._layout, self._objective = period.layout, period.objective or Unlabelled()
        self._tokenizer, self._masks = self._sources.tokenizer, self._objective.masks
        self._used = period.used

    def findings(self, trains: bool, apart: bool) -> list[Finding]:
        """Without training, only another tokenizer's ids or attention across documents do silent harm."""
        every = (self.vocabulary, self.ids, self.positions, self.padding, self.isolation, self.labels)
        checks = every if trains else (self.vocabulary, self.isolation)
        return [finding for check in checks if not (apart and check == self.isolation) for finding in check()]

    def vocabulary(self) -> Iterator[Finding]:
        facts, ours = self._facts, self._tokenizer
        same_name = facts.origin == ours.name and not os.path.exists(facts.origin)
        theirs = None if same_name else _load_tokenizer(facts.origin)
        mask_id = getattr(self._config, "mask_token_id", None)
        if theirs is not None:
            stored = self._sources.widest.load_tokenizer()
            if example := _disagreement(stored, theirs.backend_tokenizer):
                trained = facts.pretrained
                if trained is None:
                    # A config with a vocabulary of another size is that of a new model.
                    trained = facts.tokens == _saved_size(facts.origin)
                yield Finding(
                    trained,
                    f"The corpus was built with the tokenizer {ours.name}, and {facts.origin} has another: "
                    f"{example}. Build the corpus with {option('tokenizer', facts.origin)}, unless the model "
                    "is to learn the new vocabulary.",
                )
                return
            mask_id = mask_id if theirs.mask_token_id is None else theirs.mask_token_id
        elif not same_name and self._config and (facts.tokens or 0) > 1.1 * ours.size + _SPARE_ROWS:
            yield Finding(
                bool(facts.pretrained),
                f"The model has {facts.tokens:,} tokens, and the tokenizer {ours.name} only {ours.size:,}, "
                f"so it may not be the model's. For a new model, set vocab_size={ours.size}. For a trained "
                "one, save its tokenizer in its folder, so that the two can be compared.",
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
        if "token_type_ids" in self._arguments and self._facts.token_types == 1:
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
        if "position_ids" in self._arguments and self._config and ours != first:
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
            # Most models never train the embedding of their pad id, and RoBERTa gives that id no position.
            freezes_text = theirs == self._facts.untrained_id and theirs not in self._tokenizer.special_ids
            yield Finding(
                skipped is not None or self._masks or (freezes_text and self._facts.pretrained is False),
                f"The batches pad with id {ours}, and the model's pad id is {theirs}. Set "
                f"pad_token_id={ours} in the config before making the model, or build the corpus with the "
                "model's tokenizer.",
            )

    def isolation(self) -> Iterator[Finding]:
        if self._config and isinstance(self._layout, PackedLayout) and self._layout.isolates:
            yield from find_leaks(self._layout, self._objective, self._facts, self._arguments, self._pieces)

    def labels(self) -> Iterator[Finding]:
        model, config, objective = self._facts.model, self._config, self._objective
        head = "" if model is None else type(model).__name__
        # A model without a head is a part of the user's own, which reads the labels in its own way.
        if not config or (model is not None and model.base_model is model and "For" not in head):
            return
        yield from objective.check_model(head, self._facts.whole_config, self._context)
        looks_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and _is_encoder(config)
        if objective.causal and looks_ahead and head.endswith(("ForCausalLM", "LMHeadModel")):
            yield Finding(
                True, f"{head} sees the tokens that it is to predict. Load it with is_decoder=True."
            )
        if config.model_type in _THREE_TYPES and isinstance(objective, Classification | TokenClassification):
            types = self._arguments.get("token_type_ids")
            if not (torch.is_tensor(types) and (types == 2).any()):
                yield Finding(
                    True,
                    f"{config.model_type} expects the token type 2 on its CLS token, and batches have only 0 "
                    "and 1. Set it in a function for stream.map.",
                )
        kind = _KINDS_OF_HEADS.get(head.rpartition("For")[2])
        if kind and isinstance(self._objective, CausalLM | MaskedLM):
            finding = f"{head} predicts classes, and the labels of {self._objective.describe()} are tokens"
            yield Finding(True, f"{finding}. Build with {option('kind', kind)}, and leave out the objective.")


def _is_encoder(config: Any) -> bool:
    """Whether a family that can be either, such as BERT's, is set up to attend in both directions."""
    return getattr(config, "is_decoder", None) is False and not hasattr(config, "decoder_layers")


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
        if id_ not in added and (token := ours.id_to_token(id_)) != (other := theirs.id_to_token(id_)):
            return f"id {id_:,} is {token!r} in the corpus and {other!r} in the model"
    return None
