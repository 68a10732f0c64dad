"""diffusion-pipe's main TOML and its dataset TOML, as the keys of a recipe."""

import re
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.io.documents import read_toml
from kinoloom.tools.compat.trainers import common, shell
from kinoloom.tools.compat.trainers.common import Job, Trainer, data_table, optimizer_keys, set_batch, train_one_expert
from kinoloom.tools.compat.trainers.translation import (
    Key,
    Options,
    Translation,
    boolean,
    number,
    numbers,
    path,
    positive,
    tables,
    text,
    weights,
    whole,
)


def _rows(value: Any) -> list[list[float]]:
    """A list of numbers or of lists of them, such as `[512, [1280, 720]]`, with a list for each."""
    return [numbers(each) for each in (value if isinstance(value, list) else [value])]


_FP8 = {"float8": True, "float8_e4m3fn": True, "float8_e5m2": True, "bfloat16": None}
_KEYS = {
    "output_dir": Key("output", path),
    "model.ckpt_path": Key("model.path", weights),
    **dict.fromkeys(("model.transformer_path", "model.diffusion_model"), Key("model.transformer", weights)),
    **dict.fromkeys(("model.vae_path", "model.vae"), Key("model.vae", weights)),
    "model.llm_path": Key("model.text_encoder", weights),
    "epochs": Key("train.epochs", whole),
    "max_steps": Key("train.steps", whole),
    "save_every_n_steps": Key("train.save_every", positive),
    "save_every_n_epochs": Key("train.save_every_epochs", positive),
    "optimizer.type": Key("train.optimizer", common.OPTIMIZERS, "adamw"),
    "optimizer.lr": Key("train.learning_rate", number),
    "force_constant_lr": Key("train.learning_rate", number),
    "lr_scheduler": Key("train.schedule", common.SCHEDULES),
    "warmup_steps": Key("train.warmup_steps", whole, 0),
    "gradient_clipping": Key("train.max_grad_norm", number),
    "uncond_fraction": Key("train.caption_dropout", number, 0),
    "model.timestep_sample_method": Key(
        "train.timesteps", {"logit_normal": "lognorm", "uniform": "uniform"}, "lognorm"
    ),
    "model.sigmoid_scale": Key("train.logit_std", number),
    "model.shift": Key("train.shift", number, 1),
    "model.min_t": Key("train.min_sigma", number),
    "model.max_t": Key("train.max_sigma", number),
    "model.dtype": Key("train.precision", common.PRECISIONS),
    **dict.fromkeys(("model.transformer_dtype", "model.diffusion_model_dtype"), Key("train.fp8", _FP8)),
    "activation_checkpointing": Key("train.checkpointing", common.CHECKPOINTING | {"unsloth": "offload"}, "none"),
    "blocks_to_swap": Key("train.swap_blocks", whole),
    "compile": Key("train.compile", boolean),
    "map_num_proc": Key("cache.workers", whole),
    "adapter.type": Key("lora.method", {"lora": None, "lokr": "lokr"}),
    "adapter.rank": Key("lora.rank", whole),
    "adapter.dropout": Key("lora.dropout", number),
    "adapter.decompose_factor": Key("lora.factor", positive),
    "adapter.init_from_existing": Key("lora.path", path),
}
_DATA = {
    "path": Key("data.source", path),
    "num_repeats": Key("data.repeats", whole),
    "enable_ar_bucket": Key("data.buckets", boolean, default=False),
    "caption_prefix": Key("data.trigger", lambda value: text(value).strip(" ,.")),
}
_FAMILIES = {"wan": "wan", "hunyuan_video_15": "hunyuan15"}
_REASONS = {
    common.AUTOMATIC: "reentrant_activation_checkpointing caching_batch_size adapter.dtype deepspeed "
    "regenerate_cache trust_cache resume_from_checkpoint",
    common.LOGS: "steps_per_print logging_steps x_axis_examples monitoring.*",
    common.EXPORTS: "save_dtype",
    "every save is a checkpoint to resume from": "checkpoint_every_*",
    "set held_out in [[data]] for a held-out loss": "eval_* image_eval_* disable_block_swap_for_eval",
    "ranks shard the weights, in place of a pipeline": "partition_*",
    "each clip gets the bucket nearest its own shape": "min_ar max_ar num_ar_buckets ar_buckets",
    "all data has one batch size": "image_micro_batch_size_per_gpu",
    "give masks in a manifest's mask column": "mask_path",
}
_DEFAULT = "diffusion-pipe's default"


