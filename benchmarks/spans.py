"""Span corruption: `SpanCorruption`, against numpy collators in a `DataLoader`."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .data import Data
from .epochs import epochs
from .race import Entry, Track
from .report import Table, Target
from .tally import Tally

T5 = "google-t5/t5-small"
EOS, FIRST_SENTINEL, LAST_SENTINEL = 1, 32_099, 32_000
#: T5's rows. Each becomes 512 inputs and 114 labels.
ROW, ROWS = 568, 32
NOISE, SPANS = 85, 28
IDS = operator.itemgetter("input_ids")


def corrupting(data: Data, runs: int) -> Iterator[Table | Target]:
    flat = data.flat("prose", T5)
    ids = np.load(flat / "ids.npy")
    whole, in_rows = (Tally.of([own[own != EOS]]) for own in (ids, ids[: len(ids) // ROW * ROW]))
    corpus = data.corpus("prose", T5).url
    entries = {"`SpanCorruption` with `Concat`": Entry("spans", "ours", {"source": corpus}, whole)}
    entries |= {
        name: Entry("spans", "collated", {"source": str(flat), "name": name}, in_rows) for name in COLLATORS
    }
    if not runs:
        return
    with Track() as track:
        finishes = track.race(entries, runs)
    first, usual, *_ = (finish.rate for finish in finishes.values())
    yield Table(
        "Span corruption",
        ["loader", "M tokens a second", "tokenfeed to it", "peak MB"],
        [[name, finish.rate, first / finish.rate, finish.megabytes] for name, finish in finishes.items()],
        f"Prose, in batches of {ROWS} rows of {ROW} tokens, in process. The collators read rows of an "
        "uncompressed memmap, make no attention mask, and let spans cover special tokens.",
    )
    yield Target("`SpanCorruption` to the usual numpy collator", first / usual, "at least", 10)


def text_of(batch: Any) -> np.ndarray:
    """The text's tokens, from inputs and labels together. Both add EOS, so none is counted."""
    ids = np.concatenate([batch["input_ids"].numpy().ravel(), batch["labels"].numpy().ravel()])
    return ids[(ids > EOS) & (ids < LAST_SENTINEL)]


def ours(source: str) -> Iterator[dict[str, Any]]:
    from tokenfeed.stream import Concat, SpanCorruption, TokenStream

    layout = Concat(ROW, batch_size=ROWS, isolate=False)
    loader = TokenStream(source, layout, objective=SpanCorruption()).loader()
    return epochs(lambda _: loader, IDS, text_of)


def collated(source: str, name: str) -> Iterator[dict[str, Any]]:
    ids = np.asarray(np.load(Path(source, "ids.npy"), mmap_mode="r"))
    rows = ids[: len(ids) // ROW * ROW].reshape(-1, ROW)
    loader = DataLoader(
        rows, ROWS, shuffle=True, collate_fn=partial(COLLATORS[name], np.random.default_rng(0))
    )
    return epochs(lambda _: loader, IDS, text_of)


def _by_masks(random: np.random.Generator, rows: list[np.ndarray]) -> dict[str, torch.Tensor]:
    """T5's published method: a mask for each row from shuffled cuts, then sentinels over the whole batch."""

    def runs(tokens: int) -> np.ndarray:
        return np.bincount(np.append(False, random.permutation(np.arange(tokens - 1) < SPANS - 1)).cumsum())

    turns = np.tile([False, True], SPANS)
    hidden = np.stack(
        [turns.repeat(np.stack([runs(ROW - NOISE), runs(NOISE)], axis=1).ravel()) for _ in rows]
    )
    ids, batch = np.stack(rows).astype(np.int64), {}
    for key, gone in (("input_ids", hidden), ("labels", ~hidden)):
        opens = gone & np.diff(gone, prepend=False)
        replaced = np.where(opens, FIRST_SENTINEL + 1 - opens.cumsum(axis=1), ids)
        batch[key] = _ended(replaced[opens | ~gone], len(rows))
    return batch


def _ended(tokens: np.ndarray, rows: int) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([tokens.reshape(rows, -1), np.full((rows, 1), EOS)], axis=1))


def _cuts_by_row(random: np.random.Generator, rows: int, tokens: int) -> np.ndarray:
    return np.stack([random.choice(tokens - 1, SPANS - 1, replace=False) for _ in range(rows)])


def _cuts_at_once(random: np.random.Generator, rows: int, tokens: int) -> np.ndarray:
    return random.random((rows, tokens - 1), np.float32).argpartition(SPANS - 1)[:, : SPANS - 1]


def _by_runs(
    draw: Callable[..., np.ndarray], random: np.random.Generator, rows: list[np.ndarray]
) -> dict[str, torch.Tensor]:
    """Kept text and noise are each cut into SPANS runs, which take turns. Only `draw` may loop."""
    ids, count = np.stack(rows).astype(np.int64), len(rows)
    sizes = [np.diff(np.sort(draw(random, count, n)) + 1, prepend=0, append=n) for n in (ROW - NOISE, NOISE)]
    runs = np.stack(sizes, axis=2).ravel()
    hidden = np.tile([False, True], count * SPANS).repeat(runs)
    sentinels = np.tile(FIRST_SENTINEL - np.arange(SPANS), count)
    batch = {}
    for key, own, before in (
        ("input_ids", ~hidden, sizes[0].cumsum()),
        ("labels", hidden, sizes[1].cumsum() - sizes[1].ravel()),
    ):
        batch[key] = _ended(np.insert(ids.ravel()[own], before, sentinels), count)
    return batch


COLLATORS = {
    "the usual numpy collator: a mask for each row": _by_masks,
    "a tuned one: only the cuts for each row": partial(_by_runs, _cuts_by_row),
    "a tuned one with no loop": partial(_by_runs, _cuts_at_once),
}
