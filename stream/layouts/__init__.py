"""Layouts: how pieces become rows, and rows become batches. Importing one here registers it."""

from .base import Layout as Layout
from .bucket import Bucket as Bucket
from .concat import Concat as Concat
from .pack import Pack as Pack
from .pad import Pad as Pad

#: By class name, for TOML files and the command line. The first is the default. Reports keep this order.
LAYOUTS: dict[str, type[Layout]] = {"Pack": Pack, "Concat": Concat}
LAYOUTS |= {name: kind for name, kind in vars().items() if isinstance(kind, type) and kind is not Layout}
