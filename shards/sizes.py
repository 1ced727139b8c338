"""Sizes in bytes, as every option spells them."""

import re

_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?) *(?:([KMGTP])(i?))?B?", re.IGNORECASE)


def parse_size(size: object) -> int | None:
    """The bytes that a number or a text such as "1.5GB" or "2GiB" stands for. None if it is no size."""
    found = _SIZE.fullmatch(str(size).strip())
    if not found:
        return None
    number, unit, binary = found.groups()
    scale: int = (1024 if binary else 1000) ** " KMGTP".index((unit or " ").upper())
    return round(float(number) * scale)
