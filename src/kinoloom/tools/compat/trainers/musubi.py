"""musubi-tuner's command line and training TOML, as the keys of a recipe. Its dataset config stays the source."""

import re
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.data.formats.musubi_config import is_config, read_config
from kinoloom.io.documents import read_toml
from kinoloom.tools.compat.trainers import common, shell
from kinoloom.tools.compat.trainers.common import Job, Trainer, optimizer_keys, set_batch, train_one_expert
from kinoloom.tools.compat.trainers.translation import (
    Epochs,
    Key,
    Options,
    Translation,
    boolean,
    number,
    path,
    positive,
    text,
    weights,
    whole,
)


def _level(value: Any) -> float:
    """A noise level, from a timestep out of 1000 or, as `--timestep_boundary` may be, out of 1."""
    return number(value) / 1000 if number(value) > 1 else number(value)


def _epochs(value: Any) -> Epochs:
    return Epochs(whole(value))


_FILES = {
    "dit": Key("model.transformer", weights),
    "vae": Key("model.vae", weights),
    **dict.fromkeys(("t5", "text_encoder", "text_encoder_qwen"), Key("model.text_encoder", weights)),
    **dict.fromkeys(("byt5", "text_encoder_clip"), Key("model.text_encoder_2", weights)),
    **dict.fromkeys(("clip", "image_encoder"), Key("model.image_encoder", weights)),
    "dataset_config": Key("data.source", path),
}
_SCHEDULES = {
    **common.SCHEDULES,
    **dict.fromkeys(("cosine_with_min_lr", "cosine_with_restarts", "warmup_stable_decay"), "cosine"),
    **{name: name for name in ("polynomial", "inverse_sqrt", "rex")},
}
_SCHEDULE_KEYS = {
    "cosine_with_restarts": {"lr_scheduler_num_cycles": Key("train.schedule_cycles", positive)},
    "polynomial": {"lr_scheduler_power": Key("train.schedule_power", number, 1)},
    "inverse_sqrt": {"lr_scheduler_timescale": Key("train.schedule_timescale", positive)},
}
_FLOORS = {"cosine_with_min_lr": 0, "warmup_stable_decay": 0, "rex": 0.01}
"""The schedules that read `--lr_scheduler_min_lr_ratio`, with its default."""
_KEYS = {
    "seed": Key("seed", whole),
    "output_dir": Key("output", path),
    "timestep_boundary": Key("model.expert_boundary", _level),
    "force_nabla_attention": Key("model.attention", {"true": "nabla", "false": None}),
    "nabla_P": Key("model.nabla_keep", number),
    "nabla_resize": Key("model.nabla_sides", {"true": "stretch", "false": None}),
    "max_train_steps": Key("train.steps", whole, 1600),
    "max_train_epochs": Key("train.epochs", whole),
    "save_every_n_steps": Key("train.save_every", positive),
    "save_every_n_epochs": Key("train.save_every_epochs", positive),
    "save_last_n_epochs": Key("train.keep", positive, "all"),
    "optimizer_type": Key("train.optimizer", common.OPTIMIZERS, "adamw"),
    "learning_rate": Key("train.learning_rate", number, 2e-6),
    "lr_scheduler": Key("train.schedule", _SCHEDULES),
    "lr_warmup_steps": Key("train.warmup_steps", number, 0),
    "max_grad_norm": Key("train.max_grad_norm", number),
    "weighting_scheme": Key(
        "train.loss_weighting",
        {"sigma_sqrt": "sigma_sqrt", "cosmap": "cosmap"} | dict.fromkeys(("none", "logit_normal", "mode")),
    ),
    "min_timestep": Key("train.min_sigma", lambda value: number(value) / 1000),
    "max_timestep": Key("train.max_sigma", lambda value: number(value) / 1000),
    "preserve_distribution_shape": Key("train.sigma_limits", {"true": "truncate", "false": None}),
    "num_timestep_buckets": Key("train.timestep_buckets", positive),
    "mixed_precision": Key("train.precision", common.PRECISIONS),
    "gradient_checkpointing": Key("train.checkpointing", common.CHECKPOINTING, "none"),
    "fp8_base": Key("train.fp8", boolean),
    "blocks_to_swap": Key("train.swap_blocks", whole),
    "compile": Key("train.compile", boolean),
    "network_dim": Key("lora.rank", whole, 4),
    "network_alpha": Key("lora.alpha", lambda value: number(value) or None, 1),
    "network_dropout": Key("lora.dropout", number),
    "scale_weight_norms": Key("lora.max_norm", lambda value: number(value) or None),
    "network_weights": Key("lora.path", path),
    "network_args.loraplus_lr_ratio": Key("lora.plus_ratio", number),
    "network_args.rank_dropout": Key("lora.rank_dropout", number),
    "network_args.module_dropout": Key("lora.module_dropout", number),
    "network_args.algo": Key("lora.method", {"lora": None, "locon": None, "lokr": "lokr", "loha": "loha"}),
    "network_args.factor": Key("lora.factor", positive),
    "ddp_timeout": Key("parallel.timeout_minutes", positive),
    "max_data_loader_n_workers": Key("cache.workers", whole),
    "vae_dtype": Key("cache.vae_dtype", common.DTYPES),
    "sample_prompts": Key("validation.prompts_file", path),
    "sample_at_first": Key("validation.at_start", boolean),
    "save_precision": Key("lora.export_dtype", common.DTYPES),
    "sample_every_n_steps": Key("validation.every", positive),
    "sample_every_n_epochs": Key("validation.every", _epochs),
}
_SHIFT = {"discrete_flow_shift": Key("train.shift", number, 1)}
_SCALE = {"sigmoid_scale": Key("train.logit_std", number)}
_LOGSNR = {"logit_mean": Key("train.logsnr_mean", number), "logit_std": Key("train.logsnr_std", number)}
_SAMPLERS: dict[str, tuple[str, dict[str, Key]]] = {
    "sigma": ("uniform", {}),
    "uniform": ("uniform", {}),
    "sigmoid": ("lognorm", _SCALE),
    "shift": ("lognorm", _SHIFT | _SCALE),
    "logsnr": ("logsnr", _LOGSNR),
    **{name: (name, _SCALE) for name in ("flux_shift", "flux2_shift", "qwen_shift", "krea2_shift")},
    "ideogram4_shift": ("ideogram4_shift", {}),
    **{name: (name, _SCALE | _LOGSNR) for name in ("qinglong_flux", "qinglong_qwen")},
}
"""For each `--timestep_sampling`, our `train.timesteps` and the options that it reads."""
_SCHEMES: dict[str, tuple[str, dict[str, Key]]] = {
    "logit_normal": (
        "lognorm",
        {"logit_mean": Key("train.logit_mean", lambda mean: -number(mean)), "logit_std": _SCALE["sigmoid_scale"]},
    ),
    "mode": ("mode", {"mode_scale": Key("train.mode_scale", number)}),
}
"""Likewise for each `--weighting_scheme` that draws the levels under `sigma`."""
_UNSPOKEN: dict[str, dict[str, Any]] = {
    "": {"train.caption_dropout": 0, "cache.latents": "mean", "lora.export": "comfyui"},
    "hunyuan15": {"model.scale_first_frame": False},
    "kandinsky5": {
        "model.text_tokens": 512,
        "model.repeat_prompt": True,
        "model.frame_input": "channels",
        "lora.targets": ["*_attention.*", "feed_forward.*"],
    },
}
"""What musubi-tuner does without an option for it, for every model and for single families."""
_FAMILIES = {"wan": r"wan|\d(\.3)?B\b", "hunyuan15": "hv_1_5", "kandinsky5": "kandinsky|k5-"}
"""What a family's script, network module or task has in its name."""
_RELEASES = {
    r"wan t2v-1\.3b": "wan2.1-1.3b",
    "wan (t2[vi]-14b)?": "wan2.1-14b",
    "wan i2v-14b": "wan2.1-i2v",
    "wan flf2v-14b": "wan2.1-flf2v",
    "wan t2v-a14b": "wan2.2",
    "wan i2v-a14b": "wan2.2-i2v",
    "hunyuan15 i2v": "hunyuan1.5-i2v",
    "kandinsky5 k5-pro-.*": "kandinsky5-pro",
}
"""The release for a family and its `--task`."""
_REASONS = {
    common.AUTOMATIC: "sdpa flash_attn flash3 sage_attn xformers split_attn persistent_data_loader_workers compile_* "
    "dynamo_* cuda_* ddp_* use_pinned_memory_for_block_swap block_swap_* offload_* img_in_txt_in_offloading fp8_t5 "
    "fp8_vl vae_cache_cpu disable_numpy_memmap num_cpu_threads_per_process save_state "
    "save_state_on_train_end skip_existing keep_cache dit_dtype multi_gpu",
    common.LOGS: "log_* logging_dir wandb_*",
    common.UPLOADS: "huggingface_* *_huggingface async_upload",
    common.EXPORTS: "metadata_* no_metadata training_comment",
    "train.keep counts the checkpoints to keep": "save_last_n_*",
    "its saved state cannot be read, so give its LoRA file as lora.path": "resume",
    "musubi-tuner does not read it with this sampler": "discrete_flow_shift sigmoid_scale logit_* mode_scale",
    "to stack a LoRA in previews, use validation.loras": "base_weights*",
}
_SCRIPT = re.compile(r"(\w+_(train|cache)\w*)(\.py)?$")


