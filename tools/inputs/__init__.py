"""Reading inputs: finding them, undoing compression and encodings, and cutting them into records."""

from .arguments import Locations as Locations
from .chunks import Chunk as Chunk
from .chunks import Problem as Problem
from .chunks import Records as Records
from .chunks import RejectedError as RejectedError
from .chunks import UnreadableError as UnreadableError
from .files import File as File
from .finding import Source as Source
from .finding import find_sources as find_sources
from .formats import FORMATS as FORMATS
from .reading import Reading as Reading
