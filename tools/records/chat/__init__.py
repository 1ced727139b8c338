"""The kind "chat". Start at encoder.py."""

from .encoder import ChatEncoder as ChatEncoder
