"""Carrying settings over from one layout or objective to another kind."""

import dataclasses
from typing import Any


def settings_for(kind: Any, other: Any) -> dict[str, Any]:
    """Those settings of `other`, a layout or objective, that `kind` has too. A row's length carries over."""
    from ...stream.layouts import Concat  # This module is imported for `--help`, which must not load torch.

    settings = dict(vars(other))
    if hasattr(other, "width"):
        settings |= {"seq_len": other.width, "max_len": other.width}
    if kind is Concat and settings.get("overflow") != "split":
        # Concat can neither truncate nor drop.
        settings.pop("overflow", None)
    return {name: settings[name] for name in fields_of(kind) if settings.get(name) is not None}


def fields_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)} if kind else {}
