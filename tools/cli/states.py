"""A loader state as a command's argument: a JSON file, or a Trainer's checkpoint folder."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .printing import counted, table

_IN_CHECKPOINT = "loader_state.json"


def state_file(name: str | Path) -> Path | None:
    """The file of the state that an argument stands for, or None if it stands for something else."""
    path = Path(name)
    if (path / _IN_CHECKPOINT).is_file():
        return path / _IN_CHECKPOINT
    return path if path.suffix.lower() == ".json" and not path.is_dir() and "://" not in str(name) else None


def read_state_file(path: Path) -> Any:
    from ...shards import UsageError

    try:
        state = json.loads((state_file(path) or path).read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{path} cannot be read as JSON ({error}). Give a file with json.dumps(loader.state_dict()), or "
            "a Trainer's checkpoint folder."
        ) from None
    # OLMo-core's checkpoints have the loader's state under this key.
    return state.get("stream", state) if isinstance(state, dict) else state


def location(text: str) -> tuple[str, str]:
    """An argparse type."""
    old, _, new = text.partition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OLD=NEW")
    return old, new


def describe_state(state: Any) -> dict[str, Any]:
    """A run's history as JSON values. No corpus is opened, so this works when they have moved or gone."""
    from ...stream.planning.mixtures.mix import describe_shares
    from ...stream.planning.run_record import blends_of, read_record
    from ...stream.planning.state import check_state, skips_of

    point, record = check_state(state), read_record(state)
    facts = point._asdict() | {"plan_version": state["version"], "steps_skipped": skips_of(state).total}
    if record is None:
        return facts | {name: state[name] for name in ("layout", "objective", "seed")} | {"history": None}

    def call(setting: dict[str, Any] | None) -> str:
        arguments = (f"{name}={value!r}" for name, value in (setting or {}).items() if name != "type")
        return f"{setting['type']}({', '.join(arguments)})" if setting else "no objective"

    history = [
        {
            "epoch": period.start[0],
            "position": period.start[1],
            "source": describe_shares(period.members, blends_of(period), "#{}".format),
            "layout": call(period.layout),
            "objective": call(period.objective),
            "seed": period.seed,
            "lanes": period.lanes,
        }
        for period in record.periods
    ]
    sources = [
        {"name": each.name, "url": each.url, "fingerprint": each.fingerprint or each.stored}
        | {"steps": [step[0] for step in each.steps]}
        for each in record.sources
    ]
    stretches = record.steps and [
        {name: getattr(each, name) for name in ("epoch", "position", "ranks", "accumulation", "steps")}
        for each in record.steps.stretches
    ]
    return facts | {"history": history, "sources": sources, "stretches": stretches}


def state_lines(facts: dict[str, Any]) -> Iterator[str]:
    skipped = f", which has skipped {counted(facts['steps_skipped'], 'step')}" * bool(facts["steps_skipped"])
    yield f"The state of a run at position {facts['position']:,} of epoch {facts['epoch']:,}{skipped}"
    if facts["history"] is None:
        yield f"{facts['layout']}, {facts['objective']}, seed {facts['seed']}"
        yield "It is from an earlier tokenfeed, and has no history."
        return
    before: dict[str, Any] = {"lanes": None}
    for period in facts["history"]:
        yield from ("", f"From position {period['position']:,} of epoch {period['epoch']:,}:")
        changed = [name for name in list(period)[2:] if period[name] != before.get(name)]
        yield from table([[name, str(period[name])] for name in changed], "<<")
        before = period
    rows = [
        [f"#{number}", each["fingerprint"][:8], each["name"] or "", each["url"], ", ".join(each["steps"])]
        for number, each in enumerate(facts["sources"])
    ]
    yield from ("", *table([["source", "fingerprint", "name", "location", "view"], *rows], "<<<<<"))
    if facts["stretches"]:
        keys = ("epoch", "position", "ranks", "steps")
        rows = [[f"{each[key]:,}" for key in keys] for each in facts["stretches"]]
        yield from ("", *table([["from epoch", "position", "ranks", "batches on each"], *rows], ">>>>"))
