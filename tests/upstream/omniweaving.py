"""The miniature OmniWeaving and the data set items that both its own trainer and Kinoloom are given."""

import hashlib
import json
import re
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import av
import torch
import torch.distributed.checkpoint as dcp
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.upstream.support import seeded, seeded_weights

TASKS = ("t2v", "i2v", "multi_imgs_to_v", "key_frames_to_v", "v2v", "tiv2v")
FRAMES, HEIGHT, WIDTH = 9, 32, 64
MIXED = ("v2v", "v2v", "t2v")
LARGE = 512, 640
"""A height and width whose images and frames all have to shrink for the language model."""
SIGMAS = (0.85, 0.3, 0.6)
GLYPH_HIDDEN = 16
"""The inner width of byT5's projection. Both programs fix it at 2048, which would take Muon seconds a step."""
LABELS = {"image_label": "Pictures:", "video_label": "Video:"}
SYSTEM = {
    task: (f"Attend to {task}. " * 12)[: tokens - 16]
    for task, tokens in zip(TASKS, (108, 92, 102, 109, 90, 104), strict=True)
}
"""Our own system turns, each as long in the miniature's tokens as the start that upstream crops from that mode."""


def caption(task):
    """With its quoted text, it is long enough for upstream's deepstack to reach real tokens, as few prompts are."""
    return f'A sign reads "{"open " * 20}late". ' + "The kite climbs. " * (48 if task == "t2v" else 4) + "It is dusk."


def pixels(name, frames, height, width):
    """Frames of uint8 [T, H, W, 3]."""
    return ((seeded(name, frames, height, width, 3) / 3**0.5 + 1) * 127.5).to(torch.uint8)


def picture(name, height, width):
    return Image.fromarray(pixels(name, 1, height, width)[0].numpy())


def item(task, folder, height=HEIGHT, width=WIDTH):
    """One item of a torch `Dataset`. Its images need cropping to the target but no resampling, and some exceed 560."""
    found, latent = {"text": caption(task), "data_type": "video"}, (4, 3, height // 16, width // 16)
    if task == "i2v":  # a hair above each 8-bit level, as upstream rounds down for SigLIP
        video = pixels("target", FRAMES, height, width).permute(3, 0, 1, 2)
        found["pixel_values"] = (video / 127.5 - 1 + 3e-7).clamp(max=1)
    else:
        found["latents"] = seeded("latents", *latent)
    if task == "multi_imgs_to_v":
        found["condition"] = [picture(name, 640, width) for name in ("tall", "other")]
    if task == "key_frames_to_v":
        found |= {"condition": [picture(name, height, width + 32) for name in ("first", "last")], "frame_id": [0, 2]}
    if task in ("v2v", "tiv2v"):
        found["input_video_path"] = str(_source_video(folder, height, width))
        found["input_video_latents"] = seeded("source", *latent)
    if task == "tiv2v":
        found["input_img"] = [picture("subject", height + 32, width)]
    return found


def _source_video(folder, height, width):
    if not (file := folder / f"source-{width}x{height}.avi").exists():
        with av.open(str(file), "w") as video:
            stream = video.add_stream("png", 24, width=width, height=height, pix_fmt="rgb24")
            for frame in pixels("source", FRAMES, height, width):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(frame.numpy())))
            video.mux(stream.encode())
    return file


def learns(name, tasks):
    """Whether upstream's weight or layer gets a gradient from any of `tasks`."""
    idle = ("mm_in", "double_blocks.2.txt_attn_q", "double_blocks.2.txt_attn_proj", "double_blocks.2.txt_mlp")
    return not name.startswith(idle) and (set(tasks) != {"t2v"} or not name.startswith("vision_in"))


def adapter(layers, tasks):
    """A LoRA of rank 8 for linear `layers`, by their shapes. B is zero only where upstream's would stay so."""
    tensors = {}
    for name, (outputs, inputs) in layers.items():
        tensors[f"{name}.lora_A.weight"] = seeded(f"{name}/A", 8, inputs) / inputs**0.5
        tensors[f"{name}.lora_B.weight"] = seeded(f"{name}/B", outputs, 8) * 0.05 * learns(name, tasks)
    return tensors


def listing(checkpoint):
    """A digest of the name and shape of each tensor in a distributed checkpoint."""
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    shapes = sorted((name, list(entry.size)) for name, entry in entries.items() if hasattr(entry, "size"))
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16]


def contents(export):
    """A digest of what upstream reads in an export, but for values: files, tensors' names and shapes, and configs."""
    found = {
        file.relative_to(export).as_posix(): json.loads(file.read_bytes())
        if file.suffix == ".json"
        else {name: list(tensor.shape) for name, tensor in load_file(file).items()}
        for file in export.rglob("*.*")
    }
    return hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest()[:16]


def noise(step):
    return seeded(f"noise/{step}", 1, 4, 3, HEIGHT // 16, WIDTH // 16)


def moment(weight, part, shape):
    """A tensor of upstream's optimizer state. Second moments are positive."""
    values = 0.01 * seeded(f"{weight}/{part}", *shape)
    return values.square() + 1e-5 if part in ("moment2", "exp_avg_sq") else values


def by_layer(tensors):
    """Tensors joined by the layer that they belong to, over all blocks, so that there are few to record."""
    layers = defaultdict(list)
    for name in sorted(tensors):
        layers[re.sub(r"(?<=blocks)\.\d+|\.(weight|bias)$", "", name)].append(tensors[name].detach().flatten())
    return {layer: torch.cat(parts) for layer, parts in layers.items()}


@contextmanager
def narrow_glyph_projection():
    from diffusers.models.transformers import transformer_hunyuan_video15 as module

    whole = module.HunyuanVideo15ByT5TextProjection
    with patch.object(module, whole.__name__, lambda inputs, _, outputs: whole(inputs, GLYPH_HIDDEN, outputs)):
        yield


def make(folder):
    """Write the model, with every weight a function of its name, and its templates."""
    from tests.miniatures import omniweaving

    model = folder / "model"
    with narrow_glyph_projection():
        omniweaving.make(model)
    _deepen(model / "transformer")
    for file in model.rglob("*.safetensors"):
        save_file(_seeded_like(load_file(file)), file, {"format": "pt"})
    glyph = model / "text_encoder/Glyph-SDXL-v2/checkpoints/byt5_model.pt"
    torch.save({"state_dict": _seeded_like(torch.load(glyph)["state_dict"])}, glyph)
    lines = (f"{key} = {json.dumps(text)}\n" for key, text in (SYSTEM | LABELS).items())
    (folder / "templates.toml").write_text("".join(lines), encoding="utf-8")


def _deepen(folder):
    """Add a third block, so that one reads the second deepstack layer, and store all in one file."""
    config, tensors = json.loads((folder / "config.json").read_text()), {}
    for file in folder.glob("diffusion_*"):
        tensors |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    tensors |= {name.replace("double_blocks.1.", "double_blocks.2."): each for name, each in tensors.items()}
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "diffusion_pytorch_model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"mm_double_blocks_depth": 3}))


def _seeded_like(tensors):
    names = {name: name.removeprefix("vision_model.") for name in tensors}  # not every transformers stores the prefix
    values = seeded_weights({names[name]: tensor.shape for name, tensor in tensors.items()})
    if (bias := values.get("encoder.conv_out.conv.bias")) is not None:
        bias[len(bias) // 2 :] = -100  # the VAE's log variance, so that a sample of its posterior is the mode
    return {name: values[names[name]] for name in tensors}
