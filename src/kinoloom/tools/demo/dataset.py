"""The demo's training data, and the recipe that trains on it."""

from pathlib import Path
from typing import Any

import tomli_w

from kinoloom.core.files import write_text
from kinoloom.tools.demo.shapes import FPS, FRAMES, SIDE
from kinoloom.tools.demo.sound import write_events
from kinoloom.tools.demo.tasks import CAMERAS, TASK_TESTS, write_clips, write_manifest, write_rig

_PROMPTS = ("a red square moving left", "a blue circle moving up", "a yellow square moving down")


def write_dataset(folder: Path, clips: int, *, every_task: bool) -> Path:
    """Write the clips, and a recipe for them. Returns the recipe."""
    write_clips(folder / "clips", clips)
    sources = [{"source": "clips", "held_out": 0.05}, *(_other_sources(folder, clips) if every_task else ())]
    if every_task:
        return _write_recipe(folder / "all-tasks.toml", "run-all-tasks", sources, 2400)
    return _write_recipe(folder / "recipe.toml", "run", sources, 800)


def write_sound_dataset(folder: Path, clips: int, *, shuffled: bool) -> Path:
    """`write_dataset`, for the demo with sound."""
    name = "shuffled-sound" if shuffled else "sound"
    write_events(folder / f"clips-{name}", clips, shuffled=shuffled)
    source = {"source": f"clips-{name}", "held_out": 0.05, "audio": True, "tasks": {"t2v": 8, "v2a": 1, "a2v": 1}}
    return _write_recipe(folder / f"{name}.toml", f"run-{name}", [source], 1000)


def _write_recipe(path: Path, output: str, sources: list[dict[str, Any]], steps: int) -> Path:
    recipe = {
        "output": output,
        "model": {"family": "nano"},
        "data": [source | {"resolution": [SIDE, SIDE], "frames": [FRAMES], "fps": FPS} for source in sources],
        "train": {"steps": steps, "schedule": "cosine", "save_every": steps // 8, "keep": 8},
        "validation": {"prompts": _PROMPTS, "every": steps // 4},
    }
    write_text(path, tomli_w.dumps(recipe))
    return path


def _other_sources(folder: Path, clips: int) -> list[dict[str, Any]]:
    """A manifest for each task after text to video, and a rig."""
    sources: list[dict[str, Any]] = []
    for task in list(TASK_TESTS)[1:]:
        write_manifest(folder / f"{task}.jsonl", folder / "clips", clips, task)
        edges = {"controls": ["edge"], "control": {"edge": "medium"}} if task == "control" else {}
        sources.append({"source": f"{task}.jsonl", "tasks": {task: 1}, "held_out": 0.05, **edges})
    write_rig(folder / "rig", clips)
    rig = [{"name": name, "id": number} for number, name in enumerate(CAMERAS)]
    return [*sources, {"source": "rig", "rig": rig, "weight": 2}]
