"""Reading one shard's samples into clips."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from kinoloom.core.errors import UnusableError
from kinoloom.core.settings import is_url
from kinoloom.data.formats.cosmos.keys import keys_of
from kinoloom.data.formats.cosmos.members import MEDIA, to_clip
from kinoloom.data.formats.cosmos.packed import with_caption
from kinoloom.data.formats.shards.names import is_data, keyed_place, plain_places
from kinoloom.data.formats.shards.tar import Member, Tar
from kinoloom.data.formats.sound_files import without_sound_files
from kinoloom.data.index.clip import AUDIO, EMBEDDING, RLE, TARGET, Clip, Stream, rejection
from kinoloom.data.index.remarks import not_unicode
from kinoloom.data.index.scanner import Listening
from kinoloom.data.index.scanner.findings import Finding, as_finding, filled, with_sound
from kinoloom.data.index.streams import digest_bytes, digest_remote
from kinoloom.data.settings import DataSettings
from kinoloom.io import storage
from kinoloom.io.media import READERS_VERSION
from kinoloom.io.text import decoding

_LONGEST_TEXT = 1 << 26

Look = Callable[[bytes, str, bool], Finding]
"""Finds what a member holds, given its bytes, its name and whether to listen to it."""


@dataclass(frozen=True)
class Shard:
    """A plain tar under the key "", or the tars of a wdinfo set that hold the same samples, each under its key."""

    tars: dict[str, str]

    @property
    def location(self) -> str:
        return next(iter(self.tars.values()))


@dataclass(frozen=True)
class ShardSet:
    """The shards of a wdinfo, or some plain tars. There may be millions, so they are kept as names."""

    names: Sequence[str]
    prefixes: dict[str, str]
    """For each key, what a name lacks to be the location of its tar."""
    root: str | None = None
    """The `root` of its wdinfo, without any bucket."""


@dataclass(frozen=True)
class Shards:
    """The shards of a source. Iterating gives each once, however often it is listed."""

    sets: Sequence[ShardSet]

    def __iter__(self) -> Iterator[Shard]:
        listed = (
            Shard({key: prefix + name for key, prefix in each.prefixes.items()})
            for each in self.sets
            for name in each.names
        )
        return iter({shard.location: shard for shard in listed}.values())

    def tars(self) -> Iterator[str]:
        """The location of each tar, as often as it is listed."""
        return (prefix + name for each in self.sets for prefix in each.prefixes.values() for name in each.names)

    @property
    def tar_count(self) -> int:
        return sum(len(each.prefixes) * len(each.names) for each in self.sets)

    @property
    def roots(self) -> dict[str, str]:
        """The `root` of the wdinfo that each folder of tars belongs to."""
        return {
            prefix.removesuffix("/"): each.root
            for each in self.sets
            if each.root is not None
            for prefix in each.prefixes.values()
        }


SampleMembers = dict[str, list[tuple[Tar, Member]]]
"""Members by field. A field should have one."""


class ShardReader:
    """Groups the members of a shard's tars into samples, and makes a measured clip or a rejection of each."""

    def __init__(
        self,
        shard: Shard,
        versions: list[storage.Version],
        settings: DataSettings,
        look: Look,
        deep: bool,
        *,
        replaced: bool = False,
        listens: Listening = "never",
        silent: Iterable[Clip] = (),
    ) -> None:
        """`replaced` says that an earlier scan saw another version of the shard.

        `silent` is the clips of this version, as a scan without sound found them.
        """
        self.shard, self.settings, self.look, self.deep = shard, settings, look, deep
        self.tars = {key: Tar(place, each) for (key, place), each in zip(shard.tars.items(), versions, strict=True)}
        self.listens = listens
        self._measured = {(each.location, each.offset): each for clip in silent for each in clip.streams if each.frames}
        self.known = keys_of(settings).known
        self.trusts_index = is_url(shard.location) and not deep and not replaced
        """An edit can leave a packed shard's index behind, so it is believed only where that spares a download."""
        self._indexed: set[Tar] = set()

    def clips(self, requests_at_once: int) -> Iterator[Clip]:
        """Each sample in the order of its first member, and then a rejection for each tar that ends badly."""
        # A store is slow to answer and a disk is not, and there the cores are already busy with other shards.
        threads = ThreadPoolExecutor(requests_at_once if is_url(self.shard.location) else 1)
        try:
            listings = list(threads.map(partial(Tar.listing, trust_index=self.trusts_index), self.tars.values()))
            samples: dict[str, SampleMembers] = {}
            for (key, tar), listing in zip(self.tars.items(), listings, strict=True):
                if listing.indexed:
                    self._indexed.add(tar)
                members = [member for member in listing.members if is_data(member.name)]
                names = [member.name for member in members]
                places = [keyed_place(name, key) for name in names] if key else plain_places(names, self.known)
                for (sample, field), member in zip(places, members, strict=True):
                    samples.setdefault(sample, {}).setdefault(field, []).append((tar, member))
            incomplete = _incomplete(samples) if "" in self.tars and listings[0].fault else set()
            for clips in threads.map(lambda name: self._clips(name, samples[name], name in incomplete), samples):
                yield from clips
        finally:
            threads.shutdown(cancel_futures=True)
        for tar, listing in zip(self.tars.values(), listings, strict=True):
            if listing.fault:
                yield rejection(tar.location.rpartition("/")[2], tar.location, listing.fault, listing.reason)

    def _clips(self, name: str, sample: SampleMembers, incomplete: bool) -> list[Clip]:
        where = self.shard.location
        if incomplete:
            reason = f"{name} may have lost members in {where}, which cannot be read whole; copy the shard again."
            return [rejection(name, where, "missing member", reason)]
        if twice := next((held for held in sample.values() if len(held) > 1), None):
            reason = f"{twice[0][0].location} holds {twice[0][1].name} more than once; give each sample its own name."
            return [rejection(name, where, "duplicate member", reason)]
        streams = {field: _stream(*held[0]) for field, held in sample.items()}
        behind = {(streams[field].location, streams[field].offset): held[0] for field, held in sample.items()}
        unused: list[Clip] = []

        def read(stream: Stream) -> bytes:
            text = self._text(*behind[stream.location, stream.offset])
            if stream != streams.get("json") or "txt" not in sample or sample["txt"][0][0] in self._indexed:
                return text
            tar, member = sample["txt"][0]
            caption = partial(self._text, tar, member)
            if (record := with_caption(text, sample["json"][0][1].text, caption, member.name)) is None:
                reason = f"{member.name} in {where} differs from the caption in {name}.json, which is used; edit both."
                unused.append(rejection(member.name, where, "unused caption", reason))
            return record or text

        with decoding(self.settings.encoding) as texts:
            clip = to_clip(name, streams, read, self.settings)
        if clip.fault:
            return [replace(clip, reason=f"In {where}, {clip.reason}")]

        found, members = [], clip
        if self.listens == "never":
            clip = without_sound_files(clip)
        for stream in clip.streams:
            finding = self._inspect(stream.role, *behind[stream.location, stream.offset])
            if "fault" in finding and stream.role == TARGET:
                return [replace(clip, fault=finding["kind"], reason=finding["fault"])]
            found.append(filled(stream, finding))
        clip = replace(clip, streams=tuple(found))
        if not clip.duration and not clip.target.still:
            reason = f"{name} in {where} has no frame between its start and its end; correct them, and pack it again."
            return [replace(clip, fault="empty span", reason=reason)]
        remarks = not_unicode(replace(each, name=f"{where}/{each.name}") for each in texts)
        return [clip, *unused, *self._strays(members, sample), *remarks]

    def _text(self, tar: Tar, member: Member) -> bytes:
        if member.size > _LONGEST_TEXT:
            raise UnusableError("unreadable captions", f"{member.name} is too large to be captions; correct it.")
        if member.text is not None and tar in self._indexed:
            return member.text.encode()
        return tar.read(member.offset, member.size)

    def _inspect(self, role: str, tar: Tar, member: Member) -> Finding:
        """A member's size, timing and hash. A remote one is read only if no trusted index gives today's measures."""
        local, media = not is_url(tar.location), role not in (EMBEDDING, RLE)
        measures = dict(member.measures or {})
        measured = measures.pop("readers", None) == READERS_VERSION and not self.deep
        listens = role in (TARGET, AUDIO) and self.listens != "never"
        insists = listens and (local or self.listens == "always")
        if (known := self._measured.get((tar.location, member.offset))) and not insists:
            track = member.track if known.checksum == member.digest else None
            return as_finding(replace(known, role=TARGET, name="", view="", at_seconds=None, track=track))
        if role == AUDIO and member.track and not self.deep:  # a sound file has no frames to measure
            measured = True
        elif insists and not member.track:
            measured = False
        data, checksum = b"", member.digest if tar in self._indexed else None
        if local or self.deep or (media and not (measured and checksum)):
            data = tar.read(member.offset, member.size)
            checksum = digest_bytes(data)
        finding: Finding = {}
        if media and measured and checksum == member.digest:
            finding = as_finding(Stream("", **measures, track=None if self.listens == "never" else member.track))
        elif media:
            look = partial(self.look, data, f"{member.name} in {tar.location}")
            finding = look(listens)
            if listens and finding.get("kind") in ("crashed", "too slow") and "fault" not in (picture := look(False)):
                finding = with_sound(picture, finding)
        return finding | {"digest" if local else "checksum": checksum or ""}

    def _strays(self, clip: Clip, sample: SampleMembers) -> Iterator[Clip]:
        """A rejection for each unused member like `walk.v2.mp4` beside `walk.mp4`, which may be a clip of its own."""
        used = {stream.offset for stream in clip.streams}
        for field, [(tar, member)] in sample.items():
            key, extension = field.partition(".")[0], field.rpartition(".")[2]
            alike = extension in MEDIA and extension in sample and key != extension
            if alike and key not in self.known and member.offset not in used and not member.measures:
                reason = (
                    f"{member.name} in {tar.location} has a dot in its name, which makes it a part of {clip.id}; "
                    "if it is a clip of its own, rename it or give it a caption."
                )
                yield rejection(member.name, tar.location, "dotted name", reason)


def _stream(tar: Tar, member: Member) -> Stream:
    stream = Stream(tar.location, offset=member.offset, length=member.size, stamp=tar.stamp)
    return replace(stream, digest=digest_remote(stream))


def _incomplete(samples: dict[str, SampleMembers]) -> set[str]:
    """The samples that a truncated tar may have lost members of: those with fewer than the first, or only one."""
    usual = max(len(next(iter(samples.values()), {})), 2)
    return {name for name, sample in samples.items() if len(sample) < usual}
