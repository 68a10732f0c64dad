"""The words around a prompt: our own, a user's, or those in a user's copy of OmniWeaving's source."""

import ast
from pathlib import Path
from typing import Literal

from kinoloom.core.errors import InputError
from kinoloom.core.settings import Settings
from kinoloom.families.common.literals import assigned, parse
from kinoloom.families.hunyuan15.family import system_message
from kinoloom.io.documents import read_toml

OWN = Path(__file__).with_name("templates.toml")
UPSTREAM_FILE = "hyvideo/models/text_encoders/__init__.py"

MODES = ("t2v", "i2v", "multi_imgs_to_v", "key_frames_to_v", "v2v", "tiv2v")
"""The tasks, in the order of upstream's prompt modes 1 to 6."""


class Templates(Settings):
    """The system turn of each mode, and the rest. `templates.toml` says what each is for."""

    t2v: str
    i2v: str
    multi_imgs_to_v: str
    key_frames_to_v: str
    v2v: str
    tiv2v: str
    image_label: str
    video_label: str
    thinking: dict[Literal["t2v", "i2v", "key_frames_to_v"], tuple[str, str]]


def read_templates(path: Path) -> Templates:
    """From a TOML file, upstream's Python file or its checkout. Whatever is not found there stays in our words."""
    file = path / UPSTREAM_FILE if path.is_dir() else path
    found = read_toml(file) if file.suffix == ".toml" else _from_upstream(file)
    return Templates.checked({"t2v": system_message()} | read_toml(OWN) | found, f"{file} is not written as {OWN} is")


def _from_upstream(file: Path) -> dict[str, object]:
    tree = parse(file)
    try:
        found: dict[str, object] = {
            mode: assigned(tree, f"system_prompt_{number}")[0]["content"][0]["text"]
            for number, mode in enumerate(MODES, 1)
        }
        found["image_label"], found["video_label"] = _labels(tree)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} does not hold system_prompt_1 to system_prompt_6 and the two labels of mode 6; "
            f"set model.templates to OmniWeaving's {UPSTREAM_FILE}."
        ) from error
    pipeline = file.parent.parent.parent / "pipelines/hunyuan_video_pipeline.py"
    if pipeline.exists():
        tree = parse(pipeline)
        pairs = list(zip(assigned(tree, "expand_prefix"), assigned(tree, "expand_postfix"), strict=False))
        if len(pairs) == 3:
            found["thinking"] = dict(zip(("i2v", "key_frames_to_v", "t2v"), pairs, strict=True))
    return found


def _labels(tree: ast.Module) -> list[object]:
    """The only parts of a user turn whose text is fixed. They have no names, and lie inside `prepare_input`."""
    return [
        value.value
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef) and function.name == "prepare_input"
        for part in ast.walk(function)
        if isinstance(part, ast.Dict)
        for key, value in zip(part.keys, part.values, strict=True)
        if isinstance(key, ast.Constant) and key.value == "text" and isinstance(value, ast.Constant)
    ]
