"""Cache keys: a hash of everything that an encoder's result depends on, and of nothing else."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kinoloom.core.errors import InputError
from kinoloom.core.files import digest, entries_of
from kinoloom.data.formats.registry import reader_of
from kinoloom.engine.cache.hashes import file_hash
from kinoloom.engine.cache.settings import CacheSettings
from kinoloom.families.base import CODEC, CODECS, EncodeRequest, Family
from kinoloom.io.media import PIXELS_VERSION


@dataclass(frozen=True)
class CacheKeys:
    """The cache keys of one family's encode requests, at one precision."""

    family: Family
    dtype: str
    codec_dtype: str
    folder: Path
    """Where the hashes of large weight files are remembered."""
    imported: bool = False
    """Whether entries come from another program. Those have keys of their own, which omit the dtype."""
    _encoders: dict[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def under(cls, settings: CacheSettings, family: Family, usual_dtype: str) -> "CacheKeys":
        """The keys under a `[cache]` table. The device's `usual_dtype` stands for "auto", which early runs stored."""
        dtype = usual_dtype if settings.dtype == "auto" else settings.dtype
        codec_dtype = dtype if settings.vae_dtype == "auto" else settings.vae_dtype
        return cls(family, dtype, codec_dtype, settings.folder / "hashes", settings.imported)

    def of(self, request: EncodeRequest) -> str:
        """The key of an encode request's result."""
        dtype = self.codec_dtype if request.encoder in CODECS else self.dtype
        slices = [each.unamended() for each in request.slices] if self.imported else request.slices
        pixels = [PIXELS_VERSION, *(frame_slice.identity() for frame_slice in slices)] if slices else []
        if not all(reader_of(each.stream).has_pixels(each.stream) for each in request.slices):  # the codec makes them
            pixels.append(self.encoder(CODEC))
            if self.codec_dtype != dtype and not self.imported:
                pixels.append(self.codec_dtype)
        if request.sound:
            pixels.append(request.sound.identity())
        amendment = None if self.imported else self.family.amendment(request)
        options = dict(request.options) | ({"amendment": amendment} if amendment else {})
        return digest(self.encoder(request.encoder), None if self.imported else dtype, pixels, request.text, options)

    def encoder(self, name: str) -> str:
        """The fingerprint of an encoder's weights and templates, wherever they are stored."""
        if name not in self._encoders:
            self._encoders[name] = self._measure(name)
        return self._encoders[name]

    def verify(self, name: str) -> None:
        """Refuse an encoder whose files are no longer those that its keys were made from."""
        if self.encoder(name) != self._measure(name):
            files = ", ".join(map(str, self.family.encoder(name).files))
            raise InputError(
                f"{'The VAE' if name == CODEC else f'The {name} encoder'} ({files}) has changed since this command "
                "began. Nothing that the new one gave is kept; put the earlier files back, or run the command again."
            )

    def _measure(self, name: str) -> str:
        spec = self.family.encoder(name)
        hashes = [file_hash(file, self.folder) for file in files_in(spec.files)]
        return digest(name, spec.identity, hashes, *["imported"] * self.imported)


def files_in(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            yield from files_in(entry for entry in entries_of(path) if not entry.name.startswith("."))
        else:
            yield path
