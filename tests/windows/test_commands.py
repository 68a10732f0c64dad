"""Every command, in a folder whose path has a drive letter, backslashes, spaces and letters outside any code page."""

import json
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import fsspec
import psutil
import pytest

import kinoloom
from kinoloom.app.cli import main
from kinoloom.app.commands import COMMANDS
from kinoloom.data.index.table import Index
from kinoloom.engine.checkpoint.run import Run
from tests.miniatures import wan
from tests.support import metrics, write_clip, write_recipe

pytestmark = pytest.mark.windows

CLIPS = ["Zebra 斑马.mp4", "apple.mp4", "más/Ärger [1].mp4", "más/собака.mp4"]
KEYS = "step", "samples", "loss", "grad_norm"
PROGRAM = Path(sysconfig.get_path("scripts"), "kinoloom.exe")

PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""

COMMAND_LINES = {
    "init": "init {}/clips --model nano --out {}/drafts/new.toml",
    "scan": "scan {}/recipe.toml --report {}/scan.html --previews {}/previews",
    "cache": "cache {}/recipe.toml cache.path={}/other cache.workers=1",
    "cache list": "cache list {}/recipe.toml",
    "cache verify": "cache verify {}/recipe.toml",
    "cache prune": "cache prune {}/recipe.toml",
    "cache decode": "cache decode {}/recipe.toml KEY --out {}/decoded.mp4",
    "cache export": "cache export {}/wan.toml {}/musubi",
    "cache import": "cache import {}/wan.toml {}/musubi",
    "train": "train {}/wan.toml train.optimizer=adamw8bit train.compile=true train.fp8=true train.swap_blocks=1",
    "plan": "plan {}/recipe.toml --step 1 --out {}/step",
    "check": "check {}/recipe.toml",
    "sample": "sample {}/runs/recipe --prompt 狗 --out {}/狗.mp4",
    "eval": "eval {}/runs/recipe --videos 1",
    "report": "report {}/runs/recipe --out {}/report.html",
    "export": "export {}/runs/wan --format comfyui --out {}/狗.safetensors",
    "status": "status {}/runs/recipe",
    "curate": "curate {}/clips --out {}/curated --captioner none --min-seconds 0.1",
    "pack": "pack {}/clips {}/shards",
    "demo": "demo train.steps=2 train.batch=2 sampling.steps=1 model.blocks=1 --clips 3 --videos 2 --out {}/demo",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows") / "мои видео 视频"
    for number, name in enumerate(CLIPS):
        write_clip(folder / "clips" / name, number).with_suffix(".txt").write_text(f"狗 {number}\n", "utf-8-sig")
    model = wan.make(folder / "模型")
    write_recipe(folder, "clips", name="wan", data={"fps": 24}, model=model, lora={"rank": 2}, train={"steps": 1})
    kinoloom.train(write_recipe(folder, folder / "clips", data={"held_out": 0.3}))
    return folder


def test_every_command_works(project, capsys):
    """In order, as some read what others wrote."""
    assert COMMAND_LINES.keys() >= COMMANDS.keys() - {"ask"}  # which needs a running job, and has one below
    key = next(
        entry["key"] for entry in kinoloom.list_cache(project / "recipe.toml")["entries"] if entry["encoder"] == "vae"
    )
    for line in COMMAND_LINES.values():
        words = line.replace("KEY", key).replace("/", "\\").split()
        main([word.replace("{}", str(project)) for word in words])
    assert "Traceback" not in capsys.readouterr().err
    for video in ("狗.mp4", "decoded.mp4", "step/0000.mp4"):
        assert kinoloom.read_video(project / video).shape == (9, 32, 32, 3)
    assert "собака" in (project / "scan.html").read_text("utf-8")
    assert "собака" in (project / "curated/clips.jsonl").read_text("utf-8")
    assert len(list(project.glob("musubi/*.safetensors"))) == 2 * len(CLIPS)
    assert (project / "狗.safetensors").stat().st_size
    for source in (project / "drafts/new.toml", project / "shards"):
        assert sorted(clip["caption"] for clip in kinoloom.scan(source)["clips"]) == [f"狗 {n}" for n in range(4)]


def test_the_installed_program_prints_any_name_into_a_pipe(project):
    printed = subprocess.run([PROGRAM, "scan", project / "recipe.toml", "--json"], capture_output=True, check=True)
    assert [clip["id"] for clip in json.loads(printed.stdout)["clips"]] == CLIPS


def test_an_index_that_is_open_is_replaced(tmp_path):
    recipe = write_recipe(tmp_path, write_clip(tmp_path / "clips/a.mp4", 0, "old").parent)
    kinoloom.scan(recipe)
    held = Index(next(tmp_path.glob(".kinoloom/index/*.arrow")))
    (tmp_path / "clips/a.txt").write_text("new")
    assert [clip["caption"] for clip in kinoloom.scan(recipe)["clips"]] == ["new"]
    assert [clip.captions[0].text for clip in held] == ["old"]


def test_checkpoints_and_shards_are_uploaded_to_a_store_from_temporary_files(project):
    more = f"output={project / 'runs/stored'}", "train.checkpoints=memory://bucket/checkpoints"
    kinoloom.train(project / "recipe.toml", *more, "train.steps=2")
    resumed = kinoloom.train(project / "recipe.toml", *more)
    assert metrics(resumed, *KEYS) == metrics(project / "runs/recipe", *KEYS)
    kinoloom.pack(project / "clips", "memory://bucket/shards")
    assert fsspec.filesystem("memory").glob("/bucket/shards/*.tar")


def test_a_log_with_windows_line_ends_survives_a_resume(project):
    more = project / "recipe.toml", f"output={project / 'runs/edited'}"
    log = kinoloom.train(*more, "train.steps=2") / "metrics.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n"))
    assert metrics(kinoloom.train(*more), *KEYS) == metrics(project / "runs/recipe", *KEYS)


