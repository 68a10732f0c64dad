"""What Wan makes of a prompt: umT5's states of the text and, in Wan 2.1, CLIP's of the given frames."""

from collections.abc import Iterable, Iterator

import torch
from transformers import CLIPImageProcessorPil, CLIPVisionModel, UMT5EncoderModel

from kinoloom.data.scene import Pixels
from kinoloom.families.base import Job, Tensors
from kinoloom.families.common.encoders import load_model, load_processor, load_tokenizer, tidy
from kinoloom.families.common.names import Named
from kinoloom.families.common.parts import Pretrained
from kinoloom.families.wan.family import TEXT_TOKENS
from kinoloom.families.wan.names import IMAGE_ENCODER, TEXT_ENCODER


class TextEncoder:
    def __init__(self, files: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.tokenizer = load_tokenizer(files.processor)
        self.model = load_model(UMT5EncoderModel, files.weights, device, dtype, files.config, TEXT_ENCODER.from_native)

    def __call__(self, job: Job, pixels: list[Pixels]) -> Tensors:
        ids = self.tokenizer(tidy(job.text), max_length=TEXT_TOKENS, truncation=True, return_tensors="pt")["input_ids"]
        return {"text": self.model(input_ids=ids.to(self.model.device)).last_hidden_state[0]}


class ImageEncoder:
    """The states of one frame before CLIP's last layer, under the name in its job's option `state`."""

    def __init__(self, files: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.processor = load_processor(CLIPImageProcessorPil, files.processor)
        self.model = load_model(CLIPVisionModel, files.weights, device, dtype, files.config, _vision_tensors)

    def __call__(self, job: Job, pixels: list[Pixels]) -> Tensors:
        image = self.processor(pixels[0][0], input_data_format="channels_last", return_tensors="pt")["pixel_values"]
        states = self.model(image.to(self.model.device, self.model.dtype), output_hidden_states=True).hidden_states
        return {job.options["state"]: states[-2][0]}


def _vision_tensors(stored: Iterable[Named]) -> Iterator[Named]:
    """Wan's own CLIP gives two of its embeddings a batch axis."""
    batched = ("visual.cls_embedding", "visual.pos_embedding")
    return IMAGE_ENCODER.from_native((name, each.squeeze() if name in batched else each) for name, each in stored)
