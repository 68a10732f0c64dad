"""Prompt templates that belong to other projects, read out of their Python files without running them."""

import ast
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError

_LONGEST_JOINT = 16


def parse(file: Path) -> ast.Module:
    try:
        with suppress(RecursionError, MemoryError):  # the parser has a stack of its own, and raises either
            return ast.parse(file.read_bytes())
        fault = "it is nested too deep"
    except (OSError, SyntaxError, ValueError) as error:
        fault = str(error)
    raise InputError(f"{file} cannot be read as Python ({fault}); check the path, or get the file again.")


def assigned(tree: ast.AST, target: str) -> list[Any]:
    """The literal values given to a name or attribute, such as `self.system_message`, in the file's order."""
    values = []
    for node in sorted((node for node in ast.walk(tree) if isinstance(node, ast.Assign)), key=lambda node: node.lineno):
        with suppress(ValueError, TypeError, RecursionError):  # computed, so no literal
            if ast.unparse(node.targets[0]) == target:
                values.append(_literal(node.value))
    return values


def _literal(node: ast.expr) -> Any:
    """A literal, or literal lines joined."""
    match node:
        case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [lines]) if len(separator) <= _LONGEST_JOINT:
            return separator.join(ast.literal_eval(lines))
    return ast.literal_eval(node)


@cache
def diffusers_constant(pipeline: str, target: str) -> Any:
    """A literal in a file under diffusers' `pipelines/`. Importing it instead would take seconds."""
    spec = find_spec("diffusers")
    if spec and spec.origin and (values := assigned(parse(Path(spec.origin).parent / "pipelines" / pipeline), target)):
        return values[0]
    raise InputError(f"The installed diffusers sets no {target} in {pipeline}; install the tested version.")
