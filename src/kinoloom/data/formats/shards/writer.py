"""Writing clips into a tar that WebDataset reads, with an index as its first member."""

import re
import shutil
import tarfile
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from kinoloom.core.errors import InputError
from kinoloom.data.formats.cosmos.members import MEDIA, SOUND
from kinoloom.data.formats.cosmos.packed import record_of
from kinoloom.data.formats.shards.tar import INDEX, Contents, Measures, Member, padded
from kinoloom.data.index.clip import AUDIO, EMBEDDING, RLE, TARGET, Clip, Stream
from kinoloom.data.index.streams import digest_bytes, measure, open_stream
from kinoloom.io.media import READERS_VERSION, read_frames, write_video

# A member of another shard has lost its name, and readers choose a decoder by the extension.
_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "gif": rb"GIF8",
    "webp": rb"RIFF....WEBP",
    "avi": rb"RIFF....AVI ",
    "wav": rb"RIFF....WAVE",
    "flac": rb"fLaC",
    "mp3": rb"ID3",
    "m4a": rb"....ftypM4A",
    "bmp": rb"BM",
    "tiff": rb"II\*|MM\0\*",
    "avif": rb"....ftypavi",
    "heic": rb"....ftyp(he|m[is]f1)",
    "mov": rb"....ftypqt",
    "webm": rb"\x1a\x45\xdf\xa3.{0,40}webm",
    "mkv": rb"\x1a\x45\xdf\xa3",
}
_FRAMES_AT_ONCE = 32

Content = Path | bytes


class ShardWriter:
    """Writes one shard. Members go to `spool` first, as the index that lists them must come before them."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.spool = spool
        self.members: list[Member] = []
        self.clips = 0

    @property
    def size(self) -> int:
        return self.spool.tell()

    def add(self, key: str, clip: Clip) -> None:
        """Add a clip as a sample. Raises `UnusableError`, having written nothing, if a stream has changed."""
        loaded = [_load(stream) for stream in clip.streams if not stream.fault]
        fields = dict(zip(_fields(loaded), loaded, strict=True))
        text = record_of(clip, {field: stream for field, (stream, _) in fields.items()})
        self._put(f"{key}.json", text.encode(), text=text)
        self._put(f"{key}.txt", clip.captions[0].text.encode() if clip.captions else b"")
        for field, (stream, content) in fields.items():
            measures = _measures(stream) if stream.frames else None
            track = None if stream.track and stream.track.fault else stream.track  # a fault names the original
            self._put(f"{key}.{field}", content, measures=measures, track=track, digest=_digest(stream, content))
        self.clips += 1

    def save(self, path: Path) -> None:
        self.spool.write(bytes(2 * tarfile.BLOCKSIZE))
        index = Contents(kinoloom=1, size=self.size, members=tuple(self.members)).model_dump_json(exclude_none=True)
        self.spool.seek(0)
        with path.open("wb") as file:
            _write_member(file, INDEX, index.encode())
            shutil.copyfileobj(self.spool, file, 1 << 20)

    def _put(self, name: str, content: Content, **about: Any) -> None:
        size = _write_member(self.spool, name, content)
        self.members.append(Member(name, self.size - padded(size), size, **about))


def _digest(stream: Stream, content: Content) -> str:
    """The scan has hashed a local file already, and `open_stream` has seen that it is unchanged."""
    return digest_bytes(content) if isinstance(content, bytes) else stream.digest


def _measures(stream: Stream) -> Measures:
    found = {name: value for name, value in vars(stream).items() if name in Measures.model_fields}
    return Measures(**found, readers=READERS_VERSION)


def _write_member(file: IO[bytes], name: str, content: Content) -> int:
    """Write a member and return its size. It has no owner or time, so the same clips give the same bytes."""
    header = tarfile.TarInfo(name)
    header.size = len(content) if isinstance(content, bytes) else content.stat().st_size
    file.write(header.tobuf(tarfile.GNU_FORMAT))
    start = file.tell()
    if isinstance(content, bytes):
        file.write(content)
    else:
        with content.open("rb") as source:
            shutil.copyfileobj(source, file, 1 << 20)
    if file.tell() - start != header.size:
        raise InputError(f"{content!s} changed while it was packed; pack again once it is written.")
    file.write(bytes(padded(header.size) - header.size))
    return header.size


def _load(stream: Stream) -> tuple[Stream, Content]:
    content = open_stream(stream)
    if isinstance(content, bytes) or not content.is_dir():
        return stream, content
    # A member is one file, so a folder of frames becomes a video.
    numbers, size = range(stream.frames), (stream.width, stream.height)
    runs = (numbers[start : start + _FRAMES_AT_ONCE] for start in numbers[::_FRAMES_AT_ONCE])
    frames = (frame for run in runs for frame in read_frames(content, fps=stream.fps, indices=run, size=size))
    with TemporaryDirectory() as folder:
        write_video(Path(folder, "frames.mp4"), frames, stream.fps)
        data = Path(folder, "frames.mp4").read_bytes()
    return measure(stream, data, stream.location), data


def _fields(loaded: list[tuple[Stream, Content]]) -> list[str]:
    """Each stream's field: `mp4` or `jpg` for the first target, and for others like `source.mp4` or `target_1.mp4`."""
    seen: Counter[str] = Counter()
    fields = []
    for stream, content in loaded:
        number = seen[stream.role]
        seen[stream.role] += 1
        key = f"{stream.role}_{number}." if number else "" if stream.role == TARGET else f"{stream.role}."
        fields.append(key + extension_of(stream, content))
    return fields


def extension_of(stream: Stream, content: Content) -> str:
    """A member's extension: its file's own, or else the one that its first bytes call for."""
    if isinstance(content, Path):
        if content.suffix[1:].lower() in (MEDIA | SOUND if stream.role == AUDIO else MEDIA):
            return content.suffix[1:].lower()
        with content.open("rb") as file:
            content = file.read(64)
    if stream.role in (EMBEDDING, RLE):
        return "json" if content.lstrip()[:1] in (b"{", b"[") else "pkl"
    return next((name for name, start in _SIGNATURES.items() if re.match(start, content, re.DOTALL)), "mp4")
