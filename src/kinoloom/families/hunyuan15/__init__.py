"""HunyuanVideo-1.5."""

from kinoloom.families.hunyuan15.family import Hunyuan

__all__ = ["Hunyuan"]
