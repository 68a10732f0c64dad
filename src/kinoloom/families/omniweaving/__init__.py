"""OmniWeaving: HunyuanVideo-1.5 with a prompt encoder that also sees the task's images and video."""

from kinoloom.families.omniweaving.family import OmniWeaving

__all__ = ["OmniWeaving"]
