"""A CLIP-style score of how well frames match a prompt, by a SigLIP model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import SiglipModel

from kinoloom.data.specs import Pixels
from kinoloom.families.common.codec import to_tensor
from kinoloom.families.common.encoders import load_model, load_tokenizer
from kinoloom.families.common.hub import Repository, is_hub_id


class Agreement:
    """A SigLIP model, called with frames and a prompt."""

    def __init__(self, model: str, device: torch.device) -> None:
        """`model` is a folder or a Hub id."""
        folder = Repository(model, {}).top() if is_hub_id(model) else Path(model)
        self.model = load_model(SiglipModel, folder, device, torch.float32)
        self.tokenizer = load_tokenizer(folder)

    @torch.no_grad()
    def __call__(self, frames: Sequence[Pixels], prompt: str) -> float:
        """The mean cosine between the prompt's embedding and each frame's."""
        config, device = self.model.config, self.model.device
        side, tokens = config.vision_config.image_size, config.text_config.max_position_embeddings
        images = [Image.fromarray(frame).resize((side, side), Image.Resampling.BICUBIC) for frame in frames]
        pixels = to_tensor(np.array(images), device, torch.float32)[0].transpose(0, 1)
        # SigLIP learnt from lower-case text, padded to its full length and not masked.
        text = self.tokenizer(
            prompt.lower(), padding="max_length", truncation=True, max_length=tokens, return_tensors="pt"
        )
        outputs = self.model(input_ids=text["input_ids"].to(device), pixel_values=pixels)
        return float((outputs.image_embeds @ outputs.text_embeds.T).mean())
