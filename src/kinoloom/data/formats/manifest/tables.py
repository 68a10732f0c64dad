"""Rows from JSON lines, JSON, CSV, TSV and Parquet. A row that cannot be read is marked, and the rest are read."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.data.formats.manifest.parquet import read_parquet
from kinoloom.io.documents import Repeats, parse_json, remedy
from kinoloom.io.text import read_bytes, read_text

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_MOST_TITLE_LINES = 50
_MOST_LINES_IN_A_ROW = 100
_MOST_COLUMNS = 1000

Known = Callable[[str], bool]
"""Whether a column's name means something to the caller. It tells a header from a title above it."""


@dataclass(frozen=True)
class Row:
    place: str
    """Where the row is in its file, such as "line 3"."""
    values: dict[str, Any] = field(default_factory=dict)
    fault: str = ""
    """What is wrong and the remedy, as the rest of a sentence that begins with the place."""


def read_table(source: str | Path | bytes, known: Known, name: str = "") -> Iterator[Row]:
    """The rows of a file, without the blank ones. Bytes need a `name`, whose suffix gives the format."""
    name = name or str(source)
    suffix = PurePath(name).suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise InputError(f"{name} is not a table that can be read; save it as one of {', '.join(TABLE_SUFFIXES)}.")
    data = source if isinstance(source, bytes) else read_bytes(source)
    if suffix == ".parquet":
        return (Row(f"row {number}", values) for number, values in read_parquet(data, name, known))
    text = read_text(data, name)
    if text.startswith("```"):  # pasted from a chat, fences and all
        text = re.sub("(?m)^```.*", "", text)
    if suffix in (".csv", ".tsv"):
        return _delimited(text, name, known, "\t,;|" if suffix == ".tsv" else ",;\t|")
    return _json(text, name, known, whole=suffix == ".json")


def _json(text: str, name: str, known: Known, *, whole: bool) -> Iterator[Row]:
    """The rows of JSON or JSON lines. People give either suffix to either form, so the content decides."""
    try:
        document = parse_json(text, mark_repeats=True)
    except ValueError as error:
        if whole and not (isinstance(error, json.JSONDecodeError) and _has_row_per_line(text)):
            raise InputError(f"{name} is not valid JSON ({error}); {remedy(error)}") from None
        return _json_lines(text)
    if not whole and isinstance(document, dict | Repeats):
        return iter([_json_row(f"line {text[: text.index('{')].count(chr(10)) + 1}", document)])
    return (_json_row(f"row {n}", row) for n, row in enumerate(_records(document, name, known), 1) if row)


def _has_row_per_line(text: str) -> bool:
    return bool(re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text))


def _records(document: Any, name: str, known: Known) -> list[Any]:
    """The rows in a JSON document: a list, perhaps under one key, or a single row, or an object by file name."""
    if isinstance(document, list):
        return document
    if isinstance(document, Repeats):
        raise InputError(f"{name} {document}; keep one.")
    if isinstance(document, dict):
        if any(known(key) and isinstance(value, str) for key, value in document.items()):
            return [document]
        lists = [key for key, value in document.items() if isinstance(value, list) and dict in map(type, value)]
        if all(PurePath(key).suffix for key in document):
            rows = (value if isinstance(value, dict) else {"caption": value} for value in document.values())
            return [{"file_name": key} | row for key, row in zip(document, rows, strict=True)]
        if len(lists) == 1:
            return document[lists[0]]
        if lists:
            raise InputError(f"{name} holds several lists of rows ({', '.join(lists)}); give each a file of its own.")
    raise InputError(f"{name} holds no list of rows; write it as [{{...}}, {{...}}].")


def _json_lines(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.strip().rstrip(",")) and line not in ("[", "]", "{}") and not line.startswith(("#", "//")):
            try:
                yield _json_row(f"line {number}", parse_json(line, mark_repeats=True))
            except ValueError as error:
                cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                yield Row(f"line {number}", fault=f"is not valid JSON ({cause}); {remedy(error)}")


def _json_row(place: str, value: Any) -> Row:
    if isinstance(value, Repeats):
        return Row(place, fault=f"{value}; keep one.")
    if not isinstance(value, dict):
        return Row(place, fault="is not an object; write it as {...}.")
    return Row(place, value)


def _delimited(text: str, name: str, known: Known, delimiters: str) -> Iterator[Row]:
    if not text.strip():
        return
    lines = [line + "\n" for line in text.split("\n")]
    at, delimiter, header = _header(lines, name, known, delimiters)
    at += 1
    while at < len(lines):
        place = f"line {at + 1}"
        cells, used = _record(lines, at, delimiter)
        at += used
        if cells is None:
            yield Row(place, fault='has a quote that is not closed, or a huge cell; write a quote in a cell as "".')
        elif any(cells[len(header) :]):
            yield Row(
                place,
                fault=f"has {len(cells)} cells, but the header has {len(header)}; "
                f"put quotes around any cell that holds {delimiter!r}.",
            )
        elif any(cells) and cells[: len(header)] != header:
            cells += [""] * (len(header) - len(cells))
            yield Row(place, {column: cell for column, cell in zip(header, cells, strict=False) if column})


def _header(lines: list[str], name: str, known: Known, delimiters: str) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and cells: those that give the most known names, and then several cells."""
    first = next(at for at, line in enumerate(lines) if line.strip())
    tries = [
        (at, delimiter, _record(lines[at : at + 1], 0, delimiter)[0] or [])
        for at in range(first, min(first + _MOST_TITLE_LINES, len(lines)))
        for delimiter in delimiters
    ]
    at, delimiter, header = max(tries, key=lambda each: (sum(map(known, each[2])), sum(map(bool, each[2])) > 1))
    while header and not header[-1]:
        header.pop()
    if len(header) > _MOST_COLUMNS:
        raise InputError(f"{name} is over the limit of {_MOST_COLUMNS:,} columns; remove those that are not read.")
    names = [column for column in header if known(column)]
    if not names:
        raise InputError(
            f"{name} has no header with a known column name (it begins {lines[first].strip()[:80]!r}); "
            "add a header line, or map its names with `columns`."
        )
    if twice := next((column for column in names if names.count(column) > 1), None):
        raise InputError(f"{name} has two columns called {twice!r}; rename or remove one.")
    return at, delimiter, header


def _record(lines: list[str], at: int, delimiter: str) -> tuple[list[str] | None, int]:
    """The cells of the row that begins on line `at`, and how many lines it takes.

    A quote that is never closed gives None and takes one line, so that the rows after it are still read.
    """
    rest = map(lines.__getitem__, range(at, min(at + _MOST_LINES_IN_A_ROW, len(lines))))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return _loose_cells(lines[at], delimiter), 1
    # A later quote can close an open one by chance. The rows between give that away by naming files as this one does.
    file = reader.line_num > 1 and re.search(r"\.[A-Za-z]\w{1,3}" + re.escape(delimiter), lines[at])
    if file and any(file[0] in line for line in lines[at + 1 : at + reader.line_num]):
        return None, 1
    return [cell.strip() for cell in cells], reader.line_num


def _loose_cells(line: str, delimiter: str) -> list[str] | None:
    """The cells of a line that is not strict CSV: spaces follow a quoted cell, or a plain one opens with a quote."""
    if line.count('"') % 2 or len(line) > csv.field_size_limit():
        return None
    cells = (
        cell.strip() for cell in re.findall(f'((?:"[^"]*"|[^"{delimiter}])*){re.escape(delimiter)}', line + delimiter)
    )
    return [cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell for cell in cells]
