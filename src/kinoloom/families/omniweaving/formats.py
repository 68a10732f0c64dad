"""OmniWeaving's weights in other programs: HunyuanVideo-1.5's, with a projection that only its own program has."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kinoloom.families.formats import Formats, Noise
from kinoloom.families.hunyuan15.formats import hunyuan_formats
from kinoloom.families.omniweaving.family import OmniWeaving

if TYPE_CHECKING:
    from torch import Tensor

    from kinoloom.families.batch import Conditioning

_REMEDY = "use --format native, or if deepstack was not trained, leave it out with model.deepstack=off"


def describe(family: OmniWeaving) -> Formats:
    layers = [] if family.settings.deepstack == "off" else list(family.settings.deepstack_layers)
    plain = hunyuan_formats((family.transformer_config.native or {}) | {"deepstack": layers})

    def probe(network: Any, latents: "Tensor", noise: Noise) -> "Conditioning":
        conditioning = plain.probe(network, latents, noise)
        (states,) = conditioning.embeddings
        return replace(conditioning, embeddings=(states | {"deepstack": noise(len(layers), *states["text"].shape)},))

    dialects = {
        name: dialect if name == "native" else replace(dialect, lacks=("transformer.mm_in.",), remedy=_REMEDY)
        for name, dialect in plain.dialects.items()
    }
    return Formats(dialects, probe)
