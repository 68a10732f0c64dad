"""The encoders' files in Tencent's native layout.

Tencent's own download has only the language model's tuned weights, and leaves users to fetch the rest into it.
Whatever has not been fetched comes from the Hub: byT5 and SigLIP are those of HunyuanVideo-1.5.
"""

from pathlib import Path

from kinoloom.families.common.hub import component, find, repository
from kinoloom.families.common.parts import Parts, Pretrained
from kinoloom.families.hunyuan15.family import WITH_EVERY_PART

TUNED = "text_encoder/ckpt/text_encoder_model.safetensors"
_QWEN = "Qwen/Qwen2.5-VL-7B-Instruct"
_GLYPH = "text_encoder/Glyph-SDXL-v2"
_SIGLIP = "vision_encoder/siglip"


def language_model(parts: Parts) -> Pretrained:
    weights = parts.given("text_encoder") or find(parts.path, TUNED)
    base = find(parts.path, "text_encoder/llm") or repository(_QWEN, weights=weights is None)
    return Pretrained(weights or base, base / "config.json", base)


def glyph_model(parts: Parts) -> tuple[Pretrained, tuple[Path, ...]]:
    """Also the lists of colours and fonts, where its tokenizer does not have their tokens yet."""
    if not find(parts.path, _GLYPH):
        return Parts(parts.settings, WITH_EVERY_PART).pretrained("text_encoder_2", "tokenizer_2"), ()
    base = component(parts.path, "text_encoder/byt5-small")
    weights = parts.given("text_encoder_2") or component(parts.path, f"{_GLYPH}/checkpoints/byt5_model.pt")
    lists = (component(parts.path, f"{_GLYPH}/assets/{name}_idx.json") for name in ("color", "multilingual_10-lang"))
    return Pretrained(weights, base / "config.json", base), tuple(lists)


def image_model(parts: Parts) -> Pretrained:
    folder = find(parts.path, f"{_SIGLIP}/image_encoder")
    if folder is None:
        return Parts(parts.settings, WITH_EVERY_PART).pretrained("image_encoder", "feature_extractor")
    processor = component(parts.path, f"{_SIGLIP}/feature_extractor")
    return Pretrained(parts.given("image_encoder") or folder, folder / "config.json", processor)
