"""Torch loaders with Cosmos's sample keys, for other people's trainers. No model code is imported."""

from kinoloom.loaders.kinds import image_loader, multiview_loader, video_loader
from kinoloom.loaders.loader import Loader
from kinoloom.loaders.options import Replay

__all__ = ["Loader", "Replay", "image_loader", "multiview_loader", "video_loader"]
