"""HunyuanVideo-1.5's double-stream transformer, without its padding."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from diffusers import HunyuanVideo15Transformer3DModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from kinoloom.core.tasks import TASKS
from kinoloom.families.attention import SelfAttention, attend
from kinoloom.families.base import Noise
from kinoloom.families.batch import Conditioning
from kinoloom.families.network import Network
from kinoloom.families.projections import project
from kinoloom.families.rotary import Rotation, rotate
from kinoloom.families.route import Selection


class HunyuanNetwork(Network):
    """The network, which reads the embeddings `text`, and where present `glyph` and `vision`, each [tokens, width]."""

    routes_tokens = True
    undone_scaling = (0.0, 1.0)
    """A shift and a scale of the latents, which training takes off the conditions again."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.transformer: Any = HunyuanVideo15Transformer3DModel.from_config(config)
        for block in self.transformer.transformer_blocks:
            block.attn.set_processor(_JointAttention())
        for block in self.transformer.context_embedder.token_refiner.refiner_blocks:
            block.attn.set_processor(_RefinerAttention())
        last = self.transformer.transformer_blocks[-1]
        for unread in (last.attn.to_add_out, last.ff_context):  # so that nothing is kept for a backward pass
            unread.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())

    def blocks(self) -> list[nn.Module]:
        return list(self.transformer.transformer_blocks)

    def frozen_modules(self, tasks: Collection[str]) -> list[nn.Module]:
        last = self.transformer.transformer_blocks[-1]  # nothing reads its text stream
        frozen = [last.attn.add_q_proj, last.attn.norm_added_q, last.attn.to_add_out, last.ff_context]
        return frozen if any(TASKS[task].conditions for task in tasks) else [*frozen, self.transformer.image_embedder]

    def forward(self, noisy: Tensor, sigma: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        model, timestep = self.transformer, 1000 * sigma
        time = model.time_embed(timestep)
        video, rotation = self.embed_video(noisy, conditionings)
        own = self.run_blocks(video, rotation, timestep, time, conditionings)
        return self._unpatch(self.sequence.join(model.proj_out(model.norm_out(own, time)), video.shape[1]), noisy.shape)

    def run_blocks(
        self,
        video: Tensor,
        rotation: Rotation,
        timestep: Tensor,
        time: Tensor,
        conditionings: Sequence[Conditioning],
        spared: int = 0,
    ) -> Tensor:
        """This rank's share of the tokens `video` after the last block, of which the last `spared` skip none.

        `time` is the embedded `timestep`.
        """
        model, sequence = self.transformer, self.sequence
        text, lengths = self.embed_text(timestep, conditionings)
        additions = self.text_additions(conditionings, lengths)

        def inputs_for(seen: Selection) -> tuple[SelfAttention, Rotation]:
            valid = tuple(seen.tokens + length for length in lengths)
            attention = SelfAttention(sequence, (seen.tokens, max(lengths)), valid)
            return attention, (seen.take(rotation[0], 0), seen.take(rotation[1], 0))

        route = self.route(inputs_for, len(model.transformer_blocks), (video.shape[1],), video.device, spared=spared)
        video, text = sequence.take(video).contiguous(), sequence.take(text).contiguous()
        for index, block in enumerate(model.transformer_blocks):
            video, inputs = route.enter(index, video)
            video, text = block(video, text, time, *inputs)
            if index < len(additions):
                text = text + sequence.take(additions[index])
        return video

    def embed_video(self, noisy: Tensor, conditionings: Sequence[Conditioning]) -> tuple[Tensor, Rotation]:
        """Tokens [B, V·F·H·W, width] and their rotary angles, which start again in each view."""
        stacked = torch.cat([noisy, self.condition_channels(noisy, conditionings)], dim=2).flatten(0, 1)
        views = noisy.shape[1]
        cos, sin = (angles[:, ::2].repeat(views, 1) for angles in self.transformer.rope(stacked))
        return self.transformer.x_embedder(stacked).unflatten(0, (-1, views)).flatten(1, 2), (cos, sin)

    def condition_channels(self, noisy: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        """Condition latents and a mask channel. Where conditions overlap they add, and so does the mask."""
        channels = noisy.new_zeros(*noisy.shape[:2], noisy.shape[2] + 1, *noisy.shape[3:])
        shift, scale = self.undone_scaling if self.training else (0.0, 1.0)
        for sample, conditioning in zip(channels, conditionings, strict=True):
            for condition in conditioning.conditions:
                start = condition.at + (condition.kind == "reference")  # references follow the first frame
                span = sample[:, :, start : start + condition.latents.shape[2]]
                span[:, :-1] += condition.weight * (condition.latents / scale + shift)
                span[:, -1] += condition.weight
        return channels

    def embed_text(self, timestep: Tensor, conditionings: Sequence[Conditioning]) -> tuple[Tensor, list[int]]:
        """Each sample's vision, glyph and text tokens, padded only to the longest sample, and their counts."""
        model = self.transformer
        kinds = model.cond_type_embed.weight
        texts = [
            torch.cat([view["text"] for view in conditioning.embeddings]).float() for conditioning in conditionings
        ]
        visions = self._embed("vision", model.image_embedder, model.config.image_embed_dim, conditionings)
        glyphs = self._embed("glyph", model.context_embedder_2, model.config.text_embed_2_dim, conditionings)
        rows = [
            torch.cat([vision + kinds[2], glyph + kinds[1], text + kinds[0]])
            for vision, glyph, text in zip(visions, glyphs, self._refine(texts, timestep), strict=True)
        ]
        return pad_sequence(rows, batch_first=True), [len(row) for row in rows]

    def text_additions(self, conditionings: Sequence[Conditioning], lengths: list[int]) -> Sequence[Tensor]:
        """What to add to the text stream after each of the first blocks, each shaped like `embed_text`'s tokens."""
        return ()

    def _embed(
        self, name: str, module: nn.Module, width: int, conditionings: Sequence[Conditioning]
    ) -> Sequence[Tensor]:
        absent = conditionings[0].embeddings[0]["text"].new_zeros(0, width)
        embeddings = [conditioning.embeddings[0].get(name, absent).float() for conditioning in conditionings]
        return module(torch.cat(embeddings)).split([len(each) for each in embeddings])

    def _refine(self, texts: list[Tensor], timestep: Tensor) -> list[Tensor]:
        refiner = self.transformer.context_embedder
        lengths = [len(text) for text in texts]
        time = refiner.time_text_embed(timestep, torch.stack([text.mean(0) for text in texts]))
        tokens = refiner.proj_in(pad_sequence(texts, batch_first=True))
        for block in refiner.token_refiner.refiner_blocks:
            tokens = block(tokens, time, lengths)
        return [row[:length] for row, length in zip(tokens.unbind(), lengths, strict=True)]

    def _unpatch(self, tokens: Tensor, shape: torch.Size) -> Tensor:
        samples, views, channels, frames, height, width = shape
        span, side = self.transformer.config.patch_size_t, self.transformer.config.patch_size
        grid = tokens.reshape(samples, views, frames // span, height // side, width // side, channels, span, side, side)
        return grid.permute(0, 1, 5, 2, 6, 3, 7, 4, 8).reshape(shape)


class _JointAttention:
    """The joint attention processor. diffusers' blocks pass their mask argument on, which carries our attention."""

    def __call__(
        self,
        attn: Any,
        video: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: SelfAttention,
        image_rotary_emb: Rotation,
    ) -> tuple[Tensor, Tensor]:
        text, heads = encoder_hidden_states, (attn.heads, -1)
        query, key, value = (each.unflatten(2, heads) for each in project(video, attn.to_q, attn.to_k, attn.to_v))
        text_query, text_key, text_value = (
            layer(text).unflatten(2, (attn.heads, query.shape[3]))
            for layer in (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
        )
        mixed = attention_mask(
            torch.cat([rotate(attn.norm_q(query), image_rotary_emb), attn.norm_added_q(text_query)], dim=1),
            torch.cat([rotate(attn.norm_k(key), image_rotary_emb), attn.norm_added_k(text_key)], dim=1),
            torch.cat([value, text_value], dim=1),
        )
        video, text = mixed.flatten(2).split([video.shape[1], text.shape[1]], dim=1)
        return attn.to_out[0](video), attn.to_add_out(text)


class _RefinerAttention:
    """The token refiner's attention processor, whose mask argument carries each sample's length."""

    def __call__(self, attn: Any, text: Tensor, encoder_hidden_states: None, attention_mask: list[int]) -> Tensor:
        query, key, value = (layer(text).unflatten(2, (attn.heads, -1)) for layer in (attn.to_q, attn.to_k, attn.to_v))
        return attn.to_out[0](attend(query, key, value, attention_mask).flatten(2))


def random_conditioning(network: HunyuanNetwork, noise: Noise) -> Conditioning:
    """`Family.probe` for any model of this architecture: four random tokens from each encoder."""
    config = network.transformer.config
    widths = {"text": config.text_embed_dim, "glyph": config.text_embed_2_dim, "vision": config.image_embed_dim}
    return Conditioning("t2v", ({name: noise(4, width) for name, width in widths.items()},))
