"""LTX-2 in diffusers' layout and in Lightricks' files: the real classes, tiny and with random weights."""

import json
import string
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, processors

from kinoloom.families.ltx2.names import NAMES
from tests.miniatures.wan import unsettle

pytest.importorskip("diffusers.models.condition_embedders.condition_embedder_ltx2", reason="needs the extra `ltx2`")
pytest.importorskip("transformers.models.gemma4_unified", reason="needs the extra `ltx2`")

from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder, LTX2VocoderWithBWE

VERSIONS = ("2.0", "2.3", "2.5")
GEMMA_WIDTH, GEMMA_LAYERS = 8, 2
_PIECES = ["<pad>", "<eos>", "<bos>", "<unk>", *string.ascii_letters, *string.punctuation, " "]

_GATED = dict.fromkeys(("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod"), True)
TRANSFORMERS = {
    "2.0": {},
    "2.3": _GATED | {"perturbed_attn": True, "use_prompt_embeddings": False},
}
TRANSFORMERS["2.5"] = TRANSFORMERS["2.3"] | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
"""What sets each version's transformer apart."""
LATER_VAE = {
    "decoder_spatio_temporal_scaling": True,
    "decoder_inject_noise": False,
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
    "upsample_residual": False,
    "upsample_factor": (2, 2, 1, 2),
    "decoder_spatial_padding_mode": "zeros",
}
"""How the VAE of 2.3 and 2.5 differs from 2.0's, but for its sizes."""


def transformer(version, spatial, heads):
    sizes = {"num_layers": 2, "in_channels": 4, "out_channels": 4, "audio_in_channels": 8, "audio_out_channels": 8}
    for stream, head in (("", 12), ("audio_", 4)):
        sizes |= {f"{stream}num_attention_heads": heads, f"{stream}attention_head_dim": head}
        sizes[f"{stream}cross_attention_dim"] = heads * head
    sizes |= {"caption_channels": GEMMA_WIDTH, "vae_scale_factors": (8, spatial, spatial), "rope_type": "split"}
    return diffusers.LTX2VideoTransformer3DModel(**sizes | TRANSFORMERS[version])


def vae(version, spatial):
    decoder = {"decoder_block_out_channels": (8, 16, 32), "decoder_layers_per_block": (1, 1, 1, 2)}
    if version != "2.0":
        decoder = LATER_VAE | {"decoder_block_out_channels": (8, 16, 16, 32), "decoder_layers_per_block": (1,) * 5}
    return diffusers.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8, 16, 16, 16),
        layers_per_block=(1, 2, 1, 1, 1),
        patch_size=spatial // 8,
        decoder_causal=False,
        spatial_compression_ratio=spatial,
        temporal_compression_ratio=8,
        **decoder,
    )


def vocoder(version):
    if version == "2.0":
        return LTX2Vocoder(in_channels=32, hidden_channels=32)
    sizes = {"hidden_channels": 64, "bwe_hidden_channels": 32, "num_mel_channels": 16}
    return LTX2VocoderWithBWE(in_channels=32, bwe_in_channels=32, **sizes)


def connectors(version, heads):
    later = version != "2.0"
    sizes = {"caption_channels": GEMMA_WIDTH, "text_proj_in_factor": GEMMA_LAYERS + 1, "rope_type": "split"}
    for stream, head in (("video", 12), ("audio", 4)):
        sizes |= {
            f"{stream}_connector_num_attention_heads": heads if later else 1,
            f"{stream}_connector_attention_head_dim": head if later else GEMMA_WIDTH,
            f"{stream}_connector_num_layers": 1,
            f"{stream}_gated_attn": later,
            f"{stream}_hidden_dim": heads * head,
        }
    return diffusers.LTX2TextConnectors(**sizes, per_modality_projections=later, proj_bias=later)


def gemma(version):
    """The whole model, with its vision tower, as diffusers' layout has it."""
    text = {"vocab_size": len(_PIECES), "hidden_size": GEMMA_WIDTH, "intermediate_size": 8, "head_dim": 8}
    text |= {"num_hidden_layers": GEMMA_LAYERS, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"initializer_range": 0.3, "sliding_window": 1024}
    if version == "2.5":
        text |= {"layer_types": ["sliding_attention", "full_attention"], "attention_k_eq_v": True}
        text |= {"global_head_dim": 16, "num_global_key_value_heads": 1}
        return transformers.Gemma4UnifiedForConditionalGeneration(transformers.Gemma4UnifiedConfig(text_config=text))
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text | {"query_pre_attn_scalar": 8}, vision_config=vision)
    return transformers.Gemma3ForConditionalGeneration(config)


