"""LTX-2.0, 2.3 and 2.5, which make a video and its sound together."""

from kinoloom.families.ltx2.family import Ltx2

__all__ = ["Ltx2"]
