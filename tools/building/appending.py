"""What may be added to a corpus."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from ...shards import UsageError
from ...shards.advice import option
from ...shards.manifest import Manifest
from ...shards.store import Store
from ...shards.writer import Schema
from ..inputs import Source
from ..inputs.folders import some_of
from ..tokenizing import ResolvedTokenizer
from .options import describe_change
from .repeating import option_changes, tokenizer_change


def schema_for_append(
    store: Store, base: Manifest, schema: Schema, tokenizer: ResolvedTokenizer, options: dict[str, Any]
) -> Schema:
    """The schema that continues `base`. Raises a `UsageError` if this build does not belong there."""
    url, made = store.url, base.provenance.options
    if change := tokenizer_change(store, base, tokenizer):
        raise UsageError(f"{url} {change}. Append with the tokenizer that built it, or build a new corpus.")
    for name in ("kind", "eos"):
        if made.get(name, options[name]) != options[name]:
            change = describe_change(name, made[name], options[name])
            raise UsageError(f"{url} was built with other options: {change}. Append with the same ones.")
    # These are recorded only where they were given. Streams go by the stretches of the first build.
    for name in ("bos", "fim_span"):
        if made.get(name) != options.get(name) and (name == "bos" or options.get("fim")):
            change = describe_change(name, made.get(name), options.get(name))
            raise UsageError(f"{url} was built with other options: {change}. Append with the same ones.")
    if base.labels and (base.labels.problem == "regression") != bool(options.get("regression")):
        advice = "Leave it out" if options.get("regression") else "Give it"
        raise UsageError(f"{url} was built with another choice of {option('regression')}. {advice}.")
    if tuple(base.columns) != schema.columns:
        advice = f"Append with the {option('kind')} that built it."
        raise UsageError(f"{url} holds another kind of record. {advice}")
    if made.get("holdout") != options["holdout"]:
        change = describe_change("holdout", made.get("holdout"), options["holdout"])
        warnings.warn(f"{change}, so a text may now be in both {url} and its holdout.", stacklevel=2)
    return Schema(base.tokenizer, schema.columns, base.block_tokens, schema.shard_blocks)


def warn_of_lookalikes(url: str, base: Manifest, options: dict[str, Any], sources: Sequence[Source]) -> None:
    """Under other options the same file gives other documents, so it cannot be recognised by them."""
    known = {(os.path.basename(each.name), each.size) for each in base.provenance.inputs if each.size}
    alike = [each.label for each in sources if (os.path.basename(each.name), each.size) in known]
    if alike and (changes := option_changes(base, options)):
        warnings.warn(
            f"{url} was built from a file with the name and size of {some_of(alike)}, under other options "
            f"({'; '.join(changes)}). If that is the same file, its records may now be stored twice.",
            stacklevel=2,
        )
