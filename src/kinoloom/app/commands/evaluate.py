"""`kinoloom eval`"""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import cast

from kinoloom.app.commands.common import ranks_of
from kinoloom.app.results import EvalResult
from kinoloom.app.runs.layout import asked_layout
from kinoloom.app.runs.overriding import GENERATING, KeysRead
from kinoloom.app.runs.trained import Trained
from kinoloom.app.runs.trained_clips import trained_lots
from kinoloom.core.errors import InputError
from kinoloom.core.files import digest, digest_file, legal_name
from kinoloom.data.index.scanner import Scanner
from kinoloom.engine.cache.hashes import file_hash
from kinoloom.engine.cache.keys import files_in
from kinoloom.engine.sampling.prompts import validation_requests
from kinoloom.engine.sampling.settings import checked
from kinoloom.io.storage.redaction import split_secrets
from kinoloom.tools.evaluation.eval_set import EvalOptions, EvalSet
from kinoloom.tools.evaluation.sweep import Sweep
from kinoloom.tools.evaluation.table import show

__all__ = ["evaluate", "show"]

_GRID_STRENGTHS = (0.6, 0.8, 1.0)


def evaluate(
    run: str | Path,
    *overrides: str,
    items: str | Path | None = None,
    start_index: int = 0,
    end_index: int | None = None,
    videos: int = 8,
    task: str | None = None,
    step: Sequence[int] = (),
    all_steps: bool = False,
    grid: bool = False,
    seed: Sequence[int] = (),
    guidance: Sequence[float] = (),
    strength: Sequence[float] = (),
    control: Sequence[str] = (),
    control_weight: Sequence[float] = (),
    sigma_max: Sequence[float] = (),
    size: tuple[int, int] | None = None,
    frames: int | None = None,
    length: int | None = None,
    overlap: int | None = None,
    siglip: str | Path | None = None,
    name: str | None = None,
    one_view: bool = False,
    sequence: int = 1,
) -> EvalResult:
    """Score a checkpoint: its held-out loss, and videos made from held-out clips or other items.

    Repeat --step, --seed, --guidance, --strength, --control, --control-weight or --sigma-max to sweep over it.
    After an interruption, the same command resumes.

    Args:
        run: A run folder, or one of its checkpoints.
        overrides: Changes to the run's recipe, as key=value, such as sampling.steps=30.
        items: What to generate from, in place of held-out clips: a .txt of prompts, a manifest or a folder.
        start_index: The first of the items to use.
        end_index: The item to stop before. By default, all are used.
        videos: Without --items, how many held-out windows to generate. 0 measures only the loss.
        task: Evaluate only this task on clips. By default, all of the run's tasks.
        step: A checkpoint, by default the newest. 0 is the model before this run.
        all_steps: Use every checkpoint that the run has kept, and every step that lora.export wrote.
        grid: Make the validation prompts, or --items, from every checkpoint at the strengths 0.6, 0.8 and 1.
        seed: A seed. Each further item takes the next.
        guidance: The classifier-free guidance scale.
        strength: The LoRA's strength.
        control: A stored control, or one to compute, such as edge or blur:high. Join several with +.
        control_weight: The weight of the controls.
        sigma_max: Below 1, start from the item's video, noised to this level.
        size: Width and height. By default a clip's bucket, or the size most trained on.
        frames: By default a clip's window, or the length most trained on.
        length: The total frames of a long video, which is made in chunks of --frames.
        overlap: The frames that consecutive chunks share. By default, the context length that was trained.
        siglip: A SigLIP model, as a folder or a Hub id, to score agreement with the prompt.
        name: The folder for the results, under the run's eval. By default the items' name, or held-out.
        one_view: Make a single view, from a run that trained mostly on a rig.
        sequence: Under torchrun, how many ranks share each video, by Ulysses sequence parallelism.
    """
    reads = _keys_read(items=bool(items) or grid, guidance=bool(guidance), previews=grid and not items)
    trained, requests = Trained.open(run, overrides, reads=reads).with_exports(), []
    if grid:
        name, all_steps = name or "grid", all_steps or not step
        strength = strength or (_GRID_STRENGTHS if trained.recipe.lora else ())
    if grid and not items:
        trained, requests = trained.previewing(overrides), validation_requests(trained.recipe.validation)
        if not requests:
            raise InputError(f"--grid makes the validation prompts, but {run} has none; name a file with --items.")
        previews = trained.recipe.validation
        size, frames, seed = size or previews.size, frames or previews.frames, seed or (previews.seed,)
    recipe, folder = trained.recipe, trained.run.folder / "eval" / _name(name, items)
    chosen = {"items": items, "start_index": start_index, "end_index": end_index, "videos": videos, "task": task}
    choice = checked(EvalOptions, **chosen, size=size, frames=frames, length=length, overlap=overlap)
    axes = {"seed": seed, "guidance": guidance or (recipe.sampling.guidance,), "strength": strength}
    steering = {"control": control, "control_weight": control_weight, "sigma_max": sigma_max}
    for each in strength:
        trained.check_strength(each)
    parallel = asked_layout(trained.recipe, trained.family, overrides, sequence)
    with ranks_of(recipe, parallel) as ranks:
        kept = (*trained.run.checkpoints.steps(), *trained.run.exported_steps()) if all_steps else ()
        steps = sorted({*step, *kept})
        if not steps:
            checkpoint = trained.checkpoint(ranks)
            steps = [checkpoint.step if checkpoint else 0]
        trained.note_exports(steps)
        sweep = checked(Sweep, step=steps, **{axis: values or None for axis, values in (axes | steering).items()})
        contexts = {each: _model_digest(trained, each) for each in steps}
        eval_set = EvalSet(choice, trained.data, trained.family, trained.shape_of(one_view=one_view), trained.tasks)
        eval_set.opens_controls, eval_set.split = trained.last_stage.train.opens_controls, trained.split_as_trained
        eval_set.requests, eval_set.sweeps_guidance = requests, bool(guidance)
        eval_set.trained_lots = trained_lots(trained.run)
        eval_set.choose(recipe.eval, Scanner(recipe.cache.folder / "index", ranks), sweep)
        cells = eval_set.cells(sweep, contexts)

        from kinoloom.app.runs.evaluation import run_evaluation
        from kinoloom.engine.parallel.world import join

        with join(parallel, ranks) as world:
            return cast(EvalResult, run_evaluation(trained, eval_set, sweep, cells, folder, siglip, world))


