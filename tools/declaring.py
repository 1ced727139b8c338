"""Declaring an option of the build, once, as a field of the dataclass that uses it.

A field such as `unit: str = declare("line", "what one record is")` gives `build` the keyword `unit`, with its
default and its check, and gives `tokenfeed build` the flag `--unit`.
"""

import dataclasses
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..shards import UsageError
from ..shards.advice import option

_TYPES = {bool: "True or False", str: "a string", int: "a whole number", float: "a number", Mapping: "a dict"}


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
    #: Whether the option changes what is stored from valid inputs. If so, the manifest records it.
    content: bool = True
    #: Whether the flag takes several words and may be repeated. `convert` then gets them all in a list.
    many: bool = False
    #: The field's type, which `declared` fills in. Values are checked against it unless there is a `convert`.
    annotation: Any = object

    def check(self, name: str, value: Any) -> Any:
        """The value to use. Raises a `UsageError` unless it is allowed."""
        if value is None and self.default is None:
            return None
        if self.choices and value not in tuple(self.choices):
            raise UsageError(f"{option(name)} cannot be {value!r}. Choose one of: {', '.join(self.choices)}.")
        if self.least is not None and (type(value) is not int or value < self.least):
            advice = f"Give a whole number of at least {self.least}."
            raise UsageError(f"{option(name)} cannot be {value!r}. {advice}")
        if self.convert:
            return self.convert(value)
        require_type(name, value, self.annotation)
        return value


def require_type(name: str, value: Any, annotation: Any) -> None:
    """Raise a `UsageError` unless an option's value has this type. Unchecked, "false" would count as true."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    members = typing.get_args(annotation) if is_union else (annotation,)
    allowed = tuple(typing.get_origin(each) or each for each in members)
    fits = isinstance(value, (*allowed, int) if float in allowed else allowed)
    # Python counts a bool as a number, but `fim=True` is a mistake for a share such as 0.5.
    if not fits or (isinstance(value, bool) and not {bool, object} & set(allowed)):
        words = [
            _TYPES.get(each, f"an instance of {each.__name__}")
            for each in allowed
            if each is not types.NoneType
        ]
        # Only the type is named, since a value in the wrong place may hold a password.
        raise UsageError(
            f"{option(name)} cannot be of the type {type(value).__name__}. Give {' or '.join(words)}."
        )


def require_switches(**switches: Any) -> None:
    """Raise a `UsageError` unless each of these arguments is True or False."""
    for name, value in switches.items():
        require_type(name, value, bool)


def declare(default: Any, help: str | None = None, metavar: str | None = None, **rest: Any) -> Any:
    """A dataclass field that is an option. The arguments are the fields of `Option`."""
    return dataclasses.field(default=default, metadata={Option: Option(default, help, metavar, **rest)})


def declared(*groups: Any) -> dict[str, Option]:
    """The options of some dataclasses, by name."""
    fields = [field for group in groups for field in dataclasses.fields(group)]
    return {
        field.name: dataclasses.replace(field.metadata[Option], annotation=field.type)
        for field in fields
        if field.metadata
    }
