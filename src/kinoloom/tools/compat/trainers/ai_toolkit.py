"""ai-toolkit's job file, in YAML or JSON, as the keys of a recipe."""

import re
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.io.documents import read_json, read_yaml
from kinoloom.tools.compat.trainers import common
from kinoloom.tools.compat.trainers.common import Job, Trainer, data_table, optimizer_keys, set_batch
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


def _texts(value: Any) -> list[str]:
    if not isinstance(value, list):
        raise ValueError("a list")
    return list(map(text, value))


_SCHEDULES = {name: ours for name, ours in common.SCHEDULES.items() if name != "linear"}  # its linear one rises
_WARMUP = "train.lr_scheduler_params.num_warmup_steps"
_KEYS = {
    "training_folder": Key("output", path),
    "training_seed": Key("seed", whole),
    "model.name_or_path": Key("model.path", weights),
    "model.vae_path": Key("model.vae", weights),
    "model.compile": Key("train.compile", boolean),
    "train.steps": Key("train.steps", whole, 1000),
    "train.optimizer": Key("train.optimizer", common.OPTIMIZERS | {"prodigy8bit": "prodigy"}, "adamw"),
    "train.lr": Key("train.learning_rate", number, 1e-6),
    "train.unet_lr": Key("train.learning_rate", number),
    "train.lr_scheduler": Key("train.schedule", _SCHEDULES),
    _WARMUP: Key("train.warmup_steps", whole, 0),
    "train.max_grad_norm": Key("train.max_grad_norm", number),
    "train.timestep_type": Key(
        "train.timesteps", {"sigmoid": "lognorm"} | dict.fromkeys(("linear", "weighted", "shift"), "uniform"), "lognorm"
    ),
    "train.dtype": Key("train.precision", common.PRECISIONS),
    "train.gradient_checkpointing": Key("train.checkpointing", common.CHECKPOINTING),
    "save.save_every": Key("train.save_every", positive, 1000),
    "save.max_step_saves_to_keep": Key("train.keep", positive, 5),
}
_NETWORK = {
    "network.type": Key("lora.method", {"lora": None, "dora": "dora", "lokr": "lokr"}),
    "network.linear": Key("lora.rank", whole, 4),
    "network.rank": Key("lora.rank", whole),
    "network.dropout": Key("lora.dropout", number),
    "network.pretrained_lora_path": Key("lora.path", path),
    "save.dtype": Key("lora.export_dtype", common.DTYPES, "float16"),
}
_LOKR = {"network.lokr_factor": Key("lora.factor", positive)}
_SAMPLE = {
    "sample.prompts": Key("validation.prompts", _texts),
    "sample.sample_every": Key("validation.every", positive, 100),
    "sample.num_frames": Key("validation.frames", whole, 1),
    "sample.sample_steps": Key("validation.steps", whole, 20),
    "sample.guidance_scale": Key("validation.guidance", number, 7),
    "train.skip_first_sample": Key("validation.at_start", lambda skips: not boolean(skips)),
    "sample.seed": Key("validation.seed", whole),
    "sample.neg": Key("sampling.negative_prompt", lambda value: text(value) if value else None),
}
_PROMPT = {
    "prompt": Key("prompt", text),
    "ctrl_img": Key("image", path),
    "neg": Key("negative_prompt", text),
    "num_frames": Key("frames", whole),
    "sample_steps": Key("steps", whole),
    "guidance_scale": Key("guidance", number),
    **{name: Key(name, whole) for name in ("width", "height", "seed")},
}
"""The options of one of `sample.samples`, as the keys of one of `validation.prompts`."""
_DATA = {
    "dataset_path": Key("data.source", path),
    "folder_path": Key("data.source", path),
    "num_frames": Key("data.frames", lambda value: [whole(value)], [1]),
    "num_repeats": Key("data.repeats", whole),
    "buckets": Key("data.buckets", boolean),
    "flip_x": Key("data.flip", boolean),
    "is_reg": Key("data.regularisation", boolean),
    "loss_multiplier": Key("data.loss_weight", number),
    "trigger_word": Key("data.trigger", text),
    "default_caption": Key("data.default_caption", text),
    "caption_dropout_rate": Key("data.caption_dropout", number, 0),
}
_SWITCHED = {
    "train.ema_config.use_ema": {"train.ema_config.ema_decay": Key("train.ema", number, 0.999)},
    "train.diff_output_preservation": {
        "train.diff_output_preservation_multiplier": Key("train.output_preservation", number, 1),
        "train.diff_output_preservation_class": Key("train.preservation_class", text),
    },
    "logging.use_wandb": {"logging.project_name": Key("train.wandb_project", text, "ai-toolkit")},
}
"""Options that count only where another is on."""
_ARCHITECTURES = {
    "wan21": "wan2.1",
    "wan21_i2v": "wan2.1-i2v",
    "wan22_14b": "wan2.2",
    "wan22_14b_i2v": "wan2.2-i2v",
    "wan22_5b": "wan2.2-5b",
}
_REASONS = {
    common.AUTOMATIC: "type device model.low_vram model.quantize_te model.qtype_te train.train_unet train.sdp "
    "train.xformers train.attention_backend train.noise_scheduler train.cache_text_embeddings train.force_first_sample "
    "train.switch_boundary_every sample.sampler sample.walk_seed sample.fps sample.sample_start_step "
    "datasets.cache_* datasets.num_workers",
    common.LOGS: "logging.* log_dir performance_log_every sqlite_db_path",
    common.UPLOADS: "save.push_to_hub save.hf_*",
    common.EXPORTS: "save.dtype save.save_format meta meta.*",
    "`kinoloom plan` chooses train.swap_blocks": "model.layer_offloading* model.auto_memory",
    "captions are trained on, though the text encoder is unloaded": "train.unload_text_encoder",
    "ai-toolkit takes the rank for a video model's alpha, as the recipe does": "network.linear_alpha network.alpha",
    "the option that turns it on is off": " ".join(name for keys in _SWITCHED.values() for name in keys),
    "sampling is off": "sample.*",
}
_DEFAULT = "ai-toolkit's default"


