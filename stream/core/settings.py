"""Checking and describing the arguments of layouts, objectives and streams."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ...shards import UsageError


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as a plain `int`."""
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


class Settings:
    """The base of layouts, objectives and `Mix`: frozen dataclasses that check their fields when made."""

    #: For a field whose default is None: the value that None acts as wherever a stream allows it.
    _implied: ClassVar[Mapping[str, object]] = {}

    def _check_number(self, name: str, least: int = 1, optional: bool = False) -> None:
        value = getattr(self, name)
        if not (optional and value is None):
            object.__setattr__(self, name, whole_number(f"{type(self).__name__}'s {name}", value, least))

    def _check_flag(self, name: str) -> None:
        object.__setattr__(self, name, flag(f"{type(self).__name__}'s {name}", getattr(self, name)))

    def _check_choice(self, name: str, choices: Sequence[str], optional: bool = False) -> None:
        if getattr(self, name) not in choices and not (optional and getattr(self, name) is None):
            wanted = " or ".join(f'"{choice}"' for choice in choices)
            raise UsageError(f"{type(self).__name__}'s {name} must be {wanted}, not {getattr(self, name)!r}.")

    def describe(self) -> str:
        """The call that makes this value, such as "Pack(256, batch_size=4)".

        Loader states and the keys of plans hold this text. Defaults are left out, so that adding a field
        breaks no saved state. So are `_implied` values, so that spelling one out changes no batch.
        """
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        usual = {
            field.name: (field.default, self._implied.get(field.name, field.default)) for field in fields
        }
        given = [field for field in fields if getattr(self, field.name) not in usual[field.name]]
        given.sort(key=lambda field: (field.kw_only, field.name))
        words = [f"{field.name}=" * bool(field.kw_only) + repr(getattr(self, field.name)) for field in given]
        return f"{type(self).__name__}({', '.join(words)})"
