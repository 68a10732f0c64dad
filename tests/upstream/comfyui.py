"""The miniatures, adapters and inputs that ComfyUI was given for `tests/vectors/comfyui.json`.

ComfyUI infers a model's sizes from its file, but for those of a head, the latents and the embeddings, which are the
released ones here. Wan is the family that people use most, and HunyuanVideo-1.5 has fused and swapped layers.
"""

from dataclasses import replace
from pathlib import Path

import torch
from diffusers import HunyuanVideo15Transformer3DModel

from benchmarks.models import open_model
from kinoloom.engine.weights.deltas import stack
from tests.engine.weights.adapters import trained, write_distillation
from tests.miniatures import hunyuan15, wan
from tests.tools.export.deltas import exporter
from tests.upstream.support import seeded, seeded_weights

SIGMA = 0.6
EXPORTS = {
    "dora": ("dora", {}, 1.0),
    "dora at 0.6": ("dora", {"targets": ("to_q", "to_v", "net.2")}, 0.6),
    "lokr": ("lokr", {}, 1.0),
    "lokr of whole matrices": ("lokr", {"rank": 64, "factor": 4, "alpha": 32}, 1.0),
    "loha": ("loha", {"rank": 4, "alpha": 32}, 1.0),
}
"""Each case's method, its other keys of `[lora]`, and the strength at which it is exported."""
STACK = (("dora", 0.7), ("distillation", 1.5), ("lokr", -0.5))
"""Files that ComfyUI loaded one after another, with their strengths."""


def open_family(name: str, folder: Path):
    if name == "wan":
        model = wan.make(folder, "2.1-t2v")
        sizes = {"num_attention_heads": 1, "attention_head_dim": 128, "freq_dim": 256, "ffn_dim": 192, "num_layers": 1}
        transformer = wan.transformer(**sizes, in_channels=16, out_channels=16, text_dim=4096)
        wan.vae(16).save_pretrained(folder / "vae")
    else:
        model = hunyuan15.make(folder)
        sizes = {"num_attention_heads": 1, "num_layers": 1, "text_embed_dim": 64, "image_embed_dim": 1152}
        transformer = HunyuanVideo15Transformer3DModel(**sizes)
    transformer.load_state_dict(seeded_weights({key: each.shape for key, each in transformer.state_dict().items()}))
    transformer.save_pretrained(folder / "transformer")
    return open_model(model)


def export(family, case: str, folder: Path):
    """A case's adapter as it was trained, and the file that holds it."""
    file = folder / f"{case}.safetensors"
    if case == "distillation":
        write_distillation(file, family)
        return None, file
    method, keys, strength = EXPORTS[case]
    delta = replace(trained(family, method, **keys), strength=strength)
    exporter(family, "comfyui").adapter([delta], file)
    return delta, file


def inputs():
    """Wan's noisy latents [1, C, F, H, W], and its prompt's embeddings, padded as the model pads them."""
    return seeded("noisy", 1, 16, 2, 4, 6), torch.cat([seeded("text", 5, 4096), torch.zeros(507, 4096)])


def joined(tensors):
    """Many tensors as the one that a sketch is made of, in the order of their names."""
    return {"all": torch.cat([tensors[name].flatten() for name in sorted(tensors)])}


def changes(family, delta):
    """What an adapter adds to each of the weights that it changes, under the names that ComfyUI loads them by."""
    base, names = dict(family.weights()), family.export_formats().dialect("comfyui").layer_names("transformer")
    added = ((name.removeprefix("transformer."), each - base[name]) for name, each in stack(base.items(), [delta]))
    return {name: each for name, each in names.to_native(added) if each.any()}
