"""One block of Wan's transformer, run over diffusers' layers with our own attention calls."""

from collections.abc import Callable
from typing import Any

from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kinoloom.families.attention import SelfAttention, attend
from kinoloom.families.projections import project
from kinoloom.families.rotary import Rotation, rotate
from kinoloom.families.wan.family import TEXT_TOKENS


class Block(WanTransformerBlock):  # type: ignore[misc]
    """diffusers' block. Its norms and its sums work in float32, whatever the tokens are in."""

    lean = False
    """Whether backward recomputes the norms and the attention to the prompt, each from its input.

    Their float32 copies of the tokens and their results are two fifths of what a block keeps.
    """

    def forward(
        self, x: Tensor, prompt: Tensor, modulation: Tensor, attention: SelfAttention, rotation: Rotation
    ) -> Tensor:
        """The tokens `x` after the block. `modulation` is [B, tokens or 1, 6, width]."""
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + modulation.float()).unbind(2)
        attended = self._attend_to_video(self._run(_modulated, x, self.norm1, shift, scale), attention, rotation)
        x = (x.float() + attended * gate).type_as(x)
        x = x + self._run(self._attend_to_prompt, x, prompt)
        fed = self.ffn(self._run(_modulated, x, self.norm3, ffn_shift, ffn_scale))
        return (x.float() + fed.float() * ffn_gate).type_as(x)

    def _run(self, part: Callable[..., Tensor], *args: Any) -> Tensor:
        return checkpoint(part, *args, use_reentrant=False) if self.lean else part(*args)

    def _attend_to_video(self, x: Tensor, attention: SelfAttention, rotation: Rotation) -> Tensor:
        attn = self.attn1
        query, key, value = project(x, attn.to_q, attn.to_k, attn.to_v)
        query = rotate(self._run(_heads, query, attn.heads, attn.norm_q), rotation)
        key = rotate(self._run(_heads, key, attn.heads, attn.norm_k), rotation)
        return attn.to_out[0](attention(query, key, _heads(value, attn.heads)).flatten(2))

    def _attend_to_prompt(self, x: Tensor, prompt: Tensor) -> Tensor:
        """Cross-attention, to the text and to the images apart, with the results added."""
        attn, heads, images, text = self.attn2, self.attn2.heads, prompt[:, :-TEXT_TOKENS], prompt[:, -TEXT_TOKENS:]
        query = _heads(attn.to_q(self.norm2(x.float()).type_as(x)), heads, attn.norm_q)
        mixed = attend(query, _heads(attn.to_k(text), heads, attn.norm_k), _heads(attn.to_v(text), heads))
        if attn.add_k_proj is not None:
            key = _heads(attn.add_k_proj(images), heads, attn.norm_added_k)
            mixed = mixed + attend(query, key, _heads(attn.add_v_proj(images), heads))
        return attn.to_out[0](mixed.flatten(2))


def _modulated(x: Tensor, norm: Any, shift: Tensor, scale: Tensor) -> Tensor:
    return (norm(x.float()) * (1 + scale) + shift).type_as(x)


def _heads(x: Tensor, heads: int, norm: Any = None) -> Tensor:
    """Split `x` into heads, [B, tokens, heads, width]. Wan normalises over all heads together."""
    return (x if norm is None else norm(x.to(norm.weight.dtype)).to(x.dtype)).unflatten(2, (heads, -1))
