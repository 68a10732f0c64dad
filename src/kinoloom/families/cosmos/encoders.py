"""Cosmos-Reason1, a Qwen2.5-VL, as the encoder of prompts, and SigLIP 2 as that of the image context."""

import torch
import torch.nn.functional as F
from transformers import Siglip2ImageProcessorPil, Siglip2VisionModel
from transformers.models.siglip2.image_processing_pil_siglip2 import get_image_size_for_max_num_patches

from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.common import qwen
from kinoloom.families.common.encoders import load_model
from kinoloom.families.common.parts import Pretrained
from kinoloom.families.cosmos.family import TEMPLATE, TEXT_TOKENS


class TextEncoder:
    """Gives every layer's hidden states, standardised and side by side.

    The padding stays, as the network attends to it.
    """

    def __init__(self, files: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.tokenizer = qwen.load_tokenizer(files.processor)
        self.model = qwen.load_text_model(files, device, dtype)

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        ids = self.tokenizer(TEMPLATE.format(qwen.escape_control_tokens(request.text)))["input_ids"][:TEXT_TOKENS]
        ids += [self.tokenizer.pad_token_id] * (TEXT_TOKENS - len(ids))
        tokens = torch.tensor([ids], device=self.model.device)
        layers = self.model(input_ids=tokens, output_hidden_states=True, use_cache=False).hidden_states[1:]
        states = torch.stack(layers, dim=2)[0]
        return {"text": ((states - states.mean(-1, keepdim=True)) / (states.std(-1, keepdim=True) + 1e-8)).flatten(1)}


class ImageEncoder:
    """Gives the 256 last hidden states of a request's picture, or of a mid-grey one of the size in its option `grey`.

    The states of the padding stay, as the network attends to them.
    """

    def __init__(self, files: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.model = load_model(Siglip2VisionModel, files.weights, device, dtype, files.config)
        self.processor = Siglip2ImageProcessorPil(patch_size=self.model.config.patch_size, do_resize=False)

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        frames = torch.tensor(pixels[0][:1]) if pixels else torch.full((1, *request.options["grey"][::-1], 3), 127.5)
        processor, (height, width) = self.processor, frames.shape[1:3]
        size = get_image_size_for_max_num_patches(height, width, processor.patch_size, processor.max_num_patches)
        # NVIDIA resizes in floating point, where the processor would round to 8 bits.
        resized = F.interpolate(frames.movedim(3, 1).float(), size, mode="bilinear", antialias=True)
        inputs = processor(list(resized.numpy()), input_data_format="channels_first", return_tensors="pt")
        return {"image": self.model(**inputs.to(self.model.device, self.model.dtype)).last_hidden_state[0]}