def translate(job: Job) -> Translation:
    result = Translation()
    script, given = _gather(job, result)
    options = Options(given, result, job.config or job.script, "--")
    result.ranks = job.ranks or options.take("num_processes", positive) or options.take("nproc_per_node", positive) or 1
    options.carry(_FILES | _KEYS)
    if job.data:
        if result.values.get("data.source") != job.data:
            result.drop("data.source", f"{job.data} takes its place")
        result.set("data.source", job.data, "")
    if "data.source" not in result.values:
        raise InputError("The job has no --dataset_config; add it, or name a folder of clips before the job.")
    if name := options.take("output_name", text):
        result.set("output", result.values.get("output", Path("runs")) / name, "--output_dir and --output_name")
    for step in (_data, _noise, _optimizer, _adapter):
        step(options, result)
    _model(script, options, result)
    if options.take("gradient_checkpointing_cpu_offload", boolean):
        result.set("train.checkpointing", "offload", "--gradient_checkpointing_cpu_offload")
    if result.values.get("train.fp8"):
        options.take("fp8_scaled", boolean)  # ours always is
    if given.get("log_with") in ("wandb", "all"):
        options.take("log_with", text)
        result.set("train.wandb_project", options.take("log_tracker_name", text, "network_train"), "--log_with")
    options.close(_REASONS)
    return result


