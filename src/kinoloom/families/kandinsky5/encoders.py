"""Kandinsky's prompt encoders: Qwen2.5-VL's last hidden states, and CLIP's pooled embedding."""

import torch
from transformers import CLIPTextModel

from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.common import qwen
from kinoloom.families.common.encoders import load_model, load_tokenizer
from kinoloom.families.common.parts import Pretrained
from kinoloom.families.common.prompts import tidy
from kinoloom.families.kandinsky5.family import TEXT_TOKENS, templates

CLIP_TOKENS = 77


class TextEncoder:
    """Encodes a prompt with both models. A request's option `template` is `video` or `image`."""

    def __init__(self, language: Pretrained, clip: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.tokenizer, self.clip_tokenizer = qwen.load_tokenizer(language.processor), load_tokenizer(clip.processor)
        self.model = qwen.load_text_model(language, device, dtype)
        self.clip = load_model(CLIPTextModel, clip.weights, device, dtype, clip.config)

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        prompt, device = qwen.escape_control_tokens(tidy(request.text)), self.model.device
        opening, _, closing = templates()[request.options["template"]].partition("{}")
        ids, head = self.tokenizer([opening + prompt + closing, opening])["input_ids"]
        states = self.model(input_ids=torch.tensor([ids[: len(head) + TEXT_TOKENS]], device=device), use_cache=False)
        clip_ids = self.clip_tokenizer(prompt, max_length=CLIP_TOKENS, truncation=True, return_tensors="pt")
        pooled = self.clip(input_ids=clip_ids["input_ids"].to(device)).pooler_output
        return {"text": states.last_hidden_state[0, len(head) :], "pooled": pooled[0]}
