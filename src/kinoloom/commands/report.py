"""`kinoloom report`"""

import os
from pathlib import Path

from kinoloom.checkpoint.run import Run
from kinoloom.errors import InputError
from kinoloom.report.page import check_page
from kinoloom.report.run import write_run_report


def write_report(run: str | Path, *others: str | Path, out: str | Path | None = None) -> Path:
    """Write a run's page, or one that compares several runs.

    Args:
        run: A run folder.
        others: More run folders, to compare with it.
        out: Where to write the page. By default, report.html in the run, or comparison.html there for several runs.
    """
    runs = [_open(folder) for folder in (run, *others)]
    path = Path(out) if out else runs[0].folder / "comparison.html" if others else runs[0].report
    check_page(path)
    if os.environ.get("RANK", "0") == "0":
        write_run_report(runs, path)
    return path


def _open(folder: str | Path) -> Run:
    run = Run.holding(folder)
    if run is None:
        raise InputError(f"{folder} is not a run folder; give the `output` of a recipe that has been trained.")
    return run
