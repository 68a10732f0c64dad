"""Cosmos-Reason1, a Qwen2.5-VL, as the encoder of prompts."""

import torch

from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.common import qwen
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
