"""Small data sets, recipes and runs for tests of whole commands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import tomli_w

from kinoloom.io.media import write_image, write_video


def frames_of(number, frames=9, size=(32, 32)):
    """A square that crosses a plain background. Each number gives other colours."""
    colours = np.random.default_rng(number).integers(0, 256, (2, 3), np.uint8)
    video = np.broadcast_to(colours[0], (frames, size[1], size[0], 3)).copy()
    for time, frame in enumerate(video):
        frame[8:20, time % 20 : time % 20 + 12] = colours[1]
    return video


def tone(hertz, seconds, rate=16_000):
    return (0.2 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate))[None].astype(np.float32)


def write_clip(path, number, caption=None, frames=9, size=(32, 32), fps=24, hertz=None):
    path = Path(path)
    video = frames_of(number, frames, size)
    sound = {"audio": tone(hertz, frames / fps), "audio_rate": 16_000} if hertz else {}
    write_image(path, video[0]) if frames == 1 else write_video(path, video, fps, **sound)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, "utf-8")
    return path


def write_clips(folder, count=6):
    """Clips whose captions differ in length."""
    for number in range(count):
        write_clip(folder / f"{number}.mp4", number, f'clip "{number}"' + " and more" * (number % 3))
    return folder


def frames_for(family):
    """The length of clips that serve all of a family's tasks: three latent frames, and nine frames at least."""
    return max(2 * family.geometry.temporal + 1, 9)


def write_manifest(folder, count=6, other=(64, 16), *, sound=False, frames=9):
    """Rows that serve every task. Every other row is of another shape. With `sound`, all but every third have some."""
    rows = []
    for number in range(count):
        size = other if number % 2 else (32, 32)
        hertz = 300 + 100 * number if sound and number % 3 < 2 else None
        rows.append(
            {
                "video": write_clip(folder / f"{number}.mp4", number, frames=frames, size=size, hertz=hertz).name,
                "caption": f'clip "{number}"' + " and more" * (number % 3),
                "source_video": write_clip(
                    folder / f"{number}-source.mp4", 100 + number, frames=frames, size=size
                ).name,
                "references": [write_clip(folder / f"{number}-subject.png", 200 + number, frames=1).name],
                "controls": {"depth": f"{number}-source.mp4"},
            }
        )
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def write_recipe(folder, source, *, name="recipe", data=None, **tables):
    """A recipe for a very small nano. `tables` are merged over it."""
    recipe = {
        "output": f"runs/{name}",
        "model": {"family": "nano", "blocks": 2, "heads": 2},
        "data": [{"source": str(source), "resolution": [32, 32], "frames": [9], **(data or {})}],
        "train": {"steps": 4, "batch": 2, "warmup_steps": 2, "save_every": 2},
        "cache": {"workers": 0},
        "sampling": {"steps": 2},
    }
    for key, table in tables.items():
        merge = isinstance(table, dict) and "family" not in table
        recipe[key] = {**recipe.get(key, {}), **table} if merge else table
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.toml").write_text(tomli_w.dumps(recipe), "utf-8")
    return folder / f"{name}.toml"


def metrics(run, *keys):
    """A run's log, or only some keys of each line."""
    lines = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [[line[key] for key in keys] for line in lines] if keys else lines


def command_line(*arguments):
    return [sys.executable, "-m", "kinoloom", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(command_line(*arguments), capture_output=True, text=True, timeout=300, **options)
