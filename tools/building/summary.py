"""What a build did."""

import msgspec

from ...shards.advice import option
from ...shards.format.labels import listed


class BuildSummary(msgspec.Struct, kw_only=True):
    """The numbers count only this build's inputs, except `documents`, which counts the whole corpus."""

    out: str
    read: int
    stored: int
    skipped: dict[str, int]
    noted: dict[str, int]
    tokens: int
    bytes: int
    bytes_per_token: float | None
    engine: str | None
    advice: str | None
    tasks: int
    #: The tasks that an earlier run had finished.
    reused_tasks: int
    #: Set when only one part was built. There is no corpus then.
    part: str | None = None
    documents: int | None = None
    holdout_out: str | None = None
    skipped_files: list[str] = []
    #: The inputs that were not stored again, because the corpus held their documents already.
    already_held: list[str] = []
    #: Whether that was all of them, so that nothing was written.
    unchanged: bool = False
    #: The corpus's classes, if this build published any.
    label_names: list[str] | None = None

    def lines(self) -> list[str]:
        rows = [
            ("records read", f"{self.read:,}"),
            ("stored", f"{self.stored:,}"),
            ("skipped", f"{sum(self.skipped.values()):,}"),
            *((f"  {reason}", f"{count:,}") for reason, count in self.skipped.items()),
            *((reason, f"{count:,}") for reason, count in self.noted.items()),
            ("tokens", f"{self.tokens:,}"),
            ("bytes a token", f"{self.bytes_per_token:.2f}" if self.bytes_per_token else "-"),
            ("engine", self.engine or "-"),
        ]
        names, values = (max(len(row[side]) for row in rows) for side in (0, 1))
        if self.unchanged:
            return [f"{self.out} holds these inputs already. Nothing was written."]
        if self.part:
            advice = f"After all parts, run it without {option('part')}."
            title = f"Finished part {self.part} of {self.out}. {advice}"
        elif self.documents != self.stored:
            title = f"Appended to {self.out}, which now has {self.documents:,} documents."
        else:
            title = f"Built {self.out}."
        notes = [
            self.label_names and f"The classes are {listed(self.label_names)}.",
            self.reused_tasks and f"{self.reused_tasks:,} of {self.tasks:,} tasks were finished already.",
            self.holdout_out and f"The held-out records are in {self.holdout_out}.",
            *(f"Skipped records are listed in {name}." for name in self.skipped_files),
            self.advice,
        ]
        table = (f"  {name:<{names}}  {value:>{values}}" for name, value in rows)
        return [title, *table, *(note for note in notes if note)]
