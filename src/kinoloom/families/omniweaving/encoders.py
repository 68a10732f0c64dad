"""Qwen2.5-VL reading a prompt together with its images and video."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import GenerationConfig, Qwen2_5_VLForConditionalGeneration, Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Size
from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.common import qwen
from kinoloom.families.common.encoders import load_model, load_processor
from kinoloom.families.common.parts import Pretrained
from kinoloom.families.hunyuan15.encoders import GlyphEncoder
from kinoloom.families.hunyuan15.family import TEXT_LAYER, TEXT_TOKENS
from kinoloom.families.omniweaving.family import OmniWeavingSettings
from kinoloom.families.omniweaving.prompts import SIDE, deepstack_rows
from kinoloom.families.omniweaving.templates import Templates

_PICTURE_TOKENS = 400
"""The tokens allowed for an image or a pair of frames, beyond those for the text."""
_LABEL_TOKENS = 32
_RELEASED_GENERATION = {"eos_token_id": [151_645, 151_643], "pad_token_id": 151_643, "repetition_penalty": 1.05}


class MultimodalEncoder:
    """Gives `text`, `glyph` where there are quotes, and `deepstack` [layers, rows, width] where rows have an effect."""

    def __init__(
        self,
        language: Pretrained,
        glyph: Pretrained,
        glyph_lists: tuple[Path, ...],
        templates: Templates,
        settings: OmniWeavingSettings,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.templates, self.settings = templates, settings
        self.tokenizer = qwen.load_tokenizer(language.processor)
        if isinstance(language.config, Path):
            self.processor = load_processor(Qwen2VLImageProcessorPil, language.processor)
        else:  # a lone file; the defaults are Qwen's for any picture within SIDE × SIDE
            self.processor = Qwen2VLImageProcessorPil()
        self.model = _load_language_model(language, device, dtype)
        self.glyphs = GlyphEncoder(glyph, device, dtype, glyph_lists)
        depth = self.model.config.text_config.num_hidden_layers
        if settings.deepstack != "off" and max(settings.deepstack_layers) > depth:
            raise InputError(
                f"model.deepstack_layers asks for layer {max(settings.deepstack_layers)}, "
                f"but {language.weights} has {depth}; choose lower ones."
            )

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        inputs, start = self._inputs(request, pixels)
        hidden = self.model.model(**inputs, output_hidden_states=True, use_cache=False).hidden_states
        if self.settings.setclip and "pixel_values" in inputs:
            start = int((inputs["input_ids"][0] == self.model.config.vision_end_token_id).nonzero().max()) + 1
        embeddings = {"text": hidden[TEXT_LAYER][0, start:], **self.glyphs(request.text)}
        lengths = len(embeddings["text"]), len(embeddings.get("glyph", ()))
        if rows := deepstack_rows(self.settings.deepstack, *lengths, vision=bool(pixels)):
            layers = self.settings.deepstack_layers
            embeddings["deepstack"] = torch.stack([hidden[layer][0, start : start + rows] for layer in layers])
        return embeddings

    @torch.no_grad()
    def reply(self, request: EncodeRequest, pixels: list[Pixels]) -> str:
        """The model's greedy answer."""
        inputs, _ = self._inputs(request, pixels)
        tokens = self.model.generate(**inputs, max_new_tokens=self.settings.thinking_tokens, do_sample=False)
        return self.tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    def _inputs(self, request: EncodeRequest, pixels: list[Pixels]) -> tuple[Tensors, int]:
        """The model's arguments, and where the user's turn begins. transformers' own processor needs torchvision."""
        video_size = request.options.get("video_size")
        images = pixels[:-1] if video_size else pixels
        inputs: Tensors = {}
        shown_images = shown_video = ""
        room = TEXT_TOKENS + _PICTURE_TOKENS * len(images)
        if images:
            inputs |= self.processor([_thumbnail(frames[0]) for frames in images], return_tensors="pt")
            shown_images = self._placeholders("image", inputs["image_grid_thw"])
        if video_size:
            inputs |= self._video_inputs(pixels[-1], video_size)
            shown_video = self._placeholders("video", inputs["video_grid_thw"])
            room += _PICTURE_TOKENS * (len(pixels[-1]) // 2)
        if images and video_size:
            shown_images = self.templates.image_label + shown_images
            shown_video = self.templates.video_label + shown_video
            room += _LABEL_TOKENS

        system = getattr(self.templates, request.options["mode"])
        prompt = qwen.escape_control_tokens(request.text) or " "
        ids, start = qwen.chat(self.tokenizer, system, shown_images + shown_video + prompt)
        tokens, config = torch.tensor([ids[: start + room]]), self.model.config
        inputs |= {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
            # Without these the model silently gives pictures the positions of plain text.
            "mm_token_type_ids": (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id),
        }
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items()}, start

    def _video_inputs(self, frames: Pixels, size: Size) -> Tensors:
        """Qwen's inputs for a video.

        The patches of an image hold it twice, where those of a video hold two frames in a row.
        """
        patch = self.processor.patch_size
        height, width = smart_resize(size[1], size[0], patch * self.processor.merge_size, max_pixels=SIDE * SIDE)
        resized = [Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC) for frame in frames]
        doubled = self.processor(resized, do_resize=False, return_tensors="pt")["pixel_values"]
        pairs = len(frames) // 2
        patches = doubled.reshape(pairs, 2, -1, 3, 2, patch * patch)[:, :, :, :, 0].movedim(1, 3)
        return {
            "pixel_values_videos": patches.reshape(-1, doubled.shape[1]),
            "video_grid_thw": torch.tensor([[pairs, height // patch, width // patch]]),
            "second_per_grid_ts": torch.ones(1),
        }

    def _placeholders(self, kind: str, grids: Tensor) -> str:
        counts = (grids.prod(1) // self.processor.merge_size**2).tolist()
        return "".join(f"<|vision_start|>{f'<|{kind}_pad|>' * count}<|vision_end|>" for count in counts)


def _thumbnail(frame: Pixels) -> Image.Image:
    image = Image.fromarray(frame)
    image.thumbnail((SIDE, SIDE))
    return image


def _load_language_model(files: Pretrained, device: torch.device, dtype: torch.dtype) -> Any:
    model = load_model(Qwen2_5_VLForConditionalGeneration, files.weights, device, dtype, files.config)
    if (files.processor / "generation_config.json").exists():
        model.generation_config = load_processor(GenerationConfig, files.processor)
    elif not isinstance(files.config, Path):
        model.generation_config = GenerationConfig(**_RELEASED_GENERATION)
    return model
