"""The options of an append: those that it inherits from the corpus, and those that it may not change."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ...shards import UsageError
from ...shards.advice import option
from ...shards.format.manifest import MANIFEST, Manifest, read_manifest
from ...shards.format.writer import Schema
from ...shards.storage.opening import open_store
from ...shards.storage.store import Location, Store
from ..inputs import joined, named_paths
from .claims import PUBLISHING
from .options import ALWAYS_RECORDED, GROUPS, OPTIONS, Options, describe_change
from .outputs import holdout_location, holds_out

# These describe the inputs and not the documents, so an append may give other values for its own files.
_ABOUT_INPUTS = {
    *GROUPS["reading"],
    *("label", "label_names", "target", "prompt", "chosen", "rejected", "special_tokens", "leave_out"),
}


def options_for(out: Location, keywords: Mapping[str, Any]) -> Options:
    """The options of a call. An append gets those that it does not give from the corpus's first build."""
    if keywords.get("append") is not True:
        return Options.of(keywords)
    storage_options = OPTIONS["storage_options"].check("storage_options", keywords.get("storage_options"))
    store = open_store(out, storage_options)
    if not store.exists(MANIFEST):
        return Options.of(keywords)
    base = read_manifest(store)
    given = {
        name: value for name, value in keywords.items() if value is not None or name in GROUPS["reading"]
    }
    # Check these two first. With another kind or holdout, an inherited option would be refused as useless,
    # and that error would not name the real conflict.
    refuse_conflicts(
        store.url,
        base,
        {name: OPTIONS[name].check(name, given[name]) for name in ("kind", "holdout") if name in given},
    )
    inherited = {
        name: value
        for name, value in _recorded(base).items()
        if name in OPTIONS and name != "label_names" and value != OPTIONS[name].default
    }
    if given.keys() & {"unit", "separator"}:
        inherited = {name: value for name, value in inherited.items() if name not in ("unit", "separator")}
    if holds_out(base) and "holdout_out" not in given:
        inherited["holdout_out"] = _holdout_of(store, base, storage_options)
    return Options.of(inherited | given | {"keep": _kept(store.url, base, given.get("keep"))})


def _recorded(base: Manifest) -> dict[str, Any]:
    """The options of the corpus's first build. A holdout records a share too, but holds nothing out."""
    made = base.provenance.options
    return made if holds_out(base) else made | {"holdout": None}


def _holdout_of(store: Store, base: Manifest, storage_options: Mapping[str, Any] | None) -> str:
    """Where the corpus's holdout is.

    If the corpus was moved or copied, another corpus may lie at the recorded place, so that one is checked.
    """
    if location := holdout_location(store, base):
        holdout, inputs = open_store(location, storage_options), base.provenance.inputs
        # An append publishes the holdout first, so after a kill that may list more inputs.
        if holdout.exists(MANIFEST):
            theirs = read_manifest(holdout).provenance.inputs
            if theirs == inputs or (theirs[: len(inputs)] == inputs and store.exists(PUBLISHING)):
                return location
    share = option("holdout", base.provenance.options["holdout"])
    finding = (
        f"its holdout is no longer at {location}" if location else "has not recorded where the holdout is"
    )
    raise UsageError(
        f"{store.url} was built with {share}, and {finding}. Name it with {option('holdout_out')}."
    )


def _kept(url: str, base: Manifest, keep: Any) -> list[str] | None:
    """Every column that the corpus has kept, at the path that this call gives or else the earlier one."""
    made, columns = base.provenance.options, [each.name for each in base.annotations]
    paths: dict[str, str] = {}
    for text in [
        *(each.get("keep") for each in made.get("appended", ())),
        made.get("keep"),
        joined(keep or ()),
    ]:
        paths |= zip((each.name for each in named_paths(text)), (text or "").split(","), strict=False)
    for name in (name for name in paths if name not in columns):
        raise UsageError(
            f"{url} has no column {name}, so its documents would have no value for it. Add the column with "
            f"annotate first, or leave it out of {option('keep')}."
        )
    return [paths[name] for name in columns if name in paths] or None


def refuse_conflicts(url: str, base: Manifest, values: Mapping[str, Any]) -> None:
    """Raise a `UsageError` if documents that are made with these options would not be like the corpus's."""
    made = _recorded(base)
    for name, value in values.items():
        # An option that every build records is missing if the corpus was imported, or was merged from corpora
        # that disagree on it. There is then nothing to compare with.
        if (
            not OPTIONS[name].content
            or name in _ABOUT_INPUTS
            or (name in ALWAYS_RECORDED and name not in made)
        ):
            continue
        old, new = made.get(name, OPTIONS[name].default), msgspec.json.decode(msgspec.json.encode(value))
        # The second text of a pair may be in another field, but it must be there.
        if (bool(old) != bool(new)) if name == "pair" else (old or None) != (new or None):
            raise UsageError(
                f"{url} was built with other options: {describe_change(name, old, new)}. Leave that out, and "
                "the append takes the corpus's own. Or build a new corpus."
            )


def schema_for_append(url: str, base: Manifest, schema: Schema) -> Schema:
    """The schema that continues `base`."""
    if tuple(base.columns) != schema.columns:
        raise UsageError(
            f"{url} holds another kind of record. Append with the {option('kind')} that built it."
        )
    return Schema(base.tokenizer, schema.columns, base.block_tokens, schema.shard_blocks)
