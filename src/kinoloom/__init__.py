"""Train video diffusion models, from raw clips to exported weights. Each command is also a function here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kinoloom.core.errors import InputError, KinoloomError, UnusableError
from kinoloom.engine.memory.quiet import silence_torchao

if TYPE_CHECKING:
    from kinoloom.app.commands.ask import ask
    from kinoloom.app.commands.cache import fill_cache
    from kinoloom.app.commands.cache_decode import decode_entry
    from kinoloom.app.commands.cache_list import list_cache
    from kinoloom.app.commands.cache_musubi import export_cache, import_cache
    from kinoloom.app.commands.cache_prune import prune_cache
    from kinoloom.app.commands.cache_verify import verify_cache
    from kinoloom.app.commands.check import check
    from kinoloom.app.commands.curate import curate
    from kinoloom.app.commands.demo import run_demo
    from kinoloom.app.commands.evaluate import evaluate
    from kinoloom.app.commands.export import export_weights
    from kinoloom.app.commands.init import init
    from kinoloom.app.commands.load import load_recipe
    from kinoloom.app.commands.pack import pack
    from kinoloom.app.commands.plan import plan
    from kinoloom.app.commands.report import write_report
    from kinoloom.app.commands.sample import sample
    from kinoloom.app.commands.scan import scan
    from kinoloom.app.commands.status import status
    from kinoloom.app.commands.train import train
    from kinoloom.app.recipe import Recipe, RecipeLike
    from kinoloom.app.results import (
        CacheCounts,
        CacheEntry,
        CheckOutcome,
        CheckResult,
        CopyCacheResult,
        CurateResult,
        DemoResult,
        DemoScore,
        EvalGroup,
        EvalLoss,
        EvalResult,
        EvalVideo,
        ExportResult,
        FillCacheResult,
        ListCacheResult,
        MemoryPlan,
        PhaseMemory,
        PlannedSample,
        PlannedStage,
        PlannedTime,
        ProposedSettings,
        PruneCacheResult,
        ScannedClip,
        ScannedCuts,
        ScannedSound,
        ScannedWindow,
        ScanResult,
        ScoreInterval,
        StatusResult,
        StepMemory,
        StepPlan,
        VerifyCacheResult,
    )
    from kinoloom.data.formats.datasets.objects import as_source
    from kinoloom.engine.training.callbacks import (
        Callback,
        HeldOutMetrics,
        SavedCheckpoint,
        StepMetrics,
        StopTraining,
        ValidationVideos,
    )
    from kinoloom.io.media import read_audio, read_video

__all__ = [
    "CacheCounts",
    "CacheEntry",
    "Callback",
    "CheckOutcome",
    "CheckResult",
    "CopyCacheResult",
    "CurateResult",
    "DemoResult",
    "DemoScore",
    "EvalGroup",
    "EvalLoss",
    "EvalResult",
    "EvalVideo",
    "ExportResult",
    "FillCacheResult",
    "HeldOutMetrics",
    "InputError",
    "KinoloomError",
    "ListCacheResult",
    "MemoryPlan",
    "PhaseMemory",
    "PlannedSample",
    "PlannedStage",
    "PlannedTime",
    "ProposedSettings",
    "PruneCacheResult",
    "Recipe",
    "RecipeLike",
    "SavedCheckpoint",
    "ScanResult",
    "ScannedClip",
    "ScannedCuts",
    "ScannedSound",
    "ScannedWindow",
    "ScoreInterval",
    "StatusResult",
    "StepMemory",
    "StepMetrics",
    "StepPlan",
    "StopTraining",
    "UnusableError",
    "ValidationVideos",
    "VerifyCacheResult",
    "as_source",
    "ask",
    "check",
    "curate",
    "decode_entry",
    "evaluate",
    "export_cache",
    "export_weights",
    "fill_cache",
    "import_cache",
    "init",
    "list_cache",
    "load_recipe",
    "pack",
    "plan",
    "prune_cache",
    "read_audio",
    "read_video",
    "run_demo",
    "sample",
    "scan",
    "status",
    "train",
    "verify_cache",
    "write_report",
]

silence_torchao()


def _load(name: str) -> Any:
    """Import a public name when it is first used, so that importing the package costs nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kinoloom.app.commands import COMMANDS

    homes = {command.function: f"app.commands.{command.module}" for command in COMMANDS.values()}
    homes |= {"read_audio": "io.media", "read_video": "io.media", "as_source": "data.formats.datasets.objects"}
    homes |= {"load_recipe": "app.commands.load", "Recipe": "app.recipe", "RecipeLike": "app.recipe"}
    if name in homes:
        return getattr(import_module(f"{__name__}.{homes[name]}"), name)
    types = vars(import_module(f"{__name__}.app.results"))
    return types.get(name) or getattr(import_module(f"{__name__}.engine.training.callbacks"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = _load
