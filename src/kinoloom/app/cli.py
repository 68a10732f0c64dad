"""The command line: each command is its Python function, with the docstring as help."""

import atexit
import gc
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from importlib.metadata import version
from io import TextIOWrapper
from pathlib import Path
from threading import current_thread, main_thread
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

from kinoloom.app.commands import COMMANDS, Command
from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.io.console import bypassing_logging, is_first_rank, printable, say_error
from kinoloom.io.storage.redaction import redact

_JSON = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]
_PYTHON_ONLY = ("full", "callbacks")
"""Parameters of the functions that are not flags."""
_PASSES_PER_FULL_COLLECTION = 200
"""Importing torch and diffusers takes about 120 passes over young objects. Python would make every tenth a full one."""


@bypassing_logging()
def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. An error that the user can fix becomes a message and an exit status, with no traceback."""
    if arguments is None:  # the process is ours, and not that of a program which calls this
        _spare_the_collector()
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    _print_any_character()
    try:
        with _interruptible(), naming_exhaustion("other"):
            _app(arguments)(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        _fail(InputError.exit_code, f"{error} See `kinoloom {' '.join([*_command_words(arguments), '--help'])}`.")
    except KinoloomError as error:
        _fail(error.exit_code, str(error))
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        remedy = "check its path, permissions and free space"
        if sys.platform == "win32" and isinstance(error, PermissionError):
            remedy = "close any program that has it open, or check its permissions"
        _fail(1, f"{error.filename or 'A file'}: {error.strerror or error}; {remedy}.")
    except KeyboardInterrupt:
        _fail(130, "Interrupted. What was stored is intact, and the same command carries on.")


def _spare_the_collector() -> None:
    """Keep the garbage collector from searching torch's and diffusers' modules as they load, and again at exit.

    They hold no garbage, and the searches take a quarter as long as the imports. Exit handlers still run.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _PASSES_PER_FULL_COLLECTION)
    atexit.register(gc.freeze)


def _print_any_character() -> None:
    """Escape what the locale lacks. Windows' console takes any character, but its pipes and files need to be UTF-8."""
    encoding = "utf-8" if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


@contextmanager
def _interruptible() -> Iterator[None]:
    """Treat any exception after Ctrl-C as Ctrl-C, which pydantic and lazy imports turn into errors of their own."""
    interrupted = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    has_default_handler = (
        signal.getsignal(signal.SIGINT) is signal.default_int_handler and current_thread() is main_thread()
    )
    if has_default_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception:
        if interrupted:
            raise KeyboardInterrupt from None
        raise
    finally:
        if has_default_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _command_words(arguments: Sequence[str]) -> list[str]:
    """The leading arguments that name a command, such as `["cache", "list"]`, or none."""
    return next((list(arguments[:words]) for words in (2, 1) if " ".join(arguments[:words]) in COMMANDS), [])


def _app(arguments: Sequence[str]) -> App:
    """Build the argument parser. Only the command that the arguments name is imported, so `--help` is quick."""
    app = App(
        name="kinoloom",
        help="Train video diffusion models, from raw clips to exported weights.",
        version=lambda: version("kinoloom"),
        default_parameter=Parameter(negative=()),
        help_format="plaintext",
        result_action="return_none",
        suppress_keyboard_interrupt=False,
    )
    chosen = " ".join(_command_words(arguments))
    for index, (name, command) in enumerate(COMMANDS.items()):
        *group, word = name.split()
        parent = app[group[0]] if group else app
        if name == chosen:
            parent.command(_as_command(command), name=word, sort_key=index)
        else:
            parent.command(App(name=word, help=command.summary, sort_key=index))
    return app


def _as_command(command: Command) -> Callable[..., None]:
    """Wrap a command's function so that it prints its result.

    If the module defines `show(result)`, that formats the result, and the command gains `--json`. If it defines
    `failure(result)`, a message from that is raised once the result is printed. A function with a `full` parameter is
    given `full=False` without `--json`, so that it can skip what only the JSON would hold.
    """
    module = import_module(f"kinoloom.app.commands.{command.module}")
    function, show = getattr(module, command.function), getattr(module, "show", None)
    signature = inspect.signature(function)

    @wraps(function)
    def run(*args: Any, as_json: bool = False, **kwargs: Any) -> None:
        result = function(*args, **kwargs, **({"full": as_json} if "full" in signature.parameters else {}))
        if result is None or not is_first_rank():
            return
        if as_json:
            print(redact(json.dumps(result, default=str)))
        else:
            text = show(result) if show else "\n".join(map(str, result if type(result) is list else [result]))
            print(printable(redact(text)))
        if hasattr(module, "failure") and (fault := module.failure(result)):
            raise KinoloomError(fault)

    flags = [_as_flag(parameter) for name, parameter in signature.parameters.items() if name not in _PYTHON_ONLY]
    extra = [inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JSON)]
    run.__signature__ = signature.replace(parameters=[*flags, *(extra if show else [])])  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags} | {"as_json": _JSON}
    return run


def _as_flag(parameter: inspect.Parameter) -> inspect.Parameter:
    """A function's parameter with the type that it has on the command line, where a recipe is always a file."""
    from kinoloom.app.recipe import RecipeLike

    if parameter.annotation == RecipeLike:
        return parameter.replace(annotation=str | Path)
    if parameter.annotation == Sequence[RecipeLike]:
        return parameter.replace(annotation=tuple[Path, ...])
    if parameter.annotation == int | Sequence[int] | None:  # a flag that may be repeated
        return parameter.replace(annotation=tuple[int, ...] | None)
    return parameter


def _fail(code: int, message: str) -> None:
    say_error(f"Error: {message}", any_rank=os.environ.get("LOCAL_RANK", "0") == "0")
    sys.exit(code)
