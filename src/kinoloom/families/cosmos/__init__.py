"""Cosmos Transfer 2.5."""

from kinoloom.families.cosmos.family import Cosmos

__all__ = ["Cosmos"]
