"""Other LoRA trainers' jobs, as the keys of a recipe. Each trainer's module is tables of options over `translation`."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kinoloom.core.errors import InputError
from kinoloom.core.settings import is_url
from kinoloom.data.formats.musubi_config import is_config
from kinoloom.io.text import read_text
from kinoloom.tools.compat.trainers import ai_toolkit, diffusion_pipe, musubi, shell
from kinoloom.tools.compat.trainers.common import Job, optimizer_keys
from kinoloom.tools.compat.trainers.translation import Translation

TRAINERS = {"musubi": musubi.TRAINER, "ai-toolkit": ai_toolkit.TRAINER, "diffusion-pipe": diffusion_pipe.TRAINER}

_CONFIGS = (".toml", ".yaml", ".yml", ".json")
_SCRIPTS = (".sh", ".bash", ".bat", ".cmd", ".ps1", ".txt", ".md")
_PROGRAM = re.compile(r"(accelerate|python[\d.]*|py|uv|torchrun|deepspeed)(\.exe)?|.*\.py", re.IGNORECASE)
_COMMANDS = {"musubi": r"_train_network\b", "ai-toolkit": r"\brun\.py\b", "diffusion-pipe": r"\bdeepspeed\b"}
_MOST_BYTES = 1 << 20
_OTHER_NAMES = {
    "data": "datasets dataset directory",
    "lora": "network adapter",
    "validation": "sample",
    "output": "output_name",
    "model.family": "type arch",
    "model.transformer": "dit_high_noise",
    "data.source": "image_directory video_directory image_dir",
    "data.resolution": "resolutions",
    "data.frames": "target_frames frame_buckets max_frames",
    "data.windows": "frame_extraction video_clip_mode",
    "data.buckets": "enable_bucket",
    "data.flip": "flip_aug",
    "data.loss_weight": "prior_loss_weight reg_weight",
    "data.regularisation": "regularization",
    "train.batch": "batch_size train_batch_size gradient_accumulation gradient_accumulation_steps",
    "train.micro_batch": "micro_batch_size_per_gpu",
    "train.timesteps": "timestep_sampling",
    "train.fp8": "quantize fp8_scaled",
    "train.ema": "use_ema",
    "train.output_preservation": "diff_output_preservation",
    "lora.rank": "dim r lora_rank lora_dim",
    "lora.alpha": "linear_alpha lora_alpha",
    "lora.targets": "target_modules",
}
"""Names for our keys that no table of options has, as they are not carried over one to one."""


def translate(trainer: str, arguments: Sequence[str], ranks: int | None = None) -> Translation:
    """Translate a job. `arguments` are any of a source of clips, a config and a script, and then any command line."""
    if ranks is not None and ranks < 1:
        raise InputError(f"--ranks is {ranks}; give 1 or more.")
    job, words = Job(ranks=ranks), list(arguments)
    while words and _take_file(words[0], job):
        del words[0]
    if len(words) == 1 and re.search(r"\s", words[0]):  # a whole command, in quotes
        job.commands += shell.commands(words[0])
    elif words:
        job.commands.append(words)
    if job.config and (other := trainer_of(job.config)) not in (None, trainer):
        raise InputError(f"{job.config} is not {TRAINERS[trainer].title}'s; give it with --from {other}.")
    return TRAINERS[trainer].translate(job)


def _take_file(word: str, job: Job) -> bool:
    """Note what an argument is to the job. Returns False for the first word of a command."""
    file = Path(word)
    if not os.path.exists(word) and not is_url(word):  # noqa: PTH110 (it never raises)
        if file.suffix.lower() in _CONFIGS + _SCRIPTS and not re.search(r"\s|^--", word):
            raise InputError(f"{word} does not exist; correct the path.")
        return False
    if re.search(r"\s--", word) or (file.is_file() and _PROGRAM.fullmatch(file.name)):
        return False
    if file.is_file() and file.suffix.lower() in _SCRIPTS:
        job.script = file
        job.commands += shell.commands(read_text(file, most_bytes=_MOST_BYTES))
    elif trainer_of(file) or (file.suffix.lower() in _CONFIGS[:3] and not is_config(file)):
        job.config = file
    else:
        job.data = word if is_url(word) else file
    return True


def trainer_of(file: Path) -> str | None:
    """The trainer whose config or script a file is, if any. It is not parsed, so that a mistake does not hide it."""
    is_script = file.suffix.lower() in _SCRIPTS
    with suppress(InputError, OSError):
        if is_script or (file.suffix.lower() in _CONFIGS and not names_a_family(file)):
            content = read_text(file, most_bytes=_MOST_BYTES)
            signs = _COMMANDS if is_script else {name: trainer.signs for name, trainer in TRAINERS.items()}
            return next((name for name, sign in signs.items() if re.search(sign, content, re.MULTILINE)), None)
    return None


def names_a_family(file: Path) -> bool:
    """Whether a file sets `model.family`, and so is a recipe, whatever keys have been pasted into it."""
    return bool(re.search(r"""\bfamily["']?[ \t]*=""", read_text(file, most_bytes=_MOST_BYTES)))


def their_names() -> dict[str, list[str]]:
    """Our dotted keys for each name that the other trainers have, such as `lora.rank` for `network_dim`."""
    tables = [keys for trainer in TRAINERS.values() for keys in trainer.keys] + [optimizer_keys("", "prodigy")]
    pairs = [(name, key) for key, names in _OTHER_NAMES.items() for name in names.split()]
    pairs += [(option.rpartition(".")[2], key.name) for keys in tables for option, key in keys.items()]
    found: dict[str, list[str]] = {}
    for name, key in pairs:
        found.setdefault(name.lower(), []).append(key)
    return found