def translate(job: Job) -> Translation:
    file, result = job.config_among_words(".yaml", ".yml", ".json"), Translation(ranks=job.ranks or 1)
    name, process = _process(file, result)
    options = Options(process, result, file)
    options.carry(_KEYS)
    result.set("output", result.values.get("output", Path("output")) / name, "training_folder and name")
    for switch, keys in _SWITCHED.items():
        if options.take(switch, boolean):
            options.carry(keys)
    for step in (_model, _training, _network, _samples):
        step(options, result)
    _datasets(options, result)
    job.replace_source(result)
    options.close(_REASONS)
    return result


def _process(file: Path, result: Translation) -> tuple[str, dict[str, Any]]:
    """The job's name, and its first process."""
    document = read_json(file, str(file)) if file.suffix.lower() == ".json" else read_yaml(file)
    outer = Options(document if isinstance(document, dict) else {}, result, file)
    if not (processes := outer.take("config.process", tables)):
        raise InputError(
            f"{file} has no config.process, so it is not ai-toolkit's job; name the file that run.py takes."
        )
    if len(processes) > 1:
        result.notes.append(f"Only the first of {len(processes)} processes is read; give each a file of its own.")
    outer.take("job", text)
    name = outer.take("config.name", text, file.stem)
    outer.close(_REASONS)
    return name, processes[0]


def _model(options: Options, result: Translation) -> None:
    result.model = options.take("model.arch", lambda arch: _ARCHITECTURES.get(text(arch).partition(":")[0].lower()))
    if result.model in ("wan2.2", "wan2.2-i2v"):
        high, low = (options.take(f"model.model_kwargs.train_{each}_noise", boolean, True) for each in ("high", "low"))
        if high and low:
            result.set("train.high_noise_share", 0.5, "ai-toolkit trains the experts in turn")
        else:
            result.set("model.trains", "high" if high else "low", "model.model_kwargs")
    if options.take("model.quantize", boolean):
        kind, _, adapter = options.take("model.qtype", text, "qfloat8").partition("|")
        result.set(
            "train.nf4" if re.search("[2-4]$", kind) else "train.fp8", True, f"the nearest to model.qtype {kind}"
        )
        if adapter:
            result.leave("the adapter in model.qtype", "it mends only ai-toolkit's own rounding")


