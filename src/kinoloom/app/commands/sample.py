"""`kinoloom sample`"""

from collections.abc import Sequence
from pathlib import Path

from kinoloom.app.commands.common import draws_of, family_of, is_recipe
from kinoloom.app.recipe import load_recipe
from kinoloom.app.recipe.defaults import begun_run
from kinoloom.app.runs.layout import asked_layout, fit_layout
from kinoloom.app.runs.overriding import GENERATING, KeysRead
from kinoloom.app.runs.rank_facts import recipe_facts
from kinoloom.app.runs.trained import Trained
from kinoloom.app.runs.untrained import Untrained
from kinoloom.core.errors import InputError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.geometry import exact_rate
from kinoloom.core.settings import is_url
from kinoloom.core.workers import Ranks
from kinoloom.data.settings import DataSettings
from kinoloom.data.specs import VideoSpec
from kinoloom.engine.sampling.chunks import Chunks
from kinoloom.engine.sampling.prompts import note_triggers, read_prompts, triggers_of, validation_requests, with_trigger
from kinoloom.engine.sampling.requests import example_of, start_of
from kinoloom.engine.sampling.settings import SampleRequest, SamplingSettings, ValidationSettings, checked
from kinoloom.engine.sampling.shape import commonest_shape, largest
from kinoloom.io.console import say, warn
from kinoloom.io.media import IMAGE_SUFFIXES

_FLAGS = {
    "seed": "--seed",
    "lora.alpha": "--strength",
    "train.ema": "--ema",
    "data.resolution": "--size",
    "data.frames": "--frames",
    "data.fps": "--fps",
}
"""The flag that does for a sample what a key does for training."""
_PREVIEW_KEYS = [
    f"validation.{key}" for key in ValidationSettings.model_fields if key not in ("every", "at_start", "ema")
]


