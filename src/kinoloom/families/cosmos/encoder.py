"""Cosmos-Reason1, a Qwen2.5-VL, as the encoder of prompts."""

from pathlib import Path

import torch
from transformers import Qwen2_5_VLTextModel

from kinoloom.data.scene import Pixels
from kinoloom.families import qwen
from kinoloom.families.base import Job, Tensors
from kinoloom.families.cosmos.family import TEMPLATE, TEXT_TOKENS
from kinoloom.families.wan.pretrained import load_encoder


class Reason:
    """Every layer's states, each standardised, side by side. The network attends to the padding too, so it stays."""

    def __init__(self, files: tuple[Path, ...], device: torch.device, dtype: torch.dtype) -> None:
        weights, config, tokenizer = files
        self.tokenizer = qwen.load_tokenizer(tokenizer)
        self.model = load_encoder(Qwen2_5_VLTextModel, weights, config, device, dtype)

    def __call__(self, job: Job, pixels: list[Pixels]) -> Tensors:
        ids = self.tokenizer(TEMPLATE.format(qwen.plain(job.text)))["input_ids"][:TEXT_TOKENS]
        ids += [self.tokenizer.pad_token_id] * (TEXT_TOKENS - len(ids))
        tokens = torch.tensor([ids], device=self.model.device)
        layers = self.model(input_ids=tokens, output_hidden_states=True, use_cache=False).hidden_states[1:]
        states = torch.stack(layers, dim=2)[0]
        return {"text": ((states - states.mean(-1, keepdim=True)) / (states.std(-1, keepdim=True) + 1e-8)).flatten(1)}
