"""The `TrainingArguments` that describe the data, compared with a stream whose batches are ready.

A setting counts as chosen if it differs from its default. A chosen seed goes to a stream that has none. Any
other choice that the stream does not follow would be ignored, so it is refused.
"""

from collections.abc import Iterator
from typing import Any

from ....shards import UsageError
from ...loading.feed import Feed


def is_chosen(args: Any, name: str) -> bool:
    field = args.__dataclass_fields__.get(name)
    return field is not None and getattr(args, name) != field.default


def seed_of(args: Any) -> int:
    """The seed for a stream that has none of its own."""
    if args.data_seed is not None:
        return int(args.data_seed)
    return int(args.seed) if is_chosen(args, "seed") else 0


def find_conflicts(args: Any, feed: Feed, use: str) -> Iterator[str]:
    """Each chosen setting that the stream does not follow, with advice. `use` is "train" or "eval"."""
    timeline, name = feed.timeline, f"per_device_{use}_batch_size"
    layouts = [each.layout for each in timeline.since()]
    sizes = [getattr(layout, "batch_size", None) for layout in layouts]
    if is_chosen(args, name) and getattr(args, name) not in sizes:
        cure = f"Set {name}={sizes[-1]}, or leave it out." if sizes[-1] else "Leave it out."
        yield f"{name} is {getattr(args, name)}, and the layout is {layouts[-1].describe()}. {cure}"
    if use == "eval":
        return
    if args.dataloader_drop_last and not timeline.drop_last:
        yield "dataloader_drop_last is True. Give TokenStream drop_last=True, or leave it out."
    seeds = [each.seed for each in timeline.since()]
    if timeline.first.has_own_seed and args.data_seed not in (None, *seeds):
        yield (
            f"data_seed is {args.data_seed}, and the stream's seed is {seeds[0]}. Give TokenStream "
            f"seed={args.data_seed}, or leave it out."
        )
    if is_chosen(args, "train_sampling_strategy"):
        yield "train_sampling_strategy orders nothing. Leave it out: Bucket groups by length."


def refuse(problems: list[str]) -> None:
    if problems:
        raise UsageError(
            "\n- ".join(["A stream's batches are ready, and these settings disagree:", *problems])
        )
