"""Probing, decoding, resizing and writing videos and images. Nothing else in Kinoloom touches PyAV."""

from kinoloom.io.media.amendments import READERS_VERSION
from kinoloom.io.media.convert import PIXELS_VERSION, Fit, resize
from kinoloom.io.media.images import FOLDER_FPS, IMAGE_SUFFIXES, frame_files
from kinoloom.io.media.read import MediaInfo, probe, read_frames, read_video, verify
from kinoloom.io.media.source import Source
from kinoloom.io.media.video import VIDEO_SUFFIXES
from kinoloom.io.media.write import write_image, write_video

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES

__all__ = [
    "FOLDER_FPS",
    "IMAGE_SUFFIXES",
    "MEDIA_SUFFIXES",
    "PIXELS_VERSION",
    "READERS_VERSION",
    "VIDEO_SUFFIXES",
    "Fit",
    "MediaInfo",
    "Source",
    "frame_files",
    "probe",
    "read_frames",
    "read_video",
    "resize",
    "verify",
    "write_image",
    "write_video",
]
