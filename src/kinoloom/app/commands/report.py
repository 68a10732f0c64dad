"""`kinoloom report`"""

from pathlib import Path

from kinoloom.engine.checkpoint.run import Run
from kinoloom.io.console import is_first_rank
from kinoloom.tools.report.page import check_page
from kinoloom.tools.report.run import write_run_report


def write_report(run: str | Path, *others: str | Path, out: str | Path | None = None) -> Path:
    """Write a run's HTML report, or one that compares several runs.

    Args:
        run: A run folder, or its URL. Its page is then written in this machine's copy of it.
        others: More run folders, to compare with it.
        out: Where to write the page. By default, report.html in the run, or comparison.html there for several runs.
    """
    runs = [Run.open(folder) for folder in (run, *others)]
    path = Path(out) if out else runs[0].folder / "comparison.html" if others else runs[0].report
    check_page(path)
    if is_first_rank():
        for each in runs:
            each.fetch_to_report()
        write_run_report(runs, path)
    return path
