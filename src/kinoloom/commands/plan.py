"""`kinoloom plan`"""

from pathlib import Path
from typing import Any

import numpy as np

from kinoloom.checkpoint.run import Run
from kinoloom.commands.common import family_of, scan_recipe
from kinoloom.data.decode import decode
from kinoloom.data.draws import Draw, Draws, replaced_attempts
from kinoloom.errors import InputError
from kinoloom.media import write_video
from kinoloom.recipe import load_recipe
from kinoloom.workers import Team


def plan(recipe: str | Path, *overrides: str, step: int | None = None, out: str | Path | None = None) -> dict[str, Any]:
    """Show what a step draws. No weights are loaded.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        step: The step to show, counted from 1.
        out: A folder to write the step's samples and their inputs to, as videos.
    """
    settings = load_recipe(recipe, overrides)
    if step is not None and step < 1:
        raise InputError(f"--step is {step}, but steps are counted from 1.")
    family = family_of(settings)
    draws = Draws(scan_recipe(settings, family, Team()), settings.train, settings.seed, family.experts)
    number = step or 1
    attempts = replaced_attempts(Run(Path(settings.output)).damage.read())
    drawn = [draws.at(number, slot, attempts.get((number, slot), 0)) for slot in range(settings.train.batch)]
    for slot, draw in enumerate(drawn if out else ()):
        _write(draw, Path(out or ""), f"{slot:04d}")
    samples = [{"slot": slot, **_describe(draw)} for slot, draw in enumerate(drawn)]
    return {"step": number, "task": drawn[0].example.scene.task, "samples": samples}


def show(result: dict[str, Any]) -> str:
    line = "{slot:>4}  {id}  frames {start}+{frames} at {width}×{height}  sigma {sigma:.3f}  {caption!r}"
    lines = [line.format(**each) + "  (a substitute)" * each["substitute"] for each in result["samples"]]
    return "\n".join([f"Step {result['step']}: {result['task']}", *lines])


def _describe(draw: Draw) -> dict[str, Any]:
    scene, target = draw.example.scene, draw.example.targets[0]
    return {
        "id": draw.example.clip,
        "path": target.stream.location,
        "start": target.frames[0],
        "frames": scene.frames,
        "width": scene.size[0],
        "height": scene.size[1],
        "fps": float(scene.fps),
        "caption": scene.captions[0],
        "conditions": [given.name for given in scene.givens],
        "sigma": draw.sigma,
        "substitute": draw.attempt > 0,
    }


def _write(draw: Draw, folder: Path, stem: str) -> None:
    scene = draw.example.scene
    inputs = {f"{stem}-{given.name}-{given.at}": given.cuts for given in scene.givens}
    for name, cuts in {stem: draw.example.targets, **inputs}.items():
        write_video(folder / f"{name.replace('/', '_')}.mp4", np.concatenate(decode(cuts), axis=2), scene.fps)
