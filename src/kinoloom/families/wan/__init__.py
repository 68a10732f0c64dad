"""Wan 2.1 and 2.2."""

from kinoloom.families.wan.family import Wan

__all__ = ["Wan"]
