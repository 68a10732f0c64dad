"""The command line of OmniWeaving's `train.py`, as the keys of a recipe."""

import argparse
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from kinoloom.core.errors import InputError
from kinoloom.families.hunyuan15.checkpoints import trained_transformer
from kinoloom.families.omniweaving.templates import MODES, UPSTREAM_FILE
from kinoloom.tools.compat.omniweaving_layers import describe_adapter, targets
from kinoloom.tools.compat.trainers.translation import Translation, boolean

_SAME = {
    "seed": ("seed", 42),
    "learning_rate": ("train.learning_rate", 1e-5),
    "weight_decay": ("train.weight_decay", 0.01),
    "max_grad_norm": ("train.max_grad_norm", 1.0),
    "train_timestep_shift": ("train.shift", 3.0),
    "flow_snr_type": ("train.timesteps", "lognorm"),
    "batch_size": ("train.micro_batch", 1),
    "num_workers": ("cache.workers", 4),
    "validation_timestep_shift": ("validation.shift", 5.0),
    "validate_video_length": ("validation.frames", 241),
}
"""Flags that only change their name: our key, and upstream's default."""
_COUNTED = {
    "max_steps": ("train.steps", 10_000),
    "warmup_steps": ("train.warmup_steps", 500),
    "save_interval": ("train.save_every", 1000),
    "validation_interval": ("validation.every", 100),
}
"""Flags that count micro-batches, where we count optimizer steps."""
_LORA = {"lora_r": ("lora.rank", 8), "lora_alpha": ("lora.alpha", 16), "lora_dropout": ("lora.dropout", 0.0)}
_OTHERS = {
    "gradient_accumulation_steps": 1,
    "sp_size": 8,
    "dp_replicate": 1,
    "log_interval": 10,
    "dtype": "bf16",
    "use_muon": True,
    "use_lora": False,
    "setclip": True,
    "enable_fsdp": True,
    "enable_gradient_checkpointing": True,
    **dict.fromkeys(("pretrained_model_root", "output_dir", "dataloader_probs"), ""),
    **dict.fromkeys(("resume_from_checkpoint", "pretrained_lora_path"), ""),
}
_DEFAULTS: dict[str, Any] = _OTHERS | {flag: value for flag, (_, value) in (_SAME | _COUNTED | _LORA).items()}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"In OmniWeaving's flags, {message}; give what follows train.py, as it takes them.")


