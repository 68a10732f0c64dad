"""Whole jobs on hollow weights of the released sizes, within the memory of a 24 GB machine that has no GPU."""

import json
import shutil

import pytest

from kinoloom.io.media import read_video
from tests.real_size import releases
from tests.real_size.watching import watch
from tests.support import metrics, run_command, write_clip, write_recipe

pytestmark = pytest.mark.real_size

JOB_BYTES, EXPORT_BYTES = 20e9, 4e9
FRAMES, SIZE = 5, (32, 32)
BLOCKS = {"wan-14b-files": 40, "wan-a14b-files": 80, "hunyuan15": 54}


@pytest.fixture(scope="module", params=BLOCKS)
def job(request, tmp_path_factory):
    """A rank-32 LoRA, taken from one clip to an export: its folder, each phase's usage, and what `plan` said."""
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "clips").mkdir()
    write_clip(folder / "clips/0.mp4", 0, "a square", frames=9, size=SIZE)
    recipe = write_recipe(
        folder,
        folder / "clips",
        data={"frames": [FRAMES]},
        model=releases.make(request.param, folder / "model"),
        lora={"rank": 32},
        train={"steps": 1, "batch": 1, "warmup_steps": 0, "swap_blocks": BLOCKS[request.param]},
        sampling={"steps": 1, "guidance": 1.0},
        validation={"prompts": ["a circle"]},
    )
    planned = run_command("plan", recipe, "--json")
    run, usages = folder / "runs/recipe", {}

    def training_phases():
        """A step's checkpoint is written while validation runs."""
        stepped = (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size
        saved = any(run.glob("checkpoints/step-*/checkpoint.json"))
        return [phase for phase, going in (("train", not saved), ("validation", stepped)) if going]

    commands = {
        "cache": [recipe],
        "train": [recipe],
        "sample": [run, "--prompt", "a star", "--out", folder / "sample.mp4"],
        "export": [run, "--format", "comfyui", "--out", folder / "export"],
    }
    for command, arguments in commands.items():
        phases = training_phases if command == "train" else [command].copy
        found = watch([command, *arguments], phases, folder / f"{command}.log", JOB_BYTES)
        for name, usage in found.items():
            print(f"\n{request.param}, {name}: {usage.peak_bytes / 1e9:.2f} GB, {usage.seconds:.0f} s", end=" ")
        usages |= found
    yield folder, usages, planned
    shutil.rmtree(run / "checkpoints")  # gigabytes, which pytest would keep
    shutil.rmtree(folder / "export")


def test_the_job_leaves_a_step_its_videos_and_a_lora(job):
    folder, _, _ = job
    assert metrics(folder / "runs/recipe", "step") == [[1]]
    before, after = folder.glob("runs/recipe/samples/**/*.mp4")
    for video in before, after, folder / "sample.mp4":
        assert read_video(video).shape == (FRAMES, SIZE[1], SIZE[0], 3)
    assert sum(file.stat().st_size for file in folder.glob("export/*.safetensors")) > 100e6


def test_a_lora_is_exported_without_its_base_in_memory(job):
    assert job[1]["export"].peak_bytes < EXPORT_BYTES


@pytest.mark.parametrize("phase", ["cache", "train", "validation", "sample", "export"])
def test_the_host_forecast_is_within_15_percent(job, phase):
    _, usages, planned = job
    assert planned.returncode == 0, planned.stderr
    forecast = json.loads(planned.stdout)["phases"][phase]["host_bytes"]
    print(f"\n{phase}: the forecast is {forecast / usages[phase].peak_bytes:.0%} of the peak", end=" ")
    assert forecast == pytest.approx(usages[phase].peak_bytes, rel=0.15)
