"""Filling a template. Every value is escaped, so captions and file names stay text."""

import os
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from kinoloom.core.errors import InputError
from kinoloom.core.files import atomic, with_slashes
from kinoloom.io.console import count


def check_page(path: Path) -> None:
    """Refuse a path whose file would be lost under a page, such as a recipe named by mistake."""
    if path.is_dir() or (path.is_file() and path.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{path} exists and is not a page; give the report a file name that ends in .html.")


def write_page(template: str, path: Path, **values: Any) -> None:
    text = _environment().get_template(template).render(values)
    with atomic(path, durable=False) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")  # a file's name need not be Unicode


def link(file: Path, page: Path) -> str:
    """A relative URL, so that a folder can be moved with its page. A file on another drive has none."""
    try:
        return quote(os.fsencode(with_slashes(os.path.relpath(file, page.parent))))
    except ValueError:
        return file.absolute().as_uri()


def figure(value: object) -> str:
    """A whole number in full, or any other to about three digits."""
    if value is None:
        return "–"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 999.5 else f"{value:.3g}"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("kinoloom.tools.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(figure=figure, counted=count)
    return environment
