"""A build's options, and the calls that cannot work."""

import difflib
import re
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ...shards import UsageError
from ...shards.advice import option
from ...shards.storage.store import Location
from ...shards.views.extras import arrow
from ..declaring import Option, declare, declared
from ..inputs import FORMATS, STEP_BYTES, Reading
from ..records import KINDS, Encoder, has_no_use, kind_options, make_encoder, suggest_kind
from .column_types import check_names

if TYPE_CHECKING:
    from ..tokenizing import ResolvedTokenizer

# Every manifest has these, in this order. Any other option is recorded only when it is not at its default, so
# that adding an option changes nothing for a corpus or an unfinished build that was made without it.
ALWAYS_RECORDED = (
    *("format", "field", "unit", "separator", "encoding"),
    *("kind", "eos", "special_tokens", "loss_on", "min_tokens", "holdout"),
)
# A chat template is too long to quote whole.
_brief = reprlib.Repr()
_brief.maxstring = 100


class Part(NamedTuple):
    """The share of a build's jobs that one machine does. `number` is from 1 to `total`."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def has(self, job: int) -> bool:
        return job % self.total == self.number - 1

    @staticmethod
    def parse(value: str | tuple[int, int]) -> "Part":
        text = "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        found = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
        if not found or int(found[1]) > int(found[2]):
            advice = f"Write I/N with I from 1 to N, as in {option('part', '3/8')}."
            raise UsageError(f"{option('part')} cannot be {text!r}. {advice}")
        # Job arrays count from 0 or from 1, so part 0 is another name for part N.
        return Part(int(found[1]) or int(found[2]), int(found[2]))


@dataclass(frozen=True, kw_only=True)
class Options:
    """A build's own options. `Reading` declares those about inputs, and each kind of record its own."""

    kind: str = declare("text", "what a record is (default: text)", choices=KINDS)
    on_error: str = declare(
        "fail", "what a bad record does (default: fail)", choices=("fail", "skip"), content=False
    )
    min_tokens: int = declare(0, "skip documents with fewer tokens", "N", parse=int, least=0)
    holdout: float | None = declare(
        None, "the share of documents to set aside, as 0.001", "SHARE", parse=float
    )
    holdout_out: Location | None = declare(None, "where the documents set aside go", "DIR", content=False)
    overwrite: bool = declare(
        False, "replace an existing corpus, once the new one is complete", content=False
    )
    append: bool = declare(False, "add the inputs to an existing corpus, with its options", content=False)
    allow_missing_columns: bool = declare(
        False, "append even if the new documents get no value for some columns", content=False
    )
    storage_options: Mapping[str, Any] | None = declare(None, content=False)
    workers: int | None = declare(
        None, "processes on this machine (default: one for each core)", "N", parse=int, least=1, content=False
    )
    executor: Executor | None = declare(None, content=False)
    scheduler: str | None = declare(None, "run on this Dask cluster", "ADDRESS", content=False)
    part: str | tuple[int, int] | None = declare(
        None, "do one of N parts; afterwards, run the command without it", "I/N", content=False
    )
    #: The value of every option, whichever class declares it.
    values: Mapping[str, Any]

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> "Options":
        """The options of a call. Raises a `UsageError` if it cannot work."""
        for name in keywords:
            if name not in OPTIONS:
                close = difflib.get_close_matches(name, OPTIONS, n=1, cutoff=0.5)
                advice = f"Did you mean {close[0]}?" if close else f"Its options are {', '.join(OPTIONS)}."
                raise UsageError(f"build() has no option {name}. {advice}")
        known = OPTIONS | kind_options(OPTIONS["kind"].check("kind", keywords.get("kind", "text")))
        values = {name: each.check(name, keywords.get(name, each.default)) for name, each in known.items()}
        for name in keywords:
            # An encoder refuses the options of other kinds, but cannot tell `label="label"` from the default.
            if values[name] == name == known[name].default and name not in declared(KINDS[values["kind"]]):
                warnings.warn(has_no_use(name, values["kind"]), stacklevel=3)
        return Options(values=values, **{name: values[name] for name in declared(Options)})

    def __post_init__(self) -> None:
        # The formats import `Reading`, so its declaration cannot list them.
        Option(None, choices=FORMATS).check("format", self.values["format"])
        holdout, holdout_out = option("holdout"), option("holdout_out")
        if self.holdout is not None and not (isinstance(self.holdout, float) and 0 < self.holdout < 1):
            raise UsageError(f"{holdout} cannot be {self.holdout!r}. Give a share between 0 and 1, as 0.001.")
        if (self.holdout is None) != (self.holdout_out is None):
            raise UsageError(f"{holdout} and {holdout_out} go together: a share, and its folder.")
        if self.overwrite and self.append:
            overwrite, append = option("overwrite"), option("append")
            raise UsageError(f"{overwrite} replaces a corpus and {append} adds to it. Give one.")
        given = [option(key) for key in ("workers", "executor", "scheduler") if self.values[key] is not None]
        if len(given) > 1:
            raise UsageError(f"{given[0]} and {given[1]} both say where the work runs. Give one.")
        if self.part is not None:
            Part.parse(self.part)
        if kept := self.reading().kept:
            check_names([each.name for each in kept])
            arrow()

    def reading(self, keys: tuple[str, ...] = ()) -> Reading:
        """How to read the inputs. With `keys`, a record is a dict of them."""
        strict = self.on_error == "fail"
        return Reading(
            **self._of(Reading), keys=keys, suggest_kind=suggest_kind, strict=strict, step=STEP_BYTES
        )

    def encoder(self, tokenizer: "ResolvedTokenizer") -> Encoder:
        """What turns this kind of record into documents."""
        of_kinds = self._of(*KINDS.values())
        return make_encoder(tokenizer, kind=self.kind, field=self.values["field"], **of_kinds)

    def content(self) -> dict[str, Any]:
        """The options that decide the documents, as the manifest records them."""
        known = OPTIONS | kind_options(self.kind)
        chosen = [key for key, each in known.items() if each.content and self.values[key] != each.default]
        return {name: self.values[name] for name in (*ALWAYS_RECORDED, *chosen)}

    def _of(self, *groups: type) -> dict[str, Any]:
        return {name: self.values[name] for name in declared(*groups)}


#: The sections of `tokenfeed build --help`.
GROUPS = {"reading": declared(Reading), "records": kind_options(), "building": declared(Options)}
OPTIONS = {name: each for group in GROUPS.values() for name, each in group.items()}


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    return [describe_change(at, old.get(at), new.get(at)) for at in names if old.get(at) != new.get(at)]


def describe_change(name: str, old: Any, new: Any) -> str:
    if name == "eos":
        return f"{option('eos', False)} was {'not given' if old else 'given'}"
    was, now = ("not given" if value is None else _brief.repr(value) for value in (old, new))
    return f"{option(name)} was {was} and is now {now}"
