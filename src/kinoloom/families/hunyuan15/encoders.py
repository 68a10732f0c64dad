"""HunyuanVideo-1.5's prompt encoders: Qwen2.5-VL for the text, byT5 for quoted text, and SigLIP for images."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ByT5Tokenizer, SiglipImageProcessorPil, SiglipVisionModel, T5EncoderModel

from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.common import qwen
from kinoloom.families.common.encoders import load_model, load_processor
from kinoloom.families.common.files import read_config
from kinoloom.families.common.parts import Pretrained
from kinoloom.families.hunyuan15.family import GLYPH_TOKENS, TEXT_LAYER, TEXT_TOKENS
from kinoloom.families.hunyuan15.names import GLYPH_ENCODER

_QUOTED = re.compile(r'"(.*?)"|“(.*?)”')


class GlyphEncoder:
    """Encodes the text that a prompt asks to see written. A prompt without quotes has no `glyph` embeddings."""

    def __init__(self, files: Pretrained, device: torch.device, dtype: torch.dtype, lists: Sequence[Path] = ()) -> None:
        """`lists` are those of Glyph-SDXL's colours and fonts, for a tokenizer that does not have their tokens yet."""
        self.tokenizer = ByT5Tokenizer() if files.alone else load_processor(ByT5Tokenizer, files.processor)
        self.tokenizer.add_tokens(_glyph_tokens(*lists) if lists else [], special_tokens=True)
        grown = {"vocab_size": len(self.tokenizer)} if lists else {}
        rename = GLYPH_ENCODER.from_native
        self.model = load_model(T5EncoderModel, files.weights, device, dtype, files.config, rename, **grown)

    def __call__(self, prompt: str) -> Tensors:
        spans = dict.fromkeys(straight or curly for straight, curly in _QUOTED.findall(prompt))
        if not spans:
            return {}
        text = "".join(f'Text "{span}". ' for span in spans)
        ids = self.tokenizer(text, max_length=GLYPH_TOKENS, truncation=True, return_tensors="pt")["input_ids"]
        return {"glyph": self.model(input_ids=ids.to(self.model.device)).last_hidden_state[0]}


class TextEncoder:
    def __init__(
        self,
        language: Pretrained,
        glyph: Pretrained,
        glyph_lists: Sequence[Path],
        system: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.system = system
        self.tokenizer = qwen.load_tokenizer(language.processor)
        self.model = qwen.load_text_model(language, device, dtype)
        self.glyphs = GlyphEncoder(glyph, device, dtype, glyph_lists)

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        return self.many([request], [pixels])[0]

    def many(self, requests: Sequence[EncodeRequest], pixels: Sequence[list[Pixels]]) -> list[Tensors]:
        """Encode several prompts at once. Padding goes last, where a causal model's earlier tokens cannot see it."""
        prompts = [qwen.escape_control_tokens(request.text) or " " for request in requests]
        chats = [qwen.chat(self.tokenizer, self.system, prompt) for prompt in prompts]
        rows = [torch.tensor(ids[: start + TEXT_TOKENS]) for ids, start in chats]
        tokens = pad_sequence(rows, batch_first=True).to(self.model.device)
        states = self.model(input_ids=tokens, output_hidden_states=True, use_cache=False).hidden_states[TEXT_LAYER]
        return [
            {"text": own[start : len(row)], **self.glyphs(request.text)}
            for request, (_, start), row, own in zip(requests, chats, rows, states, strict=True)
        ]


class ImageEncoder:
    """Gives the mean embeddings of a request's images, weighted by its option `shares`."""

    def __init__(self, files: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.model = load_model(SiglipVisionModel, files.weights, device, dtype, files.config)
        if files.alone:
            self.processor = SiglipImageProcessorPil(
                size=dict.fromkeys(("height", "width"), self.model.config.image_size)
            )
        else:
            self.processor = load_processor(SiglipImageProcessorPil, files.processor)

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        images = self.processor(
            [frames[0] for frames in pixels], input_data_format="channels_last", return_tensors="pt"
        )
        states = self.model(images["pixel_values"].to(self.model.device, self.model.dtype)).last_hidden_state
        shares = torch.tensor(request.options["shares"], device=states.device)
        return {"vision": (shares[:, None, None] * states).sum(0).to(states.dtype)}


def _glyph_tokens(colours: Path, fonts: Path) -> list[str]:
    """The tokens that Glyph-SDXL added to byT5's vocabulary."""
    return [
        *(f"<color-{index}>" for index in range(len(read_config(colours)))),
        *(f"<{name[:2]}-font-{index}>" for name, index in read_config(fonts).items()),
    ]
