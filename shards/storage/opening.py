"""Choosing the kind of store for a path or URL."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ..errors import UsageError
from .store import LocalStore, Location, Store
from .urls import is_url


def open_store(location: Location, storage_options: Mapping[str, Any] | None = None) -> Store:
    """The store at a path or URL. Nothing is read yet."""
    text = os.fspath(location)
    if text.startswith(("file://", "local://")):
        return LocalStore(text.partition("://")[2])
    if is_url(text):
        from .remote import RemoteStore  # Importing fsspec is slow, and a folder does not need it.

        return RemoteStore(text, storage_options)
    if flattened := re.match(r"(s3a?|gc?s|az|abfss?|hf|https?):/", text):
        raise UsageError(
            f"The location starts with {flattened[0]} and not {flattened[0]}/, as a URL does once it has "
            "been through `pathlib.Path`. Pass the URL as a string."
        )
    return LocalStore(text)