def tokenizer():
    """One that spells, and adds the BOS as Gemma's does."""
    spelling = Tokenizer(models.BPE({piece: place for place, piece in enumerate(_PIECES)}, [], unk_token="<unk>"))
    spelling.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=spelling, **special)


def scheduler(*, distilled=False):
    line = {"base_shift": 0.95, "max_shift": 2.05, "base_image_seq_len": 1024, "max_image_seq_len": 4096}
    shifts = {} if distilled else {"use_dynamic_shifting": True, "shift_terminal": 0.1}
    return diffusers.FlowMatchEulerDiscreteScheduler(**line, **shifts)


@torch.no_grad()
def build(version="2.3", spatial=8, heads=4):
    """The parts of diffusers' pipeline. The released `spatial` is 32, and 8 leaves 32×32 pixels enough tokens."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = {
            "transformer": transformer(version, spatial, heads),
            "vae": vae(version, spatial),
            "audio_vae": diffusers.AutoencoderKLLTX2Audio(
                base_channels=8, num_res_blocks=1, latent_channels=2, mel_bins=16
            ),
            "vocoder": vocoder(version),
            "connectors": connectors(version, heads),
            "text_encoder": gemma(version),
        }
        for part in parts.values():
            unsettle(part.eval())
            for buffer in (each for each in part.state_dict().values() if each.min() == each.max()):
                buffer += 0.1 * torch.rand_like(buffer)
    return parts | {"tokenizer": tokenizer(), "scheduler": scheduler()}


def save(parts, folder: Path) -> dict:
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    return {"family": "ltx2", "path": str(folder)}


def make(folder: Path, version="2.3") -> dict:
    return save(build(version), folder)


def native(part, tensors):
    """A part's tensors as Lightricks' files name them."""
    prefix = "model.diffusion_model." if part in ("transformer", "connectors") else f"{part}."
    renamed = NAMES[part].to_native(tensors.items())
    return {name if name.startswith("text_embedding") else prefix + name: tensor for name, tensor in renamed}


def _read_native(source, *parts):
    files = {part: load_file(source / part / "diffusion_pytorch_model.safetensors") for part in parts}
    return {name: tensor for part, tensors in files.items() for name, tensor in native(part, tensors).items()}


def _write(file, tensors, **header):
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, file, header)
    return str(file)


def _language_model(source):
    """Gemma's language model under ComfyUI's names."""
    stored = load_file(source / "text_encoder/model.safetensors")
    own = {name.partition("language_model.")[2]: each for name, each in stored.items() if "language_model." in name}
    return {f"model.{name.removeprefix('model.')}": each for name, each in own.items()}


def single_file(source: Path, folder: Path, name="ltx-2.3-22b-dev") -> dict:
    """The 2.0 or 2.3 at `source` as Lightricks' one file, and ComfyUI's of Gemma."""
    tensors = _read_native(source, "transformer", "connectors", "vae", "audio_vae", "vocoder")
    tensors["vae.per_channel_statistics.channel"] = torch.zeros(4)
    return {
        "family": "ltx2",
        "transformer": _write(folder / f"{name}.safetensors", tensors, config='{"transformer": {}}'),
        "text_encoder": _write(folder / "gemma_3_12B_it.safetensors", _language_model(source)),
        "tokenizer": str(source / "tokenizer"),
    }


def split_files(source: Path, folder: Path) -> dict:
    """The 2.5 at `source` in Lightricks' folders. Its tokenizer is a tensor, and adds no BOS."""
    network = _read_native(source, "transformer", "connectors")
    gemma = {name: network.pop(name) for name in list(network) if name.startswith("text_embedding")}
    vocabulary = json.loads((source / "tokenizer/tokenizer.json").read_text("utf-8")) | {"post_processor": None}
    gemma["tokenizer_json"] = torch.tensor(list(json.dumps(vocabulary).encode()), dtype=torch.uint8)
    pictures = {name.removeprefix("vae."): each for name, each in _read_native(source, "vae").items()}
    _write(folder / "diffusion_models/ltx-2.5-22b-dev-transformer-bf16.safetensors", network, config="{}")
    _write(folder / "vae/ltx-2.5-video-vae-conv-bf16.safetensors", pictures)
    _write(folder / "vae/ltx-2.5-audio-vae-bf16.safetensors", _read_native(source, "audio_vae", "vocoder"))
    _write(
        folder / "text_encoders/gemma4-12b-with-proj-ltx-2.5-bf16.safetensors",
        gemma | _language_model(source),
        gemma_config=(source / "text_encoder/config.json").read_text("utf-8"),
    )
    return {"family": "ltx2", "path": str(folder)}
