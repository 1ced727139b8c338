"""Text for a terminal: users' text made safe to print, and options spelled as flags."""

import re
import shlex

# Control codes, line and paragraph separators, marks that reorder text, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Spell as an escape each character that a terminal would act on, but for those in `keep`."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def as_flag(name: str, value: object) -> str:
    """How messages spell an option in a command: `--on-error`, `--field content`, `--append`, `--no-eos`."""
    flag = ("--no-" if value is False else "--") + name.replace("_", "-")
    if value is ... or isinstance(value, bool):
        return flag
    # After a space, a value that starts with a dash would be taken for another flag.
    return flag + ("=" if str(value).startswith("-") else " ") + shlex.quote(str(value))
