"""What Kandinsky makes of a prompt: Qwen2.5-VL's last states, and CLIP's pooled one."""

from pathlib import Path

import torch
from transformers import CLIPTextModel, Qwen2_5_VLTextModel

from kinoloom.data.scene import Pixels
from kinoloom.families import qwen
from kinoloom.families.base import Job, Tensors
from kinoloom.families.kandinsky5.prompts import templates
from kinoloom.families.wan.pretrained import load_encoder, load_tokenizer, tidy

TEXT_TOKENS = 512
CLIP_TOKENS = 77


class TextEncoder:
    """A job's option `template` is `video` or `image`."""

    def __init__(self, files: tuple[Path, ...], device: torch.device, dtype: torch.dtype) -> None:
        weights, config, tokenizer, clip_weights, clip_config, clip_tokenizer = files
        self.tokenizer, self.clip_tokenizer = qwen.load_tokenizer(tokenizer), load_tokenizer(clip_tokenizer)
        self.model = load_encoder(Qwen2_5_VLTextModel, weights, config, device, dtype)
        self.clip = load_encoder(CLIPTextModel, clip_weights, clip_config, device, dtype)

    def __call__(self, job: Job, pixels: list[Pixels]) -> Tensors:
        prompt, device = qwen.plain(tidy(job.text)), self.model.device
        opening, _, closing = templates()[job.options["template"]].partition("{}")
        ids, head = self.tokenizer([opening + prompt + closing, opening])["input_ids"]
        states = self.model(input_ids=torch.tensor([ids[: len(head) + TEXT_TOKENS]], device=device), use_cache=False)
        clip_ids = self.clip_tokenizer(prompt, max_length=CLIP_TOKENS, truncation=True, return_tensors="pt")
        pooled = self.clip(input_ids=clip_ids["input_ids"].to(device)).pooler_output
        return {"text": states.last_hidden_state[0, len(head) :], "pooled": pooled[0]}