def translate(arguments: Sequence[str], ranks: int | None = None) -> Translation:
    """Translate OmniWeaving's flags. `ranks` is how many processes upstream ran on: by default, the fewest possible."""
    explicit = _parse(arguments)
    flags, result = _DEFAULTS | explicit, Translation()
    values, accumulation = result.values, flags["gradient_accumulation_steps"]
    if flags["output_dir"]:
        values["output"] = Path(flags["output_dir"])
    values |= {key: flags[flag] for flag, (key, _) in _COUNTED.items()}
    _model(explicit, flags, result)
    adapter = Path(flags["pretrained_lora_path"]) if flags["pretrained_lora_path"] else None
    if flags["resume_from_checkpoint"]:
        adapter = _resume(Path(flags["resume_from_checkpoint"]), flags, result) or adapter
    _lora(explicit, flags, adapter, result)
    values |= {key: -(-values[key] // accumulation) for key, _ in _COUNTED.values()}
    if accumulation > 1:
        result.notes.append(f"Steps and intervals are divided by {accumulation}, as a step here is an optimizer step.")
    _layout(explicit, flags, ranks, result)
    values |= {key: flags[flag] for flag, (key, _) in _SAME.items()}
    values["train.optimizer"] = "muon" if flags["use_muon"] else "adamw"
    values["train.checkpointing"] = "full" if flags["enable_gradient_checkpointing"] else "none"
    if "dtype" in explicit:
        values["train.precision"] = values["cache.dtype"] = {"bf16": "bfloat16", "fp32": "float32"}[flags["dtype"]]
    if "dataloader_probs" in explicit:
        values["data.tasks"] = _tasks(flags["dataloader_probs"])
    if "validation_prompts" in explicit:
        values["validation.prompts"] = explicit["validation_prompts"]
    if "log_interval" in explicit:
        result.notes.append("--log_interval has no effect: every step is written to metrics.jsonl.")
    if values["train.warmup_steps"]:
        result.notes.append("Unlike upstream, the run does warm up. Set train.warmup_steps to 0 to do without.")
    result.notes.append(
        "Unlike upstream, the run drops a tenth of its captions, which guidance needs. "
        "Set train.caption_dropout to 0 to do without."
    )
    return result


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    choices = {"dtype": ("bf16", "fp32"), "flow_snr_type": ("uniform", "lognorm", "mix", "mode")}
    for flag, default in _DEFAULTS.items():
        if isinstance(default, bool):
            parser.add_argument(f"--{flag}", type=boolean, nargs="?", const=True)
        else:
            parser.add_argument(f"--{flag}", type=type(default), choices=choices.get(flag))
    parser.add_argument("--deepstack", type=int, nargs="*")
    for flag in ("validation_prompts", "lora_target_modules"):
        parser.add_argument(f"--{flag}", nargs="+")
    explicit = vars(parser.parse_args(arguments))
    for flag in ("gradient_accumulation_steps", "sp_size", "dp_replicate", "batch_size"):
        if explicit.get(flag, 1) < 1:
            parser.error(f"--{flag} is {explicit[flag]}, but must be at least 1")
    return explicit


def _tasks(text: str) -> dict[str, float]:
    shares: dict[str, float] = {}
    for part in filter(str.strip, text.split(",")):
        task, _, share = map(str.strip, part.partition(":"))
        if task not in MODES or task in shares or not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", share):
            raise InputError(f"--dataloader_probs has {part!r}; write task:share, once each, for {', '.join(MODES)}.")
        shares[task] = float(share)
    if not math.isclose(sum(shares.values()), 1, abs_tol=1e-4):
        raise InputError(f"--dataloader_probs sums to {sum(shares.values()):g}; make it sum to 1.")
    return {task: share for task, share in shares.items() if share}


def _layout(explicit: dict[str, Any], flags: dict[str, Any], ranks: int | None, result: Translation) -> None:
    """Set the global batch, the Ulysses sequence size and the FSDP shard size."""
    sequence, copies = flags["sp_size"], flags["dp_replicate"]
    if ranks is None:
        sequence = explicit.get("sp_size", 1)  # the batch is the same as with upstream's default of 8 on 8 ranks
        ranks = math.lcm(sequence, copies)
        result.notes.append(f"The batch is worked out for {ranks} rank(s); give --ranks if upstream ran on more.")
    for flag, size in (("sp_size", sequence), ("dp_replicate", copies)):
        if ranks < 1 or ranks % size:
            raise InputError(f"--{flag} is {size}, which does not divide --ranks {ranks}; change one of them.")
    result.ranks = ranks
    result.values["train.batch"] = flags["batch_size"] * ranks // sequence * flags["gradient_accumulation_steps"]
    if sequence > 1:
        result.values["parallel.sequence"] = sequence
    if copies > 1 or not flags["enable_fsdp"]:
        result.values["parallel.shard"] = ranks // copies if flags["enable_fsdp"] else 1
    if "dp_replicate" in explicit and not flags["enable_fsdp"]:
        result.notes.append("--dp_replicate has no effect without FSDP: every rank holds all the weights.")


def _model(explicit: dict[str, Any], flags: dict[str, Any], result: Translation) -> None:
    values, notes = result.values, result.notes
    if root := flags["pretrained_model_root"]:
        values["model.path"] = root
    clones = [folder for folder in (Path(), Path(root).parent) if (folder / UPSTREAM_FILE).is_file()]
    if clones:
        values["model.templates"] = clones[0] / UPSTREAM_FILE
    else:
        notes.append("OmniWeaving's released weights need its prompt templates: set model.templates to your clone.")
    if "setclip" in explicit:
        values["model.setclip"] = flags["setclip"]
    if "deepstack" in explicit:
        values |= (
            {"model.deepstack_layers": explicit["deepstack"]} if explicit["deepstack"] else {"model.deepstack": "off"}
        )


def _lora(explicit: dict[str, Any], flags: dict[str, Any], adapter: Path | None, result: Translation) -> None:
    """Set the `[lora]` table, from the flags or from the `adapter` to start from."""
    values, notes = result.values, result.notes
    ignored = [*_LORA, "lora_target_modules"]
    if not flags["use_lora"]:
        ignored, why = [*ignored, "pretrained_lora_path"], "without --use_lora"
    elif adapter and adapter.exists():
        values |= {"lora.path": adapter} | {f"lora.{key}": value for key, value in describe_adapter(adapter).items()}
        notes.append(f"From {adapter}, the adapter carries over, with its rank, alpha, dropout and layers.")
        why = "when an adapter is continued"
    else:
        values |= {key: flags[flag] for flag, (key, _) in _LORA.items()}
        values["lora.targets"] = (
            targets(explicit["lora_target_modules"]) if "lora_target_modules" in explicit else "all"
        )
        if adapter:
            values["lora.path"] = adapter
            notes.append(f"{adapter} is not here to be read, so check that [lora] has its rank, alpha and layers.")
        return
    notes += [f"--{flag} has no effect {why}." for flag in ignored if flag in explicit]


def _resume(folder: Path, flags: dict[str, Any], result: Translation) -> Path | None:
    """Go on from a checkpoint, for the steps that were left. Returns its adapter, if it is a LoRA's."""
    adapter = folder / "lora/default"
    is_lora = adapter.is_dir() if folder.exists() else flags["use_lora"]
    if not folder.exists():  # a recipe may be written on one machine for another
        result.notes.append(f"{folder} is not here, and must be before training.")
    elif not is_lora and not trained_transformer(folder):
        raise InputError(f"--resume_from_checkpoint {folder} has no transformer or lora folder; name a checkpoint-N.")
    if is_lora and not flags["use_lora"]:
        raise InputError(f"--resume_from_checkpoint {folder} is a LoRA's; add --use_lora.")
    done = int(found[1]) if (found := re.fullmatch(r"checkpoint-(\d+)", folder.name)) else 0
    if done >= flags["max_steps"]:
        raise InputError(f"{folder} has already done --max_steps {flags['max_steps']}; raise it.")
    result.values["train.steps"] = flags["max_steps"] - done
    result.notes.append(
        f"From {folder}, the weights carry over. Its {done} steps are taken off --max_steps, and steps count from 1."
    )
    if folder.exists() and not (folder / "optimizer").is_dir():
        result.notes.append(f"{folder} has no optimizer folder, so the optimizer starts afresh.")
    else:
        result.values |= {"train.optimizer_from": folder, "train.warmup_steps": 0}
        result.notes.append("Its optimizer state carries over too, so the rate does not warm up again.")
    if is_lora:
        return adapter
    result.values["model.transformer"] = folder
    return None
