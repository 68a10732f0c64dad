"""One module for each command. Each checks its input before it imports torch, so that mistakes are reported at once."""

from typing import NamedTuple


class Command(NamedTuple):
    """Where a command's function is, and its line in `kinoloom --help`."""

    module: str
    function: str
    """The function's name, in its module and in `kinoloom`."""
    summary: str


COMMANDS = {
    "demo": Command("demo", "run_demo", "Make clips of moving shapes, and train a small model on them."),
    "curate": Command("curate", "curate", "Cut, score and caption raw footage into a manifest of clips."),
    "init": Command("init", "init", "Write a short recipe that fits the data."),
    "scan": Command("scan", "scan", "List each clip as used or rejected, without loading a model."),
    "cache": Command("cache", "fill_cache", "Encode the latents and text embeddings that are not yet cached."),
    "cache list": Command("cache_list", "list_cache", "List a cache's entries."),
    "cache verify": Command("cache_verify", "verify_cache", "Check every entry against its checksum."),
    "cache prune": Command("cache_prune", "prune_cache", "Delete the entries that no recipe needs."),
    "cache decode": Command("cache_decode", "decode_entry", "Turn an entry's latents back into a video or sound."),
    "cache export": Command("cache_musubi", "export_cache", "Write musubi-tuner's cache files."),
    "cache import": Command("cache_musubi", "import_cache", "Read musubi-tuner's cache files."),
    "train": Command("train", "train", "Scan, cache and train. The same command resumes."),
    "status": Command("status", "status", "Say whether a run is training, and how far it is."),
    "ask": Command("ask", "ask", "Ask a running job to save, to sample or to stop."),
    "plan": Command("plan", "plan", "Forecast memory, or show the samples of a step."),
    "check": Command("check", "check", "Test a recipe on your own weights and machine."),
    "sample": Command("sample", "sample", "Generate videos from a run, or try prompts on a recipe."),
    "eval": Command("evaluate", "evaluate", "Score a checkpoint."),
    "report": Command("report", "write_report", "Write a run's HTML report."),
    "export": Command("export", "export_weights", "Write weights for other programs."),
    "pack": Command("pack", "pack", "Write indexed WebDataset shards."),
}
