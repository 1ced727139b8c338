"""The kind "text", which can also fill in the middle. Start at encoder.py."""

from .encoder import TextEncoder as TextEncoder
