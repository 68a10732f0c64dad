"""The command line's contract: quick, and plain about bad input before any model loads."""

import json
import os
import subprocess
import sys

import pytest

from kinoloom.app.cli import main
from kinoloom.app.commands import COMMANDS
from tests.support import run_command, write_clip, write_clips, write_recipe

LIGHT = """
import sys
from kinoloom.app.cli import main
try:
    main(sys.argv[1:])
finally:
    assert not {"torch", "diffusers"} & set(sys.modules)
"""


def run_without_torch(*arguments):
    return subprocess.run([sys.executable, "-c", LIGHT, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 2))


def test_help_lists_the_commands():
    result = run_without_torch("--help")
    assert result.returncode == 0
    assert all(name.split()[0] in result.stdout for name in COMMANDS)


def test_a_locale_without_unicode_can_print_a_result(recipe):
    done = run_command("scan", recipe, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0
    assert "2 clips used" in done.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    main([*name.split(), "--help"])
    assert f"kinoloom {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=3", "train.stepz is not a known key; did you mean steps?"),
        ("train.steps=many", "train.steps is 'many', but it should be a valid integer."),
        ("data.source=nowhere", "nowhere"),
        ("model={family='hunyuan15', path='./gone'}", "gone does not exist"),
        ("data.frames=[10]", "asks for 10 frames, but this model takes 4n+1; use 9 or 13."),
        ("data.frames=[49]", "no usable clip for t2v:\n  0.mp4 has 9 frames at 24 fps"),
        ("model.family=nanoo", "did you mean nano?"),
        ("parallel.sequence=2", "Layouts that work here: sequence = 1"),
        ("validation.prompts=[{image='gone.png'}]", "gone.png"),
    ],
)
def test_bad_input_exits_2_before_torch_loads(recipe, override, message):
    result = run_without_torch("train", recipe, override)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("arguments", [["train"], ["trian"], ["train", "gone.toml"], ["train", "a", "--bogus"]])
def test_bad_arguments_exit_2(arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code == 2


def test_scan_prints_every_clip_as_json_and_rejections_do_not_fail_it(recipe):
    write_clip(recipe.parent / "clips/deep/photo.png", 3, "a photo", frames=1)
    (recipe.parent / "clips/empty.mp4").touch()
    result = run_without_torch("scan", recipe, "--json")
    clips = {clip["id"]: clip for clip in json.loads(result.stdout)["clips"]}
    assert result.returncode == 0
    assert (clips["empty.mp4"]["status"], "empty" in clips["empty.mp4"]["reason"]) == ("rejected", True)
    assert clips["deep/photo.png"]["windows"] == [{"start": 0, "frames": 1, "width": 32, "height": 32}]
    assert (clips["0.mp4"]["frames"], clips["0.mp4"]["fps"], clips["0.mp4"]["caption"]) == (9, 24, 'clip "0"')


def test_json_stays_valid_when_a_secret_is_starred_out(recipe, capsys):
    (recipe.parent / "clips/0.txt").write_text('a sign saying "https://a.example/b?key=1" here')
    main(["scan", str(recipe), "--json"])
    assert json.loads(capsys.readouterr().out)["clips"][0]["caption"] == 'a sign saying "https://a.example/b?***" here'


@pytest.mark.parametrize(("given", "ours"), [("None", True), ("sys.argv[1:]", False)])
def test_the_collector_is_spared_only_in_a_process_of_our_own(given, ours):
    code = f"""
import atexit, gc, sys
from kinoloom.app.cli import main
usual = gc.get_threshold(), gc.get_freeze_count()
atexit.register(lambda: print(gc.isenabled(), gc.get_threshold() != usual[0], gc.get_freeze_count() > usual[1]))
main({given})
"""
    done = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == f"True {ours} {ours}"
