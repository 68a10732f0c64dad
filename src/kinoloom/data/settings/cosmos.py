"""The keys of a `[[data]]` table that say which of Cosmos's captions and embeddings to read."""

from typing import Literal

from kinoloom.core.settings.marks import ChangesStep
from kinoloom.data.settings.controls import ControlSettings
from kinoloom.data.settings.rigs import RigSettings

CaptionType = Literal["t2w_qwen2p5_7b", "i2w_qwen2p5_7b_later_frames", "vila_caption", "ai_v3p1", "qwen2p5_7b_v4"]


class LayoutSettings(RigSettings, ControlSettings):
    caption_type: ChangesStep[CaptionType] = "t2w_qwen2p5_7b"
    """Which of a Cosmos sample's captions to read. `ai_v3p1` and `qwen2p5_7b_v4` are for sets of images."""
    embeddings: ChangesStep[Literal["t5_xxl", "umt5_xxl"] | None] = None
    """The stored text embeddings that `kinoloom.loaders` delivers. Training encodes its own."""

    @property
    def of_images(self) -> bool:
        return self.caption_type in ("ai_v3p1", "qwen2p5_7b_v4")
