"""The project that musubi-tuner was given for each recorded case: two clips, a miniature model and a starting LoRA."""

import shutil
from collections.abc import Collection
from pathlib import Path

import av
import tomli_w
from safetensors.torch import load_file, save_file
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from kinoloom.families.common.names import SAME
from kinoloom.families.hunyuan15.names import TRANSFORMER as HUNYUAN_NAMES
from kinoloom.families.wan.configs import released_vae
from kinoloom.families.wan.names import TRANSFORMER as WAN_NAMES
from tests.miniatures import hunyuan15, kandinsky5, wan
from tests.upstream.support import seeded, seeded_weights

EXAMPLES = Path(__file__).parents[2] / "examples/musubi"
CACHES = Path(__file__).parents[1] / "vectors/musubi_cache"
CAPTIONS = {"a": "a cat", "b": 'a dog runs past a sign that says "stop"'}
NAMES = {"wan": WAN_NAMES, "hunyuan15": HUNYUAN_NAMES, "kandinsky5": SAME}
FRAMES = 9
RANK = 32


def make_model(folder: Path, family: str, variant: str | None) -> None:
    """A miniature in diffusers' layout, with every weight of every part seeded by its name."""
    {"wan": _wan, "hunyuan15": hunyuan15.make, "kandinsky5": kandinsky5.make}[family](folder, *filter(None, [variant]))
    for file in folder.glob("*/*.safetensors"):
        part = f"{file.parent.name}/"
        weights = seeded_weights({part + name: tensor.shape for name, tensor in load_file(file).items()})
        file.unlink()
        save_file({name.removeprefix(part): tensor for name, tensor in weights.items()}, file, {"format": "pt"})


def _wan(folder: Path, variant: str) -> None:
    """musubi fixes Wan's 16 latent channels with their statistics, and CLIP's 257 tokens."""
    wan.make(folder, variant)
    vae, options = wan.vae(16), wan.VARIANTS[variant][0]
    vae.register_to_config(**{key: released_vae(16)[key] for key in ("latents_mean", "latents_std")})
    vae.save_pretrained(folder / "vae")
    sizes = {"in_channels": 36 if "in_channels" in options else 16, "out_channels": 16}
    if "pos_embed_seq_len" in options:
        sizes["pos_embed_seq_len"] = 2 * 257
    for expert in folder.glob("transformer*"):
        wan.transformer(**options | sizes).save_pretrained(expert)
    if "image_dim" in options:
        config = CLIPVisionConfig.from_pretrained(folder / "image_encoder", patch_size=2)
        CLIPVisionModelWithProjection(config).save_pretrained(folder / "image_encoder")


def make_project(folder: Path, family: str, size: list[int]) -> Path:
    """Lossless clips of noise, musubi's config of them, and the family's example recipe, whose path is returned."""
    (folder / "clips").mkdir(parents=True)
    for name, caption in CAPTIONS.items():
        (folder / f"clips/{name}.txt").write_text(caption)
        with av.open(folder / f"clips/{name}.mkv", "w") as container:
            stream = container.add_stream("ffv1", rate=16 if family == "wan" else 24)
            stream.width, stream.height, stream.pix_fmt = *size, "bgr0"
            for frame in (128 + 70 * seeded(f"pixels/{name}", FRAMES, *size[::-1], 3)).byte().numpy():
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            container.mux(stream.encode())
    data_set = {"video_directory": str(folder / "clips"), "cache_directory": str(folder / "musubi")}
    general = {"resolution": size, "caption_extension": ".txt", "enable_bucket": True}
    config = {"general": general, "datasets": [data_set | {"target_frames": [FRAMES]}]}
    (folder / "dataset.toml").write_text(tomli_w.dumps(config))
    return Path(shutil.copy(EXAMPLES / f"{family}.toml", folder))


def native_weights(model: Path, family: str, part: str = "transformer") -> dict:
    """A transformer's weights by the names that musubi knows."""
    return dict(NAMES[family].to_native(load_file(next(model.glob(f"{part}/*.safetensors"))).items()))


def kohya_name(layer: str) -> str:
    return "lora_unet_" + layer.replace(".", "_")


def starting_adapter(weights: dict, layers: Collection[str]) -> dict:
    """A LoRA in musubi's format for some of a transformer's layers. Its B is not zero, so A has a gradient at once."""
    adapter = {}
    for name, weight in weights.items():
        if name.endswith(".weight") and (layer := kohya_name(name.removesuffix(".weight"))) in layers:
            shapes = {"down": (RANK, weight.shape[1]), "up": (len(weight), RANK)}
            adapter |= seeded_weights({f"{layer}.lora_{half}.weight": shape for half, shape in shapes.items()})
            adapter[f"{layer}.alpha"] = weight.new_ones(())
    return adapter
