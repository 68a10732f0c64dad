"""`kinoloom ask`"""

from pathlib import Path
from typing import get_args

from kinoloom.app.commands.status import current_status
from kinoloom.core.errors import InputError
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.status import Request, leave_request
from kinoloom.io.console import say


def ask(run: str | Path, request: Request) -> None:
    """Ask the job that is training a run to do something once its current step ends. No signal is sent.

    Args:
        run: A run folder, or its URL.
        request: Save a checkpoint, sample the validation prompts, or save and stop.
    """
    if request not in get_args(Request):
        raise InputError(f"A job cannot be asked to {request}; ask it to {', '.join(get_args(Request))}.")
    opened = Run.at(run, records_only=True)
    found, killed = current_status(opened)
    if killed or found.state != "running":
        state = "was killed" if killed else f"has {found.state}"
        raise InputError(f"No job is training {opened.location}, which {state}; start one with `kinoloom train`.")
    if not found.job:
        raise InputError(f"An earlier release is training {opened.location}, and takes no requests; use Ctrl-C.")
    if request == "sample" and not found.can_sample:
        raise InputError(
            f"{opened.location} has no validation prompts; ask it to save, and use `kinoloom sample` on the run."
        )
    leave_request(opened, found.job, request)
    say(f"The job on {found.host} has been asked to {request}")
