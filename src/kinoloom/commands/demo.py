"""`kinoloom demo`"""

from pathlib import Path
from typing import Any, Literal

import tomli_w

from kinoloom.commands.train import train
from kinoloom.console import say
from kinoloom.demo.shapes import FPS, FRAMES, SIDE
from kinoloom.demo.trials import CAMERAS, TRIALS, Case, write_clips, write_manifest, write_rig
from kinoloom.evaluation.results import write_results
from kinoloom.files import write_text
from kinoloom.report.run import write_run_report
from kinoloom.runs.trained import Trained
from kinoloom.sampling.shape import Shape

_STEPS = {"t2v": 800, "all": 2400}


def run_demo(
    *overrides: str,
    out: str | Path = "demo",
    tasks: Literal["t2v", "all"] = "t2v",
    clips: int = 512,
    samples: int = 64,
) -> dict[str, Any]:
    """Make clips of moving shapes, train nano on them, and judge its videos from their pixels.

    Args:
        overrides: Changes to the demo's recipe, as key=value.
        out: The folder for the clips, the recipe and the run.
        tasks: Text to video alone, or every task and a rig of two cameras.
        clips: How many clips to train on.
        samples: How many videos to judge for each test.
    """
    folder = Path(out)
    say(f"Writing clips to {folder / 'clips'}")
    recipe = folder / ("recipe.toml" if tasks == "t2v" else "all-tasks.toml")
    write_text(recipe, tomli_w.dumps(_recipe(folder.absolute(), tasks, clips)))
    trained = Trained.open(train(recipe, *overrides))
    run, saved = trained.run, trained.run.checkpoints.steps()

    from kinoloom.demo.exam import Exam
    from kinoloom.parallel.world import join

    cases = [Case.draw(folder.absolute() / "unseen", number) for number in range(samples)]
    shape, place = Shape((SIDE, SIDE), FRAMES, trained.shape.fps), run.folder / "eval" / "demo"
    cells: list[dict[str, Any]] = []
    with join(trained.recipe.parallel) as world:
        for step in sorted({0, saved[0], saved[(len(saved) - 1) // 2], saved[-1]}) if tasks == "t2v" else saved[-1:]:
            say(f"Judging step {step}")
            sampler = Trained.open(run.folder, step=step).sampler(world, trained.recipe.sampling)
            exam = Exam(sampler, world, shape, cases, place, step)
            cells += exam.of_task("t2v")
            if tasks == "all":
                for task in list(TRIALS)[1:]:
                    cells += [*exam.of_task(task), *exam.of_task(task, shuffled=True)]
                cells += exam.of_views()
    groups = write_results(place, "Unseen cases, judged from pixels", cells)["groups"]
    write_run_report([run], run.report)
    scores = [group["settings"] | {"share": group["scores"]["follows"]["mean"]} for group in groups]
    return {"run": str(run.folder), "report": str(run.report), "samples": samples, "scores": scores}


def show(result: dict[str, Any]) -> str:
    lines = [f"Of {result['samples']} samples, judged from pixels:"]
    for score in result["scores"]:
        asks = TRIALS[score["test"]].asks if score["test"] in TRIALS else "two views that agree"
        what = "with conditions shuffled" if score["conditions"] == "shuffled" else f"have {asks}"
        lines.append(f"  step {score['step']:<5} {score['test']:<16} {score['share']:>4.0%} {what}")
    return "\n".join([*lines, f"Open {result['report']}"])


def _recipe(folder: Path, tasks: str, clips: int) -> dict[str, Any]:
    """Write the data, and return a recipe for it."""
    write_clips(folder / "clips", clips)
    sources: list[dict[str, Any]] = [{"source": "clips", "held_out": 0.05}]
    if tasks == "all":
        for task in list(TRIALS)[1:]:
            write_manifest(folder / f"{task}.jsonl", folder / "clips", clips, task)
            edges = {"controls": ["edge"], "control": {"edge": "medium"}} if task == "control" else {}
            sources.append({"source": f"{task}.jsonl", "tasks": {task: 1}, "held_out": 0.05, **edges})
        write_rig(folder / "rig", clips)
        rig = [{"name": name, "id": number} for number, name in enumerate(CAMERAS)]
        sources.append({"source": "rig", "rig": rig, "weight": 2})
    steps = _STEPS[tasks]
    prompts = ["a red square moving left", "a blue circle moving up", "a yellow square moving down"]
    return {
        "output": "run" if tasks == "t2v" else "run-all-tasks",
        "model": {"family": "nano"},
        "data": [source | {"resolution": [SIDE, SIDE], "frames": [FRAMES], "fps": FPS} for source in sources],
        "train": {"steps": steps, "schedule": "cosine", "save_every": steps // 8, "keep": 8},
        "validation": {"prompts": prompts, "every": steps // 4},
    }