def _keys_read(*, items: bool, guidance: bool, previews: bool) -> KeysRead:
    """The keys that an evaluation reads. One of other `items` measures no loss."""
    keys, unread = [*GENERATING, "data", "eval.seed", "eval.ema"], ["data.weight"]
    if items:
        unread += ["data.source", "data.held_out"]
    else:
        keys += ["eval.window_count", "eval.sigmas", "train.objective", "train.micro_batch"]
        keys += ["cache.mode", "cache.imported"]
    if previews:
        keys.append("validation")
        unread += ["validation.every", "validation.at_start", "validation.ema"]
    if guidance:
        unread.append("sampling.guidance")
    return KeysRead("eval", keys, unread, {"seed": "--seed, or eval.seed", "lora.alpha": "--strength"})


def _name(name: str | None, items: str | Path | None) -> str:
    if name is None:
        stem = PurePath(split_secrets(str(items))[0]).stem if items else "held-out"
        return legal_name(re.sub(r"[^\w.-]+", "-", stem).strip(".-")[:60]) or "items"
    if not re.fullmatch(r"\w[\w.-]{0,59}", name):
        raise InputError(f"--name {name} is not a plain folder name; use letters, digits, dots and dashes.")
    return name


def _model_digest(trained: Trained, step: int) -> str:
    """A digest of the weights and sampling settings: all that decides a video but its item and sweep values."""
    run, recipe = trained.run, trained.recipe
    mark = digest_file if run.mirror else lambda file: file.stat().st_mtime_ns  # each node's copy has its own time
    exported = [(file.name, mark(file)) for file in trained.at(step).exported]
    files = exported or (step and run.checkpoints.at(step).manifest["files"])
    weights = run.record["id"], trained.family.settings.explicit(), files
    sampling = recipe.sampling.model_dump(exclude={"guidance"} if recipe.sampling.loras else {"guidance", "loras"})
    adapters = filter(Path.exists, (Path(lora.path) for lora in recipe.sampling.loras))  # loading names a missing one
    adapter_files = (file for file in files_in(adapters) if file.suffix == ".safetensors")
    stacked = [file_hash(file, recipe.cache.folder / "hashes") for file in adapter_files]
    return digest(weights, trained.evaluates_ema, recipe.train.precision, sampling, *trained.overridden(), *stacked)
