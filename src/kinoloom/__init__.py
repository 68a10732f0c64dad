"""Train video diffusion models, from raw clips to exported weights. Each command is also a function here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kinoloom.errors import InputError, KinoloomError, UnusableError
from kinoloom.memory.quiet import silence_torchao

if TYPE_CHECKING:
    from kinoloom.commands.cache import fill_cache
    from kinoloom.commands.cache_decode import decode_entry
    from kinoloom.commands.cache_list import list_cache
    from kinoloom.commands.cache_musubi import export_cache, import_cache
    from kinoloom.commands.cache_prune import prune_cache
    from kinoloom.commands.cache_verify import verify_cache
    from kinoloom.commands.check import check
    from kinoloom.commands.demo import run_demo
    from kinoloom.commands.evaluate import evaluate
    from kinoloom.commands.export import export_weights
    from kinoloom.commands.init import init
    from kinoloom.commands.pack import pack
    from kinoloom.commands.plan import plan
    from kinoloom.commands.report import write_report
    from kinoloom.commands.sample import sample
    from kinoloom.commands.scan import scan
    from kinoloom.commands.train import train
    from kinoloom.data.datasets import as_source
    from kinoloom.media import read_video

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
    from kinoloom.commands import COMMANDS

    homes = {command.function: f"commands.{command.module}" for command in COMMANDS.values()}
    homes |= {"read_video": "media", "as_source": "data.datasets"}
    return getattr(import_module(f"{__name__}.{homes[name]}"), name)