def _training(options: Options, result: Translation) -> None:
    values = result.values
    result.set("train.epsilon", 1e-6, _DEFAULT)
    options.carry(optimizer_keys("train.optimizer_params", values["train.optimizer"]))
    if values["train.optimizer"] == "prodigy" and values["train.learning_rate"] < 0.1:
        result.set("train.learning_rate", 1, "ai-toolkit raises Prodigy's train.lr to 1")
    if values.get("train.schedule", "constant") != "constant":
        result.set("train.final_rate_share", 0, _DEFAULT)
    if options.given.get("train.lr_scheduler") == "constant_with_warmup":
        result.set("train.warmup_steps", options.take(_WARMUP, whole, 1000), _WARMUP)
    kind = str(options.given.get("train.timestep_type")).lower()
    shift = 5 if result.model and result.model.startswith("wan2.2") else 3
    result.set("train.shift", shift if kind == "shift" else 1, "by train.timestep_type")
    if kind == "weighted":
        result.leave("the loss weights of train.timestep_type weighted", "see train.loss_weighting")
    accumulation = options.take("train.gradient_accumulation", positive) or 1
    if (within := options.take("train.gradient_accumulation_steps", positive) or 1) > 1:
        values["train.steps"] = -(-values["train.steps"] // within)
        result.notes.append(f"train.steps is divided by {within}, as a step here is an optimizer step.")
    set_batch(result, options.take("train.batch_size", positive) or 1, accumulation * within, result.ranks)


def _network(options: Options, result: Translation) -> None:
    if not any(name.startswith("network.") for name in options.given):
        return
    options.carry(_NETWORK)
    result.set("lora.export", "comfyui", _DEFAULT)
    if result.values.get("lora.method") == "lokr":
        options.carry(_LOKR)
    if result.values.get("lora.dropout"):
        result.set("lora.dropout_on", "hidden", _DEFAULT)
    for name in ("network.linear_alpha", "network.alpha"):
        if options.given.get(name) == result.values["lora.rank"]:
            options.carry({name: Key("lora.alpha", number)})


def _samples(options: Options, result: Translation) -> None:
    if options.take("train.disable_sampling", boolean):
        return
    options.carry(_SAMPLE)
    size = [options.take(f"sample.{side}", whole, 512) for side in ("width", "height")]
    result.set("validation.size", size, "sample.width and sample.height")
    prompts: list[Any] = []
    for sample in options.take("sample.samples", tables, []):
        own = Options({"sample.samples": sample}, result, options.file)
        values = {key.name: own.take(f"sample.samples.{name}", key.read) for name, key in _PROMPT.items()}
        prompts.append({name: value for name, value in values.items() if value is not None})
        own.close({})
    if prompts:
        result.drop("validation.prompts", "sample.samples takes its place")
        result.set("validation.prompts", prompts, "sample.samples")


def _datasets(options: Options, result: Translation) -> None:
    """Write a `[[data]]` table for each data set at each of its resolutions."""
    trigger, reg_weight = options.take("trigger_word", text), options.take("train.reg_weight", number, 1)
    values, kinds = result.values, dict[str, bool]()
    for given in options.take("datasets", tables, []):
        data = Options(given, result, options.file, "datasets.")
        for side in data.take("resolution", numbers, [512]):
            data.carry(_DATA, table := data_table(len(kinds)))
            if f"{table}.source" not in values:
                raise InputError(f"{options.file}: a data set has no folder_path; add it.")
            kinds[table] = values.get(f"{table}.regularisation", False)
            result.set(f"{table}.resolution", [side, side], "datasets.resolution")
            result.set(f"{table}.upscale", False, _DEFAULT)
            if kinds[table] and reg_weight != 1:
                result.set(
                    f"{table}.loss_weight", reg_weight * values.get(f"{table}.loss_weight", 1), "train.reg_weight"
                )
            if trigger and not kinds[table] and f"{table}.trigger" not in values:
                result.set(f"{table}.trigger", trigger, "trigger_word")
            _windows(data, table, result)
        data.take("caption_ext", dict.fromkeys(("txt", ".txt", "caption", ".caption")))
        data.close({reason: names.replace("datasets.", "") for reason, names in _REASONS.items()})
    if not kinds:
        raise InputError(f"{options.file} has no datasets, so it trains on no clips; name a training job.")
    if len(set(kinds.values())) > 1:
        for table, kind in kinds.items():
            share = round(0.5 / list(kinds.values()).count(kind), 4)
            result.set(f"{table}.weight", share, "ai-toolkit gives regularisation every other step")


def _windows(data: Options, table: str, result: Translation) -> None:
    is_video = result.values[f"{table}.frames"] != [1]
    result.set(f"{table}.windows", "random" if is_video else "head", "one window of each clip in an epoch")
    if is_video and data.take("shrink_video_to_frames", boolean, True):
        result.leave("datasets.shrink_video_to_frames", "a window keeps its speed, and is not spread over its clip")
    elif is_video:
        data.carry({"fps": Key("data.fps", number)}, table)
    if data.take("do_i2v", boolean) or (result.model or "").endswith("i2v"):
        result.set(f"{table}.tasks", {"i2v": 1}, "datasets.do_i2v or model.arch")


TRAINER = Trainer(
    "ai-toolkit",
    r"""^[ \t]*job\s*:|["']process["']\s*:""",
    (_KEYS, _NETWORK, _LOKR, _SAMPLE, _DATA, *_SWITCHED.values()),
    translate,
)
