"""The commands of the manual and of messages, pasted into a real PowerShell."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kinoloom.io import console

pytestmark = pytest.mark.wine

ROOT = Path(__file__).parents[2]
SHARED = ("cd", "cp", "echo", "mkdir", "pip")
"""The other commands that both shells have. A block that is for Linux alone is marked `bash`, and not `sh`."""


def pasted(lines, folder):
    """The arguments that a program gets from each line, as Windows PowerShell 5.1 passes them."""
    for name in ("kinoloom", "torchrun"):
        (folder / name).write_text(f"#!{sys.executable} -S\nimport json, sys; print(json.dumps(sys.argv[1:]))")
        (folder / name).chmod(0o755)
    script = ["$PSNativeCommandArgumentPassing = 'Legacy'", "$BUCKET = '$BUCKET'", *lines]
    (folder / "pasted.ps1").write_text("\n".join(script))
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    done = subprocess.run(
        [ROOT / "build/windows/powershell/bin/pwsh", "-NoProfile", "-File", "pasted.ps1"],
        env=os.environ | quiet | {"PATH": f"{folder}:{os.environ['PATH']}"},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    return list(map(json.loads, done.stdout.splitlines()))


def test_the_manuals_commands_mean_the_same_in_both_shells(tmp_path):
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    blocks = [block for page in pages for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    lines = [line for block in blocks for line in block.splitlines() if line.strip()[:1] not in ("", "#")]
    ours = [line for line in lines if line.startswith(("kinoloom ", "torchrun "))]
    assert [line for line in lines if line not in ours and line.split()[0] not in SHARED] == []
    assert [line for line in lines if "&&" in line or line.endswith("\\")] == []
    assert pasted(ours, tmp_path) == [shlex.split(line, comments=True)[1:] for line in ours]


def test_a_quoted_argument_arrives_whole(tmp_path, monkeypatch):
    arguments = [
        r"C:\clips\a.toml",
        r"output=D:\мои видео\run-2",
        "Ann's $5 \u2018clips\u2019",
        "a;b&c`d",
        "@a",
        "a,b",
        "(x){y}#z",
        "1e3",
        "-a.b",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(console.sys, "platform", "win32")
        line = " ".join(["kinoloom", *map(console.quoted, arguments)])
    assert pasted([line], tmp_path) == [arguments]
