"""The family. Every recipe that names it loads this module, so torch is imported only inside the methods."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Literal

from kinoloom.plugin import (
    CODEC,
    TEXT,
    ChangesStep,
    Encoder,
    EncodeRequest,
    EncoderSpec,
    Family,
    Geometry,
    ModelSettings,
    Noise,
    Tables,
    VideoSpec,
)

if TYPE_CHECKING:
    import torch

    from kinoloom.plugin import Conditioning, Network


class ToySettings(ModelSettings):
    """The `[model]` table."""

    family: ChangesStep[Literal["toy"]]
    """The kind of model."""
    blocks: ChangesStep[int] = 2
    """Transformer blocks."""


class Toy(Family):
    """A very small transformer that trains from scratch on thumbnails."""

    name = "toy"
    settings_type = ToySettings
    tasks = ("t2v",)
    geometry = Geometry(spatial=8, temporal=1, resolution=(32, 32), frames=8)
    heads = 2
    channels = 3
    prompt_bytes = 40 * 256 * 4
    defaults: ClassVar[Tables] = {
        "train": {"steps": 200, "batch": 4, "micro_batch": 4, "learning_rate": 3e-3, "optimizer": "adamw"},
        "sampling": {"steps": 10, "guidance": 1.0, "shift": 1.0},
    }

    def encoder(self, name: str) -> EncoderSpec:
        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom_toy.encoders import Thumbnails, encode_bytes

            return Thumbnails(self.geometry.spatial) if name == CODEC else encode_bytes

        return EncoderSpec(load, identity="toy 1")  # change the identity whenever an encoder's results change

    def prompt_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        return [EncodeRequest(TEXT, text=spec.captions[view])]

    def network(self) -> "Network":
        from kinoloom_toy.network import ToyNetwork

        return ToyNetwork(self.channels, self.heads, self.settings.blocks)

    def weights(self) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Random, and the same at every call: a resumed run checks that its base weights have not changed."""
        import torch

        with torch.device("meta"):
            network = self.network()
        generator = torch.Generator().manual_seed(0)
        for name, weight in network.named_parameters():
            yield name, 0.05 * torch.randn(weight.shape, generator=generator)

    def probe(self, network: "Network", latents: "torch.Tensor", noise: Noise) -> "Conditioning":
        from kinoloom.plugin import Conditioning

        return Conditioning("t2v", ({"text": noise(4, 256)},))
