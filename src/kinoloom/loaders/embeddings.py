"""The text embeddings that Cosmos stores beside its captions."""

from typing import Any

import numpy as np
import torch

from kinoloom.core.errors import UnusableError
from kinoloom.data.formats.cosmos.captions import style_suffix
from kinoloom.data.index.clip import EMBEDDING, Caption, Clip
from kinoloom.data.index.streams import stream_bytes
from kinoloom.data.settings import DataSettings
from kinoloom.data.specs import Example
from kinoloom.io import pickles
from kinoloom.loaders.options import CosmosSample

_TOKENS = 512
_IMAGE_KEYS = {"vfc": "vfc_fidelity", "kosmos_2": "kosmos2"}


def stored_embedding(settings: DataSettings, clip: Clip, example: Example) -> CosmosSample:
    """The embedding of the caption that was drawn, if the loader asks for embeddings."""
    if not settings.embeddings or not example.caption:
        return {}
    if not (streams := clip.having(EMBEDDING)):
        raise UnusableError("no embedding", f"{clip.id} has no stored embedding; add one, or leave `embeddings` out.")
    stored = pickles.load(stream_bytes(streams[0]), f"The embeddings of {clip.id}")
    try:
        embeddings = np.asarray(_find(stored, settings, clip, example.caption), np.float32)
        _, width = embeddings.shape
    except (LookupError, TypeError, ValueError) as error:
        raise UnusableError(
            "no embedding",
            f"The embeddings of {clip.id} hold no [tokens, width] array for its {example.caption.style or 'only'} "
            f"{settings.caption_type} caption; store one, or give that style no weight in caption_styles.",
        ) from error
    fitted = np.zeros((_TOKENS, width), np.float32)
    fitted[: len(embeddings)] = embeddings[:_TOKENS]
    # Cosmos's models were trained attending to the padding, so the mask is all ones.
    return {"t5_text_embeddings": torch.from_numpy(fitted), "t5_text_mask": torch.ones(_TOKENS, dtype=torch.int64)}


def _find(stored: Any, settings: DataSettings, clip: Clip, caption: Caption) -> Any:
    if isinstance(stored, np.ndarray):
        return stored
    if settings.of_images:
        by_encoder = stored[_IMAGE_KEYS.get(caption.style, f"qwen2p5_7b_{caption.style}")]["embeddings"]
        return by_encoder["t5_xxl_fp8" if settings.embeddings == "t5_xxl" else settings.embeddings]
    entry = stored[list(dict.fromkeys(each.window for each in clip.captions)).index(caption.window)]
    return entry[settings.caption_type + style_suffix(caption.style or "long")] if isinstance(entry, dict) else entry
