"""One part's weights as a format's files."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from kinoloom.errors import InputError
from kinoloom.export.metadata import PART, PEFT_CONFIG, public
from kinoloom.families.common.names import Named, Pair, some
from kinoloom.families.formats import Dialect, FormatName
from kinoloom.weights.layers import DOWN, UP, in_shards

SUFFIX = ".safetensors"

_SHARD_BYTES = 5 << 30
_WEIGHTS = "diffusion_pytorch_model"


@dataclass(frozen=True)
class Writer:
    format: FormatName
    dialect: Dialect
    dtype: torch.dtype
    header: Mapping[str, str]

    @property
    def for_peft(self) -> bool:
        return self.format in ("diffusers", "native")

    def check_mapped(self, names: Iterable[str]) -> None:
        """Refuse layers or tensors that the format's program does not have."""
        if lost := [name for name in names if name.startswith(self.dialect.lacks)]:
            raise InputError(f"The {self.format} format has no place for {some(lost)}; {self.dialect.remedy}.")

    def adapter(self, file: Path, part: str, pairs: Mapping[str, Pair], scale: float) -> None:
        pairs, adapts = self.dialect.layer_names(part).pairs_to_native(pairs), self.dialect.adapts
        if lost := [name for name in pairs if not name.startswith(adapts)]:
            raise InputError(
                f"The adapter has {some(lost)}, but the {self.format} format's program adapts only "
                f"{some([f'{start}*' for start in adapts])}; use another format, or add --merge."
            )
        tensors, header = self._peft(part, pairs, scale) if self.for_peft else self._kohya(pairs, scale)
        self._save(file, part, tensors, {**self.dialect.metadata, **header})

    def file(self, file: Path, part: str, tensors: Iterable[Named]) -> None:
        self._save(file, part, {name: self._cast(tensor) for name, tensor in tensors})

    def folder(self, folder: Path, part: str, tensors: Iterable[Named], config: Mapping[str, Any]) -> None:
        """As diffusers' `save_pretrained` lays a model out. One shard is in memory at a time."""
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(public(config), indent=2))
        shards: list[list[str]] = []
        size = 0
        for shard in in_shards(((name, self._cast(tensor)) for name, tensor in tensors), _SHARD_BYTES):
            self._save(folder / str(len(shards)), part, shard)
            shards.append(list(shard))
            size += sum(tensor.nbytes for tensor in shard.values())
        homes: dict[str, str] = {}
        for place, names in enumerate(shards):
            name = _WEIGHTS + (f"-{place + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else "") + SUFFIX
            (folder / str(place)).rename(folder / name)
            homes |= dict.fromkeys(names, name)
        if len(shards) > 1:
            index = {"metadata": {"total_size": size}, "weight_map": homes}
            (folder / f"{_WEIGHTS}{SUFFIX}.index.json").write_text(json.dumps(index, indent=2))

    def _peft(self, part: str, pairs: Mapping[str, Pair], scale: float) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The scale goes into `up`, so that a program that ignores the config still gets it right."""
        # A pipeline reads a second expert's adapter under the name of the first.
        prefix = re.sub(r"^transformer_\d+$", "transformer", part) + "." if self.format == "diffusers" else ""
        tensors: dict[str, Tensor] = {}
        for name, (down, up) in pairs.items():
            tensors |= {prefix + name + DOWN: self._cast(down), prefix + name + UP: self._cast(up * scale)}
        rank = _commonest_rank(pairs)
        others = {f"^{name}": len(down) for name, (down, _) in pairs.items() if len(down) != rank}
        config = {"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
        config["target_modules"] = "|".join(map(re.escape, pairs))  # a list would match other layers' endings too
        return tensors, {PEFT_CONFIG: json.dumps({prefix + key: value for key, value in config.items()})}

    def _kohya(self, pairs: Mapping[str, Pair], scale: float) -> tuple[dict[str, Tensor], dict[str, str]]:
        """ComfyUI's files differ only in how a layer is spelled. Alpha stays in float32, where it is not rounded."""
        tensors: dict[str, Tensor] = {}
        for name, (down, up) in pairs.items():
            key = f"lora_unet_{name.replace('.', '_')}" if self.format == "kohya" else f"diffusion_model.{name}"
            tensors[f"{key}.lora_down.weight"], tensors[f"{key}.lora_up.weight"] = self._cast(down), self._cast(up)
            tensors[f"{key}.alpha"] = torch.tensor(scale * len(down), dtype=torch.float32)
        rank = _commonest_rank(pairs)
        return tensors, {"ss_network_dim": str(rank), "ss_network_alpha": str(scale * rank)}

    def _cast(self, tensor: Tensor) -> Tensor:
        """A copy, as safetensors refuses tensors that share memory."""
        return tensor.to(self.dtype, copy=True, memory_format=torch.contiguous_format)

    def _save(self, file: Path, part: str, tensors: dict[str, Tensor], header: Mapping[str, str] = {}) -> None:
        file.touch()
        mode = file.stat().st_mode  # safetensors would leave the file to its owner alone
        try:
            save_file(tensors, file, {**self.header, **header, PART: part})
        except SafetensorError as error:
            number = re.search(r"os error (\d+)", str(error))  # it keeps the system's error only in its text
            if number is None:
                raise
            raise OSError(int(number[1]), str(error)) from error
        file.chmod(mode)


def _commonest_rank(pairs: Mapping[str, Pair]) -> int:
    return Counter(len(down) for down, _ in pairs.values()).most_common(1)[0][0]
