"""`kinoloom pack`: any source as indexed WebDataset shards."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from kinoloom.app.commands.common import name_of, open_corpus
from kinoloom.app.recipe import RecipeLike
from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.files import patiently, writing
from kinoloom.core.settings import is_url, locate
from kinoloom.data.formats.shards.writer import ShardWriter
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.remarks import REMARKS
from kinoloom.io import storage
from kinoloom.io.console import count, progress, say, warn

_NAME = "shard-{:06d}.tar"


@dataclass
class _LeftOut:
    """The clips and streams that were not packed: for each fault, a count and the first one's reason."""

    counts: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = field(default_factory=dict)

    def note(self, fault: str, reason: str) -> None:
        self.counts[fault] += 1
        self.reasons.setdefault(fault, reason)


def pack(
    source: RecipeLike,
    dest: str | Path,
    *,
    shard_mb: float = 1000,
    shard_clips: int = 10_000,
    credentials: str | None = None,
    endpoint: str | None = None,
) -> str:
    """Write a source's clips as indexed WebDataset shards, and return the pattern that names them.

    Args:
        source: A recipe, or a source of clips.
        dest: A folder or bucket URL that holds no shards yet.
        shard_mb: The size at which a shard is closed, in megabytes.
        shard_clips: The most clips in a shard.
        credentials: A credential file for the destination's store.
        endpoint: The URL of the destination's store, if it is not Amazon's or Google's.
    """
    if not (shard_mb > 0 and shard_clips > 0):
        raise InputError(f"--shard-mb is {shard_mb} and --shard-clips is {shard_clips}; make both positive.")
    access = storage.Access(credentials, endpoint)
    dest = storage.register(locate(str(dest)).rstrip("/"), access)
    _check_free(dest, access)
    indexes = [each.index for each in open_corpus(source).sources]
    left_out = _LeftOut()
    clips = _usable((clip for index in indexes for clip in index if clip.fault not in REMARKS), left_out)
    total = sum(int(index.column("usable").sum()) for index in indexes)

    packed = shards = 0
    with _staging(dest) as (folder, publish), progress("Packing", total) as advance:
        while True:
            with writing(folder if is_url(dest) else dest), TemporaryFile(dir=folder) as spool:
                writer = ShardWriter(spool)
                while writer.size < shard_mb * 1e6 and writer.clips < shard_clips and (clip := next(clips, None)):
                    try:
                        writer.add(f"{packed + writer.clips:09d}", clip)
                    except UnusableError as error:
                        left_out.note(error.kind, error.message)
                    advance()
                if not writer.clips:
                    break
                writer.save(folder / _NAME.format(shards))
            publish(_NAME.format(shards))
            packed, shards = packed + writer.clips, shards + 1
        if not packed:
            raise InputError(f"{name_of(source)} has no usable clip to pack; `kinoloom scan` says why.")

    say(f"Packed {count(packed, 'clip')} into {count(shards, 'shard')}.")
    for fault, number in left_out.counts.most_common():
        warn(f"Left out {number:,}: {fault}. {'The first: ' * (number > 1)}{left_out.reasons[fault]}")
    return f"{dest}/shard-{{000000..{shards - 1:06d}}}.tar" if shards > 1 else f"{dest}/{_NAME.format(0)}"


def _check_free(dest: str, access: storage.Access) -> None:
    if dest.lower().startswith(("http:", "https:")):
        raise InputError(f"{dest} cannot be written over HTTP; pack into a folder or a bucket.")
    with suppress(storage.MissingError):
        if storage.expand(f"{dest}/shard-*.tar", access):
            raise InputError(f"{dest} already holds shards; remove them, or pack into another folder.")


def _usable(clips: Iterator[Clip], left_out: _LeftOut) -> Iterator[Clip]:
    for clip in clips:
        if clip.fault:
            left_out.note(clip.fault, clip.reason)
            continue
        for stream in (each for each in clip.streams if each.fault):
            left_out.note(f"unreadable {stream.role} of a clip that is kept", stream.fault)
        yield clip


@contextmanager
def _staging(dest: str) -> Iterator[tuple[Path, Callable[[str], None]]]:
    """Yield a folder to write shards in, and a function that publishes a finished shard, given its name.

    An incomplete set of shards would look complete, so none is left if the block fails. On a local disk they are moved
    into place only at the end.
    """
    client, path = storage.filesystem(dest)
    names: list[str] = []
    if not is_url(dest):
        storage.retry(partial(client.makedirs, path, exist_ok=True), dest)
        with storage.retry(partial(TemporaryDirectory, prefix=".packing-", dir=dest), dest) as folder:
            yield Path(folder), names.append
            for name in names:
                patiently(partial(Path(folder, name).replace, Path(dest, name)))
        return

    def upload(name: str) -> None:
        names.append(name)
        storage.retry(partial(client.put_file, f"{folder}/{name}", f"{path}/{name}"), f"{dest}/{name}")
        Path(folder, name).unlink()

    try:
        with TemporaryDirectory() as folder:
            yield Path(folder), upload
    except BaseException:
        with suppress(Exception):  # the store may be the very thing that failed
            for name in names:
                client.rm_file(f"{path}/{name}")
        raise
