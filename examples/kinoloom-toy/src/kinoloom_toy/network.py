"""The trainable network: a transformer with a token for each latent pixel."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoloom.plugin import Conditioning, Network, SelfAttention

WIDTH = 32


class Block(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, tokens: Tensor, attention: SelfAttention) -> Tensor:
        """`tokens` is [B, tokens, WIDTH], and so is the result."""
        query, key, value = self.qkv(F.layer_norm(tokens, (WIDTH,))).unflatten(2, (3, self.heads, -1)).unbind(2)
        tokens = tokens + attention(query, key, value).flatten(2)
        return tokens + self.mlp(F.layer_norm(tokens, (WIDTH,)))


class ToyNetwork(Network):
    def __init__(self, channels: int, heads: int, blocks: int) -> None:
        super().__init__()
        self.embed_latents, self.embed_position = nn.Linear(channels, WIDTH), nn.Linear(3, WIDTH)
        self.embed_prompt, self.embed_sigma = nn.Linear(256, WIDTH), nn.Linear(1, WIDTH)
        self.layers = nn.ModuleList(Block(heads) for _ in range(blocks))
        self.head = nn.Linear(WIDTH, channels)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def forward(self, noisy: Tensor, sigma: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        """The velocity, noise − clean, of `noisy` [B, 1, C, F, H, W] at the noise levels `sigma` [B]."""
        positions = torch.cartesian_prod(
            *(torch.linspace(-1, 1, side, device=noisy.device) for side in noisy.shape[3:])
        )
        prompts = torch.stack([each.embeddings[0]["text"].float().mean(0) for each in conditionings])
        tokens = self.embed_latents(noisy[:, 0].flatten(2).mT) + self.embed_position(positions)
        tokens = tokens + (self.embed_prompt(prompts) + self.embed_sigma(sigma[:, None]))[:, None]

        # Under sequence parallelism each rank takes a share of the tokens. On one rank, take and join do nothing.
        attention = SelfAttention(self.sequence, streams=(len(positions),))
        tokens = self.sequence.take(tokens)
        for block in self.layers:
            tokens = block(tokens, attention)
        return self.sequence.join(self.head(tokens), len(positions)).mT.reshape(noisy.shape)
