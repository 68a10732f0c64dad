"""The tensors of an adapter's file, as diffusers, peft, musubi-tuner, LyCORIS, DiffSynth or ComfyUI names them."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.engine.weights import updates
from kinoloom.engine.weights.updates import DORA_SCALE, LOKR_1, LOKR_2, LORA_A, LORA_B, MAGNITUDE, Update, update_of
from kinoloom.families.common.files import read_config
from kinoloom.families.common.names import some
from kinoloom.io.tensors.mapped import Safetensors

PEFT_CONFIG = "lora_adapter_metadata"
"""Where diffusers keeps peft's config in a file's header."""
WHOLE = {"diff": ".weight", "diff_b": ".bias"}
"""The keys of whole differences, and the tensor of its module that each is added to."""
MODULATION = "diff_m"
"""A difference of a block's modulation in some of lightx2v's files. ComfyUI does not load it."""

_KEY = re.compile(
    r"(?P<module>.+?)\.(?:lora[._](?P<half>A|B|down|up)(?:\.\w+)?\.weight"
    r"|(?P<magnitude>lora_magnitude_vector)(?:\.\w+){0,2}"
    r"|(?P<other>alpha|dora_scale|diff(?:_[bm])?|lokr_w[12](?:_[ab])?|hada_w[12]_[ab])(?:\.default)?)"
)
_HALVES = {"A": LORA_A, "down": LORA_A, "B": LORA_B, "up": LORA_B}
_WRAPPERS = re.compile(
    r"^(base_model\.model\.|(model\.)?diffusion_model\.|pipe\.dit2?\.|module\.|lora_unet_+|lycoris_)*(net\.)?"
    r"|(_checkpoint_wrapped_module|_orig_mod)\."
)
_LOKR_1_PAIR = "lokr_w1_b", "lokr_w1_a"
_SECONDS = {LOKR_2}, {updates.LOKR_2A, updates.LOKR_2B}
_COMPLETE = (
    {LORA_A, LORA_B},
    {name for pair in updates.Hadamard.pairs for name in pair},
    *(first | second for first in ({LOKR_1}, set(_LOKR_1_PAIR)) for second in _SECONDS),
)


class StoredAdapter:
    """An adapter's file, whose tensors stay mapped. Its modules are under the names that it gives them."""

    def __init__(self, file: Path) -> None:
        opened = Safetensors(file)
        self.file, self.header = file, opened.metadata
        self.modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        others = []
        for name, tensor in opened.tensors():
            if key := _KEY.fullmatch(name):
                factor = _HALVES.get(key["half"]) or key["other"] or MAGNITUDE
                self.modules[_WRAPPERS.sub("", key["module"])][factor] = tensor
            else:
                others.append(name)
        if others or not self.modules:
            raise InputError(
                f"{file} holds {some(others) or 'nothing'}, so it is not an adapter that can be read; "
                "give a LoRA, DoRA, LoKr or LoHa of linear layers."
            )
        self._config = self._peft_config()

    def difference(self, module: str, key: str, shape: Sequence[int]) -> Update:
        """A module's whole difference for a tensor of `shape`."""
        tensor = self.modules[module][key]
        if tensor.shape != tuple(shape):
            raise self._misfit(f"{module}.{key} with {list(tensor.shape)}", shape)
        self._check_finite(module, [tensor])
        return updates.Difference({updates.DIFFERENCE: tensor})

    def update(self, module: str, shape: Sequence[int]) -> Update:
        """A module's LoRA, DoRA, LoKr or LoHa, for a linear layer of `shape`."""
        factors = {name: each for name, each in self.modules[module].items() if name not in (*WHOLE, MODULATION)}
        alpha = factors.pop("alpha", None)
        scales = {name: factors.pop(name) for name in (MAGNITUDE, DORA_SCALE) if name in factors}
        if set(factors) not in _COMPLETE:
            lacking = "one of the two matrices" if factors.keys() <= {LORA_A, LORA_B} else "some of the factors"
            raise InputError(f"{self.file} lacks {lacking} of {module}; save or download the adapter again.")
        if not _fits(factors, shape):
            sizes = " by ".join(str(list(factors[name].shape)) for name in sorted(factors, reverse=True))
            raise self._misfit(f"{module} with {sizes}", shape)
        if any(each.shape not in ((shape[0],), (shape[0], 1)) for each in scales.values()):
            raise InputError(
                f"{self.file} has a DoRA that does not scale each output of {module}; use one that was trained so, "
                "as with LyCORIS's wd_on_output."
            )
        self._check_finite(module, [*factors.values(), *scales.values()])
        rank = None
        if LOKR_1 not in factors and _LOKR_1_PAIR[0] in factors:
            down, up = (factors.pop(name).float() for name in _LOKR_1_PAIR)
            factors[LOKR_1], rank = up @ down, len(down)
        factors |= {name: each.flatten() for name, each in scales.items()}
        return update_of(factors, self._scale(module, alpha, update_of(factors).rank or rank))

    def _scale(self, module: str, alpha: Tensor | None, rank: int | None) -> float:
        """A module's alpha / rank. With neither an alpha nor peft's config, every program takes that to be 1.

        A LoKr of two whole matrices has no rank, and only peft scales it.
        """
        if alpha is not None:
            if rank is None:
                return 1.0
            if alpha.numel() != 1 or not alpha.float().isfinite().all():
                raise InputError(f"{self.file} has a bad alpha in {module}; use another file.")
            return float(alpha) / rank or 1.0
        config, spellings = self._config, (module, module.partition(".")[2])  # with and without a part's name
        try:
            rank = rank or config.get("r", 1)
            patterns = (config.get("alpha_pattern") or {}).items()
            own = (value for key, value in patterns if any(re.fullmatch(rf"(.*\.)?({key})", x) for x in spellings))
            found = next(own, config.get("lora_alpha", config.get("alpha", rank)))
            return float(found / (rank**0.5 if config.get("use_rslora") else rank)) or 1.0
        except (AttributeError, TypeError, ZeroDivisionError, re.error) as error:
            raise InputError(
                f"The config of {self.file} has a bad lora_alpha or alpha_pattern ({error}); correct it."
            ) from error

    def _peft_config(self) -> dict[str, Any]:
        """peft keeps its config beside the file, and diffusers in the header, with a part's name before each key."""
        if PEFT_CONFIG not in self.header:
            beside = self.file.with_name("adapter_config.json")
            return read_config(beside) if beside.exists() else {}
        try:
            return {key.rpartition(".")[2]: value for key, value in json.loads(self.header[PEFT_CONFIG]).items()}
        except (ValueError, AttributeError) as error:
            raise InputError(
                f"{self.file} has a damaged {PEFT_CONFIG} in its header; save the adapter again."
            ) from error

    def _check_finite(self, module: str, tensors: Sequence[Tensor]) -> None:
        if not all(each.float().isfinite().all() for each in tensors):
            raise InputError(f"{self.file} has values that are not finite in {module}; use another file.")

    def _misfit(self, what: str, shape: Sequence[int]) -> InputError:
        return InputError(
            f"{self.file} adapts {what}, but that layer is {list(shape)}; "
            "check that the adapter was trained for a model of this size."
        )


def _fits(factors: Mapping[str, Tensor], shape: Sequence[int]) -> bool:
    """Whether a complete set of factors multiplies out to a matrix of `shape`."""
    if any(each.ndim != 2 or not each.numel() for each in factors.values()):
        return False
    sizes = {name: tuple(factors[name].shape) for name in (LOKR_1, LOKR_2) if name in factors}
    for down, up in (_LOKR_1_PAIR, *(pair for kind in updates.KINDS for pair in kind.pairs)):
        if down in factors:
            if factors[up].shape[1] != len(factors[down]):
                return False
            sizes[up] = len(factors[up]), factors[down].shape[1]
    if next(iter(sizes)).startswith("lokr"):
        (rows, columns), (inner_rows, inner_columns) = sizes.values()
        return (rows * inner_rows, columns * inner_columns) == tuple(shape)
    return set(sizes.values()) == {tuple(shape)}