def _gather(job: Job, result: Translation) -> tuple[str, dict[str, Any]]:
    """The training script's name, and its options: those of its TOML, and over them those of its command line."""
    training: list[tuple[str, dict[str, Any], list[str]]] = []
    caching: dict[str, Any] = {}
    for words in job.commands:
        place = next((n for n, word in enumerate(words) if _SCRIPT.search(word) and _is_script(word)), None)
        if place is None:
            training += [("", {}, words)] if words[0].startswith("--") else []
        elif "_cache" in (script := _SCRIPT.findall(words[place])[0][0]):
            caching |= shell.flags(words[place:])
        else:
            training.append((script, shell.flags(words[:place]), words[place:]))
    if not training and job.commands:
        raise InputError(
            f"{job.script or ' '.join(job.commands[0])[:200]} is no file of musubi-tuner's options, and runs none of "
            "its training scripts; give the command that has *_train_network.py."
        )
    if len(training) > 1:
        result.notes.append(f"Only the first of {len(training)} training commands is read; give each by itself.")
    script, launcher, words = training[0] if training else ("", {}, [])
    if unset := shell.unset_variables(words):
        result.notes.append(f"The command does not set {', '.join(unset)}; write the values in the recipe.")
    if launcher.pop("config_file", None):
        result.leave("accelerate's --config_file", "give --ranks if it starts several processes")
    given = shell.flags(words)
    if named := Options(given, result, job.script, "--").take("config_file", lambda name: path(_as_toml(name))):
        job.config = job.config or named
        del given["config_file"]
    stored: dict[str, Any] = {}
    for name, value in (read_toml(job.config) if job.config else {}).items():
        stored |= value if isinstance(value, dict) else {name: value}  # it ignores the names of sections
    for name in [name for name in caching if name not in (*_FILES, "vae_dtype", "nabla_resize")]:
        del caching[name]
        result.leave(f"--{name}", "training fills the cache itself")
    given = caching | launcher | stored | given
    for name in given.keys() & {"network_args", "optimizer_args", "lr_scheduler_args"}:
        pairs = given[name] if isinstance(given[name], list) else [given[name]]
        given[name] = {key: value for key, _, value in (str(pair).partition("=") for pair in pairs)}
    return script, given


