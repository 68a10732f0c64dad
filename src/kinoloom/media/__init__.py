"""Probing, decoding, resizing and writing videos and images. Nothing else in Kinoloom touches PyAV."""

from kinoloom.media.convert import PIXELS_VERSION, Fit, resize
from kinoloom.media.images import FOLDER_FPS, IMAGE_SUFFIXES
from kinoloom.media.read import MediaInfo, probe, read_frames, read_video, verify
from kinoloom.media.source import Source
from kinoloom.media.video import VIDEO_SUFFIXES
from kinoloom.media.write import write_image, write_video

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES

__all__ = [
    "FOLDER_FPS",
    "IMAGE_SUFFIXES",
    "MEDIA_SUFFIXES",
    "PIXELS_VERSION",
    "VIDEO_SUFFIXES",
    "Fit",
    "MediaInfo",
    "Source",
    "probe",
    "read_frames",
    "read_video",
    "resize",
    "verify",
    "write_image",
    "write_video",
]
