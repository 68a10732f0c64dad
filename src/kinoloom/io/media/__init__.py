"""Probing, decoding, resizing and writing videos, images and sound. Nothing else in Kinoloom touches PyAV."""

from kinoloom.io.media.amendments import READERS_VERSION
from kinoloom.io.media.audio import AUDIO_SUFFIXES
from kinoloom.io.media.container import NO_PICTURE
from kinoloom.io.media.convert import PIXELS_VERSION, Fit, resize
from kinoloom.io.media.images import FOLDER_FPS, IMAGE_SUFFIXES, frame_files
from kinoloom.io.media.read import MediaInfo, probe, read_frames, read_video, verify
from kinoloom.io.media.samples import SAMPLES_VERSION, Samples
from kinoloom.io.media.sound import listen, read_audio, read_samples
from kinoloom.io.media.source import Source
from kinoloom.io.media.video import VIDEO_SUFFIXES
from kinoloom.io.media.write import write_image, write_video, write_wave

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES

__all__ = [
    "AUDIO_SUFFIXES",
    "FOLDER_FPS",
    "IMAGE_SUFFIXES",
    "MEDIA_SUFFIXES",
    "NO_PICTURE",
    "PIXELS_VERSION",
    "READERS_VERSION",
    "SAMPLES_VERSION",
    "VIDEO_SUFFIXES",
    "Fit",
    "MediaInfo",
    "Samples",
    "Source",
    "frame_files",
    "listen",
    "probe",
    "read_audio",
    "read_frames",
    "read_samples",
    "read_video",
    "resize",
    "verify",
    "write_image",
    "write_video",
    "write_wave",
]
