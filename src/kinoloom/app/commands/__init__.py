"""One module for each command. Each composes the parts, and loads torch only once its input has been checked."""

from typing import NamedTuple


class Command(NamedTuple):
    module: str
    function: str
    """Its name in the module, and in `kinoloom`."""
    summary: str


COMMANDS = {
    "demo": Command("demo", "run_demo", "Make clips of moving shapes, and train a small model on them."),
    "init": Command("init", "init", "Write a short recipe that fits the data."),
    "scan": Command("scan", "scan", "Account for every clip, with no model."),
    "cache": Command("cache", "fill_cache", "Encode what the cache lacks."),
    "cache list": Command("cache_list", "list_cache", "List a cache's entries."),
    "cache verify": Command("cache_verify", "verify_cache", "Check every entry against its checksum."),
    "cache prune": Command("cache_prune", "prune_cache", "Delete the entries that no recipe needs."),
    "cache decode": Command("cache_decode", "decode_entry", "Turn an entry's latents back into a video."),
    "cache export": Command("cache_musubi", "export_cache", "Write musubi-tuner's cache files."),
    "cache import": Command("cache_musubi", "import_cache", "Read musubi-tuner's cache files."),
    "train": Command("train", "train", "Scan, cache and train. The same command resumes."),
    "plan": Command("plan", "plan", "Forecast memory, and show what a step draws."),
    "check": Command("check", "check", "Prove a recipe on your own weights and machine."),
    "sample": Command("sample", "sample", "Generate videos from a run."),
    "eval": Command("evaluate", "evaluate", "Score a checkpoint."),
    "report": Command("report", "write_report", "Write a run's page."),
    "export": Command("export", "export_weights", "Write weights for other programs."),
    "pack": Command("pack", "pack", "Write indexed WebDataset shards."),
}
