"""Writing one part of a network, as a LoRA or as whole weights, in another program's format."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.core.machine import trim_heap
from kinoloom.engine.weights.deltas import DOWN, UP, in_shards
from kinoloom.families.common.names import Named, Pair, some
from kinoloom.families.formats import Dialect, FormatName
from kinoloom.tools.export.metadata import PART, PEFT_CONFIG
from kinoloom.tools.export.tensor_files import write_tensor_files

SUFFIX = ".safetensors"

_SHARD_BYTES = 5 << 30
_WEIGHTS = "diffusion_pytorch_model"


@dataclass(frozen=True)
class Writer:
    """Writes files of one format and dtype, each with `header` in its safetensors metadata."""

    format: FormatName
    dialect: Dialect
    dtype: torch.dtype
    header: Mapping[str, str]

    @property
    def for_peft(self) -> bool:
        return self.format in ("diffusers", "native")

    def check_mapped(self, names: Iterable[str]) -> None:
        """Refuse layers or tensors that the format's program does not have."""
        if unsupported := [name for name in names if name.startswith(self.dialect.lacks)]:
            raise InputError(f"The {self.format} format has no place for {some(unsupported)}; {self.dialect.remedy}.")

    def adapter(self, file: Path, part: str, readers: Mapping[str, Callable[[], Pair]], scale: float) -> None:
        """Write a LoRA file. `readers` return each module's (down, up), and are called in turn to save memory."""
        names, adapts = self.dialect.layer_names(part), self.dialect.adapts
        fused: dict[str, list[str]] = defaultdict(list)
        for module in readers:
            fused[names.native(module)].append(module)
        if unsupported := [name for name in fused if not name.startswith(adapts)]:
            raise InputError(
                f"The adapter has {some(unsupported)}, but the {self.format} format's program adapts only "
                f"{some([f'{start}*' for start in adapts])}; use another format, or add --merge."
            )
        # For peft the scale goes into `up`, so that a program that ignores the config still gets it right.
        gain, pairs = scale if self.for_peft else 1.0, {}
        for name, modules in fused.items():
            down, up = names.pairs_to_native({module: readers[module]() for module in modules})[name]
            pairs[name] = down.to(self.dtype), (up * gain).to(self.dtype)
            trim_heap()  # the copies freed between the pairs would come to as much again
        tensors, header = self._peft(part, pairs) if self.for_peft else self._kohya(pairs, scale)
        self._save({file: tensors}, part, tensors.items(), {**self.dialect.metadata, **header})

    def file(self, file: Path, part: str, layout: Iterable[Named], tensors: Iterable[Named]) -> None:
        """Write whole weights to one file, a tensor at a time. `layout` is `tensors` on the meta device."""
        self._save({file: {name: like.to(self.dtype) for name, like in layout}}, part, tensors)

    def folder(
        self, folder: Path, part: str, layout: Iterable[Named], tensors: Iterable[Named], config: Mapping[str, Any]
    ) -> None:
        """Write whole weights as `file` does, but in shards with a config, like diffusers' `save_pretrained`."""
        folder.mkdir()
        shared = {key: value for key, value in config.items() if key != "_name_or_path"}  # where diffusers loaded it
        (folder / "config.json").write_text(json.dumps(shared, indent=2))
        shards = list(map(dict, in_shards(((name, like.to(self.dtype)) for name, like in layout), _SHARD_BYTES)))
        files = {
            folder / (_WEIGHTS + (f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else "") + SUFFIX): shard
            for number, shard in enumerate(shards, 1)
        }
        self._save(files, part, tensors)
        if len(shards) > 1:
            size = sum(like.nbytes for shard in shards for like in shard.values())
            weight_map = {name: file.name for file, shard in files.items() for name in shard}
            index = {"metadata": {"total_size": size}, "weight_map": weight_map}
            (folder / f"{_WEIGHTS}{SUFFIX}.index.json").write_text(json.dumps(index, indent=2))

    def _peft(self, part: str, pairs: Mapping[str, Pair]) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The tensors and header entries of a LoRA as peft and diffusers store it."""
        # A pipeline reads a second expert's adapter under the name of the first.
        prefix = re.sub(r"^transformer_\d+$", "transformer", part) + "." if self.format == "diffusers" else ""
        tensors: dict[str, Tensor] = {}
        for name, (down, up) in pairs.items():
            tensors |= {prefix + name + DOWN: down, prefix + name + UP: up}
        rank = _commonest_rank(pairs)
        others = {f"^{name}": len(down) for name, (down, _) in pairs.items() if len(down) != rank}
        config = {"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
        config["target_modules"] = "|".join(map(re.escape, pairs))  # a list would match other layers' endings too
        return tensors, {PEFT_CONFIG: json.dumps({prefix + key: value for key, value in config.items()})}

    def _kohya(self, pairs: Mapping[str, Pair], scale: float) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The tensors and header entries of a LoRA as kohya or ComfyUI stores it, which differ only in layers' names.

        Alpha stays in float32, where it is not rounded.
        """
        tensors: dict[str, Tensor] = {}
        for name, (down, up) in pairs.items():
            key = f"lora_unet_{name.replace('.', '_')}" if self.format == "kohya" else f"diffusion_model.{name}"
            tensors[f"{key}.lora_down.weight"], tensors[f"{key}.lora_up.weight"] = down, up
            tensors[f"{key}.alpha"] = torch.tensor(scale * len(down), dtype=torch.float32)
        rank = _commonest_rank(pairs)
        return tensors, {"ss_network_dim": str(rank), "ss_network_alpha": str(scale * rank)}

    def _save(
        self,
        layouts: Mapping[Path, Mapping[str, Tensor]],
        part: str,
        tensors: Iterable[Named],
        header: Mapping[str, str] = {},
    ) -> None:
        write_tensor_files(layouts, tensors, {**self.header, **header, PART: part})


def _commonest_rank(pairs: Mapping[str, Pair]) -> int:
    return Counter(len(down) for down, _ in pairs.values()).most_common(1)[0][0]
