"""TRL's settings for preparing and batching data, compared with a stream that has already done both.

A setting that agrees with the stream is accepted. One that does not would be ignored, so it is refused.
A default cannot be told from a choice, so defaults pass, but for a `max_length` that the rows exceed.
"""

from collections.abc import Iterator
from typing import Any

from ....shards import UsageError
from ....shards.format.manifest import LOSS_MASK
from ...layouts import Concat, Pack
from ...loading.feed import Feed
from ...planning.timeline import Timeline
from .arguments import find_conflicts, is_chosen, refuse

SFT, DPO = "SFTTrainer", "DPOTrainer"
_OBJECTIVES = {SFT: "CausalLM", DPO: "Preference"}


def refuse_preparing(args: Any, formatting_func: Any) -> None:
    """Raise for settings that work on a dataset's records, which a stream no longer has."""
    problems = []
    if getattr(args, "precompute_ref_log_probs", False):
        problems.append(
            "precompute_ref_log_probs adds columns to a dataset. Set it to False, and the reference model "
            "runs at each step. With PEFT that needs no second copy of the weights."
        )
    if formatting_func is not None:
        problems.append("formatting_func gets no text. Leave it out, and format the records for the build.")
    if is_chosen(args, "dataset_text_field"):
        field = args.dataset_text_field
        problems.append(f"dataset_text_field gets no text. Leave it out, and build with field={field!r}.")
    if is_chosen(args, "chat_template_path"):
        problems.append(
            "chat_template_path changes no stored id. Leave it out, set the template on the tokenizer, and "
            "build the corpus with that tokenizer."
        )
    refuse(problems)


def check_settings(trainer: str, args: Any, multiple: Any, feed: Feed, use: str) -> None:
    """`use` is "train" or "eval". `multiple` is `pad_to_multiple_of` as the user gave it."""
    timeline = feed.timeline
    periods, wanted = timeline.since(), _OBJECTIVES[trainer]
    for objective in (each.objective for each in periods):
        if wanted not in [kind.__name__ for kind in type(objective).__mro__] or objective.lookahead:  # type: ignore[union-attr]
            found = "None" if objective is None else objective.describe()
            corpus = ' on a corpus built with kind="preference"' * (trainer == DPO)
            raise UsageError(f"{trainer} needs objective={wanted}(){corpus}, and this stream has {found}.")
    layouts = [each.layout for each in periods]
    problems = [*_sizes(args, multiple, layouts), *_packing(args, layouts, use), *_data(args, timeline, use)]
    refuse([*problems, *find_conflicts(args, feed, use)])


def _sizes(args: Any, multiple: Any, layouts: list[Any]) -> Iterator[str]:
    widest, longest = max(layout.width for layout in layouts), args.max_length
    if longest is not None and (longest < widest or (longest > widest and is_chosen(args, "max_length"))):
        yield (
            f"max_length is {longest:,}, and the layout's rows have up to {widest:,} tokens. Set "
            f"max_length={widest}, or None for any layout."
        )
    for layout in layouts if isinstance(multiple, int) else ():
        if layout.width % multiple or (not layout.packed and layout.pad_to_multiple_of % multiple):
            rounding = "" if layout.packed else f"pad_to_multiple_of={multiple} and "
            yield (
                f"pad_to_multiple_of is {multiple}, and the layout is {layout.describe()}. Leave it out, or "
                f"give the layout {rounding}rows of {-(-layout.width // multiple) * multiple} tokens."
            )
            break
    if is_chosen(args, "truncation_mode"):
        yield "truncation_mode cuts nothing, since the layout's overflow does. Leave it out."


def _packing(args: Any, layouts: list[Any], use: str) -> Iterator[str]:
    name = "eval_packing" if use == "eval" else "packing"
    packed, rows = {layout.packed for layout in layouts}, " and ".join(each.describe() for each in layouts)
    if is_chosen(args, name) and getattr(args, name) not in packed:
        yield f"{name} is {getattr(args, name)}, and the layout is {rows}. Set {name}={packed.pop()}."
    if use == "train" and args.padding_free and not any(layout.packed for layout in layouts):
        other = ", or use Pack" * hasattr(args, "packing")
        yield f"padding_free is True, and {rows} pads its rows. Set padding_free=False{other}."
    if use == "train" and is_chosen(args, "packing_strategy"):
        if args.packing_strategy == "wrapped":
            same, cure = any(isinstance(each, Concat) for each in layouts), "Concat"
        else:
            same = any(isinstance(each, Pack) and each.overflow in (None, "split") for each in layouts)
            cure = 'Pack with overflow="split"'
        if not same:
            strategy = args.packing_strategy
            yield f"packing_strategy is {strategy!r}, and the layout is {rows}. Leave it out, or use {cure}."


def _data(args: Any, timeline: Timeline, use: str) -> Iterator[str]:
    masked = timeline.last.context.stores(LOSS_MASK)
    for name in "assistant_only_loss", "completion_only_loss":
        if getattr(args, name, None) and not any(masked):
            yield f'{name} is True, and the corpus marks no replies. Build it with kind="chat".'
    readers = zip(timeline.last.sources.readers, masked, strict=True)
    turns = {reader.manifest.provenance.options.get("loss_on") for reader, masks in readers if masks}
    if getattr(args, "completion_only_loss", None) is False and turns - {"all"}:
        yield (
            "completion_only_loss is False, and the corpus labels only replies. Leave it out, or build with "
            'loss_on="all".'
        )
    for name in "assistant_only_loss", "completion_only_loss":
        if getattr(args, name, None) and "all" in turns:
            yield f'{name} is True, and the corpus labels all turns. Build it without loss_on="all".'
    if (eos := getattr(args, "eos_token", None)) and not any(masked):
        tokenizer, stored = timeline.last.corpora[0].load_tokenizer(), timeline.last.sources.tokenizer.eos_id
        if tokenizer.token_to_id(eos) != stored:
            yield (
                f"eos_token is {eos!r}, and the corpus has another. Leave it out, or set it on the tokenizer "
                "and build again."
            )
    if use == "eval":
        return
    if getattr(args, "shuffle_dataset", False) and not timeline.shuffle:
        yield "shuffle_dataset is True, and the stream has shuffle=False. Leave out one of them."
