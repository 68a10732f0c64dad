"""Moved to `kinoloom.data.text`."""

from kinoloom.data.text import legible, read_text

__all__ = ["legible", "read_text"]
