"""The `windows` key, and the part of a window mode that the `[[data]]` table knows: its name and its keys."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, GetPydanticSchema

from kinoloom.core.registry import Registry

MODE_KEYS = frozenset({"section_frames", "min_window_seconds", "window_stride", "window_count"})
"""The keys of `[[data]]` that have an effect only under the window modes that declare them."""


class WindowModeBase:
    """What a window mode declares. Modes subclass `WindowMode`, which adds their behaviour."""

    name: ClassVar[str]
    """The value of `windows` that selects the mode."""
    keys: ClassVar[frozenset[str]] = frozenset()
    """Those of `MODE_KEYS` that the mode reads. A run resumes across a change to any of the others."""


WINDOW_MODES = Registry[WindowModeBase](WindowModeBase, "kinoloom.data.windows.modes", "kinoloom.window_modes")


def _registered(name: Any) -> Any:
    if isinstance(name, str) and name not in WINDOW_MODES:
        name = name.lower()
    try:
        WINDOW_MODES[str(name)]
    except KeyError:
        *others, last = map(repr, WINDOW_MODES.names())
        raise ValueError(f"it should be {', '.join(others)} or {last}") from None
    return name


WindowModeName = Annotated[
    str,
    BeforeValidator(_registered),
    GetPydanticSchema(get_pydantic_json_schema=lambda *_: {"enum": WINDOW_MODES.names(), "type": "string"}),
]
