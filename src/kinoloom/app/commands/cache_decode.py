"""`kinoloom cache decode`"""

from fractions import Fraction
from pathlib import Path

from kinoloom.app.commands.cache import open_cache
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.recipe import RecipeLike, load_recipe
from kinoloom.app.runs.choices import settle
from kinoloom.core.errors import InputError
from kinoloom.core.machine import Machine
from kinoloom.core.workers import Ranks
from kinoloom.engine.cache.store import tensors
from kinoloom.families.base import AUDIO_CODEC, CODEC, CODECS
from kinoloom.io.media import IMAGE_SUFFIXES, write_image, write_video, write_wave


def decode_entry(recipe: RecipeLike, key: str, *overrides: str, out: str | Path, device: str | None = None) -> Path:
    """Turn an entry's latents back into a video or sound, to see what the model learns from. Returns its path.

    Args:
        recipe: A TOML file, whose VAE made the entry.
        key: The entry's key, or a prefix of it, as `kinoloom cache list` gives it.
        overrides: Changes to the recipe, as key=value.
        out: An .mp4 file, or an image file for the first frame. For an entry of sound, a .wav file.
        device: Where to decode, such as cpu or cuda:1. By default a GPU, if there is one.
    """
    settings, suffix = load_recipe(recipe, overrides), Path(out).suffix.lower()
    if suffix not in {".mp4", ".wav", *IMAGE_SUFFIXES}:
        raise InputError(f"--out {out} is of no kind that can be written; end it with .mp4, .png or .wav.")
    store = settings.cache.store()
    found = [each for each in store if each.startswith(key)]
    if len(found) != 1:
        raise InputError(f"{len(found)} entries have a key that starts {key!r}; take one from `kinoloom cache list`.")
    entry, about = store.read(found[0]), store.about(found[0])
    if entry is None or about is None:
        raise InputError(f"The entry {key} is damaged; `kinoloom cache verify --remove` deletes it.")
    if (codec := about["encoder"]) not in CODECS:
        raise InputError(f"The entry {key} holds {codec} embeddings, not latents; choose one listed as {CODEC}.")
    if (codec == AUDIO_CODEC) != (suffix == ".wav"):
        held, ending = ("sound", ".wav") if codec == AUDIO_CODEC else ("pictures", ".mp4 or .png")
        raise InputError(f"The entry {key} holds {held}; end --out with {ending}.")
    foreign = InputError(f"The entry {key} was not made under this recipe's VAE; name the recipe that made it.")
    family = family_of(settings)
    cache = open_cache(settings, family, device)
    if codec == AUDIO_CODEC:
        if not (audio := family.geometry.audio) or about["weights"] != cache.keys.encoder(codec):
            raise foreign
        write_wave(out, cache.encoders.decode_sound(tensors(entry)["mean"]), audio.decoded_rate)
        return Path(out)
    if about["weights"] != cache.keys.encoder(CODEC):  # it may have a tile that was chosen for the recipe's clips
        draws = draws_of(settings, family, Ranks())
        cache = open_cache(*settle(settings, family, draws, Machine.of(cache.encoders.device)), device)
    if about["weights"] != cache.keys.encoder(CODEC):
        raise foreign
    pixels = cache.encoders.decode(tensors(entry)["mean"])
    if suffix == ".mp4":
        write_video(out, pixels, Fraction(about["fps"]))
    else:
        write_image(out, pixels[0])
    return Path(out)
