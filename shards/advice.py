"""Naming an option in a message the way that the caller writes it.

By default an option is spelled as a Python keyword. The command line supplies a spelling of its own.

Call these functions while the message is made, not in a module's constant. They return plain text, so nothing
has to search a finished message, which may quote a user's file names and records.
"""

import json
from collections.abc import Callable

#: Takes an option's Python name and its value, or `...` for the name alone.
Spelling = Callable[[str, object], str]


def as_keyword(name: str, value: object) -> str:
    if value is ...:
        return f"`{name}`"
    return f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"


_spelling: Spelling = as_keyword


def set_spelling(spelling: Spelling) -> None:
    """Choose how this process spells options. A build passes its `current_spelling` on to its workers."""
    global _spelling
    _spelling = spelling


def current_spelling() -> Spelling:
    return _spelling


def option(name: str, value: object = ...) -> str:
    """An option by its Python name, alone or with a value. In Python, that reads as `field="content"`."""
    return _spelling(name, value)


def spelled(*, python: str, command: str) -> str:
    """Choose between two wordings, for advice that `option` cannot spell."""
    return python if _spelling is as_keyword else command
