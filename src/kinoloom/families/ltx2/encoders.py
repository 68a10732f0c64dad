"""LTX-2's prompt encoder: every hidden state of Gemma, projected, and then a connector for each stream.

The connectors never learn, so they run here and not at every step. What they give is as large as what they take.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from diffusers import LTX2TextConnectors
from diffusers.models.condition_embedders.condition_embedder_ltx2 import per_layer_masked_mean_norm, per_token_rms_norm
from torch import Tensor, nn

from kinoloom.core.tasks import AUDIO, VIDEO
from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.common.modules import blank
from kinoloom.families.common.names import Named
from kinoloom.families.common.streaming import Placeholders
from kinoloom.families.ltx2 import tokenizer
from kinoloom.families.ltx2.configs import Config
from kinoloom.families.ltx2.files import StoredPart
from kinoloom.families.ltx2.tokenizer import TEXT_TOKENS

_PROJECTION_ROWS = 256
"""The rows of a projection that are one layer, and so are on the device at once if it is streamed. All take 1.5 GB."""


@dataclass(frozen=True)
class TextFiles:
    gemma: StoredPart
    gemma_config: Config
    """The config of its language model alone."""
    tokenizer: Path
    projection: StoredPart
    connectors: StoredPart
    connectors_config: Config


class TextEncoder:
    """Gives `video_text` and `audio_text`, each [1024, width], in which learned registers stand for the padding."""

    def __init__(self, files: TextFiles, device: torch.device, dtype: torch.dtype) -> None:
        self.vocabulary, self.device = files.tokenizer, device
        tokenizer.load(self.vocabulary)  # a fault in it is found before 24 GB are read
        self.gemma = blank(lambda: _gemma(files.gemma_config))
        sizes = self.gemma.config
        layers = {"caption_channels": sizes.hidden_size, "text_proj_in_factor": sizes.num_hidden_layers + 1}
        self.connectors = blank(lambda: LTX2TextConnectors.from_config(files.connectors_config | layers))
        model = nn.ModuleDict({"gemma": self.gemma, "connectors": self.connectors})
        stored = Placeholders(self._tensors(files), dtype)
        model.load_state_dict(stored.state, assign=True)
        stored.fill(model, device).eval()

    def _tensors(self, files: TextFiles) -> Iterator[Named]:
        """The checked tensors of both modules. On the way each projection becomes a list of layers with fewer rows."""
        yield from ((f"gemma.{name}", each) for name, each in files.gemma.matching(self.gemma.state_dict()))
        weights = self.connectors.state_dict()
        projections = {name: weights.pop(name) for name in list(weights) if "text_proj_in." in name}
        yield from ((f"connectors.{name}", each) for name, each in files.connectors.matching(weights))
        for name, tensor in files.projection.matching(projections):
            layer, _, kind = name.partition(".")
            strips = [tensor[row : row + _PROJECTION_ROWS] for row in range(0, len(tensor), _PROJECTION_ROWS)]
            if kind == "weight":
                biased = f"{layer}.bias" in projections
                linears = [nn.Linear(strip.shape[1], len(strip), biased, device="meta") for strip in strips]
                setattr(self.connectors, layer, nn.ModuleList(linears))
            yield from ((f"connectors.{layer}.{place}.{kind}", strip) for place, strip in enumerate(strips))

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        ids = torch.tensor([tokenizer.token_ids(self.vocabulary, request.text)[:TEXT_TOKENS]], device=self.device)
        features, padding = self._features(ids), TEXT_TOKENS - ids.shape[1]
        mask = F.pad(features.new_zeros(ids.shape), (0, padding), value=-torch.inf)[:, None, None]
        results = {}
        for stream, projected in self._project(features).items():
            connector = getattr(self.connectors, f"{stream}_connector")
            results[f"{stream}_text"] = connector(F.pad(projected, (0, 0, 0, padding)), mask)[0][0]
        return results

    def _features(self, ids: Tensor) -> Tensor:
        """Every hidden state of Gemma, normalised, as [1, tokens, width × layers]. The longest prompt's are 385 MB."""
        embedded = self.gemma.embed_tokens(ids)
        embedded = embedded * embedded.new_tensor(embedded.shape[2] ** 0.5)
        states = self.gemma(inputs_embeds=embedded, output_hidden_states=True, use_cache=False).hidden_states
        features, lengths = embedded.new_empty(*embedded.shape, len(states)), ids.new_tensor([ids.shape[1]])
        for layer, state in enumerate(states):
            if self.connectors.config.per_modality_projections:
                features[..., layer] = per_token_rms_norm(state)
            else:
                features[..., layer] = per_layer_masked_mean_norm(state[..., None], lengths, self.device)
        return features.flatten(2)

    def _project(self, features: Tensor) -> Tensors:
        """Each connector's input, [1, tokens, its width]."""
        connectors, config = self.connectors, self.connectors.config
        if not config.per_modality_projections:
            return dict.fromkeys((VIDEO, AUDIO), _through(connectors.text_proj_in, features))
        scales = {name: (config[f"{name}_hidden_dim"] / config.caption_channels) ** 0.5 for name in (VIDEO, AUDIO)}
        return {name: _through(getattr(connectors, f"{name}_text_proj_in"), features * x) for name, x in scales.items()}


def _through(strips: nn.ModuleList, x: Tensor) -> Tensor:
    return torch.cat([strip(x) for strip in strips], dim=-1)


def _gemma(config: Config) -> Any:
    """Gemma's language model, with a plain table of embeddings, which can be streamed. The caller scales them."""
    is_third = config["model_type"].startswith("gemma3")
    model_type = transformers.Gemma3TextModel if is_third else transformers.Gemma4UnifiedTextModel
    model = model_type(model_type.config_class.from_dict({k: v for k, v in config.items() if k != "model_type"}))
    model.embed_tokens = nn.Embedding(model.config.vocab_size, model.config.hidden_size, device="meta")
    return model