def _is_script(word: str) -> bool:
    """Whether a word names a script, as a file or as a module, and not a folder such as `my_training`."""
    return word.endswith(".py") or word.startswith("musubi_tuner.")


def _as_toml(name: Any) -> str:
    return text(name).removesuffix(".toml") + ".toml"


def _data(options: Options, result: Translation) -> None:
    """Set the batch and the frame rate, which the dataset config has a say in."""
    config, sizes = Path(result.values["data.source"]), {1}
    if is_config(config):
        data_sets = read_config(config)
        sizes = {each.batch_size or 1 for each in data_sets}
        if not any(each.source_fps for each in data_sets):
            result.set("data.fps", "source", "musubi-tuner's default")
        if any(each.cache_directory for each in data_sets):
            result.leave("cache_directory", "`kinoloom cache import` reads its files")
    if len(sizes) > 1:
        result.notes.append(f"All data has one batch size here, so the data sets' least, {min(sizes)}, is taken.")
    set_batch(result, min(sizes), options.take("gradient_accumulation_steps", positive) or 1, result.ranks)


def _noise(options: Options, result: Translation) -> None:
    sampler = options.take("timestep_sampling", {name: name for name in _SAMPLERS}, "sigma")
    timesteps, keys = _SAMPLERS[sampler]
    if sampler == "sigma":
        timesteps, keys = _SCHEMES.get(str(options.given.get("weighting_scheme")), (timesteps, keys))
        result.set("train.sigma_levels", 1000, "--timestep_sampling sigma")
        low, high = result.values.pop("train.min_sigma", None), result.values.pop("train.max_sigma", None)
        for key, limit, option in (("train.max_sigma", low, "--min"), ("train.min_sigma", high, "--max")):
            if limit is not None:  # under this sampler the limits count from the noisy end
                result.set(key, round(1 - limit, 6), f"{option}_timestep, which `sigma` counts from the noisy end")
    else:
        result.set("train.timestep_offset", 1, "musubi-tuner's default")
    result.set("train.timesteps", timesteps, f"--timestep_sampling {sampler}")
    options.carry(keys)
    if timesteps in ("uniform", "lognorm", "mode") and "train.shift" not in result.values:
        result.set("train.shift", 1, f"`{sampler}` is not shifted")


