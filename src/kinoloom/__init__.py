"""Train video diffusion models, from raw clips to exported weights. Each command is also a function here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kinoloom.core.errors import InputError, KinoloomError, UnusableError
from kinoloom.engine.memory.quiet import silence_torchao

if TYPE_CHECKING:
    from kinoloom.app.commands.cache import fill_cache
    from kinoloom.app.commands.cache_decode import decode_entry
    from kinoloom.app.commands.cache_list import list_cache
    from kinoloom.app.commands.cache_musubi import export_cache, import_cache
    from kinoloom.app.commands.cache_prune import prune_cache
    from kinoloom.app.commands.cache_verify import verify_cache
    from kinoloom.app.commands.check import check
    from kinoloom.app.commands.demo import run_demo
    from kinoloom.app.commands.evaluate import evaluate
    from kinoloom.app.commands.export import export_weights
    from kinoloom.app.commands.init import init
    from kinoloom.app.commands.pack import pack
    from kinoloom.app.commands.plan import plan
    from kinoloom.app.commands.report import write_report
    from kinoloom.app.commands.sample import sample
    from kinoloom.app.commands.scan import scan
    from kinoloom.app.commands.train import train
    from kinoloom.data.formats.datasets.objects import as_source
    from kinoloom.io.media import read_video

__all__ = [
    "InputError",
    "KinoloomError",
    "UnusableError",
    "as_source",
    "check",
    "decode_entry",
    "evaluate",
    "export_cache",
    "export_weights",
    "fill_cache",
    "import_cache",
    "init",
    "list_cache",
    "pack",
    "plan",
    "prune_cache",
    "read_video",
    "run_demo",
    "sample",
    "scan",
    "train",
    "verify_cache",
    "write_report",
]

silence_torchao()


def __getattr__(name: str) -> Any:
    """Names load when first used, so that importing the package costs nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kinoloom.app.commands import COMMANDS

    homes = {command.function: f"app.commands.{command.module}" for command in COMMANDS.values()}
    homes |= {"read_video": "io.media", "as_source": "data.formats.datasets.objects"}
    return getattr(import_module(f"{__name__}.{homes[name]}"), name)
