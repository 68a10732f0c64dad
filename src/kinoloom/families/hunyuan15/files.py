"""The encoders' files in Tencent's native layout.

Tencent's own downloads have at most the language model's tuned weights, and leave users to fetch the rest into them.
Whatever has not been fetched comes from the Hub: byT5 and SigLIP are those of HunyuanVideo-1.5 in diffusers' layout.
"""

from dataclasses import replace
from pathlib import Path

from kinoloom.families.common.parts import Parts, Pretrained

WITH_EVERY_PART = "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_i2v"
"""The Hub id of a release that has SigLIP, which those for text alone lack."""
TUNED = "text_encoder/ckpt/text_encoder_model.safetensors"
LANGUAGE = "text_encoder/llm"
_QWEN = "Qwen/Qwen2.5-VL-7B-Instruct"
_GLYPH = "text_encoder/Glyph-SDXL-v2"
_SIGLIP = "vision_encoder/siglip"


def language_model(parts: Parts) -> Pretrained:
    weights = parts.explicit_weights("text_encoder") or parts.model.find(TUNED)
    base = parts.model.find(LANGUAGE) or parts.repository(_QWEN).top(weights=weights is None)
    tokenizer = parts.processor("tokenizer") if parts.location("tokenizer") else None
    return Pretrained(weights or base, base / "config.json", tokenizer or base)


def glyph_model(parts: Parts) -> tuple[Pretrained, tuple[Path, ...]]:
    """The files of byT5, with the lists of colours and fonts if its tokenizer does not have their tokens yet."""
    model = parts.model
    if not model.find(_GLYPH):
        return replace(parts, path=WITH_EVERY_PART).pretrained("text_encoder_2", "tokenizer_2"), ()
    base = model.need("text_encoder/byt5-small")
    weights = parts.explicit_weights("text_encoder_2") or model.need(f"{_GLYPH}/checkpoints/byt5_model.pt")
    lists = (model.need(f"{_GLYPH}/assets/{name}_idx.json") for name in ("color", "multilingual_10-lang"))
    return Pretrained(weights, base / "config.json", base), tuple(lists)


def image_model(parts: Parts) -> Pretrained:
    folder = parts.model.find(f"{_SIGLIP}/image_encoder")
    if folder is None:
        return replace(parts, path=WITH_EVERY_PART).pretrained("image_encoder", "feature_extractor")
    processor = parts.model.need(f"{_SIGLIP}/feature_extractor")
    return Pretrained(parts.explicit_weights("image_encoder") or folder, folder / "config.json", processor)
