"""Control signals: videos that steer a model, computed from the target or stored beside it."""

from kinoloom.data.controls.effects import blur, edges

__all__ = ["blur", "edges"]
