"""`kinoloom demo`"""

from pathlib import Path
from typing import Any, Literal, cast

from kinoloom.app.commands.train import train
from kinoloom.app.results import DemoResult, DemoScore
from kinoloom.app.runs.trained import Trained
from kinoloom.core.errors import InputError
from kinoloom.engine.sampling.shape import Shape
from kinoloom.io.console import say
from kinoloom.tools.demo.dataset import write_dataset, write_sound_dataset
from kinoloom.tools.demo.shapes import FRAMES, SIDE
from kinoloom.tools.demo.sound import SOUND_TESTS
from kinoloom.tools.demo.tasks import TASK_TESTS, Case
from kinoloom.tools.evaluation.results import write_results
from kinoloom.tools.report.run import write_run_report


def run_demo(
    *overrides: str,
    out: str | Path = "demo",
    tasks: Literal["t2v", "all"] = "t2v",
    clips: int = 512,
    videos: int = 64,
    sound: bool = False,
    shuffled: bool = False,
) -> DemoResult:
    """Make clips of moving shapes, train nano on them, and score its videos by their pixels.

    Args:
        overrides: Changes to the demo's recipe, as key=value.
        out: The folder for the clips, the recipe and the run.
        tasks: Text to video alone, or every task and a rig of two cameras.
        clips: How many clips to train on.
        videos: How many videos to score for each test.
        sound: Train picture and sound together, and score pitch and timing too.
        shuffled: With --sound, train on clips that have each other's sound, which should score by chance.
    """
    folder, every_task = Path(out).absolute(), tasks == "all"
    if sound and every_task:
        raise InputError("--sound and --tasks all are two demos; leave one out.")
    if shuffled and not sound:
        raise InputError("--shuffled gives each clip another's sound; add --sound, or leave it out.")
    say(f"Writing clips to {out}")
    if sound:
        recipe = write_sound_dataset(folder, clips, shuffled=shuffled)
    else:
        recipe = write_dataset(folder, clips, every_task=every_task)
    trained = Trained.open(train(recipe, *overrides))
    run, saved = trained.run, trained.run.checkpoints.steps()

    from kinoloom.engine.parallel.world import join
    from kinoloom.tools.demo.evaluation import DemoEvaluation

    cases = [Case.draw(folder / "unseen", number) for number in range(videos)]
    shape, place = Shape((SIDE, SIDE), FRAMES, trained.shape.fps, audio=sound), run.folder / "eval" / "demo"
    cells: list[dict[str, Any]] = []
    with join(trained.recipe.parallel.replace(shard=1)) as world:
        steps = {saved[(len(saved) - 1) // 2], saved[-1]} | (set() if sound else {0, saved[0]})
        for step in saved[-1:] if every_task else sorted(steps):
            say(f"Judging step {step}")
            sampler = Trained.open(run.folder, step=step).sampler(
                world, trained.recipe.sampling, trained.encoders(world)
            )
            evaluation = DemoEvaluation(sampler, world, shape, cases, place, step)
            if sound:
                cells += evaluation.of_sound(given=step == saved[-1])
            else:
                cells += evaluation.of_every_task() if every_task else evaluation.of_task("t2v")
    groups = write_results(place, "Unseen cases, judged from their files", cells)["groups"]
    write_run_report([run], run.report)
    scores = [cast(DemoScore, group["settings"] | {"share": group["scores"]["follows"]["mean"]}) for group in groups]
    return {"run": str(run.folder), "report": str(run.report), "videos": videos, "scores": scores}


def show(result: DemoResult) -> str:
    lines = [f"Of {result['videos']} videos, judged from their files:"]
    asks = {name: test.asks for name, test in TASK_TESTS.items()} | SOUND_TESTS | {"views": "two views that agree"}
    for score in result["scores"]:
        what = "with conditions shuffled" if score["conditions"] == "shuffled" else f"have {asks[score['test']]}"
        lines.append(f"  step {score['step']:<5} {score['test']:<16} {score['share']:>4.0%} {what}")
    return "\n".join([*lines, f"Open {result['report']}"])
