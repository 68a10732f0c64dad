"""The demo's training data, and the recipe that trains on it."""

from pathlib import Path
from typing import Any

import tomli_w

from kinoloom.core.files import write_text
from kinoloom.tools.demo.shapes import FPS, FRAMES, SIDE
from kinoloom.tools.demo.tasks import CAMERAS, TASK_TESTS, write_clips, write_manifest, write_rig

_PROMPTS = ("a red square moving left", "a blue circle moving up", "a yellow square moving down")


def write_dataset(folder: Path, clips: int, *, every_task: bool) -> Path:
    """Write the clips, and a recipe for them. Returns the recipe."""
    write_clips(folder / "clips", clips)
    sources = [{"source": "clips", "held_out": 0.05}, *(_other_sources(folder, clips) if every_task else ())]
    steps = 2400 if every_task else 800
    recipe = {
        "output": "run-all-tasks" if every_task else "run",
        "model": {"family": "nano"},
        "data": [source | {"resolution": [SIDE, SIDE], "frames": [FRAMES], "fps": FPS} for source in sources],
        "train": {"steps": steps, "schedule": "cosine", "save_every": steps // 8, "keep": 8},
        "validation": {"prompts": _PROMPTS, "every": steps // 4},
    }
    path = folder / ("all-tasks.toml" if every_task else "recipe.toml")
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