def _optimizer(options: Options, result: Translation) -> None:
    values = result.values
    options.carry(optimizer_keys("optimizer_args", values["train.optimizer"]))
    if "train.epochs" in values:
        result.drop("train.steps", "--max_train_epochs takes its place")
    if "train.save_every_epochs" in values:
        result.drop("train.save_every", "--save_every_n_epochs takes its place")
    if isinstance(share := values["train.warmup_steps"], float):  # of the whole run
        epochs = values.get("train.epochs")
        values["train.warmup_steps"] = Epochs(share * epochs) if epochs else int(share * values["train.steps"])
    if decays := values.get("train.schedule", "constant") != "constant":
        _decay(str(options.given["lr_scheduler"]).lower(), options, result)
    if decays or share:
        result.set("train.warmup_from_zero", True, "musubi-tuner's default")


def _decay(schedule: str, options: Options, result: Translation) -> None:
    values = result.values
    options.carry(_SCHEDULE_KEYS.get(schedule, {}))
    floor = options.take("lr_scheduler_min_lr_ratio", number, _FLOORS[schedule]) if schedule in _FLOORS else 0
    if schedule == "polynomial":  # which ends at a rate of 1e-7
        floor = 1e-7 / max(values["train.learning_rate"], 1e-7)
    if schedule != "inverse_sqrt":
        result.set("train.final_rate_share", floor, "where --lr_scheduler ends")
    if schedule in ("warmup_stable_decay", "rex") and values["train.warmup_steps"]:
        result.set("train.first_rate_share", floor, "where --lr_scheduler starts")
    if schedule == "warmup_stable_decay" and (steps := values.get("train.steps")):
        decay = options.take("lr_decay_steps", number, 0)
        stable = steps - values["train.warmup_steps"] - (int(decay * steps) if isinstance(decay, float) else decay)
        result.set("train.stable_steps", max(stable, 0), "--lr_decay_steps")


def _adapter(options: Options, result: Translation) -> None:
    if method := re.search("lokr|loha", options.take("network_module", text, "")):
        result.set("lora.method", method[0], "--network_module")
    if result.values.get("lora.dropout"):
        result.set("lora.dropout_on", "hidden", "musubi-tuner's default")
    if "lora.path" in result.values and options.take("dim_from_weights", boolean):
        for key in ("lora.rank", "lora.alpha"):
            result.drop(key, "--dim_from_weights takes its place")


def _model(script: str, options: Options, result: Translation) -> None:
    task, module = options.take("task", text, ""), str(options.given.get("network_module", ""))
    family = next((name for name, sign in _FAMILIES.items() if re.search(sign, script or f"{module} {task}")), None)
    if task.upper().endswith("-FC"):
        raise InputError(f"--task {task} is a Fun-Control model, which Kinoloom lacks; choose another of Wan's tasks.")
    named = (release for sign, release in _RELEASES.items() if re.fullmatch(sign, f"{family} {task.lower()}"))
    result.model = next(named, family)
    for key, value in (_UNSPOKEN[""] | _UNSPOKEN.get(family or "none", {})).items():
        result.set(key, value, "musubi-tuner's default")
    if family == "kandinsky5" and "v-" in task:
        result.set("model.rope_scale", 3.16 if task.endswith("-hd") else 2, "--task")
    if "flf2v" in task or ("i2v" in task and options.take("i2v_mode", text) == "first_last"):
        result.set("data.tasks", {"key_frames_to_v": 1}, "--task")
    elif "i2v" in task:
        result.set("data.tasks", {"i2v": 1}, "--task")
    if high := options.take("dit_high_noise", weights):
        if low := result.values.get("model.transformer"):
            result.set("model.transformer_2", low, "--dit")
        result.set("model.transformer", high, "--dit_high_noise")
        result.set("lora.shared", True, "musubi-tuner's default")
    elif "a14b" in task.lower() and "model.transformer" in result.values:
        train_one_expert(result)


TRAINER = Trainer(
    "musubi-tuner",
    r"^[ \t]*(dataset_config|network_module|dit|max_train_(epochs|steps)|optimizer_type)\s*=",
    (_FILES, _KEYS, _SHIFT, _SCALE),
    translate,
)
