"""Kandinsky's prompt templates, read from the installed diffusers."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kinoloom.errors import InputError
from kinoloom.families.templates import diffusers_constant, parse

_TARGET = "self.prompt_template"
_VIDEO, _IMAGE = "kandinsky5/pipeline_kandinsky.py", "kandinsky5/pipeline_kandinsky_t2i.py"


@cache
def templates() -> dict[str, str]:
    """For `video` and `image`, the text around a prompt, which goes in place of `{}`."""
    return {"video": _joined(_VIDEO), "image": diffusers_constant(_IMAGE, _TARGET)}


def _joined(pipeline: str) -> str:
    """A template that is written as lines joined, and so is no literal."""
    spec = find_spec("diffusers")
    for node in ast.walk(parse(Path(spec.origin if spec and spec.origin else "").parent / "pipelines" / pipeline)):
        match node:
            case ast.Assign([target], ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [lines])):
                if ast.unparse(target) == _TARGET:
                    return separator.join(ast.literal_eval(lines))
    raise InputError(f"The installed diffusers sets no {_TARGET} in {pipeline}; install the tested version.")
