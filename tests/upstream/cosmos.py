"""What NVIDIA's trainer was given in each recorded case: two clips, their embeddings and a miniature model."""

from pathlib import Path

import av
import numpy as np
import torch
from diffusers import CosmosTransformer3DModel
from safetensors.torch import save_file
from transformers import Siglip2ImageProcessorPil, Siglip2VisionConfig, Siglip2VisionModel

from kinoloom.families.wan.configs import released_vae
from tests.miniatures import qwen, wan
from tests.upstream.support import seeded, seeded_weights

EXAMPLES = Path(__file__).parents[2] / "examples/cosmos"
CLIPS = ("a", "b")
CAMERAS = {0: "camera_front_wide_120fov", 1: "camera_cross_right_120fov", 5: "camera_cross_left_120fov"}
FRAMES, WIDTH, HEIGHT = 9, 48, 32
CHANNELS, TEXT_WIDTH, IMAGE_WIDTH = 16, qwen.LAYERS * qwen.WIDTH, 8


def pixels(name: str, height: int = HEIGHT) -> np.ndarray:
    """A video of noise, uint8 [T, H, W, 3]."""
    return (128 + 70 * seeded(f"pixels/{name}", FRAMES, height, WIDTH, 3)).byte().numpy()


def embedding(caption: str) -> torch.Tensor:
    """Stands for Reason1's states, which both sides are given."""
    return seeded(f"text/{caption}", 512, TEXT_WIDTH)


def with_seeded_weights(model: torch.nn.Module, prefix: str) -> torch.nn.Module:
    weights = seeded_weights({prefix + name: tensor.shape for name, tensor in model.state_dict().items()})
    model.load_state_dict({name.removeprefix(prefix): tensor for name, tensor in weights.items()})
    return model.eval()


def vae() -> torch.nn.Module:
    """NVIDIA fixes the 16 latent channels with their statistics."""
    model = wan.vae(CHANNELS)
    model.register_to_config(**{key: released_vae(CHANNELS)[key] for key in ("latents_mean", "latents_std")})
    return with_seeded_weights(model, "vae/")


def save_siglip(folder: Path) -> None:
    sizes = {"hidden_size": IMAGE_WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Siglip2VisionModel(Siglip2VisionConfig(**sizes, patch_size=2, num_patches=16, vision_use_head=False))
    with_seeded_weights(model, "siglip/").save_pretrained(folder)
    Siglip2ImageProcessorPil(patch_size=2, max_num_patches=256).save_pretrained(folder)


def make_model(folder: Path) -> None:
    """The encoders, and the config of a transformer with an image context, as the released general model has."""
    for name, part in {"vae": vae(), "text_encoder": qwen.model(), "tokenizer": qwen.tokenizer()}.items():
        part.save_pretrained(folder / name)
    save_siglip(folder / "image_encoder")
    CosmosTransformer3DModel(
        in_channels=CHANNELS + 1,
        out_channels=CHANNELS,
        num_layers=4,
        num_attention_heads=2,
        attention_head_dim=12,
        mlp_ratio=2.0,
        adaln_lora_dim=8,
        text_embed_dim=8,
        encoder_hidden_states_channels=8,
        use_crossattn_projection=True,
        crossattn_proj_in_channels=TEXT_WIDTH,
        rope_scale=(1.0, 3.0, 3.0),
        extra_pos_embed_type=None,
        controlnet_block_every_n=2,
        img_context_dim_in=IMAGE_WIDTH,
        img_context_dim_out=24,
    ).save_config(folder / "transformer")


def unrolled(shapes: dict[str, list[int]], counts: dict[str, int]) -> dict[str, list[int]]:
    """Recorded shapes by tensor name. `blocks.#.` stands for each of the `counts["blocks"]` blocks."""
    return {
        name.replace("#", str(index)): shape
        for name, shape in shapes.items()
        for index in range(counts[name.partition(".")[0]] if "#" in name else 1)
    }


def save_checkpoint(file: Path, shapes: dict[str, list[int]]) -> dict[str, torch.Tensor]:
    """Write seeded weights as NVIDIA names them, and return them."""
    weights = seeded_weights(shapes)
    save_file({f"net.{name}": tensor for name, tensor in weights.items()}, file)
    return weights


def write_lossless(file: Path, frames: np.ndarray) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(file, "w") as container:
        stream = container.add_stream("ffv1", rate=16)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "bgr0"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def write_clips(folder: Path, control: str, views: list[str], height: int) -> None:
    """Lossless clips, controls and captions in Cosmos's local layout. A single view is named ""."""
    for name in (Path(view, clip).as_posix() for view in views for clip in CLIPS):
        for kind, seed in (("videos", name), (f"control_input_{control}", f"control/{name}")):
            write_lossless(folder / kind / f"{name}.mkv", pixels(seed, height))
        (file := folder / "captions" / f"{name}.txt").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