def test_names_that_differ_only_in_case_do_not_share_a_file(project, tmp_path):
    for number, name in enumerate(("a/Dog.mp4", "b/dog.mp4")):
        write_clip(tmp_path / name, number, "a dog")
    with pytest.raises(kinoloom.InputError, match="would share"):
        kinoloom.export_cache(project / "wan.toml", tmp_path / "out", f"data.source={tmp_path}")


def test_a_run_that_is_killed_and_then_stopped_by_ctrl_c_is_the_run_that_was_not(project):
    recipe, run = project / "recipe.toml", Run(project / "runs/broken")
    more = f"output={run.folder}", "train.steps=9999", "cache.workers=1"

    def train_until(step, *overrides):
        """Start training on a console of its own."""
        with (project / "said.txt").open("wb") as said:
            command = [sys.executable, "-m", "kinoloom", "train", recipe, *more, *overrides]
            process = psutil.Popen(command, stdout=said, stderr=said, creationflags=subprocess.CREATE_NO_WINDOW)
        while run.metrics.last_step() < step:
            assert process.poll() is None, (project / "said.txt").read_text("utf-8")
            time.sleep(0.05)
        return process

    process = train_until(7)
    try:
        workers = [child for child in process.children(recursive=True) if "spawn_main" in " ".join(child.cmdline())]
        with pytest.raises(kinoloom.InputError, match="Another process is training"), run.lock():
            pass
        assert kinoloom.status(run.folder)["state"] == "running"
        main(["ask", str(run.folder), "save"])
    finally:
        process.kill()
    assert workers
    assert psutil.wait_procs(workers, 30)[1] == []
    assert kinoloom.status(run.folder)["killed"]

    process = train_until(run.metrics.last_step() + 3, "train.save_every=9999")
    try:
        subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(process.pid)], check=True)
        assert process.wait(120) == 0, (project / "said.txt").read_text("utf-8")
    finally:
        if process.is_running():
            process.kill()
    last = run.metrics.last_step()
    assert run.checkpoints.steps()[-1] == last
    assert b"\r" not in run.metrics.path.read_bytes()
    whole = kinoloom.train(recipe, f"output={project / 'runs/whole'}", f"train.steps={last}", "train.save_every=9999")
    assert metrics(run.folder, *KEYS) == metrics(whole, *KEYS)
