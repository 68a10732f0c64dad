"""Cosmos's two attentions, over tokens [B, V·F, P, width], where P is this rank's share of a frame's patches.

Frames have an axis of their own so that each frame's timestep is embedded once, and not once for each token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kinoloom.families.attention import SelfAttention, attend
from kinoloom.families.projections import query_key_value


@dataclass(frozen=True)
class Layout:
    """Where this rank's tokens are. diffusers' blocks pass it on as their rotary embedding."""

    attention: SelfAttention
    rotation: tuple[Tensor, Tensor]

    def rotate(self, x: Tensor) -> Tensor:
        """Turn each channel of a head's first half with its partner in the second, in float32."""
        cos, sin = (angles[:, None] for angles in self.rotation)
        first, second = x.chunk(2, dim=-1)
        return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)


class AcrossViews:
    """Self-attention over every frame of every view."""

    def __call__(
        self, attn: Any, video: Tensor, encoder_hidden_states: None, attention_mask: None, image_rotary_emb: Layout
    ) -> Tensor:
        layout, tokens = image_rotary_emb, video.flatten(1, 2)
        query, key, value = _heads(attn, tokens, tokens)
        mixed = _mix(layout.attention, layout.rotate(query), layout.rotate(key), value)
        return attn.to_out[0](mixed.reshape(video.shape))


class ToOwnCaption:
    """Cross-attention of each view to its own text and image context, each [B, V, tokens, width].

    An image context that is blank in every sample may be one token, [1, width].
    """

    def __call__(
        self, attn: Any, video: Tensor, encoder_hidden_states: tuple[Tensor, Tensor | None], attention_mask: None
    ) -> Tensor:
        text, image = encoder_hidden_states
        tokens = video.unflatten(1, (text.shape[1], -1)).flatten(2, 3).flatten(0, 1)
        mixed = _mix(attend, *_heads(attn, tokens, text.flatten(0, 1))).reshape(video.shape)
        if image is not None and image.ndim == 2:  # attention to one token gives its value, whatever the query
            mixed = mixed + attn.v_img(image)
        elif image is not None:
            mixed = mixed + _mix(attend, *_image_heads(attn, tokens, image.flatten(0, 1))).reshape(video.shape)
        return attn.to_out[0](mixed)


def _heads(attn: Any, tokens: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    projected = query_key_value(tokens, source, attn.to_q, attn.to_k, attn.to_v)
    query, key, value = (x.unflatten(2, (attn.heads, -1)) for x in projected)
    return attn.norm_q(query), attn.norm_k(key), value


def _image_heads(attn: Any, tokens: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (
        x.unflatten(2, (attn.heads, -1)) for x in (attn.q_img(tokens), attn.k_img(image), attn.v_img(image))
    )
    return attn.q_img_norm(query), attn.k_img_norm(key), value


def _mix(attention: Callable[[Tensor, Tensor, Tensor], Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention that also takes no samples, as a branch with no control has. Its weights still need gradients."""
    return attention(query, key, value) if len(query) else query + key.sum() + value.sum()
