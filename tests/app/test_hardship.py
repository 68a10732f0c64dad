"""Commands as real processes, with writes that the kernel refuses and with Ctrl-C."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

import kinoloom
from kinoloom.app.cli import main
from tests.support import command_line, metrics, run_command, write_clips, write_recipe

COMMANDS = [
    "init clips --out new.toml --force",
    "scan recipe.toml --report scan.html --previews previews",
    "cache recipe.toml cache.path=other",
    "pack clips shards",
    "plan recipe.toml --step 1 --out step",
    "train recipe.toml train.steps=6",
    "sample runs/recipe --prompt a --length 21 --out long.mp4",
    "eval runs/recipe --videos 2",
    "export runs/recipe --format diffusers --out exported",
    "report runs/recipe",
    "demo train.steps=2 train.batch=2 sampling.steps=1 model.blocks=1 --clips 3 --videos 2",
]

CTRL_C_IN_A_FORK = """
import os, signal, sys
from kinoloom.app.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
main(sys.argv[1:])
"""


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 8), data={"held_out": 0.3}, cache={"workers": 1})


def with_files_of_at_most(size, *arguments, **options):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return run_command(*arguments, preexec_fn=limit, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}, **options)


def stored(folder):
    return {path: path.read_bytes() for path in folder.glob("runs/*/checkpoints/step-00000004/*")}


@pytest.mark.parametrize(
    ("command", "named"), [("plan recipe.toml --step 1 --out step", "step/0000.mp4"), ("pack recipe.toml out", "out")]
)
def test_a_refused_write_names_its_file_and_leaves_nothing(tmp_path, recipe, command, named):
    kinoloom.scan(recipe)
    kinoloom.pack(recipe, tmp_path / "earlier")  # which also scans the sound
    done = with_files_of_at_most(500, *command.split(), cwd=tmp_path)
    assert done.returncode == 1
    assert f"{named}: File too large; check" in done.stderr
    assert not list((tmp_path / command.split()[-1]).iterdir())


@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_gives_the_systems_reason(recipe):
    done = with_files_of_at_most(200_000, "train", recipe)
    assert done.returncode == 1
    assert "File too large); free some space" in done.stderr
    assert len(metrics(kinoloom.train(recipe))) == 4


@pytest.mark.parametrize("scanned", [False, True], ids=["the scanner's", "the cache's"])
def test_ctrl_c_is_not_lost_while_workers_start(recipe, scanned):
    if scanned:
        kinoloom.scan(recipe)
    done = subprocess.run([sys.executable, "-c", CTRL_C_IN_A_FORK, "cache", recipe], capture_output=True, text=True)
    assert done.returncode == 130
    assert "Traceback" not in done.stderr


def test_ctrl_c_that_a_library_turns_into_another_error_is_still_ctrl_c(recipe, monkeypatch):
    def importing(*arguments, **options):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise RuntimeError("Failed to import") from None

    monkeypatch.setattr("kinoloom.app.commands.scan.scan_recipe", importing)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    with pytest.raises(SystemExit) as stop:
        main(["scan", str(recipe)])
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert stop.value.code == 130


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_after_ctrl_c_the_same_command_succeeds_and_nothing_stored_is_lost(tmp_path, recipe, command):
    kinoloom.train(recipe)
    before, copy = stored(tmp_path), shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-copy"))

    def start_over():
        shutil.rmtree(tmp_path)
        shutil.copytree(copy, tmp_path)

    began = time.monotonic()
    assert run_command(*command.split(), cwd=tmp_path).returncode == 0
    seconds = time.monotonic() - began
    for share in (0.5, 0.7):
        start_over()
        options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        process = subprocess.Popen(command_line(*command.split()), **options)
        time.sleep(share * seconds)
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=60)[1]
        assert process.returncode in (0, 130, -signal.SIGINT), said
        assert stored(tmp_path) == before
        assert not list(tmp_path.rglob("*.partial"))
        if not list(tmp_path.glob("shards/*.tar")):  # a pack that finished refuses to be made again
            assert run_command(*command.split(), cwd=tmp_path).returncode == 0
