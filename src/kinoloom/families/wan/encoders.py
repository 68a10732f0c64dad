"""Wan's prompt encoders: umT5 for the text and, in Wan 2.1, CLIP for the conditioning frames."""

from collections.abc import Iterable, Iterator

import torch
from transformers import CLIPImageProcessorPil, CLIPVisionModel, UMT5EncoderModel

from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.common.encoders import load_model, load_processor
from kinoloom.families.common.names import Named
from kinoloom.families.common.parts import Pretrained
from kinoloom.families.common.prompts import tidy
from kinoloom.families.wan import tokenizer
from kinoloom.families.wan.names import IMAGE_ENCODER, TEXT_ENCODER
from kinoloom.io.console import warn


class TextEncoder:
    def __init__(self, files: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.vocabulary = files.processor
        tokenizer.load(self.vocabulary)  # a fault in it is found before 11 GB are read
        self.model = load_model(UMT5EncoderModel, files.weights, device, dtype, files.config, TEXT_ENCODER.from_native)
        self.told = False

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        text = tidy(request.text)
        if not self.told and tokenizer.is_misread_by_t5(self.vocabulary, text):
            self.told = True
            warn(
                f"Some captions, such as {text[:60]!r}, have characters that umT5 lacks, which it reads as its unknown "
                "token. Earlier releases gave it a wrong one, so just these captions are encoded again.",
                any_rank=True,
            )
        ids = torch.tensor([tokenizer.token_ids(self.vocabulary, text)], device=self.model.device)
        return {"text": self.model(input_ids=ids).last_hidden_state[0]}


class ImageEncoder:
    """Gives one frame's hidden states before CLIP's last layer, under the name in the request's option `state`."""

    def __init__(self, files: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.model = load_model(CLIPVisionModel, files.weights, device, dtype, files.config, _vision_tensors)
        if files.alone:  # Wan's own program squeezes the whole frame into the square
            square = dict.fromkeys(("height", "width"), self.model.config.image_size)
            self.processor = CLIPImageProcessorPil(size=square, do_center_crop=False)
        else:
            self.processor = load_processor(CLIPImageProcessorPil, files.processor)

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        image = self.processor(pixels[0][0], input_data_format="channels_last", return_tensors="pt")["pixel_values"]
        states = self.model(image.to(self.model.device, self.model.dtype), output_hidden_states=True).hidden_states
        return {request.options["state"]: states[-2][0]}


def _vision_tensors(stored: Iterable[Named]) -> Iterator[Named]:
    """CLIP's vision tensors, without the batch axis that Wan's own file gives two of its embeddings."""
    batched = ("visual.cls_embedding", "visual.pos_embedding")
    return IMAGE_ENCODER.from_native((name, each.squeeze() if name in batched else each) for name, each in stored)
