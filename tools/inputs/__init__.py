"""Reading inputs: finding them, undoing compression and encodings, and cutting them into records.

`find_sources` turns what the user named into sources. A source's `chunks` come from the reader of its format,
and a worker parses each chunk into `Records`.
"""

from .choosing import some_of as some_of
from .fields import CLASS_NAMES as CLASS_NAMES
from .fields import class_names as class_names
from .fields import kept_value as kept_value
from .fields import value_at as value_at
from .files import File as File
from .finding import Source as Source
from .finding import find_sources as find_sources
from .finding import read_records as read_records
from .finding import read_table as read_table
from .formats import FORMATS as FORMATS
from .kept import Cell as Cell
from .kept import Kept as Kept
from .kept import NamedPath as NamedPath
from .kept import joined as joined
from .kept import named_paths as named_paths
from .kept import plain as plain
from .objects import Locations as Locations
from .objects import table_name as table_name
from .reading import EVERY_KEY as EVERY_KEY
from .reading import STEP_BYTES as STEP_BYTES
from .reading import Reading as Reading
from .records import EMPTY as EMPTY
from .records import BadRecordError as BadRecordError
from .records import Chunk as Chunk
from .records import Records as Records
