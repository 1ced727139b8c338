"""Goes away once tools/records imports from the package."""

from .fields import CLASS_NAMES as CLASS_NAMES

ClassNames = dict
