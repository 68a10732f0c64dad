"""The tensor names of Lightricks' files, in which one file may hold several parts, and diffusers' for each."""

from itertools import product
from typing import Any

from kinoloom.families.common.names import Names, under
from kinoloom.families.common.shapes import within

_NORMS = {"q_norm": "norm_q", "k_norm": "norm_k"}
_ATTENTIONS = ("attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn")
_STATISTICS = {
    "per_channel_statistics.mean-of-means": "latents_mean",
    "per_channel_statistics.std-of-means": "latents_std",
}
_PER_STREAM = {"patchify_proj": "proj_in", "adaln_single": "time_embed", "prompt_adaln_single": "prompt_adaln"}
_TOP = {
    **{audio + native: audio + ours for audio in ("", "audio_") for native, ours in _PER_STREAM.items()},
    "av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
}
_BLOCK = {
    "scale_shift_table_a2v_ca_video": "video_a2v_cross_attn_scale_shift_table",
    "scale_shift_table_a2v_ca_audio": "audio_a2v_cross_attn_scale_shift_table",
    **{f"{attn}.{native}": f"{attn}.{ours}" for attn in _ATTENTIONS for native, ours in _NORMS.items()},
}
_UNCHANGED = ("transformer_blocks", "proj_out", "audio_proj_out", "caption_projection", "audio_caption_projection")

TRANSFORMER = Names(under("", "", _TOP) | under("transformer_blocks.#.", "transformer_blocks.#.", _BLOCK))
LORA_LAYERS = Names(under("diffusion_model.", "", _TOP | {name: name for name in _UNCHANGED}))
"""The names of linear layers in the LoRAs of Lightricks' trainer."""
AUDIO_VAE = Names(under("", "", _STATISTICS))


def _video_vae() -> Names:
    """Lightricks lists resampling layers and runs of residual blocks in turn, where diffusers pairs them."""
    rows = _STATISTICS | {
        "encoder.down_blocks.8.res_blocks": "encoder.mid_block.resnets",
        "decoder.up_blocks.0.res_blocks": "decoder.mid_block.resnets",
    }
    for level in range(4):
        rows |= {
            f"encoder.down_blocks.{2 * level}.res_blocks": f"encoder.down_blocks.{level}.resnets",
            f"encoder.down_blocks.{2 * level + 1}.conv": f"encoder.down_blocks.{level}.downsamplers.0.conv",
            f"decoder.up_blocks.{2 * level + 1}.conv": f"decoder.up_blocks.{level}.upsamplers.0.conv",
            f"decoder.up_blocks.{2 * level + 2}.res_blocks": f"decoder.up_blocks.{level}.resnets",
        }
    return Names(under("", "", rows))


def _vocoder() -> Names:
    """2.0's vocoder is one generator. Later ones have two, `vocoder` and `bwe_generator`."""
    rows = {}
    for activation in ("acts1", "acts2"):
        rows[f"resblocks.#.{activation}.#.downsample.lowpass"] = f"resnets.#.{activation}.#.downsample"
    rows |= {"act_post.downsample.lowpass": "act_out.downsample", "act_post": "act_out"}
    rows |= {"conv_pre": "conv_in", "conv_post": "conv_out", "ups": "upsamplers", "resblocks": "resnets"}
    generators = (under(prefix, prefix, rows) for prefix in ("", "vocoder.", "bwe_generator."))
    return Names({native: ours for generator in generators for native, ours in generator.items()})


def _connectors() -> Names:
    rows = {}
    for stream, (native, ours) in product(("video", "audio"), _NORMS.items()):
        block = f"{stream}_embeddings_connector.transformer_1d_blocks.#.attn1.{native}"
        rows[block] = f"{stream}_connector.transformer_blocks.#.attn1.{ours}"
    for stream in ("video", "audio"):
        rows[f"{stream}_embeddings_connector.transformer_1d_blocks"] = f"{stream}_connector.transformer_blocks"
        rows[f"{stream}_embeddings_connector"] = f"{stream}_connector"
    for stream in ("", "video_", "audio_"):
        rows[f"text_embedding_projection.{stream}aggregate_embed"] = f"{stream}text_proj_in"
    return Names(under("", "", rows))


VIDEO_VAE, VOCODER, CONNECTORS = _video_vae(), _vocoder(), _connectors()
NAMES = {
    "transformer": TRANSFORMER,
    "vae": VIDEO_VAE,
    "audio_vae": AUDIO_VAE,
    "vocoder": VOCODER,
    "connectors": CONNECTORS,
    "text_projection": CONNECTORS,
}

_CONNECTORS = ("video_embeddings_connector.", "audio_embeddings_connector.", "video_connector.", "audio_connector.")
_PROJECTIONS = ("text_embedding_projection.", "text_proj_in.", "video_text_proj_in.", "audio_text_proj_in.")
BESIDE_TRANSFORMER = ("vae.", "audio_vae.", "vocoder.", "duration_head.", *_CONNECTORS, *_PROJECTIONS)
"""The prefixes of the other parts that a transformer's file may hold."""
_GEMMA = ("embed_tokens.", "layers.", "norm.")
_GEMMA_PLACES = ("model.language_model.", "language_model.model.", "language_model.", "model.")


def part_of(part: str, stored: dict[str, Any]) -> dict[str, Any]:
    """One part's tensors or shapes, out of all that a file has. They lose the part's prefix, but are not renamed."""
    match part:
        case "transformer":
            return {name: each for name, each in stored.items() if not name.startswith(BESIDE_TRANSFORMER)}
        case "connectors":
            return _starting(stored, _CONNECTORS)
        case "text_projection":
            return _starting(stored, _PROJECTIONS)
        case "text_encoder":
            return _starting(within(stored, *_GEMMA_PLACES), _GEMMA)
        case "vocoder" if _starting(stored, ("bwe_generator.",)):  # its own first generator is called `vocoder`
            return dict(stored)
    own = within(stored, f"{part}.")
    return {name: x for name, x in own.items() if name in _STATISTICS or not name.startswith("per_channel_statistics.")}


def _starting(stored: dict[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    return {name: each for name, each in stored.items() if name.startswith(prefixes)}
