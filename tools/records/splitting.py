"""Dividing a conversation whose template drops a part of its earlier turns, as most do with reasoning.

Such a template prints a reply whole only while it is the last. So the conversation is stored once for each of
those replies, up to that reply, and the replies before it are context as they are when the model generates.
"""

from collections.abc import Callable
from typing import NamedTuple

from .passages import REASONING, Marked


class Rendering(NamedTuple):
    """The first `length` messages of a conversation, which become one document."""

    length: int
    marked: Marked
    #: The indexes of the replies that are labels in this document, and in no other.
    labelled: set[int]

    def missing(self, shown: set[int]) -> set[str]:
        """What the template drops and no document has. `shown` are the replies that others have whole."""
        return {
            what
            for message, what in self.marked.left_out
            if message in self.labelled or (what != REASONING and message not in shown)
        }


def divided(wanted: set[int], render: Callable[[int], Marked]) -> list[Rendering]:
    """As few documents as hold each wanted reply as the model generates it, shortest first.

    `render` takes a number of messages. A reply joins a later document that prints it and its context alike.
    """
    renderings: list[Rendering] = []
    for reply in sorted(wanted, reverse=True):
        own = render(reply + 1)
        later = renderings[-1] if renderings else None
        if later and later.marked.through(reply) == own.through(reply):
            later.labelled.add(reply)
        else:
            renderings.append(Rendering(reply + 1, own, {reply}))
    return renderings[::-1]