def sample(
    run: str | Path,
    *overrides: str,
    out: str | Path,
    prompt: str | None = None,
    prompts: str | Path | None = None,
    view_prompt: Sequence[str] = (),
    image: str | Path | None = None,
    key_frame: Sequence[str] = (),
    key_time: Sequence[float] = (),
    reference: Sequence[str] = (),
    source_video: str | Path | None = None,
    extend: str | Path | None = None,
    audio: str | Path | None = None,
    sound_for: str | Path | None = None,
    video: str | Path | None = None,
    control: Sequence[str] = (),
    control_weight: Sequence[str] = (),
    sigma_max: float = 1.0,
    negative_prompt: str | None = None,
    seed: int = 0,
    steps: int | None = None,
    guidance: float | None = None,
    shift: float | None = None,
    size: tuple[int, int] | None = None,
    frames: int | None = None,
    fps: float | None = None,
    length: int | None = None,
    overlap: int | None = None,
    step: int | None = None,
    ema: bool = False,
    strength: float = 1.0,
    lora: Sequence[str] = (),
    think: bool = False,
    one_view: bool = False,
    sequence: int = 1,
) -> list[Path]:
    """Generate videos from a run, or from a recipe before it trains. The inputs that are given decide the task.

    With neither --prompt nor --prompts, it makes the validation prompts. [trigger] in a prompt stands for the trigger.
    For a run with several cameras, {view} in an input's path stands for each camera's name.

    Args:
        run: A run folder, one of its checkpoints, or a recipe's TOML file for the model that it starts from.
        overrides: Changes to the run's recipe, as key=value. A key that sampling does not read gets a warning.
        out: With --prompt the file to write, and otherwise the folder.
        prompt: What the video shows.
        prompts: A file with a prompt on each line, or one of musubi-tuner's, for 0000.mp4, 0001.mp4 and so on.
        view_prompt: One camera's own prompt, as NAME=TEXT. Repeat it for each.
        image: The first frame.
        key_frame: A frame that the video must contain. Repeat it for each.
        key_time: Each key frame's time in seconds. By default they are spread evenly.
        reference: A picture of the subject, or with --control, of the look. Repeat it for each.
        source_video: A video to edit.
        extend: A video to continue.
        audio: A sound to make the picture for, as a sound file or a video's track.
        sound_for: A video to make the sound for.
        video: A video to compute controls from, or to start from with --sigma-max.
        control: A control video as NAME=FILE, or one to compute, such as edge or blur:high. Repeat it for each.
        control_weight: The weight of every control, or of one as NAME=WEIGHT.
        sigma_max: Below 1, start from the video or source video, noised to this level.
        negative_prompt: The prompt that guidance steers away from.
        seed: The seed. Each further prompt takes the next.
        steps: The number of denoising steps.
        guidance: The classifier-free guidance scale.
        shift: Timestep shift.
        size: Width and height. By default, the size most trained on.
        frames: By default, the length most trained on.
        fps: By default, the rate most trained on.
        length: The total frames of a long video, which is made in chunks of --frames.
        overlap: The frames that consecutive chunks share. By default, the context length that was trained.
        step: The checkpoint to use, by default the newest. 0 is the model before this run.
        ema: Use the EMA weights.
        strength: The LoRA's strength.
        lora: Another adapter to stack, as FILE[:STRENGTH], with :high or :low for one expert. Repeat it for each.
        think: Let the prompt encoder expand the prompt first, where it can.
        one_view: Make a single view, from a run that trained mostly on a rig.
        sequence: Under torchrun, how many ranks share each video, by Ulysses sequence parallelism.
    """
    chosen = {"steps": steps, "guidance": guidance, "shift": shift, "negative_prompt": negative_prompt}
    explicit = {name: value for name, value in chosen.items() if value is not None}
    keys = (*GENERATING, "data.tasks", "train.clean_frames") if length else GENERATING  # these decide how chunks join
    previews = prompt is None and prompts is None
    keys = (*keys, "lora.path", *(_PREVIEW_KEYS if previews else ()))
    reads = KeysRead("sample", keys, [f"sampling.{x}" for x in explicit], _FLAGS)
    trained = _start_of(run, overrides, step, ema=ema) if is_recipe(run) else Trained.open(run, overrides, step, reads)
    if previews:
        trained, usual = trained.previewing(overrides), trained.recipe.validation
        size, frames, seed = size or usual.size, frames or usual.frames, seed or usual.seed
    trained = trained.stacking([lora] if isinstance(lora, str) else lora).with_exports()
    if fps is not None and not fps > 0:
        raise InputError(f"--fps is {fps}; give a rate above 0.")
    shape = trained.shape_of(one_view=one_view)
    shape = shape.but(size=size and tuple(size), frames=frames, fps=fps and exact_rate(fps))
    settings = checked(SamplingSettings, **trained.recipe.sampling.to_dict() | explicit)
    settings.check(trained.family.boundary)
    trained.check_strength(strength)
    if strength != 1 and trained.step == 0 and not is_recipe(run):
        warn("--strength has no effect with --step 0, which is the model before this run's LoRA; leave one out.")
    if negative_prompt and not settings.guided:
        warn("--negative-prompt has no effect at a guidance of 1; raise --guidance, or leave it out.")
    parallel = asked_layout(trained.recipe, trained.family, overrides, sequence)
    files = _requests(prompt, prompts, trained.recipe.validation, Path(out), length or shape.frames)
    computed = [each for each in control if "=" not in each and "." not in each]
    shared = checked(
        SampleRequest,
        view_prompts=_pairs(view_prompt, "--view-prompt", "NAME=TEXT"),
        image=image,
        key_frames=key_frame,
        key_times=key_time,
        references=reference,
        source_video=source_video,
        extend=extend,
        audio=audio,
        sound_for=sound_for,
        video=video,
        controls=_pairs([each for each in control if each not in computed], "--control", "NAME=FILE"),
        computed=computed,
        control_weights=_weights(control_weight),
    )
    triggers, opens = triggers_of(trained.data), trained.last_stage.train.opens_controls
    requests, plans = (
        [shared.replace(**{key: x for key, x in each if x not in (None, (), {})}) for each in files.values()],
        [],
    )
    for request in requests:
        own = shape.asked_by(request)
        chunks = Chunks.plan(own, length, overlap, trained.family.geometry, trained.tasks, opens_controls=opens)
        example = example_of(with_trigger(request, triggers), own, trained.family, length)
        start = start_of(example, sigma_max)
        if video and not request.computed and start != example.targets:
            raise InputError(f"--video {video} would not be used; add --control edge or --sigma-max, or drop it.")
        plans.append((example.spec, start, chunks))
    _warn_of_untrained_controls(plans[0][0], trained.data)
    note_triggers(requests, triggers)
    trained.note_exports([step] if step else [])

    from kinoloom.engine.parallel.world import join
    from kinoloom.engine.sampling.videos import Generation, encode_ahead, write_videos
    from kinoloom.engine.weights.stacking import read_stack

    orders = [
        Generation(spec, request.seed_or(seed + index), path, think, sigma_max, start, chunks, request.sampling)
        for index, (path, request, (spec, start, chunks)) in enumerate(zip(files, requests, plans, strict=True))
    ]
    with (
        join(parallel, facts=lambda: recipe_facts(trained.recipe, sources=False)) as world,
        naming_exhaustion("sample"),
    ):
        trained.checkpoint(world)  # a missing one is refused before any encoder loads
        read_stack(settings.loras, trained.family, announce=True)
        fit_layout(trained.recipe, trained.family, largest(map(shape.asked_by, requests)), world)
        trained.check(world)
        encoders = trained.encoders(world)
        orders = encode_ahead(encoders, orders, settings, world)
        write_videos(trained.sampler(world, settings, encoders, ema=ema, strength=strength), orders, world)
    return list(files)


