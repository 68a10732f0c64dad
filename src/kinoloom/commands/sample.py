"""`kinoloom sample`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kinoloom.commands.common import ranks
from kinoloom.commands.runs import Trained
from kinoloom.data.sources.text import read_text
from kinoloom.errors import InputError
from kinoloom.geometry import exact_rate
from kinoloom.parallel.settings import ParallelSettings
from kinoloom.sampling.requests import scene_of
from kinoloom.sampling.settings import Request, SamplingSettings


def sample(
    run: str | Path,
    *overrides: str,
    out: str | Path,
    prompt: str | None = None,
    prompts: str | Path | None = None,
    image: str | Path | None = None,
    key_frame: Sequence[str] = (),
    key_time: Sequence[float] = (),
    reference: Sequence[str] = (),
    source_video: str | Path | None = None,
    extend: str | Path | None = None,
    control: Sequence[str] = (),
    negative_prompt: str | None = None,
    seed: int = 0,
    steps: int | None = None,
    guidance: float | None = None,
    shift: float | None = None,
    size: tuple[int, int] | None = None,
    frames: int | None = None,
    fps: float | None = None,
    step: int | None = None,
    ema: bool = False,
    strength: float = 1.0,
    think: bool = False,
    sequence: int = 1,
) -> list[Path]:
    """Generate videos from a run. The inputs that are given decide the task.

    Args:
        run: A run folder, or one of its checkpoints.
        overrides: Changes to the run's recipe, as key=value.
        out: The file to write, or with --prompts the folder.
        prompt: What the video shows.
        prompts: A text file with a prompt on each line, for 0000.mp4, 0001.mp4 and so on.
        image: The first frame.
        key_frame: A frame to pass through. Repeat it for each.
        key_time: Each key frame's time in seconds. By default they are spread evenly.
        reference: A picture of the subject. Repeat it for each.
        source_video: A video to edit.
        extend: A video to continue.
        control: A control video, as NAME=FILE. Repeat it for each.
        negative_prompt: What guidance moves away from.
        seed: The seed. Each further prompt takes the next.
        steps: Steps of the solver.
        guidance: Classifier-free guidance.
        shift: Timestep shift.
        size: Width and height. By default, the size most trained on.
        frames: By default, the length most trained on.
        fps: By default, the rate most trained on.
        step: The checkpoint to use, by default the newest. 0 is the model before this run.
        ema: Use the averaged weights.
        strength: Scales a LoRA.
        think: Let the prompt encoder expand the prompt first, where it can.
        sequence: Under torchrun, the ranks that share each video.
    """
    trained = Trained.open(run, overrides, step)
    if fps is not None and not fps > 0:
        raise InputError(f"--fps is {fps}; give a rate above 0.")
    shape = trained.shape.but(size=size and tuple(size), frames=frames, fps=fps and exact_rate(fps))
    chosen = {"steps": steps, "guidance": guidance, "shift": shift, "negative_prompt": negative_prompt}
    inputs: dict[str, Any] = {
        **{"image": image, "source_video": source_video, "extend": extend},
        **{"key_frames": key_frame, "key_times": key_time, "references": reference},
        "controls": {name or "control": file for name, _, file in (each.rpartition("=") for each in control)},
    }
    texts = _prompts(prompt, prompts, Path(out))
    try:
        settings = SamplingSettings.parse(trained.recipe.sampling.plain() | _set(chosen))
        requests = [Request.parse(_set(inputs) | {"prompt": text}) for text in texts.values()]
        parallel = ParallelSettings.parse({"sequence": sequence})
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{fault['loc'][0]} is {fault['input']!r}: {fault['msg'].lower()}.") from None
    scenes = [scene_of(request, shape, trained.family) for request in requests]
    parallel.check(ranks(), trained.family.heads)

    from kinoloom.parallel.world import join
    from kinoloom.sampling.videos import Order, write_videos

    orders = [
        Order(scene, seed + place, path, think) for place, (scene, path) in enumerate(zip(scenes, texts, strict=True))
    ]
    with join(parallel) as world:
        write_videos(trained.sampler(world, settings, ema=ema, strength=strength), orders, world)
    return list(texts)


def _set(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _prompts(prompt: str | None, prompts: str | Path | None, out: Path) -> dict[Path, str]:
    if (prompt is None) == (prompts is None):
        raise InputError("Give either --prompt TEXT or --prompts FILE.")
    if prompt is not None:
        if out.is_dir():
            raise InputError(f"--out {out} is a folder; with --prompt, name a file such as {out / 'video.mp4'}.")
        return {out: prompt}
    if out.is_file():
        raise InputError(f"--out {out} is a file; with --prompts, name a folder.")
    if not Path(prompts or "").is_file():
        raise InputError(f"--prompts {prompts} is not a file; correct the path.")
    lines = [line.strip() for line in read_text(Path(prompts or "")).split("\n") if line.strip()]
    if not lines:
        raise InputError(f"--prompts {prompts} is empty; write one prompt on each line.")
    return {out / f"{place:04d}.mp4": line for place, line in enumerate(lines)}