def translate(job: Job) -> Translation:
    file, result = job.config_among_words(".toml"), Translation()
    given = read_toml(file)
    flags = {name: value for words in job.commands for name, value in shell.flags(words).items() if name != "config"}
    launcher, options = Options(flags, result, job.script, "--"), Options(given, result, file)
    stages = options.take("pipeline_stages", positive) or 1
    result.ranks = job.ranks or launcher.take("num_gpus", positive) or stages
    options.carry(_KEYS)
    _model(options, result)
    _training(options, result)
    micro_batch = min(row[-1] for row in options.take("micro_batch_size_per_gpu", _rows) or [[1]])
    accumulation = options.take("gradient_accumulation_steps", positive) or 1
    set_batch(result, int(micro_batch), accumulation, max(result.ranks // stages, 1))
    options.take("video_clip_mode", {"single_beginning": "head"}, "head")
    dataset = file if "directory" in given else options.take("dataset", path)
    if dataset and dataset.is_file():
        _directories(options if dataset == file else Options(read_toml(dataset), result, dataset), result)
    elif not job.data:
        fault = f"names the dataset {dataset}, which is not found" if dataset else "has no `dataset`"
        raise InputError(f"{file} {fault}; correct that, or name a folder of clips before the file.")
    elif dataset:
        result.leave("dataset", f"{job.data} takes its place")
    job.replace_source(result)
    for each in (launcher, options):
        each.close(_REASONS)
    return result


def _model(options: Options, result: Translation) -> None:
    values = result.values
    result.model = options.take("model.type", lambda kind: _FAMILIES.get(text(kind).lower()))
    for encoders in options.take("model.text_encoders", tables, [])[:1]:
        for place, file in enumerate(encoders["paths"] if isinstance(encoders.get("paths"), list) else []):
            key = "model.text_encoder_2" if place else "model.text_encoder"
            Options({"text_encoders": file}, result, options.file, "model.").carry({"text_encoders": Key(key, weights)})
    names = " ".join(Path(values.get(key, "")).name for key in ("model.path", "model.transformer"))
    if result.model == "wan":
        result.set("cache.latents", "mean", _DEFAULT)
        if re.search("(?<!t)i2v", names, re.IGNORECASE):
            result.model = "wan2.2-i2v" if "A14B" in names else "wan2.1-i2v"
        if "A14B" in names:
            train_one_expert(result)
            result.set("model.load_other_expert", False, _DEFAULT)


def _training(options: Options, result: Translation) -> None:
    values = result.values
    if str(options.given.get("optimizer.type")).lower() == "adamw_optimi":
        result.set("train.betas", [0.9, 0.99], "optimi's default")
        result.set("train.epsilon", 1e-6, "optimi's default")
    options.carry(optimizer_keys("optimizer", values["train.optimizer"]))
    if "train.steps" in values:
        result.drop("train.epochs", "max_steps takes its place")
    if "train.save_every_epochs" in values:
        result.drop("train.save_every", "save_every_n_epochs takes its place")
    if "force_constant_lr" in options.given:
        result.drop("train.schedule", "force_constant_lr takes its place")
    if values.get("train.schedule", "constant") != "constant":
        result.set("train.final_rate_share", 0, _DEFAULT)
    if values["train.shift"] == 1 and options.take("model.flux_shift", boolean):
        result.set("train.timesteps", "flux_shift", "model.flux_shift")
        del values["train.shift"]
    if values.keys() & {"train.min_sigma", "train.max_sigma"}:
        result.set("train.sigma_limits", "truncate", _DEFAULT)
    if "lora.rank" in values:
        result.set("lora.alpha", values["lora.rank"], _DEFAULT)
        result.set("lora.export", "comfyui", _DEFAULT)
        options.carry({"save_dtype": Key("lora.export_dtype", common.DTYPES)})
        result.set("train.keep", "all", _DEFAULT)
    if options.take("monitoring.enable_wandb", boolean):
        options.carry({"monitoring.wandb_tracker_name": Key("train.wandb_project", text, "diffusion-pipe")})


def _directories(dataset: Options, result: Translation) -> None:
    """Write a `[[data]]` table for each directory at each of its resolutions."""
    directories, count = dataset.take("directory", tables, []), 0
    if not directories or not all(each.get("path") for each in directories):
        raise InputError(f"{dataset.file} needs a [[directory]] with a `path` for each folder; add it.")
    shared = dict(dataset.unread)
    dataset.unread.clear()
    for directory in directories:
        data = Options(shared | directory, result, dataset.file)
        if buckets := data.take("size_buckets", _rows):
            sizes, lengths = [buckets[0][:2]], [row[-1] for row in buckets]
            result.leave("size_buckets but the first's area", "each clip gets the bucket nearest its own shape")
        else:
            sizes, lengths = data.take("resolutions", _rows) or [[512]], data.take("frame_buckets", numbers, [1])
        frames = sorted(set(lengths) - {1}) or [1]
        for size in sizes:
            data.carry(_DATA, table := data_table(count))
            count += 1
            if buckets:
                result.set(f"{table}.buckets", True, "size_buckets")
            result.set(f"{table}.resolution", (size * 2)[:2], "resolutions")
            result.set(f"{table}.frames", frames, "frame_buckets; an image always has one frame")
            result.set(f"{table}.windows", "head", "video_clip_mode")
            if (result.model or "").endswith("i2v"):
                result.set(f"{table}.tasks", {"i2v": 1}, "by the model's name")
        if len(frames) > 1:
            result.notes.append(
                "A clip gives a window of each length that fits, where diffusion-pipe takes the longest."
            )
        data.close(_REASONS)


TRAINER = Trainer(
    "diffusion-pipe",
    r"^[ \t]*((dataset|micro_batch_size_per_gpu|pipeline_stages)\s*=|\[\[\s*directory\s*\]\])",
    (_KEYS, _DATA),
    translate,
)
