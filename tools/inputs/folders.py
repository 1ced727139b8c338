"""Goes away once tools/building imports from the package."""

from .choosing import some_of as some_of
