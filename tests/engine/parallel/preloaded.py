"""What the server that forks the ranks imports once, so that each rank need not."""

import gc
from importlib import import_module

from kinoloom.data.formats.registry import formats
from kinoloom.families import FAMILIES

for name in (
    "kinoloom.app.cli",
    "kinoloom.app.commands.train",
    "kinoloom.app.runs.training",
    "kinoloom.families.nano.network",
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
    "peft",
    "s3fs",
):
    import_module(name)
FAMILIES.names()
formats()
gc.freeze()  # or each rank's first collection would visit, and so copy, every page
