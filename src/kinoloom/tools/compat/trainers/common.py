"""What the trainers have in common: how a job is given, PyTorch's optimizers, and Wan 2.2's experts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kinoloom.core.errors import InputError
from kinoloom.families.wan.experts import HIGH, named_expert
from kinoloom.tools.compat.trainers.translation import Key, Options, Translation, boolean, number, numbers, path

OPTIMIZERS = {
    **dict.fromkeys(("adamw", "torch.optim.adamw", "adamw_optimi"), "adamw"),
    **dict.fromkeys(("adamw8bit", "adamw8", "adamw8bitkahan", "bitsandbytes.optim.adamw8bit"), "adamw8bit"),
    **dict.fromkeys(("prodigy", "prodigyopt.prodigy"), "prodigy"),
}
PRECISIONS = {**dict.fromkeys(("bf16", "bfloat16"), "bfloat16"), **dict.fromkeys(("no", "fp32", "float32"), "float32")}
DTYPES = PRECISIONS | {"float": "float32", "fp16": "float16", "float16": "float16"}
CHECKPOINTING = {"true": "full", "false": "none"}
SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "cosine": "cosine", "linear": "linear"}

AUTOMATIC = "Kinoloom sees to this itself"
LOGS = "every step is logged to the run's folder"
UPLOADS = "nothing is uploaded"
EXPORTS = "exports have their own form and header"

_BOUNDARIES = 0.85, 0.9
"""Limits on the noise level above the first leave only the high-noise expert, and below the second only the other."""


@dataclass
class Job:
    """What a user gave `init` of another trainer's job."""

    commands: list[list[str]] = field(default_factory=list)
    script: Path | None = None
    """The file that the commands are from."""
    config: Path | None = None
    data: Path | str | None = None
    """A source of clips, in place of the job's own."""
    ranks: int | None = None

    def config_among_words(self, *suffixes: str) -> Path:
        """The config that was given by itself, or else that a command names."""
        words = (word.rpartition("=")[2] for words in self.commands for word in words)
        if named := next((word for word in words if word.lower().endswith(suffixes)), None):
            self.config = self.config or Options({"config": named}, Translation(), self.script).take("config", path)
        if not self.config:
            raise InputError(f"No config is given; name the trainer's {' or '.join(suffixes)} file.")
        return self.config

    def replace_source(self, result: Translation) -> None:
        """Put `data` in place of the folder that the config trains on. Regularisation keeps its own."""
        if not self.data:
            return
        tables = [key.removesuffix(".source") for key in result.values if key.endswith(".source")]
        keys = [f"{table}.source" for table in tables if not result.values.get(f"{table}.regularisation")]
        if len({result.values[key] for key in keys}) > 1:
            raise InputError(f"{self.config} trains on several folders, so {self.data} cannot replace them; omit it.")
        for key in keys or ["data.source"]:
            result.set(key, self.data, "")


@dataclass(frozen=True)
class Trainer:
    """A trainer that `init --from` reads."""

    title: str
    signs: str
    """A pattern that finds a line of its config, and none of a recipe."""
    keys: tuple[Mapping[str, Key], ...]
    """Its tables of options, which also give the hints for their names."""
    translate: Callable[[Job], Translation]


def optimizer_keys(prefix: str, optimizer: str) -> dict[str, Key]:
    """The keys for an optimizer's arguments, which each trainer hands on as they are."""
    keys = {
        "weight_decay": Key("train.weight_decay", number, 0 if optimizer == "prodigy" else None),
        "betas": Key("train.betas", numbers),
        "eps": Key("train.epsilon", number),
    }
    if optimizer == "prodigy":
        keys |= {
            "d_coef": Key("train.prodigy_d_coef", number),
            "d0": Key("train.prodigy_d0", number),
            "use_bias_correction": Key("train.prodigy_bias_correction", boolean),
            "safeguard_warmup": Key("train.prodigy_safeguard_warmup", boolean, default=False),
        }
    return {f"{prefix}.{name}": key for name, key in keys.items()}


def set_batch(result: Translation, micro_batch: int, accumulation: int, copies: int) -> None:
    """Set the global batch, for so many `copies` of the model."""
    factors = f"{micro_batch} at once × {accumulation} accumulated × {copies} GPU(s)"
    result.set("train.batch", micro_batch * accumulation * copies, factors)
    if micro_batch > 1:
        result.set("train.micro_batch", micro_batch, "samples at once")


def train_one_expert(result: Translation) -> None:
    """Say which expert learns, in a job that loads only one: by its limits on the noise level, or else by its name."""
    low, high = result.values.get("train.min_sigma", 0), result.values.get("train.max_sigma", 1)
    if low >= _BOUNDARIES[0] or high <= _BOUNDARIES[1]:
        result.set("model.trains", "high" if low >= _BOUNDARIES[0] else "low", "by the limits on the noise level")
        return
    if expert := named_expert(str(result.values.get("model.transformer", "")), surely_one=True):
        result.set("model.trains", "high" if expert == HIGH else "low", "by the name of its weights")
    result.notes.append("One expert learns only on its own range of noise here, where the job gave it a wider one.")


def data_table(place: int) -> str:
    """What the keys of the `[[data]]` table at this place begin with."""
    return f"data.{place}" if place else "data"
