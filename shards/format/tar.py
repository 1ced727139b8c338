"""The USTAR wrapping of blocks.

Headers are written here and not by `tarfile`, because the format fixes every byte of them and a reader
checks each one that it fetches, thousands of times a second.
"""

SECTOR = 512
END_OF_ARCHIVE = bytes(2 * SECTOR)

_MODE_AND_OWNER = b"0000644\0" + b"0000000\0" * 2
_TIME = b"00000000000\0"
_TYPE_AND_MAGIC = (b"0" + bytes(100) + b"ustar\x0000").ljust(SECTOR - 156, b"\0")
_FIXED_SUM = sum(_MODE_AND_OWNER + _TIME + b" " * 8 + _TYPE_AND_MAGIC)


def _header(shard_id: str, number: int, size: int) -> bytes:
    name = f"{shard_id}-{number:06d}.block".encode()
    octal_size = b"%011o\0" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(octal_size))
    return b"".join((name.ljust(100, b"\0"), _MODE_AND_OWNER, octal_size, _TIME, checksum, _TYPE_AND_MAGIC))


def wrap_member(shard_id: str, number: int, frame: bytes) -> bytes:
    """A whole member: header, frame and padding to a sector."""
    return b"".join((_header(shard_id, number, len(frame)), frame, bytes(-len(frame) % SECTOR)))


def unwrap_member(shard_id: str, number: int, member: bytes) -> memoryview:
    """The frame inside a member. Raises `ValueError` unless the wrapping is that of this very block."""
    size = int(member[124:135], 8) if member[124:135].isdigit() else 0
    if not member.startswith(_header(shard_id, number, size)):
        raise ValueError("has the tar header of another block, or a broken one")
    if member[SECTOR + size :] != bytes(-size % SECTOR):
        raise ValueError("has broken tar padding")
    return memoryview(member)[SECTOR : SECTOR + size]
