"""Reading inputs: finding them, undoing compression and encodings, and cutting them into records."""

from .arguments import Locations
from .chunks import Chunk, Problem, Records, RejectedError, UnreadableError
from .files import File
from .finding import Source, find_sources
from .formats import FORMATS
from .reading import Reading

__all__ = [
    "FORMATS",
    "Chunk",
    "File",
    "Locations",
    "Problem",
    "Reading",
    "Records",
    "RejectedError",
    "Source",
    "UnreadableError",
    "find_sources",
]
