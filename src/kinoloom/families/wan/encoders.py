"""What Wan makes of a prompt: umT5's states of the text and, in Wan 2.1, CLIP's of the given frames."""

from pathlib import Path

import torch
from transformers import CLIPImageProcessorPil, CLIPVisionModel, UMT5EncoderModel

from kinoloom.data.scene import Pixels
from kinoloom.families import qwen
from kinoloom.families.base import Job, Tensors
from kinoloom.families.wan.family import TEXT_TOKENS
from kinoloom.families.wan.names import TEXT_ENCODER
from kinoloom.families.wan.pretrained import load_encoder, load_tokenizer, tidy


class TextEncoder:
    def __init__(self, files: tuple[Path, ...], device: torch.device, dtype: torch.dtype) -> None:
        weights, config, tokenizer = files
        self.tokenizer = load_tokenizer(tokenizer)
        self.model = load_encoder(UMT5EncoderModel, weights, config, device, dtype, TEXT_ENCODER)

    def __call__(self, job: Job, pixels: list[Pixels]) -> Tensors:
        ids = self.tokenizer(tidy(job.text), max_length=TEXT_TOKENS, truncation=True, return_tensors="pt")["input_ids"]
        return {"text": self.model(input_ids=ids.to(self.model.device)).last_hidden_state[0]}


class VisionEncoder:
    """The states of one frame before CLIP's last layer, under the name in its job's option `state`."""

    def __init__(self, files: tuple[Path, ...], device: torch.device, dtype: torch.dtype) -> None:
        weights, config, processor = files
        self.model = load_encoder(CLIPVisionModel, weights, config, device, dtype)
        with qwen.loading(processor):
            self.processor = CLIPImageProcessorPil.from_pretrained(processor)

    def __call__(self, job: Job, pixels: list[Pixels]) -> Tensors:
        image = self.processor(pixels[0][0], input_data_format="channels_last", return_tensors="pt")["pixel_values"]
        states = self.model(image.to(self.model.device, self.model.dtype), output_hidden_states=True).hidden_states
        return {job.options["state"]: states[-2][0]}
