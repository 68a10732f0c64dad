"""Command lines as people paste them from bash, cmd or PowerShell, or keep them in a script. Nothing is run."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

_TYPOGRAPHY = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2013": "--", "\u2014": "--"}
)
_COMMENT_LINE = re.compile(r"^[ \t]*(#|::|@?rem\b|```).*\n?", re.IGNORECASE | re.MULTILINE)
# A line that begins with a flag goes on from the last, even if its mark was lost on the way.
_CONTINUATION = re.compile(r"[\\^`][^\S\n]*\n|\n\s*(?=--)")
_QUOTED = r""""[^"\n]*"|'[^'\n]*'"""
_TOKEN = re.compile(rf"#.*|[\d&*]?>.*|(?P<end>[\n;&|])|(?P<word>(?:{_QUOTED}|\\ (?![-\s])|[^\s;&|>])+)")
_ASSIGNMENT = re.compile(r"(?:export |set |\$env:|\$)?(\w+) ?= ?(.*)", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(?:env:)?(\w+)|%(\w+)%|%(~dp0)")
_KNOWN = {"home": "~", "userprofile": "~", "pwd": ".", "cd": ".", "psscriptroot": ".", "~dp0": "./"}
_MARKS = ("\\", "^", "`")


def commands(script: str) -> Iterator[list[str]]:
    """The words of each command, with the script's own variables filled in. Backslashes stay, as in Windows' paths."""
    script = re.sub(r"(?<!\S)[\u2013\u2014]|[\u201c\u201d]|(?<!\w)\u2018|\u2019(?!\w)", _plain, script)
    script = _CONTINUATION.sub(" ", _COMMENT_LINE.sub("", script))
    variables, words = dict(_KNOWN), list[str]()

    def filled(found: re.Match[str]) -> str:
        name = found[1] or found[3] or found[4] or found[5]
        return variables.get(name.lower(), found[2] or found[0])

    for token in _TOKEN.finditer(script + "\n"):
        if token["word"]:
            words.append(re.sub(rf"{_QUOTED}|\\ ", lambda part: part[0][1:-1] if part[0] != "\\ " else " ", token[0]))
        elif token["end"] and words:
            if not any(word.startswith("--") for word in words) and (found := _ASSIGNMENT.fullmatch(" ".join(words))):
                variables[found[1].lower()] = _VARIABLE.sub(filled, found[2])
            else:
                yield [_VARIABLE.sub(filled, word) for word in words]
            words = []


def _plain(found: re.Match[str]) -> str:
    """What a web page or a word processor turned into a typographic quote or dash."""
    return found[0].translate(_TYPOGRAPHY)


def unset_variables(words: Sequence[str]) -> list[str]:
    """The words that are, or begin with, a variable that the script does not set."""
    return [found[0] for word in words if (found := _VARIABLE.match(word))]


def flags(words: Sequence[str]) -> dict[str, Any]:
    """Each `--flag` with what follows it: `True` for nothing, a word, or a list of several."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = found[name.replace("-", "_")] = [value] if equals else []
        elif word.endswith(".py"):  # the script ends its launcher's last flag
            values = []
        elif word.strip() not in _MARKS:
            values.append(word)
    return {name: each[0] if len(each) == 1 else each or True for name, each in found.items() if name}
