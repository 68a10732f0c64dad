"""A whole LoRA job beside musubi-tuner's: `python -m benchmarks.whole_job [ROW] --checkout FOLDER`.

Each goes from a folder of 40 captioned clips to its first step, and on to a file for ComfyUI, by its own commands. Both
read the same files of random weights, and have the same shapes, rank of 32, precision, AdamW and steps. The rows are:

cpu: Wan and HunyuanVideo-1.5 with every part reduced, in float32 on one thread.
wan, hunyuan: Wan 2.1 14B or HunyuanVideo-1.5 at released size, on a GPU of 80 GB. Its files take 40 GB of TMPDIR.

The checkout may be given in MUSUBI_TUNER, and the Python of its own environment in MUSUBI_PYTHON. Without --rounds, a
CPU takes three and a GPU one.
"""

import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from safetensors.torch import load_file

from benchmarks import job_files, musubi_script
from benchmarks.common import spread
from benchmarks.musubi import arguments_with_checkout, parse_with_checkout
from benchmarks.processes import Cost, gpu_watched, run_all
from kinoloom.core.geometry import Size

RANK, LEARNING_RATE = 32, 1e-4
_FPS = {"wan": 16, "hunyuan15": 24}


@dataclass(frozen=True)
class Job:
    family: str
    size: Size
    frames: int
    steps: int
    on_gpu: bool

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.on_gpu else "float32"


ROWS = {
    "cpu": [Job(family, (112, 64), 17, 40, on_gpu=False) for family in _FPS],
    "wan": [Job("wan", (832, 480), 33, 10, on_gpu=True)],
    "hunyuan": [Job("hunyuan15", (848, 480), 17, 10, on_gpu=True)],
}


@dataclass(frozen=True)
class Program:
    """One trainer's way through a job, in a folder that holds its configuration."""

    commands: Sequence[Sequence[object]]
    environment: Mapping[str, str]
    has_stepped: Callable[[], bool]
    lora: Path


def ours(job: Job, inputs: Path, files: Mapping[str, Path], folder: Path, options: Namespace) -> Program:
    """Every key that is not set to match musubi-tuner has its default."""
    paths = {**files, "tokenizer": inputs / "hub" / job_files.TOKENIZERS[job.family]}
    train = {"steps": job.steps, "batch": 1, "optimizer": "adamw", "learning_rate": LEARNING_RATE}
    recipe = {
        "output": "run",
        "model": {"family": job.family, "vae_tile": 0} | {key: str(path) for key, path in paths.items()},
        "lora": {"rank": RANK, "export": "comfyui"},
        "train": train | {"warmup_steps": 0, "caption_dropout": 0},
        "cache": {"dtype": job.dtype},
        "data": [{"source": str(inputs / "clips"), "resolution": job.size, "frames": [job.frames], "buckets": False}],
    }
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    log = folder / "run/metrics.jsonl"
    return Program(
        [[sys.executable, "-m", "kinoloom", "train", "recipe.toml"]],
        {},
        lambda: log.exists() and log.stat().st_size > 0,
        folder / f"run/loras/run-{job.steps}.safetensors",
    )


def theirs(job: Job, inputs: Path, files: Mapping[str, Path], folder: Path, options: Namespace) -> Program:
    """Its fastest settings: no launcher, no loader's workers, no tiles, and checkpointing only where it must."""
    dataset = {"video_directory": str(inputs / "clips"), "cache_directory": "cache", "target_frames": [job.frames]}
    general = {"resolution": job.size, "caption_extension": ".txt", "batch_size": 1, "enable_bucket": False}
    (folder / "data.toml").write_text(tomli_w.dumps({"general": general, "datasets": [dataset]}))
    for owner in (inputs / "hub").iterdir():
        (folder / owner.name).symlink_to(owner)
    data: dict[str, Any] = {"dataset_config": "data.toml"}
    latents = data | {"vae": files["vae"], "vae_dtype": job.dtype}
    training = data | {
        "dit": files["transformer"],
        options.attention: True,
        "split_attn": True,
        "mixed_precision": "bf16" if job.on_gpu else "no",
        "gradient_checkpointing": job.on_gpu,
        "max_data_loader_n_workers": 0,
        "network_dim": RANK,
        "network_alpha": RANK,
        "optimizer_type": "adamw",
        "learning_rate": LEARNING_RATE,
        "timestep_sampling": "shift",
        "max_train_steps": job.steps,
        "output_dir": ".",
    }
    if job.family == "wan":  # ComfyUI reads its LoRA for Wan as it is
        training |= {"task": "t2v-14B", "network_module": "networks.lora_wan", "output_name": "comfyui"}
        scripts = [
            ["wan_cache_latents", *_flags(latents)],
            ["wan_cache_text_encoder_outputs", *_flags(data | {"t5": files["text_encoder"]})],
            ["wan_train_network", *_flags(training)],
        ]
    else:
        text = data | {"text_encoder": files["text_encoder"], "byt5": files["text_encoder_2"]}
        training |= {"dit_dtype": job.dtype, "network_module": "networks.lora_hv_1_5", "output_name": "lora"}
        scripts = [
            ["hv_1_5_cache_latents", *_flags(latents | {"vae_sample_size": 0})],
            ["hv_1_5_cache_text_encoder_outputs", *_flags(text)],
            ["hv_1_5_train_network", *_flags(training)],
            ["networks.convert_hunyuan_video_1_5_lora_to_comfy", "lora.safetensors", "comfyui.safetensors"],
        ]
    search = [str(options.checkout.resolve() / "src"), os.environ.get("PYTHONPATH")]
    launch = [options.python, "-P", musubi_script.__file__, *([] if job.on_gpu else ["--reduced"])]
    return Program(
        [[*launch, *script] for script in scripts],
        {"PYTHONPATH": os.pathsep.join(filter(None, search))},
        lambda: b"avr_loss=" in (folder / "output.txt").read_bytes(),
        folder / "comfyui.safetensors",
    )


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in values.items() if value is not False]