def _start_of(recipe: str | Path, overrides: Sequence[str], step: int | None, *, ema: bool) -> Trained:
    """The model that a recipe starts from. Its data is scanned, as that decides the usual size and length."""
    if step or ema:
        raise InputError(f"{'--step' if step else '--ema'} needs a checkpoint, but {recipe} is a recipe; name its run.")
    settings = load_recipe(recipe, overrides)
    family = family_of(settings)
    if run := begun_run(settings):
        say(f"This is the model that the recipe starts from. To see what it has learnt, sample {run.location}.")
    return Untrained.of(settings, family, commonest_shape(draws_of(settings, family, Ranks())))


def _pairs(values: Sequence[str], flag: str, form: str) -> dict[str, str]:
    pairs = [value.partition("=") for value in values]
    for value, (name, equals, _) in zip(values, pairs, strict=True):
        if not (name and equals):
            raise InputError(f"{flag} {value} has no name; write it as {form}.")
    return {name: text for name, _, text in pairs}


def _weights(values: Sequence[str]) -> dict[str, float]:
    try:
        return {name or "all": float(weight) for name, _, weight in (str(each).rpartition("=") for each in values)}
    except ValueError:
        raise InputError(f"--control-weight is {' '.join(values)}; give a number, or NAME=NUMBER.") from None


def _requests(
    prompt: str | None, prompts: str | Path | None, validation: ValidationSettings, out: Path, frames: int
) -> dict[Path, SampleRequest]:
    """The request of each file to write, from `--prompt`, `--prompts`, or else the validation prompts."""
    if (prompt is None) == (prompts is None) and (prompt is not None or not validation.has_prompts):
        raise InputError("Give either --prompt TEXT or --prompts FILE.")
    if prompt is not None:
        if out.is_dir():
            raise InputError(f"--out {out} is a folder; with --prompt, name a file such as {out / 'video.mp4'}.")
        if out.suffix.lower() in IMAGE_SUFFIXES and frames > 1:
            raise InputError(f"--out {out} is an image, which cannot hold {frames} frames; use .mp4, or --frames 1.")
        return {out: SampleRequest(prompt=prompt)}
    if out.is_file() or (prompts is None and out.suffix.lower() in (".mp4", *IMAGE_SUFFIXES)):
        raise InputError(f"--out {out} is a file; with --prompts or validation prompts, name a folder.")
    if prompts is not None and not is_url(str(prompts)) and not Path(str(prompts)).is_file():
        raise InputError(f"--prompts {prompts} is not a file; correct the path.")
    requests = validation_requests(validation) if prompts is None else read_prompts(str(prompts))
    return {out / f"{index:04d}.mp4": request for index, request in enumerate(requests)}


def _warn_of_untrained_controls(spec: VideoSpec, tables: Sequence[DataSettings]) -> None:
    """Warn of each control that the run was not trained on."""
    named = [table.controls for table in tables if "control" in table.tasks]
    if spec.task != "control" or not named or not all(named):
        return  # a table that names no controls trains on all the stored ones, so any name may be right
    known = sorted({name for names in named for name in names})
    for condition in spec.of_kind("aligned"):
        if condition.name not in known:
            warn(f"The run trained on {', '.join(known)}, and not on the control {condition.name}.")
