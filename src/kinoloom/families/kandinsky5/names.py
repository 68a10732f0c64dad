"""The names in FLUX's own file of its VAE, and in ComfyUI's of HunyuanVideo's. The transformer has only one naming."""

from kinoloom.families.common.names import Names, under

_ATTENTION = {"norm": "group_norm", "q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"}
_HALF = {
    "mid.block_1": "mid_block.resnets.0",
    "mid.block_2": "mid_block.resnets.1",
    **{f"mid.attn_1.{native}": f"mid_block.attentions.0.{ours}" for native, ours in _ATTENTION.items()},
    "norm_out": "conv_norm_out",
}
_LEVEL = {
    "block.#.nin_shortcut": "resnets.#.conv_shortcut",
    "block": "resnets",
    "downsample": "downsamplers.0",
    "upsample": "upsamplers.0",
}


def vae_names(levels: int) -> Names:
    """The VAE's tensor names. Those files number the decoder's levels from its output."""
    rows = under("encoder.", "encoder.", _HALF) | under("decoder.", "decoder.", _HALF)
    rows |= under("encoder.down.#.", "encoder.down_blocks.#.", _LEVEL)
    for level in range(levels):
        rows |= under(f"decoder.up.{levels - 1 - level}.", f"decoder.up_blocks.{level}.", _LEVEL)
    return Names(rows)