PROGRAMS = {"Kinoloom": ours, "musubi-tuner": theirs}


def measure(program: Program, job: Job, folder: Path) -> dict[str, float]:
    """Run a program, and check that it has trained a LoRA."""
    environment = {} if job.on_gpu else {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with gpu_watched() if job.on_gpu else nullcontext([]) as gpu_bytes:
        cost = run_all(program.commands, folder, {**environment, **program.environment}, program.has_stepped)
    ups = [each for name, each in load_file(program.lora).items() if name.endswith(("up.weight", "_B.weight"))]
    if not (any(each.any() for each in ups) and all(each.isfinite().all() for each in ups)):
        raise SystemExit(f"{program.lora.name} holds no trained LoRA.")
    print(f"  {len(ups)} layers; CPU seconds by command: {[round(x.cpu, 1) for x in cost.commands]}", flush=True)
    return figures(cost) | ({"Peak of the GPU, GB": max(gpu_bytes) / 1e9} if job.on_gpu else {})


def figures(cost: Cost) -> dict[str, float]:
    if not cost.milestone:
        raise SystemExit("The first step was not seen.")
    return {
        "To the first step, seconds": cost.milestone.wall,
        "To the first step, CPU seconds": cost.milestone.cpu,
        "To the file for ComfyUI, seconds": cost.total.wall,
        "To the file for ComfyUI, CPU seconds": cost.total.cpu,
        "Peak of the host, GB": cost.host_bytes / 1e9,
    }


def compare(job: Job, inputs: Path, options: Namespace) -> None:
    print(f"\n{job}", flush=True)
    job_files.write_clips(inputs / "clips", job.frames, _FPS[job.family])
    job_files.write_tokenizers(inputs / "hub", job.family, reduced=not job.on_gpu)
    files = job_files.write_model(inputs, job.family, reduced=not job.on_gpu)
    os.sync()  # or the first to run would compete with the writing
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in PROGRAMS}
    for _ in range(options.rounds or (1 if job.on_gpu else 3)):
        for name, program in PROGRAMS.items():
            print(name, end=":", flush=True)
            with tempfile.TemporaryDirectory() as place:
                folder = Path(place)
                rounds[name].append(measure(program(job, inputs, files, folder, options), job, folder))
    print(f"\n{'':40}{'Kinoloom':24}{'musubi-tuner':24}Its ÷ ours")
    for figure in rounds["Kinoloom"][0]:
        own, its = ([each[figure] for each in rounds[name]] for name in PROGRAMS)
        ratios = [over / under for over, under in zip(its, own, strict=True)]
        print(f"{figure:40}{spread(own):24}{spread(its):24}{spread(ratios)}", flush=True)


def main() -> None:
    parser = arguments_with_checkout(__doc__, ROWS, rounds=0)
    python = os.environ.get("MUSUBI_PYTHON") or sys.executable
    parser.add_argument("--python", type=os.path.abspath, default=python, help="the path of its environment's Python")
    parser.add_argument("--attention", default="sdpa", help="its flag for attention, such as flash_attn or flash3")
    options = parse_with_checkout(parser)
    for job in ROWS[options.row]:
        with tempfile.TemporaryDirectory() as inputs:
            compare(job, Path(inputs), options)


if __name__ == "__main__":
    main()
