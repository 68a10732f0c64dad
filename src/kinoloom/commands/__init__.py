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
    "train": Command("train", "train", "Scan, cache and train. The same command resumes."),
    "plan": Command("plan", "plan", "Forecast memory, and show what a step draws."),
    "sample": Command("sample", "sample", "Generate videos from a run."),
    "eval": Command("evaluate", "evaluate", "Score a checkpoint."),
    "report": Command("report", "write_report", "Write a run's page."),
    "export": Command("export", "export_weights", "Write weights for other programs."),
    "pack": Command("pack", "pack", "Write indexed WebDataset shards."),
}
