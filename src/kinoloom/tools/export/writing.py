"""Writing one part of a network, as a LoRA or as whole weights, in another program's format."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.core.machine import trim_heap
from kinoloom.engine.weights.adapter_files import PART
from kinoloom.engine.weights.adapter_keys import PEFT_CONFIG
from kinoloom.engine.weights.deltas import DOWN, UP, in_shards
from kinoloom.engine.weights.fusing import fuse
from kinoloom.engine.weights.updates import DORA_SCALE, LORA_A, LORA_B, Update
from kinoloom.families.common.names import Named, some
from kinoloom.families.formats import Dialect, FormatName
from kinoloom.tools.export.tensor_files import write_tensor_files

SUFFIX = ".safetensors"

_SHARD_BYTES = 5 << 30
_WEIGHTS = "diffusion_pytorch_model"
_KOHYA_FACTORS = {LORA_A: "lora_down.weight", LORA_B: "lora_up.weight"}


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

    def adapter(self, file: Path, part: str, readers: Mapping[str, Callable[[], Update]]) -> None:
        """Write an adapter's file. `readers` return each module's update, and are called in turn to save memory."""
        names, adapts = self.dialect.layer_names(part), self.dialect.adapts
        fused: dict[str, list[str]] = defaultdict(list)
        for module in readers:
            fused[names.native(module)].append(module)
        if unsupported := [name for name in fused if not name.startswith(adapts)]:
            raise InputError(
                f"The adapter has {some(unsupported)}, but the {self.format} format's program adapts only "
                f"{some([f'{start}*' for start in adapts])}; use another format, or add --merge."
            )
        updates = {}
        for name, modules in fused.items():
            update = fuse(names, name, {module: readers[module]() for module in modules})
            if update.method != "LoRA" and self.format != "comfyui":
                raise InputError(
                    f"This adapter is a {update.method}, which the {self.format} format does not hold; "
                    "use --format comfyui, or add --merge."
                )
            # For peft the scale goes into B, so that a program that ignores the config still gets it right. So it
            # does where there is no rank to divide an alpha by.
            kept = 1.0 if self.for_peft or not update.rank else update.scale
            updates[name] = replace(replace(update, scale=update.scale / kept).folded(dtype=self.dtype), scale=kept)
            trim_heap()  # the copies freed between the layers would come to as much again
        tensors, header = self._peft(part, updates) if self.for_peft else self._kohya(updates)
        self._save({file: tensors}, part, tensors.items(), {**self.dialect.metadata, **header})

    def file(self, file: Path, part: str, layout: Iterable[Named], tensors: Iterable[Named]) -> None:
        """Write whole weights to one file, a tensor at a time. `layout` is `tensors` on the meta device."""
        companions = self.dialect.companions()
        copied = ((name, torch.empty(each.shape, device="meta")) for name, each in companions.tensors.items())
        shapes = {name: like.to(self.dtype) for name, like in chain(layout, copied)}
        self._save({file: shapes}, part, chain(tensors, companions.tensors.items()), companions.header)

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

    def _peft(self, part: str, updates: Mapping[str, Update]) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The tensors and header entries of a LoRA as peft and diffusers store it."""
        # A pipeline reads a second expert's adapter under the name of the first.
        prefix = re.sub(r"^transformer_\d+$", "transformer", part) + "." if self.format == "diffusers" else ""
        tensors: dict[str, Tensor] = {}
        for name, update in updates.items():
            tensors |= {prefix + name + DOWN: update.factors[LORA_A], prefix + name + UP: update.factors[LORA_B]}
        rank = _commonest_rank(updates)
        others = {f"^{name}": update.rank for name, update in updates.items() if update.rank != rank}
        config: dict[str, Any] = {"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
        config["target_modules"] = "|".join(map(re.escape, updates))  # a list would match other layers' endings
        return tensors, {PEFT_CONFIG: json.dumps({prefix + key: value for key, value in config.items()})}

    def _kohya(self, updates: Mapping[str, Update]) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The tensors and header entries of an adapter as kohya or ComfyUI stores it. Only their layers' names differ.

        Alpha and a DoRA's scales stay in float32, where they are not rounded.
        """
        tensors: dict[str, Tensor] = {}
        for name, update in updates.items():
            key = f"lora_unet_{name.replace('.', '_')}" if self.format == "kohya" else f"diffusion_model.{name}"
            for factor, tensor in update.factors.items():
                tensors[f"{key}.{_KOHYA_FACTORS.get(factor, factor)}"] = (
                    tensor[:, None] if factor == DORA_SCALE else tensor
                )
            if update.rank:
                tensors[f"{key}.alpha"] = torch.tensor(update.scale * update.rank, dtype=torch.float32)
        if not (rank := _commonest_rank(updates)):
            return tensors, {}
        scale = next(update.scale for update in updates.values() if update.rank == rank)
        return tensors, {"ss_network_dim": str(rank), "ss_network_alpha": str(scale * rank)}

    def _save(
        self,
        layouts: Mapping[Path, Mapping[str, Tensor]],
        part: str,
        tensors: Iterable[Named],
        header: Mapping[str, str] = {},
    ) -> None:
        write_tensor_files(layouts, tensors, {**self.header, **header, PART: part})


def _commonest_rank(updates: Mapping[str, Update]) -> int | None:
    return Counter(update.rank for update in updates.values()).most_common(1)[0][0]
