"""Declaring an option of the build, once, as a field of the dataclass that uses it."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from ..shards import UsageError
from ..shards.advice import option


@dataclasses.dataclass(frozen=True)
class Option:
    """A keyword of `build`, which is also a flag of `tokenfeed build` if it has `help`."""

    default: Any
    help: str | None = None
    metavar: str | None = None
    #: Turns the flag's text into the value. An option whose default is a bool is a switch, and needs none.
    parse: Callable[[str], Any] = str
    #: Turns a value, from Python or from the flag, into the one that is used. It may raise a `UsageError`.
    convert: Callable[[Any], Any] | None = None
    choices: Collection[str] = ()
    #: Where it is given, the value must be a whole number of at least this.
    least: int | None = None
    #: Whether the option decides what is stored, given inputs without a bad record. The manifest records it.
    content: bool = True
    #: Whether the flag takes several words and may be repeated. `convert` then gets them all in a list.
    many: bool = False

    def check(self, name: str, value: Any) -> Any:
        """The value to use. Raises a `UsageError` unless it is allowed."""
        if value is None and self.default is None:
            return None
        if self.choices and value not in tuple(self.choices):
            raise UsageError(f"{option(name)} cannot be {value!r}. Choose one of: {', '.join(self.choices)}.")
        if self.least is not None and (type(value) is not int or value < self.least):
            advice = f"Give a whole number of at least {self.least}."
            raise UsageError(f"{option(name)} cannot be {value!r}. {advice}")
        return self.convert(value) if self.convert else value


def declare(default: Any, help: str | None = None, metavar: str | None = None, **rest: Any) -> Any:
    """A dataclass field that is an option. The arguments are the fields of `Option`."""
    return dataclasses.field(default=default, metadata={Option: Option(default, help, metavar, **rest)})


def declared(*groups: Any) -> dict[str, Option]:
    """The options of some dataclasses, by name."""
    fields = [field for group in groups for field in dataclasses.fields(group)]
    return {field.name: field.metadata[Option] for field in fields if field.metadata}
