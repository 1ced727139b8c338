"""Goes away once tools/building imports from the package."""

from .records import EMPTY as EMPTY
