"""`kinoloom export`"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import get_args

from kinoloom.app.commands.common import Dtype
from kinoloom.app.results import ExportResult
from kinoloom.app.runs.overriding import FINDING_WEIGHTS, KeysRead
from kinoloom.app.runs.trained import Trained
from kinoloom.core.errors import InputError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.settings import is_url
from kinoloom.core.workers import Ranks, world_size
from kinoloom.families.formats import FormatName
from kinoloom.io.console import warn

_KEYS_READ = KeysRead(
    "export", FINDING_WEIGHTS, ["model.vae_tile"], {"lora.alpha": "--strength", "train.precision": "--dtype"}
)


@naming_exhaustion("export")
def export_weights(
    run: str | Path,
    *overrides: str,
    format: FormatName,
    out: str | Path,
    dtype: Dtype = "float32",
    merge: bool = False,
    alone: bool = False,
    ema: bool = False,
    step: int | Sequence[int] | None = None,
    all_steps: bool = False,
    strength: float = 1.0,
) -> ExportResult:
    """Write a run's LoRA or whole weights for another program, then read them back and compare them with the run.

    The files of several steps, or of --all-steps, are named for the run and the step.

    Args:
        run: A run folder, or one of its checkpoints.
        overrides: Changes to the run's recipe, as key=value, such as model.path where the base model has moved.
        format: The program to write for. native is the one that the model was released with.
        out: A .safetensors file, or a folder.
        dtype: The dtype of the stored tensors.
        merge: Merge a LoRA into the base model, and write whole weights.
        alone: Write only this run's LoRA, without the earlier runs that it was trained over.
        ema: Use the EMA weights.
        step: The checkpoint to use, by default the newest. 0 is the model before this run. Repeat it for several.
        all_steps: Use every checkpoint that the run has kept.
        strength: The LoRA's strength.
    """
    steps = sorted({*step}) if isinstance(step, Sequence) else [] if step is None else [step]
    trained = Trained.open(run, overrides, next(iter(steps), None), _KEYS_READ)
    trained.family.export_formats().dialect(format)
    named = all_steps or len(steps) > 1
    chosen = [trained.at(each) for each in _several(trained, steps, out, all_steps=all_steps)] if named else [trained]
    _check_options(chosen[0], str(out), dtype, strength, merge=merge, alone=alone)
    write = partial(_export, format=format, out=Path(out), dtype=dtype, strength=strength, named=named)
    results = [write(each, merge=merge, alone=alone, ema=ema) for each in chosen]
    result = max(results, key=lambda each: (not each["checked"], each["difference"] or 0)).copy()
    result["step"], result["steps"] = results[-1]["step"], [each["step"] for each in results]
    result["paths"] = [path for each in results for path in each["paths"]]
    result["warnings"] = list(dict.fromkeys(warning for each in results for warning in each["warnings"]))
    result["replaced"] = {path: held for each in results for path, held in each["replaced"].items()}
    return result


def _several(trained: Trained, steps: Sequence[int], out: str | Path, *, all_steps: bool) -> list[int]:
    """The steps to export. One that is missing is refused before any is written."""
    if Path(out).suffix == ".safetensors":
        raise InputError(f"--out {out} names a file, but each step needs its own; name a folder.")
    checkpoints = trained.run.checkpoints
    for step in filter(None, steps):
        checkpoints.at(step)
    if not (found := sorted({*steps, *(checkpoints.steps() if all_steps else ())})):
        raise InputError(f"The run {trained.run.location} has no checkpoint yet; train it further.")
    return found


def _export(
    trained: Trained,
    *,
    format: FormatName,
    out: Path,
    dtype: Dtype,
    strength: float,
    named: bool,
    merge: bool,
    alone: bool,
    ema: bool,
) -> ExportResult:
    """Export one step. If it is `named`, its files begin with the run's name and the step."""
    import torch

    from kinoloom.tools.export.experts import untrained_expert_notes
    from kinoloom.tools.export.exporter import Exporter
    from kinoloom.tools.export.metadata import origin

    checkpoint, recipe = trained.checkpoint(Ranks()), trained.saved
    step = checkpoint.step if checkpoint else 0
    warnings = trained.check(
        Ranks(), encoders=False, needs_base=merge or not recipe.lora or recipe.lora.method == "dora"
    )
    deltas = trained.deltas(Ranks(), ema=ema, strength=strength)
    header = origin(trained.family, recipe, [data.trigger for data in trained.data], step, ema=ema)
    exporter = Exporter(
        trained.family, format, getattr(torch, dtype), header, trained.run.export_name(step) if named else ""
    )

    is_lora = bool(deltas) and deltas[-1].is_adapter and not merge
    if not is_lora:
        export = exporter.weights(deltas, out)
    elif alone:
        export = exporter.adapter(deltas[-1:], out, deltas[:-1])
    elif all(delta.is_adapter for delta in deltas):
        export = exporter.adapter(deltas, out)
    else:
        raise InputError(
            f"The LoRA of {trained.run.location} was trained over an earlier run's whole weights, so it does not fit "
            "the base model. Add --merge to export both as one. Or add --alone, and export those weights with --step 0 "
            "--merge."
        )
    comparison = export.comparison
    untrained = list(untrained_expert_notes(checkpoint, trained.family)) if checkpoint else []
    for warning in (*export.warnings, *untrained):
        warn(f"Warning: {warning}")
    return {
        "paths": [str(path) for path in export.paths],
        "kind": "lora" if is_lora else "weights",
        "format": format,
        "dtype": dtype,
        "step": step,
        "checked": comparison is not None,
        "compared": comparison.of if comparison else None,
        "difference": comparison.difference if comparison else None,
        "tolerance": comparison.tolerance if comparison else None,
        "warnings": [*warnings, *export.warnings, *untrained],
        "steps": [step],
        "replaced": {str(path): held for path, held in export.replaced.items()},
    }


