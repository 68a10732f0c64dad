"""Kandinsky 5."""

from kinoloom.families.kandinsky5.family import Kandinsky

__all__ = ["Kandinsky"]