def show(result: ExportResult) -> str:
    what = "the LoRA" if result["kind"] == "lora" else "the weights"
    steps = f"step{'s' * (len(result['steps']) > 1)} {', '.join(map(str, result['steps']))}"
    replaced = {path: f" (it replaces an earlier export, of step {step})" for path, step in result["replaced"].items()}
    return (
        f"Wrote {what} of {steps} for {result['format']}, in {result['dtype']}:\n"
        + "".join(f"  {path}{replaced.get(path, '')}\n" for path in result["paths"])
        + verdict(result)
    )


def verdict(result: ExportResult) -> str:
    """A sentence on whether the export was compared with the run, and how far they differ."""
    if not result["checked"]:
        return "The export is unchecked: it was not compared with what was trained."
    return (
        f"Read back and compared: the {result['compared']}' relative difference is {result['difference']:.1e} "
        f"(at most {result['tolerance']:.0e} is allowed)."
    )


def _check_options(trained: Trained, out: str, dtype: str, strength: float, *, merge: bool, alone: bool) -> None:
    if world_size() > 1:
        raise InputError("An export takes one process, however the run was trained; start it without torchrun.")
    if is_url(out):
        raise InputError(f"--out {out} is a URL; write the export to a local path, and upload that.")
    if dtype not in get_args(Dtype):
        raise InputError(f"--dtype is {dtype}; use one of {', '.join(get_args(Dtype))}.")
    if strength == 0 or not math.isfinite(strength):
        raise InputError(f"--strength is {strength}; give a finite number other than 0.")
    if merge and alone:
        raise InputError("--merge writes whole weights and --alone a LoRA; give one of them.")
    if (alone or strength != 1) and (trained.recipe.lora is None or trained.step == 0):
        flag = "--alone" if alone else "--strength"
        raise InputError(f"{flag} applies to a run's own LoRA, and this checkpoint has none; leave it out.")
